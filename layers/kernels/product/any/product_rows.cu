// A pointwise product of very few pixels, such as a classifier at a small batch. Its time is that of reading the
// weights, so each warp streams one filter. It also absorbs the copy into the caller's output.
#include "kernels/parts/epilogue.cuh"
#include "kernels/product/impls.h"
#include "kernels/product/product.h"

namespace {

constexpr int WARPS = 8, MOST_PIXELS = 8, HELD = 8; // a lane loads HELD pieces of its filter before the wait

struct Params {
    ci_product p;
    const void *input, *weights, *residual;
    void *output;
    const float *shift;
    int *overflow;
};

template <class T, class To>
__global__ __launch_bounds__(32 * WARPS) void rows(const __grid_constant__ Params q) {
    constexpr int WIDTH = 16 / sizeof(T);
    using Piece = Vector<T, WIDTH>;
    const ci_product &p = q.p;
    const int lane = threadIdx.x % 32, pixel = blockIdx.y, pieces = p.in_channels / WIDTH;
    const int k = min((int)(blockIdx.x * WARPS + threadIdx.x / 32), p.out_channels - 1);
    const Piece *filter = (const Piece *)q.weights + (int64_t)k * pieces;
    const Piece *input = (const Piece *)((const T *)q.input + pixel * p.input.pitch);
    Piece w[HELD], x[HELD];
    const auto load = [&](Piece(&to)[HELD], const Piece *from, int first) {
#pragma unroll
        for (int i = 0; i < HELD; i++)
            to[i] = first + 32 * i < pieces ? from[first + 32 * i] : Piece{};
    };
    load(w, filter, lane);
    float sum = lane ? 0 : q.shift[k];
    wait_for_inputs();
    release_next_kernel();

    const float residual = q.residual ? (float)((const T *)q.residual)[pixel * p.residual.pitch + k] : 0;
    for (int first = lane; first < pieces; first += 32 * HELD) {
        load(x, input, first);
        float parts[WIDTH] = {};
#pragma unroll
        for (int i = 0; i < HELD * WIDTH; i++)
            parts[i % WIDTH] += (float)w[i / WIDTH].at[i % WIDTH] * (float)x[i / WIDTH].at[i % WIDTH];
        load(w, filter, first + 32 * HELD);
        for (float part : parts)
            sum += part;
    }
    for (int distance = 16; distance; distance /= 2)
        sum += __shfl_xor_sync(~0u, sum, distance);
    if (lane || k != (int)(blockIdx.x * WARPS + threadIdx.x / 32))
        return;
    const To result = (To)finish_sum(p.activation, p.residual_place, sum, residual);
    ((To *)q.output)[pixel * p.output.pitch + k] = result;
    if (q.overflow && !isfinite((float)result))
        *q.overflow = 1;
}

void propose(ci_step *step) {
    Params &q = *(Params *)step->state;
    ci_product &p = q.p;
    if (!ci_product_match(step, step->node, CI_TAKE_ALL, &p))
        return;
    const int64_t pixels = ci_product_pixels(&p);
    if (p.groups > 1 || !ci_product_is_pointwise(&p) || pixels > MOST_PIXELS ||
        p.in_channels * ci_dtype_size(step->node->tensor.dtype) % 16)
        return;
    const double cost = ci_roofline(step, 0.9 / (0.5 + 0.5 * pixels), 1) - 0.3;
    ci_offer(step, cost);
    ci_node *copy = ci_sole_reader(p.output.node);
    if (copy && copy->is_port &&
        ci_tensor_pitch(&copy->tensor, ci_order_of(&p.output.node->tensor), pixels * p.out_channels) &&
        ci_cover(step, copy)) {
        p.output = {copy, p.out_channels};
        ci_offer(step, cost);
    }
}

cinfer_status prepare(ci_step *step) {
    Params &q = *(Params *)step->state;
    q.input = ci_pixels_data(q.p.input);
    q.residual = ci_pixels_data(q.p.residual);
    q.overflow = q.p.output.node->is_port ? step->context->overflow : nullptr;
    CI_TRY(ci_product_weights(step, &q.p, 1, &q.weights));
    return ci_product_shift(step, &q.p, &q.shift);
}

cinfer_status run(ci_step *step) {
    Params &q = *(Params *)step->state;
    q.output = ci_pixels_data(q.p.output);
    const dim3 grid((unsigned)ci_ceil_div(q.p.out_channels, WARPS), (unsigned)ci_product_pixels(&q.p));
    return with_any_type(step->node->tensor.dtype, [&]<class T>() {
        return with_any_type(q.p.output.node->tensor.dtype, [&]<class To>() {
            return launch(step, rows<T, To>, {grid, 32 * WARPS}, q);
        });
    });
}

} // namespace

extern "C" const ci_impl ci_product_rows = {.name = "product_rows",
                                            .backend = CI_NATIVE,
                                            .state_size = sizeof(Params),
                                            .propose = propose,
                                            .prepare = prepare,
                                            .run = run};
