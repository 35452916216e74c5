/* Where a detector's output keeps what. */
#pragma once

#include "vision/grid.h"

CI_C_BEGIN

/* Where one kind of value lies for each candidate. */
typedef struct {
    const float *first;
    int64_t candidate_step, step;
} ci_field;

/* A quick test that most candidates fail: is one of these values outside the range of those that are valid but can't
 * reach the threshold? With a `count` of 0 there is no such test. */
typedef struct {
    ci_field field;
    int count;
    float low, high;
} ci_sieve;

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
    ci_sieve sieve;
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

typedef struct {
    ci_hit *at; /* from malloc */
    int count, room;
} ci_hits;

/* Those that are left after suppression, the best first. The caller frees them whatever the result. */
cinfer_status ci_find_hits(const ci_row *row, const ci_detector *detector, ci_hits *hits);

typedef struct {
    int first, end;
} ci_span;

/* The image's pixels that an upright hit's mask may have. */
typedef struct {
    ci_span rows, columns;
} ci_cutout;

ci_cutout ci_cutout_of(const ci_placement *placement, const ci_hit *hit);

/* Makes findings of the hits that are left after suppression, until there are `limit` unless that is 0. */
cinfer_status ci_describe_hits(const ci_row *row, const ci_detector *detector, const ci_hit *hits, int count, int limit,
                               ci_findings *findings);

CI_C_END

CI_INLINE float ci_field_at(const ci_field *field, int64_t candidate, int64_t i) {
    return field->first[candidate * field->candidate_step + i * field->step];
}

CI_INLINE bool ci_may_pass(const ci_sieve *sieve, int64_t candidate) {
    int inside = 0;
    for (int i = 0; i < sieve->count; i++) {
        const float value = ci_field_at(&sieve->field, candidate, i);
        inside += (value >= sieve->low) & (value <= sieve->high);
    }
    return !inside || inside < sieve->count;
}

/* Reads all but an angle from `field`, which stands for the detector's `box`. Returns whether they are finite. */
CI_INLINE bool ci_read_box(const ci_detector *d, const ci_field *field, ci_hit *hit) {
    float *box = hit->box;
    for (int i = 0; i < 2; i++) {
        const float a = ci_field_at(field, hit->candidate, i) * d->unit[i];
        const float b = ci_field_at(field, hit->candidate, i + 2) * d->unit[i];
        const bool as_it_is = d->rules.angle || d->rules.box == CI_BOX_XYXY;
        box[i] = as_it_is ? a : a - b / 2;
        box[i + 2] = as_it_is ? b : a + b / 2;
    }
    return isfinite(box[0]) && isfinite(box[1]) && isfinite(box[2]) && isfinite(box[3]);
}

CI_INLINE float ci_reach_of(const ci_hit *hit) { return fmaxf(hit->box[2], hit->box[3]); }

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
