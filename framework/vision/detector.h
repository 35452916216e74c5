/* Where a detector's output keeps what, and the arithmetic on its boxes. */
#pragma once

#include "vision/grid.h"

CI_C_BEGIN

/* Where one kind of value lies for each candidate. */
typedef struct {
    const float *first;
    int64_t candidate_step, step;
} ci_field;

/* One image's. */
typedef struct {
    ci_decoding rules; /* without defaults */
    int64_t candidates;
    int classes; /* for an end-to-end head, how many there may be */
    int logits;  /* scores of a candidate: more than `classes` where the last means "no object" */
    ci_field box, scores;
    ci_field objectness, class_number; /* `first` is NULL where the head has none */
    ci_field extras;                   /* mask coefficients, keypoints and the angle */
    int extra_count;
    ci_grid prototypes; /* of masks, with a channel for each coefficient */
    float unit[2];      /* the input's pixels to one of a box's x, and of its y */
} ci_detector;

cinfer_status ci_detector_of(const ci_row *row, ci_detector *detector);

/* A class of a candidate that has passed the threshold. */
typedef struct {
    double score;
    int index, candidate;
    float box[5]; /* in the input's pixels: left, top, right and bottom, or with an angle x, y, width, height, angle */
} ci_hit;

/* Makes findings of the hits that are left after suppression, until there are `limit` unless that is 0. */
cinfer_status ci_describe_hits(const ci_row *row, const ci_detector *detector, const ci_hit *hits, int count, int limit,
                               ci_findings *findings);

CI_C_END

CI_INLINE float ci_field_at(const ci_field *field, int64_t candidate, int64_t i) {
    return field->first[candidate * field->candidate_step + i * field->step];
}

/* Returns whether it is finite. */
CI_INLINE bool ci_read_box(const ci_detector *d, ci_hit *hit) {
    float *box = hit->box;
    for (int i = 0; i < 2; i++) {
        const float a = ci_field_at(&d->box, hit->candidate, i) * d->unit[i];
        const float b = ci_field_at(&d->box, hit->candidate, i + 2) * d->unit[i];
        const bool as_it_is = d->rules.angle || d->rules.box == CI_BOX_XYXY;
        box[i] = as_it_is ? a : a - b / 2;
        box[i + 2] = as_it_is ? b : a + b / 2;
    }
    box[4] = d->rules.angle ? ci_field_at(&d->extras, hit->candidate, d->extra_count - 1) : 0;
    return isfinite(box[0]) && isfinite(box[1]) && isfinite(box[2]) && isfinite(box[3]) && isfinite(box[4]);
}

CI_INLINE bool ci_is_better(const ci_hit *a, const ci_hit *b) {
    if (a->score != b->score)
        return a->score > b->score;
    return a->index != b->index ? a->index < b->index : a->candidate < b->candidate;
}

CI_INLINE float ci_area(float left, float top, float right, float bottom) {
    return fmaxf(right - left, 0) * fmaxf(bottom - top, 0);
}

CI_INLINE float ci_upright_overlap(const float a[4], const float b[4]) {
    const float shared = ci_area(fmaxf(a[0], b[0]), fmaxf(a[1], b[1]), fminf(a[2], b[2]), fminf(a[3], b[3]));
    const float both = ci_area(a[0], a[1], a[2], a[3]) + ci_area(b[0], b[1], b[2], b[3]);
    return shared > 0 ? fminf(shared / (both - shared), 1) : 0;
}

/* ProbIoU (Llerena and others, 2021): each box stands for the Gaussian with its mean and covariance, and their overlap
 * is 1 less the Hellinger distance between those. */
CI_INLINE double ci_oriented_overlap(const float a[5], const float b[5]) {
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
CI_INLINE bool ci_hides(const ci_decoding *rules, const ci_hit *better, const ci_hit *hit) {
    return better->index == hit->index && (rules->angle ? ci_oriented_overlap(better->box, hit->box)
                                                        : ci_upright_overlap(better->box, hit->box)) > rules->iou;
}
