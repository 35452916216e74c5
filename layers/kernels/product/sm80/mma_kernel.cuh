// The kernels of mma.cuh.
#pragma once

#include "kernels/parts/fragments.cuh"
#include "kernels/product/sm80/mma_fetch.cuh"
#include "kernels/product/sm80/mma_persistent.cuh"

namespace mma_product {

CI_DEVICE float4 *partial_at(const Params &q, int part, int pixel, int channel) {
    return (float4 *)(q.partials + ((int64_t)part * q.output.pixels + pixel) * ((q.output.channels + 7) & ~7) +
                      channel);
}

// The other teams leave their sums in their own rings, and the first adds them in a fixed order.
template <int TEAMS, int THREADS, int MI, int NI>
CI_DEVICE void join_teams(float (&sums)[MI][NI][4], int team, int ring_bytes) {
    Vector<float, 4> *own = (Vector<float, 4> *)shared_memory() + threadIdx.x % THREADS;
#pragma unroll
    for (int i = 0; team && i < MI * NI; i++)
        own[team * ring_bytes / 16 + i * THREADS] = {
            {sums[i / NI][i % NI][0], sums[i / NI][i % NI][1], sums[i / NI][i % NI][2], sums[i / NI][i % NI][3]}};
    __syncthreads();
#pragma unroll
    for (int other = 1; !team && other < TEAMS; other++)
#pragma unroll
        for (int i = 0; i < MI * NI; i++) {
            const Vector<float, 4> part = own[other * ring_bytes / 16 + i * THREADS];
            for (int j = 0; j < 4; j++)
                sums[i / NI][i % NI][j] += part.at[j];
        }
}

CI_DEVICE void prefetch_next_weights(const Params &q) {
    constexpr int BYTES = 64; // that L2 fetches at once
    const int block = gridDim.x - 1 - blockIdx.x;
    if (block < q.prefetching_blocks && blockIdx.y == 0)
#pragma unroll 1
        for (int at = (block * blockDim.x + threadIdx.x) * BYTES; at < q.next_bytes;
             at += q.prefetching_blocks * blockDim.x * BYTES)
            prefetch_line(q.next_weights + at);
}

template <class T, int I>
CI_DEVICE void compute(const Params &q) {
    constexpr Tile TILE = TILES[I];
    constexpr int THREADS = TILE.team_threads(), STAGES = TILE.stages_on(CI_ARCH), STAGE_BYTES = TILE.stage_bytes();
    constexpr int MI = TILE.m / TILE.warps_down / 16, NI = TILE.n / TILE.warps_across / 8,
                  SLICES = Fragments<T, MI, NI>::SLICES;
    constexpr bool CROWDED = TILE.is_crowded_on(CI_ARCH), MOMENTS = Element<T>::PAIRED && !CROWDED;
    const int block_warp = __shfl_sync(~0u, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
    const int team = TILE.teams > 1 ? block_warp / (THREADS / 32) : 0, warp = block_warp % (THREADS / 32),
              thread = threadIdx.x % THREADS;
    const int part = blockIdx.y * TILE.teams + team, first_step = part * q.part_steps,
              steps = min(q.part_steps, q.steps - first_step);
    uint32_t tile = q.schedule.tile(blockIdx.x);
    const int first_column = q.columns.take_remainder(tile) * TILE.n, group = q.groups.take_remainder(tile),
              first_pixel = tile * TILE.m;
    const int warp_row = warp % TILE.warps_down * MI * 16, warp_column = warp / TILE.warps_down * NI * 8;
    const int channel = group * q.group_out + first_column + warp_column + lane % 4 * 8,
              end = (group + 1) * q.group_out;
    const uint32_t ring = shared_address(shared_memory()) + team * q.ring_bytes;
    const auto after = [&](uint32_t stage) {
        return stage + 2 * STAGE_BYTES > ring + q.ring_bytes ? ring : stage + STAGE_BYTES;
    };
    const auto meet = [&] {
        THREADS == 32 ? __syncwarp() : TILE.teams == 1 ? __syncthreads() : sync_threads(1 + team, THREADS);
    };

    // Before the wait: weights for all stages but one, the shift, and addresses.
    Fetcher<TILE.m, TILE.n, THREADS> fetcher = {q, thread, first_pixel, group,
                                                q.weights + first_step * q.step_bytes +
                                                    (group * q.group_rows + first_column) * CI_ROW_BYTES + 16 * thread};
#pragma unroll
    for (int step = 0; step < STAGES - 1; step++)
        fetcher.request_filters(ring + step * STAGE_BYTES, step < steps);
    WarpTile<T, MI, NI> results = {q.output, first_pixel + warp_row, channel, end};
    const auto pixel_of = [&](int row) { return results.pixel_of(row); };
    [[maybe_unused]] int whole_sums[MI][NI][4] = {};
    if constexpr (!Element<T>::QUANTIZED)
        results.start(part == 0);
    fetcher.locate(fetcher.source_of(first_step));
    wait_for_inputs();
    release_next_kernel();

    // Their pixels, and the residual.
#pragma unroll
    for (int step = 0; step < STAGES - 1; step++) {
        fetcher.follow(first_step + step);
        fetcher.aim(first_step + step);
        fetcher.request_pixels(ring + step * STAGE_BYTES, step < steps);
        copy_commit();
    }
    fetcher.aim(first_step + STAGES - 1);
    prefetch_next_weights(q);
    if constexpr (Element<T>::QUANTIZED) {
        for (int row = lane % 4; part == 0 && q.output.residual && row < 2 * MI; row += 4)
            if (pixel_of(row) >= 0 && channel < end)
                prefetch_line((const char *)q.output.residual + (pixel_of(row) * q.output.residual_pitch + channel) *
                                                                    (q.output.scaling.residual == CI_F16 ? 2 : 1));
    } else if (part == 0) {
        results.add_residual();
        if (MOMENTS && q.input_moments.data)
            results.take_moments(q.input_moments);
    }
    fetcher.template land<STAGES - 2>(ring, steps > 0);
    fetcher.trim(ring, first_step);
    meet();

    // Multiply. A slice's operands load under the products of the one before. So by a step's last slice every warp has
    // read the stage, and the next step may refill it.
    Fragments<T, MI, NI> fragments[2];
    uint32_t reading = ring, filling = ring + (STAGES - 1) * STAGE_BYTES;
    const auto load = [&](int slice) {
        fragments[slice % 2].load(reading + warp_row * CI_ROW_BYTES, reading + (TILE.m + warp_column) * CI_ROW_BYTES,
                                  slice);
    };
    constexpr bool AHEAD = !CROWDED;
    if (AHEAD)
        load(0);
#pragma unroll 1
    for (int step = 0; step < steps; step++) {
        constexpr int PIXELS = decltype(fetcher)::PIXELS, FIRST_PIXELS = STAGES > 2 ? PIXELS / 2 : PIXELS;
        const bool more = step + STAGES - 1 < steps;
        fetcher.follow(first_step + step + STAGES - 1);
#pragma unroll
        for (int slice = 0; slice < SLICES; slice++) {
            if (!AHEAD)
                load(slice);
            if (slice == SLICES - 1) {
                copy_commit();
                fetcher.template land<STAGES - 2>(filling, more);
                if (step + 1 < steps)
                    fetcher.trim(after(reading), first_step + step + 1);
                meet();
                filling = reading;
                reading = after(reading);
            }
            if (AHEAD)
                load((slice + 1) % SLICES);
            if (slice == 0)
                fetcher.request_pixels(filling, more, 0, FIRST_PIXELS);
            if (slice == 1)
                fetcher.request_pixels(filling, more, FIRST_PIXELS, PIXELS);
            if (slice == (STAGES > 2 ? 2 : 0))
                fetcher.request_filters(filling, more);
            if (slice == 2)
                fetcher.aim(first_step + step + STAGES);
            if constexpr (Element<T>::QUANTIZED)
                fragments[slice % 2].multiply(whole_sums);
            else
                fragments[slice % 2].multiply(results.sums);
        }
    }

    // Finish.
    if constexpr (Element<T>::QUANTIZED)
        results.convert(whole_sums);
    if constexpr (TILE.teams > 1) {
        meet();
        join_teams<TILE.teams, THREADS>(results.sums, team, q.ring_bytes);
        if (team)
            return;
    }
    if (!q.partials)
        return results.finish(MOMENTS && q.input_moments.data, MOMENTS ? q.output_moments : MomentTable{});
    results.for_row_pairs([&](int row) {
#pragma unroll
        for (int i = 0; i < NI; i++) {
            const int r = i % 2, run = i / 4, half = i / 2 % 2;
            if (pixel_of(row + r) >= 0 && channel + 32 * run < end)
                partial_at(q, blockIdx.y, pixel_of(row + r), channel + 32 * run)[half] =
                    make_float4(results.at(r, run, 4 * half), results.at(r, run, 4 * half + 1),
                                results.at(r, run, 4 * half + 2), results.at(r, run, 4 * half + 3));
        }
    });
}

template <class T, int I>
__global__ __launch_bounds__(TILES[I].teams *TILES[I].team_threads(),
                             TILES[I].blocks_on(CI_ARCH)) void multiply(const __grid_constant__ Params q) {
    constexpr Tile TILE = TILES[I];
    if constexpr (!Element<T>::MULTIPLIED || !TILE.runs_on(CI_ARCH))
        return;
    else if constexpr (TILE.persistent)
        compute_persistently<T, I>(q);
    else
        compute<T, I>(q);
}

struct Parts {
    Params q;
    int count;
};

// Adds the blocks' parts of a split sum in a fixed order.
template <class T>
__global__ void add_parts(const __grid_constant__ Parts parts) {
    const Output &o = parts.q.output;
    const int eights = (o.channels + 7) / 8;
    wait_for_inputs();
    release_next_kernel();
    CI_GRID_LOOP (item, (int64_t)o.pixels * eights) {
        const int pixel = (int)item / eights, first = (int)item % eights * 8;
        float sums[8] = {};
#pragma unroll 4
        for (int part = 0; part < parts.count; part++)
            for (int i = 0; i < 8; i++)
                sums[i] += ((const Vector<float, 4> *)partial_at(parts.q, part, pixel, first))[i / 4].at[i % 4];
        if constexpr (Element<T>::QUANTIZED) {
            o.finish_quantized<T>({pixel}, first, sums);
        } else {
            Words<T, 8> words;
            finish_sums<T>(
                o.activation, o.late_residual(), sums,
                [&](uint32_t *to) { o.load_residual<T>(pixel, first, o.channels, to); }, words);
            o.store<T>(pixel, first, o.channels, words);
        }
    }
}

template <class T>
cinfer_status enqueue(ci_step *step, int tile, ci_launch_shape shape, const Params &q) {
    CI_TRY(with_index<CI_COUNT(TILES)>(tile, [&]<int I>() {
        if constexpr (TILES[I].types & TYPE_OF<T>)
            return launch(step, multiply<T, I>, shape, q);
        else
            return CINFER_ERROR_UNSUPPORTED; // never offered
    }));
    const int64_t items = q.output.pixels * ci_ceil_div(q.output.channels, 8);
    return q.partials ? launch(step, add_parts<T>, strided_grid(step, items, 64), Parts{q, (int)shape.grid.y})
                      : CINFER_OK;
}

} // namespace mma_product
