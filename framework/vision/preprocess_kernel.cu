// One thread makes one pixel of the input. It repeats the first pass on each line that it needs, which reads a source
// pixel 4 to 16 times, mostly from cache, and saves a second launch and a buffer between the two.
#include "device/kernel.cuh"
#include "vision/preprocess.h"

constexpr int THREADS = 128;

static __global__ void __launch_bounds__(THREADS) preprocess(ci_preprocess_params p) {
    wait_for_inputs();
    const ci_tensor &tensor = p.tensor;
    const int width = (int)tensor.shape.dims[3], pixel = (int)(blockIdx.x * THREADS + threadIdx.x);
    const int y = pixel / width, x = pixel % width;
    if (y >= tensor.shape.dims[2])
        return;

    const ci_resampling resampling = p.resamplings[blockIdx.y];
    const int32_t *entries = (const int32_t *)p.staged;
    const ci_taps first = ci_taps_at(&resampling.passes[0], entries, resampling.first_axis ? x : y);
    const ci_taps second = ci_taps_at(&resampling.passes[1], entries, resampling.first_axis ? y : x);
    const ci_frame *frame = resampling.frame.first[0] ? &p.resamplings[blockIdx.y].frame : nullptr;
    ci_pixel sum = {{0, 0, 0}};
    for (int t = 0; t < second.count; t++)
        ci_accumulate(&sum, ci_first_pass(&resampling, (const uint8_t *)p.staged, frame, first, second.first + t),
                      second.weights[t]);

    const int64_t start = blockIdx.y * tensor.strides[0] + y * tensor.strides[2] + x * tensor.strides[3];
#pragma unroll
    for (int c = 0; c < 3; c++) {
        if (c >= tensor.shape.dims[1])
            break;
        const float value = ci_input_value(p.recipe, sum, !first.count || !second.count, c);
        store_as(tensor.dtype, tensor.data, start + c * tensor.strides[1], value);
    }
}

cinfer_status ci_preprocess_launch(ci_context *context, const ci_preprocess_params *params) {
    const int64_t *dims = params->tensor.shape.dims;
    ci_step step = {};
    step.context = context;
    const dim3 grid((unsigned)ci_ceil_div(dims[2] * dims[3], THREADS), (unsigned)dims[0]);
    return launch(&step, preprocess, {grid, THREADS, 0, 0}, *params);
}
