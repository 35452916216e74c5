#include "activation/functions.h"
#include "common/walk.cuh"
#include "kernels/elementwise/whole_vectors.cuh"
#include "kernels/parts/epilogue.cuh"

namespace {

constexpr int THREADS = 128, ITEMS = 2; // two items in flight for each thread fill the memory bus

struct Params {
    Walk<4> walk;
    ci_operation operation;
    ci_activation activation;
    void *output;
    const void *inputs[3];
};

// The rare cases are calls, which keeps the kernels short.
__device__ __noinline__ float any_operation(ci_operation operation, float a, float b) {
    return ci_operate(operation, a, b, 0);
}
__device__ __noinline__ float any_function(ci_activation activation, float x) {
    return ci_apply_function(&activation, x);
}

template <class T, int N>
CI_DEVICE Vector<T, N> load_input(const Params &p, int input, const Place<4> &place) {
    const T *from = (const T *)p.inputs[input] + place.offsets[input + 1];
    if (!p.inputs[input] || !place.count)
        return {};
    if (p.walk.strides[0][input + 1])
        return load_first<N>(from, place.count);
    Vector<T, N> repeated;
#pragma unroll
    for (int i = 0; i < N; i++)
        repeated.at[i] = *from;
    return repeated;
}

template <class T, int N>
CI_DEVICE Vector<T, N> activated(const ci_activation &activation, float (&y)[N]) {
    if (activation.function == CI_IDENTITY)
        return narrowed<T>(y);
    if constexpr (Element<T>::PAIRED && N > 1) {
        if (activation.function <= CI_LAST_FUSED) {
            Vector<uint32_t, N / 2> packed;
            activate_and_pack<T>(activation, y, packed.at);
            return bits_as<Vector<T, N>>(packed);
        }
    }
#pragma unroll
    for (int i = 0; i < N; i++)
        y[i] = activation.function <= CI_CLIP ? ci_clamp(y[i], activation.min, activation.max)
                                              : any_function(activation, y[i]);
    return narrowed<T>(y);
}

// T is the type of the output and the first input, and U that of the second.
template <class T, class U, int N>
__global__ void __launch_bounds__(THREADS) elementwise(const __grid_constant__ Params p) {
    Place<4> places[ITEMS];
#pragma unroll
    for (int k = 0; k < ITEMS; k++)
        places[k] = p.walk.locate(((int64_t)blockIdx.x * ITEMS + k) * THREADS + threadIdx.x);
    wait_for_inputs();
    release_next_kernel();

    Vector<T, N> a[ITEMS];
    Vector<U, N> b[ITEMS], c[ITEMS] = {};
#pragma unroll
    for (int k = 0; k < ITEMS; k++) {
        a[k] = load_input<T, N>(p, 0, places[k]);
        b[k] = load_input<U, N>(p, 1, places[k]);
        if constexpr (std::is_same_v<U, float>)
            c[k] = load_input<U, N>(p, 2, places[k]);
    }
#pragma unroll
    for (int k = 0; k < ITEMS; k++) {
        float y[N];
        const auto compute = [&](ci_operation operation) {
#pragma unroll
            for (int i = 0; i < N; i++)
                y[i] = ci_operate(operation, (float)a[k].at[i], (float)b[k].at[i], (float)c[k].at[i]);
        };
        if (p.operation == CI_FIRST) {
            compute(CI_FIRST);
        } else if (p.operation == CI_ADD) {
            compute(CI_ADD);
        } else if (p.operation == CI_MUL) {
            compute(CI_MUL);
        } else if (p.operation == CI_MUL_ADD) {
            compute(CI_MUL_ADD);
        } else if (p.operation == CI_PRELU) {
            compute(CI_PRELU);
        } else {
#pragma unroll
            for (int i = 0; i < N; i++)
                y[i] = any_operation(p.operation, (float)a[k].at[i], (float)b[k].at[i]);
        }
        store_first((T *)p.output + places[k].offsets[0], activated<T>(p.activation, y), places[k].count);
    }
}

template <class T, class U>
cinfer_status launch_elementwise(ci_step *step, const ci_elementwise *job) {
    const ci_walk walk = ci_elementwise_walk(job);
    bool wide = has_vectors(walk, 0, job->output, WIDE<T>);
    for (int i = 0; i < 3; i++)
        wide = wide && (!walk.strides[0][i + 1] || has_vectors(walk, i + 1, job->inputs[i], WIDE<T>));
    cinfer_status status;
    if (wide && compute_whole_vectors(step, *job, walk, &status))
        return status;
    Params p = {Walk<4>::of(walk, wide ? WIDE<T> : 1), job->operation, job->activation, job->output->data};
    for (int i = 0; i < 3; i++)
        p.inputs[i] = job->inputs[i] ? job->inputs[i]->data : nullptr;
    return launch(step, wide ? elementwise<T, U, WIDE<T>> : elementwise<T, U, 1>,
                  grid_for(p.walk.items, ITEMS * THREADS, THREADS), p);
}

} // namespace

cinfer_status ci_elementwise_on_gpu(ci_step *step, const ci_elementwise *job) {
    const bool floats = job->inputs[1] && job->inputs[1]->dtype == CI_F32;
    return with_any_type(job->output->dtype, [&]<class T>() {
        return floats ? launch_elementwise<T, float>(step, job) : launch_elementwise<T, T>(step, job);
    });
}
