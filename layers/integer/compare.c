#include "kernels/typed/typed.h"

static const char *const functions[] = {"equal", "not_equal", "less", "less_equal", "greater", "greater_equal", NULL};

static const ci_attr attrs[] = {
    {"function", CI_ATTR_CHOICE, 0, NULL, 0, 0, "What must hold between the first input and the second.", functions},
    {0}};

static ci_dtype dtype(const ci_node *node, int input) {
    return input == CI_RESULT ? CI_BOOL : ci_type_as_given(node, input);
}

static cinfer_status run(ci_step *step) { return ci_compute_typed(step, CI_EQUAL + *(const int *)step->node->attrs); }

static const ci_impl *const impls[] = {CI_CPU_AND_CUDA("compare", .run = run) NULL};

const ci_layer_type ci_compare_type = {
    .name = "compare",
    .help = "Compares two tensors of any types, with NumPy's broadcasting, and gives booleans. A NaN equals nothing.",
    .min_inputs = 2,
    .max_inputs = 2,
    .attrs = attrs,
    .attrs_size = sizeof(int),
    .shape = ci_broadcast_shape,
    .dtype = dtype,
    .impls = impls,
};
