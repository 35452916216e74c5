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
