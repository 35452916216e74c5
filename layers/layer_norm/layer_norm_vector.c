#include "core/step.h"

static void propose(ci_step *step) { ci_decline(step, "not written yet"); }

const ci_impl ci_layer_norm_vector = {.name = "layer_norm_vector", .backend = CI_CPU, .propose = propose};
