/* A group norm's attributes, and the step between its two reductions and its last pass: from the statistics of each
 * channel of each image to the scale and shift that normalise it. */
#pragma once

#include "common/common.h"

CI_C_BEGIN

typedef struct {
    int groups; /* 0 in an instance norm */
    float eps;
} ci_group_norm;

/* Each array has a row of `pitch` floats for each image. */
typedef struct {
    int64_t batch, channels, group_size, pitch;
    float pixels, eps;
    const float *weight, *bias; /* either may be NULL */
    float *means, *squares;     /* the sum of squares is taken about the channel's own mean */
    float *scales, *shifts;
} ci_group_statistics;

cinfer_status ci_group_scales_on_gpu(ci_step *step, const ci_group_statistics *s);

CI_C_END
