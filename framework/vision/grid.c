#include "vision/grid.h"

/* ---------------------------------------------------------------- the axes */

ci_grid ci_grid_of(const ci_row *row, bool channels_last) {
    const int64_t *size = channels_last ? row->shape : row->shape + row->rank - 2;
    const int64_t cells = size[0] * size[1], channels = row->rank == 2 ? 1 : row->shape[channels_last ? 2 : 0];
    const int64_t step = channels_last ? channels : 1;
    return (ci_grid){
        row->values, {(int)size[0], (int)size[1]}, (int)channels, {size[1] * step, step}, channels_last ? 1 : cells};
}

/* By how many cells a grid of that height and width misses the input's proportions. Rounding explains less
 * than 1. */
static double misfit(const ci_row *row, const int64_t size[2]) {
    const double height = row->placement->axes[0].input, width = row->placement->axes[1].input;
    return fabs((double)size[0] * width - (double)size[1] * height) / fmax(height, width);
}

cinfer_status ci_find_grid(const ci_row *row, ci_grid *grid) {
    enum { MOST_DISTORTION = 4 };
    if (row->rank != 2 && row->rank != 3)
        return ci_fail(CINFER_ERROR_FORMAT, "it must be [batch, channels, height, width], not a tensor of rank %d",
                       row->rank + 1);
    const int64_t *shape = row->shape, *usual = shape + row->rank - 2;
    const int height = row->placement->axes[0].input, width = row->placement->axes[1].input;
    const int labels = row->output ? row->output->label_count : 0;
    *grid = ci_grid_of(row, false);
    if (height * (int64_t)width == 1 || (row->rank == 3 && labels == shape[0] && labels > 1))
        return CINFER_OK;
    const bool whole = shape[0] == height && shape[1] == width && (usual[0] != height || usual[1] != width);
    if (row->rank == 3 && misfit(row, shape) < 1 && (whole || labels == shape[2] || misfit(row, usual) >= 1)) {
        *grid = ci_grid_of(row, true);
        return CINFER_OK;
    }
    const double distortion = (double)usual[0] * width / ((double)usual[1] * height);
    if (misfit(row, usual) >= 1 && fmax(distortion, 1 / distortion) > MOST_DISTORTION)
        return ci_fail(CINFER_ERROR_FORMAT,
                       "it must be [batch, channels, height, width], but a grid %lld high and %lld wide doesn't fit an "
                       "input %d high and %d wide",
                       (long long)usual[0], (long long)usual[1], height, width);
    return CINFER_OK;
}

/* ---------------------------------------------------------------- enlarging */

static double weight_at(ci_enlarge enlarge, double distance) {
    const double x = fabs(distance), a = -0.75;
    if (enlarge == CI_ENLARGE_BILINEAR)
        return 1 - x;
    return x < 1 ? ((a + 2) * x - (a + 3)) * x * x + 1 : (((x - 5) * x + 8) * x - 4) * a;
}

/* The input's pixels that show the image. */
static int64_t first_shown(const ci_fit *fit) { return ci_max(-(int64_t)fit->offset, 0); }
static int64_t end_shown(const ci_fit *fit) { return ci_min((int64_t)fit->resized - fit->offset, fit->input); }

/* Cells that show only padding are never read: the last that shows the image is repeated. */
static ci_blend blend_of(const ci_fit *fit, int cells, ci_enlarge enlarge, int pixels, int pixel) {
    const double centre = ((pixel + 0.5) * fit->resized / pixels - fit->offset) * (double)cells / fit->input;
    if (centre < 0 || centre >= cells)
        return (ci_blend){0};
    const double at = centre - 0.5;
    if (enlarge == CI_ENLARGE_NEAREST || at == floor(at))
        return (ci_blend){1, {(int)centre}, {1}};

    const int64_t first = first_shown(fit) * cells / fit->input;
    const int64_t last = ci_ceil_div(end_shown(fit) * cells, fit->input) - 1;
    ci_blend blend = {enlarge == CI_ENLARGE_BICUBIC ? 4 : 2};
    for (int i = 0; i < blend.count; i++) {
        const int cell = (int)floor(at) + 1 - blend.count / 2 + i;
        blend.cells[i] = (int)ci_min(ci_max(cell, first), last);
        blend.weights[i] = (float)weight_at(enlarge, cell - at);
    }
    return blend;
}

/* The least power of two by which the cells must be split for the padding to end between them. */
static int split_of(const ci_placement *placement, const ci_grid *grid) {
    const ci_fit *fits = placement->axes;
    const int most = (int)ci_min(fits[0].input / grid->size[0], fits[1].input / grid->size[1]);
    int split = 1;
    for (int axis = 0; axis < 2; axis++) {
        const ci_fit *fit = &fits[axis];
        for (int64_t cells = (int64_t)grid->size[axis] * split;
             split <= most / 2 && (first_shown(fit) * cells % fit->input || end_shown(fit) * cells % fit->input);
             cells *= 2)
            split *= 2;
    }
    return split;
}

/* A bilinear blend of split cells, which are such blends themselves, in terms of the whole cells. */
static ci_blend unsplit(ci_blend fine, int split, int cells) {
    ci_blend blend = {0};
    for (int i = 0; i < fine.count; i++) {
        const double at = fmin(fmax((fine.cells[i] + 0.5) / split - 0.5, 0), cells - 1);
        const int first = blend.count ? blend.cells[0] : (int)at;
        for (int cell = (int)at; cell <= (int)ceil(at); cell++) {
            blend.count = cell - first + 1;
            blend.cells[cell - first] = cell;
            blend.weights[cell - first] += fine.weights[i] * (float)weight_at(CI_ENLARGE_BILINEAR, cell - at);
        }
    }
    return blend;
}

void ci_blends_write(const ci_placement *placement, const ci_grid *grid, ci_enlarge enlarge, const int size[2],
                     ci_blend *blends) {
    const int split = enlarge == CI_ENLARGE_IN_STEPS ? split_of(placement, grid) : 1;
    enlarge = enlarge == CI_ENLARGE_IN_STEPS ? CI_ENLARGE_BILINEAR : enlarge;
    for (int axis = 0; axis < 2; axis++)
        for (int i = 0; i < size[axis]; i++) {
            const ci_blend blend = blend_of(&placement->axes[axis], grid->size[axis] * split, enlarge, size[axis], i);
            *blends++ = split > 1 ? unsplit(blend, split, grid->size[axis]) : blend;
        }
}

cinfer_status ci_blends_of(const ci_placement *placement, const ci_grid *grid, ci_enlarge enlarge, const int size[2],
                           ci_pool *pool, const ci_blend *blends[2]) {
    ci_blend *made = ci_pool_alloc(pool, (size_t)size[0] + (size_t)size[1], sizeof *made);
    if (!made)
        return ci_no_memory();
    ci_blends_write(placement, grid, enlarge, size, made);
    blends[0] = made, blends[1] = made + size[0];
    return CINFER_OK;
}
