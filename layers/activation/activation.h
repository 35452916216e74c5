#pragma once

#include "core/step.h"
#include "kernels/parts/activation.h"

CI_C_BEGIN

/* The layer's attributes with the function's own defaults filled in: `alpha` and `beta` where it has them, and for
 * identity, ReLU, ReLU6 and clip the `min` and `max` that make each a clamp. */
ci_activation ci_activation_of(const ci_node *node);

CI_C_END
