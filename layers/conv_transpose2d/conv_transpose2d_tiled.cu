// An ungrouped transposed convolution as matrix products, on tensor cores in 16 bits. There it serves the filters
// that are too large for product_narrow.
//
// Output pixels a whole number of strides apart form a phase, and use the same taps. A block makes 64 channels of 64
// pixels of one phase, so it never multiplies by the zeros between the spread-out input pixels.
#include "common/walk.cuh"
#include "conv_transpose2d/conv_transpose2d.h"

namespace {

constexpr int THREADS = 128, TILE = 64;
constexpr int ROW_VECTORS = 8, PITCH = (ROW_VECTORS + 1) * 16; // the spare vector avoids bank conflicts
constexpr int LOADS = TILE * ROW_VECTORS / THREADS, LOAD_ROWS = THREADS / ROW_VECTORS;

// The weights are [tap][out_channels][in_channels], both padded with zeros to whole tiles.
struct Params {
    ci_transposed t;
    WideDivisor channel_tiles, phases_x, phases_y, width, height; // the last two of a phase
    int padded_in, padded_out;
};

// A warp makes 32 rows by 32 columns, laid out as mma has them: sums[i][j] is tile i of 16 rows and j of 8 columns.
using Sums = float[2][4][4];
CI_DEVICE int warp_row() { return threadIdx.x / 64 * 32; }
CI_DEVICE int warp_column() { return threadIdx.x / 32 % 2 * 32; }
CI_DEVICE int own_row(int i, int half_tile) { return warp_row() + i * 16 + half_tile * 8 + threadIdx.x % 32 / 4; }
CI_DEVICE int own_column(int j) { return warp_column() + j * 8 + threadIdx.x % 4 * 2; }

template <class T>
CI_DEVICE void multiply(Sums &sums, const T *a, const T *b) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int k = 0; k < ROW_VECTORS; k++) {
        uint32_t x[4], w[4];
        load_matrices(x, shared_address(a) + (warp_row() + lane) * PITCH + k * 16);
        load_matrices(w, shared_address(b) + (warp_column() + lane) * PITCH + k * 16);
#pragma unroll
        for (int i = 0; i < 8; i++)
            mma_k8<T>(sums[i / 4][i % 4], x[i / 4 * 2], x[i / 4 * 2 + 1], w[i % 4]);
    }
}

CI_DEVICE void multiply(Sums &sums, const float *a, const float *b) {
    const auto vector = [](const float *tile, int row, int k) {
        return *(const Vector<float, 4> *)(tile + row * (PITCH / 4) + k * 4);
    };
#pragma unroll 2
    for (int k = 0; k < ROW_VECTORS; k++) {
#pragma unroll
        for (int e = 0; e < 32; e++) {
            const int i = e / 16, j = e / 4 % 4, part = e % 4;
            const auto x = vector(a, own_row(i, part / 2), k), w = vector(b, own_column(j) + part % 2, k);
#pragma unroll
            for (int c = 0; c < 4; c++)
                sums[i][j][part] += x.at[c] * w.at[c];
        }
    }
}

struct OutputPixel {
    int64_t image;
    int y, x;
    bool exists;
};

template <class T>
__global__ void __launch_bounds__(THREADS) transposed_tiled(const __grid_constant__ Params p) {
    constexpr int N = WIDE<T>, DEPTH = ROW_VECTORS * N;
    const ci_transposed &t = p.t;
    int64_t tile = blockIdx.x;
    const int first_out = (int)p.channel_tiles.take_remainder(tile) * TILE;
    const int phase_x = (int)p.phases_x.take_remainder(tile), phase_y = (int)p.phases_y.take_remainder(tile);
    const auto pixel_of = [&](int row) {
        OutputPixel pixel = {tile * TILE + row};
        pixel.x = (int)p.width.take_remainder(pixel.image) * t.columns.stride + phase_x;
        pixel.y = (int)p.height.take_remainder(pixel.image) * t.rows.stride + phase_y;
        pixel.exists = pixel.image < t.output.shape.dims[0] && pixel.y < t.rows.out && pixel.x < t.columns.out;
        return pixel;
    };
    const int load_row = threadIdx.x / ROW_VECTORS, load_channel = threadIdx.x % ROW_VECTORS * N;
    char *a = shared_memory(), *b = a + TILE * PITCH;
    Sums sums = {};
    wait_for_inputs();
    release_next_kernel();

    const auto add_tap = [&](int i, int j) {
        const T *weights = (const T *)t.weights + load_channel +
                           (((int64_t)i * t.columns.kernel + j) * p.padded_out + first_out + load_row) * p.padded_in;
        const T *sources[LOADS];
#pragma unroll
        for (int l = 0; l < LOADS; l++) {
            const OutputPixel pixel = pixel_of(load_row + l * LOAD_ROWS);
            const int row = ci_spread_source(&t.rows, pixel.y, i), column = ci_spread_source(&t.columns, pixel.x, j);
            const int64_t *from = t.input.strides, at = pixel.image * from[0] + row * from[2] + column * from[3];
            sources[l] =
                pixel.exists && row >= 0 && column >= 0 ? (const T *)t.input.data + at + load_channel : nullptr;
        }
        Vector<T, N> x[LOADS], w[LOADS];
        const auto fetch = [&](int channel) {
            const int count = (int)ci_min(t.in_channels - channel - load_channel, N);
#pragma unroll
            for (int l = 0; l < LOADS; l++) {
                x[l] = sources[l] ? load_first<N>(sources[l] + channel, count) : Vector<T, N>{};
                w[l] = *(const Vector<T, N> *)(weights + (int64_t)l * LOAD_ROWS * p.padded_in + channel);
            }
        };
        fetch(0);
        for (int channel = 0; channel < t.in_channels; channel += DEPTH) {
            __syncthreads();
#pragma unroll
            for (int l = 0; l < LOADS; l++) {
                const int at = (load_row + l * LOAD_ROWS) * PITCH + load_channel * (int)sizeof(T);
                *(Vector<T, N> *)(a + at) = x[l];
                *(Vector<T, N> *)(b + at) = w[l];
            }
            __syncthreads();
            if (channel + DEPTH < t.in_channels)
                fetch(channel + DEPTH);
            multiply(sums, (const T *)a, (const T *)b);
        }
    };
    const auto reaches = [](const ci_transposed_axis &s, int phase, int tap) {
        return (phase + s.before - tap * s.dilation) % s.stride == 0;
    };
    for (int i = 0; i < t.rows.kernel; i++)
        for (int j = 0; j < t.columns.kernel && reaches(t.rows, phase_y, i); j++)
            if (reaches(t.columns, phase_x, j))
                add_tap(i, j);

#pragma unroll
    for (int r = 0; r < 4; r++) {
        const OutputPixel pixel = pixel_of(own_row(r / 2, r % 2));
        const int64_t *to = t.output.strides;
        T *output = (T *)t.output.data + pixel.image * to[0] + pixel.y * to[2] + pixel.x * to[3];
#pragma unroll
        for (int j = 0; j < 4; j++) {
            const int o = first_out + own_column(j), count = pixel.exists ? (int)ci_min(t.out_channels - o, 2) : 0;
            const Vector<float, 2> bias = load_first<2>(t.bias + o, t.bias ? count : 0);
            const float pair[2] = {sums[r / 2][j][r % 2 * 2] + bias.at[0], sums[r / 2][j][r % 2 * 2 + 1] + bias.at[1]};
            store_first(output + o, narrowed<T>(pair), count);
        }
    }
}

int padded_in(const ci_transposed &t) {
    return (int)ci_round_up(t.in_channels, ROW_VECTORS * 16 / ci_dtype_size(t.input.dtype));
}
int padded_out(const ci_transposed &t) { return (int)ci_round_up(t.out_channels, TILE); }
int64_t tap_count(const ci_transposed &t) { return (int64_t)t.rows.kernel * t.columns.kernel; }

cinfer_status fill(const void *argument, void *memory) {
    const ci_step *step = (const ci_step *)argument;
    const ci_transposed &t = *(const ci_transposed *)step->state;
    const int64_t ins = padded_in(t), outs = padded_out(t);
    int64_t index = 0;
    for (int i = 0; i < t.in_channels; i++)
        for (int o = 0; o < t.out_channels; o++)
            for (int64_t tap = 0; tap < tap_count(t); tap++) {
                const float weight = ci_weight_at(step->node->weights[0], index++);
                ci_from_floats((char *)memory + ((tap * outs + o) * ins + i) * ci_dtype_size(t.input.dtype),
                               t.input.dtype, &weight, 1);
            }
    return CINFER_OK;
}

// Few channels would leave most of a tile empty. The limit on pixels keeps the number of blocks below 2^31.
void propose(ci_step *step) {
    const ci_tensor &output = step->node->tensor;
    const int64_t *weight = step->node->weights[0]->shape.dims, count = ci_shape_count(&output.shape);
    if (weight[1] != output.shape.dims[1] || count / weight[1] * ci_ceil_div(weight[1], TILE) >= 1 << 28)
        return;
    const double filled = (double)(weight[0] * weight[1]) /
                          (double)(padded_in(ci_transposed_of(step->node)) * ci_round_up(weight[1], TILE));
    if (output.dtype == CI_F32)
        ci_offer(step, ci_plain_roofline(step, 0.5, filled * 0.5));
    else if (multiplies_16_bits(step))
        ci_offer(step, ci_roofline(step, 0.5, filled * 0.1));
}

cinfer_status prepare(ci_step *step) {
    CI_TRY(ci_transposed_describe(step));
    ci_transposed &t = *(ci_transposed *)step->state;
    const size_t bytes = tap_count(t) * padded_out(t) * padded_in(t) * ci_dtype_size(t.input.dtype);
    return ci_constant(step, step->node, "tiles", bytes, fill, step, &t.weights);
}

cinfer_status run(ci_step *step) {
    const ci_transposed &t = *(const ci_transposed *)step->state;
    const Params p = {t,
                      WideDivisor::of(padded_out(t) / TILE),
                      WideDivisor::of(ci_min(t.columns.stride, t.columns.out)),
                      WideDivisor::of(ci_min(t.rows.stride, t.rows.out)),
                      WideDivisor::of(ci_ceil_div(t.columns.out, t.columns.stride)),
                      WideDivisor::of(ci_ceil_div(t.rows.out, t.rows.stride)),
                      padded_in(t),
                      padded_out(t)};
    const int64_t tiles = ci_ceil_div(t.output.shape.dims[0] * p.height.value * p.width.value, TILE);
    const dim3 grid((unsigned)(tiles * p.phases_y.value * p.phases_x.value * p.channel_tiles.value));
    return with_any_type(step->node->tensor.dtype, [&]<class T>() {
        return launch(step, transposed_tiled<T>, {grid, THREADS, 2 * TILE * PITCH}, p);
    });
}

} // namespace

extern "C" const ci_impl ci_conv_transpose2d_tiled = {.name = "conv_transpose2d_tiled",
                                                      .backend = CI_NATIVE,
                                                      .state_size = sizeof(ci_transposed),
                                                      .propose = propose,
                                                      .prepare = prepare,
                                                      .run = run};
