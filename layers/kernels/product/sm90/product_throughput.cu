// Hopper's kernel for large products: one persistent block on each multiprocessor. Its first warpgroup moves data, and
// the other two take tiles in turn, so that one's epilogue runs under the other's wgmma.
#include "kernels/product/sm90/prologue.cuh"
#include "kernels/product/sm90/slots.cuh"
#include "kernels/product/sm90/tile_moments.cuh"

namespace {

struct Params {
    Operands operands;
    MappedOutput output;
    Schedule schedule;
    Divisor columns; // of tiles; they vary fastest, so that tiles which read the same pixels run together
    bool paired;     // the two blocks of a cluster have the same pixels, and each loads half of them for both
    int stages, slots;
    int first_half_empty; // a tap's last step, if its second half lies past the channels; or -1
    MomentTable input_moments, output_moments;
    int channels;
    Prologue prologue;
};

// After these come the stages, each a tile's pixels and then its weights, and then each consumer's slots.
struct Barriers {
    RingBarriers<MOST_SLOTS> slots[2];
    RingBarriers<MOST_STAGES> stages;
    RingBarriers<2> factors_ready;
    uint64_t may_start[2];
    TileFactors factors;
};
constexpr int BYTES_BEFORE_STAGES = BARRIER_BYTES + sizeof(TileFactors);

template <class T, int BM, int BN, bool PROLOGUE>
__global__ __launch_bounds__(PERSISTENT_THREADS, 1) void multiply(const __grid_constant__ Params p) {
#if CI_HOPPER
    constexpr int MI = BM / 64, NI = BN / SLOT_CHANNELS<T>, STAGE_BYTES = (BM + BN) * ROW_BYTES;
    constexpr bool MAY_NORM = Element<T>::PAIRED && !PROLOGUE;
    const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
    const int consumer = warp < 4 ? warp - 1 : warp / 4 - 1; // the one that this warp is, or serves
    Barriers &barriers = shared_as<Barriers>();
    const uint32_t stages = shared_address(&barriers) + BYTES_BEFORE_STAGES;
    const auto may_start = [&](int which) { return shared_address(barriers.may_start) + 8 * which; };
    const auto corner = [&](int turn) {
        uint32_t row = p.schedule.tile(turn);
        const int column = p.columns.take_remainder(row);
        return make_int2(column * BN, row * BM);
    };
    const int first_turn = blockIdx.x + consumer * gridDim.x, turn_step = 2 * gridDim.x;
    const auto steps_of = [&](int turn) {
        const int2 range = p.operands.steps_for(corner(turn).y, BM);
        return range.y - range.x;
    };
    Slots slots(barriers.slots, stages + p.stages * STAGE_BYTES, p.slots, consumer);
    Ring ring(barriers.stages, p.stages);
    const Ring factors(barriers.factors_ready, 2);
    const bool normed = MAY_NORM && p.input_moments.data;

    Slots::init(barriers.slots);
    Ring::init(barriers.stages, p.paired ? 8 : 4);
    if (const int own = warp - 4; (own == 0 || own == 1) && elected())
        barrier_init(may_start(own), 4), barrier_init(factors.full(own), 32), barrier_init(factors.empty(own), 128);
    if (threadIdx.x == 32) {
        prefetch_map(p.operands.sources[0].map);
        prefetch_map(p.output.output);
    }
    barrier_init_fence();
    __syncthreads();
    if (p.paired)
        cluster_arrive_relaxed(), cluster_wait();
    if (warp != 0) // that one waits in its first load of pixels
        wait_for_inputs();
    if (p.schedule.early)
        release_next_kernel();

    if (warp < 4) {
        shrink_registers<40>();
        if (warp == 0 && elected()) {
            // Fetch: every tile's steps, for both consumers.
            for (int turn = blockIdx.x; turn < p.schedule.tiles; turn += gridDim.x) {
                const int2 at = corner(turn), range = p.operands.steps_for(at.y, BM);
                for (Cursor<T> cursor(p.operands, at.y, range.x); cursor.step < range.y; ring.next()) {
                    const uint32_t stage = stages + ring.index * STAGE_BYTES;
                    const char *weights = p.operands.weights_at(cursor.step, at.x);
                    const uint32_t full = ring.acquire(STAGE_BYTES);
                    load_bytes(stage + BM * ROW_BYTES, weights, BN * ROW_BYTES, full);
                    if (const int first = blockIdx.x % 2 * BM / 2; p.paired) {
                        wait_for_inputs();
                        load_box_for_two(stage + first * ROW_BYTES, p.operands.sources[0].map, full,
                                         Element<T>::STEP_CHANNELS * cursor.step++, at.y + first);
                    } else {
                        cursor.load(p.operands, stage, full);
                    }
                }
            }
            if (p.paired) // this block must outlive the other's releases
                ring.drain();
        } else if ((warp == 1 || warp == 2) && elected()) {
            // Store: one consumer's slots.
            slots.serve((p.schedule.tiles - first_turn + turn_step - 1) / turn_step * MI * NI, [&](int i) {
                const int2 at = corner(first_turn + i / (MI * NI) * turn_step);
                return Place{&p.output, at.x + i / MI % NI * SLOT_CHANNELS<T>, at.y + i % MI * 64,
                             (i + 1) % (MI * NI) == 0};
            });
        } else if (warp == 3 && normed) {
            serve_factors<MI>(p.input_moments, barriers.factors, factors, p.schedule.tiles,
                              [&](int turn) { return corner(turn).y; });
        }
    } else {
        grow_registers<232>();
        const auto release = [&](int stage) {
            ring.release(stage);
            if (p.paired && lane == 0)
                arrive_in_block(in_block(ring.empty(stage), 1 - blockIdx.x % 2));
        };
        typename Element<T>::Sum sums[MI][BN / 2];
        clear_sums(sums);
        for (int turn = first_turn, done = 0; turn < p.schedule.tiles; turn += turn_step, done++) {
            [[maybe_unused]] TilePrologue<T, BM> prologue = {p.prologue};
            if constexpr (PROLOGUE)
                prologue.start(corner(turn).y);

            // Multiply. A phase tells only neighbouring rounds apart, so a consumer must not look at the ring out of
            // turn.
            if (turn >= (int)gridDim.x)
                ring.skip(steps_of(turn - gridDim.x));
            const int steps = steps_of(turn);
            barrier_wait(may_start(consumer), (done % 2) ^ (consumer == 0));
            int previous = 0, half_empty = p.first_half_empty;
            for (int step = 0; step < steps; step++, ring.next()) {
                const uint32_t stage = stages + ring.index * STAGE_BYTES;
                const uint64_t a = swizzled_operand(stage), b = swizzled_operand(stage + BM * ROW_BYTES);
                if constexpr (PROLOGUE)
                    prologue.apply(ring, stage, step);
                else
                    ring.await();
                const auto multiply_parts = [&](int parts) { // of 32 bytes
                    wgmma_fence();
#pragma unroll
                    for (int i = 0; i < parts * MI; i++)
                        wgmma<T>(sums[i % MI], a + i % MI * SLOT_BYTES / 16 + i / MI * 2, b + i / MI * 2,
                                 step | i / MI);
                    wgmma_commit();
                };
                if (step == half_empty && step < p.operands.main_steps)
                    multiply_parts(2), half_empty += p.operands.sources[0].chunks.value;
                else
                    multiply_parts(4);
                wgmma_wait<1>();
                if (step > 0)
                    release(previous);
                previous = ring.index;
            }
            if (lane == 0)
                barrier_arrive(may_start(consumer ^ 1));
            const int channel = corner(turn).x;
            Constants<T> constants;
            constants.load(p.output, channel);
            if (normed)
                barrier_wait(factors.full(consumer), done % 2);
            wgmma_wait<0>();
            release(previous);

            // Finish.
            pin_all(sums);
            uint32_t words[16];
            float shares[MI] = {};
            slots.finish(
                p.output, channel, constants, sums, words,
                [&](int i) {
                    return normed ? barriers.factors.of[consumer][32 * i + threadIdx.x % 128 / 4] : make_float2(1, 1);
                },
                [&](int slot) {
                    if constexpr (MAY_NORM)
                        if (p.output_moments.data)
                            add_moments<T>(shares, words, p.channels - channel - slot / MI * 64);
                });
            if (normed)
                barrier_arrive(factors.empty(consumer));
            if (MAY_NORM && p.output_moments.data)
#pragma unroll
                for (int i = 0; i < MI; i++)
                    Moments::store(p.output_moments, corner(turn).y + warp % 4 * 16 + 64 * i, channel / BN, shares[i]);
        }
    }
#endif
}

constexpr struct Tile { int m, n; } TILES[] = {{128, 64}, {256, 64}, {64, 128}, {128, 128}, {192, 128}, {128, 192}};

constexpr bool takes_prologue(const Tile &tile) { return tile.m == 128 && tile.n <= 128; }

// Each type of 8 bits has fewer tiles, which saves on the build.
constexpr bool serves(const Tile &tile, ci_dtype input) {
    return input == CI_E4M3                    ? tile.m == 128 || tile.m == 192
           : input == CI_Q8 || input == CI_QU8 ? tile.m > 64 && tile.n <= 128
                                               : true;
}

struct State {
    Params params;
    Sum sum;
    int tile;
};

int64_t tile_count(const ci_product &p, const Tile &tile) {
    return ci_ceil_div(ci_product_pixels(&p), tile.m) * ci_ceil_div(p.out_channels, tile.n);
}

// L2 serves a line that several multiprocessors want at once far faster than one that each wants for itself. With so
// few filters, no two tiles share their pixels, which each tap loads again.
double unshared_loads(const ci_step *step, const ci_product &p, const Tile &tile) {
    constexpr double SLOWER = 2.05;
    const int64_t tap_bytes = p.in_channels * ci_dtype_size(ci_product_weight_type(&p));
    const double bytes = (double)tile.m * tap_bytes / ci_ceil_div(tap_bytes, ROW_BYTES);
    return p.out_channels <= 32 && p.kernel_h * p.kernel_w > 1
               ? transfer_time(step, SLOWER * bytes + tile.n * ROW_BYTES)
               : 0;
}

// Pairs spare L2 and so save power, which is what limits a long product. A short one loses by their keeping in step.
bool is_worth_pairing(const ci_step *step, const Sum &sum, const Tile &tile) {
    constexpr int LEAST_STEPS = 12, LEAST_ROUNDS = 3;
    const ci_device &device = step->context->device;
    return ci_min(device.most_cluster, device.multiprocessors) >= 2 && ci_product_is_pointwise(&sum.main) &&
           !sum.shortcut.head && ci_ceil_div(sum.main.out_channels, tile.n) % 2 == 0 && sum.steps() >= LEAST_STEPS &&
           tile_count(sum.main, tile) >= LEAST_ROUNDS * device.multiprocessors;
}

void offer_tiles(ci_step *step, State &s) {
    const ci_device &device = step->context->device;
    const ci_product &c = s.sum.main;
    for (s.tile = 0; s.tile < CI_COUNT(TILES); s.tile++) {
        const Tile &tile = TILES[s.tile];
        const int64_t tiles = tile_count(c, tile), columns = ci_round_up(c.out_channels, tile.n);
        if (!serves(tile, ci_product_input_type(&c)) || (s.params.prologue.exists() && !takes_prologue(tile)) ||
            tiles < device.multiprocessors / 4 || tiles > CI_MAX_PIXELS / 8 ||
            3 * columns > 4 * ci_round_up(c.out_channels, 64))
            continue;
        s.params.paired = is_worth_pairing(step, s.sum, tile);
        offer_moments(step, c, s.params.prologue.exists() ? 0 : columns / tile.n);
        // Short sums want their memory for slots, long ones for stages.
        for (int slots : {s.sum.steps() > 8 ? 1 : 6, 2, 4}) {
            const int room = device.shared_bytes - BYTES_BEFORE_STAGES - 2 * slots * SLOT_BYTES;
            s.params.slots = slots;
            s.params.stages = (int)ci_min(room / ((tile.m + tile.n) * ROW_BYTES), MOST_STAGES);
            double *work = describe_tile(step, c, tile.m, tile.n, device.rates.flops[ci_arithmetic_of(c.head)]);
            work[CI_WORK_BLOCKS] = (double)tiles / device.multiprocessors;
            work[CI_WORK_STEPS] = s.sum.steps(), work[CI_WORK_STAGES] = s.params.stages;
            work[CI_WORK_LOADS] = fmax(work[CI_WORK_LOADS], unshared_loads(step, c, tile));
            work[CI_WORK_LOADS] *= s.params.prologue.exists() ? 1.3 : 1;
            work[CI_WORK_OWN] = slots, work[CI_WORK_OTHER_TIME] = s.sum.patches.cost(step) + measuring_cost(step, c);
            if (s.params.stages >= 2)
                ci_offer_variant(step, ci_estimate(&ci_throughput_cost, work), "%dx%d slots %d%s%s", tile.m, tile.n,
                                 slots, s.params.paired ? " paired" : "", step->needs_moments ? " fed" : "");
        }
    }
}

void propose(ci_step *step) {
    State &s = *(State *)step->state;
    if (!s.sum.match(step, step->node))
        return;
    offer_tiles(step, s);
    if (!s.sum.patches.source && s.params.prologue.match(step, s.sum.main))
        return offer_tiles(step, s);
    if (s.sum.main.residual.node ? s.sum.match_shortcut(step) : ci_product_match_norm(step, &s.sum.main)) {
        step->scratch_bytes = moment_bytes(step, s.sum.main);
        offer_tiles(step, s);
    }
    if (expect_moments(step, s.sum.main))
        offer_tiles(step, s);
}

cinfer_status prepare(ci_step *step) {
    State &s = *(State *)step->state;
    const Tile &tile = TILES[s.tile];
    s.params.schedule = Schedule::of(step, tile_count(s.sum.main, tile));
    s.params.columns = Divisor::of(ci_ceil_div(s.sum.main.out_channels, tile.n));
    s.params.input_moments = MomentTable::of_input(step, s.sum.main);
    s.params.output_moments = MomentTable::of_output(step, s.sum.main), s.params.channels = s.sum.main.out_channels;
    const int64_t tap_bytes = s.sum.main.in_channels * ci_dtype_size(ci_product_weight_type(&s.sum.main));
    s.params.first_half_empty = (tap_bytes - 1) % ROW_BYTES < ROW_BYTES / 2 ? (int)(tap_bytes / ROW_BYTES) : -1;
    CI_TRY(s.params.prologue.prepare(step));
    return s.params.output.prepare(step, s.sum, s.params.operands, s.params.paired ? tile.m / 2 : tile.m);
}

cinfer_status run(ci_step *step) {
    const State &s = *(State *)step->state;
    const int blocks = s.params.schedule.persistent_grid(step).x, cluster = s.params.paired ? 2 : 1;
    const ci_launch_shape shape = {blocks - blocks % cluster, PERSISTENT_THREADS, step->context->device.shared_bytes,
                                   cluster};
    CI_TRY(s.sum.patches.gather(step));
    CI_TRY(measure_moments(step, s.sum.main));
    return with_wgmma_type(step, [&]<class T>() {
        return with_index<CI_COUNT(TILES)>(s.tile, [&]<int I>() {
            constexpr int M = TILES[I].m, N = TILES[I].n;
            constexpr bool MAY = Element<T>::PAIRED && takes_prologue(TILES[I]);
            if constexpr (serves(TILES[I], DTYPE_OF<T>))
                return launch(step, s.params.prologue.exists() ? multiply<T, M, N, MAY> : multiply<T, M, N, false>,
                              shape, s.params);
            else
                return CINFER_ERROR_UNSUPPORTED; // never offered
        });
    });
}

} // namespace

extern "C" const ci_impl ci_product_throughput = {
    "product_throughput", CI_NATIVE, sizeof(State), propose, prepare, run};
