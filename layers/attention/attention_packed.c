#include "core/step.h"

static void propose(ci_step *step) { ci_decline(step, "not written yet"); }

const ci_impl ci_attention_packed = {.name = "attention_packed", .backend = CI_CPU, .propose = propose};
