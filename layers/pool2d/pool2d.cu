#include "common/image.cuh"
#include "kernels/reduce/reduce.h"
#include "pool2d/total.cuh"

namespace {

constexpr int USUAL_TILE = 3, WIDE_TILE = 5, LONG_RUN = 4;
constexpr int BLOCK_THREADS = 256, BLOCK_VECTORS = 4, BLOCK_TAPS = BLOCK_THREADS / BLOCK_VECTORS, IN_FLIGHT = 8;

struct Params {
    Images images;
    ci_window rows, columns;
};

// A thread makes RUN adjacent pixels. It reads their windows in square tiles of taps whose loads are all in flight
// together, so the usual ones cost one round trip. Each column's total then serves all the windows that hold it.
template <class T, ci_pool_mode MODE, int RUN, int TILE = USUAL_TILE>
__global__ void __launch_bounds__(Images::THREADS) pool_by_threads(const __grid_constant__ Params p) {
    using Part = Total<T, MODE>;
    Pixel pixel = p.images.own_pixel<T>();
    pixel.x *= RUN;
    ci_window across = p.columns;
    if (RUN > 1)
        across.stride = across.dilation = 1, across.adaptive = false; // true already, but now the compiler knows
    const ci_taps rows = ci_window_taps(&p.rows, pixel.y);
    ci_taps columns[RUN];
    Part totals[RUN];
#pragma unroll
    for (int i = 0; i < RUN; i++) {
        columns[i] = ci_window_taps(&across, min(pixel.x + i, across.out - 1));
        totals[i] = Part::of(Part::neutral());
    }
    const int first = columns[0].first, width = columns[RUN - 1].first - first + columns[RUN - 1].count;
    const T *corner = p.images.source<T>(pixel, rows.first, first);
    const int64_t down = p.rows.dilation * p.images.in_strides[2], right = across.dilation * p.images.in_strides[3];
    wait_for_inputs();
    release_next_kernel();
    if (!pixel.count)
        return;

#pragma unroll 1
    for (int left = 0; left < width; left += TILE) {
        Part strips[TILE];
#pragma unroll
        for (Part &strip : strips)
            strip = Part::of(Part::neutral());
#pragma unroll 1
        for (int top = 0; top < rows.count; top += TILE) {
            const T *tile = corner + top * down + left * right;
            uint4 taps[TILE * TILE];
#pragma unroll
            for (int k = 0; k < TILE * TILE; k++) {
                taps[k] = Part::neutral();
                if (top + k / TILE < rows.count && left + k % TILE < width)
                    taps[k] = *(const uint4 *)(tile + k / TILE * down + k % TILE * right);
            }
#pragma unroll
            for (int k = 0; k < TILE * TILE; k++)
                (RUN > 1 ? strips[k % TILE] : totals[0]).add(Part::of(taps[k]));
        }
#pragma unroll
        for (int k = 0; k < RUN * TILE; k++)
            if (RUN > 1 &&
                (uint32_t)(first + left + k % TILE - columns[k / TILE].first) < (uint32_t)columns[k / TILE].count)
                totals[k / TILE].add(strips[k % TILE]);
    }
#pragma unroll
    for (int i = 0; i < RUN; i++, pixel.x++)
        if (pixel.x < across.out)
            p.images.store<T>(pixel, totals[i].result(rows, columns[i]));
}

// For large windows: a block makes a few vectors of one pixel, and its threads take the taps in turn.
template <class T, ci_pool_mode MODE>
__global__ void __launch_bounds__(BLOCK_THREADS) pool_by_blocks(const __grid_constant__ Params p) {
    using Part = Total<T, MODE>;
    __shared__ Part parts[BLOCK_THREADS];
    Pixel pixel = {blockIdx.x};
    pixel.channel =
        ((int)p.images.vectors.take_remainder(pixel.image) * BLOCK_VECTORS + threadIdx.x % BLOCK_VECTORS) * Part::N;
    pixel.x = (int)p.images.width.take_remainder(pixel.image);
    pixel.y = (int)p.images.height.take_remainder(pixel.image);
    pixel.count = min(p.images.channels - pixel.channel, Part::N);
    const ci_taps rows = ci_window_taps(&p.rows, pixel.y), columns = ci_window_taps(&p.columns, pixel.x);
    const uint32_t count = pixel.count > 0 ? rows.count * columns.count : 0, width = max(columns.count, 1);
    const T *corner = p.images.source<T>(pixel, rows.first, columns.first);
    const int64_t down = p.rows.dilation * p.images.in_strides[2], right = p.columns.dilation * p.images.in_strides[3];
    wait_for_inputs();
    release_next_kernel();

    Part total = Part::of(Part::neutral());
#pragma unroll 1
    for (uint32_t first = threadIdx.x / BLOCK_VECTORS; first < count; first += IN_FLIGHT * BLOCK_TAPS) {
        uint4 taps[IN_FLIGHT];
#pragma unroll
        for (int k = 0; k < IN_FLIGHT; k++) {
            const uint32_t tap = first + k * BLOCK_TAPS;
            const T *from = corner + tap / width * down + tap % width * right;
            taps[k] = tap < count ? *(const uint4 *)from : Part::neutral();
        }
#pragma unroll
        for (int k = 0; k < IN_FLIGHT; k++)
            total.add(Part::of(taps[k]));
    }

    // Halves the threads that hold a part, until each vector has one.
#pragma unroll 1
    for (uint32_t holders = BLOCK_THREADS / 2; holders >= BLOCK_VECTORS; holders /= 2) {
        if (threadIdx.x >= holders && threadIdx.x < 2 * holders)
            parts[threadIdx.x] = total;
        __syncthreads();
        if (threadIdx.x < holders)
            total.add(parts[threadIdx.x + holders]);
    }
    if (threadIdx.x < BLOCK_VECTORS && pixel.count > 0)
        p.images.store<T>(pixel, total.result(rows, columns));
}

// ---------------------------------------------------------------- the host

enum Schedule { SINGLE, WIDE_SINGLE, RUNS, BLOCKS };

bool is_max(const ci_node *node) { return ((const ci_pool2d *)node->attrs)->mode == CI_POOL_MAX; }

// An item of `images` is a thread's work, or with BLOCKS a block's.
Params params_of(const ci_node *node, Schedule schedule) {
    Params p = {Images::of(node), ci_pool2d_window(node, 0), ci_pool2d_window(node, 1)};
    const auto group = [&](WideDivisor &axis, int size) {
        const int64_t before = (int64_t)axis.value;
        axis = WideDivisor::of(ci_ceil_div(before, size));
        p.images.items = p.images.items / before * (int64_t)axis.value;
    };
    if (schedule == RUNS)
        group(p.images.width, LONG_RUN);
    if (schedule == BLOCKS)
        group(p.images.vectors, BLOCK_VECTORS);
    return p;
}

// A thread waits for each round of its loads in turn, which shows when the windows are large and few. Where they
// overlap, a multiprocessor's clocks for each thread count for more than the memory.
void offer(ci_step *step, Schedule schedule, const char *name) {
    constexpr double THREAD_CLOCKS = 2.7, ROUND_CLOCKS = 1, ROUND_WAIT = 0.5, MERGE_WAIT = 1;
    const ci_device &device = step->context->device;
    const Params p = params_of(step->node, *(Schedule *)step->state = schedule);
    const int64_t height = p.rows.kernel, width = p.columns.kernel + (schedule == RUNS ? LONG_RUN - 1 : 0);
    if (schedule == BLOCKS && (p.images.items > INT32_MAX || (height + 1) * (width + 1) > INT32_MAX))
        return;
    const int tile = schedule == WIDE_SINGLE ? WIDE_TILE : USUAL_TILE;
    const double rounds = (double)(schedule == BLOCKS ? ci_ceil_div(height * width, IN_FLIGHT * BLOCK_TAPS)
                                                      : ci_ceil_div(height, tile) * ci_ceil_div(width, tile));
    const double threads = (double)p.images.items * (schedule == BLOCKS ? BLOCK_THREADS : 1);
    const double clocks = THREAD_CLOCKS + ROUND_CLOCKS * rounds * (schedule == WIDE_SINGLE ? 4 : 1);
    const double busy = threads * clocks / (device.multiprocessors * device.rates.clocks);
    const double waits = ROUND_WAIT * (rounds - 1) + (schedule == BLOCKS ? MERGE_WAIT : 0);
    ci_offer_variant(step, fmax(ci_roofline(step, 0.8, 1), CI_LAUNCH_COST + busy) + waits, "%s", name);
}

void propose(ci_step *step) {
    const ci_window rows = ci_pool2d_window(step->node, 0), columns = ci_pool2d_window(step->node, 1);
    offer(step, SINGLE, "single");
    if (is_max(step->node) && ci_max(rows.kernel, columns.kernel) > USUAL_TILE)
        offer(step, WIDE_SINGLE, "single wide");
    if (columns.stride == 1 && columns.dilation == 1 && !columns.adaptive && columns.kernel > 1)
        offer(step, RUNS, "runs");
    if ((int64_t)rows.kernel * columns.kernel >= BLOCK_TAPS)
        offer(step, BLOCKS, "blocks");
}

template <class T, ci_pool_mode MODE>
cinfer_status launch_pool(ci_step *step) {
    const Schedule schedule = *(const Schedule *)step->state;
    const Params p = params_of(step->node, schedule);
    if (schedule == BLOCKS)
        return launch(step, pool_by_blocks<T, MODE>, grid_for(p.images.items, 1, BLOCK_THREADS), p);
    if constexpr (MODE == CI_POOL_MAX)
        if (schedule == WIDE_SINGLE)
            return launch(step, pool_by_threads<T, MODE, 1, WIDE_TILE>, p.images.grid(), p);
    return launch(step, schedule == RUNS ? pool_by_threads<T, MODE, LONG_RUN> : pool_by_threads<T, MODE, 1>,
                  p.images.grid(), p);
}

cinfer_status run(ci_step *step) {
    return with_stored_type(step->node->tensor.dtype, [&]<class T>() {
        if constexpr (sizeof(T) > 1) // only a maximum keeps 8 bits
            if (!is_max(step->node))
                return launch_pool<T, CI_POOL_AVERAGE>(step);
        return launch_pool<T, CI_POOL_MAX>(step);
    });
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

extern "C" const ci_impl ci_pool2d_cuda = {
    .name = "pool2d_cuda", .backend = CI_NATIVE, .state_size = sizeof(Schedule), .propose = propose, .run = run};
extern "C" const ci_impl ci_pool2d_global = {
    .name = "pool2d_global", .backend = CI_NATIVE, .propose = propose_global, .run = run_global};
