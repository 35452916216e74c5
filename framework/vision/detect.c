/* Boxes: the candidates that pass the threshold, less those that better ones hide. */
#include "vision/detector.h"

#include <stdlib.h>

/* ---------------------------------------------------------------- boxes */

/* ProbIoU (Llerena and others, 2021): each box stands for the Gaussian with its mean and covariance, and their overlap
 * is 1 less the Hellinger distance between those. */
static double oriented_overlap(const float a[5], const float b[5]) {
    double xx = 0, yy = 0, xy = 0, spread = 1; /* the mean covariance, and the geometric mean of the determinants */
    for (int i = 0; i < 2; i++) {
        const float *box = i ? b : a;
        const double along = (double)box[2] * box[2] / 12, across = (double)box[3] * box[3] / 12;
        const double swing = (along - across) / 4, twice = 2.0 * box[4];
        xx += (along + across) / 4 + swing * cos(twice);
        yy += (along + across) / 4 - swing * cos(twice);
        xy += swing * sin(twice);
        spread *= sqrt(along * across);
    }
    const double dx = (double)a[0] - b[0], dy = (double)a[1] - b[1], determinant = xx * yy - xy * xy;
    if (!(spread > 0 && determinant > 0))
        return 0;
    const double apart = (yy * dx * dx - 2 * xy * dx * dy + xx * dy * dy) / determinant;
    return 1 - sqrt(fmax(1 - sqrt(spread / determinant) * exp(-apart / 8), 0));
}

/* Does the better hit hide the other? */
static bool hides(const ci_decoding *rules, const ci_hit *better, const ci_hit *hit) {
    return better->index == hit->index && (rules->angle ? oriented_overlap(better->box, hit->box)
                                                        : ci_upright_overlap(better->box, hit->box)) > rules->iou;
}

/* ---------------------------------------------------------------- hits */

static cinfer_status add_hit(const ci_detector *d, ci_hit hit, ci_hits *hits) {
    hit.box[4] = d->rules.angle ? ci_field_at(&d->extras, hit.candidate, d->extra_count - 1) : 0;
    if (!ci_read_box(d, &d->box, &hit) || !isfinite(hit.box[4]))
        return ci_fail(CINFER_ERROR_OVERFLOW, "its boxes are not finite");
    if (hits->count == hits->room) {
        const int room = (int)ci_min(2 * (int64_t)hits->room + 64, INT32_MAX);
        ci_hit *grown = realloc(hits->at, (size_t)room * sizeof *grown);
        if (!grown)
            return ci_no_memory();
        hits->at = grown;
        hits->room = room;
    }
    hits->at[hits->count++] = hit;
    return CINFER_OK;
}

/* Anything but a score in a score's place shows that the head is not what it is taken for. */
static cinfer_status read_scores(ci_scores kind, const ci_field *field, int candidate, int count, double *scores) {
    const double slack = 0.01;
    CI_TRY(ci_score(kind, field->first + candidate * field->candidate_step, field->step, count, scores));
    for (int i = 0; i < count; i++)
        if (fabs(scores[i] - 0.5) > 0.5 + slack)
            return ci_fail(CINFER_ERROR_FORMAT,
                           "it has %.3g where its head has a score from 0 to 1. If that is a logit, set \"scores\" to "
                           "\"sigmoid\"; if a class number, \"head\" to \"end_to_end\"; else \"masks\", \"keypoints\" "
                           "or \"angle\"",
                           scores[i]);
    return CINFER_OK;
}

static cinfer_status add_numbered(const ci_detector *d, int candidate, double score, ci_hits *hits) {
    const float number = ci_field_at(&d->class_number, candidate, 0);
    if (!(number >= 0 && number < (float)d->classes && number == floorf(number)))
        return ci_fail(CINFER_ERROR_FORMAT, "it has %g where its head has a class from 0 to %d", number,
                       d->classes - 1);
    return add_hit(d, (ci_hit){score, (int)number, candidate}, hits);
}

/* A candidate stands for its best class, or with "multi_label" for each. */
static cinfer_status gather(const ci_detector *d, int candidate, double *scores, ci_hits *hits) {
    const ci_decoding *rules = &d->rules;
    double objectness = 1;
    if (d->objectness.first) {
        const ci_scores kind = rules->scores == CI_SCORES_NONE ? CI_SCORES_NONE : CI_SCORES_SIGMOID;
        CI_TRY(read_scores(kind, &d->objectness, candidate, 1, &objectness));
        if (objectness <= rules->threshold)
            return CINFER_OK;
    }
    CI_TRY(read_scores(rules->scores, &d->scores, candidate, d->logits, scores));
    if (d->class_number.first)
        return *scores > rules->threshold ? add_numbered(d, candidate, *scores, hits) : CINFER_OK;
    ci_hit best = {rules->threshold, -1, candidate};
    for (int c = 0; c < d->classes; c++) {
        const ci_hit hit = {scores[c] * objectness, c, candidate};
        if (hit.score > best.score && rules->multi_label)
            CI_TRY(add_hit(d, hit, hits));
        else if (hit.score > best.score)
            best = hit;
    }
    return best.index < 0 ? CINFER_OK : add_hit(d, best, hits);
}

/* Boxes in the other units all lie within the first pixel or two, or reach many times past the input. */
static cinfer_status check_units(const ci_row *row, const ci_detector *d, const ci_hits *hits) {
    const float side = (float)ci_max(row->placement->axes[0].input, row->placement->axes[1].input);
    const bool in_pixels = d->rules.units == CI_UNITS_PIXELS;
    float reach = 0;
    for (int i = 0; i < hits->count; i++)
        reach = fmaxf(reach, ci_reach_of(&hits->at[i]));
    if (row->output->decoding->units != CI_UNITS_DEFAULT || side < 8 || !reach ||
        (in_pixels ? reach > 1.5f : reach < 3 * side))
        return CINFER_OK;
    return ci_fail(CINFER_ERROR_FORMAT, "its boxes reach %.3g pixels in an input of %.0f: set \"units\" to \"%s\"",
                   reach, side, in_pixels ? "fraction" : "pixels");
}

static int better_first(const void *a, const void *b) { return ci_is_better(b, a) - ci_is_better(a, b); }

/* Drops each box that overlaps a better one of its class too much. An upright box that has been dropped hides no
 * other, but an oriented one does, as in Ultralytics. Those kept move to the front, past those dropped. */
static void suppress(const ci_decoding *rules, ci_hits *hits) {
    ci_hit *at = hits->at;
    if (hits->count > 1)
        qsort(at, (size_t)hits->count, sizeof *at, better_first);
    int kept = 0;
    for (int i = 0; i < hits->count && kept < rules->max_boxes; i++) {
        const ci_hit hit = at[i];
        bool hidden = false;
        for (int k = 0; rules->iou < 1 && k < (rules->angle ? i : kept) && !hidden; k++)
            hidden = hides(rules, &at[k], &hit);
        if (!hidden)
            at[i] = at[kept], at[kept++] = hit;
    }
    hits->count = kept;
}

static cinfer_status detect(const ci_row *row, const ci_detector *d, double *scores, ci_hits *hits) {
    for (int i = 0; i < d->candidates; i++)
        if (ci_may_pass(&d->sieve, i))
            CI_TRY(gather(d, i, scores, hits));
    CI_TRY(check_units(row, d, hits));
    suppress(&d->rules, hits);
    return CINFER_OK;
}

cinfer_status ci_find_hits(const ci_row *row, const ci_detector *detector, ci_hits *hits) {
    double *scores = malloc((size_t)detector->logits * sizeof *scores);
    const cinfer_status status = scores ? detect(row, detector, scores, hits) : ci_no_memory();
    free(scores);
    return status;
}

cinfer_status ci_detect(const ci_row *row, int limit, ci_findings *findings) {
    ci_detector d;
    CI_TRY(ci_detector_of(row, &d));
    ci_hits hits = {0};
    cinfer_status status = ci_find_hits(row, &d, &hits);
    if (status == CINFER_OK)
        status = ci_describe_hits(row, &d, hits.at, hits.count, limit, findings);
    free(hits.at);
    return status;
}
