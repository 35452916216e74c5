// A net's first convolution, over at most four channels, on tensor cores. It reads the caller's input in whatever type
// and layout that has, and absorbs a 3x3 max pool of stride 2, so that neither a converted input nor the unpooled
// result reaches memory.
//
// A block keeps the filters and a patch of the input, four halves a pixel, in shared memory. Each of its warps walks
// down a strip that is 16 pixels wide. One step of the sum covers four taps.
#include "kernels/parts/epilogue.cuh"
#include "kernels/parts/hopper.cuh"
#include "kernels/parts/registers.cuh"
#include "kernels/product/impls.h"
#include "pool2d/pool2d.h"

#include <math.h>

namespace {

constexpr int STRIPS = 4, THREADS = 32 * STRIPS;
constexpr int POOLED_COLUMNS = 7; // from a strip's 16

struct Params {
    ci_product p;
    const ci_node *source;
    const void *input;
    bool float_input, pooled;
    int64_t image_stride;
    int channel_stride, row_stride, column_stride;
    const uint4 *weights; // [pass][four steps][channel of the pass][64], swizzled as in shared memory
    Outlet outlet;
    int out_h, out_w, pool_top, pool_left; // the sizes are those after any pooling
    int rows, passes, weight_bytes;        // a block's output rows, and its passes over them for further channels
    int patch_h;
    Divisor kernel_w, patch_w, blocks_across, blocks_down;
};

// A channel that the image lacks has zeros for weights, so it may repeat the last one.
template <class T, int CHANNELS>
CI_DEVICE void load_patch(const Params &q, int image, int top, int left) {
    const int count = q.patch_h * q.patch_w.value;
    const T *planes[CHANNELS];
#pragma unroll
    for (int c = 0; c < CHANNELS; c++) {
        planes[c] = (const T *)q.input + image * q.image_stride + min(c, q.p.in_channels - 1) * q.channel_stride;
        pin(planes[c]);
    }
    constexpr int IN_FLIGHT = 12; // pixels that a thread loads at once
    for (int first = threadIdx.x; first < count; first += IN_FLIGHT * THREADS) {
        T values[IN_FLIGHT][4] = {};
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; i++) {
            uint32_t y = min(first + i * THREADS, count - 1);
            const uint32_t x = q.patch_w.take_remainder(y) + left;
            y += top;
            uint32_t offset = y * q.row_stride + x * q.column_stride;
            pin(offset);
#pragma unroll
            for (int c = 0; c < CHANNELS; c++)
                if (y < (uint32_t)q.p.in_h && x < (uint32_t)q.p.in_w)
                    values[i][c] = planes[c][offset];
        }
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; i++)
            if (first + i * THREADS < count)
                ((Vector<half, 4> *)(shared_memory() + q.weight_bytes))[first + i * THREADS] = {
                    {(half)values[i][0], (half)values[i][1], (half)values[i][2], (half)values[i][3]}};
    }
}

template <class T>
CI_DEVICE void load_patch(const Params &q, int image, int top, int left) {
    if (q.p.in_channels == 4)
        load_patch<T, 4>(q, image, top, left);
    else
        load_patch<T, 3>(q, image, top, left);
}

#if CI_ARCH >= 80
CI_DEVICE uint32_t larger(uint32_t a, uint32_t b) {
    return bits_as<uint32_t>(__hmax2_nan(bits_as<half2>(a), bits_as<half2>(b)));
}

// Adds one row of the strip times N filters to `sums`.
template <int N, int STEPS>
CI_DEVICE void multiply(float (&sums)[N / 2], uint32_t (&pixels)[STEPS][4], uint32_t filters) {
#if CI_HOPPER
    pin_all(sums);
    pin_all(pixels);
    wgmma_fence();
#pragma unroll
    for (int s = 0; s < STEPS; s++)
        wgmma(sums, pixels[s], swizzled_operand(filters + s / 4 * N * 128) + s % 4 * 2, 1);
    wgmma_commit();
    wgmma_wait<0>();
    pin_all(sums);
#else
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int i = 0; i < STEPS * N / 16; i++) {
        const int s = i / (N / 16), j = i % (N / 16);
        uint32_t b[4];
        load_matrices(b, filters + (s / 4 * N + 16 * j + lane % 8 + lane / 16 * 8) * 128 +
                             ((s % 4 * 2 + lane / 8 % 2) ^ lane % 8) * 16);
        mma(*(float(*)[4])(sums + 8 * j), pixels[s], b[0], b[1]);
        mma(*(float(*)[4])(sums + 8 * j + 4), pixels[s], b[2], b[3]);
    }
#endif
}
#endif

template <int STEPS, int N, bool POOLED>
__global__ __launch_bounds__(THREADS, STEPS > 7 ? 3 : 6) void convolve(const __grid_constant__ Params q) {
#if CI_ARCH >= 80
    constexpr int ZOOM = POOLED ? 2 : 1, COLUMNS = POOLED ? POOLED_COLUMNS : 16, PASS_BYTES = (STEPS + 3) / 4 * N * 128;
    constexpr uint32_t LOWEST = 0xfc00fc00; // two minus infinities
    const ci_product &p = q.p;
    const int lane = threadIdx.x % 32, strip = threadIdx.x / 32;
    uint32_t image = blockIdx.x;
    const int block_x = q.blocks_across.take_remainder(image) * STRIPS * COLUMNS,
              first_y = q.blocks_down.take_remainder(image) * q.rows;
    const int top = first_y * ZOOM - q.pool_top, left = block_x * ZOOM - q.pool_left; // in the convolution's result
    const uint32_t filters = shared_address(shared_memory());
    for (int i = threadIdx.x; i < q.weight_bytes / 16; i += THREADS)
        copy_async(filters + 16 * i, q.weights + i);
    copy_commit();
    wait_for_inputs();
    release_next_kernel();
    if (q.float_input)
        load_patch<float>(q, image, top * p.stride_h - p.pad_top, left * p.stride_w - p.pad_left);
    else
        load_patch<half>(q, image, top * p.stride_h - p.pad_top, left * p.stride_w - p.pad_left);

    // A lane takes two adjacent pixels of the strip, and one tap of each step.
    const int column = strip * COLUMNS * ZOOM + lane / 4 * 2,
              x = block_x + strip * COLUMNS + lane / 4 * (POOLED ? 1 : 2);
    const int rows = min(q.rows, q.out_h - first_y) * ZOOM + POOLED;
    uint32_t taps[STEPS]; // in bytes from the start of a line
#pragma unroll
    for (int s = 0; s < STEPS; s++) {
        uint32_t tap = min(4 * s + lane % 4, p.kernel_h * p.kernel_w - 1);
        taps[s] = q.kernel_w.take_remainder(tap) * p.dilation_w + column * p.stride_w;
        taps[s] = 8 * (taps[s] + tap * p.dilation_h * q.patch_w.value);
        pin(taps[s]);
    }
    copy_wait<0>();
#if CI_HOPPER
    async_fence();
#endif
    __syncthreads();

    for (int pass = 0; pass < q.passes; pass++) {
        // Of each 32 channels a lane has eight adjacent ones, in `packed` first for one pixel and then for the other.
        const int channel = N * pass + lane % 4 * 8;
        float shift[N / 4];
        uint32_t packed[N / 4], above[N / 8] = {};
#pragma unroll
        for (int i = 0; i < N / 4; i++)
            shift[i] = q.outlet.shift[channel + i / 8 * 32 + i % 8];
        const auto store = [&](int pixel, const uint32_t *results) {
#pragma unroll
            for (int i = 0; i < N / 8; i += 4)
                q.outlet.store_eight(pixel, channel + 8 * i,
                                     {results[i], results[i + 1], results[i + 2], results[i + 3]});
        };
        for (int row = 0; row < rows; row++) {
            const auto *evens = shared_memory() + q.weight_bytes + 8 * row * p.stride_h * q.patch_w.value;
            const auto *odds = evens + 8 * p.stride_w;
            uint32_t pixels[STEPS][4];
#pragma unroll
            for (int s = 0; s < STEPS; s++) {
                const uint2 even = *(const uint2 *)(evens + taps[s]), odd = *(const uint2 *)(odds + taps[s]);
                pixels[s][0] = even.x, pixels[s][1] = odd.x, pixels[s][2] = even.y, pixels[s][3] = odd.y;
            }
            float sums[N / 2], values[N / 2];
#pragma unroll
            for (int i = 0; i < N / 2; i++)
                sums[i] = shift[i / 4 * 2 + i % 2];
            multiply<N>(sums, pixels, filters + pass * PASS_BYTES);
#pragma unroll
            for (int i = 0; i < N / 2; i++)
                values[i / 2 % 2 * (N / 4) + i / 4 * 2 + i % 2] = sums[i];
            activate_and_pack(q.outlet.activation, values, packed);

            const int pixel = (image * q.out_h + first_y + (row - POOLED) / ZOOM) * q.out_w + x;
            if (!POOLED) {
                if (x < q.out_w)
                    store(pixel, packed);
                if (x + 1 < q.out_w)
                    store(pixel + 1, packed + N / 8);
                continue;
            }
            // A window's third column is the next lane's first, and its last row is the next window's first.
            const bool row_inside = (uint32_t)(top + row) < (uint32_t)p.out_h;
            const bool even_inside = row_inside && (uint32_t)(left + column) < (uint32_t)p.out_w;
            const bool odd_inside = row_inside && left + column + 1 < p.out_w;
#pragma unroll
            for (int i = 0; i < N / 8; i++) {
                const uint32_t even = even_inside ? packed[i] : LOWEST, odd = odd_inside ? packed[N / 8 + i] : LOWEST;
                const uint32_t across = larger(larger(even, odd), __shfl_down_sync(~0u, even, 4));
                packed[i] = larger(above[i], across);
                above[i] = row % 2 ? packed[i] : across;
            }
            if (row && row % 2 == 0 && lane / 4 < POOLED_COLUMNS && x < q.out_w)
                store(pixel, packed);
        }
    }
#endif
}

struct Kernel {
    int steps, channels; // of a pass
    bool pooled;
    void (*function)(Params);

    int pass_bytes() const { return (steps + 3) / 4 * channels * 128; }
};
template <int STEPS, int N, bool POOLED>
constexpr Kernel kernel_of() {
    return {STEPS, N, POOLED, convolve<STEPS, N, POOLED>};
}
const Kernel KERNELS[] = {kernel_of<3, 32, false>(), kernel_of<3, 32, true>(), kernel_of<4, 32, false>(),
                          kernel_of<13, 32, false>(), kernel_of<13, 64, true>()};

const Kernel *kernel_for(const Params &q) {
    for (const Kernel &k : KERNELS)
        if (4 * k.steps >= (int64_t)q.p.kernel_h * q.p.kernel_w && k.pooled == q.pooled)
            return &k;
    return nullptr;
}

struct Packing {
    const Kernel &kernel;
    half *memory;
};

// Of a step's 16 columns, a lane holds two in each half: together the four channels of its tap.
void pack_filter(void *argument, int channel, const float *filter, int64_t count) {
    const Packing &to = *(Packing *)argument;
    const int row = adjacent_channel(channel % to.kernel.channels);
    half *pass = to.memory + channel / to.kernel.channels * to.kernel.pass_bytes() / 2;
    for (int pair = 0; pair < count / 2; pair++) {
        const int step = pair / 8, piece = step % 4 * 2 + pair % 2;
        ci_from_floats(pass + (step / 4 * to.kernel.channels + row) * 64 + (piece ^ row % 8) * 8 + pair / 2 % 4 * 2,
                       CI_F16, filter + 2 * pair, 2);
    }
}

cinfer_status pack(const void *argument, void *memory) {
    const Params &q = *(const Params *)argument;
    Packing packing = {*kernel_for(q), (half *)memory};
    return ci_product_visit_filters(&q.p, 4, pack_filter, &packing);
}

ci_launch_shape shape_of(const Params &q) {
    return {dim3(q.p.batch * q.blocks_down.value * q.blocks_across.value), THREADS,
            (int)(q.weight_bytes + 8 * q.patch_h * q.patch_w.value)};
}

void offer_heights(ci_step *step, Params &q) {
    const ci_product &p = q.p;
    const Kernel &kernel = *kernel_for(q);
    const int zoom = q.pooled ? 2 : 1, columns = q.pooled ? POOLED_COLUMNS : 16;
    q.passes = (int)ci_ceil_div(p.out_channels, kernel.channels);
    q.weight_bytes = q.passes * kernel.pass_bytes();
    // With this width, four taps in a row of the filter or across two meet no bank conflict.
    const int64_t patch_w = ci_round_up(((STRIPS - 1) * columns * zoom + 15) * (int64_t)p.stride_w, 4) +
                            (p.kernel_w - 1) * p.dilation_w + 1;
    for (int rows : {1, 2, 4, 7, 8, 16}) {
        const int64_t patch_h =
            (rows * zoom + q.pooled - 1) * (int64_t)p.stride_h + (p.kernel_h - 1) * p.dilation_h + 1;
        if (rows >= 2 * q.out_h || q.weight_bytes + 8 * (double)patch_h * (double)patch_w > 75 << 10)
            return;
        q.rows = rows;
        q.patch_h = (int)patch_h;
        q.patch_w = Divisor::of(patch_w);
        q.blocks_across = Divisor::of(ci_ceil_div(q.out_w, STRIPS * columns));
        q.blocks_down = Divisor::of(ci_ceil_div(q.out_h, rows));
        const double blocks = ceil((double)shape_of(q).grid.x / step->context->device.multiprocessors);
        const double load = 0.4 + patch_h * patch_w / 1400.0,
                     work = q.passes * (rows * zoom + q.pooled) * (0.03 + kernel.steps * kernel.channels / 3000.0);
        ci_offer(step, rows,
                 1.5 +
                     fmax(ci_roofline(step, 0.85, 1) - CI_LAUNCH_COST, fmax(load + work, blocks * (work + load / 4))) +
                     blocks * load / 50 + work / 2);
    }
}

bool absorb_pool(ci_step *step, Params &q) {
    ci_node *pool = ci_sole_reader(q.p.output.node);
    if (!ci_node_is(pool, "pool2d") || ((const ci_pool2d *)pool->attrs)->mode != CI_POOL_MAX ||
        !ci_shape_equal(&q.p.output.node->tensor.shape, &q.p.head->tensor.shape) ||
        q.p.output.node->tensor.strides[1] != 1)
        return false;
    const ci_window windows[] = {ci_pool2d_window(pool, 0), ci_pool2d_window(pool, 1)};
    for (const ci_window &w : windows)
        if (w.adaptive || w.kernel != 3 || w.stride != 2 || w.dilation != 1 || w.before > 1)
            return false;
    q.pooled = true;
    q.out_h = windows[0].out, q.out_w = windows[1].out, q.pool_top = windows[0].before, q.pool_left = windows[1].before;
    q.p.output = {pool, ci_tensor_pitch(&pool->tensor, ci_order_channels_last(4), q.p.out_channels)};
    return ci_cover(step, pool);
}

void propose(ci_step *step) {
    Params &q = *(Params *)step->state;
    if (step->node->tensor.dtype != CI_F16 || step->context->device.arch < 80 || !ci_node_is(step->node, "conv2d"))
        return;
    ci_product_match(step, step->node, CI_TAKE_ACTIVATIONS, &q.p);
    if (q.p.in_channels > 4 || q.p.groups > 1 || q.p.out_channels > 1024 || !kernel_for(q))
        return;
    q.source = ci_product_source(step, &q.p);
    ci_tensor image = q.source->tensor;
    image.shape.dims[0] = 1;
    if (ci_tensor_span(&image) > INT32_MAX)
        return;
    q.out_h = q.p.out_h, q.out_w = q.p.out_w;
    offer_heights(step, q);
    if (absorb_pool(step, q))
        offer_heights(step, q);
}

cinfer_status prepare(ci_step *step) {
    Params &q = *(Params *)step->state;
    const ci_tensor &source = q.source->tensor;
    q.float_input = source.dtype == CI_F32;
    q.image_stride = source.strides[0];
    q.channel_stride = (int)source.strides[1], q.row_stride = (int)source.strides[2],
    q.column_stride = (int)source.strides[3];
    q.outlet = Outlet::of(q.p);
    q.kernel_w = Divisor::of(q.p.kernel_w);
    CI_TRY(ci_product_constant(step, &q.p, q.pooled ? "pooled stem" : "stem", q.weight_bytes, pack, &q,
                               (const void **)&q.weights));
    return ci_product_shift(step, &q.p, &q.outlet.shift);
}

cinfer_status run(ci_step *step) {
    Params &q = *(Params *)step->state;
    q.input = q.source->tensor.data;
    return launch(step, kernel_for(q)->function, shape_of(q), q);
}

} // namespace

extern "C" const ci_impl ci_product_stem = {.name = "product_stem",
                                            .backend = CI_NATIVE,
                                            .state_size = sizeof(Params),
                                            .propose = propose,
                                            .prepare = prepare,
                                            .run = run};
