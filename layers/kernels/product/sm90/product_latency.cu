// Hopper's kernel for small products, whose time is mostly waiting. A block takes one small tile, and the blocks of a
// cluster split its sum. Weights and addresses are ready before the kernel ahead has ended; after it only the pixels
// have to come.
#include "kernels/product/sm90/moments.cuh"
#include "layer_norm/layer_norm.h"

namespace {

constexpr int MOST_STAGES = 24, BARRIER_BYTES = 1024, MOST_SPLITS = 8;
constexpr int UNIT_BYTES = 512; // of a split sum: four floats from each lane

enum Kind { WHOLE, SPLIT, NORMED }; // the last has absorbed a layer norm, and has no registers for a residual

struct Params {
    Operands operands;
    Output output;
    Divisor splits;
    int stages, inbox_units;  // the latter from each block of the cluster
    float inverse_count, eps; // of a norm
    bool eager;               // lets the next kernel start even before the one ahead has ended
};

// After these come the stages, each a tile's pixels and then its weights, and then the inbox for a split sum's parts.
struct Barriers {
    RingBarriers<MOST_STAGES> stages;
    uint64_t inbox_full;
};

// How many blocks of a tile's kernel must fit in a multiprocessor's registers. In 8 bits it keeps scales too.
constexpr int blocks_by_registers(int element_bytes, int tile) {
    const int tile_bytes = (element_bytes == 2 ? 2 : 4) * tile;
    return tile_bytes > 16384 ? 1 : tile_bytes > 8192 ? 2 : 4;
}

#if CI_HOPPER
// One block's work. blockIdx is (part of the sum, column, row). A warpgroup takes 64 pixels, and one more warp loads.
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
    static constexpr int WIDTH = KIND == SPLIT ? 4 : Element<Result>::LANES, UNITS = WARPS * BN / 2 / WIDTH;
    static constexpr int FINISHED = KIND == SPLIT ? BN / 16 : UNITS / WARPS; // by one warp, at most
    static constexpr int WORDS = WIDTH * sizeof(Result) / 4; // of a unit; half as many if the output has 8 bits

    const Params &p;
    const int warp, lane = threadIdx.x % 32, rank = blockIdx.x, splits = KIND == SPLIT ? p.splits.value : 1;
    const int first_channel = blockIdx.y * BN, first_pixel = blockIdx.z * BM;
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

    __device__ __forceinline__ void fetch() const {
        Ring ring = new_ring();
        const auto load_weights = [&](int step, int index) {
            load_bytes(stage(index) + BM * ROW_BYTES, p.operands.weights_at(first_step + step, first_channel),
                       BN * ROW_BYTES, ring.full(index));
        };

        // Before the wait: weights into the ring, and the rest of them into L2.
        if (elected()) {
            // CUDA 12's ptxas drops a computed offset from this instruction's address, which then faults.
            prefetch_map(p.operands.sources[CUDA_VERSION >= 13000 && first_step >= p.operands.main_steps].map);
            for (int step = 0; step < ahead; step++)
                barrier_expect(ring.full(step), STAGE_BYTES), load_weights(step, step);
            for (int step = ahead; step < steps && blockIdx.z == 0; step++)
                prefetch_bytes(p.operands.weights_at(first_step + step, first_channel), BN * ROW_BYTES);
            if (KIND == SPLIT)
                barrier_expect(inbox_full(), p.splits.quotient(UNITS - rank + splits - 1) * splits * UNIT_BYTES);
        }
        Cursor<T> cursor(p.operands, first_pixel, first_step);
        if (KIND == SPLIT)
            cluster_wait();
        wait_for_inputs();
        release_next_kernel();

        // After it: those stages' pixels, and then whole stages as they come free.
        if (elected()) {
            for (int step = 0; step < ahead; step++)
                cursor.load(p.operands, stage(step), ring.full(step));
            ring.phase = 1;
            for (int step = ahead; step < steps; step++, ring.next()) {
                const uint32_t full = ring.acquire(STAGE_BYTES);
                load_weights(step, ring.index);
                cursor.load(p.operands, stage(ring.index), full);
            }
        }
    }

    // The units that this thread will finish.
    struct Results {
        uint32_t offsets[FINISHED], residual_offsets[FINISHED]; // an offset of ~0 is outside the output
        float values[FINISHED * WIDTH];                         // they start from the shift
        float scales[QUANTIZED ? FINISHED * WIDTH : 1];
        uint32_t residuals[FINISHED][WORDS];

        __device__ __forceinline__ void add(int i, float sum) { values[i] += QUANTIZED ? sum * scales[i] : sum; }
    };

    template <class R>
    using Piece = Vector<uint32_t, WIDTH * sizeof(R) / 4>;

    __device__ __forceinline__ void locate(Results &r) const {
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

    // Where each of a warp's units of a split sum goes: an address and a barrier in the block that finishes it.
    struct Targets {
        uint32_t addresses[BN / 8], barriers[BN / 8];
    };

    __device__ __forceinline__ void aim(Targets &to) const {
#pragma unroll
        for (int j = 0; j < BN / 8; j++) {
            uint32_t slot = j * WARPS + warp;
            const int owner = p.splits.take_remainder(slot);
            to.addresses[j] = in_block(stage(p.stages) + (rank * p.inbox_units + slot) * UNIT_BYTES + lane * 16, owner);
            to.barriers[j] = in_block(inbox_full(), owner);
            pin(to.addresses[j]);
        }
    }

    // `factors` scale the lane's two rows, for a norm.
    __device__ __forceinline__ void multiply(Sum (&sums)[BN / 2], float (&factors)[2]) const {
        Moments moments;
        Ring ring = new_ring();
        clear_sums(sums);
        for (int step = 0, previous = 0; step < steps; step++, ring.next()) {
            ring.await();
            multiply_step<T>(sums, stage(ring.index) + warp / 4 * 64 * ROW_BYTES, stage(ring.index) + BM * ROW_BYTES,
                             step);
            if constexpr (KIND == NORMED)
                moments.add<T>(shared_memory() + stage_at(ring.index) + warp * 16 * ROW_BYTES);
            wgmma_wait<1>();
            if (step > 0 && steps > ahead)
                ring.release(previous);
            previous = ring.index;
        }
#pragma unroll
        for (int row = 0; row < 2; row++)
            factors[row] = KIND == NORMED ? moments.factor(row, p.inverse_count, p.eps) : 1;
        wgmma_wait<0>();
        pin_all(sums);
    }

    // A block stays until its whole inbox has come, and none reads another's memory, so no closing barrier is needed.
    __device__ __forceinline__ void send(const Sum (&sums)[BN / 2], const Targets &to) const {
#pragma unroll
        for (int j = 0; j < BN / 8; j++)
            send_to_block(
                to.addresses[j],
                make_float4(sums[sum_index(j, 0)], sums[sum_index(j, 1)], sums[sum_index(j, 2)], sums[sum_index(j, 3)]),
                to.barriers[j]);
    }

    __device__ __forceinline__ void receive(Results &r) const {
        barrier_wait(inbox_full(), 0);
        const Vector<float, 4> *inbox = (const Vector<float, 4> *)(shared_memory() + stage_at(p.stages)) + threadIdx.x;
#pragma unroll
        for (int i = 0; i < FINISHED; i++) {
            if (finished_unit(i) >= UNITS)
                break;
#pragma unroll
            for (int from = 0; from < MOST_SPLITS; from++) {
                const auto part = from < splits ? inbox[(from * p.inbox_units + i * WARPS) * 32] : Vector<float, 4>{};
#pragma unroll
                for (int j = 0; j < 4; j++)
                    r.add(4 * i + j, part.at[j]);
            }
        }
    }

    __device__ __forceinline__ void store(Results &r) const {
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
                    *(Piece<R> *)((R *)p.output.data + r.offsets[i]) = piece;
            }
        };
        const ci_residual_place place = KIND == NORMED ? CI_NO_RESIDUAL : p.output.residual_place;
        if constexpr (QUANTIZED) {
            finish_scaled<T>(
                p.output.scaling, p.output.activation, place, r.values, words,
                [&](auto type) { give_residual(type, words); }, store_words);
        } else {
            finish_sums<T>(
                p.output.activation, place, r.values, [&](uint32_t *to) { give_residual(T(), to); }, words);
            store_words(T());
        }
    }

    __device__ __forceinline__ void compute() const {
        // Before the wait.
        Results results;
        locate(results);
        if (KIND == SPLIT)
            cluster_wait(); // every inbox now exists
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
        float factors[2];
        multiply(sums, factors);
        if constexpr (KIND == SPLIT) {
            send(sums, targets);
            receive(results);
        } else {
#pragma unroll
            for (int i = 0; i < FINISHED * WIDTH; i++)
                results.add(i, (float)sums[sum_index(i / WIDTH, i % WIDTH)] * factors[i / WIDTH % 2]);
        }
        store(results);
    }
};
#endif

template <class T, int BM, int BN, Kind KIND>
__global__ __launch_bounds__(2 * BM + 32,
                             blocks_by_registers(sizeof(T), BM *BN)) void multiply(const __grid_constant__ Params p) {
#if CI_HOPPER
    const Block<T, BM, BN, KIND> block = {p, (int)__shfl_sync(~0u, threadIdx.x / 32, 0)};
    if (p.eager)
        release_next_kernel();
    Ring::init(shared_as<Barriers>().stages, block.WARPS);
    if (KIND == SPLIT && threadIdx.x == 64)
        barrier_init(block.inbox_full(), 1);
    barrier_init_fence();
    __syncthreads();
    if (KIND == SPLIT)
        cluster_arrive_relaxed();
    if (block.warp == block.WARPS)
        block.fetch();
    else
        block.compute();
#endif
}

// ---------------------------------------------------------------- the host

constexpr struct Tile {
    int m, n;

    constexpr bool serves(int element_bytes, Kind kind) const {
        return element_bytes == 2 || (kind != NORMED && m * n <= 8192 && (element_bytes == 4 || m == 64));
    }
} TILES[] = {{64, 32}, {64, 64}, {64, 128}, {128, 64}, {128, 128}, {64, 96}};

struct Variant {
    int tile, splits;
    bool alone; // it may take a whole multiprocessor's shared memory instead of half
    double cost;
};

struct State {
    Params params;
    Sum sum;
    Variant variant;
};

Kind kind_of(const Sum &sum, const Variant &v) { return sum.main.norm ? NORMED : v.splits > 1 ? SPLIT : WHOLE; }

struct Layout {
    int steps, inbox_units, stages;
    ci_launch_shape shape;

    Layout(const ci_step *step, const Sum &sum, const Variant &v) {
        const Tile &tile = TILES[v.tile];
        steps = (int)ci_ceil_div(sum.steps(), v.splits);
        inbox_units = v.splits > 1 ? (int)ci_ceil_div(tile.m * tile.n / 128, v.splits) : 0;
        const int limit = step->context->device.shared_bytes, stage_bytes = (tile.m + tile.n) * ROW_BYTES;
        const int fixed = BARRIER_BYTES + v.splits * inbox_units * UNIT_BYTES;
        stages = (int)ci_min(ci_min(steps, MOST_STAGES), ((v.alone ? limit : limit / 2 - 512) - fixed) / stage_bytes);
        shape = {dim3(v.splits, (unsigned)ci_ceil_div(sum.main.out_channels, tile.n),
                      (unsigned)ci_ceil_div(ci_product_pixels(&sum.main), tile.m)),
                 2 * tile.m + 32, fixed + stages * stage_bytes, v.splits};
    }
};

// Infinite for a variant that makes no sense.
double estimate(ci_step *step, const Sum &sum, const Variant &v) {
    // The share of the multiprocessors that clusters can use, with several blocks or one on each; and that of the
    // weights' time which is left where the ring holds them all.
    constexpr double CLUSTERED = 0.91, CLUSTERED_ALONE = 0.7, HELD_WEIGHTS = 0.6;
    // A cluster lies within a group of about so many multiprocessors. Small tiles mostly wait, and can share one.
    constexpr int GROUP = 16, SMALL_TILE = 64 * 64;
    const Layout l(step, sum, v);
    const Tile &tile = TILES[v.tile];
    const ci_device &device = step->context->device;
    const int bytes = (int)ci_dtype_size(ci_product_weight_type(&sum.main));
    const double blocks = (double)l.shape.grid.x * l.shape.grid.y * l.shape.grid.z;
    if (!tile.serves(bytes, kind_of(sum, v)) || v.splits > (sum.main.norm ? 1 : sum.steps()) ||
        l.stages < ci_min(l.steps, 3) || blocks > 3 * device.multiprocessors ||
        (v.alone && 2 * l.shape.shared_bytes < device.shared_bytes) ||
        (tile.n > 32 && tile.n >= 2 * sum.main.out_channels) || (tile.m > 64 && ci_product_pixels(&sum.main) <= 64))
        return INFINITY;
    const int64_t resident = ci_min((device.shared_bytes + 1024) / (l.shape.shared_bytes + 1024),
                                    blocks_by_registers(bytes, tile.m * tile.n));
    double *work = describe_tile(step, sum.main, tile.m, tile.n, device.rates.flops[ci_arithmetic_of(step->node)]);
    const double filled = tile.m * tile.n <= SMALL_TILE ? 1 : 1 - (double)(GROUP % v.splits) / GROUP;
    const double usable = v.splits <= 2 ? 1 : resident > 1 ? CLUSTERED * filled : CLUSTERED_ALONE;
    work[CI_WORK_BLOCKS] = blocks / (device.multiprocessors * usable);
    work[CI_WORK_LOADS] = transfer_time(step, (tile.m + tile.n * (l.steps > l.stages ? 1 : HELD_WEIGHTS)) * ROW_BYTES);
    work[CI_WORK_RESIDENT] = (double)resident, work[CI_WORK_STEPS] = l.steps, work[CI_WORK_STAGES] = l.stages;
    work[CI_WORK_SPLITS] = v.splits, work[CI_WORK_OWN] = sum.main.norm != nullptr;
    work[CI_WORK_OTHER_TIME] = sum.patches.cost(step);
    return ci_estimate(&ci_latency_cost, work);
}

// Offers the few variants that promise most, each as it is and eager.
void offer_best(ci_step *step, State &s) {
    constexpr int OFFERS = 10, SHORT_SUM = 8;
    Variant all[2 * MOST_SPLITS * CI_COUNT(TILES)], *end = all;
    for (bool alone : {false, true})
        for (int splits = 1; splits <= ci_min(MOST_SPLITS, step->context->device.most_cluster); splits++)
            for (int tile = 0; tile < CI_COUNT(TILES); tile++)
                *end++ = {tile, splits, alone, estimate(step, s.sum, {tile, splits, alone})};
    for (int i = 0; i < OFFERS; i++) {
        Variant *best = all;
        for (Variant *v = all; v < end; v++)
            best = v->cost < best->cost ? v : best;
        if (isinf(best->cost))
            return;
        const Variant &v = s.variant = *best;
        const double cost = estimate(step, s.sum, v),
                     eager_gain = !v.alone && Layout(step, s.sum, v).steps <= SHORT_SUM ? 0.01 : -0.01;
        for (bool eager : {false, true}) {
            s.params.eager = eager;
            ci_offer_variant(step, cost - eager * eager_gain, "%dx%d split %d%s%s", TILES[v.tile].m, TILES[v.tile].n,
                             v.splits, v.alone ? " alone" : "", eager ? " eager" : "");
        }
        best->cost = INFINITY;
    }
}

void propose(ci_step *step) {
    State &s = *(State *)step->state;
    ci_product &c = s.sum.main;
    if (!s.sum.match(step, step->node) || ci_product_pixels(&c) * ci_max(c.output.pitch, c.residual.pitch) > INT32_MAX)
        return;
    offer_best(step, s);
    if (c.residual.node ? s.sum.match_shortcut(step) : ci_product_match_norm(step, &c))
        offer_best(step, s);
}

cinfer_status prepare(ci_step *step) {
    State &s = *(State *)step->state;
    const Layout l(step, s.sum, s.variant);
    s.params = {{},
                Output::of(s.sum.main),
                Divisor::of(s.variant.splits),
                l.stages,
                l.inbox_units,
                1.f / s.sum.main.in_channels,
                s.sum.main.norm ? ci_layer_norm_task_of(s.sum.main.norm).eps : 0,
                s.params.eager};
    CI_TRY(ci_product_scaling(step, &s.sum.main, &s.params.output.scaling));
    return s.params.operands.prepare(step, s.sum, TILES[s.variant.tile].m, CI_EIGHT_ADJACENT, &s.params.output.shift);
}

template <class T, int I>
cinfer_status launch_tile(ci_step *step, const State &s) {
    return with_index<NORMED + 1>(kind_of(s.sum, s.variant), [&]<int KIND>() {
        if constexpr (TILES[I].serves(sizeof(T), (Kind)KIND))
            return launch(step, multiply<T, TILES[I].m, TILES[I].n, (Kind)KIND>, Layout(step, s.sum, s.variant).shape,
                          s.params);
        else
            return CINFER_ERROR_UNSUPPORTED; // never offered
    });
}

cinfer_status run(ci_step *step) {
    const State &s = *(State *)step->state;
    CI_TRY(s.sum.patches.gather(step));
    return with_wgmma_type(step, [&]<class T>() {
        return with_index<CI_COUNT(TILES)>(s.variant.tile, [&]<int I>() { return launch_tile<T, I>(step, s); });
    });
}

} // namespace

extern "C" const ci_impl ci_product_latency = {"product_latency", CI_NATIVE, sizeof(State), propose, prepare, run};
