#include "kernels/typed/typed.h"

static ci_dtype dtype(const ci_node *node, int input) {
    return input == CI_RESULT ? ci_common_type(node, 1) : input ? node->tensor.dtype : CI_BOOL;
}

static cinfer_status run(ci_step *step) { return ci_compute_typed(step, CI_WHERE); }

static const ci_impl *const impls[] = {CI_CPU_AND_CUDA("where", .run = run) NULL};

const ci_layer_type ci_where_type = {
    .name = "where",
    .help = "The second input where the first, a boolean mask, is true, and the third elsewhere, with NumPy's "
            "broadcasting.",
    .min_inputs = 3,
    .max_inputs = 3,
    .shape = ci_broadcast_shape,
    .dtype = dtype,
    .impls = impls,
};
