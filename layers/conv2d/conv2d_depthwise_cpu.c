#include "core/step.h"

static void propose(ci_step *step) { ci_decline(step, "not written yet"); }

const ci_impl ci_conv2d_depthwise_cpu = {.name = "conv2d_depthwise_cpu", .backend = CI_CPU, .propose = propose};
