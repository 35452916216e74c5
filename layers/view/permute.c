#include "common/common.h"

static const ci_attr attrs[] = {{"order", CI_ATTR_INTS, 0, NULL, -CI_MAX_RANK, CI_MAX_RANK - 1,
                                 "For each axis of the result, the input's axis that it is."},
                                {0}};

static cinfer_status shape(ci_node *node) {
    const ci_ints *order = node->attrs;
    const ci_shape *in = &ci_input_of(node, 0)->shape;
    if (order->count != in->rank)
        return ci_bad_shape("its input is %s, but \"order\" lists %d axes", ci_shape_text(in).text, order->count);
    unsigned listed;
    CI_TRY(ci_axis_set(node, order, &listed));
    node->tensor.shape.rank = in->rank;
    for (int i = 0; i < in->rank; i++)
        node->tensor.shape.dims[i] = in->dims[ci_axis_of(node, order->at[i])];
    return CINFER_OK;
}

static bool view(ci_node *node) {
    const ci_ints *order = node->attrs;
    for (int i = 0; i < order->count; i++)
        node->tensor.strides[i] = ci_input_of(node, 0)->strides[ci_axis_of(node, order->at[i])];
    return true;
}

const ci_layer_type ci_permute_type = {
    .name = "permute",
    .help = "Reorders the axes.",
    .min_inputs = 1,
    .max_inputs = 1,
    .attrs = attrs,
    .attrs_size = sizeof(ci_ints),
    .shape = shape,
    .layout = CI_LAYOUT_VIEW,
    .view = view,
};
