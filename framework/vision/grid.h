/* An output that covers the input as a grid of cells, and how the image's pixels read it. */
#pragma once

#include "vision/results.h"

#include <math.h>

CI_C_BEGIN

typedef struct {
    const float *values;
    int size[2]; /* height and width */
    int channels;
    int64_t step[2], channel_step;
} ci_grid;

/* A row of [height, width], or with channels before or after those. */
ci_grid ci_grid_of(const ci_row *row, bool channels_last);
/* Likewise, for a row that may have any shape. The channels come first, unless only the reverse fits. */
cinfer_status ci_find_grid(const ci_row *row, ci_grid *grid);

/* The cells that a pixel reads along one axis: none if the recipe cropped it away. */
typedef struct {
    int count;
    int cells[4];
    float weights[4];
} ci_blend;

/* Those of each row, and of each column, of the image at `size`. As in PyTorch's `interpolate`. */
cinfer_status ci_blends_of(const ci_placement *placement, const ci_grid *grid, ci_enlarge enlarge, const int size[2],
                           ci_pool *pool, const ci_blend *blends[2]);
/* The same, with the columns' right after the rows'. */
void ci_blends_write(const ci_placement *placement, const ci_grid *grid, ci_enlarge enlarge, const int size[2],
                     ci_blend *blends);

/* How a segmenter's values become a class. */
typedef struct {
    int first_class; /* that of channel 0. A lone channel is class 1, against a background of even odds */
    float floor;     /* what a value must exceed */
} ci_ranking;

ci_ranking ci_ranking_of(const ci_grid *grid, const ci_decoding *rules);

enum { CI_NO_CLASS = -1, CI_MIXED_CLASSES = -2 };

CI_C_END

CI_INLINE float ci_blended(const ci_blend *blend, const float *values, int64_t step) {
    float sum = 0;
    for (int i = 0; i < blend->count; i++)
        sum += blend->weights[i] * values[blend->cells[i] * step];
    return sum;
}

/* One channel of one row of cells, blended across. */
CI_INLINE float ci_blend_across(const ci_grid *grid, int channel, int row, const ci_blend *across) {
    return ci_blended(across, grid->values + channel * grid->channel_step + row * grid->step[0], grid->step[1]);
}

CI_INLINE float ci_grid_at(const ci_grid *grid, int channel, const ci_blend *down, const ci_blend *across) {
    float sum = 0;
    for (int i = 0; i < down->count; i++)
        sum += down->weights[i] * ci_blend_across(grid, channel, down->cells[i], across);
    return sum;
}

/* A class that is the best in each of a pixel's cells, at most two by two, is the best in their blend. */
CI_INLINE int32_t ci_common_class(const ci_grid *grid, const int32_t *cell_classes, const ci_blend *down,
                                  const ci_blend *across) {
    if (!down->count || !across->count)
        return CI_NO_CLASS;
    const int left = across->cells[0], right = across->cells[across->count - 1];
    const int32_t *above = cell_classes + (int64_t)down->cells[0] * grid->size[1];
    const int32_t *below = cell_classes + (int64_t)down->cells[down->count - 1] * grid->size[1];
    const int32_t first = above[left];
    return first == above[right] && first == below[left] && first == below[right] ? first : CI_MIXED_CLASSES;
}
