#include "kernels/reduce/lines.cuh"
#include "softmax/softmax.h"

namespace {

struct Params {
    Lines lines;
    bool log;
    const void *input;
    void *output;
};

// Three passes over a line, the later ones from the cache. A NaN reaches every result through the sum.
template <class T, int N, int M>
__global__ void __launch_bounds__(MOST_LINE_THREADS) softmax(const __grid_constant__ Params p) {
    const Place<3> own = p.lines.own_lines();
    const T *input = (const T *)p.input;
    float largest[M], sums[M];
#pragma unroll
    for (int i = 0; i < M; i++) {
        largest[i] = -INFINITY;
        sums[i] = 0;
    }
    wait_for_inputs();
    release_next_kernel();

    const auto for_elements = [&](auto visit) {
        p.lines.for_items<N, M>(input, own, [&](const Vector<T, N> &x, int count, int64_t) {
#pragma unroll
            for (int i = 0; i < N; i++)
                if (i < count)
                    visit((float)x.at[i], i % M);
        });
    };
    for_elements([&](float x, int line) { largest[line] = fmaxf(largest[line], x); });
    p.lines.merge(largest, true, [](float a, float b) { return fmaxf(a, b); });
    for_elements([&](float x, int line) { sums[line] += expf(x - largest[line]); });
    p.lines.merge(sums, true, [](float a, float b) { return a + b; });

    float corrections[M];
#pragma unroll
    for (int i = 0; i < M; i++)
        corrections[i] = p.log ? logf(sums[i]) : 1 / sums[i];
    p.lines.for_items<N, M>(input, own, [&](const Vector<T, N> &x, int count, int64_t offset) {
        float y[N];
#pragma unroll
        for (int i = 0; i < N; i++) {
            const float below = (float)x.at[i] - largest[i % M];
            y[i] = p.log ? below - corrections[i % M] : expf(below) * corrections[i % M];
        }
        store_first((T *)p.output + offset, narrowed<T>(y), count);
    });
}

template <class T>
auto kernel_for(const Lines &lines) {
    return lines.choose(softmax<T, 1, 1>, softmax<T, WIDE<T>, 1>, softmax<T, WIDE<T>, WIDE<T>>);
}

// A line along memory costs its threads about this many instructions, however short it is.
void propose(ci_step *step) {
    constexpr double LINE = 1400;
    const ci_tensor *input = ci_input_of(step->node, 0);
    const int axis = ci_axis_of(step->node, ((const ci_softmax *)step->node->attrs)->axis);
    const int64_t lines = input->strides[axis] == 1 ? ci_shape_count(&input->shape) / input->shape.dims[axis] : 0;
    const double issuing = lines * LINE / (step->context->device.rates.flops[CI_FP32] / 2);
    ci_offer(step, fmax(ci_roofline(step, 0.7, 1), CI_LAUNCH_COST + issuing));
}

cinfer_status run(ci_step *step) {
    const ci_node *node = step->node;
    const auto *attrs = (const ci_softmax *)node->attrs;
    const ci_tensor *const tensors[CI_MAX_WALKED] = {ci_input_of(node, 0), &node->tensor};
    const Params p = {Lines::of(step, tensors, 2, 1u << ci_axis_of(node, attrs->axis), 1), attrs->log, tensors[0]->data,
                      tensors[1]->data};
    return with_any_type(node->tensor.dtype,
                         [&]<class T>() { return launch(step, kernel_for<T>(p.lines), p.lines.grid(1), p); });
}

} // namespace

extern "C" const ci_impl ci_softmax_cuda = {
    .name = "softmax_cuda", .backend = CI_NATIVE, .propose = propose, .run = run};
