// The host side of mma.cuh.
#include "kernels/product/any/patches.cuh"
#include "kernels/product/sm80/mma.cuh"

using namespace mma_product;

namespace {

struct Variant {
    int tile, splits; // the latter are blocks that share a sum
    bool plain;       // floats are multiplied on plain cores
    double cost;
};

struct State {
    Params params;
    ci_product main, shortcut; // shortcut.head may be null
    Patches patches;           // if it has a source, `main` is a pointwise product over the patches
    Variant variant;
};

int lanes_of(const ci_product &p) { return ci_dtype_lanes(ci_product_weight_type(&p)); }
int steps_of(const State &s) {
    return ci_product_steps(&s.main, lanes_of(s.main)) + ci_product_steps(&s.shortcut, lanes_of(s.main));
}

bool is_padded(const ci_product &p) {
    const auto leaves = [](int pad, int out, int stride, int kernel, int dilation, int in) {
        return pad || (out - 1) * (int64_t)stride + (kernel - 1) * (int64_t)dilation >= in;
    };
    return leaves(p.pad_top, p.out_h, p.stride_h, p.kernel_h, p.dilation_h, p.in_h) ||
           leaves(p.pad_left, p.out_w, p.stride_w, p.kernel_w, p.dilation_w, p.in_w);
}

// Pieces are counted in 32 bits. A group's input starts on a piece, and its output on a lane's eight channels.
bool suits(const ci_product &p) {
    const int group_in = p.in_channels / p.groups, group_out = p.out_channels / p.groups;
    return (p.groups == 1 || (group_in % lanes_of(p) == 0 && group_out % 8 == 0)) &&
           (!is_padded(p) || p.kernel_h + p.kernel_w < 32) &&
           (double)group_in * p.kernel_h * p.kernel_w < CI_MAX_PIXELS && p.out_channels < 1 << 22 &&
           (double)p.batch * p.in_h * p.in_w * (double)p.input.pitch / lanes_of(p) < INT32_MAX;
}

bool suits_persistent(const State &s, const Tile &tile) {
    const ci_product &p = s.main;
    return ci_product_is_pointwise(&p) && p.groups == 1 && !s.shortcut.head && p.in_channels % (8 * lanes_of(p)) == 0 &&
           ci_product_pixels(&p) >= tile.m;
}

int resident_blocks(const ci_device &device, const Tile &tile) {
    return (int)ci_min(device.multiprocessor_shared_bytes / (tile.stages * tile.stage_bytes()), tile.blocks);
}

Source source_of(const ci_product &p, const void *data) {
    const int lanes = lanes_of(p), group_in = p.in_channels / p.groups, tap_pieces = (int)ci_ceil_div(group_in, lanes);
    return {(const uint4 *)data,
            p.in_h,
            p.in_w,
            (int)(p.input.pitch / lanes),
            tap_pieces,
            p.stride_h,
            p.stride_w,
            p.pad_top,
            p.pad_left,
            p.kernel_h,
            Divisor::of(p.kernel_w),
            Divisor::of(p.dilation_h),
            Divisor::of(p.dilation_w),
            Divisor::of(tap_pieces),
            ((group_in - 1) % lanes + 1) * 16 / lanes,
            is_padded(p)};
}

struct Layout {
    int64_t tiles;
    int part_steps, ring_bytes;
    size_t partial_bytes;
    ci_launch_shape shape;

    Layout(const ci_step *step, const State &s, const Variant &v) {
        const Tile &tile = TILES[v.tile];
        const ci_product &p = s.main;
        tiles = ci_ceil_div(ci_product_pixels(&p), tile.m) * p.groups * ci_ceil_div(p.out_channels / p.groups, tile.n);
        part_steps = (int)ci_ceil_div(steps_of(s), tile.teams * v.splits);
        // A short sum needs few stages, but a ring also passes its team's sums on.
        const int64_t least = tile.teams > 1 ? ci_ceil_div(4 * tile.m * tile.n, tile.stage_bytes()) : 1;
        ring_bytes =
            (int)ci_min(ci_max(part_steps, least), tile.stages_on(step->context->device.arch)) * tile.stage_bytes();
        partial_bytes =
            v.splits > 1 ? v.splits * ci_product_pixels(&p) * ci_round_up(p.out_channels, 8) * sizeof(float) : 0;
        shape = {dim3((unsigned)tiles, v.splits), tile.teams * tile.team_threads(), tile.teams * ring_bytes};
        if (const ci_device &device = step->context->device; tile.persistent) {
            shape.grid.x = (unsigned)ci_min(tiles, resident_blocks(device, tile) * device.multiprocessors);
            shape.shared_bytes = tile.stages * tile.stage_bytes();
        }
    }
};

// Infinite for a variant that makes no sense.
double estimate(ci_step *step, const State &s, const Variant &v) {
    const ci_device &device = step->context->device;
    const ci_precision precision = ci_arithmetic_of(step->node);
    const Tile &tile = TILES[v.tile];
    const Layout l(step, s, v);
    const int group_out = s.main.out_channels / s.main.groups, parts = tile.teams * v.splits;
    const Types type = v.plain                              ? PLAIN
                       : precision == CI_INT8               ? BYTES
                       : step->node->tensor.dtype == CI_F32 ? WORDS
                                                            : PAIRS;
    const bool last_resort = type == BYTES && tile.n == 32; // no plainer kernel takes 8 bits
    if (!(tile.types & type) || !tile.runs_on(device.arch) || l.shape.shared_bytes > device.shared_bytes ||
        l.tiles > INT32_MAX || (s.main.norm && (v.splits > 1 || tile.is_crowded_on(device.arch))) ||
        (tile.persistent && (!suits_persistent(s, tile) || v.splits > 1 || l.tiles <= l.shape.grid.x)) ||
        (tile.n > 32 && tile.n >= 2 * group_out) ||
        (tile.teams == 1 && !last_resort && tile.m >= 2 * ci_max(ci_product_pixels(&s.main), 64)) ||
        (parts > 1 && (parts > steps_of(s) || l.tiles * v.splits > 8 * device.multiprocessors)))
        return INFINITY;
    const double flops = v.plain ? device.rates.flops[CI_FP32]
                                 : device.rates.mma_flops / (type == BYTES          ? 0.5
                                                             : type == PAIRS        ? 1
                                                             : precision == CI_TF32 ? 2
                                                                                    : 6);
    const int by_registers =
        tile.blocks_on(device.arch) * (tile.m * tile.n <= 32 * tile.team_threads() && !v.plain ? 2 : 1);
    const int warp_rows = tile.m * tile.warps_across + tile.n * tile.warps_down; // that the warps read in a step
    double *work = describe_tile(step, s.main, tile.m, tile.n, flops);
    work[CI_WORK_MATH] *= tile.teams, work[CI_WORK_LOADS] *= tile.teams;
    work[CI_WORK_OWN] = tile.teams * transfer_time(step, warp_rows * CI_ROW_BYTES) / 2;
    work[CI_WORK_BLOCKS] = (double)l.tiles * v.splits / device.multiprocessors;
    work[CI_WORK_RESIDENT] = (double)ci_min(device.multiprocessor_shared_bytes / l.shape.shared_bytes, by_registers);
    work[CI_WORK_STEPS] = l.part_steps, work[CI_WORK_STAGES] = tile.stages_on(device.arch),
    work[CI_WORK_SPLITS] = v.splits;
    work[CI_WORK_OTHER_TIME] =
        s.patches.cost(step) + measuring_cost(step, s.main) + (double)l.partial_bytes / device.rates.bytes;
    if (constexpr double LEANER = 0.85; tile.persistent)
        work[CI_WORK_MATH] *= LEANER, work[CI_WORK_LOADS] *= LEANER;
    return ci_estimate(&ci_mma_cost, work);
}

// Offers the few variants that promise most: each tile whole, and split far enough to fill the GPU once or twice.
void offer_best(ci_step *step, State &s) {
    const ci_device &device = step->context->device;
    const bool floats = step->node->tensor.dtype == CI_F32;
    Variant all[6 * CI_COUNT(TILES)], *end = all;
    for (bool plain : {false, true})
        for (int tile = 0; (plain ? floats : !floats || device.arch >= 80) && tile < CI_COUNT(TILES); tile++) {
            const int64_t tiles = Layout(step, s, {tile, 1}).tiles,
                          most = ci_min(steps_of(s) / (3 * TILES[tile].teams), 32);
            for (int fill = 0, previous = 0; fill <= 2; fill++) {
                const int splits = (int)ci_max(ci_min(fill * device.multiprocessors / tiles, most), 1);
                if (splits > previous)
                    *end++ = {tile, previous = splits, plain, estimate(step, s, {tile, splits, plain})};
            }
        }
    // Where Hopper's kernels compete, these seldom win. One variant on plain cores keeps that kernel under test.
    const int count = device.hopper && step->node->precision != CI_FP32 ? 3 : 12;
    bool had_plain = step->node->precision != CI_FP32;
    for (int i = 0; i < count + !had_plain; i++) {
        Variant *best = nullptr;
        for (Variant *v = all; v < end; v++)
            if (v->cost < (best ? best->cost : INFINITY) && (i < count || v->plain))
                best = v;
        if (!best)
            return;
        const Tile &tile = TILES[(s.variant = *best).tile];
        step->scratch_bytes = s.main.norm ? moment_bytes(step, s.main)
                                          : ci_round_up(s.patches.bytes(), 256) + Layout(step, s, *best).partial_bytes;
        offer_moments(step, s.main,
                      best->splits > 1 || tile.is_crowded_on(device.arch)
                          ? 0
                          : ci_ceil_div(s.main.out_channels, tile.n / tile.warps_across));
        ci_offer_variant(step, estimate(step, s, *best), "%dx%dx%d warps %d split %dx%d%s%s", tile.m, tile.n,
                         tile.stages, tile.team_threads() / 32, tile.teams, best->splits,
                         best->plain       ? " plain"
                         : tile.persistent ? " stays"
                                           : "",
                         step->needs_moments ? " fed" : "");
        had_plain |= best->plain;
        best->cost = INFINITY;
    }
}

void propose(ci_step *step) {
    State &s = *(State *)step->state;
    if (step->node->tensor.dtype != CI_F32 && !multiplies_16_bits(step))
        return;
    if (!ci_product_match(step, step->node,
                          CI_TAKE_ALL | (ci_arithmetic_of(step->node) == CI_INT8 ? CI_TAKE_8_BITS : 0), &s.main))
        return;
    ci_product_trim(&s.main);
    s.patches.match(step, s.main);
    if (!suits(s.main))
        return;
    offer_best(step, s);
    if (!s.patches.source && ci_product_match_shortcut(step, &s.main, &s.shortcut)
            ? suits(s.shortcut)
            : ci_product_match_norm(step, &s.main) && suits(s.main))
        offer_best(step, s);
    if (suits(s.main) && expect_moments(step, s.main))
        offer_best(step, s);
}

cinfer_status prepare(ci_step *step) {
    State &s = *(State *)step->state;
    const ci_product &p = s.main;
    const Layout l(step, s, s.variant);
    s.params = {.sources = {source_of(p, s.patches.source ? step->scratch : ci_pixels_data(p.input))},
                .output = Output::of(p),
                .step_bytes = (int64_t)p.groups * ci_padded_filters(&p) * CI_ROW_BYTES,
                .partials = l.partial_bytes ? (float *)((char *)step->scratch + step->scratch_bytes - l.partial_bytes)
                                            : nullptr,
                .group_out = p.out_channels / p.groups,
                .group_rows = ci_padded_filters(&p),
                .shortcut_step = s.shortcut.head ? ci_product_steps(&p, lanes_of(p)) : INT32_MAX,
                .steps = steps_of(s),
                .part_steps = l.part_steps,
                .ring_bytes = l.ring_bytes,
                .schedule = Schedule::of(step, l.tiles),
                .out_w = Divisor::of(p.out_w),
                .out_h = Divisor::of(p.out_h),
                .columns = Divisor::of(ci_ceil_div(p.out_channels / p.groups, TILES[s.variant.tile].n)),
                .groups = Divisor::of(p.groups)};
    s.params.ragged = !ci_product_is_quantized(&p) && // any integer times a weight of 0 is 0
                      (p.in_channels % lanes_of(p) || (s.shortcut.head && s.shortcut.in_channels % lanes_of(p)));
    s.params.input_moments = MomentTable::of_input(step, p), s.params.output_moments = MomentTable::of_output(step, p);
    s.params.prefetching_blocks = (int)ci_min(l.tiles, step->context->device.multiprocessors);
    if (s.shortcut.head)
        s.params.sources[1] = source_of(s.shortcut, ci_pixels_data(s.shortcut.input));
    const ci_step_packing packing = {s.patches.source ? &s.patches.p : &p, &s.shortcut,
                                     s.patches.source ? 1 : lanes_of(p), CI_EIGHT_ADJACENT};
    CI_TRY(ci_pack_steps(step, &packing, &s.params.weights));
    CI_TRY(ci_product_scaling(step, &p, &s.params.output.scaling));
    return ci_product_joint_shift(step, &p, &s.shortcut, &s.params.output.shift);
}

cinfer_status run(ci_step *step) {
    constexpr int SHARE_OF_L2 = 5;
    State &s = *(State *)step->state;
    s.params.next_bytes = (int)ci_min(ci_upcoming_constant(step, (const void **)&s.params.next_weights),
                                      step->context->device.l2_bytes / SHARE_OF_L2);
    const auto enqueue_as = [&]<class T>() {
        return enqueue<T>(step, s.variant.tile, Layout(step, s, s.variant).shape, s.params);
    };
    CI_TRY(s.patches.gather(step));
    CI_TRY(measure_moments(step, s.main));
    if (ci_product_is_quantized(&s.main))
        return with_type<q8, qu8>(ci_product_input_type(&s.main), enqueue_as);
    return s.variant.plain ? with_type<float>(step->node->tensor.dtype, enqueue_as)
                           : with_type<half, bfloat, tfloat, split_float>(step->node->precision, enqueue_as);
}

} // namespace

extern "C" const ci_impl ci_product_mma = {"product_mma", CI_NATIVE, sizeof(State), propose, prepare, run};
