/* Instance masks on a GPU. The host knows the boxes by now, and asks for the mask inside each. */
#include "device/gpu.h"
#include "vision/sift.h"

#include <stdlib.h>
#include <string.h>

#ifdef CI_WITH_CUDA

/* A group of objects shares a launch and a wait. Its buffers have at most that many words, unless it is one object. */
enum { MOST_GROUP_WORDS = 1 << 25, MOST_GROUP_OBJECTS = 512, CHANGES_A_COLUMN = 16, LEAST_ROOM = 1 << 13 };

typedef struct {
    ci_sifter *sifter;
    ci_pool pool;
    ci_detector *detectors; /* of each image */
    ci_object *objects;
    int count;
} finder;

/* Says whether it could. What is wrong with an image is told when its findings are asked for. */
static bool list_objects(finder *f) {
    const cinfer_results *results = f->sifter->results;
    for (int image = 0; image < results->row_count; image++) {
        ci_row row;
        ci_hits hits = {0};
        const bool found = ci_row_of(results, 0, image, &row) == CINFER_OK &&
                           ci_detector_of(&row, &f->detectors[image]) == CINFER_OK &&
                           ci_find_hits(&row, &f->detectors[image], &hits) == CINFER_OK;
        ci_object *grown =
            found ? reallocarray(f->objects, (size_t)f->count + (size_t)hits.count + 1, sizeof *grown) : NULL;
        f->objects = grown ? grown : f->objects;
        for (int i = 0; grown && i < hits.count; i++)
            grown[f->count++] = (ci_object){image, hits.at[i].candidate, ci_cutout_of(row.placement, &hits.at[i])};
        free(hits.at);
        if (!grown)
            return false;
    }
    return true;
}

static cinfer_status send_objects(finder *f, ci_masks_params *params) {
    const ci_grid *prototypes = &f->detectors[0].prototypes;
    const size_t object_bytes = (size_t)f->count * sizeof(ci_object);
    const size_t bytes = object_bytes + (size_t)f->count * (size_t)prototypes->channels * sizeof(float);
    char *both = ci_pool_alloc(&f->pool, bytes, 1);
    if (!both)
        return ci_no_memory();
    memcpy(both, f->objects, object_bytes);
    float *coefficient = (float *)(both + object_bytes);
    for (const ci_object *object = f->objects; object < f->objects + f->count; object++)
        for (int k = 0; k < prototypes->channels; k++)
            *coefficient++ = ci_field_at(&f->detectors[object->image].extras, object->candidate, k);

    CI_TRY(ci_send_blends(f->sifter, prototypes, CI_ENLARGE_IN_STEPS, both, bytes, &params->enlarging));
    params->row_values = prototypes->channels * prototypes->channel_step;
    params->prototypes = *prototypes;
    params->objects = f->sifter->buffers->sifting.on_gpu.data;
    params->coefficients = (const float *)(params->objects + f->count);
    return CINFER_OK;
}

/* Makes lists for as many objects as fit, from that one on. */
static cinfer_status start_group(const finder *f, int first) {
    int64_t count = 0, strips = 1, room = LEAST_ROOM;
    for (; first + count < f->count && count < MOST_GROUP_OBJECTS; count++) {
        const ci_cutout *cutout = &f->objects[first + count].cutout;
        const int64_t more_strips = ci_max(strips, ci_cutout_strips(cutout));
        const int64_t more_room =
            ci_max(room, (int64_t)(cutout->columns.end - cutout->columns.first) * CHANGES_A_COLUMN);
        if (count && (count + 1) * (more_strips + 2 * more_room) > MOST_GROUP_WORDS)
            break;
        strips = more_strips, room = more_room;
    }
    return ci_lists_start(f->sifter, (int)count, (int)strips, (int)room);
}

static cinfer_status trace_objects(finder *f, ci_sifted *masks, bool *whole) {
    ci_sifter *s = f->sifter;
    ci_masks_params params = {0};
    CI_TRY(send_objects(f, &params));
    for (int first = 0; first < f->count && *whole; first += s->lists.rows) {
        CI_TRY(start_group(f, first));
        params.out = s->lists;
        if (!first)
            CI_TRY(ci_prototypes_check_launch(&s->net->context, &params, s->results->row_count));
        CI_TRY(ci_masks_launch(&s->net->context, &params));
        CI_TRY(ci_gpu_wait(s->net->own_stream));
        CI_TRY(ci_lists_fetch(s, masks + first, whole));
        params.objects += s->lists.rows;
        params.coefficients += (int64_t)s->lists.rows * params.prototypes.channels;
    }
    return CINFER_OK;
}

static cinfer_status sift_objects(finder *f) {
    cinfer_results *results = f->sifter->results;
    if (!(f->detectors = ci_pool_alloc(&f->pool, (size_t)results->row_count, sizeof *f->detectors)))
        return ci_no_memory();
    bool whole = list_objects(f);
    ci_sifted *masks = ci_pool_alloc(&f->pool, (size_t)f->count + 1, sizeof *masks);
    if (!masks)
        return ci_no_memory();
    if (whole && f->count)
        CI_TRY(trace_objects(f, masks, &whole));
    for (int image = 0, i = 0; whole && image < results->row_count; image++) {
        ci_sifted *own = ci_pool_alloc(&results->pool, (size_t)f->detectors[image].candidates + 1, sizeof *own);
        if (!own)
            return ci_no_memory();
        for (; i < f->count && f->objects[i].image == image; i++)
            own[f->objects[i].candidate] = masks[i];
        results->sifted[image].masks = own;
    }
    return CINFER_OK;
}

cinfer_status ci_sift_objects(ci_sifter *sifter) {
    finder f = {sifter};
    const cinfer_status status = sifter->results->sifted ? sift_objects(&f) : CINFER_OK;
    free(f.objects);
    ci_pool_free(&f.pool);
    return status;
}

#endif
