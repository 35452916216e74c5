// A net's first convolution, over at most four channels, on tensor cores. It reads the caller's input in whatever type
// and layout that has, and absorbs a 3x3 max pool of stride 2, so that neither a converted input nor the unpooled
// result reaches memory.
//
// A block keeps a patch of the input in shared memory, four halves a pixel. Each warp holds the filters of 32 channels
// in registers and walks down a strip that is 16 pixels wide. One mma step sums four taps.
#include "pool2d/pool2d.h"
#include "product/epilogue.cuh"
#include "product/impls.h"

#include <math.h>

namespace {

constexpr int MOST_THREADS = 128, IN_FLIGHT = 8; // pixels that a thread loads at once
constexpr int POOLED_COLUMNS = 7;                // from a strip's 16

struct Params {
    ci_product p;
    const ci_node *source;
    const void *input;
    bool float_input, pooled;
    int64_t image_stride;
    int channel_stride, row_stride, column_stride;
    const uint4 *weights; // [32 channels][step][half of them][lane]: mma's second operands
    Outlet outlet;
    int steps, out_h, out_w, pool_top, pool_left; // the sizes are those after any pooling
    int rows, strips, channel_warps;              // a block's output rows, and its warps across columns and channels
    int patch_h;
    Divisor patch_w, blocks_across, blocks_down;
};

template <class T>
CI_DEVICE void load_patch(const Params &q, int image, int top, int left) {
    const int count = q.patch_h * q.patch_w.value;
    const T *from = (const T *)q.input + image * q.image_stride;
    for (int first = threadIdx.x; first < count; first += IN_FLIGHT * blockDim.x) {
        T values[IN_FLIGHT][4];
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; i++) {
            uint32_t y = first + i * blockDim.x;
            const bool wanted = y < (uint32_t)count;
            const uint32_t x = q.patch_w.take_remainder(y) + left;
            y += top;
            const bool inside = wanted && y < (uint32_t)q.p.in_h && x < (uint32_t)q.p.in_w;
#pragma unroll
            for (int c = 0; c < 4; c++)
                values[i][c] = inside && c < q.p.in_channels
                                   ? from[y * q.row_stride + x * q.column_stride + c * q.channel_stride]
                                   : T(0.f);
        }
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; i++)
            if (first + i * (int)blockDim.x < count)
                ((Vector<half, 4> *)shared_memory())[first + i * blockDim.x] = {
                    {(half)values[i][0], (half)values[i][1], (half)values[i][2], (half)values[i][3]}};
    }
}

CI_DEVICE uint32_t larger(uint32_t a, uint32_t b) {
    return bits_as<uint32_t>(__hmax2_nan(bits_as<half2>(a), bits_as<half2>(b)));
}

template <int STEPS, bool POOLED>
__global__ __launch_bounds__(MOST_THREADS, STEPS > 7 ? 3 : 4) void convolve(const __grid_constant__ Params q) {
#if CI_ARCH >= 80
    constexpr int ZOOM = POOLED ? 2 : 1, COLUMNS = POOLED ? POOLED_COLUMNS : 16;
    constexpr uint32_t LOWEST = 0xfc00fc00; // two minus infinities
    const ci_product &p = q.p;
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, strip = warp / q.channel_warps;
    const int channels = blockIdx.y * q.channel_warps + warp % q.channel_warps, channel = 32 * channels + lane % 4 * 8;
    uint32_t image = blockIdx.x;
    const int block_x = q.blocks_across.take_remainder(image) * q.strips * COLUMNS,
              first_y = q.blocks_down.take_remainder(image) * q.rows;
    const int top = first_y * ZOOM - q.pool_top, left = block_x * ZOOM - q.pool_left; // in the convolution's result

    // A lane takes two adjacent pixels of the strip, and one tap of each step.
    const int column = strip * COLUMNS * ZOOM + lane / 4 * 2;
    uint4 weights[STEPS][2];
    int taps[STEPS];
#pragma unroll
    for (int s = 0; s < STEPS; s++) {
        const int tap = min(4 * s + lane % 4, p.kernel_h * p.kernel_w - 1),
                  row = (int)((tap + 0.5f) * fast_reciprocal(p.kernel_w));
        taps[s] = row * p.dilation_h * q.patch_w.value + (tap - row * p.kernel_w) * p.dilation_w + column * p.stride_w;
        weights[s][0] = q.weights[(channels * STEPS + s) * 64 + lane];
        weights[s][1] = q.weights[(channels * STEPS + s) * 64 + 32 + lane];
    }
    float shift[8];
#pragma unroll
    for (int i = 0; i < 8; i++)
        shift[i] = q.outlet.shift[min(channel + i, p.out_channels - 1)];
    wait_for_inputs();
    release_next_kernel();
    (q.float_input ? load_patch<float>(q, image, top * p.stride_h - p.pad_top, left * p.stride_w - p.pad_left)
                   : load_patch<half>(q, image, top * p.stride_h - p.pad_top, left * p.stride_w - p.pad_left));
    __syncthreads();

    const int x = block_x + strip * COLUMNS + lane / 4 * (POOLED ? 1 : 2),
              rows = min(q.rows, q.out_h - first_y) * ZOOM + POOLED;
    if (block_x + strip * COLUMNS >= q.out_w || 32 * channels >= p.out_channels)
        return;
    uint32_t above[4] = {};
    for (int row = 0; row < rows; row++) {
        const uint2 *line = (const uint2 *)shared_memory() + row * p.stride_h * q.patch_w.value;
        float sums[4][4];
#pragma unroll
        for (int i = 0; i < 16; i++)
            sums[i / 4][i % 4] = shift[i / 4 * 2 + i % 2];
#pragma unroll
        for (int s = 0; s < STEPS; s++) {
            const uint2 even = line[taps[s]], odd = line[taps[s] + p.stride_w];
            const uint32_t a[4] = {even.x, odd.x, even.y, odd.y};
#pragma unroll
            for (int j = 0; j < 2; j++) {
                mma(sums[2 * j], a, weights[s][j].x, weights[s][j].y);
                mma(sums[2 * j + 1], a, weights[s][j].z, weights[s][j].w);
            }
        }
        float values[16];
        uint32_t packed[8];
#pragma unroll
        for (int i = 0; i < 16; i++)
            values[i] = sums[i % 8 / 2][i / 8 * 2 + i % 2];
        activate_and_pack(q.outlet.activation, values, packed);

        const int pixel = (image * q.out_h + first_y + (row - POOLED) / ZOOM) * q.out_w + x;
        if (!POOLED) {
#pragma unroll
            for (int i = 0; i < 2; i++)
                if (x + i < q.out_w)
                    q.outlet.store_eight(pixel + i, channel,
                                         {packed[4 * i], packed[4 * i + 1], packed[4 * i + 2], packed[4 * i + 3]});
            continue;
        }
        // A window's third column is the next lane's first, and its last row is the next window's first.
        const bool row_inside = (uint32_t)(top + row) < (uint32_t)p.out_h;
        const bool even_inside = row_inside && (uint32_t)(left + column) < (uint32_t)p.out_w;
        const bool odd_inside = row_inside && left + column + 1 < p.out_w;
        uint32_t window[4];
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const uint32_t even = even_inside ? packed[i] : LOWEST;
            const uint32_t across =
                larger(larger(even, odd_inside ? packed[4 + i] : LOWEST), __shfl_down_sync(~0u, even, 4));
            window[i] = larger(above[i], across);
            above[i] = row % 2 ? window[i] : across;
        }
        if (row && row % 2 == 0 && lane / 4 < POOLED_COLUMNS && x < q.out_w)
            q.outlet.store_eight(pixel, channel, window);
    }
#endif
}

struct Kernels {
    int steps;
    void (*plain)(Params), (*pooled)(Params);
};
const Kernels KERNELS[] = {{3, convolve<3, false>, convolve<3, true>},
                           {4, convolve<4, false>, nullptr},
                           {9, convolve<9, false>, nullptr},
                           {13, convolve<13, false>, convolve<13, true>}};

const Kernels *kernels_for(const Params &q) {
    for (const Kernels &k : KERNELS)
        if (4 * k.steps >= (int64_t)q.p.kernel_h * q.p.kernel_w && (k.pooled || !q.pooled))
            return &k;
    return nullptr;
}

struct Packing {
    const Params &q;
    half *memory;
};

// A lane's two operands of a step hold all four channels of its tap.
void pack_filter(void *argument, int channel, const float *filter, int64_t count) {
    const Packing &to = *(Packing *)argument;
    const int tile = channel % 8 / 2, column = channel % 32 / 8 * 2 + channel % 2;
    for (int tap = 0; tap < count / 4; tap++) {
        const int vector = (channel / 32 * to.q.steps + tap / 4) * 64 + tile / 2 * 32 + column * 4 + tap % 4;
        ci_from_floats(to.memory + 8 * vector + tile % 2 * 4, CI_F16, filter + 4 * tap, 4);
    }
}

cinfer_status pack(const void *argument, void *memory) {
    Packing packing = {*(const Params *)argument, (half *)memory};
    return ci_product_visit_filters(&packing.q.p, 4, pack_filter, &packing);
}

ci_launch_shape shape_of(const Params &q) {
    const unsigned blocks = q.p.batch * q.blocks_down.value * q.blocks_across.value;
    return {dim3(blocks, (unsigned)ci_ceil_div(q.p.out_channels, 32 * q.channel_warps)),
            32 * q.strips * q.channel_warps, (int)(8 * q.patch_h * q.patch_w.value)};
}

void offer_heights(ci_step *step, Params &q) {
    const ci_product &p = q.p;
    const int zoom = q.pooled ? 2 : 1, columns = q.pooled ? POOLED_COLUMNS : 16;
    q.steps = kernels_for(q)->steps;
    q.channel_warps = (int)ci_min(ci_ceil_div(p.out_channels, 32), 4);
    q.strips = 4 / q.channel_warps;
    const int64_t patch_w =
        ((q.strips - 1) * columns * zoom + 15) * (int64_t)p.stride_w + (p.kernel_w - 1) * p.dilation_w + 1;
    for (q.rows = 1; q.rows <= 16 && q.rows < 2 * q.out_h; q.rows = q.rows == 4 ? 7 : 2 * q.rows) {
        const int64_t patch_h =
            (q.rows * zoom + q.pooled - 1) * (int64_t)p.stride_h + (p.kernel_h - 1) * p.dilation_h + 1;
        if ((double)patch_h * (double)patch_w > 6000)
            return;
        q.patch_h = (int)patch_h;
        q.patch_w = Divisor::of(patch_w);
        q.blocks_across = Divisor::of(ci_ceil_div(q.out_w, q.strips * columns));
        q.blocks_down = Divisor::of(ci_ceil_div(q.out_h, q.rows));
        const dim3 grid = shape_of(q).grid;
        const double blocks = ceil((double)grid.x * grid.y / step->context->device.multiprocessors);
        const double load = 0.4 + patch_h * patch_w / 1400.0,
                     work = (q.rows * zoom + q.pooled) * (0.03 + 0.016 * q.steps);
        ci_offer(step, q.rows, fmax(ci_roofline(step, 0.85, 1), 1.5 + fmax(load + work, blocks * (work + load / 4))));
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
    if (q.p.in_channels > 4 || q.p.groups > 1 || q.p.out_channels > 1024 || !kernels_for(q))
        return;
    ci_node *input = q.p.input.node;
    q.source = ci_node_is(input, "copy") && ci_sole_reader(input) && ci_cover(step, input) ? input->inputs[0] : input;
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
    const size_t bytes = shape_of(q).grid.y * q.channel_warps * q.steps * 64 * sizeof(uint4);
    CI_TRY(ci_product_constant(step, &q.p, "stem", bytes, pack, &q, (const void **)&q.weights));
    return ci_product_shift(step, &q.p, &q.outlet.shift);
}

cinfer_status run(ci_step *step) {
    Params &q = *(Params *)step->state;
    q.input = q.source->tensor.data;
    return launch(step, q.pooled ? kernels_for(q)->pooled : kernels_for(q)->plain, shape_of(q), q);
}

} // namespace

extern "C" const ci_impl ci_product_stem = {.name = "product_stem",
                                            .backend = CI_NATIVE,
                                            .state_size = sizeof(Params),
                                            .propose = propose,
                                            .prepare = prepare,
                                            .run = run};
