#include "vision/sift.h"

#include "device/gpu.h"
#include "vision/preprocess.h"

#include <string.h>

bool ci_may_sift(const ci_output *output) {
    if (output && output->task == CINFER_TASK_DETECT)
        return output->decoding->head != CI_HEAD_DETR && output->decoding->head != CI_HEAD_END_TO_END;
    return output && output->task == CINFER_TASK_SEGMENT && !output->decoding->class_map;
}

#ifdef CI_WITH_CUDA

/* With these limits, the length of a list that overflows still fits 32 bits. */
enum { MOST_ROWS = 65535, MOST_ROW_VALUES = 1 << 28 };

typedef struct {
    cinfer_net *net;
    cinfer_results *results;
    ci_row first;
    ci_pool pool;
    ci_lists lists;
    int items; /* of an image, at most. It stays 0 if nothing is launched */
} sifter;

/* The buffer holds the lengths, the lists, and then `more_bytes`. A list as long as half the output saves too little.
 */
static cinfer_status start_lists(sifter *s, size_t more_bytes, char **more) {
    ci_image_buffers *buffers = s->net->context.slots[CI_SLOT_IMAGES].state;
    const size_t rows = (size_t)s->results->row_count, room = (size_t)s->first.count / 2;
    const size_t list_bytes = rows * (1 + room) * sizeof(int32_t);
    CI_TRY(ci_buffer_reserve(buffers->device, &buffers->sifted, list_bytes + more_bytes));
    int32_t *lengths = buffers->sifted.data;
    s->lists = (ci_lists){(int)rows, s->first.count, (int)room, lengths + rows, lengths};
    *more = (char *)lengths + list_bytes;
    return ci_gpu_fill(lengths, 0, rows * sizeof *lengths, s->net->own_stream);
}

static cinfer_status sift_candidates(sifter *s) {
    ci_detector d;
    if (ci_detector_of(&s->first, &d) != CINFER_OK || d.box.first != s->first.values || !d.sieve.count)
        return CINFER_OK;
    CI_TRY(start_lists(s, 0, &(char *){0}));
    s->items = (int)d.candidates;
    const ci_candidates_params params = {s->lists, d.sieve, d.box, s->items, (int)(s->first.count / d.candidates)};
    return ci_candidates_launch(&s->net->context, &params);
}

static bool placed_like_previous(const cinfer_results *results, int row) {
    return row && !memcmp(&results->placements[row], &results->placements[row - 1], sizeof(ci_placement));
}

/* Gives the count of blends. A video's frames share theirs. */
static int list_images(sifter *s, ci_image_blends *images) {
    int64_t count = 0;
    for (int row = 0; row < s->results->row_count && count < MOST_ROW_VALUES; row++) {
        const ci_fit *fits = s->results->placements[row].axes;
        const bool shares = placed_like_previous(s->results, row);
        images[row] = shares ? images[row - 1] : (ci_image_blends){{fits[0].source, fits[1].source}, (int)count};
        count += shares ? 0 : fits[0].source + fits[1].source;
    }
    return (int)count;
}

static cinfer_status sift_classes(sifter *s) {
    ci_classes_params params = {0};
    const size_t rows = (size_t)s->results->row_count;
    ci_image_blends *images = ci_pool_alloc(&s->pool, rows, sizeof *images);
    if (!images)
        return ci_no_memory();
    const int blend_count = list_images(s, images);
    if (blend_count >= MOST_ROW_VALUES || ci_find_grid(&s->first, &params.grid) != CINFER_OK)
        return CINFER_OK;
    const size_t image_bytes = rows * sizeof *images, blend_bytes = (size_t)blend_count * sizeof(ci_blend);
    const size_t cell_bytes = rows * (size_t)(s->first.count / params.grid.channels) * sizeof(int32_t);
    char *more;
    CI_TRY(start_lists(s, image_bytes + blend_bytes + cell_bytes, &more));
    ci_blend *blends = (ci_blend *)(more + image_bytes);
    void *stream = s->net->own_stream;
    CI_TRY(ci_gpu_copy(more, images, image_bytes, stream));
    for (int row = 0; row < (int)rows; row++) {
        if (placed_like_previous(s->results, row))
            continue;
        const int *size = images[row].size;
        const ci_blend *made[2];
        CI_TRY(ci_blends_of(&s->results->placements[row], &params.grid, s->first.output->decoding->enlarge, size,
                            &s->pool, made));
        for (int axis = 0; axis < 2; axis++)
            CI_TRY(ci_gpu_copy(blends + images[row].first_blend + (axis ? size[0] : 0), made[axis],
                               (size_t)size[axis] * sizeof(ci_blend), stream));
        s->items = (int)ci_max(s->items, ci_strips_of(size));
    }
    params.out = s->lists;
    params.ranking = ci_ranking_of(&params.grid, s->first.output->decoding);
    params.images = (const ci_image_blends *)more;
    params.blends = blends;
    params.cell_classes = (int32_t *)(blends + blend_count);
    params.most_strips = s->items;
    return ci_classes_launch(&s->net->context, &params);
}

/* `places` has a zero for each item, and is left so. */
static cinfer_status put_in_order(const sifter *s, const int32_t *list, int length, int *places, ci_sifted *sifted) {
    int32_t *words = ci_pool_alloc(&s->results->pool, (size_t)length + 1, sizeof *words);
    if (!words)
        return ci_no_memory();
    for (int at = 0; at < length; at += CI_RECORD_HEADER + list[at + 1])
        places[list[at]] = at + CI_RECORD_HEADER;
    *sifted = (ci_sifted){words, 0};
    for (int item = 0; item < s->items; item++) {
        const int at = places[item];
        if (!at)
            continue;
        memcpy(words + sifted->count, list + at, (size_t)list[at - 1] * sizeof *words);
        sifted->count += list[at - 1];
        places[item] = 0;
    }
    return CINFER_OK;
}

static cinfer_status fetch_lists(sifter *s) {
    const ci_lists *lists = &s->lists;
    void *stream = s->net->own_stream;
    int32_t *lengths = ci_pool_alloc(&s->pool, (size_t)lists->rows, sizeof *lengths);
    if (!lengths)
        return ci_no_memory();
    CI_TRY(ci_gpu_copy(lengths, lists->lengths, (size_t)lists->rows * sizeof *lengths, stream));
    CI_TRY(ci_gpu_wait(stream));
    size_t total = 0;
    for (int row = 0; row < lists->rows; total += (size_t)lengths[row++])
        if (lengths[row] > lists->room)
            return CINFER_OK;

    int32_t *fetched = ci_pool_alloc(&s->pool, total + 1, sizeof *fetched), *list = fetched;
    int *places = ci_pool_alloc(&s->pool, (size_t)s->items, sizeof *places);
    ci_sifted *sifted = ci_pool_alloc(&s->results->pool, (size_t)lists->rows, sizeof *sifted);
    if (!fetched || !places || !sifted)
        return ci_no_memory();
    for (int row = 0; row < lists->rows; list += lengths[row++])
        if (lengths[row])
            CI_TRY(ci_gpu_copy(list, lists->lists + (int64_t)row * lists->room, (size_t)lengths[row] * sizeof *list,
                               stream));
    CI_TRY(ci_gpu_wait(stream));
    for (int row = 0; row < lists->rows; fetched += lengths[row++])
        CI_TRY(put_in_order(s, fetched, lengths[row], places, &sifted[row]));
    s->results->sifted = sifted;
    return CINFER_OK;
}

static cinfer_status try_sifting(sifter *s) {
    if (ci_row_of(s->results, 0, 0, &s->first) != CINFER_OK || s->first.count > MOST_ROW_VALUES ||
        s->results->row_count > MOST_ROWS)
        return CINFER_OK;
    CI_TRY(s->first.output->task == CINFER_TASK_DETECT ? sift_candidates(s) : sift_classes(s));
    return s->items ? fetch_lists(s) : CINFER_OK;
}

cinfer_status ci_sift(cinfer_net *net, cinfer_results *results) {
    sifter s = {net, results};
    const cinfer_status status = try_sifting(&s);
    if (status != CINFER_OK)
        ci_gpu_wait(net->own_stream); /* a copy may be under way */
    ci_pool_free(&s.pool);
    return status;
}

#endif
