// Depthwise and grouped filters on tensor cores, for one group of one patch.
//
// The first 16 pixels of a patch are the upper rows of its two strips, and the others their lower rows, so a loaded
// row of the input serves both halves. `from` is the slot of the top-left tap for this lane's pixel in an upper row.
#pragma once

#include "kernels/product/sm80/planes.cuh"

template <int STRIDE>
CI_DEVICE int tap_offset(int row, int column, int line) {
    return (row * STRIDE + column % STRIDE) * line + column / STRIDE * CI_SLOT_BYTES;
}

// Each tap is a diagonal matrix of 8 channels, and one mma takes two taps. Though seven products in eight are with
// zeros, this takes fewer instructions than converting the inputs to float and multiplying them one by one.
template <class T, int KERNEL, int STRIDE>
CI_DEVICE void filter_depthwise(Sums &sums, int from, int line, int plane, int weights_at) {
    constexpr int ROWS = KERNEL + STRIDE, OCTETS = (KERNEL * KERNEL + 7) / 8, LAST = KERNEL - 1;
    const int channel = lane_index() / 4, second = lane_index() / 16;
    // Selectors that put the low or the high half of a word on the diagonal, and zeros elsewhere.
    const bool diagonal = channel / 2 == lane_index() % 4;
    const uint32_t low = !diagonal ? 0x4444 : channel % 2 ? 0x1044 : 0x4410;
    const uint32_t high = !diagonal ? 0x4444 : channel % 2 ? 0x3244 : 0x4432;
    // The upper half of the warp loads the second tap: the next column, or in the last column the next row.
    const uint32_t across = address_of(from + second * tap_offset<STRIDE>(0, 1, line));
    const uint32_t down = address_of(from + second * tap_offset<STRIDE>(1, 0, line));
    start_sums(sums, weights_at + OCTETS * CI_GROUP * 16);

#pragma unroll
    for (int n = 0; n < 2; n++) {
        Vector<uint32_t, 4> words[OCTETS];
        for (int i = 0; i < OCTETS; i++)
            words[i] = shared_at<Vector<uint32_t, 4>>(weights_at + (i * CI_GROUP + n * 8 + channel) * 16);
        const auto tap = [&](int ky, int kx) {
            const int i = ky * KERNEL + kx;
            return __byte_perm(words[i / 8].at[i / 2 % 4], 0, i % 2 ? high : low);
        };
        const auto has_row = [](int ky) { return ky >= 0 && ky < KERNEL; };
#pragma unroll
        for (int row = 0; row < ROWS; row++) {
            uint32_t in[4];
#pragma unroll
            for (int kx = 0; kx < LAST; kx += 2) {
                load_matrices(in, across + n * plane + tap_offset<STRIDE>(row, kx, line));
#pragma unroll
                for (int m = 0, ky = row; m < 2; m++, ky -= STRIDE)
                    if (has_row(ky))
                        mma<T>(sums[n][m], in, tap(ky, kx), tap(ky, kx + 1));
            }
            if (row % 2)
                continue;
            load_matrices(in, (row + 1 < ROWS ? down : across) + n * plane + tap_offset<STRIDE>(row, LAST, line));
#pragma unroll
            for (int m = 0, ky = row; m < 2; m++, ky -= STRIDE)
                if (has_row(ky) && has_row(ky + 1))
                    mma<T>(sums[n][m], in, tap(ky, LAST), tap(ky + 1, LAST));
                else if (has_row(ky))
                    mma_k8<T>(sums[n][m], in[0], in[1], tap(ky, LAST));
                else if (has_row(ky + 1))
                    mma_k8<T>(sums[n][m], in[2], in[3], tap(ky + 1, LAST));
        }
    }
}

// A 3x3 filter that reads `span` groups. Narrower filter groups are blocks on the diagonal of its weights.
template <class T, int STRIDE>
CI_DEVICE void filter_grouped(Sums &sums, int from, int line, int plane, int weights_at, int span) {
    uint32_t address = address_of(from + lane_index() / 16 * plane);
    start_sums(sums, weights_at + span * 9 * CI_FRAGMENT_BYTES);
#pragma unroll 1
    for (int k = 0; k < span; k++, address += 2 * plane, weights_at += 9 * CI_FRAGMENT_BYTES) {
#pragma unroll
        for (int kx = 0; kx < 3; kx++) {
            uint4 taps[3];
#pragma unroll
            for (int row = 0; row < 3 + STRIDE; row++) {
                uint32_t in[4];
                if (row < 3)
                    taps[row] = load_fragment(weights_at + (row * 3 + kx) * CI_FRAGMENT_BYTES);
                load_matrices(in, address + tap_offset<STRIDE>(row, kx, line));
#pragma unroll
                for (int m = 0, ky = row; m < 2; m++, ky -= STRIDE)
                    if (ky >= 0 && ky < 3) {
                        mma<T>(sums[0][m], in, taps[ky].x, taps[ky].y);
                        mma<T>(sums[1][m], in, taps[ky].z, taps[ky].w);
                    }
            }
        }
    }
}
