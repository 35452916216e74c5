/* Batch norm with running statistics. weights[0..3] are its weight and bias, which may be NULL, mean and variance. */
#pragma once

#include "core/step.h"

CI_C_BEGIN

typedef struct {
    float eps;
} ci_batch_norm;

/* The layer as y = scale * x + shift in one channel. */
void ci_batch_norm_channel(const ci_node *node, int64_t channel, double *scale, double *shift);
/* The same for all channels, as constants of the step. */
cinfer_status ci_batch_norm_constants(ci_step *step, const ci_node *node, const float **scales, const float **shifts);

CI_C_END
