#include "common/image.cuh"
#include "kernels/parts/quantized.cuh"
#include "kernels/reduce/reduce.h"
#include "pool2d/pool2d.h"

namespace {

struct Params {
    Images images;
    ci_window rows, columns;
};

CI_DEVICE void keep_larger(Vector<float, 4> &largest, const Vector<float, 4> &x) {
#pragma unroll
    for (int i = 0; i < 4; i++)
        largest.at[i] = ci_larger(largest.at[i], x.at[i]);
}

template <class T>
CI_DEVICE void keep_larger(Vector<T, 8> &largest, const Vector<T, 8> &x) {
    auto pairs = bits_as<Vector<uint32_t, 4>>(largest);
#pragma unroll
    for (int i = 0; i < 4; i++)
        pairs.at[i] = larger_pairs<T>(pairs.at[i], bits_as<Vector<uint32_t, 4>>(x).at[i]);
    largest = bits_as<Vector<T, 8>>(pairs);
}

template <class T>
CI_DEVICE void keep_larger(Vector<T, 16> &largest, const Vector<T, 16> &x) {
#pragma unroll
    for (int i = 0; i < 16; i++)
        largest.at[i].bits = x.at[i].rank() > largest.at[i].rank() ? x.at[i].bits : largest.at[i].bits;
}

// A window is read in tiles of 3x3 taps whose loads are all in flight together, so the usual ones cost one round trip.
template <class T, ci_pool_mode MODE>
__global__ void __launch_bounds__(Images::THREADS) pool2d(const __grid_constant__ Params p) {
    constexpr int N = WIDE<T>, TILE = 3;
    const Pixel pixel = p.images.own_pixel<T>();
    const ci_taps rows = ci_window_taps(&p.rows, pixel.y), columns = ci_window_taps(&p.columns, pixel.x);
    const T *corner = p.images.source<T>(pixel, rows.first, columns.first);
    const int64_t down = p.rows.dilation * p.images.in_strides[2], right = p.columns.dilation * p.images.in_strides[3];
    Vector<T, N> neutral;
#pragma unroll
    for (int i = 0; i < N; i++)
        neutral.at[i] = (T)(MODE == CI_POOL_MAX ? -INFINITY : 0.f);
    wait_for_inputs();
    release_next_kernel();
    if (!pixel.count)
        return;

    Vector<T, N> largest = neutral;
    float sums[N] = {};
#pragma unroll 1
    for (int top = 0; top < rows.count; top += TILE) {
#pragma unroll 1
        for (int left = 0; left < columns.count; left += TILE) {
            const T *tile = corner + top * down + left * right;
            uint4 taps[TILE * TILE];
#pragma unroll
            for (int k = 0; k < TILE * TILE; k++) {
                taps[k] = bits_as<uint4>(neutral);
                if (top + k / TILE < rows.count && left + k % TILE < columns.count)
                    taps[k] = *(const uint4 *)(tile + k / TILE * down + k % TILE * right);
            }
#pragma unroll
            for (int k = 0; k < TILE * TILE; k++) {
                const auto tap = bits_as<Vector<T, N>>(taps[k]);
                if constexpr (MODE == CI_POOL_MAX) {
                    keep_larger(largest, tap);
                } else {
#pragma unroll
                    for (int i = 0; i < N; i++)
                        sums[i] += (float)tap.at[i];
                }
            }
        }
    }
    const float share = 1 / ((float)rows.divisor * (float)columns.divisor);
#pragma unroll
    for (int i = 0; i < N; i++)
        sums[i] *= share;
    p.images.store<T>(pixel, MODE == CI_POOL_MAX ? largest : narrowed<T>(sums));
}

bool is_max(const ci_node *node) { return ((const ci_pool2d *)node->attrs)->mode == CI_POOL_MAX; }

template <class T>
auto kernel_for(const ci_node *node) {
    return is_max(node) ? pool2d<T, CI_POOL_MAX> : pool2d < T, sizeof(T) == 1 ? CI_POOL_MAX : CI_POOL_AVERAGE > ;
}

// A thread waits for each tile of its window in turn, which shows when the windows are large and few.
void propose(ci_step *step) {
    const int64_t tiles =
        ci_ceil_div(ci_pool2d_window(step->node, 0).kernel, 3) * ci_ceil_div(ci_pool2d_window(step->node, 1).kernel, 3);
    ci_offer(step, ci_roofline(step, 0.8, 1) + 0.6 * (double)(tiles - 1));
}

cinfer_status run(ci_step *step) {
    const ci_node *node = step->node;
    const Params p = {Images::of(node), ci_pool2d_window(node, 0), ci_pool2d_window(node, 1)};
    return with_stored_type(step->node->tensor.dtype,
                            [&]<class T>() { return launch(step, kernel_for<T>(node), p.images.grid(), p); });
}

ci_reduction global_job(const ci_node *node) {
    return {is_max(node) ? CI_LARGEST : CI_MEAN, 1u << 2 | 1u << 3, ci_input_of(node, 0), &node->tensor};
}

void propose_global(ci_step *step) {
    if (!ci_pool2d_is_global(step->node))
        return;
    const ci_reduction job = global_job(step->node);
    step->scratch_bytes = ci_reduction_scratch(step, &job);
    ci_offer(step, ci_roofline(step, 0.8, 1) + 0.1);
}

cinfer_status run_global(ci_step *step) {
    const ci_reduction job = global_job(step->node);
    return ci_reduction_on_gpu(step, &job);
}

} // namespace

extern "C" const ci_impl ci_pool2d_cuda = {.name = "pool2d_cuda", .backend = CI_NATIVE, .propose = propose, .run = run};
extern "C" const ci_impl ci_pool2d_global = {
    .name = "pool2d_global", .backend = CI_NATIVE, .propose = propose_global, .run = run_global};
