// Any product in any type, without tensor cores: for the groups, filters and sizes that no other kernel takes.
#include "kernels/parts/epilogue.cuh"
#include "kernels/product/impls.h"
#include "kernels/product/product.h"

namespace {

constexpr int TILE = 64, DEPTH = 16, THREADS = 256;

struct Params {
    ci_product p;
    const void *input, *weights, *residual;
    void *output;
    const float *shift;
    int group_in, group_out, padded_in; // channels of a group; the weights pad `group_in` to a multiple of 4
};

// The top-left tap of an output pixel's window.
struct Window {
    int image, top, left;

    __device__ Window(const ci_product &p, int pixel)
        : image(pixel / (p.out_h * p.out_w)), top(pixel / p.out_w % p.out_h * p.stride_h - p.pad_top),
          left(pixel % p.out_w * p.stride_w - p.pad_left) {}

    // The input's offset at a tap, or -1 in the padding.
    __device__ int64_t at(const ci_product &p, int i, int j) const {
        const int y = top + i * p.dilation_h, x = left + j * p.dilation_w;
        return y < 0 || y >= p.in_h || x < 0 || x >= p.in_w ? -1 : ((image * p.in_h + y) * p.in_w + x) * p.input.pitch;
    }
};

template <class T>
__device__ void finish(const Params &q, int pixel, int k, float sum) {
    const float residual = q.residual ? (float)((const T *)q.residual)[pixel * q.p.residual.pitch + k] : 0;
    ((T *)q.output)[pixel * q.p.output.pitch + k] =
        (T)finish_sum(q.p.activation, q.p.residual_place, sum + q.shift[k], residual);
}

// One thread for each output: for groups too narrow to fill a tile.
template <class T>
__global__ void direct(const __grid_constant__ Params q) {
    const ci_product &p = q.p;
    wait_for_inputs();
    release_next_kernel();
    CI_GRID_LOOP (item, ci_product_pixels(&p) * p.out_channels) {
        const int pixel = (int)(item / p.out_channels), k = (int)(item % p.out_channels);
        const Window window(p, pixel);
        const T *weights = (const T *)q.weights + (int64_t)k * p.kernel_h * p.kernel_w * q.padded_in;
        const T *group = (const T *)q.input + k / q.group_out * q.group_in;
        float sum = 0;
        for (int i = 0; i < p.kernel_h; i++)
            for (int j = 0; j < p.kernel_w; j++, weights += q.padded_in)
                if (const int64_t at = window.at(p, i, j); at >= 0)
                    for (int c = 0; c < q.group_in; c++)
                        sum += (float)group[at + c] * (float)weights[c];
        finish<T>(q, pixel, k, sum);
    }
}

// A block takes 64 pixels by 64 channels of one group, and a thread 4 by 4 of them.
template <class T>
__global__ __launch_bounds__(THREADS) void tiled(const __grid_constant__ Params q) {
    const ci_product &p = q.p;
    __shared__ Vector<float, 4> inputs[DEPTH][TILE / 4 + 1], weights[DEPTH][TILE / 4 + 1];
    const int columns = (q.group_out + TILE - 1) / TILE, group = blockIdx.x / columns % p.groups;
    const int first_pixel = blockIdx.x / columns / p.groups * TILE, first_k = blockIdx.x % columns * TILE;
    const int pixels = (int)ci_product_pixels(&p), line = threadIdx.x / 4, part = threadIdx.x % 4 * 4;
    const int64_t depth = (int64_t)p.kernel_h * p.kernel_w * q.padded_in;
    const Window window(p, min(first_pixel + line, pixels - 1));
    const T *filter = (const T *)q.weights + (group * q.group_out + min(first_k + line, q.group_out - 1)) * depth;
    wait_for_inputs();
    release_next_kernel();

    // Each thread fetches 4 channels of one tap, one step ahead of the arithmetic.
    float x[4], w[4], sums[4][4] = {};
    int tap = 0, channel = part;
    const auto fetch = [&](int64_t at) {
        for (; channel >= q.padded_in; channel -= q.padded_in)
            tap++;
        const int64_t pixel = at < depth ? window.at(p, tap / p.kernel_w, tap % p.kernel_w) : -1;
        for (int i = 0; i < 4; i++) {
            const bool real = pixel >= 0 && channel + i < q.group_in;
            x[i] = real ? (float)((const T *)q.input)[pixel + group * q.group_in + channel + i] : 0;
            w[i] = at < depth ? (float)filter[at + i] : 0;
        }
        channel += DEPTH;
    };
    fetch(part);
    for (int64_t at = 0; at < depth; at += DEPTH) {
        __syncthreads();
        for (int i = 0; i < 4; i++) {
            inputs[part + i][line / 4].at[line % 4] = x[i];
            weights[part + i][line / 4].at[line % 4] = w[i];
        }
        __syncthreads();
        fetch(at + DEPTH + part);
#pragma unroll
        for (int d = 0; d < DEPTH; d++) {
            const Vector<float, 4> a = inputs[d][threadIdx.x / 16], b = weights[d][threadIdx.x % 16];
            for (int i = 0; i < 4; i++)
                for (int j = 0; j < 4; j++)
                    sums[i][j] += a.at[i] * b.at[j];
        }
    }
#pragma unroll
    for (int i = 0; i < 16; i++) {
        const int pixel = first_pixel + threadIdx.x / 16 * 4 + i / 4, k = first_k + threadIdx.x % 16 * 4 + i % 4;
        if (pixel < pixels && k < q.group_out)
            finish<T>(q, pixel, group * q.group_out + k, sums[i / 4][i % 4]);
    }
}

int64_t tile_count(const Params &q) {
    return ci_ceil_div(ci_product_pixels(&q.p), TILE) * q.p.groups * ci_ceil_div(q.group_out, TILE);
}

bool is_direct(const Params &q) { return q.group_out < 8 || tile_count(q) > INT32_MAX; }

void propose(ci_step *step) {
    Params &q = *(Params *)step->state;
    if (!ci_product_match(step, step->node, CI_TAKE_ALL, &q.p))
        return;
    q.group_in = q.p.in_channels / q.p.groups;
    q.group_out = q.p.out_channels / q.p.groups;
    q.padded_in = (int)ci_round_up(q.group_in, 4);
    const double taps = (double)q.p.kernel_h * q.p.kernel_w, depth = taps * q.padded_in;
    if (is_direct(q))
        ci_offer_variant(step, 1 + taps * 0.25 + depth * 0.02 + ci_plain_roofline(step, 0.15, 0.032), "direct");
    else
        ci_offer_variant(
            step, 1 + depth * 0.04 + ci_plain_roofline(step, 0.3, 0.4 * q.group_out / ci_round_up(q.group_out, TILE)),
            "64x64");
}

cinfer_status prepare(ci_step *step) {
    Params &q = *(Params *)step->state;
    q.input = ci_pixels_data(q.p.input);
    q.residual = ci_pixels_data(q.p.residual);
    q.output = ci_pixels_data(q.p.output);
    CI_TRY(ci_product_weights(step, &q.p, 4, &q.weights));
    return ci_product_shift(step, &q.p, &q.shift);
}

cinfer_status run(ci_step *step) {
    const Params &q = *(Params *)step->state;
    return with_any_type(step->node->tensor.dtype, [&]<class T>() {
        return is_direct(q) ? launch(step, direct<T>, strided_grid(step, ci_product_pixels(&q.p) * q.p.out_channels), q)
                            : launch(step, tiled<T>, {dim3((unsigned)tile_count(q)), THREADS}, q);
    });
}

} // namespace

extern "C" const ci_impl ci_product_plain = {.name = "product_plain",
                                             .backend = CI_NATIVE,
                                             .state_size = sizeof(Params),
                                             .propose = propose,
                                             .prepare = prepare,
                                             .run = run};
