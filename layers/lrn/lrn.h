/* Local response normalisation across channels. */
#pragma once

#include "common/walk.h"

typedef struct {
    int size;
    float alpha, beta, k;
} ci_lrn;

/* The channels from `first` up to `end` are those whose squares divide channel c. */
CI_INLINE int64_t ci_lrn_first(const ci_lrn *lrn, int64_t c) { return ci_max(c - lrn->size / 2, 0); }
CI_INLINE int64_t ci_lrn_end(const ci_lrn *lrn, int64_t c, int64_t channels) {
    return ci_min(c + (lrn->size + 1) / 2, channels);
}

CI_INLINE float ci_lrn_result(const ci_lrn *lrn, float x, float squares) {
    return x * powf(lrn->k + lrn->alpha / (float)lrn->size * squares, -lrn->beta);
}

/* Every axis of the input and the output but the channels. */
static inline ci_walk ci_lrn_pixels(const ci_node *node) {
    const ci_tensor *const tensors[CI_MAX_WALKED] = {ci_input_of(node, 0), &node->tensor};
    return ci_walk_of(tensors, ~(1u << 1));
}
