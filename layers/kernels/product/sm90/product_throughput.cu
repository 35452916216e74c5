// Hopper's kernel for large products: one persistent block on each multiprocessor. Its first warpgroup moves data, and
// the other two take tiles in turn, so that one's epilogue runs under the other's wgmma.
#include "kernels/product/impls.h"
#include "kernels/product/sm90/slots.cuh"

#include <math.h>

namespace {

struct Params {
    Operands operands;
    MappedOutlet outlet;
    Schedule schedule;
    Divisor columns; // of tiles; they vary fastest, so that tiles which read the same pixels run together
    int stages, slots;
};

struct State {
    Params params;
    Sum sum;
};

template <int BM, int BN>
__global__ __launch_bounds__(PERSISTENT_THREADS, 1) void multiply(const __grid_constant__ Params p) {
#if CI_HOPPER
    constexpr int MI = BM / 64, NI = BN / 64, STAGE_BYTES = (BM + BN) * ROW_BYTES;
    const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
    const int consumer = warp < 4 ? warp - 1 : warp / 4 - 1; // the one that this warp is, or serves
    const uint32_t base = shared_address(shared_memory()), stages = base + BARRIER_BYTES;
    const auto full = [&](int stage) { return base + SLOT_BARRIER_BYTES + 8 * stage; };
    const auto empty = [&](int stage) { return full(MOST_STAGES + stage); };
    const auto may_start = [&](int which) { return empty(MOST_STAGES + which); };
    const auto corner = [&](int turn) {
        uint32_t row = p.schedule.tile(turn);
        const int column = p.columns.take_remainder(row);
        return make_int2(column * BN, row * BM);
    };
    const int first_turn = blockIdx.x + consumer * gridDim.x, turn_step = 2 * gridDim.x, steps = p.operands.steps;
    Slots slots(base, stages + p.stages * STAGE_BYTES, p.slots, consumer);

    Slots::init_barriers(base);
    if (threadIdx.x < MOST_STAGES) {
        barrier_init(full(lane), 1);
        barrier_init(empty(lane), 4);
        barrier_init(may_start(lane), 4);
    }
    if (threadIdx.x == 32) {
        prefetch_map(p.operands.sources[0].map);
        prefetch_map(p.outlet.output);
    }
    barrier_init_fence();
    __syncthreads();
    wait_for_inputs();
    if (p.schedule.early)
        release_next_kernel();

    if (warp < 4) {
        shrink_registers<40>();
        if (warp == 0 && elected()) {
            Ring ring;
            for (int turn = blockIdx.x; turn < p.schedule.tiles; turn += gridDim.x) {
                const int2 at = corner(turn);
                for (Cursor cursor(p.operands, at.y); cursor.step < steps; ring.next(p.stages)) {
                    const uint32_t stage = stages + ring.index * STAGE_BYTES;
                    const char *weights = p.operands.weights_at(cursor.step, at.x);
                    barrier_wait(empty(ring.index), ring.parity ^ 1);
                    barrier_expect(full(ring.index), STAGE_BYTES);
                    cursor.load(p.operands, stage, full(ring.index));
                    load_bytes(stage + BM * ROW_BYTES, weights, BN * ROW_BYTES, full(ring.index));
                }
            }
        } else if ((warp == 1 || warp == 2) && elected()) {
            slots.serve((p.schedule.tiles - first_turn + turn_step - 1) / turn_step * MI * NI, [&](int i) {
                const int2 at = corner(first_turn + i / (MI * NI) * turn_step);
                return Place{&p.outlet, at.x + i % NI * 64, at.y + i / NI % MI * 64, (i + 1) % (MI * NI) == 0};
            });
        }
    } else {
        grow_registers<232>();
        float sums[MI][BN / 2];
        clear_sums(sums);
        for (int turn = first_turn, done = 0; turn < p.schedule.tiles; turn += turn_step, done++) {
            // Parity tells only neighbouring laps apart, so a consumer must not look at the ring out of turn.
            const uint32_t position = (2 * done + consumer) % (2 * p.stages) * steps;
            Ring ring = {(int)(position % p.stages), (int)(position / p.stages % 2)};
            barrier_wait(may_start(consumer), (done % 2) ^ (consumer == 0));
            int previous = 0;
            for (int step = 0; step < steps; step++, ring.next(p.stages)) {
                const uint32_t stage = stages + ring.index * STAGE_BYTES;
                const uint64_t a = swizzled_operand(stage), b = swizzled_operand(stage + BM * ROW_BYTES);
                barrier_wait(full(ring.index), ring.parity);
                wgmma_fence();
#pragma unroll
                for (int i = 0; i < 4 * MI; i++)
                    wgmma(sums[i % MI], a + i % MI * SLOT_BYTES / 16 + i / MI * 2, b + i / MI * 2, step | i / MI);
                wgmma_commit();
                wgmma_wait<1>();
                if (step > 0 && lane == 0)
                    barrier_arrive(empty(previous));
                previous = ring.index;
            }
            if (lane == 0)
                barrier_arrive(may_start(consumer ^ 1));
            wgmma_wait<0>();
            if (lane == 0)
                barrier_arrive(empty(previous));

            const int channel = corner(turn).x;
#pragma unroll
            for (int i = 0; i < MI; i++) {
                pin_all(sums[i]);
                uint32_t packed[16];
#pragma unroll
                for (int j = 0; j < NI; j++)
                    slots.finish(p.outlet, channel + 64 * j, sums[i] + 32 * j, packed);
            }
        }
    }
#endif
}

struct Tile {
    int m, n;
    void (*kernel)(Params);
};
const Tile TILES[] = {{128, 64, multiply<128, 64>},   {256, 64, multiply<256, 64>},   {64, 128, multiply<64, 128>},
                      {128, 128, multiply<128, 128>}, {192, 128, multiply<192, 128>}, {128, 192, multiply<128, 192>}};

int64_t tile_count(const ci_product &p, const Tile &tile) {
    return ci_ceil_div(ci_product_pixels(&p), tile.m) * ci_ceil_div(p.out_channels, tile.n);
}

// A step takes as long as its wgmma or its loads from L2. The last epilogue has nothing to hide under.
double estimate(const ci_step *step, const State &s, const Tile &tile) {
    const double shares = (double)tile_count(s.sum.main, tile) / step->context->device.multiprocessors;
    const double sum = s.sum.steps() * fmax(tile.m * tile.n / 52000.0, (tile.m + tile.n) / 800.0) *
                       (tile.m * tile.n > 16384 ? 1.04 : 1) * (s.params.stages < 4 ? 1.1 : 1);
    const double epilogue = tile.m * tile.n / 4096 * (s.sum.main.activation.function > CI_CLIP ? 0.5 : 0.37) *
                            (s.params.slots < 4 ? 1.25 : 1);
    const double busy = ceil(shares) * fmax(sum + 0.45, (sum + epilogue) / 2);
    const double memory = memory_time(step, s.params.slots < 2 ? 0.85 : 1) / fmin(2 * shares, 1);
    return 1.5 + epilogue + pow(pow(busy, 4) + pow(memory, 4), 0.25);
}

void offer_tiles(ci_step *step, State &s) {
    const ci_device &device = step->context->device;
    for (int t = 0; t < CI_COUNT(TILES); t++) {
        const Tile &tile = TILES[t];
        const int64_t tiles = tile_count(s.sum.main, tile), columns = ci_round_up(s.sum.main.out_channels, tile.n);
        if (tiles < device.multiprocessors / 4 || tiles > CI_MAX_PIXELS / 8 ||
            3 * columns > 4 * ci_round_up(s.sum.main.out_channels, 64))
            continue;
        // Short sums want their memory for slots, long ones for stages.
        for (int slots : {s.sum.steps() > 8 ? 1 : 6, 2, 4}) {
            s.params.slots = slots;
            const int room = device.shared_bytes - BARRIER_BYTES - 2 * slots * SLOT_BYTES;
            s.params.stages = (int)ci_min(room / ((tile.m + tile.n) * ROW_BYTES), MOST_STAGES);
            ci_offer(step, t + 10 * slots, estimate(step, s, tile) + s.sum.gather_cost(step));
        }
    }
}

void propose(ci_step *step) {
    State &s = *(State *)step->state;
    if (!s.sum.match(step, step->node) || !MappedOutlet::suits(s.sum.main))
        return;
    offer_tiles(step, s);
    if (s.sum.match_shortcut(step))
        offer_tiles(step, s);
}

cinfer_status prepare(ci_step *step) {
    State &s = *(State *)step->state;
    const Tile &tile = TILES[step->variant % 10];
    s.params.schedule = Schedule::of(step, tile_count(s.sum.main, tile));
    s.params.columns = Divisor::of(ci_ceil_div(s.sum.main.out_channels, tile.n));
    CI_TRY(s.params.outlet.prepare(s.sum.main));
    return s.params.operands.prepare(step, s.sum, tile.m, false, &s.params.outlet.shift);
}

cinfer_status run(ci_step *step) {
    const auto &[p, sum] = *(State *)step->state;
    CI_TRY(sum.gather(step));
    return launch(step, TILES[step->variant % 10].kernel, p.schedule.shape(step), p);
}

} // namespace

extern "C" const ci_impl ci_product_throughput = {.name = "product_throughput",
                                                  .backend = CI_NATIVE,
                                                  .state_size = sizeof(State),
                                                  .propose = propose,
                                                  .prepare = prepare,
                                                  .run = run};
