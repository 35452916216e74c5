#include "core/step.h"

static void propose(ci_step *step) { ci_decline(step, "not written yet"); }

const ci_impl ci_dense_cublas = {.name = "dense_cublas", .backend = CI_CUBLAS, .propose = propose};
