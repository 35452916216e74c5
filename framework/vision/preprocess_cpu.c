/* Pre-processing on the CPU. A task makes a band of one image's input, and keeps only the lines of the first pass
 * that the second still needs. */
#include "core/threads.h"
#include "vision/preprocess.h"

#include <stdlib.h>
#include <string.h>

typedef struct {
    const ci_image_batch *batch;
    ci_resampling *resamplings;
    int32_t *entries;
    int bands;          /* of each image */
    bool out_of_memory; /* set atomically */
} work;

/* The first pass at one position, on the source's `line`th line across the second pass. */
static ci_pixel first_pass(const ci_resampling *resampling, const uint8_t *pixels, ci_taps taps, int line) {
    const int64_t step = resampling->passes[0].step, next = resampling->channels == 3;
    const int64_t start = resampling->origin + line * resampling->passes[1].step + taps.first * step;
    ci_pixel sum = {{0, 0, 0}};
    for (int t = 0; t < taps.count; t++) {
        const uint8_t *at = pixels + start + t * step;
        ci_accumulate(&sum, ci_source_pixel(resampling->to_gray, at[0], at[next], at[2 * next]), taps.weights[t]);
    }
    return ci_midway(resampling->rounds_midway, sum);
}

static void store_line(const work *w, int image, int position, const ci_pixel *sums, bool padding) {
    const ci_resampling *resampling = &w->resamplings[image];
    const ci_tensor *tensor = &w->batch->tensor;
    const int64_t along = tensor->strides[2 + resampling->first_axis];
    const int64_t start = image * tensor->strides[0] + position * tensor->strides[3 - resampling->first_axis];
    for (int c = 0; c < tensor->shape.dims[1]; c++)
        for (int i = 0; i < resampling->passes[0].size; i++) {
            const bool outside = padding || !ci_taps_at(&resampling->passes[0], w->entries, i).count;
            const float value = ci_input_value(w->batch->recipe, sums[i], outside, c);
            const int64_t at = start + c * tensor->strides[1] + i * along;
            if (tensor->dtype == CI_F32)
                ((float *)tensor->data)[at] = value;
            else
                ci_from_floats((uint16_t *)tensor->data + at, CI_F16, &value, 1);
        }
}

static void make_band(void *argument, int64_t item, int thread) {
    (void)thread;
    work *w = argument;
    const int image = (int)(item / w->bands);
    const ci_resampling resampling = w->resamplings[image];
    const ci_pass *first = &resampling.passes[0], *second = &resampling.passes[1];
    const uint8_t *pixels = w->batch->images[image]->pixels;
    const size_t size = (size_t)first->size;

    /* One line of sums, and a ring that holds source line n at n % taps. `held` has n + 1 there. */
    ci_pixel *sums = malloc((1 + (size_t)second->taps) * size * sizeof *sums);
    int *held = calloc((size_t)second->taps, sizeof *held);
    if (!sums || !held) {
        __atomic_store_n(&w->out_of_memory, true, __ATOMIC_RELAXED);
        free(sums), free(held);
        return;
    }
    const int64_t band = item % w->bands;
    for (int at = (int)(second->size * band / w->bands); at < second->size * (band + 1) / w->bands; at++) {
        const ci_taps taps = ci_taps_at(second, w->entries, at);
        memset(sums, 0, size * sizeof *sums);
        for (int t = 0; t < taps.count; t++) {
            const int line = taps.first + t;
            ci_pixel *kept = sums + (size_t)(1 + line % second->taps) * size;
            if (held[line % second->taps] != line + 1) {
                for (int i = 0; i < first->size; i++)
                    kept[i] = first_pass(&resampling, pixels, ci_taps_at(first, w->entries, i), line);
                held[line % second->taps] = line + 1;
            }
            const int32_t weight = taps.weights[t];
            for (size_t i = 0; i < size; i++)
                ci_accumulate(&sums[i], kept[i], weight);
        }
        store_line(w, image, at, sums, !taps.count);
    }
    free(sums), free(held);
}

static cinfer_status preprocess(ci_context *context, const ci_image_batch *batch, ci_pool *pool) {
    const int count = (int)batch->tensor.shape.dims[0];
    work w = {batch, ci_pool_alloc(pool, (size_t)count, sizeof *w.resamplings)};
    if (!w.resamplings)
        return ci_no_memory();
    int64_t entries = 0;
    for (int i = 0; i < count; i++) {
        w.resamplings[i] = ci_resampling_of(batch->recipe, batch->images[i], &batch->placements[i]);
        entries += ci_resampling_entries(&w.resamplings[i]);
    }
    w.entries = ci_pool_alloc(pool, (size_t)entries, sizeof *w.entries);
    if (!w.entries)
        return ci_no_memory();
    entries = 0;
    for (int i = 0; i < count; i++)
        for (int k = 0; k < 2; k++) {
            ci_pass *pass = &w.resamplings[i].passes[k];
            pass->table = entries;
            ci_pass_tabulate(pass, batch->recipe, &batch->placements[i].axes[k ^ w.resamplings[i].first_axis],
                             w.entries + entries);
            entries += ci_pass_entries(pass);
        }

    w.bands = (int)ci_ceil_div(ci_threads_count(context->threads), count);
    ci_parallel(context->threads, (int64_t)count * w.bands, make_band, &w);
    return w.out_of_memory ? ci_no_memory() : CINFER_OK;
}

cinfer_status ci_preprocess_cpu(ci_context *context, const ci_image_batch *batch) {
    ci_pool pool = {0};
    const cinfer_status status = preprocess(context, batch, &pool);
    ci_pool_free(&pool);
    return status;
}
