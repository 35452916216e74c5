/* Chooses how to cut up a block: tries every tiling that fits, and estimates its time. */
#include "kernels/product/sm80/block.h"

/* The size of the fewest equal parts, each at most `most`. */
static int balanced(int total, int most) { return (int)ci_ceil_div(total, ci_ceil_div(total, most)); }

/* The bytes of a plane, padded so that neighbouring threads reach 2^log_lanes planes without a bank conflict. */
static int plane_bytes(int slots, int log_lanes) {
    return ((int)ci_round_up(slots, 8) + (8 >> log_lanes)) * CI_SLOT_BYTES;
}

static int log_lanes_for(int groups) { return groups == 1 ? 1 : groups % 4 ? 2 : 3; }

/* Gives the offset of a new region of shared memory. */
static int reserve(ci_tiling *t, int64_t bytes) {
    const int at = t->shared_bytes;
    t->shared_bytes = (int)ci_min(at + ci_round_up(bytes, 128), 1 << 30);
    return at;
}

/* Deals `groups` projected groups to the warps, and reserves the inbox. False if they don't fit in registers. */
static bool place_sums(ci_tiling *t, int groups) {
    t->sums = (int)ci_ceil_div(groups, CI_BLOCK_WARPS / t->patches);
    if (t->split > 1)
        t->inbox_at =
            reserve(t, CI_INBOX_HEAD + ci_round_up((int64_t)groups * t->patches * 4, t->split) * CI_INBOX_ROW);
    return t->sums <= CI_MOST_SUMS;
}

/* The most input pixels that a tile reads. */
static int window_pixels(const ci_product *f, const ci_tiling *t) {
    return (int)(ci_min((t->tile_h - 1) * f->stride_h + f->kernel_h, f->in_h) *
                 ci_min((t->tile_w - 1) * f->stride_w + f->kernel_w, f->in_w));
}

static bool lay_out(const ci_block *b, const ci_block_records *records, ci_tiling *t) {
    const ci_product *f = &b->filter;
    const int stride = f->stride_h, buffers = t->share > t->chunk ? 2 : 1;
    const int in_groups = b->expands ? ci_groups(b->expand.in_channels) : 0;
    const int rows = (int)ci_ceil_div((int64_t)2 * t->patches, 1 << t->log_columns) * 2;
    const int line = t->tile_w + (f->kernel_w - 1) / stride, lines = ((rows - 1) * stride + f->kernel_h) * stride;
    t->log_lanes = log_lanes_for(b->expands ? in_groups : t->chunk);
    t->line = line * CI_SLOT_BYTES;
    t->in_plane = plane_bytes((int)ci_round_up(window_pixels(f, t), CI_PATCH), t->log_lanes);
    /* The spare patch is also what the strips read where they overhang the tile. */
    t->wide_plane = plane_bytes(lines * line + CI_PATCH, t->log_lanes);
    t->out_plane = plane_bytes(t->patches * CI_PATCH, 2);
    t->wide_turn = b->expands || buffers == 1 ? 0 : 2 * t->chunk * t->wide_plane;
    t->weights_turn = t->chunk * (records->expand + records->filter + records->project);

    t->shared_bytes = CI_SHARED_HEAD + t->patches * CI_PATCH * 8; /* with a table of the output pixels */
    t->sources_at = reserve(t, ci_round_up(window_pixels(f, t), CI_PATCH) * 8);
    t->in_at = reserve(t, (int64_t)2 * in_groups * t->in_plane);
    t->wide_at = reserve(t, (int64_t)2 * t->chunk * t->wide_plane + t->wide_turn);
    t->out_at = reserve(t, (int64_t)2 * t->chunk * t->out_plane);
    t->weights_at = reserve(t, (int64_t)buffers * t->weights_turn);
    return b->tail != CI_TAIL_PROJECT || place_sums(t, ci_groups(b->project.out_channels));
}

/* ---------------------------------------------------------------- estimates */

/* One thread block's clocks: those for which it occupies its multiprocessor's busiest unit (mostly shared memory), and
 * those that it would take on units that never made it wait. */
typedef struct {
    double work, latency;
} clocks;

/* The numbers are a least-squares fit to the times that `--tune` measured on an H100. An item is one group of one
 * patch, and a round gives each warp an item. */
#define WORK_BLOCK 1000.0
#define WORK_FETCH 2.2         /* for one group of one pixel */
#define WORK_EXPAND 17.3       /* for an item */
#define WORK_EXPAND_GROUP 12.7 /* and for each input group of it */
#define WORK_FILTER_LOAD 0.94  /* for each of an item's loads */
#define WORK_ACTIVATION 10.4   /* for an item, if it is more than a clamp */
#define WORK_PROJECT_WARP 5.0  /* for each warp that reads an item */
#define WORK_PROJECT_GROUP 6.2 /* and for each group that the item adds to */
#define WORK_EXCHANGE 165.0    /* for a projected item, in a cluster */
#define WORK_GATED_PIXEL 2.1   /* for one input group of one pixel */
#define WORK_GATED_GROUP 0.85  /* and for each group that it adds to */

#define LATENCY_CHUNK 1080.0
#define LATENCY_EXPAND 290.0        /* for a round */
#define LATENCY_EXPAND_GROUP 31.0   /* and for each input group in it */
#define LATENCY_FILTER 730.0        /* for a round */
#define LATENCY_FILTER_LOAD 3.75    /* and for each load in it */
#define LATENCY_WRITE 305.0         /* for a chunk */
#define LATENCY_PROJECT_GROUP 133.0 /* for each input group */
#define LATENCY_EXCHANGE 390.0      /* once, in a cluster */
#define LATENCY_GATED_BLOCK 1260.0
#define LATENCY_GATED_CHUNK 570.0

#define FITTED_CLOCKS 1750.0 /* in a microsecond */
#define CLUSTER_USE 0.91     /* the share of the multiprocessors that wide clusters can fill */
#define CROWDING 0.34        /* of spare room: blocks that start under the kernel before are spread unevenly */
#define PARTIAL_WAVE 0.26    /* of a last wave's idle part */
#define MEMORY_USE 0.735     /* of the bandwidth */
#define EXTRA_SLICE 0.59     /* of a gated product's bytes, which each further slice moves again */
#define NOT_HIDDEN 0.29      /* of the shorter of two times that overlap */

#define START 0.25     /* microseconds, as are the rest */
#define LONE_START 1.0 /* where a block has no room beside the kernel before */
#define SQUEEZE_START 2.8
#define SQUEEZE_FRAGMENT 0.0023
#define SQUEEZE_IMAGE 0.027

static double rounds(int items) { return (double)ci_ceil_div(items, CI_BLOCK_WARPS); }

static double activation_work(const ci_product *p) { return p->activation.function <= CI_CLIP ? 0 : WORK_ACTIVATION; }

static void add_projection(clocks *c, const ci_tiling *t, int groups) {
    c->work += t->patches * t->share *
               (WORK_PROJECT_WARP * (double)ci_ceil_div(groups, t->sums) + WORK_PROJECT_GROUP * groups);
    c->latency += LATENCY_PROJECT_GROUP * t->share;
    if (t->split > 1)
        c->latency += LATENCY_EXCHANGE, c->work += WORK_EXCHANGE * groups * t->patches;
}

static double microseconds(const ci_device *device, const ci_tiling *t, clocks c, double blocks, double bytes) {
    const double units = device->multiprocessors * (t->sums && t->split > 2 ? CLUSTER_USE : 1);
    const double each = ceil(blocks / units);
    const double room = (double)ci_min(ci_max(device->multiprocessor_shared_bytes / (t->shared_bytes + 1024), 1),
                                       ci_block_residents(t->sums));
    const double residents = fmin(each, room), waves = each / residents;
    const double crowd = residents + CROWDING * (room - residents) * fmin(blocks / units, 1);
    const double busy = (waves + PARTIAL_WAVE * (ceil(waves) - waves)) * hypot(c.latency, crowd * c.work) /
                        FITTED_CLOCKS * ci_clock_slowness(device);
    const double memory = bytes / (MEMORY_USE * device->rates.bytes);
    const double start = room == 1 && blocks > units / 2 ? LONE_START : START;
    return start + fmax(busy, memory) + NOT_HIDDEN * fmin(busy, memory);
}

static double squeeze_cost(const ci_block *b) {
    const ci_product *p = &b->squeeze.reduce;
    return SQUEEZE_START + SQUEEZE_FRAGMENT * ci_groups(p->in_channels) * ci_groups(p->out_channels) +
           SQUEEZE_IMAGE * b->filter.batch;
}

static double block_cost(const ci_device *device, const ci_block *b, const ci_tiling *t, double bytes) {
    const ci_product *f = &b->filter;
    const int turns = (int)ci_ceil_div(t->share, t->chunk), pixels = window_pixels(f, t);
    const int rows = f->kernel_h + f->stride_h, row_pairs = (rows + 1) / 2;
    /* Wavefronts of shared memory for an item: an ldmatrix of four matrices, or a fragment, takes four. */
    const double loads = ci_product_is_depthwise(f) ? 4 * rows * (f->kernel_w - 1) + 8 * row_pairs
                                                    : ci_filter_span(f) * (36 + 12 * rows);
    clocks c = {WORK_BLOCK + t->patches * t->share * (WORK_FILTER_LOAD * loads + activation_work(f)),
                turns *
                    (LATENCY_CHUNK + rounds(t->patches * t->chunk) * (LATENCY_FILTER + LATENCY_FILTER_LOAD * loads))};
    if (b->expands) {
        const int depth = ci_groups(b->expand.in_channels), patches = (int)ci_ceil_div(pixels, CI_PATCH);
        c.work += patches * t->share * (WORK_EXPAND_GROUP * depth + WORK_EXPAND + activation_work(&b->expand)) +
                  WORK_FETCH * pixels * depth;
        c.latency += turns * rounds(patches * t->chunk) * (LATENCY_EXPAND + LATENCY_EXPAND_GROUP * depth);
    } else {
        c.work += WORK_FETCH * pixels * t->share;
    }
    if (b->tail == CI_TAIL_PROJECT)
        add_projection(&c, t, ci_groups(b->project.out_channels));
    else
        c.latency += LATENCY_WRITE * turns;
    const int64_t tiles = f->batch * ci_ceil_div(f->out_h, t->tile_h) * ci_ceil_div(f->out_w, t->tile_w);
    return microseconds(device, t, c, (double)(tiles * t->split), bytes) +
           (b->tail == CI_TAIL_SQUEEZE ? squeeze_cost(b) : 0);
}

static double gated_cost(const ci_device *device, const ci_product *p, const ci_tiling *t, double bytes) {
    const int64_t pixels = (int64_t)p->out_h * p->out_w, tiles = p->batch * ci_ceil_div(pixels, t->tile_w);
    const double slices = (double)ci_ceil_div(ci_groups(p->out_channels), t->slice);
    clocks c = {t->share * (WORK_GATED_PIXEL * (double)ci_min(t->tile_w, pixels) + WORK_GATED_GROUP * t->slice),
                LATENCY_GATED_BLOCK + LATENCY_GATED_CHUNK * (double)ci_ceil_div(t->share, t->chunk)};
    add_projection(&c, t, t->slice);
    return microseconds(device, t, c, (double)(tiles * t->split) * slices, bytes * (1 + EXTRA_SLICE * (slices - 1)));
}

/* ---------------------------------------------------------------- the search */

/* Keeps the `most` cheapest tilings, in order. */
static void consider(ci_tilings *best, int most, const ci_tiling *t) {
    int at = best->count;
    if (best->count < most)
        best->count++;
    for (; at > 0 && t->cost < best->at[at - 1].cost; at--)
        if (at < most)
            best->at[at] = best->at[at - 1];
    if (at < most)
        best->at[at] = *t;
}

typedef struct {
    const ci_device *device;
    const ci_block *block; /* one of these two */
    const ci_gated *gated;
    ci_block_records records;
    int groups, span, most_split;
    double bytes;
} search;

static bool lay_out_gated(ci_tiling *t) {
    const int buffers = t->share > t->chunk ? 2 : 1;
    t->log_lanes = log_lanes_for(t->chunk);
    t->out_plane = plane_bytes(t->patches * CI_PATCH, t->log_lanes);
    t->wide_turn = 2 * t->chunk * t->out_plane;
    t->weights_turn = t->chunk * t->slice * CI_FRAGMENT_BYTES;
    t->shared_bytes = CI_SHARED_HEAD;
    t->in_at = reserve(t, (int64_t)t->share * CI_GROUP * 2); /* the gate */
    t->out_at = reserve(t, (int64_t)buffers * t->wide_turn);
    t->weights_at = reserve(t, (int64_t)buffers * t->weights_turn);
    return place_sums(t, t->slice);
}

/* Tries the ways to divide the channels for one tile. Only the best few go on, so that the tiles offered differ. */
static void try_channels(const search *s, ci_tiling t, ci_tilings *best) {
    const int runs = s->groups / s->span;
    ci_tilings own = {0};
    t.share = 0;
    for (int split = 1; split <= s->most_split && t.share != s->span; split += 1 + split / 6 + split / 8) {
        const int share = (int)ci_ceil_div(runs, split);
        if (share * s->span == t.share)
            continue;
        t.share = share * s->span, t.split = (int)ci_ceil_div(runs, share), t.chunk = 0;
        for (int most = 1; most <= 18 && t.chunk != t.share; most += 1 + most / 4) {
            if (balanced(share, most) * s->span == t.chunk)
                continue;
            t.chunk = balanced(share, most) * s->span;
            if (!(s->block ? lay_out(s->block, &s->records, &t) : lay_out_gated(&t)) ||
                t.shared_bytes > s->device->shared_bytes)
                break;
            t.cost = s->block ? block_cost(s->device, s->block, &t, s->bytes)
                              : gated_cost(s->device, &s->gated->project, &t, s->bytes);
            consider(&own, 4, &t);
        }
    }
    for (int i = 0; i < own.count; i++)
        consider(best, CI_MOST_TILINGS, &own.at[i]);
}

static search start_search(const ci_step *step, bool projects) {
    const ci_device *device = &step->context->device;
    return (search){.device = device,
                    .span = 1,
                    .most_split = projects ? (int)ci_min(device->most_cluster, CI_MOST_SPLIT) : INT32_MAX / 2,
                    .bytes = ci_step_bytes(step)};
}

void ci_block_tilings(const ci_step *step, const ci_block *block, ci_tilings *best) {
    const ci_product *f = &block->filter;
    search s = start_search(step, block->tail == CI_TAIL_PROJECT);
    s.block = block, s.records = ci_block_records_of(block);
    s.groups = ci_filter_groups(f), s.span = ci_filter_span(f);
    best->count = 0;
    for (int log_columns = 0; log_columns <= 2; log_columns++) {
        ci_tiling t = {.tile_w = balanced(f->out_w, 8 << log_columns), .log_columns = log_columns};
        if (log_columns && t.tile_w <= 4 << log_columns)
            continue;
        for (int rows = 2; rows << log_columns <= 4 * CI_BLOCK_WARPS; rows += 2) {
            if (balanced(f->out_h, rows) == t.tile_h)
                continue;
            t.tile_h = balanced(f->out_h, rows);
            t.patches = ((((t.tile_h + 1) / 2) << log_columns) + 1) / 2;
            try_channels(&s, t, best);
        }
    }
}

void ci_gated_tilings(const ci_step *step, const ci_gated *gated, ci_tilings *best) {
    const ci_product *p = &gated->project;
    const int patches = (int)ci_ceil_div((int64_t)p->out_h * p->out_w, CI_PATCH), outs = ci_groups(p->out_channels);
    search s = start_search(step, true);
    s.gated = gated, s.groups = ci_groups(p->in_channels);
    best->count = 0;
    for (ci_tiling t = {.tile_h = 1, .patches = 1}; t.patches <= CI_BLOCK_WARPS; t.patches++) {
        if (balanced(patches, t.patches) != t.patches)
            continue;
        t.tile_w = t.patches * CI_PATCH, t.slice = 0;
        for (int most = 2; most <= CI_BLOCK_WARPS * CI_MOST_SUMS; most += 1 + most / 4)
            if (balanced(outs, most) != t.slice) {
                t.slice = balanced(outs, most);
                try_channels(&s, t, best);
            }
    }
}
