#include "core/step.h"

static void propose(ci_step *step) { ci_decline(step, "not written yet"); }

const ci_impl ci_pool2d_cudnn = {.name = "pool2d_cudnn", .backend = CI_CUDNN, .propose = propose};
