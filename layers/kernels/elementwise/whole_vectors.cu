// The elementwise steps that real nets run in 16 bits: residual sums, gates, batch norms and activations. With the
// operation fixed, no ragged rows and 32-bit offsets, a thread runs a few dozen instructions without a branch.
#include "kernels/elementwise/whole_vectors.cuh"

#include "kernels/parts/epilogue.cuh"

namespace {

constexpr int THREADS = 128, ITEMS = 2, N = 8, AXES = 3;

struct Params {
    uint32_t items;
    Divisor dims[AXES - 1];
    uint32_t strides[AXES][CI_MAX_WALKED]; // in vectors, of which axis 0 moves by one
    ci_activation activation;
    uint4 *output;
    const void *inputs[3];
};

// U is the type of the inputs after the first.
template <class T, ci_operation OPERATION, class U>
__global__ void __launch_bounds__(THREADS) whole_vectors(const __grid_constant__ Params p) {
    const uint32_t first = blockIdx.x * ITEMS * THREADS + threadIdx.x;
    uint32_t at[ITEMS][CI_MAX_WALKED];
#pragma unroll
    for (int k = 0; k < ITEMS; k++) {
        uint32_t outer = min(first + k * THREADS, p.items - 1);
        const uint32_t inner = p.dims[0].take_remainder(outer), middle = p.dims[1].take_remainder(outer);
#pragma unroll
        for (int t = 0; t < CI_MAX_WALKED; t++)
            at[k][t] = inner + middle * p.strides[1][t] + outer * p.strides[2][t];
    }
    wait_for_inputs();
    release_next_kernel();

    uint4 a[ITEMS];
    Vector<U, N> b[ITEMS] = {}, c[ITEMS] = {};
#pragma unroll
    for (int k = 0; k < ITEMS; k++) {
        a[k] = ((const uint4 *)p.inputs[0])[at[k][1]];
        if (OPERATION != CI_FIRST)
            b[k] = ((const Vector<U, N> *)p.inputs[1])[at[k][2]];
        if (OPERATION == CI_MUL_ADD)
            c[k] = ((const Vector<U, N> *)p.inputs[2])[at[k][3]];
    }
    float y[ITEMS * N];
#pragma unroll
    for (int i = 0; i < ITEMS * N; i++)
        y[i] = ci_operate(OPERATION, (float)bits_as<Vector<T, N>>(a[i / N]).at[i % N], (float)b[i / N].at[i % N],
                          (float)c[i / N].at[i % N]);
    uint32_t pairs[ITEMS * N / 2];
    activate_and_pack<T>(p.activation, y, pairs);
#pragma unroll
    for (int k = 0; k < ITEMS; k++)
        if (first + k * THREADS < p.items)
            p.output[at[k][0]] = make_uint4(pairs[4 * k], pairs[4 * k + 1], pairs[4 * k + 2], pairs[4 * k + 3]);
}

using Kernel = void (*)(Params);

template <class T>
Kernel kernel_for(const ci_elementwise &job) {
    if (job.operation == CI_FIRST)
        return whole_vectors<T, CI_FIRST, T>;
    if (job.operation == CI_MUL_ADD)
        return whole_vectors<T, CI_MUL_ADD, float>;
    if (job.inputs[1]->dtype != job.output->dtype)
        return nullptr;
    return job.operation == CI_ADD   ? whole_vectors<T, CI_ADD, T>
           : job.operation == CI_MUL ? whole_vectors<T, CI_MUL, T>
                                     : nullptr;
}

} // namespace

bool compute_whole_vectors(ci_step *step, const ci_elementwise &job, const ci_walk &walk, cinfer_status *status) {
    Kernel kernel = nullptr;
    if (job.output->dtype != CI_F32)
        with_16_bits(job.output->dtype, [&]<class T>() { return kernel = kernel_for<T>(job), CINFER_OK; });
    if (!kernel || job.activation.function > CI_LAST_FUSED || walk.rank > AXES || walk.dims[0] % N ||
        walk.count / N > INT_MAX / 2)
        return false;
    Params p = {(uint32_t)(walk.count / N),
                {Divisor::of(walk.dims[0] / N), Divisor::of(walk.rank > 1 ? walk.dims[1] : 1)}};
    const ci_tensor *const tensors[] = {job.output, job.inputs[0], job.inputs[1], job.inputs[2]};
    for (int t = 0; t < CI_MAX_WALKED && tensors[t]; t++) {
        if (walk.strides[0][t] != 1 || ci_tensor_span(tensors[t]) / N > INT_MAX)
            return false;
        for (int axis = 1; axis < walk.rank; axis++) {
            if (walk.strides[axis][t] < 0)
                return false;
            p.strides[axis][t] = (uint32_t)(walk.strides[axis][t] / N);
        }
    }
    p.activation =
        job.activation.function == CI_IDENTITY ? ci_activation{CI_IDENTITY, 0, 0, -INFINITY, INFINITY} : job.activation;
    p.output = (uint4 *)job.output->data;
    for (int i = 0; i < 3; i++)
        p.inputs[i] = job.inputs[i] ? job.inputs[i]->data : nullptr;
    *status = launch(step, kernel, {dim3((unsigned)ci_ceil_div(p.items, ITEMS * THREADS)), THREADS, 0, 0}, p);
    return true;
}
