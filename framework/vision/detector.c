/* Reads the layout of YOLO-style, DETR-style and end-to-end outputs. */
#include "vision/detector.h"

/* The output after this one, if it has that rank and a row for each image. */
static bool next_row(const ci_row *row, int rank, ci_row *next) {
    const cinfer_tensor *tensor = cinfer_results_output(row->results, row->index + 1);
    return tensor && tensor->rank == rank && tensor->shape[0] == row->results->row_count &&
           ci_row_of(row->results, row->index + 1, row->row, next) == CINFER_OK;
}

static bool find_detr_boxes(const ci_row *row, ci_row *boxes) {
    return next_row(row, 3, boxes) && boxes->shape[0] == row->shape[0] && boxes->shape[1] == 4;
}

static ci_field shifted(ci_field field, int64_t values) {
    field.first += values * field.step;
    return field;
}

static cinfer_status read_detr(const ci_row *row, ci_detector *d) {
    ci_row boxes;
    if (!find_detr_boxes(row, &boxes))
        return ci_fail(CINFER_ERROR_FORMAT, "a DETR head needs its boxes, [batch, %lld, 4], as the next output",
                       (long long)row->shape[0]);
    if (d->extra_count)
        return ci_fail(CINFER_ERROR_FORMAT, "a DETR head has no place for keypoints or an angle");
    d->candidates = row->shape[0];
    d->logits = (int)row->shape[1];
    const bool apart = d->rules.scores == CI_SCORES_SIGMOID || d->rules.made_by == CI_SCORES_SIGMOID;
    d->classes = d->logits - (apart ? 0 : 1);
    if (d->classes < 1)
        return ci_fail(CINFER_ERROR_FORMAT,
                       "it has one value for each query, whose softmax is always 1: set \"scores\" to \"sigmoid\"");
    d->box = (ci_field){boxes.values, 4, 1};
    d->scores = (ci_field){row->values, d->logits, 1};
    /* A list may name "no object" too. A file's extra line could as well be a heading. */
    return row->output->label_count == d->logits && !d->rules.labels_in_file ? CINFER_OK
                                                                             : ci_check_labels(row, d->classes);
}

/* `axis` runs over a candidate's values, of which the box is first and the extras are last. */
static void lay_out(const ci_row *row, int axis, ci_detector *d) {
    d->candidates = row->shape[1 - axis];
    d->box = axis ? (ci_field){row->values, row->shape[1], 1} : (ci_field){row->values, 1, d->candidates};
    if (row->sifted) {
        d->candidates = row->sifted->count / row->shape[axis];
        d->box = (ci_field){row->values, row->shape[axis], 1};
    }
    d->extras = shifted(d->box, row->shape[axis] - d->extra_count);
}

/* Either axis may run over the candidates: the labels tell which, else the longer does. An output has objectness if it
 * is laid out like YOLOv5's rather than YOLOv8's. A list of labels overrules that, but a file may have a line too many.
 */
static cinfer_status read_yolo(const ci_row *row, ci_detector *d) {
    const int labels = row->output->label_count, given = d->rules.candidate_axis;
    const ci_head kind = d->rules.head;
    int axis = given ? 2 - given : row->shape[0] < row->shape[1] ? 0 : 1;
    for (int tries = 0; labels && !given && tries < 2; tries++, axis ^= 1) {
        const int64_t others = row->shape[axis] - d->extra_count - labels;
        if ((others == 4 && kind != CI_HEAD_YOLO_OBJECTNESS) || (others == 5 && kind != CI_HEAD_YOLO))
            break;
    }
    const int values = (int)row->shape[axis] - d->extra_count;
    const bool by_layout = axis == 1 && values > 5, guessed = labels ? values == labels + 5 : by_layout;
    const bool objectness = kind == CI_HEAD_AUTO ? guessed : kind == CI_HEAD_YOLO_OBJECTNESS;
    if (kind == CI_HEAD_AUTO && d->rules.labels_in_file && values - labels == (by_layout ? 4 : 5))
        return ci_fail(CINFER_ERROR_FORMAT,
                       "its layout means %d classes, but the labels file has %d lines: %s, or set \"head\" to \"%s\"",
                       values - (by_layout ? 5 : 4), labels, by_layout ? "remove its heading" : "add the missing one",
                       by_layout ? "yolo" : "yolo_objectness");
    d->classes = d->logits = values - (objectness ? 5 : 4);
    if (d->classes < 1)
        return ci_fail(CINFER_ERROR_FORMAT, "%lld values are too few for a box%s and its scores",
                       (long long)row->shape[axis], d->extra_count ? ", what it carries" : "");
    lay_out(row, axis, d);
    d->objectness = objectness ? shifted(d->box, 4) : d->objectness;
    d->scores = shifted(d->box, values - d->classes);
    return ci_check_labels(row, d->classes);
}

static cinfer_status read_end_to_end(const ci_row *row, ci_detector *d) {
    const int axis = d->rules.candidate_axis == 2 ? 0 : 1;
    if (row->shape[axis] != 6 + d->extra_count)
        return ci_fail(CINFER_ERROR_FORMAT,
                       "an end-to-end head has a box, a score, a class and %d more values for each candidate, but this "
                       "has %lld in all",
                       d->extra_count, (long long)row->shape[axis]);
    if (d->rules.scores == CI_SCORES_SOFTMAX)
        return ci_fail(CINFER_ERROR_FORMAT, "an end-to-end head has one score, whose softmax is always 1");
    lay_out(row, axis, d);
    d->scores = shifted(d->box, 4);
    d->class_number = shifted(d->box, 5);
    d->logits = 1;
    d->classes = row->output->label_count ? row->output->label_count : 1 << 24;
    return CINFER_OK;
}

static cinfer_status count_extras(const ci_row *row, ci_detector *d) {
    const ci_decoding *rules = &d->rules;
    ci_row prototypes;
    if (rules->masks && !next_row(row, 4, &prototypes))
        return ci_fail(CINFER_ERROR_FORMAT,
                       "\"masks\" need their prototypes, [batch, coefficients, height, width], as the next output");
    d->prototypes = rules->masks ? ci_grid_of(&prototypes, false) : d->prototypes;
    d->extra_count = d->prototypes.channels + rules->keypoints * (rules->keypoint_scores ? 3 : 2) + rules->angle;
    return CINFER_OK;
}

/* Objectness bounds a candidate's score. Without it, a softmax makes each value depend on the others. */
static ci_sieve sieve_of(const ci_detector *d) {
    const float threshold = d->rules.threshold, margin = 0.01f;
    ci_sieve sieve = {d->scores, d->rules.scores == CI_SCORES_SOFTMAX ? 0 : d->logits, 0, threshold};
    if (d->objectness.first)
        sieve.field = d->objectness, sieve.count = 1;
    if (d->rules.scores != CI_SCORES_NONE)
        sieve.low = -INFINITY, sieve.high = logf(threshold) - log1pf(-threshold) - margin;
    return sieve;
}

cinfer_status ci_detector_of(const ci_row *row, ci_detector *detector) {
    if (row->rank != 2)
        return ci_fail(CINFER_ERROR_FORMAT, "\"detect\" needs a tensor of rank 3, not %d", row->rank + 1);
    *detector = (ci_detector){*row->output->decoding};
    ci_decoding *rules = &detector->rules;
    const bool detr =
        rules->head == CI_HEAD_DETR || (rules->head == CI_HEAD_AUTO && find_detr_boxes(row, &(ci_row){0}));
    const bool end_to_end = rules->head == CI_HEAD_END_TO_END;
    if (rules->scores == CI_SCORES_DEFAULT)
        rules->scores = detr ? CI_SCORES_SOFTMAX : CI_SCORES_NONE;
    if (rules->units == CI_UNITS_DEFAULT)
        rules->units = detr ? CI_UNITS_FRACTION : CI_UNITS_PIXELS;
    if (rules->threshold < 0)
        rules->threshold = detr ? 0.5f : 0.25f;
    if (rules->iou < 0)
        rules->iou = detr || end_to_end ? 1 : 0.45f;
    for (int i = 0; i < 2; i++)
        detector->unit[i] = rules->units == CI_UNITS_FRACTION ? (float)row->placement->axes[1 - i].input : 1;
    CI_TRY(count_extras(row, detector));
    CI_TRY(detr ? read_detr(row, detector) : end_to_end ? read_end_to_end(row, detector) : read_yolo(row, detector));
    detector->sieve = sieve_of(detector);
    return CINFER_OK;
}
