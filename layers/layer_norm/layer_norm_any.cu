// Layer norm for any shape and element type: one block a group, which it reads three times.
#include "kernels/parts/ptx.cuh"
#include "layer_norm/layer_norm.h"

namespace {

constexpr int THREADS = 256;

struct Params {
    ci_layer_norm_task task;
    const void *input;
    void *output;
    const float *weight, *bias;
};

CI_DEVICE float block_sum(float x) {
    float *partial = (float *)shared_memory();
    for (int distance = 16; distance; distance /= 2)
        x += __shfl_xor_sync(~0u, x, distance);
    __syncthreads();
    if (threadIdx.x % 32 == 0)
        partial[threadIdx.x / 32] = x;
    __syncthreads();
    float sum = 0;
    for (int warp = 0; warp < THREADS / 32; warp++)
        sum += partial[warp];
    return sum;
}

template <class T>
__global__ void __launch_bounds__(THREADS) normalize(Params p) {
    const ci_layer_norm_task &t = p.task;
    const int64_t count = t.rows * t.columns;
    wait_for_inputs();
    for (int64_t group = blockIdx.x; group < t.groups; group += gridDim.x) {
        const auto place = [&](int64_t i, int64_t pitch) {
            return group * t.rows * pitch + (pitch == t.columns ? i : i / t.columns * pitch + i % t.columns);
        };
        const auto input = [&](int64_t i) { return (float)((const T *)p.input)[place(i, t.input_pitch)]; };

        float sum = 0, squares = 0;
        for (int64_t i = threadIdx.x; i < count; i += THREADS)
            sum += input(i);
        const float mean = block_sum(sum) / count;
        for (int64_t i = threadIdx.x; i < count; i += THREADS)
            squares += (input(i) - mean) * (input(i) - mean);
        const float scale = 1 / sqrtf(block_sum(squares) / count + t.eps);
        for (int64_t i = threadIdx.x; i < count; i += THREADS)
            ((T *)p.output)[place(i, t.output_pitch)] = (T)((input(i) - mean) * scale * p.weight[i] + p.bias[i]);
    }
}

void propose(ci_step *step) { ci_offer(step, 2 + ci_roofline(step, 0.15, 1)); }

cinfer_status prepare(ci_step *step) {
    Params &p = *(Params *)step->state;
    p.task = ci_layer_norm_task_of(step->node);
    return ci_layer_norm_affine(step, step->node, &p.weight, &p.bias);
}

cinfer_status run(ci_step *step) {
    Params &p = *(Params *)step->state;
    p.input = step->node->inputs[0]->tensor.data;
    p.output = step->node->tensor.data;
    ci_launch_shape shape = strided_grid(step, p.task.groups * THREADS, THREADS);
    shape.shared_bytes = THREADS / 32 * sizeof(float);
    return with_any_type(step->node->tensor.dtype, [&]<class T>() { return launch(step, normalize<T>, shape, p); });
}

} // namespace

extern "C" const ci_impl ci_layer_norm_any = {"layer_norm_any", CI_NATIVE, sizeof(Params), propose, prepare, run};
