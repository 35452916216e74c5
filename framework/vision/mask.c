#include "vision/mask.h"

#include <stdlib.h>
#include <string.h>

/* ---------------------------------------------------------------- making */

cinfer_status ci_runs_add(ci_runs *runs, int64_t first, int64_t end) {
    if (runs->count + 2 > runs->room) {
        const int64_t room = 2 * (int64_t)runs->room + 64;
        uint32_t *grown = room <= INT32_MAX ? realloc(runs->at, (size_t)room * sizeof *grown) : NULL;
        if (!grown)
            return ci_no_memory();
        runs->at = grown;
        runs->room = (int)room;
    }
    if (!runs->count || first > runs->end) {
        runs->at[runs->count++] = (uint32_t)(first - runs->end);
        runs->at[runs->count++] = 0;
    }
    runs->at[runs->count - 1] += (uint32_t)(end - first);
    runs->pixels += end - first;
    runs->end = end;
    return CINFER_OK;
}

cinfer_status ci_runs_finish(ci_runs *runs, const ci_placement *placement, ci_pool *pool, const cinfer_mask **mask) {
    const int height = placement->axes[0].source, width = placement->axes[1].source;
    cinfer_mask *made = ci_pool_alloc(pool, 1, sizeof *made + ((size_t)runs->count + 1) * sizeof *runs->at);
    if (!made)
        return ci_no_memory();
    uint32_t *lengths = (uint32_t *)(made + 1);
    if (runs->count)
        memcpy(lengths, runs->at, (size_t)runs->count * sizeof *lengths);
    lengths[runs->count] = (uint32_t)((int64_t)height * width - runs->end);
    *made = (cinfer_mask){width, height, runs->count + (lengths[runs->count] > 0), lengths};
    *mask = made;
    *runs = (ci_runs){runs->at, .room = runs->room};
    return CINFER_OK;
}

/* ---------------------------------------------------------------- reading */

void ci_mask_visit(const cinfer_mask *mask, void (*visit)(void *user, int64_t pixel, int count, int width),
                   void *user) {
    const int64_t pixels = (int64_t)mask->width * mask->height;
    int64_t at = 0;
    for (int i = 1; i < mask->run_count; i += 2) {
        at += mask->runs[i - 1];
        for (const int64_t end = ci_min(at + mask->runs[i], pixels); at < end;) {
            const int64_t y = at % mask->height, count = ci_min(end - at, mask->height - y);
            visit(user, y * mask->width + at / mask->height, (int)count, mask->width);
            at += count;
        }
    }
}

typedef struct {
    void *pixels;
    int value;
} brush;

static void paint_bytes(void *user, int64_t pixel, int count, int width) {
    const brush with = *(brush *)user;
    for (; count--; pixel += width)
        ((uint8_t *)with.pixels)[pixel] = (uint8_t)with.value;
}

static void paint_classes(void *user, int64_t pixel, int count, int width) {
    const brush with = *(brush *)user;
    for (; count--; pixel += width)
        ((int32_t *)with.pixels)[pixel] = with.value;
}

void cinfer_mask_paint(const cinfer_mask *mask, uint8_t value, uint8_t *pixels) {
    if (mask && pixels)
        ci_mask_visit(mask, paint_bytes, &(brush){pixels, value});
}

bool ci_has_masks(const ci_output *output) {
    return output && (output->task == CINFER_TASK_SEGMENT || output->decoding->masks);
}

cinfer_status cinfer_results_mask(const cinfer_results *results, int output, int row, int32_t *classes) {
    ci_row found;
    CI_TRY(ci_row_of(results, output, row, &found));
    if (!classes || !ci_has_masks(found.output))
        return ci_fail(CINFER_ERROR_ARGUMENT,
                       "the classes are null, or output %d's task is neither \"segment\" nor \"detect\" with masks",
                       output);
    const ci_fit *fits = found.placement->axes;
    memset(classes, -1, (size_t)fits[0].source * (size_t)fits[1].source * sizeof *classes);
    ci_findings findings = {0};
    const cinfer_status status = ci_find(&found, 0, &findings);
    for (int i = findings.count - 1; status == CINFER_OK && i >= 0; i--)
        ci_mask_visit(findings.at[i].mask, paint_classes, &(brush){classes, findings.at[i].index});
    ci_findings_free(&findings);
    return status;
}
