// How a team of mma.cuh fills a stage. A thread copies the same piece of every LINES-th row.
#pragma once

#include "kernels/product/sm80/mma.cuh"

namespace mma_product {

template <int BM, int BN, int THREADS>
struct Fetcher {
    static constexpr int LINES = THREADS / 8, PIXELS = BM / LINES, FILTERS = BN / LINES;
    static constexpr uint32_t BEYOND = 1u << 31; // a tap that lies in no image
    static_assert(PIXELS <= 8, "a warp locates its pixels in one go");

    const Params &q;
    const int thread, first_pixel, group;
    const char *weights; // this thread's piece in the next step
    // For each pixel, its window's first piece; and a bit for each of the window's rows, then columns, inside the
    // image.
    uint32_t corners[PIXELS], inside[PIXELS];
    // The same for this thread's piece of the next step.
    const uint4 *data;
    uint32_t offset, tap;
#if CI_ARCH < 80
    uint4 waiting[PIXELS + FILTERS];
#endif

    // A bit for each tap along one axis that lies in the image.
    static __device__ uint32_t taps_inside(int start, int size, int kernel, const Divisor &dilation) {
        const auto taps_before = [&](int place) {
            return min(dilation.quotient(max(place - start, 0) + dilation.value - 1), kernel);
        };
        return (1u << taps_before(size)) - (1u << taps_before(0));
    }

    // Each lane works out one of the warp's pixels.
    __device__ __forceinline__ void locate(const Source &s) {
        const int lane = thread % 32;
        uint32_t image = min(first_pixel + thread / 32 * 4 + lane % 4 + lane / 4 * LINES, q.output.pixels - 1),
                 bits = ~BEYOND;
        const int left = q.out_w.take_remainder(image) * s.stride_w - s.pad_left;
        const int top = q.out_h.take_remainder(image) * s.stride_h - s.pad_top;
        const uint32_t corner = ((image * s.in_h + top) * s.in_w + left) * s.pitch + group * s.group_pieces;
        if (s.padded)
            bits = taps_inside(top, s.in_h, s.kernel_h, s.dilation_h) |
                   taps_inside(left, s.in_w, s.kernel_w.value, s.dilation_w) << s.kernel_h;
#pragma unroll
        for (int i = 0; i < PIXELS; i++) {
            corners[i] = __shfl_sync(~0u, corner, 4 * i + lane / 8);
            inside[i] = __shfl_sync(~0u, bits, 4 * i + lane / 8);
        }
    }

    __device__ const Source &source_of(int step) const { return q.sources[step >= q.shortcut_step]; }
    __device__ int piece_of(int step) const {
        return 8 * (step >= q.shortcut_step ? step - q.shortcut_step : step) + thread % 8;
    }

    // It has no branch, so that it can run under a slice's products.
    __device__ __forceinline__ void aim(int step) {
        const Source &s = source_of(step);
        uint32_t row = piece_of(step);
        const uint32_t within = s.tap_pieces.take_remainder(row), column = s.kernel_w.take_remainder(row);
        data = s.data;
        offset = (row * s.dilation_h.value * s.in_w + column * s.dilation_w.value) * s.pitch + within;
        tap = row >= (uint32_t)s.kernel_h ? BEYOND : s.padded ? 1u << row | 1u << (s.kernel_h + column) : 0;
    }

    // Before each step is requested.
    __device__ __forceinline__ void follow(int step) {
        if (step == q.shortcut_step)
            locate(q.sources[1]);
    }

    // Once a step has landed: a tap's last piece may have brought padding, which can hold anything.
    __device__ __forceinline__ void trim(uint32_t stage, int step) const {
        if (!q.ragged)
            return;
        const Source &s = source_of(step);
        uint32_t piece = piece_of(step);
        if (s.tap_pieces.take_remainder(piece) + 1 == s.tap_pieces.value)
#pragma unroll
            for (int i = 0; i < PIXELS; i++)
                at_address<uint4>(pixel_place(stage, i)) =
                    first_bytes(at_address<uint4>(pixel_place(stage, i)), s.last_bytes);
    }

    __device__ uint32_t pixel_place(uint32_t stage, int i) const {
        return (stage + ci_swizzled(thread / 8, thread % 8) ^ i * LINES % 8 * 16) + i * LINES * CI_ROW_BYTES;
    }
    __device__ uint32_t filter_place(uint32_t stage, int i) const {
        return stage + BM * CI_ROW_BYTES + (i * THREADS + thread) * 16;
    }

#if CI_ARCH >= 80
    __device__ __forceinline__ void request_pixels(uint32_t stage, bool wanted, int first = 0, int end = PIXELS) {
#pragma unroll
        for (int i = first; i < end; i++)
            copy_async_when(wanted, pixel_place(stage, i), data + (corners[i] + offset), !(~inside[i] & tap));
    }
    __device__ __forceinline__ void request_filters(uint32_t stage, bool wanted) {
#pragma unroll
        for (int i = 0; i < FILTERS; i++)
            copy_async_when(wanted, filter_place(stage, i), weights + i * THREADS * 16);
        weights += q.step_bytes;
    }
    // Waits for all but the latest PENDING stages.
    template <int PENDING>
    __device__ __forceinline__ void land(uint32_t, bool) {
        copy_wait<PENDING>();
    }
#else
    __device__ __forceinline__ void request_pixels(uint32_t, bool wanted, int first = 0, int end = PIXELS) {
#pragma unroll
        for (int i = first; i < end; i++)
            waiting[i] = wanted && !(~inside[i] & tap) ? __ldg(data + (corners[i] + offset)) : uint4{};
    }
    __device__ __forceinline__ void request_filters(uint32_t, bool wanted) {
#pragma unroll
        for (int i = 0; i < FILTERS; i++)
            waiting[PIXELS + i] = wanted ? __ldg((const uint4 *)weights + i * THREADS) : uint4{};
        weights += q.step_bytes;
    }
    template <int PENDING>
    __device__ __forceinline__ void land(uint32_t stage, bool wanted) {
        if (!wanted)
            return;
#pragma unroll
        for (int i = 0; i < PIXELS + FILTERS; i++)
            at_address<uint4>(i < PIXELS ? pixel_place(stage, i) : filter_place(stage, i - PIXELS)) = waiting[i];
    }
#endif
};

} // namespace mma_product
