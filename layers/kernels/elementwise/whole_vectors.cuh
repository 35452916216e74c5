#pragma once

#include "kernels/elementwise/elementwise.h"

// The fast path of the elementwise engine, for a walk whose inputs have aligned vectors or repeat along axis 0. False
// if it can't serve.
bool compute_whole_vectors(ci_step *step, const ci_elementwise &job, const ci_walk &walk, cinfer_status *status);
