/* The kernel that turns a block's sums of channels into the gate of squeeze-and-excite. */
#pragma once

#include "kernels/product/sm80/block.h"

CI_C_BEGIN

typedef struct {
    const char *reduce, *restore;
    const float *reduce_shift, *restore_shift;
} ci_squeeze_weights;

bool ci_squeeze_fits(const ci_device *device, const ci_squeeze *squeeze);
cinfer_status ci_squeeze_pack(ci_step *step, const ci_squeeze *squeeze, ci_squeeze_weights *weights);
/* `sums` is [batch][parts][part_groups * CI_GROUP], and an image's parts add up `pixels` values. */
cinfer_status ci_squeeze_run(ci_step *step, const ci_squeeze *squeeze, const ci_squeeze_weights *weights,
                             const float *sums, int parts, int part_groups, int pixels);

CI_C_END
