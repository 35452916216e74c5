/* Layer normalisation over the trailing axes:
 *
 *     output = (input - mean) / sqrt(variance + eps) * weight + bias
 *
 * weights[0] and weights[1] are the weight and the bias; either may be NULL. */
#pragma once

#include "core/step.h"

CI_C_BEGIN

typedef struct {
    int axes;
    float eps;
} ci_layer_norm;

/* The tensors as `groups` sets of `rows` rows, each set with its own mean and variance. A row is the last axis. */
typedef struct {
    int64_t groups, rows, columns;
    int64_t input_pitch, output_pitch; /* elements from one row to the next */
    float eps;
} ci_layer_norm_task;

ci_layer_norm_task ci_layer_norm_task_of(const ci_node *node);

/* For `prepare`: the weight and the bias as floats on the step's device, with ones and zeros for absent ones. */
cinfer_status ci_layer_norm_affine(ci_step *step, const ci_node *node, const float **weight, const float **bias);

extern const ci_layer_type ci_layer_norm_type;

CI_C_END
