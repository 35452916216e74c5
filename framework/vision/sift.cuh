// What the kernels of sift.h share. blockIdx.y is the row.
#pragma once

#include "device/kernel.cuh"
#include "vision/sift.h"

// Threads in a block that marks, and in the one block that collects a row.
constexpr int MARKERS = 128, COLLECTORS = 1024;

CI_DEVICE int this_item() { return (int)(blockIdx.x * MARKERS + threadIdx.x); }
CI_DEVICE uint32_t *marks_of(const ci_lists &out) { return out.marks + (int64_t)blockIdx.y * out.mark_words; }
CI_DEVICE int32_t *items_of(const ci_lists &out) { return out.items + (int64_t)blockIdx.y * out.room; }

// Of the values of this lane and those before it.
CI_DEVICE int warp_sum_so_far(int value) {
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
        const int other = __shfl_up_sync(~0u, value, distance);
        value += (int)(threadIdx.x % 32) >= distance ? other : 0;
    }
    return value;
}

struct Share {
    int before, total;
};

// Sums a value over the collectors before this one, and over all. It is a barrier too.
CI_DEVICE Share share_of(int value) {
    __shared__ int warp_sums[COLLECTORS / 32];
    const int so_far = warp_sum_so_far(value), warp = threadIdx.x / 32;
    __syncthreads();
    if (threadIdx.x % 32 == 31)
        warp_sums[warp] = so_far;
    __syncthreads();
    Share share = {so_far - value, 0};
    for (int i = 0; i < COLLECTORS / 32; i++) {
        share.before += i < warp ? warp_sums[i] : 0;
        share.total += warp_sums[i];
    }
    return share;
}

// Lists the bits that are set in the row's first `words`, and gives their count. If `item_words` for each would
// overflow the row's list, it says so to the host and gives -1.
CI_DEVICE int list_marks(const ci_lists &out, int words, int item_words) {
    const uint32_t *marks = marks_of(out);
    const int lane = threadIdx.x % 32, each = (words + COLLECTORS - 1) / COLLECTORS * 32;
    const int begin = threadIdx.x / 32 * each, end = min(begin + each, words); // of this warp's words
    int count = 0;
    for (int word = begin + lane; word < end; word += 32)
        count += __popc(marks[word]);
    const Share share = share_of(count);
    if (share.total > out.room / item_words) {
        if (!threadIdx.x)
            out.lengths[blockIdx.y] = out.room + 1;
        return -1;
    }
    int32_t *next = items_of(out) + __shfl_sync(~0u, share.before, 0);
    for (int word = begin + lane; word - lane < end; word += 32) {
        uint32_t bits = word < end ? marks[word] : 0;
        const int so_far = warp_sum_so_far(__popc(bits));
        for (int32_t *to = next + so_far - __popc(bits); bits; bits &= bits - 1)
            *to++ = 32 * word + __ffs((int)bits) - 1;
        next += __shfl_sync(~0u, so_far, 31);
    }
    __syncthreads();
    return share.total;
}

// Where the row's list goes. That may be across the bus, so neighbouring threads should write neighbouring words.
CI_DEVICE int32_t *open_list(const ci_lists &out, int length) {
    const int64_t row = blockIdx.y;
    if (!threadIdx.x)
        out.lengths[row] = length;
    return length <= out.near_room ? out.near + row * out.near_room : out.far + row * out.room;
}

template <class Params>
static cinfer_status launch_on_rows(ci_context *context, void (*kernel)(Params), int64_t items, int threads, int rows,
                                    const Params &params) {
    ci_step step = {};
    step.context = context;
    return launch(&step, kernel, {dim3((unsigned)ci_ceil_div(items, threads), (unsigned)rows), threads, 0, 0}, params);
}

template <class Params>
static cinfer_status mark_and_collect(ci_context *context, void (*mark)(Params), int64_t markers,
                                      void (*collect)(Params), const Params &params) {
    CI_TRY(launch_on_rows(context, mark, markers, MARKERS, params.out.rows, params));
    return launch_on_rows(context, collect, COLLECTORS, COLLECTORS, params.out.rows, params);
}
