/* The layers that combine two tensors element by element. */
#include "kernels/elementwise/elementwise.h"

#define BINARY_TYPE(stem, operation, text)                                                                             \
    static cinfer_status run_##stem(ci_step *step) {                                                                   \
        return ci_finish_elementwise(step, operation, ci_input_of(step->node, 1), NULL);                               \
    }                                                                                                                  \
    static const ci_impl *const stem##_impls[] = {                                                                     \
        CI_ELEMENTWISE_IMPLS(#stem, .propose = ci_propose_with_activation, .run = run_##stem) NULL};                   \
    const ci_layer_type ci_##stem##_type = {.name = #stem,                                                             \
                                            .help = text ", with NumPy's broadcasting.",                               \
                                            .min_inputs = 2,                                                           \
                                            .max_inputs = 2,                                                           \
                                            .shape = ci_broadcast_shape,                                               \
                                            .mixed_axes = ci_mixes_none,                                               \
                                            .impls = stem##_impls}

BINARY_TYPE(add, CI_ADD, "Adds its inputs");
BINARY_TYPE(sub, CI_SUB, "Subtracts the second input from the first");
BINARY_TYPE(mul, CI_MUL, "Multiplies its inputs");
BINARY_TYPE(div, CI_DIV, "Divides the first input by the second");
BINARY_TYPE(pow, CI_POW, "Raises the first input to the power of the second");
BINARY_TYPE(min, CI_MIN, "Takes the smaller element, or a NaN if either is one");
BINARY_TYPE(max, CI_MAX, "Takes the larger element, or a NaN if either is one");
