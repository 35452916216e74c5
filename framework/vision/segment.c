/* The classes of an image's pixels. Each takes the best of the values that are enlarged to its place. */
#include "vision/grid.h"
#include "vision/mask.h"

#include <stdlib.h>

enum { MOST_MAPPED_CLASSES = 1 << 16 };

typedef struct {
    ci_grid grid;
    const ci_blend *blends[2];
    int class_count;
    ci_ranking ranking;
    int32_t *classes; /* the best of each cell */

    /* Two rows of cells, blended across for one column of pixels: the pixels between them share that work. */
    float *blended[2];
    int blended_rows[2];
} segmenter;

/* ---------------------------------------------------------------- cells */

static cinfer_status read_class_map(const ci_row *row, segmenter *s) {
    if (s->grid.channels != 1)
        return ci_fail(CINFER_ERROR_FORMAT, "a \"class_map\" has one channel, not %d", s->grid.channels);
    const int labels = row->output->label_count, most = labels ? (int)ci_max(labels, 2) : MOST_MAPPED_CLASSES;
    for (int64_t i = 0; i < row->count; i++) {
        const float value = row->values[i];
        if (!(value >= 0 && value < (float)most && value == floorf(value)))
            return ci_fail(CINFER_ERROR_FORMAT, "it has %g where a \"class_map\" has a class from 0 to %d", value,
                           most - 1);
        s->classes[i] = (int32_t)value;
        s->class_count = (int)ci_max(s->class_count, s->classes[i] + 1);
    }
    return CINFER_OK;
}

ci_ranking ci_ranking_of(const ci_grid *grid, const ci_decoding *rules) {
    return grid->channels > 1 ? (ci_ranking){0, -INFINITY}
                              : (ci_ranking){1, rules->scores == CI_SCORES_NONE ? 0.5f : 0};
}

static cinfer_status classify_cells(const ci_row *row, ci_pool *pool, segmenter *s) {
    const ci_grid *grid = &s->grid;
    const int64_t cells = row->count / grid->channels;
    float *best = ci_pool_alloc(pool, (size_t)cells, sizeof *best);
    if (!best)
        return ci_no_memory();
    for (int64_t i = 0; i < cells; i++)
        best[i] = s->ranking.floor;

    bool has_nan = false;
    int32_t *classes = s->classes;
    for (int channel = 0; channel < grid->channels; channel++) {
        const float *values = grid->values + channel * grid->channel_step;
        for (int64_t i = 0; i < cells; i++) {
            const float value = values[i * grid->step[1]];
            has_nan |= isnan(value);
            classes[i] = value > best[i] ? s->ranking.first_class + channel : classes[i];
            best[i] = value > best[i] ? value : best[i];
        }
    }
    return has_nan ? ci_fail(CINFER_ERROR_OVERFLOW, "its values are not finite") : CINFER_OK;
}

/* ---------------------------------------------------------------- pixels */

static const float *blended_row(segmenter *s, int row, const ci_blend *across) {
    float *values = s->blended[row % 2];
    for (int channel = 0; s->blended_rows[row % 2] != row && channel < s->grid.channels; channel++)
        values[channel] = ci_blend_across(&s->grid, channel, row, across);
    s->blended_rows[row % 2] = row;
    return values;
}

static int32_t class_at(segmenter *s, const ci_blend *down, const ci_blend *across) {
    const int32_t common = ci_common_class(&s->grid, s->classes, down, across);
    if (common != CI_MIXED_CLASSES)
        return common;
    const int top = down->cells[0], bottom = down->cells[down->count - 1];
    const float *upper = blended_row(s, top, across), *lower = blended_row(s, bottom, across);
    int32_t winner = 0;
    float best = s->ranking.floor;
    for (int channel = 0; channel < s->grid.channels; channel++) {
        const float value =
            down->count == 1 ? upper[channel] : down->weights[0] * upper[channel] + down->weights[1] * lower[channel];
        if (value > best)
            best = value, winner = s->ranking.first_class + channel;
    }
    return winner;
}

static cinfer_status trace_classes(segmenter *s, const int size[2], ci_runs *runs) {
    for (int x = 0; x < size[1]; x++) {
        const int64_t column = (int64_t)x * size[0];
        s->blended_rows[0] = s->blended_rows[1] = -1;
        int32_t running = -1;
        for (int y = 0, since = 0; y <= size[0]; y++) {
            const int32_t here = y < size[0] ? class_at(s, &s->blends[0][y], &s->blends[1][x]) : -1;
            if (here == running)
                continue;
            if (running >= 0)
                CI_TRY(ci_runs_add(&runs[running], column + since, column + y));
            running = here, since = y;
        }
    }
    return CINFER_OK;
}

/* Each class lasts from its place up to the next one's. */
static cinfer_status follow_changes(const ci_sifted *sifted, int64_t pixels, ci_runs *runs) {
    const int32_t *words = sifted->words;
    for (int i = 0; i < sifted->count; i += 2)
        if (words[i + 1] != CI_NO_CLASS)
            CI_TRY(ci_runs_add(&runs[words[i + 1]], words[i], i + 2 < sifted->count ? words[i + 2] : pixels));
    return CINFER_OK;
}

static cinfer_status list_classes(const ci_row *row, ci_runs *runs, int class_count, ci_findings *findings) {
    const ci_fit *fits = row->placement->axes;
    for (int c = 0; c < class_count; c++) {
        const int64_t pixels = runs[c].pixels;
        cinfer_finding found = {c, .score = (double)pixels / fits[0].source / fits[1].source, .pixels = pixels};
        if (pixels) {
            CI_TRY(ci_runs_finish(&runs[c], row->placement, &findings->pool, &found.mask));
            CI_TRY(ci_findings_add(findings, found));
        }
    }
    ci_findings_sort(findings);
    return CINFER_OK;
}

static cinfer_status read_cells(const ci_row *row, const int size[2], ci_pool *pool, segmenter *s) {
    const ci_decoding *rules = row->output->decoding;
    CI_TRY(ci_blends_of(row->placement, &s->grid, rules->class_map ? CI_ENLARGE_NEAREST : rules->enlarge, size, pool,
                        s->blends));
    s->classes = ci_pool_alloc(pool, (size_t)(row->count / s->grid.channels), sizeof *s->classes);
    s->blended[0] = ci_pool_alloc(pool, 2 * (size_t)s->grid.channels, sizeof(float));
    if (!s->classes || !s->blended[0])
        return ci_no_memory();
    s->blended[1] = s->blended[0] + s->grid.channels;
    return rules->class_map ? read_class_map(row, s) : classify_cells(row, pool, s);
}

static cinfer_status segment(const ci_row *row, ci_pool *pool, ci_findings *findings) {
    const ci_decoding *rules = row->output->decoding;
    const int size[2] = {row->placement->axes[0].source, row->placement->axes[1].source};
    segmenter s = {0};
    CI_TRY(ci_find_grid(row, &s.grid));
    s.ranking = ci_ranking_of(&s.grid, rules);
    s.class_count = s.ranking.first_class + s.grid.channels;
    if (!row->sifted)
        CI_TRY(read_cells(row, size, pool, &s));
    if (!rules->class_map && (s.grid.channels > 1 || row->output->label_count != 1))
        CI_TRY(ci_check_labels(row, s.class_count));

    ci_runs *runs = ci_pool_alloc(pool, (size_t)s.class_count, sizeof *runs);
    if (!runs)
        return ci_no_memory();
    cinfer_status status =
        row->sifted ? follow_changes(row->sifted, (int64_t)size[0] * size[1], runs) : trace_classes(&s, size, runs);
    if (status == CINFER_OK)
        status = list_classes(row, runs, s.class_count, findings);
    for (int c = 0; c < s.class_count; c++)
        free(runs[c].at);
    return status;
}

cinfer_status ci_segment(const ci_row *row, ci_findings *findings) {
    ci_pool pool = {0};
    const cinfer_status status = segment(row, &pool, findings);
    ci_pool_free(&pool);
    return status;
}
