// The variants of latency_kernel.cuh, their estimates and their launch.
#include "kernels/product/sm90/latency_kernel.cuh"

namespace {

constexpr struct Tile {
    int m, n;

    constexpr bool serves(int element_bytes, Kind kind) const {
        if (n > 128) // it has no registers for a whole tile's residual
            return element_bytes == 2 && kind != WHOLE;
        return element_bytes == 2 || (kind != NORMED && m * n <= 8192 && (element_bytes == 4 || m == 64));
    }
} TILES[] = {{64, 32}, {64, 64}, {64, 128}, {128, 64}, {128, 128}, {64, 96}, {64, 160}};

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
    int steps, stages, resident, pairs = 0;
    ci_launch_shape shape;

    Layout(const ci_step *step, const Sum &sum, const Variant &v) {
        const Tile &tile = TILES[v.tile];
        steps = (int)ci_ceil_div(sum.steps(), v.splits);
        const int inbox_units = v.splits > 1 ? (int)ci_ceil_div(tile.m * tile.n / 128, v.splits) : 0;
        const int limit = step->context->device.shared_bytes, stage_bytes = (tile.m + tile.n) * ROW_BYTES;
        const int fixed = BARRIER_BYTES + v.splits * inbox_units * UNIT_BYTES;
        stages = (int)ci_min(ci_min(steps, MOST_STAGES), ((v.alone ? limit : limit / 2 - 512) - fixed) / stage_bytes);
        const int64_t tiles =
            ci_ceil_div(sum.main.out_channels, tile.n) * ci_ceil_div(ci_product_pixels(&sum.main), tile.m);
        shape = {dim3(v.splits, (unsigned)tiles), 2 * tile.m + 128, fixed + stages * stage_bytes, v.splits};
        const int bytes = (int)ci_dtype_size(ci_product_weight_type(&sum.main));
        resident = (int)ci_min((limit + 1024) / (ci_max(shape.shared_bytes, 0) + 1024),
                               blocks_by_registers(bytes, tile.m, tile.n));
        // Where a few rows of wide tiles fill the GPU, L2's bandwidth for their weights limits a long sum. An odd last
        // row has no pairs.
        constexpr int FEW_ROWS = 8;
        const ci_device &device = step->context->device;
        const int64_t columns = ci_ceil_div(sum.main.out_channels, tile.n);
        if (device.most_cluster >= 2 && bytes == 2 && v.splits == 1 && ci_product_is_pointwise(&sum.main) &&
            !sum.shortcut.head && tile.n >= LEAST_PAIRED && steps >= 2 * stages && tiles > columns &&
            tiles <= FEW_ROWS * columns && tiles % 2 == 0 && tiles <= device.multiprocessors &&
            2 * tiles > device.multiprocessors) {
            pairs = (int)(tiles / columns / 2 * columns);
            shape.grid = dim3(shape.cluster = 2, (unsigned)tiles / 2);
        }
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
    const double blocks = (double)l.shape.grid.x * l.shape.grid.y;
    if (!tile.serves(bytes, kind_of(sum, v)) || v.splits > (sum.main.norm ? 1 : sum.steps()) ||
        l.stages < ci_min(l.steps, LOADERS) || blocks > 3 * device.multiprocessors ||
        (v.alone && 2 * l.shape.shared_bytes < device.shared_bytes) ||
        (tile.n > 32 && tile.n >= 2 * sum.main.out_channels) || (tile.m > 64 && ci_product_pixels(&sum.main) <= 64))
        return INFINITY;
    double *work = describe_tile(step, sum.main, tile.m, tile.n, device.rates.flops[ci_arithmetic_of(step->node)]);
    const double filled = tile.m * tile.n <= SMALL_TILE ? 1 : 1 - (double)(GROUP % v.splits) / GROUP;
    const double usable = v.splits <= 2 ? 1 : l.resident > 1 ? CLUSTERED * filled : CLUSTERED_ALONE;
    work[CI_WORK_BLOCKS] = blocks / (device.multiprocessors * usable);
    work[CI_WORK_LOADS] = transfer_time(step, (tile.m + tile.n * (l.steps > l.stages ? 1 : HELD_WEIGHTS)) * ROW_BYTES);
    work[CI_WORK_RESIDENT] = l.resident, work[CI_WORK_STEPS] = l.steps, work[CI_WORK_STAGES] = l.stages;
    work[CI_WORK_SPLITS] = v.splits, work[CI_WORK_OWN] = sum.main.norm && !step->needs_moments;
    work[CI_WORK_OTHER_TIME] = sum.patches.cost(step);
    return ci_estimate(&ci_latency_cost, work);
}

// Offers the few variants that promise most, each as it is and eager.
void offer_best(ci_step *step, State &s) {
    constexpr int OFFERS = 10;
    constexpr double EAGER_LOSS = 0.01; // it wins only now and then, which tuning finds out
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
        const double cost = estimate(step, s.sum, v);
        offer_moments(step, s.sum.main, ci_ceil_div(s.sum.main.out_channels, TILES[v.tile].n) * v.splits);
        for (bool eager : {false, true}) {
            s.params.eager = eager;
            ci_offer_variant(step, cost + eager * EAGER_LOSS, "%dx%d split %d%s%s%s%s", TILES[v.tile].m,
                             TILES[v.tile].n, v.splits, Layout(step, s.sum, v).pairs ? " paired" : "",
                             v.alone ? " alone" : "", eager ? " eager" : "", step->needs_moments ? " fed" : "");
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
    if (expect_moments(step, c))
        offer_best(step, s);
}

cinfer_status prepare(ci_step *step) {
    State &s = *(State *)step->state;
    const Layout l(step, s.sum, s.variant);
    s.params = {{},
                Output::of(s.sum.main),
                (s.sum.main.norm ? MomentTable::of_input : MomentTable::of_output)(step, s.sum.main),
                Divisor::of(s.variant.splits),
                Divisor::of(ci_ceil_div(s.sum.main.out_channels, TILES[s.variant.tile].n)),
                0,
                l.stages,
                s.params.eager,
                l.pairs};
    CI_TRY(ci_product_scaling(step, &s.sum.main, &s.params.output.scaling));
    return s.params.operands.prepare(step, s.sum, TILES[s.variant.tile].m, CI_EIGHT_ADJACENT, &s.params.output.shift);
}

template <class T, int I>
cinfer_status launch_tile(ci_step *step, const State &s, const ci_launch_shape &shape) {
    return with_index<NORMED + 1>(kind_of(s.sum, s.variant), [&]<int KIND>() {
        if constexpr (TILES[I].serves(sizeof(T), (Kind)KIND))
            return launch(step, multiply<T, TILES[I].m, TILES[I].n, (Kind)KIND>, shape, s.params);
        else
            return CINFER_ERROR_UNSUPPORTED; // never offered
    });
}

cinfer_status run(ci_step *step) {
    State &s = *(State *)step->state;
    CI_TRY(s.sum.patches.gather(step));
    const Layout l(step, s.sum, s.variant);
    ci_launch_shape shape = l.shape;
    // Larger clusters don't go where the most room is. A pair goes to two neighbouring multiprocessors, and single
    // blocks ahead of it have left no such two bare.
    const auto &ahead = step->context->latest_kernel;
    const bool spread = l.pairs && ahead.cluster < 2 && 2 * ahead.blocks > step->context->device.multiprocessors;
    if (!step->graph_to_update && shape.cluster <= 2)
        s.params.spacers = spread ? 0 : count_spacers(step, shape, l.resident) / shape.cluster;
    shape.grid.y += s.params.spacers, shape.spacers = s.params.spacers * shape.cluster;
    return with_wgmma_type(step, [&]<class T>() {
        return with_index<CI_COUNT(TILES)>(s.variant.tile, [&]<int I>() { return launch_tile<T, I>(step, s, shape); });
    });
}

} // namespace

extern "C" const ci_impl ci_product_latency = {"product_latency", CI_NATIVE, sizeof(State), propose, prepare, run};
