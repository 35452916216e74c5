/* Padding at one input shape. */
#pragma once

#include "common/common.h"

CI_C_BEGIN

typedef enum { CI_PAD_CONSTANT, CI_PAD_REFLECT, CI_PAD_EDGE, CI_PAD_WRAP } ci_pad_mode;

/* The layer's attributes. */
typedef struct {
    ci_ints before, after;
    ci_pad_mode mode;
    float value;
} ci_pad;

typedef struct {
    int64_t in, out, before, in_stride, out_stride;
} ci_pad_axis;

/* Axis 0 lies innermost in the output. */
typedef struct {
    ci_pad_mode mode;
    float value;
    int rank;
    ci_pad_axis axes[CI_MAX_RANK];
    const void *input;
    void *output;
} ci_padding;

cinfer_status ci_pad_on_gpu(ci_step *step, const ci_padding *padding);

CI_C_END

/* The input's index that an index of the output takes, or -1 for the constant. */
CI_INLINE int64_t ci_pad_source(ci_pad_mode mode, const ci_pad_axis *axis, int64_t index) {
    const int64_t at = index - axis->before, last = axis->in - 1;
    if (at >= 0 && at <= last)
        return at;
    if (mode == CI_PAD_CONSTANT)
        return -1;
    if (mode == CI_PAD_EDGE || !last)
        return at < 0 ? 0 : last;
    const int64_t period = mode == CI_PAD_WRAP ? axis->in : 2 * last;
    const int64_t rest = at % period, phase = rest < 0 ? rest + period : rest;
    return phase <= last ? phase : period - phase;
}
