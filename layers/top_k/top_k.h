/* Finding the best elements along an axis. */
#pragma once

#include "common/element.h"
#include "common/walk.h"

CI_C_BEGIN

/* Each position of `lines` is a line of the input, and one of the output, which gets the indices of its k best. */
typedef struct {
    ci_walk lines; /* over the output and the input */
    int64_t *output;
    ci_elements input;
    int64_t output_stride, input_stride;
    int size, k;
    bool smallest;
    int32_t nan_key;
} ci_ranking;

/* A GPU sorts chunks of a line, and keeps the best of each for the next round, as long as that halves them. */
enum { CI_SORTED_CHUNK = 4096, CI_MOST_KEPT = CI_SORTED_CHUNK / 2 };
/* Up to this k, it finds the best of many floats by their digits instead. */
enum { CI_MOST_SELECTED = 1024 };

typedef struct {
    int64_t key;
    int32_t index;
} ci_candidate;

cinfer_status ci_rank_on_gpu(ci_step *step, const ci_ranking *job);
bool ci_suits_radix(const ci_ranking *job);
cinfer_status ci_rank_by_radix(ci_step *step, const ci_ranking *job);

CI_C_END

/* The better element has the larger key. */
CI_INLINE ci_candidate ci_candidate_at(const ci_ranking *job, int64_t line, int index) {
    const int64_t at = line + index * job->input_stride;
    ci_candidate candidate = {0, index};
    if (ci_is_whole(job->input.dtype)) {
        candidate.key = ci_load_whole(job->input, at);
    } else {
        const float x = ci_load_float(job->input, at);
        int32_t bits;
        memcpy(&bits, &x, sizeof bits);
        candidate.key = x != x ? job->nan_key : bits < 0 ? -(bits & INT32_MAX) : bits;
    }
    candidate.key = job->smallest ? ~candidate.key : candidate.key;
    return candidate;
}

CI_INLINE bool ci_beats(ci_candidate a, ci_candidate b) { return a.key != b.key ? a.key > b.key : a.index < b.index; }
