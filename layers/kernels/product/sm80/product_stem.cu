// A net's first convolution, over at most four channels, on tensor cores. It reads the caller's input in whatever type
// and layout that has, and absorbs a 3x3 max pool of stride 2, so that neither a converted input nor the unpooled
// result reaches memory. It can round its results to 8 bits.
//
// A block keeps the filters and a patch of the input, four elements of 16 bits a pixel, in shared memory. Each of its
// warps walks down a strip that is 16 pixels wide. One step of the sum covers four taps.
#include "kernels/parts/ring.cuh"
#include "kernels/product/tiles.cuh"
#include "pool2d/pool2d.h"

namespace {

constexpr int STRIPS = 4, THREADS = 32 * STRIPS;
constexpr int POOLED_COLUMNS = 7; // from a strip's 16

struct Params {
    ci_product p;
    const ci_node *source;
    const void *input;
    ci_dtype input_type;
    bool pooled;
    int64_t image_stride;
    int channel_stride, row_stride, column_stride;
    const uint4 *weights; // [pass][four steps][channel of the pass][64], swizzled as in shared memory
    Output output;
    Narrowing narrowing;
    int out_h, out_w, pool_top, pool_left; // the sizes are those after any pooling
    int rows, passes, weight_bytes;        // a block's output rows, and its passes over them for further channels
    int patch_h;
    Divisor kernel_w, patch_w, blocks_across, blocks_down;
};

// ---------------------------------------------------------------- the patch

// A channel that the image lacks has zeros for weights, so it may repeat the last one.
template <class T, class From, int CHANNELS>
CI_DEVICE void load_patch_from(const Params &q, int image, int top, int left) {
    const int count = q.patch_h * q.patch_w.value;
    const From *planes[CHANNELS];
#pragma unroll
    for (int c = 0; c < CHANNELS; c++) {
        planes[c] = (const From *)q.input + image * q.image_stride + min(c, q.p.in_channels - 1) * q.channel_stride;
        pin(planes[c]);
    }
    const auto convert = [](From x) {
        if constexpr (std::is_same_v<From, T>)
            return x;
        else
            return (T)(float)x;
    };
    constexpr int IN_FLIGHT = 12; // pixels that a thread loads at once
    for (int first = threadIdx.x; first < count; first += IN_FLIGHT * THREADS) {
        From values[IN_FLIGHT][4] = {};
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
                ((Vector<T, 4> *)(shared_memory() + q.weight_bytes))[first + i * THREADS] = {
                    {convert(values[i][0]), convert(values[i][1]), convert(values[i][2]), convert(values[i][3])}};
    }
}

// The input is the caller's floats or halves, or of the kernel's own type.
template <class T>
CI_DEVICE void load_patch(const Params &q, int image, int top, int left) {
    const auto load = [&]<class From>(From) {
        q.p.in_channels == 4 ? load_patch_from<T, From, 4>(q, image, top, left)
                             : load_patch_from<T, From, 3>(q, image, top, left);
    };
    if (q.input_type == CI_F32)
        load(float());
    else if (std::is_same_v<T, half> || q.input_type == CI_F16)
        load(half());
    else
        load(T());
}

// ---------------------------------------------------------------- one row of a strip

// Where a lane finds its tap of each step, for the first of its two adjacent pixels: in bytes from the start of a line.
template <int STEPS>
CI_DEVICE void locate_taps(uint32_t (&taps)[STEPS], const Params &q, int column) {
#pragma unroll
    for (int s = 0; s < STEPS; s++) {
        uint32_t tap = min(4 * s + threadIdx.x % 4, q.p.kernel_h * q.p.kernel_w - 1);
        taps[s] = q.kernel_w.take_remainder(tap) * q.p.dilation_w + column * q.p.stride_w;
        taps[s] = 8 * (taps[s] + tap * q.p.dilation_h * q.patch_w.value);
        pin(taps[s]);
    }
}

template <int STEPS>
CI_DEVICE void gather_row(uint32_t (&pixels)[STEPS][4], const Params &q, int row, const uint32_t (&taps)[STEPS]) {
    const char *evens = shared_memory() + q.weight_bytes + 8 * row * q.p.stride_h * q.patch_w.value,
               *odds = evens + 8 * q.p.stride_w;
#pragma unroll
    for (int s = 0; s < STEPS; s++) {
        const uint2 even = *(const uint2 *)(evens + taps[s]), odd = *(const uint2 *)(odds + taps[s]);
        pixels[s][0] = even.x, pixels[s][1] = odd.x, pixels[s][2] = even.y, pixels[s][3] = odd.y;
    }
}

// Adds the row times N filters to `sums`.
template <class T, int N, int STEPS>
CI_DEVICE void multiply(float (&sums)[N / 2], uint32_t (&pixels)[STEPS][4], uint32_t filters) {
#if CI_HOPPER
    pin_all(sums);
    pin_all(pixels);
    wgmma_fence();
#pragma unroll
    for (int s = 0; s < STEPS; s++)
        wgmma<T>(sums, pixels[s], swizzled_operand(filters + s / 4 * N * CI_ROW_BYTES) + s % 4 * 2, 1);
    wgmma_commit();
    wgmma_wait<0>();
    pin_all(sums);
#else
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int i = 0; i < STEPS * N / 16; i++) {
        const int s = i / (N / 16), j = i % (N / 16);
        uint32_t b[4];
        load_matrices(b, filters + (s / 4 * N + 16 * j) * CI_ROW_BYTES +
                             ci_swizzled(lane % 8 + lane / 16 * 8, s % 4 * 2 + lane / 8 % 2));
        mma<T>(*(float(*)[4])(sums + 8 * j), pixels[s], b[0], b[1]);
        mma<T>(*(float(*)[4])(sums + 8 * j + 4), pixels[s], b[2], b[3]);
    }
#endif
}

// Takes row `y` of the convolution's result into the pooling windows, and leaves those windows so far in the first half
// of `words`. A window's third column is the next lane's first, and its last row is the next window's first.
template <class T, int WORDS>
CI_DEVICE void pool_row(uint32_t (&words)[2 * WORDS], uint32_t (&above)[WORDS], const ci_product &p, int y, int x,
                        bool middle) {
    const uint32_t lowest = pack<T>(-INFINITY, -INFINITY);
    const bool row_inside = (uint32_t)y < (uint32_t)p.out_h;
    const bool even_inside = row_inside && (uint32_t)x < (uint32_t)p.out_w, odd_inside = row_inside && x + 1 < p.out_w;
#pragma unroll
    for (int i = 0; i < WORDS; i++) {
        const uint32_t even = even_inside ? words[i] : lowest, odd = odd_inside ? words[WORDS + i] : lowest;
        const uint32_t across = larger_pairs<T>(larger_pairs<T>(even, odd), __shfl_down_sync(~0u, even, 4));
        words[i] = larger_pairs<T>(above[i], across);
        above[i] = middle ? words[i] : across;
    }
}

template <class T, int STEPS, int N, bool POOLED, bool NARROWED>
__global__ __launch_bounds__(THREADS, STEPS > 7 ? 3 : 6) void convolve(const __grid_constant__ Params q) {
    if (!Element<T>::MULTIPLIED)
        return;
    constexpr int ZOOM = POOLED ? 2 : 1, COLUMNS = POOLED ? POOLED_COLUMNS : 16,
                  PASS_BYTES = (STEPS + 3) / 4 * N * CI_ROW_BYTES;
    const ci_product &p = q.p;
    const int lane = threadIdx.x % 32, strip = threadIdx.x / 32;
    uint32_t image = blockIdx.x;
    const int block_x = q.blocks_across.take_remainder(image) * STRIPS * COLUMNS,
              first_y = q.blocks_down.take_remainder(image) * q.rows;
    const int top = first_y * ZOOM - q.pool_top, left = block_x * ZOOM - q.pool_left; // in the convolution's result
    const int column = strip * COLUMNS * ZOOM + lane / 4 * 2,
              x = block_x + strip * COLUMNS + lane / 4 * (POOLED ? 1 : 2);
    const int rows = min(q.rows, q.out_h - first_y) * ZOOM + POOLED;

    // Fetch: the filters before the wait, and the patch after it.
    const uint32_t filters = shared_address(shared_memory());
    for (int i = threadIdx.x; i < q.weight_bytes / 16; i += THREADS)
        copy_async(filters + 16 * i, q.weights + i);
    copy_commit();
    wait_for_inputs();
    release_next_kernel();
    load_patch<T>(q, image, top * p.stride_h - p.pad_top, left * p.stride_w - p.pad_left);
    uint32_t taps[STEPS];
    locate_taps(taps, q, column);
    copy_wait<0>();
#if CI_HOPPER
    async_fence();
#endif
    __syncthreads();

    for (int pass = 0; pass < q.passes; pass++) {
        // Of each 32 channels a lane has eight adjacent ones, in `words` first for one pixel and then for the other.
        const int channel = N * pass + lane % 4 * 8;
        float shift[N / 4];
        uint32_t words[N / 4], above[N / 8] = {};
#pragma unroll
        for (int i = 0; i < N / 4; i++)
            shift[i] = q.output.shift[channel + i / 8 * 32 + i % 8];
        const auto store = [&](int pixel, const uint32_t *results) {
#pragma unroll
            for (int i = 0; i < N / 8; i += 4)
                if constexpr (!NARROWED)
                    q.output.store<T>(pixel, channel + 8 * i, q.output.channels, results + i);
                else if (channel + 8 * i < q.output.channels)
                    *(uint2 *)((char *)q.output.data + pixel * q.output.pitch + channel + 8 * i) =
                        q.narrowing.apply({results[i], results[i + 1], results[i + 2], results[i + 3]});
        };
        for (int row = 0; row < rows; row++) {
            // Multiply.
            uint32_t pixels[STEPS][4];
            float sums[N / 2], values[N / 2];
            gather_row(pixels, q, row, taps);
#pragma unroll
            for (int i = 0; i < N / 2; i++)
                sums[i] = shift[i / 4 * 2 + i % 2];
            multiply<T, N>(sums, pixels, filters + pass * PASS_BYTES);

            // Finish.
#pragma unroll
            for (int i = 0; i < N / 2; i++)
                values[i / 2 % 2 * (N / 4) + i / 4 * 2 + i % 2] = sums[i];
            activate_and_pack<T>(q.output.activation, values, words);
            const int pixel = (image * q.out_h + first_y + (row - POOLED) / ZOOM) * q.out_w + x;
            if constexpr (POOLED) {
                pool_row<T>(words, above, p, top + row, left + column, row % 2);
                if (row && row % 2 == 0 && lane / 4 < POOLED_COLUMNS && x < q.out_w)
                    store(pixel, words);
            } else {
                if (x < q.out_w)
                    store(pixel, words);
                if (x + 1 < q.out_w)
                    store(pixel + 1, words + N / 8);
            }
        }
    }
}

// ---------------------------------------------------------------- the host

constexpr struct Kernel {
    int steps, channels; // of a pass
    bool pooled;

    int pass_bytes() const { return (steps + 3) / 4 * channels * CI_ROW_BYTES; }
} KERNELS[] = {{3, 32, false}, {3, 32, true}, {4, 32, false}, {13, 32, false}, {13, 64, true}};

const Kernel *kernel_for(const Params &q) {
    for (const Kernel &k : KERNELS)
        if (4 * k.steps >= (int64_t)q.p.kernel_h * q.p.kernel_w && k.pooled == q.pooled)
            return &k;
    return nullptr;
}

struct Packing {
    const Kernel &kernel;
    ci_dtype dtype;
    char *memory;
};

// Of a step's 16 columns, a lane holds two in each half: together the four channels of its tap.
void pack_filter(void *argument, int channel, const float *filter, int64_t count) {
    const Packing &to = *(Packing *)argument;
    const int row = ci_filter_place(channel % to.kernel.channels, CI_EIGHT_ADJACENT);
    char *pass = to.memory + channel / to.kernel.channels * to.kernel.pass_bytes();
    for (int pair = 0; pair < count / 2; pair++) {
        const int step = pair / 8, piece = step % 4 * 2 + pair % 2;
        ci_from_floats(pass + ci_swizzled(step / 4 * to.kernel.channels + row, piece) + pair / 2 % 4 * 4, to.dtype,
                       filter + 2 * pair, 2);
    }
}

cinfer_status pack_filters(const void *argument, void *memory) {
    const Params &q = *(const Params *)argument;
    Packing packing = {*kernel_for(q), q.p.head->tensor.dtype, (char *)memory};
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
        if (rows >= 2 * q.out_h || q.weight_bytes + 8 * (double)patch_h * (double)patch_w >
                                       (double)ci_min(75 << 10, step->context->device.shared_bytes))
            return;
        q.rows = rows;
        q.patch_h = (int)patch_h;
        q.patch_w = Divisor::of(patch_w);
        q.blocks_across = Divisor::of(ci_ceil_div(q.out_w, STRIPS * columns));
        q.blocks_down = Divisor::of(ci_ceil_div(q.out_h, rows));
        // Microseconds on an H100, whose multiprocessors the device's are compared with.
        constexpr double START = 1.5, LOAD = 0.4, PIXEL = 1 / 1400.0, ROW = 0.03, PRODUCT = 1 / 3000.0;
        const ci_device &device = step->context->device;
        const double blocks = ceil((double)shape_of(q).grid.x / device.multiprocessors),
                     load = LOAD + patch_h * patch_w * PIXEL;
        const double work = q.passes * (rows * zoom + q.pooled) *
                            (ROW + kernel.steps * kernel.channels * PRODUCT * ci_mma_slowness(&device));
        const double busy = fmax(load + work, blocks * (work + load / 4));
        ci_offer_variant(
            step, START + fmax(ci_roofline(step, 0.85, 1) - CI_LAUNCH_COST, busy) + blocks * load / 50 + work / 2,
            "rows %d", rows);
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
    if (!multiplies_16_bits(step) || !ci_node_is(step->node, "conv2d"))
        return;
    if (!ci_product_match(step, step->node, CI_TAKE_ACTIVATIONS, &q.p) || q.p.in_channels > 4 || q.p.groups > 1 ||
        q.p.out_channels > 1024 || !kernel_for(q))
        return;
    q.source = ci_product_source(step, &q.p);
    ci_tensor image = q.source->tensor;
    image.shape.dims[0] = 1;
    if (ci_tensor_span(&image) > INT32_MAX || (image.dtype == CI_BF16 && step->node->tensor.dtype != CI_BF16))
        return;
    q.out_h = q.p.out_h, q.out_w = q.p.out_w;
    offer_heights(step, q);
    if (absorb_pool(step, q))
        offer_heights(step, q);
    if (ci_covers(step, q.p.output.node) && ci_product_match_quantize(step, &q.p))
        offer_heights(step, q);
}

cinfer_status prepare(ci_step *step) {
    Params &q = *(Params *)step->state;
    const ci_tensor &source = q.source->tensor;
    q.input_type = source.dtype;
    q.image_stride = source.strides[0];
    q.channel_stride = (int)source.strides[1], q.row_stride = (int)source.strides[2],
    q.column_stride = (int)source.strides[3];
    q.output = Output::of(q.p);
    q.narrowing = Narrowing::to(q.p.output.node->tensor);
    q.kernel_w = Divisor::of(q.p.kernel_w);
    CI_TRY(ci_product_constant(step, &q.p, q.pooled ? "pooled stem" : "stem", q.weight_bytes, pack_filters, &q,
                               (const void **)&q.weights));
    return ci_product_shift(step, &q.p, &q.output.shift);
}

cinfer_status run(ci_step *step) {
    Params &q = *(Params *)step->state;
    q.input = q.source->tensor.data;
    return with_16_bits(step->node->tensor.dtype, [&]<class T>() {
        return with_index<CI_COUNT(KERNELS)>((int)(kernel_for(q) - KERNELS), [&]<int I>() {
            constexpr Kernel K = KERNELS[I];
            return launch(step,
                          ci_product_writes_8_bits(&q.p) ? convolve<half, K.steps, K.channels, K.pooled, true>
                                                         : convolve<T, K.steps, K.channels, K.pooled, false>,
                          shape_of(q), q);
        });
    });
}

} // namespace

extern "C" const ci_impl ci_product_stem = {.name = "product_stem",
                                            .backend = CI_NATIVE,
                                            .state_size = sizeof(Params),
                                            .propose = propose,
                                            .prepare = prepare,
                                            .run = run};
