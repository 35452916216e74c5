// A warp's sums as mma holds them, with the filters in CI_EIGHT_ADJACENT order: in each of its rows, a lane has
// eight adjacent channels of every 32.
#pragma once

#include "kernels/product/output.cuh"

// pixel_of(r) gives the output pixel in the lane's row r, which is row lane / 4 + 8 * r of the tile; or -1.
template <class T, int MI, int NI>
struct WarpTile {
    static constexpr int RUNS = NI / 4, WORDS = 2 * sizeof(T); // in a row; and in a run of eight
    float sums[MI][NI][4];

    __device__ __forceinline__ float &at(int row, int run, int i) {
        return sums[row / 2][4 * run + i / 2][row % 2 * 2 + i % 2];
    }

    // The lane's channels start at `first`, and those from `end` on don't exist.
    __device__ __forceinline__ void start(const Output &o, int first, bool shifted) {
#pragma unroll
        for (int run = 0; run < RUNS; run++) {
            Vector<float, 4> shift[2] = {};
            if (shifted)
                for (int i = 0; i < 2; i++)
                    shift[i] = ((const Vector<float, 4> *)(o.shift + first + 32 * run))[i];
#pragma unroll
            for (int i = 0; i < 16 * MI; i++)
                at(i / 8, run, i % 8) = shift[i % 8 / 4].at[i % 4];
        }
    }

    // A residual that comes before the activation is added at the start, so that it travels with the first operands.
    template <class PixelOf>
    __device__ __forceinline__ void add_residual(const Output &o, int first, int end, PixelOf pixel_of) {
        if (o.residual_place != CI_BEFORE_ACTIVATION)
            return;
#pragma unroll
        for (int row = 0; row < 2 * MI; row++)
#pragma unroll
            for (int run = 0; run < RUNS; run++) {
                uint32_t words[WORDS];
                o.load_residual<T>(pixel_of(row), first + 32 * run, pixel_of(row) < 0 ? 0 : end, words);
#pragma unroll
                for (int i = 0; i < 8; i++)
                    at(row, run, i) += element_of<T>(words, i);
            }
    }

    // The finished sums will be divided by these, which what they start from must not feel.
    template <class PixelOf>
    __device__ __forceinline__ void offset_spreads(const Output &o, PixelOf pixel_of) {
        if (!o.spreads)
            return;
#pragma unroll
        for (int row = 0; row < 2 * MI; row++) {
            const float spread = o.spreads[max(pixel_of(row), 0)];
#pragma unroll
            for (int i = 0; i < 8 * RUNS; i++)
                at(row, i / 8, i % 8) *= spread;
        }
    }

    // Calls visit(row) for each even row, with that row and the next moved to rows 0 and 1. The loop stays rolled,
    // which keeps the kernel short.
    template <class Visit>
    __device__ __forceinline__ void for_row_pairs(Visit visit) {
#pragma unroll 1
        for (int row = 0; row < 2 * MI; row += 2) {
            visit(row);
#pragma unroll
            for (int i = 0; i < (MI - 1) * NI * 4; i++)
                sums[i / (NI * 4)][i / 4 % NI][i % 4] = sums[i / (NI * 4) + 1][i / 4 % NI][i % 4];
        }
    }

    template <class PixelOf>
    __device__ __forceinline__ void finish(const Output &o, int first, int end, PixelOf pixel_of) {
        for_row_pairs([&](int row) {
            const int pixels[] = {pixel_of(row), pixel_of(row + 1)};
            float values[16 * RUNS];
#pragma unroll
            for (int i = 0; i < 16 * RUNS; i++)
                values[i] = at(i / 8 / RUNS, i / 8 % RUNS, i % 8);
            if constexpr (Element<T>::QUANTIZED)
                o.finish_quantized<T>(pixels, first, values);
            else
                finish_floats(o, first, end, pixels, values);
        });
    }

    static __device__ __forceinline__ void finish_floats(const Output &o, int first, int end, const int (&pixels)[2],
                                                         float (&values)[16 * RUNS]) {
        uint32_t words[2 * RUNS * WORDS];
        if (Element<T>::PAIRED && o.spreads) {
            const float factors[] = {fast_reciprocal(o.spreads[max(pixels[0], 0)]),
                                     fast_reciprocal(o.spreads[max(pixels[1], 0)])};
#pragma unroll
            for (int i = 0; i < 16 * RUNS; i++)
                values[i] *= factors[i / 8 / RUNS];
        }
        const auto residual = [&](uint32_t *to) {
#pragma unroll
            for (int i = 0; i < 2 * RUNS; i++)
                o.load_residual<T>(pixels[i / RUNS], first + i % RUNS * 32, pixels[i / RUNS] < 0 ? 0 : end,
                                   to + i * WORDS);
        };
        finish_sums<T>(o.activation, o.late_residual(), values, residual, words);
#pragma unroll
        for (int i = 0; i < 2 * RUNS; i++)
            o.store<T>(pixels[i / RUNS], first + i % RUNS * 32, pixels[i / RUNS] < 0 ? 0 : end, words + i * WORDS);
    }
};
