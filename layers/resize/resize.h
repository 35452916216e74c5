/* Resizing as tables: each row of the output is a weighted sum of a few rows of the input, and so is each column. */
#pragma once

#include "common/common.h"

CI_C_BEGIN

typedef struct {
    int index[4];
    float weight[4];
} ci_resize_taps;

typedef struct {
    int taps;                             /* in use: 1, 2 or 4 */
    const ci_resize_taps *rows, *columns; /* on the step's device */
} ci_resizing;

cinfer_status ci_resize_on_gpu(ci_step *step, const ci_resizing *resizing);

/* Does this resize layer only repeat each pixel `times` times along both axes? */
bool ci_resize_repeats(const ci_node *node, int times);

CI_C_END
