#include "kernels/product/any/spreads.cuh"

#include "kernels/parts/element.cuh"
#include "kernels/parts/schedule.cuh"
#include "layer_norm/layer_norm.h"

namespace {

constexpr int THREADS = 256, IN_FLIGHT = 4;

struct Params {
    const uint4 *input;
    float *spreads;
    int64_t pitch;
    int rows, channels, lanes_log2; // 2^lanes_log2 threads share a row
    float eps;
    Schedule schedule;
};

// Sums are taken about the row's first element, so that a large mean costs no accuracy.
template <class T>
__global__ __launch_bounds__(THREADS) void measure(const __grid_constant__ Params p) {
    const int lanes = 1 << p.lanes_log2, lane = threadIdx.x & (lanes - 1);
    const int row = p.schedule.tile(blockIdx.x) * (THREADS >> p.lanes_log2) + (threadIdx.x >> p.lanes_log2);
    const uint4 *from = p.input + min(row, p.rows - 1) * p.pitch;
    wait_for_inputs();
    release_next_kernel();
    const float origin = (float)*(const T *)from;
    float sum = 0, squares = 0;
    for (int first = lane; 8 * first < p.channels; first += IN_FLIGHT * lanes) {
        Vector<uint32_t, 4> pieces[IN_FLIGHT];
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; i++)
            if (8 * (first + i * lanes) < p.channels)
                pieces[i] = bits_as<Vector<uint32_t, 4>>(from[first + i * lanes]);
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; i++)
#pragma unroll
            for (int j = 0; j < 8; j++) {
                const float x = 8 * (first + i * lanes) + j < p.channels ? element_of<T>(pieces[i].at, j) - origin : 0;
                sum += x, squares += x * x;
            }
    }
    for (int distance = lanes / 2; distance; distance /= 2)
        sum += __shfl_xor_sync(~0u, sum, distance), squares += __shfl_xor_sync(~0u, squares, distance);
    const float mean = sum / p.channels, variance = squares / p.channels - mean * mean;
    if (lane == 0 && row < p.rows)
        p.spreads[row] = sqrtf((variance < 0 ? 0 : variance) + p.eps);
}

} // namespace

size_t spread_bytes(const ci_product &p) { return p.norm ? ci_product_pixels(&p) * sizeof(float) : 0; }

double spread_cost(const ci_step *step, const ci_product &p) {
    constexpr double LAUNCHES = 1.5, MEMORY_SHARE = 0.65; // with what it adds to the product, as fitted on an H100
    const double bytes = 2.0 * ci_product_pixels(&p) * p.in_channels;
    return p.norm ? LAUNCHES * CI_LAUNCH_COST + bytes / (MEMORY_SHARE * step->context->device.rates.bytes) : 0;
}

cinfer_status measure_spreads(ci_step *step, const ci_product &c) {
    if (!c.norm)
        return CINFER_OK;
    Params p = {(const uint4 *)ci_pixels_data(c.input),
                (float *)step->scratch,
                c.input.pitch / 8,
                (int)ci_product_pixels(&c),
                c.in_channels,
                0,
                ci_layer_norm_task_of(c.norm).eps};
    while (p.lanes_log2 < 5 && 8 * IN_FLIGHT << p.lanes_log2 < p.channels)
        p.lanes_log2++;
    p.schedule = Schedule::of(step, ci_ceil_div(p.rows, THREADS >> p.lanes_log2));
    return with_16_bits(c.head->tensor.dtype, [&]<class T>() {
        return launch(step, measure<T>, {dim3(p.schedule.tiles), THREADS}, p);
    });
}
