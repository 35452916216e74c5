/* The blocks of mobile networks, in 16 bits on tensor cores:
 *
 *     [expand 1x1] -> filter -> [project 1x1, residual]     or     [expand 1x1] -> filter -> squeeze
 *
 * The filter is a depthwise or grouped convolution; only a depthwise one of 3 or 5 is projected. One kernel runs the
 * whole chain for a tile of pixels, a chunk of channels at a time, so the wide tensors between its stages stay in
 * shared memory. A squeeze (the mean of each channel and two products, which give the gate of squeeze-and-excite) takes
 * a second kernel. */
#pragma once

#include "kernels/product/product.h"

CI_C_BEGIN

/* Channels come in groups, and pixels in patches: one warp works on one group of one patch at a time. In shared
 * memory a group is two planes, in which a pixel has a slot of 8 channels. */
enum {
    CI_GROUP = 16,
    CI_PATCH = 32,
    CI_SLOT_BYTES = 16,
    CI_FRAGMENT_BYTES = 512, /* the weights between two groups, in the order of mma's registers */
    CI_SHIFT_BYTES = 64,     /* one group's */
    CI_BLOCK_WARPS = 8,
    CI_SHARED_HEAD = 128,
    CI_INBOX_HEAD = 128,
    CI_INBOX_ROW = 512,
    CI_MOST_SUMS = 3, /* groups of projected channels that one warp can hold */
    CI_MOST_SPLIT = 8 /* blocks in a cluster */
};

typedef enum { CI_TAIL_NONE, CI_TAIL_PROJECT, CI_TAIL_SQUEEZE } ci_block_tail;

typedef struct {
    ci_product reduce, restore; /* restore's output is the gate */
} ci_squeeze;

typedef struct {
    bool expands;
    ci_block_tail tail;
    ci_product expand, filter, project;
    ci_squeeze squeeze;
} ci_block;

/* project(image * gate), where the gate has one value for each image and channel. */
typedef struct {
    ci_pixels image, gate;
    ci_product project;
} ci_gated;

/* How a block is cut up. A patch of the filter's output is two strips of 8 x 2 pixels. */
typedef struct {
    int tile_h, tile_w; /* output pixels */
    int log_columns;    /* a row of the tile has 2^log_columns strips */
    int patches;
    int share, chunk; /* filter groups for one thread block, and for one turn of its loop */
    int split;        /* thread blocks for one tile; they form a cluster if they project */
    int slice;        /* for a gated product: output groups for one thread block */
    int sums;         /* projected groups for one warp */
    int log_lanes;    /* 2^log_lanes threads load one input pixel */

    /* Shared memory, in bytes. The filter's input has `stride` lines for each row: its even and odd columns. */
    int line, in_plane, wide_plane, out_plane;
    int sources_at, in_at, wide_at, out_at, weights_at, inbox_at;
    int wide_turn, weights_turn; /* the distance between two buffers that take turns */
    int shared_bytes;

    double cost;
} ci_tiling;

/* Bytes of packed weights for one of the filter's groups; 0 for an absent stage. */
typedef struct {
    int expand, filter, project;
} ci_block_records;

/* Calls `offer` with the step covering each block that starts at step->node. */
void ci_block_match(ci_step *step, ci_block *block, void (*offer)(ci_step *step));
/* Covers a multiplication before step->node, and the projection from there on. */
bool ci_gated_match(ci_step *step, ci_gated *gated);

/* The few tilings most likely to be fastest. */
#define CI_MOST_TILINGS 16
typedef struct {
    int count;
    ci_tiling at[CI_MOST_TILINGS];
} ci_tilings;
void ci_block_tilings(const ci_step *step, const ci_block *block, ci_tilings *best);
void ci_gated_tilings(const ci_step *step, const ci_gated *gated, ci_tilings *best);

/* Packed weights. Both orders hold one fragment for each pair of an input and an output group.
 * - By output: for each output group, its fragments and then its shift; then zeros, up to `groups` groups.
 * - By input: for each input group, its fragments. Their columns are ordered so that mma leaves each thread with four
 *   adjacent channels.
 * - A grouped filter is packed by output, with [span][taps] fragments. A depthwise one has, for each group, its
 *   weights as [taps / 8][channel][8] and then its shift. */
cinfer_status ci_pack_by_output(ci_step *step, const ci_product *product, int groups, const char **weights);
cinfer_status ci_pack_by_input(ci_step *step, const ci_product *product, const char **weights);
cinfer_status ci_pack_filter(ci_step *step, const ci_product *filter, const char **weights);
ci_block_records ci_block_records_of(const ci_block *block);

/* Input groups that one output group of a filter reads; runs of that many groups are independent. */
int ci_filter_span(const ci_product *filter);
/* Its groups, in whole runs. */
int ci_filter_groups(const ci_product *filter);

CI_C_END

/* Blocks that a multiprocessor's registers can hold. */
#define ci_block_residents(sums) ((sums) > 1 ? 2 : 3)

CI_INLINE int ci_groups(int channels) { return (channels + CI_GROUP - 1) / CI_GROUP; }
CI_INLINE int ci_record_bytes(int fragments) { return fragments * CI_FRAGMENT_BYTES + CI_SHIFT_BYTES; }

/* A square window of 3, 5 or 7 with a stride of 1 or 2. */
CI_INLINE bool ci_is_common_window(const ci_product *p) {
    return p->kernel_h == p->kernel_w && (p->kernel_h == 3 || p->kernel_h == 5 || p->kernel_h == 7) &&
           p->stride_h == p->stride_w && p->stride_h <= 2 && p->dilation_h == 1 && p->dilation_w == 1;
}
