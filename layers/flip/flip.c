#include "kernels/elementwise/elementwise.h"

static const ci_attr attrs[] = {{"axes", CI_ATTR_INTS, 0, NULL, -CI_MAX_RANK, CI_MAX_RANK - 1, "The axes to reverse."},
                                {0}};

static cinfer_status shape(ci_node *node) {
    unsigned axes;
    CI_TRY(ci_axis_set(node, node->attrs, &axes));
    return ci_same_shape(node);
}

static cinfer_status run(ci_step *step) {
    const ci_node *node = step->node;
    const ci_ints *axes = node->attrs;
    ci_tensor backwards = *ci_input_of(node, 0);
    for (int i = 0; i < axes->count; i++) {
        const int axis = ci_axis_of(node, axes->at[i]);
        backwards.data = ci_element_at(&backwards, (backwards.shape.dims[axis] - 1) * backwards.strides[axis]);
        backwards.strides[axis] *= -1;
    }
    return ci_move(step, &node->tensor, &backwards);
}

static const ci_impl *const impls[] = {CI_ELEMENTWISE_IMPLS("flip", .run = run) NULL};

const ci_layer_type ci_flip_type = {
    .name = "flip",
    .help = "Reverses the order of the elements along some axes.",
    .min_inputs = 1,
    .max_inputs = 1,
    .attrs = attrs,
    .attrs_size = sizeof(ci_ints),
    .shape = shape,
    .dtype = ci_keeps_whole,
    .scores = ci_keeps_scores,
    .impls = impls,
};
