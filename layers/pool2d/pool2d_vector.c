#include "core/step.h"

static void propose(ci_step *step) { ci_decline(step, "not written yet"); }

const ci_impl ci_pool2d_vector = {.name = "pool2d_vector", .backend = CI_CPU, .propose = propose};
