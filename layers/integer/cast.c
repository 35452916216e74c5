#include "kernels/typed/typed.h"

static const ci_attr attrs[] = {{"to", CI_ATTR_CHOICE, 0, NULL, 0, 0, "The result's type.", ci_kind_names}, {0}};

static ci_dtype dtype(const ci_node *node, int input) {
    const ci_dtype given = ci_type_as_given(node, 0), to = ci_dtype_of_kind(*(const int *)node->attrs);
    if (input != CI_RESULT)
        return given;
    return ci_is_whole(to) || given >= CI_I32 ? to : ci_precision_dtypes[node->precision];
}

static cinfer_status run(ci_step *step) { return ci_compute_typed(step, CI_CAST); }

static const ci_impl *const impls[] = {CI_CPU_AND_CUDA("cast", .run = run) NULL};

const ci_layer_type ci_cast_type = {
    .name = "cast",
    .help = "Changes the element type, as PyTorch does: a float loses its fraction, a number that is too large wraps "
            "around, and all but 0 are true. Floats made from int32 or int64 are fp32 in every precision.",
    .min_inputs = 1,
    .max_inputs = 1,
    .attrs = attrs,
    .attrs_size = sizeof(int),
    .shape = ci_same_shape,
    .dtype = dtype,
    .impls = impls,
};
