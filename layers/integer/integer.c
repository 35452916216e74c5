#include "kernels/typed/typed.h"

static const char *const functions[] = {"add",       "sub",        "mul",         "floor_div", "trunc_div", "floor_mod",
                                        "trunc_mod", "pow",        "min",         "max",       "and",       "or",
                                        "xor",       "shift_left", "shift_right", NULL};

static const ci_attr attrs[] = {{"function", CI_ATTR_CHOICE, 0, NULL, 0, 0,
                                 "`floor_div` and `floor_mod` are Python's `//` and `%`; the `trunc` ones are C's.",
                                 functions},
                                {0}};

static ci_dtype dtype(const ci_node *node, int input) {
    const ci_dtype own = input == CI_RESULT ? ci_common_type(node, 0) : ci_input_of(node, input)->dtype;
    return ci_is_whole(own) ? own : CI_I64;
}

static void explain_fault(const ci_node *node, int64_t value) {
    (void)node;
    ci_error_set("it divides %" PRId64 " by zero", value);
}

static cinfer_status run(ci_step *step) {
    return ci_compute_typed(step, CI_WHOLE_ADD + *(const int *)step->node->attrs);
}

static const ci_impl *const impls[] = {CI_CPU_AND_CUDA("integer", .run = run) NULL};

const ci_layer_type ci_integer_type = {
    .name = "integer",
    .help = "Arithmetic and logic on two tensors of integers or booleans, with NumPy's broadcasting. The result has "
            "the wider of their types, and wraps around. Dividing by zero is an error.",
    .min_inputs = 2,
    .max_inputs = 2,
    .attrs = attrs,
    .attrs_size = sizeof(int),
    .shape = ci_broadcast_shape,
    .dtype = dtype,
    .explain_fault = explain_fault,
    .impls = impls,
};
