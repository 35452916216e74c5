// A persistent kernel's two parts in a layer norm that is absorbed: see moments.cuh.
#pragma once

#include "kernels/parts/ring.cuh"
#include "kernels/product/moments.cuh"

// For each consumer, the factors of a tile's rows: those of rows r and r + 8 of each 16 lie side by side.
struct TileFactors {
    float2 of[2][128];
};

#if CI_HOPPER
// A whole warp's job, which keeps these loads out of the consumers' way. row_of(turn) gives a tile's first row.
template <int MI, class RowOf>
CI_DEVICE void serve_factors(const MomentTable &table, TileFactors &factors, Ring ring, int tiles, RowOf row_of) {
    const int lane = threadIdx.x % 32;
    for (int turn = blockIdx.x; turn < tiles; turn += gridDim.x, ring.next()) {
#pragma unroll 1
        for (int i = 0; i < MI; i++) {
            const float2 pair = table.factors(table.total<4>(row_of(turn) + 64 * i + lane / 8 * 16, lane % 8));
            barrier_wait(ring.empty(ring.index), ring.phase ^ 1);
            factors.of[ring.index][32 * i + lane] = pair;
        }
        barrier_arrive(ring.full(ring.index));
    }
}

// Adds the moments of a slot's results, of which so many channels exist, to the first of a tile's rows of slots. That
// row then goes last.
template <class T, int MI>
CI_DEVICE void add_moments(float (&shares)[MI], const uint32_t (&words)[16], int channels) {
    Moments moments;
#pragma unroll
    for (int i = 0; i < 16; i++)
        moments.add<T>(i % 2, i / 2 * 8 < channels ? words[i] : 0);
    const float total = shares[0] + moments.share();
#pragma unroll
    for (int i = 0; i < MI; i++)
        shares[i] = i + 1 < MI ? shares[(i + 1) % MI] : total;
}

#endif
