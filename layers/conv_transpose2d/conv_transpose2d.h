/* A transposed convolution, seen from its output: each pixel gathers from the input pixels whose filters reach it. */
#pragma once

#include "common/common.h"

CI_C_BEGIN

typedef struct {
    int in, out, kernel, stride, dilation, before;
} ci_transposed_axis;

typedef struct {
    ci_transposed_axis rows, columns;
    int in_channels, out_channels, groups;
    ci_tensor input, output;
    const void *weights; /* in the implementation's packing */
    const float *bias;   /* or NULL */
} ci_transposed;

/* Its sizes and tensors, without weights or bias. */
ci_transposed ci_transposed_of(const ci_node *node);
/* A `prepare` for a ci_transposed state, with the weights as floats: [tap][in_channels / groups][out_channels]. */
cinfer_status ci_transposed_prepare(ci_step *step);
/* All of that state but the weights. */
cinfer_status ci_transposed_describe(ci_step *step);

CI_C_END

/* The input position that reaches `out` through this tap, or -1. */
CI_INLINE int ci_spread_source(const ci_transposed_axis *s, int out, int tap) {
    const int distance = out + s->before - tap * s->dilation, in = distance / s->stride;
    return distance >= 0 && in * s->stride == distance && in < s->in ? in : -1;
}
