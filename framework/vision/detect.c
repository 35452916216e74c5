/* Boxes from YOLO-style and DETR-style outputs. */
#include "vision/results.h"

#include <math.h>
#include <stdlib.h>

/* Where one kind of value lies for each candidate. */
typedef struct {
    const float *first;
    int64_t candidate_step, step;
} field;

typedef struct {
    ci_decoding rules; /* without defaults */
    int64_t candidates, classes;
    int64_t logits; /* more than `classes` where the last means "no object" */
    field box, scores;
    bool has_objectness; /* right after the box */
} head;

/* The next output, if it has a box for each of this one's rows. */
static const cinfer_tensor *detr_boxes(const ci_row *row) {
    const cinfer_tensor *next = cinfer_results_output(row->results, row->index + 1);
    const bool fits = next && next->rank == 3 && next->shape[0] == row->results->row_count &&
                      next->shape[1] == row->shape[0] && next->shape[2] == 4;
    return fits ? next : NULL;
}

static cinfer_status read_detr(const ci_row *row, head *h) {
    const cinfer_tensor *boxes = detr_boxes(row);
    if (!boxes)
        return ci_fail(CINFER_ERROR_FORMAT, "a DETR head needs its boxes, [batch, %lld, 4], as the next output",
                       (long long)row->shape[0]);
    h->candidates = row->shape[0];
    h->logits = row->shape[1];
    const bool apart = h->rules.scores == CI_SCORES_SIGMOID || h->rules.made_by == CI_SCORES_SIGMOID;
    h->classes = h->logits - (apart ? 0 : 1);
    if (h->classes < 1)
        return ci_fail(CINFER_ERROR_FORMAT,
                       "it has one value for each query, whose softmax is always 1: set \"scores\" to \"sigmoid\"");
    h->box = (field){(const float *)boxes->data + row->row * h->candidates * 4, 4, 1};
    h->scores = (field){row->values, h->logits, 1};
    /* A list may name "no object" too. A file's extra line could as well be a heading. */
    return row->output->label_count == h->logits && !h->rules.labels_in_file ? CINFER_OK
                                                                             : ci_check_labels(row, h->classes);
}

/* Either axis may run over the candidates: the labels tell which, else the longer does. An output has objectness if it
 * is laid out like YOLOv5's rather than YOLOv8's. A list of labels overrules that, but a file may have a line too many.
 */
static cinfer_status read_yolo(const ci_row *row, head *h) {
    const int labels = row->output->label_count;
    const ci_head kind = h->rules.head;
    int axis = row->shape[0] < row->shape[1] ? 0 : 1; /* that runs over a candidate's values */
    for (int tries = 0; labels && tries < 2; tries++, axis ^= 1) {
        const int64_t extra = row->shape[axis] - labels;
        if ((extra == 4 && kind != CI_HEAD_YOLO_OBJECTNESS) || (extra == 5 && kind != CI_HEAD_YOLO))
            break;
    }
    const int64_t values = row->shape[axis];
    const bool by_layout = axis == 1 && values > 5, guessed = labels ? values == labels + 5 : by_layout;
    const bool objectness = kind == CI_HEAD_AUTO ? guessed : kind == CI_HEAD_YOLO_OBJECTNESS;
    if (kind == CI_HEAD_AUTO && h->rules.labels_in_file && values - labels == (by_layout ? 4 : 5))
        return ci_fail(CINFER_ERROR_FORMAT,
                       "its layout means %lld classes, but the labels file has %d lines: %s, or set \"head\" to \"%s\"",
                       (long long)values - (by_layout ? 5 : 4), labels,
                       by_layout ? "remove its heading" : "add the missing one",
                       by_layout ? "yolo" : "yolo_objectness");
    h->candidates = row->shape[1 - axis];
    h->classes = h->logits = values - (objectness ? 5 : 4);
    if (h->classes < 1)
        return ci_fail(CINFER_ERROR_FORMAT, "%lld values are too few for a box and its scores", (long long)values);

    h->box = axis ? (field){row->values, values, 1} : (field){row->values, 1, h->candidates};
    h->has_objectness = objectness;
    h->scores = h->box;
    h->scores.first += (values - h->classes) * h->box.step;
    return ci_check_labels(row, h->classes);
}

static cinfer_status read_head(const ci_row *row, head *h) {
    if (row->rank != 2)
        return ci_fail(CINFER_ERROR_FORMAT, "\"detect\" needs a tensor of rank 3, not %d", row->rank + 1);
    *h = (head){*row->output->decoding};
    ci_decoding *rules = &h->rules;
    const bool detr = rules->head == CI_HEAD_DETR || (rules->head == CI_HEAD_AUTO && detr_boxes(row));
    if (rules->scores == CI_SCORES_DEFAULT)
        rules->scores = detr ? CI_SCORES_SOFTMAX : CI_SCORES_NONE;
    if (rules->units == CI_UNITS_DEFAULT)
        rules->units = detr ? CI_UNITS_FRACTION : CI_UNITS_PIXELS;
    if (rules->threshold < 0)
        rules->threshold = detr ? 0.5f : 0.25f;
    if (rules->iou < 0)
        rules->iou = detr ? 1 : 0.45f;
    return detr ? read_detr(row, h) : read_yolo(row, h);
}

/* In the input's pixels. */
static cinfer_status read_box(const head *h, const ci_placement *placement, int64_t candidate, float box[4]) {
    const float *values = h->box.first + candidate * h->box.candidate_step;
    for (int i = 0; i < 2; i++) {
        const float unit = h->rules.units == CI_UNITS_FRACTION ? (float)placement->axes[1 - i].input : 1;
        const float a = values[i * h->box.step] * unit, b = values[(i + 2) * h->box.step] * unit;
        box[i] = h->rules.box == CI_BOX_XYXY ? a : a - b / 2;
        box[i + 2] = h->rules.box == CI_BOX_XYXY ? b : a + b / 2;
        if (!isfinite(box[i]) || !isfinite(box[i + 2]))
            return ci_fail(CINFER_ERROR_OVERFLOW, "its boxes are not finite");
    }
    return CINFER_OK;
}

/* Anything else in a score's place shows that the head is not what it is taken for. */
static cinfer_status check_scores(const double *scores, int64_t count) {
    const double slack = 0.01;
    for (int64_t i = 0; i < count; i++)
        if (fabs(scores[i] - 0.5) > 0.5 + slack)
            return ci_fail(CINFER_ERROR_FORMAT,
                           "it has %.3g where its head has a score from 0 to 1. If that is a logit, set \"scores\" to "
                           "\"sigmoid\". Mask coefficients, keypoints, angles and class numbers can't be read",
                           scores[i]);
    return CINFER_OK;
}

/* Each candidate stands for its best class. */
static cinfer_status gather(const ci_row *row, const head *h, double *scores, ci_findings *findings) {
    for (int64_t i = 0; i < h->candidates; i++) {
        double objectness = 1;
        if (h->has_objectness) {
            const ci_scores kind = h->rules.scores == CI_SCORES_NONE ? CI_SCORES_NONE : CI_SCORES_SIGMOID;
            CI_TRY(ci_score(kind, h->box.first + i * h->box.candidate_step + 4 * h->box.step, 1, 1, &objectness));
            CI_TRY(check_scores(&objectness, 1));
            if (objectness <= h->rules.threshold)
                continue;
        }
        CI_TRY(ci_score(h->rules.scores, h->scores.first + i * h->scores.candidate_step, h->scores.step, h->logits,
                        scores));
        CI_TRY(check_scores(scores, h->logits));
        cinfer_finding best = {.score = -INFINITY};
        for (int c = 0; c < h->classes; c++)
            if (scores[c] * objectness > best.score)
                best = (cinfer_finding){.index = c, .score = scores[c] * objectness};
        if (best.score > h->rules.threshold) {
            CI_TRY(read_box(h, row->placement, i, best.box));
            CI_TRY(ci_findings_add(findings, best));
        }
    }
    return CINFER_OK;
}

/* Boxes in the other units all lie within the first pixel or two, or reach many times past the input. */
static cinfer_status check_units(const ci_row *row, const head *h, const ci_findings *findings) {
    const float side = (float)ci_max(row->placement->axes[0].input, row->placement->axes[1].input);
    const bool in_pixels = h->rules.units == CI_UNITS_PIXELS;
    float reach = 0;
    for (int i = 0; i < findings->count; i++)
        reach = fmaxf(reach, fmaxf(findings->at[i].box[2], findings->at[i].box[3]));
    if (row->output->decoding->units != CI_UNITS_DEFAULT || side < 8 || !reach ||
        (in_pixels ? reach > 1.5f : reach < 3 * side))
        return CINFER_OK;
    return ci_fail(CINFER_ERROR_FORMAT, "its boxes reach %.3g pixels in an input of %.0f: set \"units\" to \"%s\"",
                   reach, side, in_pixels ? "fraction" : "pixels");
}

static float area(const float box[4]) { return fmaxf(box[2] - box[0], 0) * fmaxf(box[3] - box[1], 0); }

static float intersection_over_union(const float a[4], const float b[4]) {
    const float shared = area((float[]){fmaxf(a[0], b[0]), fmaxf(a[1], b[1]), fminf(a[2], b[2]), fminf(a[3], b[3])});
    return shared > 0 ? fminf(shared / (area(a) + area(b) - shared), 1) : 0;
}

/* Drops each box that overlaps a better one of its class too much. */
static void suppress(const ci_decoding *rules, ci_findings *findings) {
    ci_findings_sort(findings);
    cinfer_finding *at = findings->at;
    int kept = 0;
    for (int i = 0; i < findings->count && kept < rules->max_boxes; i++) {
        bool hidden = false;
        for (int k = 0; k < kept && !hidden; k++)
            hidden = at[k].index == at[i].index && intersection_over_union(at[k].box, at[i].box) > rules->iou;
        if (!hidden)
            at[kept++] = at[i];
    }
    findings->count = kept;
}

static void move_to_image(const ci_placement *placement, float box[4]) {
    for (int i = 0; i < 4; i++) {
        const ci_fit *fit = &placement->axes[1 - i % 2];
        box[i] = (float)fmin(fmax(((double)box[i] + fit->offset) * fit->source / fit->resized, 0), fit->source);
    }
}

cinfer_status ci_detect(const ci_row *row, ci_findings *findings) {
    head h;
    CI_TRY(read_head(row, &h));
    double *scores = malloc((size_t)h.logits * sizeof *scores);
    if (!scores)
        return ci_no_memory();
    const cinfer_status status = gather(row, &h, scores, findings);
    free(scores);
    CI_TRY(status);
    CI_TRY(check_units(row, &h, findings));
    suppress(&h.rules, findings);
    for (int i = 0; i < findings->count; i++)
        move_to_image(row->placement, findings->at[i].box);
    return CINFER_OK;
}
