// Hopper's kernel for small products, whose time is mostly waiting. A block takes one small tile, and the blocks of a
// cluster split its sum. Weights and addresses are ready before the kernel ahead has ended; after it only the pixels
// have to come.
#pragma once

#include "kernels/product/moments.cuh"
#include "kernels/product/sm90/operands.cuh"

namespace {

constexpr int MOST_STAGES = 24, SHORT_RING = 4, BARRIER_BYTES = 1024, MOST_SPLITS = 8;
constexpr int LEAST_PAIRED = 96; // filters in a tile
constexpr int UNIT_BYTES = 512;  // of a split sum: four floats from each lane
// One warp takes 0.2 microseconds to issue a step's loads, longer than most tiles take to multiply it. A ring that
// wraps must have as many stages as loaders, or one of them could mistake a phase.
constexpr int LOADERS = 3, LOADER_REGISTERS = 24;

enum Kind { WHOLE, SPLIT, NORMED }; // the last has absorbed a layer norm, and has no registers for a residual

struct Params {
    Operands operands;
    Output output;
    MomentTable moments; // of the input if it is NORMED, which finds them itself without a table; else of the output
    Divisor splits, columns;
    int spacers; // in clusters: see count_spacers
    int stages;
    bool eager; // lets the next kernel start even before the one ahead has ended
    int pairs;  // of tiles, one above the other, that load their weights together
};

// After these come the stages, each a tile's pixels and then its weights, and then the inbox for a split sum's parts.
struct Barriers {
    RingBarriers<MOST_STAGES> stages;
    uint64_t inbox_full;
};

// How many blocks of a tile's kernel must fit in a multiprocessor's registers. In 8 bits it keeps scales too.
__host__ __device__ constexpr int blocks_by_registers(int element_bytes, int m, int n) {
    const int tile_bytes = (element_bytes == 2 ? 2 : 4) * m * n;
    return m > 64 && tile_bytes > 16384 ? 1 : tile_bytes > 8192 ? 2 : 4;
}

#if CI_HOPPER
// One block's work. blockIdx is (part of the sum, tile), or (one of a pair, pair). A warpgroup takes 64 pixels, and one
// more loads.
//
// Results are dealt out in units: 8 pixels of one warp, with WIDTH adjacent channels in each lane. Unit u is number
// u / WARPS of warp u % WARPS, and block u % splits finishes it. A warp's units go through its two halves of pixels,
// then through a lane's eight adjacent channels, then through the groups of 32.
template <class T, int BM, int BN, Kind KIND>
struct Block {
    using Result = typename Element<T>::Result;
    using Sum = typename Element<T>::Sum;
    static constexpr bool QUANTIZED = Element<T>::QUANTIZED;
    static constexpr int WARPS = BM / 16, STAGE_BYTES = (BM + BN) * ROW_BYTES;
    static constexpr int WIDTH = KIND == SPLIT ? 4 : Element<Result>::LANES, EACH = BN / 2 / WIDTH,
                         UNITS = WARPS * EACH;
    static constexpr int FINISHED = KIND == SPLIT ? BN / 16 : EACH; // by one warp, at most
    static constexpr int WORDS = WIDTH * sizeof(Result) / 4;        // of a unit; half as many if the output has 8 bits

    const Params &p;
    const int warp, lane = threadIdx.x % 32, rank = KIND == SPLIT ? blockIdx.x : 0,
                    splits = KIND == SPLIT ? p.splits.value : 1;
    const int number = blockIdx.y - p.spacers;
    static constexpr bool MAY_PAIR = Element<T>::PAIRED && KIND != SPLIT && BN >= LEAST_PAIRED;
    const bool paired = MAY_PAIR && number < p.pairs;
    const int tile = !MAY_PAIR || paired ? number : number * gridDim.x + blockIdx.x, line = p.columns.quotient(tile);
    const int row = paired ? 2 * line + blockIdx.x : line;
    const int first_channel = (tile - line * p.columns.value) * BN, first_pixel = row * BM;
    const int first_step = p.splits.quotient(rank * p.operands.steps);
    const int steps = p.splits.quotient((rank + 1) * p.operands.steps) - first_step;
    const int ahead = min(steps, p.stages); // steps whose weights come before the wait

    __device__ Ring new_ring() const { return Ring(shared_as<Barriers>().stages, p.stages); }
    __device__ int stage_at(int index) const { return BARRIER_BYTES + index * STAGE_BYTES; }
    __device__ uint32_t stage(int index) const { return shared_address(shared_memory()) + stage_at(index); }
    __device__ uint32_t inbox_full() const { return shared_address(&shared_as<Barriers>().inbox_full); }
    __device__ int finished_unit(int i) const { return (i * WARPS + warp) * splits + rank; }
    // Where element i of a warp's unit lies among wgmma's sums.
    static __device__ int sum_index(int unit, int i) {
        const int adjacent = unit / 2 * WIDTH + i;
        return adjacent / 2 * 4 + unit % 2 * 2 + adjacent % 2;
    }

    __device__ const char *weights_at(int step) const {
        return p.operands.weights_at(first_step + step, first_channel);
    }

    // The first warps of the loading group take a step each in turn. Its last asks L2 for the weights that the ring has
    // no room for.
    __device__ __forceinline__ void fetch(int own) const {
        Ring ring = new_ring();
        const int first = own < LOADERS ? own : steps;
        const auto load_weights = [&](int step, int index) {
            if (const int half = blockIdx.x * BN / 2 * ROW_BYTES; paired)
                load_bytes_for_two(stage(index) + BM * ROW_BYTES + half, weights_at(step) + half, BN / 2 * ROW_BYTES,
                                   ring.full(index));
            else
                load_bytes(stage(index) + BM * ROW_BYTES, weights_at(step), BN * ROW_BYTES, ring.full(index));
        };

        // Before the wait: weights.
        if (elected()) {
            // CUDA 12's ptxas drops a computed offset from this instruction's address, which then faults.
            prefetch_map(p.operands.sources[CUDA_VERSION >= 13000 && first_step >= p.operands.main_steps].map);
#pragma unroll 1
            for (int step = first; step < ahead; step += LOADERS)
                barrier_expect(ring.full(step), STAGE_BYTES), load_weights(step, step);
#pragma unroll 1
            for (int step = ahead; own == LOADERS && row == 0 && step < steps; step++)
                prefetch_bytes(weights_at(step), BN * ROW_BYTES);
        }
        Cursor<T> cursor(p.operands, first_pixel, first_step + own);
        ring.index = own;
        if (KIND == SPLIT) // here, since racecheck holds a block at this barrier until all its threads wait there
            __syncwarp(), cluster_wait();

        // From the wait, which is in the first load: those stages' pixels, and then whole stages as they come free.
        if (elected())
#pragma unroll 1
            for (int step = first; step < steps; ring.skip_few(LOADERS)) {
                if (step >= ahead)
                    ring.acquire(STAGE_BYTES), load_weights(step, ring.index);
                cursor.load(p.operands, stage(ring.index), ring.full(ring.index));
                release_next_kernel();
                cursor.seek(p.operands, first_step + (step += LOADERS));
            }
    }

    // The units that this thread will finish.
    struct Results {
        uint32_t offsets[FINISHED], residual_offsets[FINISHED]; // an offset of ~0 is outside the output
        float values[FINISHED * WIDTH];                         // they start from the shift
        float scales[QUANTIZED ? FINISHED * WIDTH : 1];
        uint32_t residuals[FINISHED][WORDS];
        char *output;
        ci_activation activation;
        ci_residual_place place;
        int wants_moments;

        __device__ __forceinline__ void add(int i, float sum) { values[i] += QUANTIZED ? sum * scales[i] : sum; }
    };

    template <class R>
    using Piece = Vector<uint32_t, WIDTH * sizeof(R) / 4>;

    __device__ __forceinline__ void locate(Results &r) const {
        // In 8 bits, the scales leave no registers for these.
        const auto early = [](auto value) { return QUANTIZED ? value : in_registers(value); };
        r.output = early((char *)p.output.data), r.activation = early(p.output.activation);
        r.place = KIND == NORMED ? CI_NO_RESIDUAL : early(p.output.residual_place);
        r.wants_moments = Element<T>::PAIRED && KIND != NORMED && early((int)(p.moments.data != nullptr));
#pragma unroll
        for (int i = 0; i < FINISHED; i++) {
            const uint32_t unit = finished_unit(i), own = KIND == SPLIT ? unit / WARPS : i, adjacent = own / 2 * WIDTH;
            const int channel = first_channel + adjacent / 8 * 32 + lane % 4 * 8 + adjacent % 8;
            const int pixel = first_pixel + unit % WARPS * 16 + own % 2 * 8 + lane / 4;
            const bool exists = unit < UNITS && channel < p.output.channels && pixel < p.output.pixels;
            r.offsets[i] = exists ? pixel * (int)p.output.pitch + channel : ~0u;
            r.residual_offsets[i] = pixel * (int)p.output.residual_pitch + channel;
            pin(r.offsets[i]);
#pragma unroll
            for (int j = 0; j < WIDTH; j++) {
                const auto own_of = [&](const float *all) {
                    return ((const Vector<float, 4> *)(all + (unit < UNITS ? channel : 0)))[j / 4].at[j % 4];
                };
                r.values[i * WIDTH + j] = own_of(p.output.shift);
                if constexpr (QUANTIZED)
                    r.scales[i * WIDTH + j] = own_of(p.output.scaling.scales);
            }
        }
    }

    template <class R>
    __device__ __forceinline__ void load_residuals(Results &r) const {
#pragma unroll
        for (int i = 0; i < FINISHED; i++) {
            const Piece<R> piece = KIND != NORMED && p.output.residual && r.offsets[i] != ~0u
                                       ? *(const Piece<R> *)((const R *)p.output.residual + r.residual_offsets[i])
                                       : Piece<R>{};
#pragma unroll
            for (int j = 0; j < WORDS; j++)
                r.residuals[i][j] = piece.at[j % CI_COUNT(piece.at)];
        }
    }

    // Where each of a warp's units of a split sum goes: an address in the block that finishes it, and a barrier if
    // that is another block. Stores to those are slow. In an inbox, a unit's parts lie one after the other.
    struct Targets {
        uint32_t addresses[BN / 8], barriers[BN / 8];
        uint32_t inbox; // the first part of the first unit that this warp finishes
        int parts;
    };

    __device__ __forceinline__ void aim(Targets &to) const {
        to.inbox = in_registers(stage(p.stages) + warp * splits * UNIT_BYTES) + lane * 16;
        to.parts = in_registers(splits);
#pragma unroll
        for (int j = 0; j < BN / 8; j++) {
            uint32_t slot = j * WARPS + warp;
            const int owner = p.splits.take_remainder(slot);
            const uint32_t address = stage(p.stages) + (slot * splits + rank) * UNIT_BYTES + lane * 16;
            to.addresses[j] = owner == rank ? address : in_block(address, owner);
            to.barriers[j] = owner == rank ? 0 : in_block(inbox_full(), owner);
            pin(to.addresses[j]);
        }
    }

    // `factors` scale the lane's two rows, for a norm.
    __device__ __forceinline__ void multiply(Sum (&sums)[BN / 2], float2 &factors) const {
        Moments moments =
            KIND == NORMED && p.moments.data ? Moments::load(p.moments, first_pixel + 16 * warp) : Moments{};
        Ring ring = new_ring();
        // A short ring waits for its loads, so each stage is freed as soon as it can be, though the products then
        // pause. Small tiles always have room for a long one.
        const int hurried = BM + BN > 128 && (p.stages <= SHORT_RING || paired) ? steps - ahead : 0;
        clear_sums(sums);
        for (int step = 0, previous = 0; step < steps; step++, ring.next()) {
            ring.await();
            multiply_step<T>(sums, stage(ring.index) + warp / 4 * 64 * ROW_BYTES, stage(ring.index) + BM * ROW_BYTES,
                             step);
            if constexpr (KIND == NORMED)
                if (!p.moments.data)
                    moments.add_stage<T>(shared_memory() + stage_at(ring.index) + warp * 16 * ROW_BYTES);
            if (step < hurried) {
                wgmma_wait<0>();
                ring.release(ring.index);
                if (paired && lane == 0)
                    arrive_in_block(in_block(ring.empty(ring.index), 1 - blockIdx.x));
                continue;
            }
            wgmma_wait<1>();
            if (step > 0 && steps > ahead && !hurried)
                ring.release(previous);
            previous = ring.index;
        }
        factors = KIND == NORMED ? moments.factors(p.moments) : make_float2(1, 1);
        wgmma_wait<0>();
        pin_all(sums);
    }

    // A block stays until its whole inbox has come, and none reads another's memory, so no closing barrier is needed.
    __device__ __forceinline__ void send(const Sum (&sums)[BN / 2], const Targets &to) const {
#pragma unroll
        for (int j = 0; j < BN / 8; j++) {
            const float4 unit =
                make_float4(sums[sum_index(j, 0)], sums[sum_index(j, 1)], sums[sum_index(j, 2)], sums[sum_index(j, 3)]);
            if (to.barriers[j])
                send_to_block(to.addresses[j], unit, to.barriers[j]);
            else
                at_address<float4>(to.addresses[j]) = unit;
        }
        barrier_arrive(inbox_full());
    }

    __device__ __forceinline__ void receive(Results &r, const Targets &to) const {
        barrier_wait(inbox_full(), 0);
#pragma unroll
        for (int i = 0; i < FINISHED; i++) {
            if (finished_unit(i) >= UNITS)
                break;
#pragma unroll
            for (int from = 0; from < MOST_SPLITS; from++) {
                if ((from + 1) * i >= EACH) // with so many splits, a warp finishes fewer units
                    continue;
                const uint32_t address = to.inbox + (i * WARPS * to.parts + from) * UNIT_BYTES;
                const auto part = from < to.parts ? at_address<Vector<float, 4>>(address) : Vector<float, 4>{};
#pragma unroll
                for (int j = 0; j < 4; j++)
                    r.add(4 * i + j, part.at[j]);
            }
        }
    }

    // All of a warp's units lie in the same 16 rows, and as many warps have those rows as the sum has parts.
    __device__ __forceinline__ void store_moments(const Results &r, const uint32_t (&words)[FINISHED * WORDS]) const {
        Moments moments;
#pragma unroll
        for (int i = 0; i < FINISHED * WORDS; i++) {
            const uint32_t word = r.offsets[i / WORDS] != ~0u ? words[i] : 0;
            if (KIND == SPLIT ? finished_unit(i / WORDS) / WARPS % 2 : i / WORDS % 2)
                moments.add<T>(1, word);
            else
                moments.add<T>(0, word);
        }
        const int unit = finished_unit(0);
        Moments::store(p.moments, first_pixel + unit % WARPS * 16, first_channel / BN * splits + unit / WARPS,
                       moments.share());
    }

    __device__ __forceinline__ void store(Results &r) const {
        pin(r.output);
        uint32_t words[FINISHED * WORDS];
        const auto give_residual = [&]<class R>(R, uint32_t *to) {
            constexpr int N = sizeof(Piece<R>) / 4;
#pragma unroll
            for (int i = 0; i < FINISHED * N; i++)
                to[i] = r.residuals[i / N][i % N];
        };
        const auto store_words = [&]<class R>(R) {
#pragma unroll
            for (int i = 0; i < FINISHED; i++) {
                Piece<R> piece;
                for (int j = 0; j < CI_COUNT(piece.at); j++)
                    piece.at[j] = words[i * CI_COUNT(piece.at) + j];
                if (r.offsets[i] != ~0u)
                    *(Piece<R> *)((R *)r.output + r.offsets[i]) = piece;
            }
        };
        if constexpr (QUANTIZED) {
            finish_scaled<T>(
                p.output.scaling, r.activation, r.place, r.values, words,
                [&](auto type) { give_residual(type, words); }, store_words);
        } else {
            finish_sums<T>(
                r.activation, r.place, r.values, [&](uint32_t *to) { give_residual(T(), to); }, words);
            store_words(T());
        }
        if constexpr (Element<T>::PAIRED)
            if (r.wants_moments)
                store_moments(r, words);
    }

    __device__ __forceinline__ void compute() const {
        // Before the wait.
        Results results;
        locate(results);
        if (KIND == SPLIT && threadIdx.x == 0)
            barrier_expect(inbox_full(), p.splits.quotient(UNITS - rank + splits - 1) * (splits - 1) * UNIT_BYTES);
        if (KIND == SPLIT)
            __syncwarp(), cluster_wait(); // every inbox now exists
        wait_for_inputs();
        release_next_kernel();

        // While the pixels travel.
        Targets targets;
        if (QUANTIZED && p.output.scaling.residual != CI_F16)
            load_residuals<q8>(results);
        else
            load_residuals<Result>(results);
        if (KIND == SPLIT)
            aim(targets);

        Sum sums[BN / 2];
        float2 factors;
        multiply(sums, factors);
        if constexpr (KIND == SPLIT) {
            send(sums, targets);
            receive(results, targets);
        } else {
#pragma unroll
            for (int i = 0; i < FINISHED * WIDTH; i++)
                results.add(i, (float)sums[sum_index(i / WIDTH, i % WIDTH)] * (i / WIDTH % 2 ? factors.y : factors.x));
        }
        store(results);
    }
};
#endif

template <class T, int BM, int BN, Kind KIND>
__global__ __launch_bounds__(2 * BM + 128,
                             blocks_by_registers(sizeof(T), BM, BN)) void multiply(const __grid_constant__ Params p) {
#if CI_HOPPER
    constexpr int GROUPS = BM / 64, AT_FIRST = 512 / blocks_by_registers(sizeof(T), BM, BN) / (GROUPS + 1) / 8 * 8;
    if (p.eager)
        release_next_kernel();
    if ((int)blockIdx.y < p.spacers)
        return wait_for_inputs();
    const Block<T, BM, BN, KIND> block = {p, (int)__shfl_sync(~0u, threadIdx.x / 32, 0)};
    Ring::init(shared_as<Barriers>().stages, block.WARPS << block.paired);
    if (KIND == SPLIT && threadIdx.x == 64)
        barrier_init(block.inbox_full(), 2 * BM + 1);
    barrier_init_fence();
    __syncthreads();
    if (KIND == SPLIT)
        cluster_arrive_relaxed();
    if (block.paired)
        cluster_arrive_relaxed(), cluster_wait();
    if (block.warp < block.WARPS) {
        grow_registers<(AT_FIRST + (AT_FIRST - LOADER_REGISTERS) / GROUPS) / 8 * 8>();
        block.compute();
    } else {
        shrink_registers<LOADER_REGISTERS>();
        block.fetch(block.warp % 4);
    }
#endif
}

} // namespace
