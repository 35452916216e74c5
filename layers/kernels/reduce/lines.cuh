// How a block's threads share lines of a tensor, a line being the elements that one reduction or softmax combines.
//
// A line belongs to `lanes` threads. Neighbouring threads read neighbouring memory, whether that runs along a line
// or across lines, and so do vectors: a kernel's item is N elements that belong to M lines, where M is 1 or N.
#pragma once

#include "common/walk.cuh"

constexpr int MOST_LINE_THREADS = 512;

template <int M>
CI_DEVICE Vector<float, M> *shared_totals() {
    __shared__ Vector<float, M> totals[MOST_LINE_THREADS];
    return totals;
}

struct Lines {
    Walk<3> kept; // input, output and centre
    Walk<2> reduced;
    int64_t part_items; // blockIdx.y picks this many items of each line
    bool along;         // memory runs along the lines
    int lane_bits, thread_bits;

    static int bits_for(int64_t count) { return WideDivisor::of(count).shift; }

    // Vectors are used if the first `vectored` tensors allow it.
    static Lines of(const ci_step *step, const ci_tensor *const *tensors, int vectored, unsigned axes, int64_t parts) {
        const ci_walk kept = ci_walk_of(tensors, ~axes), reduced = ci_walk_of(tensors, axes);
        const bool along = reduced.count > 1 && (kept.count == 1 || reduced.strides[0][0] < kept.strides[0][0]);
        const int element_bytes = (int)ci_dtype_size(tensors[0]->dtype);
        int width = 16 / element_bytes;
        for (int t = 0; t < vectored; t++)
            if (!has_vectors(along ? reduced : kept, t, tensors[t], width) ||
                !moves_by_vectors(along ? kept : reduced, t, 0, width))
                width = 1;
        Lines lines = {Walk<3>::of(kept, along ? 1 : width), Walk<2>::of(reduced, along ? width : 1)};
        lines.part_items = ci_ceil_div(lines.reduced.items, parts);
        lines.along = along;

        // Enough lanes to fill the GPU, but two items for each, and whole 32-byte sectors for each block.
        const int64_t threads = (int64_t)step->context->device.multiprocessors * 1024;
        const int64_t fewest = !along ? 1 : lines.part_items > 16 ? 32 : 2;
        const int64_t wanted = ci_max(ci_ceil_div(threads, lines.kept.items * parts), fewest);
        const int column_bits = along ? 0 : bits_for(ci_min(32 / (width * element_bytes), lines.kept.items));
        lines.lane_bits = (int)ci_min(bits_for(ci_min(wanted, ci_ceil_div(lines.part_items, 2))),
                                      bits_for(MOST_LINE_THREADS) - column_bits);
        lines.thread_bits = (int)ci_max(lines.lane_bits + column_bits, 8);
        return lines;
    }

    ci_launch_shape grid(int64_t parts) const {
        ci_launch_shape shape = grid_for(kept.items, 1 << (thread_bits - lane_bits), 1 << thread_bits);
        shape.grid.y = (unsigned)parts;
        return shape;
    }

    // Of the kernels for single elements, vectors along lines and vectors across them, the one that fits.
    template <class Kernel>
    Kernel choose(Kernel single, Kernel vectors_along, Kernel vectors_across) const {
        return reduced.width > 1 ? vectors_along : kept.width > 1 ? vectors_across : single;
    }

    // The lane is these bits of a thread's number.
    __device__ int first_lane_bit() const { return along ? 0 : thread_bits - lane_bits; }
    __device__ int lane() const { return threadIdx.x >> first_lane_bit() & ((1 << lane_bits) - 1); }

    __device__ Place<3> own_lines() const {
        const int column_bits = thread_bits - lane_bits;
        const int column = along ? threadIdx.x >> lane_bits : threadIdx.x & ((1 << column_bits) - 1);
        return kept.locate(((int64_t)blockIdx.x << column_bits) + column);
    }

    // Calls visit(vector, count of its elements, offset in the output) for this thread's items.
    template <int N, int M, class T, class Visit>
    __device__ void for_items(const T *input, const Place<3> &own, Visit visit) const {
        constexpr int IN_FLIGHT = 4;
        const int64_t start = blockIdx.y * part_items, end = own.count ? ci_min(start + part_items, reduced.items) : 0;
        for (int64_t item = start + lane(); item < end; item += IN_FLIGHT << lane_bits) {
            Vector<T, N> x[IN_FLIGHT];
            Place<2> at[IN_FLIGHT];
#pragma unroll
            for (int k = 0; k < IN_FLIGHT; k++) {
                at[k] = reduced.locate(item + (k << lane_bits));
                at[k].count = item + (k << lane_bits) >= end ? 0 : M > 1 ? own.count : at[k].count;
                x[k] = load_first<N>(input + own.offsets[0] + at[k].offsets[0], at[k].count);
            }
#pragma unroll
            for (int k = 0; k < IN_FLIGHT; k++)
                if (at[k].count)
                    visit(x[k], at[k].count, own.offsets[1] + at[k].offsets[1]);
        }
    }

    // Merges the lanes' totals, for lane 0 or for all. The whole block must call it.
    template <int M, class Combine>
    __device__ void merge(float (&totals)[M], bool for_all, Combine combine) const {
        const int first = first_lane_bit(), end = first + lane_bits;
#pragma unroll 1
        for (int bit = first; bit < end && bit < 5; bit++)
#pragma unroll
            for (int i = 0; i < M; i++)
                totals[i] = combine(totals[i], __shfl_xor_sync(~0u, totals[i], 1 << bit));
        const int first_warp_bit = first > 5 ? first : 5;
        if (end <= first_warp_bit)
            return;

        Vector<float, M> *shared = shared_totals<M>();
        shared[threadIdx.x] = narrowed<float>(totals);
        __syncthreads();
        const int warps = 1 << (end - first_warp_bit);
        for (int warp = 1; warp < warps && (for_all || !lane()); warp++) {
            const Vector<float, M> other = shared[threadIdx.x ^ warp << first_warp_bit];
#pragma unroll
            for (int i = 0; i < M; i++)
                totals[i] = combine(totals[i], other.at[i]);
        }
        if (for_all)
            __syncthreads();
    }
};
