/* Matrix products in blocks: how they are cut for caches and threads, and how operands are made ready for a strip. */
#pragma once

#include "kernels/cpu/kernels.h"

/* `count` independent products of [rows, depth] by [depth, columns]. */
typedef struct {
    int64_t count, rows, depth, columns;
} ci_product_sizes;

/* Each product's rows are cut into bands, its columns into stacks of panels that fit the second-level cache, and the
 * rows of a band again into slices. A block is one slice by one stack, and blocks are numbered in that order. */
typedef struct {
    ci_product_sizes sizes;
    int64_t strips, panels, panel_width;
    int64_t bands, stacks, slices, count;
    int64_t across; /* threads that share a band */
    int64_t widest; /* columns in a stack, with padding */
} ci_blocks;

typedef struct {
    int64_t product, first_strip, end_strip, first_column, columns;
    int64_t stack; /* equal for blocks that share a right operand */
    bool followed; /* the thread goes on to the next stack */
} ci_block;

/* `left_floats` is what a row of the left operand adds to the memory that is read; less than the depth where windows
 * overlap. */
ci_blocks ci_blocks_of(const ci_step *step, ci_product_sizes sizes, int64_t left_floats);
ci_block ci_block_at(const ci_blocks *blocks, int64_t index);
/* Calls the task for each block. */
void ci_for_blocks(const ci_step *step, const ci_blocks *blocks,
                   void (*task)(void *argument, int64_t index, int thread), void *argument);

/* Strips are nearly equal, since one of a single row takes almost as long as a full one. Sets strip->rows. */
static inline int64_t ci_strip_start(const ci_blocks *blocks, int64_t index, ci_strip *strip) {
    const int64_t least = blocks->sizes.rows / blocks->strips, longer = blocks->sizes.rows % blocks->strips;
    strip->rows = (int)least + (index < longer);
    return index * least + ci_min(index, longer);
}

/* A matrix with any strides. */
typedef struct {
    const float *data;
    int64_t rows, columns, row_step, column_step;
} ci_matrix;

static inline int64_t ci_packed_floats(const ci_kernels *kernels, int64_t depth, int64_t columns) {
    return depth * ci_round_up(columns, kernels->lanes);
}

/* The width of the panel that starts at `column`. */
static inline int64_t ci_panel_width(const ci_kernels *kernels, int64_t columns, int64_t column) {
    return columns - column > kernels->lanes ? 2 * kernels->lanes : kernels->lanes;
}

/* Writes the matrix times `scale` as a strip's right operand. */
void ci_pack_right(const ci_kernels *kernels, float *packed, ci_matrix matrix, float scale);
/* Points to each row, or to a copy in `spare` if its values are not adjacent. */
void ci_point_left(const float *pointers[CI_MAX_STRIP_ROWS], ci_matrix matrix, float *spare);

/* A thread's scratch, for a layer that packs an operand as it runs and keeps it from one block to the next. */
typedef struct {
    int64_t holds; /* the operand's number, or -1 */
    _Alignas(64) float floats[];
} ci_workspace;
#define CI_WORKSPACE_HEAD ((int64_t)(sizeof(ci_workspace) / sizeof(float)))
void ci_empty_workspaces(const ci_step *step);
