/* Masks. Each cell of the output takes its best class, and each pixel of the image the cell under its centre. */
#include "vision/results.h"

#include <math.h>

/* By how many cells a grid of that height and width misses the input's proportions. Rounding explains less
 * than 1. */
static double misfit(const ci_row *row, const int64_t size[2]) {
    const double height = row->placement->axes[0].input, width = row->placement->axes[1].input;
    return fabs((double)size[0] * width - (double)size[1] * height) / fmax(height, width);
}

/* Finds the two axes that are the mask's height and width. The classes come before them, unless only the reverse fits.
 */
static cinfer_status find_grid(const ci_row *row, const int64_t **size) {
    enum { MOST_DISTORTION = 4 };
    if (row->rank != 2 && row->rank != 3)
        return ci_fail(CINFER_ERROR_FORMAT,
                       "\"segment\" needs [batch, classes, height, width], not a tensor of rank %d", row->rank + 1);
    const int64_t *shape = row->shape, *usual = *size = shape + row->rank - 2;
    const int height = row->placement->axes[0].input, width = row->placement->axes[1].input;
    const int labels = row->output->label_count;
    if (height * (int64_t)width == 1 || (row->rank == 3 && labels == shape[0] && labels > 1))
        return CINFER_OK;
    const bool whole = shape[0] == height && shape[1] == width && (usual[0] != height || usual[1] != width);
    if (row->rank == 3 && misfit(row, shape) < 1 && (whole || labels == shape[2] || misfit(row, usual) >= 1))
        *size = shape;
    const double distortion = (double)(*size)[0] * width / ((double)(*size)[1] * height);
    if (misfit(row, *size) >= 1 && fmax(distortion, 1 / distortion) > MOST_DISTORTION)
        return ci_fail(
            CINFER_ERROR_FORMAT,
            "\"segment\" needs [batch, classes, height, width], but a mask %lld high and %lld wide doesn't fit an "
            "input %d high and %d wide",
            (long long)usual[0], (long long)usual[1], height, width);
    return CINFER_OK;
}

static cinfer_status classify_cells(const ci_row *row, ci_pool *pool, int64_t cells, bool classes_last, ci_mask *mask) {
    float *best = ci_pool_alloc(pool, (size_t)cells, sizeof *best);
    mask->classes = ci_pool_alloc(pool, (size_t)cells, sizeof *mask->classes);
    if (!best || !mask->classes)
        return ci_no_memory();
    /* A lone channel is class 1, against a background of even odds. */
    const bool binary = row->count == cells;
    const float even = row->output->decoding->scores == CI_SCORES_NONE ? 0.5f : 0;
    mask->class_count = binary ? 2 : (int)(row->count / cells);
    for (int64_t i = 0; i < cells; i++)
        best[i] = binary ? even : -INFINITY;

    bool has_nan = false;
    const float *values = row->values;
    const int64_t cell_step = classes_last ? row->count / cells : 1;
    for (int32_t c = binary ? 1 : 0; c < mask->class_count; c++, values += classes_last ? 1 : cells)
        for (int64_t i = 0; i < cells; i++) {
            const float value = values[i * cell_step];
            has_nan |= isnan(value);
            mask->classes[i] = value > best[i] ? c : mask->classes[i];
            best[i] = value > best[i] ? value : best[i];
        }
    if (has_nan)
        return ci_fail(CINFER_ERROR_OVERFLOW, "its values are not finite");
    return binary && row->output->label_count == 1 ? CINFER_OK : ci_check_labels(row, mask->class_count);
}

cinfer_status ci_mask_of(const ci_row *row, ci_pool *pool, ci_mask *mask) {
    const int64_t *size;
    CI_TRY(find_grid(row, &size));
    mask->width = size[1];
    for (int axis = 0; axis < 2; axis++) {
        const ci_fit *fit = &row->placement->axes[axis];
        mask->cells[axis] = ci_pool_alloc(pool, (size_t)fit->source, sizeof(int));
        if (!mask->cells[axis])
            return ci_no_memory();
        for (int i = 0; i < fit->source; i++) {
            const double cell =
                ((i + 0.5) * fit->resized / fit->source - fit->offset) * (double)size[axis] / fit->input;
            mask->cells[axis][i] = cell >= 0 && cell < (double)size[axis] ? (int)cell : -1;
        }
    }
    return classify_cells(row, pool, size[0] * size[1], size == row->shape, mask);
}

static cinfer_status count_pixels(const ci_row *row, ci_pool *pool, ci_findings *findings) {
    ci_mask mask;
    CI_TRY(ci_mask_of(row, pool, &mask));
    int64_t *pixels = ci_pool_alloc(pool, (size_t)mask.class_count + 1, sizeof *pixels); /* the first counts -1 */
    if (!pixels)
        return ci_no_memory();
    const int height = row->placement->axes[0].source, width = row->placement->axes[1].source;
    for (int y = 0; y < height; y++)
        for (int x = 0; x < width; x++)
            pixels[1 + ci_mask_at(&mask, y, x)]++;
    for (int c = 0; c < mask.class_count; c++) {
        const cinfer_finding found = {c, .score = (double)pixels[1 + c] / height / width, .pixels = pixels[1 + c]};
        if (found.pixels)
            CI_TRY(ci_findings_add(findings, found));
    }
    ci_findings_sort(findings);
    return CINFER_OK;
}

cinfer_status ci_segment(const ci_row *row, ci_findings *findings) {
    ci_pool pool = {0};
    const cinfer_status status = count_pixels(row, &pool, findings);
    ci_pool_free(&pool);
    return status;
}

cinfer_status cinfer_results_mask(const cinfer_results *results, int output, int row, int32_t *classes) {
    ci_row found;
    CI_TRY(ci_row_of(results, output, row, &found));
    if (!classes || found.output->task != CINFER_TASK_SEGMENT)
        return ci_fail(CINFER_ERROR_ARGUMENT, "the classes are null, or output %d's task is not \"segment\"", output);
    ci_pool pool = {0};
    ci_mask mask;
    const cinfer_status status = ci_mask_of(&found, &pool, &mask);
    for (int y = 0; status == CINFER_OK && y < found.placement->axes[0].source; y++)
        for (int x = 0; x < found.placement->axes[1].source; x++)
            *classes++ = ci_mask_at(&mask, y, x);
    ci_pool_free(&pool);
    return status;
}
