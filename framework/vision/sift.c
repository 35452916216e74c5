#include "vision/sift.h"

bool ci_may_sift(const cinfer_results *results, int output) {
    const ci_output *first = results->outputs[0];
    if (!first || output > 1 || results->own[output].dtype != CINFER_FLOAT32)
        return false;
    if (first->task != CINFER_TASK_DETECT)
        return !output && first->task == CINFER_TASK_SEGMENT && !first->decoding->class_map;
    const ci_decoding *rules = first->decoding;
    if (!output)
        return rules->head != CI_HEAD_DETR && (rules->head != CI_HEAD_END_TO_END || rules->masks);
    const ci_output *second = results->outputs[1];
    return ci_may_sift(results, 0) && rules->masks && !rules->angle && (!second || second->task == CINFER_TASK_NONE);
}

#ifdef CI_WITH_CUDA

/* With these limits, a list's length fits 32 bits, and its row a grid. */
enum { MOST_ROWS = 65535, MOST_ROW_VALUES = 1 << 28 };

/* A list as long as half the output saves too little. */
static int room_for(const ci_row *first) { return (int)(first->count / 2); }

static cinfer_status sift_boxes(ci_sifter *s, const ci_row *first) {
    ci_boxes_params params = {.row_values = first->count};
    const ci_detector *d = &params.detector;
    if (ci_detector_of(first, &params.detector) != CINFER_OK || d->box.first != first->values || !d->sieve.count)
        return CINFER_OK;
    const ci_decoding *rules = &d->rules;
    params.value_count = (int)(first->count / d->candidates);
    params.suppresses =
        !rules->angle && !rules->multi_label && rules->scores != CI_SCORES_SOFTMAX && !d->class_number.first;
    /* The prototypes of masks are far larger than any list of candidates. */
    const int room = rules->masks && d->class_number.first ? (int)first->count + 1 : room_for(first);
    CI_TRY(ci_lists_start(s, s->results->row_count, (int)ci_ceil_div(d->candidates, 32), room));
    params.out = s->lists;
    return ci_boxes_launch(&s->net->context, &params);
}

static cinfer_status sift_classes(ci_sifter *s, const ci_row *first) {
    ci_classes_params params = {.row_values = first->count};
    if (ci_find_grid(first, &params.grid) != CINFER_OK)
        return CINFER_OK;
    int strips = 0;
    for (int row = 0; row < s->results->row_count; row++) {
        const ci_fit *fits = s->results->placements[row].axes;
        strips = (int)ci_max(strips, (int64_t)ci_strips_down(fits[0].source) * fits[1].source);
    }
    const size_t cells = (size_t)s->results->row_count * (size_t)(first->count / params.grid.channels);
    CI_TRY(ci_buffer_reserve(s->buffers->device, &s->buffers->cell_classes, cells * sizeof(int32_t)));
    CI_TRY(ci_send_blends(s, &params.grid, first->output->decoding->enlarge, NULL, 0, &params.enlarging));
    CI_TRY(ci_lists_start(s, s->results->row_count, strips, room_for(first)));
    params.out = s->lists;
    params.ranking = ci_ranking_of(&params.grid, first->output->decoding);
    params.cell_classes = s->buffers->cell_classes.data;
    return ci_classes_launch(&s->net->context, &params);
}

cinfer_status ci_sift_start(void *sifter) {
    ci_sifter *s = sifter;
    ci_row first;
    if (ci_row_of(s->results, 0, 0, &first) != CINFER_OK || first.count > MOST_ROW_VALUES ||
        s->results->row_count > MOST_ROWS)
        return CINFER_OK;
    CI_TRY(ci_image_buffers_of(s->net, &s->buffers));
    return first.output->task == CINFER_TASK_DETECT ? sift_boxes(s, &first) : sift_classes(s, &first);
}

cinfer_status ci_sift_finish(ci_sifter *sifter) {
    if (!sifter->lists.rows)
        return CINFER_OK;
    ci_sifted *sifted = ci_pool_alloc(&sifter->results->pool, (size_t)sifter->lists.rows, sizeof *sifted);
    bool whole = false;
    CI_TRY(sifted ? ci_lists_fetch(sifter, sifted, &whole) : ci_no_memory());
    sifter->results->sifted = whole ? sifted : NULL;
    return CINFER_OK;
}

#endif
