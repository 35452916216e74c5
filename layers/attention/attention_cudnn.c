#include "core/step.h"

static void propose(ci_step *step) { ci_decline(step, "not written yet"); }

const ci_impl ci_attention_cudnn = {.name = "attention_cudnn", .backend = CI_CUDNN, .propose = propose};
