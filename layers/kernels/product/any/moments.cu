// The host side of moments.cuh, and its small kernel.
#include "kernels/product/moments.cuh"

#include "kernels/parts/schedule.cuh"
#include "layer_norm/layer_norm.h"

namespace {

constexpr int THREADS = 256, IN_FLIGHT = 4;

struct Params {
    const uint4 *input;
    MomentTable table;
    int64_t pitch;
    int channels, lanes_log2; // 2^lanes_log2 threads share a row
    Schedule schedule;
};

// Sums are taken about the row's first element, which leaves the variance as it is.
template <class T>
__global__ __launch_bounds__(THREADS) void measure(const __grid_constant__ Params p) {
    const int lanes = 1 << p.lanes_log2, lane = threadIdx.x & (lanes - 1);
    const int row = p.schedule.tile(blockIdx.x) * (THREADS >> p.lanes_log2) + (threadIdx.x >> p.lanes_log2);
    const uint4 *from = p.input + min(row, p.table.last_row) * p.pitch;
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
    if (lane == 0 && row <= p.table.last_row)
        *p.table.pair_at(row) = make_float2(sum, squares);
}

size_t part_bytes(const ci_product &p) { return ci_round_up(ci_product_pixels(&p), 16) * sizeof(float2); }

bool measures(const ci_step *step, const ci_product &p) { return p.norm && !step->needs_moments; }

} // namespace

void offer_moments(ci_step *step, const ci_product &p, int64_t parts) {
    step->gives_moments = parts ? ci_product_next_norm(step, &p) : nullptr;
    step->moment_bytes = parts * part_bytes(p);
}

bool expect_moments(ci_step *step, const ci_product &p) {
    constexpr int USUAL_CHANNELS = 128; // in a part; this counts only while the step is timed alone
    if (!p.norm || !ci_has_moments(step, p.norm))
        return false;
    step->needs_moments = p.norm;
    step->scratch_bytes = ci_ceil_div(p.in_channels, USUAL_CHANNELS) * part_bytes(p);
    return true;
}

MomentTable MomentTable::of_input(const ci_step *step, const ci_product &p) {
    if (!p.norm)
        return {};
    return {(float *)step->scratch, step->needs_moments ? (int)(step->scratch_bytes / part_bytes(p)) : 1,
            (int)ci_product_pixels(&p) - 1, 1.f / p.in_channels, ci_layer_norm_task_of(p.norm).eps};
}

MomentTable MomentTable::of_output(const ci_step *step, const ci_product &p) {
    return {(float *)step->moments, (int)(step->moment_bytes / part_bytes(p)), (int)ci_product_pixels(&p) - 1};
}

size_t moment_bytes(const ci_step *step, const ci_product &p) {
    return step->needs_moments ? step->scratch_bytes : p.norm ? part_bytes(p) : 0;
}

double measuring_cost(const ci_step *step, const ci_product &p) {
    constexpr double LAUNCHES = 1.5, MEMORY_SHARE = 0.65; // with what it adds to the product, as fitted on an H100
    const double bytes = 2.0 * ci_product_pixels(&p) * p.in_channels;
    return measures(step, p) ? LAUNCHES * CI_LAUNCH_COST + bytes / (MEMORY_SHARE * step->context->device.rates.bytes)
                             : 0;
}

cinfer_status measure_moments(ci_step *step, const ci_product &c) {
    if (!measures(step, c))
        return CINFER_OK;
    Params p = {(const uint4 *)ci_pixels_data(c.input), MomentTable::of_input(step, c), c.input.pitch / 8,
                c.in_channels};
    while (p.lanes_log2 < 5 && 8 * IN_FLIGHT << p.lanes_log2 < p.channels)
        p.lanes_log2++;
    p.schedule = Schedule::of(step, ci_ceil_div(ci_product_pixels(&c), THREADS >> p.lanes_log2));
    return with_16_bits(c.head->tensor.dtype, [&]<class T>() {
        return launch(step, measure<T>, {dim3(p.schedule.tiles), THREADS}, p);
    });
}
