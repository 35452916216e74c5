#include "common/walk.cuh"
#include "kernels/parts/quantized.cuh"
#include "quantize/quantize.h"

namespace {

constexpr int THREADS = 128, ITEMS = 2;

struct Params {
    Walk<2> walk;
    void *to;
    const void *from;
    ci_dtype to_type, from_type;
    float factor;         // from the input's units to the output's
    ci_rounding rounding; // for an output in floats
    int *overflow;        // or null
};

template <int N>
__global__ void __launch_bounds__(THREADS) convert(const __grid_constant__ Params p) {
    Place<2> places[ITEMS];
#pragma unroll
    for (int k = 0; k < ITEMS; k++)
        places[k] = p.walk.locate(((int64_t)blockIdx.x * ITEMS + k) * THREADS + threadIdx.x);
    wait_for_inputs();
    release_next_kernel();

    float x[ITEMS][N];
    on_stored_type(p.from_type, [&]<class T>() {
#pragma unroll
        for (int k = 0; k < ITEMS; k++) {
            const Vector<T, N> in = places[k].count
                                        ? load_first<N>((const T *)p.from + places[k].offsets[1], places[k].count)
                                        : Vector<T, N>{};
#pragma unroll
            for (int i = 0; i < N; i++)
                x[k][i] = (float)in.at[i] * p.factor;
        }
    });
#pragma unroll
    for (int i = 0; p.rounding.step && i < ITEMS * N; i++)
        x[i / N][i % N] = ci_rounded(&p.rounding, x[i / N][i % N]);
    on_stored_type(p.to_type, [&]<class T>() {
#pragma unroll
        for (int k = 0; k < ITEMS; k++) {
            const Vector<T, N> out = narrowed<T>(x[k]);
            if (N == 1 && p.overflow && places[k].count && !isfinite((float)out.at[0]))
                *p.overflow = 1;
            store_first((T *)p.to + places[k].offsets[0], out, places[k].count);
        }
    });
}

} // namespace

cinfer_status ci_convert_on_gpu(ci_step *step, const ci_rounding *rounding) {
    const ci_node *node = step->node;
    const ci_tensor *const tensors[CI_MAX_WALKED] = {&node->tensor, ci_input_of(node, 0)};
    const ci_tensor &to = *tensors[0], &from = *tensors[1];
    const ci_walk walk = ci_walk_of(tensors, CI_ALL_AXES);
    const bool wide = !node->is_port && has_vectors(walk, 0, &to, 8) && has_vectors(walk, 1, &from, 8);
    const Params p = {Walk<2>::of(walk, wide ? 8 : 1),
                      to.data,
                      from.data,
                      to.dtype,
                      from.dtype,
                      quantum_of(from) / quantum_of(to),
                      ci_is_quantized(to.dtype) ? ci_rounding{} : *rounding,
                      node->is_port ? step->context->overflow : nullptr};
    return launch(step, wide ? convert<8> : convert<1>, grid_for(p.walk.items, ITEMS * THREADS, THREADS), p);
}
