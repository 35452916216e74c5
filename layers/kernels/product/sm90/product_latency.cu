// Hopper's kernel for small products, whose time is mostly waiting. A block takes one small tile, and the blocks of a
// cluster split its sum. Weights and addresses are ready before the kernel ahead has ended; after it only the pixels
// have to come.
#include "kernels/product/impls.h"
#include "kernels/product/sm90/moments.cuh"
#include "kernels/product/sm90/operands.cuh"
#include "layer_norm/layer_norm.h"

#include <math.h>

namespace {

constexpr int MOST_STAGES = 24, BARRIER_BYTES = 1024, MOST_SPLITS = 8, OFFERS = 10;
constexpr int UNIT_BYTES = 512; // of a split sum: four floats from each lane

struct Params {
    Operands operands;
    Outlet outlet;
    Divisor splits;
    int stages, inbox_units;  // the latter from each block of the cluster
    float inverse_count, eps; // of a norm
    bool eager;               // lets the next kernel start even before the one ahead has ended
};

struct State {
    Params params;
    Sum sum;
};

// How many blocks of a tile's kernel must fit in a multiprocessor's registers.
constexpr int blocks_by_registers(int m, int n) { return m * n > 8192 ? 1 : m * n > 4096 ? 2 : 4; }

// GROUPS warpgroups take 64 pixels each, and one more warp loads. blockIdx is (part of the sum, column, row).
// NORM, for a product that has absorbed a layer norm, leaves no registers for a residual.
template <int GROUPS, int BN, bool SPLIT, bool NORM>
__global__ __launch_bounds__(128 * GROUPS + 32,
                             blocks_by_registers(64 * GROUPS, BN)) void multiply(const __grid_constant__ Params p) {
#if CI_HOPPER
    constexpr int BM = 64 * GROUPS, WARPS = 4 * GROUPS, STAGE_BYTES = (BM + BN) * ROW_BYTES;
    // A unit is 8 pixels of one warp, with WIDTH adjacent channels in each lane. A warp finishes FINISHED at most.
    constexpr int WIDTH = SPLIT ? 4 : 8, UNITS = WARPS * BN / 2 / WIDTH, FINISHED = BN / 16;
    const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
    const int rank = blockIdx.x, splits = SPLIT ? p.splits.value : 1, first_channel = blockIdx.y * BN,
              first_pixel = blockIdx.z * BM;
    const int first_step = p.splits.quotient(rank * p.operands.steps);
    const int steps = p.splits.quotient((rank + 1) * p.operands.steps) - first_step, ahead = min(steps, p.stages);
    const uint32_t base = shared_address(shared_memory()), stages = base + BARRIER_BYTES;
    const auto full = [&](int stage) { return base + 8 * stage; };
    const auto empty = [&](int stage) { return full(MOST_STAGES + stage); };
    const uint32_t inbox_full = empty(MOST_STAGES), inbox_at = BARRIER_BYTES + p.stages * STAGE_BYTES;
    const auto load_weights = [&](int step, int stage) {
        barrier_expect(full(stage), STAGE_BYTES);
        load_bytes(stages + stage * STAGE_BYTES + BM * ROW_BYTES,
                   p.operands.weights_at(first_step + step, first_channel), BN * ROW_BYTES, full(stage));
    };

    if (p.eager)
        release_next_kernel();
    if (threadIdx.x <= 2 * MOST_STAGES)
        barrier_init(full(threadIdx.x), threadIdx.x / MOST_STAGES == 1 ? WARPS : 1);
    barrier_init_fence();
    __syncthreads();
    if (SPLIT)
        cluster_arrive_relaxed();

    if (warp == WARPS) {
        if (elected()) {
            prefetch_map(p.operands.sources[first_step >= p.operands.main_steps].map);
            for (int step = 0; step < ahead; step++)
                load_weights(step, step);
            for (int step = ahead; step < steps && blockIdx.z == 0; step++)
                prefetch_bytes(p.operands.weights_at(first_step + step, first_channel), BN * ROW_BYTES);
            if (SPLIT)
                barrier_expect(inbox_full, p.splits.quotient(UNITS - rank + splits - 1) * splits * UNIT_BYTES);
        }
        Cursor cursor(p.operands, first_pixel, first_step);
        if (SPLIT)
            cluster_wait();
        wait_for_inputs();
        release_next_kernel();
        if (elected()) {
            for (int step = 0; step < ahead; step++)
                cursor.load(p.operands, stages + step * STAGE_BYTES, full(step));
            Ring ring;
            for (int step = ahead; step < steps; step++, ring.next(p.stages)) {
                barrier_wait(empty(ring.index), ring.parity);
                load_weights(step, ring.index);
                cursor.load(p.operands, stages + ring.index * STAGE_BYTES, full(ring.index));
            }
        }
        return;
    }

    // Unit u is number u / WARPS of warp u % WARPS, and block u % splits finishes it. A warp's units go through its two
    // halves of pixels, then through a lane's eight adjacent channels, then through the groups of 32.
    const Outlet &outlet = p.outlet;
    const auto sum_index = [](int unit, int i) {
        const int adjacent = unit / 2 * WIDTH + i;
        return adjacent / 2 * 4 + unit % 2 * 2 + adjacent % 2;
    };
    float values[FINISHED * WIDTH];
    uint32_t offsets[FINISHED], residual_offsets[FINISHED]; // an offset of ~0 is outside the output
#pragma unroll
    for (int i = 0; i < FINISHED; i++) {
        const uint32_t unit = (i * WARPS + warp) * splits + rank, own = SPLIT ? unit / WARPS : i,
                       adjacent = own / 2 * WIDTH;
        const int channel = first_channel + adjacent / 8 * 32 + lane % 4 * 8 + adjacent % 8;
        const int pixel = first_pixel + unit % WARPS * 16 + own % 2 * 8 + lane / 4;
        offsets[i] = unit < UNITS && channel < outlet.channels && pixel < outlet.pixels
                         ? pixel * (int)outlet.output_pitch + channel
                         : ~0u;
        residual_offsets[i] = pixel * (int)outlet.residual_pitch + channel;
        pin(offsets[i]);
#pragma unroll
        for (int j = 0; j < WIDTH; j++)
            values[i * WIDTH + j] =
                ((const Vector<float, 4> *)(outlet.shift + (unit < UNITS ? channel : 0)))[j / 4].at[j % 4];
    }
    if (SPLIT)
        cluster_wait(); // every inbox now exists
    wait_for_inputs();
    release_next_kernel();

    // All this is done while the pixels travel.
    using Halves = Vector<uint32_t, WIDTH / 2>;
    Halves residuals[FINISHED];
#pragma unroll
    for (int i = 0; i < FINISHED; i++)
        residuals[i] = !NORM && outlet.residual && offsets[i] != ~0u
                           ? *(const Halves *)(outlet.residual + residual_offsets[i])
                           : Halves{};
    uint32_t targets[BN / 8], target_barriers[BN / 8];
#pragma unroll
    for (int j = 0; SPLIT && j < BN / 8; j++) {
        uint32_t slot = j * WARPS + warp;
        const int owner = p.splits.take_remainder(slot);
        targets[j] = in_block(base + inbox_at + (rank * p.inbox_units + slot) * UNIT_BYTES + lane * 16, owner);
        target_barriers[j] = in_block(inbox_full, owner);
        pin(targets[j]);
    }

    float sums[BN / 2];
    clear_sums(sums);
    Moments moments;
    Ring ring;
    for (int step = 0, previous = 0; step < steps; step++, ring.next(p.stages)) {
        const uint32_t stage = stages + ring.index * STAGE_BYTES;
        const uint64_t a = swizzled_operand(stage + warp / 4 * 64 * ROW_BYTES),
                       b = swizzled_operand(stage + BM * ROW_BYTES);
        barrier_wait(full(ring.index), ring.parity);
        wgmma_fence();
#pragma unroll
        for (int k = 0; k < 4; k++)
            wgmma(sums, a + 2 * k, b + 2 * k, step | k);
        wgmma_commit();
        if (NORM)
            moments.add(shared_memory() + BARRIER_BYTES + ring.index * STAGE_BYTES + warp * 16 * ROW_BYTES);
        wgmma_wait<1>();
        if (step > 0 && steps > ahead && lane == 0)
            barrier_arrive(empty(previous));
        previous = ring.index;
    }
    const float factors[] = {NORM ? moments.factor(0, p.inverse_count, p.eps) : 1,
                             NORM ? moments.factor(1, p.inverse_count, p.eps) : 1};
    wgmma_wait<0>();
    pin_all(sums);

    // A block stays until its whole inbox has come, and none reads another's memory, so no closing barrier is needed.
    if (SPLIT) {
#pragma unroll
        for (int j = 0; j < BN / 8; j++)
            send_to_block(
                targets[j],
                make_float4(sums[sum_index(j, 0)], sums[sum_index(j, 1)], sums[sum_index(j, 2)], sums[sum_index(j, 3)]),
                target_barriers[j]);
    }
#pragma unroll
    for (int i = 0; i < FINISHED * WIDTH; i++) {
        const float2 added = unpack_halves(residuals[i / WIDTH].at[i % WIDTH / 2]);
        values[i] +=
            (i % 2 ? added.y : added.x) + (SPLIT ? 0 : sums[sum_index(i / WIDTH, i % WIDTH)] * factors[i / WIDTH % 2]);
    }
    if (SPLIT) {
        barrier_wait(inbox_full, 0);
        const float4 *inbox = (const float4 *)(shared_memory() + inbox_at) + threadIdx.x;
#pragma unroll
        for (int i = 0; i < FINISHED; i++) {
            if ((i * WARPS + warp) * splits + rank >= UNITS)
                break;
#pragma unroll
            for (int from = 0; from < MOST_SPLITS; from++) {
                const float4 part = from < splits ? inbox[(from * p.inbox_units + i * WARPS) * 32] : float4{};
                values[4 * i] += part.x, values[4 * i + 1] += part.y, values[4 * i + 2] += part.z,
                    values[4 * i + 3] += part.w;
            }
        }
    }
    uint32_t packed[FINISHED * WIDTH / 2];
    activate_and_pack(outlet.activation, values, packed);
#pragma unroll
    for (int i = 0; i < FINISHED; i++) {
        Halves results;
        for (int j = 0; j < WIDTH / 2; j++)
            results.at[j] = packed[i * WIDTH / 2 + j];
        if (offsets[i] != ~0u)
            *(Halves *)(outlet.output + offsets[i]) = results;
    }
#endif
}

struct Tile {
    int m, n;
    void (*whole)(Params), (*split)(Params), (*normed)(Params);
};
template <int GROUPS, int BN>
constexpr Tile tile_of() {
    return {64 * GROUPS, BN, multiply<GROUPS, BN, false, false>, multiply<GROUPS, BN, true, false>,
            multiply<GROUPS, BN, false, true>};
}
const Tile TILES[] = {tile_of<1, 32>(), tile_of<1, 64>(),  tile_of<1, 128>(),
                      tile_of<2, 64>(), tile_of<2, 128>(), tile_of<1, 96>()};

// A variant is tile + 10 * splits, plus 100 if it may take a whole multiprocessor's shared memory instead of half, plus
// 200 if it is eager.
struct Layout {
    const Tile &tile;
    int splits, steps, inbox_units, stages, shared_bytes;
    dim3 grid;

    Layout(const ci_step *step, const Sum &sum, int variant) : tile(TILES[variant % 10]), splits(variant / 10 % 10) {
        steps = (int)ci_ceil_div(sum.steps(), splits);
        inbox_units = splits > 1 ? (int)ci_ceil_div(tile.m * tile.n / 128, splits) : 0;
        const int limit = step->context->device.shared_bytes, stage_bytes = (tile.m + tile.n) * ROW_BYTES;
        const int fixed = BARRIER_BYTES + splits * inbox_units * UNIT_BYTES;
        stages = (int)ci_min(ci_min(steps, MOST_STAGES),
                             ((variant % 200 >= 100 ? limit : limit / 2 - 512) - fixed) / stage_bytes);
        shared_bytes = fixed + stages * stage_bytes;
        grid = dim3(splits, (unsigned)ci_ceil_div(sum.main.out_channels, tile.n),
                    (unsigned)ci_ceil_div(ci_product_pixels(&sum.main), tile.m));
    }
    double blocks() const { return (double)grid.x * grid.y * grid.z; }
};

// Infinite for a variant that makes no sense.
double estimate(const ci_step *step, const Sum &sum, int variant) {
    const Layout l(step, sum, variant);
    const ci_device &device = step->context->device;
    if (l.splits > (sum.main.norm ? 1 : sum.steps()) || l.stages < ci_min(l.steps, 3) ||
        l.blocks() > 3 * device.multiprocessors || (variant >= 100 && 2 * l.shared_bytes < device.shared_bytes) ||
        (l.tile.n > 32 && l.tile.n >= 2 * sum.main.out_channels) ||
        (l.tile.m > 64 && ci_product_pixels(&sum.main) <= 64))
        return INFINITY;
    // Clusters can't use the odd multiprocessors of each group of them, least of all with one block on each.
    const double resident =
        (double)ci_min((device.shared_bytes + 1024) / (l.shared_bytes + 1024), blocks_by_registers(l.tile.m, l.tile.n));
    const double waves = ceil(l.blocks() / (device.multiprocessors * (l.splits <= 2 ? 1 : resident > 1 ? 0.91 : 0.7)));
    const double per_step =
        fmax(l.tile.m * l.tile.n / 48000.0, (l.tile.m + l.tile.n * (l.steps > l.stages ? 1 : 0.6)) / 880.0) +
        (sum.main.norm ? 0.03 : 0);
    const double finish = l.tile.m * l.tile.n / 4096.0 * (l.splits > 1 ? 0.78 : 0.22);
    const double busy = waves * (l.steps * per_step + finish) + (l.splits > 1 ? 0.2 : 0) + (resident > 1 ? 0 : 0.45) +
                        2 * (ceil(waves / resident) - 1);
    return 1.55 + fmax(busy, memory_time(step, 0.75));
}

// Offers the few variants that promise most.
void offer_best(ci_step *step, const Sum &sum) {
    double costs[200];
    for (int variant = 0; variant < CI_COUNT(costs); variant++) {
        const int splits = variant / 10 % 10;
        const bool exists = variant % 10 < CI_COUNT(TILES) && splits >= 1 && splits <= MOST_SPLITS;
        costs[variant] = exists ? estimate(step, sum, variant) : INFINITY;
    }
    for (int i = 0; i < OFFERS; i++) {
        int best = 0;
        for (int variant = 1; variant < CI_COUNT(costs); variant++)
            best = costs[variant] < costs[best] ? variant : best;
        if (isinf(costs[best]))
            return;
        const double cost = costs[best] + sum.gather_cost(step);
        ci_offer(step, best, cost);
        const bool short_sum = best < 100 && Layout(step, sum, best).steps <= 8; // where being eager tends to win
        ci_offer(step, best + 200, cost + (short_sum ? -0.01 : 0.01));
        costs[best] = INFINITY;
    }
}

void propose(ci_step *step) {
    Sum &sum = ((State *)step->state)->sum;
    if (!sum.match(step, step->node) || sum.main.out_channels % 8 ||
        ci_product_pixels(&sum.main) * ci_max(sum.main.output.pitch, sum.main.residual.pitch) > INT32_MAX)
        return;
    offer_best(step, sum);
    if (sum.main.residual.node ? sum.match_shortcut(step) : ci_product_match_norm(step, &sum.main))
        offer_best(step, sum);
}

cinfer_status prepare(ci_step *step) {
    State &s = *(State *)step->state;
    const Layout l(step, s.sum, step->variant);
    s.params = {{}, Outlet::of(s.sum.main), Divisor::of(l.splits), l.stages, l.inbox_units};
    s.params.eager = step->variant >= 200;
    if (const ci_node *norm = s.sum.main.norm) {
        s.params.inverse_count = 1.f / s.sum.main.in_channels;
        s.params.eps = ci_layer_norm_task_of(norm).eps;
    }
    return s.params.operands.prepare(step, s.sum, l.tile.m, true, &s.params.outlet.shift);
}

cinfer_status run(ci_step *step) {
    const State &s = *(State *)step->state;
    const Layout l(step, s.sum, step->variant);
    CI_TRY(s.sum.gather(step));
    return launch(step,
                  s.sum.main.norm ? l.tile.normed
                  : l.splits > 1  ? l.tile.split
                                  : l.tile.whole,
                  {l.grid, 2 * l.tile.m + 32, l.shared_bytes, l.splits}, s.params);
}

} // namespace

extern "C" const ci_impl ci_product_latency = {.name = "product_latency",
                                               .backend = CI_NATIVE,
                                               .state_size = sizeof(State),
                                               .propose = propose,
                                               .prepare = prepare,
                                               .run = run};
