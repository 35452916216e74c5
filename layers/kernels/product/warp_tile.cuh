// A warp's sums as mma holds them, with the filters in CI_EIGHT_ADJACENT order: in each of its rows, a lane has
// eight adjacent channels of every 32.
#pragma once

#include "kernels/parts/registers.cuh"
#include "kernels/product/moments.cuh"
#include "kernels/product/output.cuh"

// The sums of a small product start from the shift, which can be loaded before the kernel ahead has ended. Those of a
// large one get it at the end, for less arithmetic.
template <class T, int MI, int NI, bool SHIFTS_LAST = false>
struct WarpTile {
    static constexpr int RUNS = NI / 4, WORDS = 2 * sizeof(T); // in a row; and in a run of eight
    using Shifts = float[8 * RUNS];

    const Output &o;
    const int first_row, first, end; // the lane's channels start at `first`, and those from `end` on don't exist
    float sums[MI][NI][4] = {};
    float2 kept_factors = {1, 1}; // of a norm: each of the four lanes that share rows has those of one of the MI tiles

    __device__ float2 factors(int tile) const {
        const int keeper = (threadIdx.x & 28) + tile;
        return make_float2(__shfl_sync(~0u, kept_factors.x, keeper), __shfl_sync(~0u, kept_factors.y, keeper));
    }

    __device__ __forceinline__ float &at(int row, int run, int i) {
        return sums[row / 2][4 * run + i / 2][row % 2 * 2 + i % 2];
    }

    // The output pixel in one of the lane's rows, or -1.
    __device__ int pixel_of(int row) const {
        const int pixel = first_row + threadIdx.x % 32 / 4 + 8 * row;
        return pixel < o.pixels ? pixel : -1;
    }

    __device__ __forceinline__ void load(Shifts &shifts) const {
#pragma unroll
        for (int i = 0; i < 8 * RUNS; i++)
            shifts[i] = ((const Vector<float, 4> *)(o.shift + first + i / 8 * 32))[i % 8 / 4].at[i % 4];
    }

    __device__ __forceinline__ void start(bool shifted) {
        Shifts shifts = {};
        if (shifted)
            load(shifts);
#pragma unroll
        for (int i = 0; i < 16 * MI * RUNS; i++)
            at(i / 8 / RUNS, i / 8 % RUNS, i % 8) = shifts[i % (8 * RUNS)];
    }

    // A residual that comes before the activation is added at the start, so that it travels with the first operands.
    __device__ __forceinline__ void add_residual() {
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

    // For a product that has absorbed a norm. The finished sums will be scaled, which what they start from must not
    // feel.
    __device__ __forceinline__ void take_moments(const MomentTable &table) {
        static_assert(MI <= 4);
        kept_factors = table.factors(table.total<12>(first_row + threadIdx.x % 4 % MI * 16, threadIdx.x % 32 / 4));
        if (SHIFTS_LAST && o.residual_place != CI_BEFORE_ACTIVATION)
            return;
#pragma unroll
        for (int row = 0; row < 2 * MI; row++) {
            const float spread = fast_reciprocal(row % 2 ? factors(row / 2).y : factors(row / 2).x);
#pragma unroll
            for (int i = 0; i < 8 * RUNS; i++)
                at(row, i / 8, i % 8) *= spread;
        }
    }

    __device__ __forceinline__ void convert(const int (&whole_sums)[MI][NI][4]) {
#pragma unroll
        for (int i = 0; i < MI * NI * 4; i++)
            sums[i / 4 / NI][i / 4 % NI][i % 4] = (float)whole_sums[i / 4 / NI][i / 4 % NI][i % 4];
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

    // `normed` says that it has factors. It leaves those of its results in `table`, if that exists.
    __device__ __forceinline__ void finish(bool normed, const MomentTable &table) {
        float values[16 * RUNS];
        const auto finish_rows = [&](int row) {
            const int pixels[] = {pixel_of(row), pixel_of(row + 1)};
            if constexpr (Element<T>::QUANTIZED)
                o.finish_quantized<T>(pixels, first, values);
            else
                finish_floats(pixels, values, table, first_row + 8 * row);
        };
        if constexpr (SHIFTS_LAST && !Element<T>::QUANTIZED) {
            Shifts shifts;
            load(shifts);
#pragma unroll 1
            for (int tile = 0; tile < MI; tile++) {
                const float2 pair = Element<T>::PAIRED ? factors(tile) : make_float2(1, 1);
                on_index<0, MI>(tile, [&]<int TILE>() {
#pragma unroll
                    for (int i = 0; i < 16 * RUNS; i++)
                        pin(values[i] = fmaf(at(2 * TILE + i / 8 / RUNS, i / 8 % RUNS, i % 8),
                                             i < 8 * RUNS ? pair.x : pair.y, shifts[i % (8 * RUNS)]));
                });
                finish_rows(2 * tile);
            }
        } else {
            for_row_pairs([&](int row) {
#pragma unroll
                for (int i = 0; i < 16 * RUNS; i++)
                    values[i] = at(i / 8 / RUNS, i / 8 % RUNS, i % 8);
                if (Element<T>::PAIRED && normed) {
                    const float2 pair = factors(row / 2);
#pragma unroll
                    for (int i = 0; i < 16 * RUNS; i++)
                        values[i] *= i < 8 * RUNS ? pair.x : pair.y;
                }
                finish_rows(row);
            });
        }
    }

    __device__ __forceinline__ void finish_floats(const int (&pixels)[2], float (&values)[16 * RUNS],
                                                  const MomentTable &table, int row) const {
        uint32_t words[2 * RUNS * WORDS];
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
        if constexpr (Element<T>::PAIRED)
            if (table.data) {
                Moments moments;
#pragma unroll
                for (int i = 0; i < 2 * RUNS * WORDS; i++)
                    moments.add<T>(i / WORDS / RUNS, first + i / WORDS % RUNS * 32 < end ? words[i] : 0);
                Moments::store(table, row, first / (8 * NI), moments.share());
            }
    }
};
