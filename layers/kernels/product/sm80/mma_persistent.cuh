// The kernel of mma.cuh for a large pointwise product. A block takes one tile after another, and its ring runs on
// across them, so the next tile's first steps travel during the epilogue. The pixels are a plain matrix, which leaves
// the main loop almost nothing to do but multiply. A GPU at its power limit is faster for that too.
#pragma once

#include "kernels/parts/fragments.cuh"
#include "kernels/product/sm80/mma.cuh"
#include "kernels/product/warp_tile.cuh"

namespace mma_product {

// Walks the steps of all of a block's tiles, and then the last tile's again. A thread copies the same piece of every
// LINES-th row.
template <int BM, int BN, int THREADS>
struct MatrixFetcher {
    static constexpr int LINES = THREADS / 8, PIXELS = BM / LINES, FILTERS = BN / LINES;
    static_assert(LINES % 16 == 0);

    const Params &q;
    int turn, step;
    const uint4 *pixels; // this thread's first piece in the next step
    const char *weights;
    int last_line; // how many rows on its last piece lies

    // The channel and the pixel. The last row of tiles overlaps the one before, so that at most 15 of its rows don't
    // exist.
    static __device__ int2 corner(const Params &q, int turn) {
        uint32_t row = q.schedule.tile(turn);
        const int column = q.columns.take_remainder(row);
        return make_int2(column * BN, min((int)row * BM, ((q.output.pixels + 15) & ~15) - BM));
    }

    __device__ __forceinline__ void aim(int at_turn) {
        turn = at_turn, step = 0;
        const int2 at = corner(q, min(turn, q.schedule.tiles - 1));
        const int row = at.y + threadIdx.x / 8;
        pixels = q.sources[0].data + (row * (int64_t)q.sources[0].pitch + threadIdx.x % 8);
        weights = q.weights + at.x * CI_ROW_BYTES + 16 * threadIdx.x;
        last_line = min(BM - LINES, q.output.pixels - 1 - row);
    }

    // One of PARTS shares of the step's copies.
    template <int PARTS>
    __device__ __forceinline__ void request(uint32_t stage, int part) const {
        constexpr int COPIES = PIXELS + FILTERS;
#pragma unroll
        for (int i = part * COPIES / PARTS; i < (part + 1) * COPIES / PARTS; i++)
            if (i < PIXELS)
                copy_async(stage + ci_swizzled(threadIdx.x / 8, threadIdx.x % 8) + i * THREADS * 16,
                           pixels + (i + 1 < PIXELS ? i * LINES : last_line) * (int64_t)q.sources[0].pitch);
            else
                copy_async(stage + (i * THREADS + threadIdx.x) * 16, weights + (i - PIXELS) * THREADS * 16);
    }

    __device__ __forceinline__ void advance() {
        copy_commit();
        pixels += 8, weights += q.step_bytes;
        if (++step == q.steps)
            aim(turn + gridDim.x);
    }
};

// Asks L2 for a tile's residual, a row to each thread.
template <class T, int BN>
CI_DEVICE void announce_residual(const Output &o, int2 corner) {
    const int bytes = !Element<T>::QUANTIZED ? sizeof(T) : o.scaling.residual == CI_F16 ? 2 : 1;
    const int pixel = min(corner.y + (int)threadIdx.x, o.pixels - 1);
    for (int channel = corner.x; channel < min(corner.x + BN, o.channels); channel += 64 / bytes)
        prefetch_line((const char *)o.residual + (pixel * o.residual_pitch + channel) * bytes);
}

template <class T, int I>
CI_DEVICE void compute_persistently(const Params &q) {
    constexpr Tile TILE = TILES[I];
    constexpr int STAGES = TILE.stages, STAGE_BYTES = TILE.stage_bytes(), MI = TILE.m / TILE.warps_down / 16,
                  NI = TILE.n / TILE.warps_across / 8, SLICES = Fragments<T, MI, NI>::SLICES;
    static_assert(TILE.team_threads() == TILE.m && STAGES > 2);
    const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
    const int warp_row = warp % TILE.warps_down * MI * 16, warp_column = warp / TILE.warps_down * NI * 8;
    const uint32_t ring = shared_address(shared_memory());
    MatrixFetcher<TILE.m, TILE.n, TILE.team_threads()> fetcher = {q};
    fetcher.aim(blockIdx.x);
    wait_for_inputs();
    release_next_kernel();
#pragma unroll
    for (int step = 0; step < STAGES - 1; step++)
        fetcher.template request<1>(ring + step * STAGE_BYTES, 0), fetcher.advance();

    uint32_t reading = ring, filling = ring + (STAGES - 1) * STAGE_BYTES;
#pragma unroll 1
    for (int turn = blockIdx.x; turn < q.schedule.tiles; turn += gridDim.x) {
        // Start from the residual.
        const int2 at = fetcher.corner(q, turn);
        WarpTile<T, MI, NI, true> results = {q.output, at.y + warp_row, at.x + warp_column + lane % 4 * 8,
                                             q.output.channels};
        [[maybe_unused]] int whole_sums[MI][NI][4] = {};
        if constexpr (!Element<T>::QUANTIZED)
            results.add_residual();
        if (Element<T>::PAIRED && q.input_moments.data)
            results.take_moments(q.input_moments);
        const int next = Element<T>::QUANTIZED || q.output.late_residual() ? turn : turn + gridDim.x;
        if (q.output.residual && next < q.schedule.tiles)
            announce_residual<T, TILE.n>(q.output, fetcher.corner(q, next));
        if (turn == (int)blockIdx.x)
            copy_wait<STAGES - 2>(), __syncthreads();

        // Multiply, as the other kernel does.
        Fragments<T, MI, NI> fragments[2];
        const auto load = [&](int slice) {
            fragments[slice % 2].load(reading + warp_row * CI_ROW_BYTES,
                                      reading + (TILE.m + warp_column) * CI_ROW_BYTES, slice);
        };
        load(0);
#pragma unroll 1
        for (int step = 0; step < q.steps; step++)
#pragma unroll
            for (int slice = 0; slice < SLICES; slice++) {
                if (slice == SLICES - 1) {
                    fetcher.advance();
                    copy_wait<STAGES - 2>();
                    __syncthreads();
                    filling = reading;
                    reading = reading == ring + (STAGES - 1) * STAGE_BYTES ? ring : reading + STAGE_BYTES;
                }
                load((slice + 1) % SLICES);
                if (slice < SLICES - 1)
                    fetcher.template request<SLICES - 1>(filling, slice);
                if constexpr (Element<T>::QUANTIZED)
                    fragments[slice % 2].multiply(whole_sums);
                else
                    fragments[slice % 2].multiply(results.sums);
            }

        if constexpr (Element<T>::QUANTIZED)
            results.convert(whole_sums);
        results.finish(q.input_moments.data, q.output_moments);
    }
    copy_wait<0>();
}

} // namespace mma_product
