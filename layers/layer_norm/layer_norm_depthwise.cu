// A 7x7 depthwise convolution and the layer norm over its channels, as one kernel in 16 bits.
//
// The convolution is bound by instruction issue. So a thread keeps the weights of two channels in registers and walks
// down a strip two pixels wide: it converts each input once and uses it for up to 14 products. A block's tile has all
// channels of some neighbouring strips; it is collected in shared memory and normalised from there.
#include "kernels/product/product.h"
#include "layer_norm/layer_norm.h"
#include "layer_norm/row.cuh"

namespace {

constexpr int K = 7, WIDTH = 2, SPAN = WIDTH + K - 1, MAX_THREADS = 384;
constexpr int VECTORS = 3;                          // of a pixel, for each thread that normalises it
constexpr int DEPTH = 8, ROW_BYTES = SPAN * 128;    // a warp's ring of input rows, each [SPAN][32 pairs of channels]
constexpr int WEIGHT_VECTORS = (K * K + 2 + 3) / 4; // a pair of channels has its taps in 16 bits, then two float shifts

struct Params {
    const uint16_t *input;
    uint16_t *output;
    const uint4 *weights; // [WEIGHT_VECTORS][pairs]
    const float *weight, *bias;
    int64_t input_pitch, output_pitch, row_bytes, half_span_bytes; // the last two are of the input
    int in_h, in_w, out_h, out_w, pad_top, pad_left;
    Divisor pairs, tile_width, across, down;
    int tile_height, tiles, lanes_log2;
    float inverse_count, eps;
    bool backwards; // every other step takes its tiles last to first, and so starts on what is still in L2
};

struct State {
    ci_product product;
    Params params;
    ci_launch_shape shape;
};

// Its input rows are numbered from the top of the first window. Those from `first` to before `end` are walked: all of
// them for a fixed HEIGHT, else those inside the image.
template <int HEIGHT>
struct Tile {
    int image, y, x, height, first, end;

    __device__ Tile(const Params &p, uint32_t number) {
        number = p.backwards ? p.tiles - 1 - number : number;
        x = p.across.take_remainder(number) * p.tile_width.value;
        y = p.down.take_remainder(number) * p.tile_height;
        image = number;
        height = min(p.tile_height, p.out_h - y);
        first = HEIGHT ? 0 : max(0, p.pad_top - y);
        end = HEIGHT ? HEIGHT + K - 1 : min(height + K - 1, p.in_h + p.pad_top - y);
    }
};

// One thread's part in filling its warp's ring: 8 channels of two columns of each row.
struct Feed {
    const char *from;
    unsigned y, limit[2]; // rows of a column from its limit on become zeros

    template <int HEIGHT>
    __device__ Feed(const Params &p, const Tile<HEIGHT> &tile) {
        uint32_t strip = threadIdx.x / 32 * 32 + threadIdx.x % 8 * 4;
        const int channel = 2 * p.pairs.take_remainder(strip), top = tile.y - p.pad_top;
        const int x = tile.x + WIDTH * strip - p.pad_left + threadIdx.x % 32 / 8, end = min(p.in_h, top + tile.end);
        y = top + tile.first;
        from = (const char *)(p.input + x * p.input_pitch + channel) + (tile.image * p.in_h + (int)y) * p.row_bytes;
        limit[0] = (unsigned)x < (unsigned)p.in_w ? end : 0;
        limit[1] = (unsigned)(x + SPAN / 2) < (unsigned)p.in_w ? end : 0;
    }

    __device__ __forceinline__ void next(const Params &p, uint32_t to) {
        copy_async_if(to, from, y < limit[0]);
        copy_async_if(to + ROW_BYTES / 2, from + p.half_span_bytes, y < limit[1]);
        from += p.row_bytes;
        y++;
    }
    __device__ __forceinline__ void start(const Params &p, const char *ring) {
#pragma unroll
        for (int row = 0; row < DEPTH - 1; row++) {
            next(p, shared_address(ring) + threadIdx.x % 32 * 16 + row * ROW_BYTES);
            copy_commit();
        }
    }
};

// Pixels lie in `staged` row by row.
template <class T, int HEIGHT>
CI_DEVICE void normalize_tile(const Params &p, const Tile<HEIGHT> &tile, const uint4 *staged, const float *affine) {
    const int lanes = 1 << p.lanes_log2, lane = threadIdx.x & (lanes - 1), vectors = p.pairs.value / 4;
    const int held = (vectors - lane + lanes - 1) >> p.lanes_log2, pixels = tile.height * p.tile_width.value;
    uint16_t *corner = p.output + (((int64_t)tile.image * p.out_h + tile.y) * p.out_w + tile.x) * p.output_pitch;
    for (int first = 0; first >> p.lanes_log2 < pixels; first += blockDim.x) {
        const int pixel = (first + threadIdx.x) >> p.lanes_log2;
        float x[VECTORS][8];
#pragma unroll
        for (int v = 0; v < VECTORS; v++)
            widen<T>(x[v], v < held && pixel < pixels ? staged[pixel * vectors + v * lanes + lane] : uint4{});
        const float scale =
            centre_row(x, held, p.inverse_count, p.eps, [&](float a) { return sum_within_warp(a, lanes); });

        uint32_t row = pixel;
        const int column = p.tile_width.take_remainder(row);
        uint4 *to = (uint4 *)(corner + (int)(row * p.out_w + column) * p.output_pitch) + lane;
#pragma unroll
        for (int v = 0; v < VECTORS; v++)
            if (v < held && pixel < pixels && tile.x + column < p.out_w) {
                Affine<T> own;
                own.load(affine, affine + 8 * vectors, v * lanes + lane);
                to[v * lanes] = own.apply(x[v], scale);
            }
    }
}

// A thread's filters, for its pair of channels.
struct Filters {
    float2 taps[K * K], shift;

    template <class T>
    __device__ __forceinline__ void load(const Params &p, int pair) {
        Vector<uint32_t, 4> packed[WEIGHT_VECTORS];
#pragma unroll
        for (int i = 0; i < WEIGHT_VECTORS; i++)
            packed[i] = bits_as<Vector<uint32_t, 4>>(p.weights[i * p.pairs.value + pair]);
        const auto word = [&](int i) { return packed[i / 4].at[i % 4]; };
        shift = {bits_as<float>(word(K * K)), bits_as<float>(word(K * K + 1))};
#pragma unroll
        for (int i = 0; i < K * K; i++) {
            taps[i] = unpack<T>(word(i));
            pin(taps[i].x), pin(taps[i].y);
        }
    }

    // Takes in input row r, after which sums[j] is output row r - j so far.
    __device__ __forceinline__ void add_row(float2 (&sums)[K][WIDTH], const float2 (&x)[SPAN]) const {
#pragma unroll
        for (int i = 0; i < K * K * WIDTH; i++) {
            const int j = K - 1 - i / (K * WIDTH), tap = i / WIDTH % K, column = i % WIDTH;
            const float2 sum = tap ? sums[j][column] : j ? sums[j - 1][column] : shift;
            const float2 w = taps[j * K + tap], value = x[tap + column];
            sums[j][column] = {fmaf(value.x, w.x, sum.x), fmaf(value.y, w.y, sum.y)};
        }
    }
};

// Walks down the tile, with the feed DEPTH - 1 rows ahead in the warp's ring. keep(row, sums) gets each output row.
template <class T, int HEIGHT, class Keep>
CI_DEVICE void convolve_strip(const Params &p, const Tile<HEIGHT> &tile, const Filters &filters, Feed &feed,
                              const char *ring, Keep keep) {
    constexpr int RING_MASK = DEPTH * ROW_BYTES - 1;
    const int lane = threadIdx.x % 32;
    float2 sums[K][WIDTH];
#pragma unroll
    for (int i = 0; i < K * WIDTH; i++)
        sums[i / WIDTH][i % WIDTH] = filters.shift;
#pragma unroll(HEIGHT ? HEIGHT + K - 1 : 1)
    for (int r = tile.first, slot = 0; r < tile.end; r++, slot = (slot + ROW_BYTES) & RING_MASK) {
        copy_wait<DEPTH - 2>();
        __syncwarp();
        float2 x[SPAN];
#pragma unroll
        for (int i = 0; i < SPAN; i++)
            x[i] = unpack<T>(((const uint32_t *)(ring + slot))[32 * i + lane]);
        if (!HEIGHT || r + DEPTH - 1 < tile.end)
            feed.next(p, shared_address(ring) + lane * 16 + ((slot - ROW_BYTES) & RING_MASK));
        copy_commit();
        filters.add_row(sums, x);
        keep(r - (K - 1), sums[K - 1]);
    }
#pragma unroll
    for (int j = 0; j < K - 1; j++) // windows that end below the image
        keep(tile.end - 1 - j, sums[j]);
    copy_wait<0>();
}

// Shared memory has each warp's ring, the norm's weights and biases, and the tile before its norm.
// A HEIGHT of 0 serves tiles of any height. The others are unrolled, for the sake of latency.
template <class T, int HEIGHT>
__global__ void __launch_bounds__(MAX_THREADS, 1) convolve_and_normalize(const __grid_constant__ Params p) {
    const int pairs = p.pairs.value, row_pairs = p.tile_width.value * pairs;
    const char *ring = shared_memory() + threadIdx.x / 32 * DEPTH * ROW_BYTES;
    float *affine = (float *)(shared_memory() + blockDim.x / 32 * DEPTH * ROW_BYTES);
    uint32_t *staged = (uint32_t *)(affine + 4 * pairs);
    uint32_t strip = threadIdx.x;
    const int pair = p.pairs.take_remainder(strip);
    uint32_t *result = staged + strip * WIDTH * pairs + pair;
    const bool has_strip = strip * WIDTH < p.tile_width.value;

    // Before the wait: weights and addresses.
    Filters filters;
    filters.load<T>(p, pair);
    if (strip == 0) {
        ((float2 *)affine)[pair] = ((const float2 *)p.weight)[pair];
        ((float2 *)affine)[pairs + pair] = ((const float2 *)p.bias)[pair];
    }
    Feed feed(p, Tile<HEIGHT>(p, blockIdx.x));
    pin(feed.from);
    wait_for_inputs();
    feed.start(p, ring);

    for (int number = blockIdx.x;; number += gridDim.x) {
        const Tile<HEIGHT> tile(p, number);
        const bool is_last = number + gridDim.x >= p.tiles;
        if (is_last)
            release_next_kernel();

        // Convolve, into shared memory.
        convolve_strip<T>(p, tile, filters, feed, ring, [&](int row, const float2(&sums)[WIDTH]) {
            if (has_strip && row >= 0 && row < (HEIGHT ? HEIGHT : tile.height))
#pragma unroll
                for (int column = 0; column < WIDTH; column++)
                    result[row * row_pairs + column * pairs] = pack<T>(sums[column].x, sums[column].y);
        });
        __syncthreads();

        // Normalise, while the next tile's first rows travel.
        if (!is_last) {
            feed = Feed(p, Tile<HEIGHT>(p, number + gridDim.x));
            feed.start(p, ring);
        }
        normalize_tile<T>(p, tile, (const uint4 *)staged, affine);
        if (is_last)
            break;
        __syncthreads();
    }
}

// Covers the convolution whose pixels, through views, are the rows that this node normalises.
bool cover_convolution(ci_step *step, ci_product &c) {
    ci_node *source = step->node->inputs[0];
    while (source->is_view)
        source = source->inputs[0];
    if (!ci_node_is(source, "conv2d") || !ci_product_match(step, source, 0, &c) ||
        ci_reader_through_views(step, c.output.node) != step->node)
        return false;
    const ci_layer_norm_task t = ci_layer_norm_task_of(step->node);
    return ci_product_is_depthwise(&c) && c.kernel_h == K && c.kernel_w == K && c.stride_h == 1 && c.stride_w == 1 &&
           c.dilation_h == 1 && c.dilation_w == 1 && c.pad_top < K && c.out_h - c.pad_top <= c.in_h &&
           c.out_channels % 8 == 0 && c.out_channels <= 2 * MAX_THREADS && t.rows == 1 && t.columns == c.out_channels &&
           t.groups == ci_product_pixels(&c) && t.groups < 1 << 30;
}

// Fixes the tile, and gives an estimate of the time in microseconds.
double arrange(const ci_step *step, State &s, int strips, int height) {
    const ci_product &c = s.product;
    const ci_device &device = step->context->device;
    const int pairs = c.out_channels / 2, warps = (int)ci_ceil_div(strips * pairs, 32);
    Params &p = s.params;
    p.tile_height = height;
    p.tile_width = Divisor::of(strips * WIDTH);
    p.across = Divisor::of(ci_ceil_div(c.out_w, strips * WIDTH));
    p.down = Divisor::of(ci_ceil_div(c.out_h, height));
    p.tiles = c.batch * p.across.value * p.down.value;

    const int bytes = warps * DEPTH * ROW_BYTES + pairs * (16 + 4 * height * strips * WIDTH);
    const int resident = (int)ci_min(MAX_THREADS / 32 / warps, (device.shared_bytes + 1024) / (bytes + 1024));
    s.shape = {dim3((unsigned)ci_min(p.tiles, resident * device.multiprocessors)), 32 * warps, bytes, 0};
    if (!resident)
        return INFINITY;
    // A quarter of a multiprocessor issues one instruction a cycle at best, and needs two warps to come near that.
    const int64_t busy = ci_ceil_div(ci_ceil_div(s.shape.grid.x, device.multiprocessors) * warps, 4);
    const double instructions = 350 + 40.0 * height +
                                (height > 2 ? 250.0 * fmin(c.in_h, height + (K - 1) * (1 - 1.0 / p.down.value))
                                            : 196.0 * height + 35 * (height + K - 1));
    const double cycles = (double)ci_ceil_div(p.tiles, s.shape.grid.x) * instructions * (busy + 0.6);
    return fmax(0.9 + cycles / 1580 * ci_clock_slowness(&device), ci_roofline(step, 0.8, 1) - 0.5);
}

void propose(ci_step *step) {
    State &s = *(State *)step->state;
    if (step->node->tensor.dtype == CI_F32 || !cover_convolution(step, s.product))
        return ci_decline(step, "it needs 16 bits, and a 7x7 depthwise convolution before it");

    // For each of a few heights, the best width and its double.
    const int out_h = s.product.out_h,
              most = (int)ci_min(2 * MAX_THREADS / s.product.out_channels, ci_ceil_div(s.product.out_w, WIDTH));
    int previous = 0;
    for (const int limit : {1, 2, 7, 14, 28}) {
        const int height = (int)ci_ceil_div(out_h, ci_ceil_div(out_h, limit));
        int best = 1;
        for (int strips = 2; strips <= most; strips++)
            if (arrange(step, s, strips, height) < arrange(step, s, best, height))
                best = strips;
        for (const int strips : {best, 2 * best}) {
            const double cost = strips <= most ? arrange(step, s, strips, height) : INFINITY;
            if (height > previous && cost < INFINITY)
                ci_offer_variant(step, cost, "%dx%d", height, strips * WIDTH);
        }
        previous = height;
    }
}

cinfer_status fill_weights(const void *argument, void *memory) {
    const ci_product &c = *(const ci_product *)argument;
    float scale[2 * MAX_THREADS], shift[2 * MAX_THREADS];
    ci_product_fold(&c, scale, shift);
    for (int channel = 0; channel < c.out_channels; channel++) {
        const auto word = [&](int i) {
            return (uint32_t *)memory + (i / 4 * (c.out_channels / 2) + channel / 2) * 4 + i % 4;
        };
        for (int tap = 0; tap < K * K; tap++) {
            const float weight = scale[channel] * ci_weight_at(c.head->weights[0], channel * K * K + tap);
            ci_from_floats((uint16_t *)word(tap) + channel % 2, c.head->tensor.dtype, &weight, 1);
        }
        memcpy(word(K * K + channel % 2), shift + channel, sizeof(float));
    }
    return CINFER_OK;
}

cinfer_status prepare(ci_step *step) {
    State &s = *(State *)step->state;
    const ci_product &c = s.product;
    const ci_layer_norm_task t = ci_layer_norm_task_of(step->node);
    Params &p = s.params;
    p.input = (const uint16_t *)c.input.node->tensor.data, p.input_pitch = c.input.pitch;
    p.output = (uint16_t *)step->node->tensor.data, p.output_pitch = t.output_pitch;
    p.row_bytes = c.in_w * c.input.pitch * sizeof(uint16_t),
    p.half_span_bytes = SPAN / 2 * c.input.pitch * sizeof(uint16_t);
    p.in_h = c.in_h, p.in_w = c.in_w, p.out_h = c.out_h, p.out_w = c.out_w;
    p.pad_top = c.pad_top, p.pad_left = c.pad_left;
    p.backwards = step->position % 2;
    p.pairs = Divisor::of(c.out_channels / 2);
    p.lanes_log2 = __builtin_ctz(lanes_for(c.out_channels / 8, VECTORS));
    p.inverse_count = 1.f / c.out_channels, p.eps = t.eps;
    CI_TRY(ci_layer_norm_affine(step, step->node, &p.weight, &p.bias));
    return ci_product_constant(step, &c, "pairs of 7x7", WEIGHT_VECTORS * p.pairs.value * sizeof(uint4), fill_weights,
                               &c, (const void **)&p.weights);
}

cinfer_status run(ci_step *step) {
    const State &s = *(State *)step->state;
    const int height = s.params.tile_height;
    return with_16_bits(step->node->tensor.dtype, [&]<class T>() {
        const auto kernel = height == 1   ? convolve_and_normalize<T, 1>
                            : height == 2 ? convolve_and_normalize<T, 2>
                                          : convolve_and_normalize<T, 0>;
        return launch(step, kernel, s.shape, s.params);
    });
}

} // namespace

extern "C" const ci_impl ci_layer_norm_depthwise = {
    "layer_norm_depthwise", CI_NATIVE, sizeof(State), propose, prepare, run};
