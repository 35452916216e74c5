#include "common/common.h"

static const ci_attr attrs[] = {
    {"shape", CI_ATTR_INTS, 0, NULL, 1, (double)CI_MAX_ELEMENTS, "The tensor's sizes; `[]` is a scalar."}, {0}};

static cinfer_status shape(ci_node *node) {
    CI_TRY(ci_shape_of_list(node->attrs, &node->tensor.shape));
    return ci_bind_weight(node, 0, "value", true, node->tensor.shape);
}

static ci_dtype dtype(const ci_node *node, int input) {
    (void)input;
    return ci_is_whole(node->weights[0]->dtype) ? node->weights[0]->dtype : ci_precision_dtypes[node->precision];
}

const ci_layer_type ci_constant_type = {
    .name = "constant",
    .help = "A stored tensor. Weights: `value`, of the given shape. It may also be BOOL, U8, I32 or I64.",
    .attrs = attrs,
    .attrs_size = sizeof(ci_ints),
    .shape = shape,
    .dtype = dtype,
    .layout = CI_LAYOUT_WEIGHT,
};
