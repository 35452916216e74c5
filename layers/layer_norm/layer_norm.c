#include "layer_norm/layer_norm.h"

#include <float.h>

static const ci_attr attrs[] = {
    {"axes", CI_ATTR_INT, offsetof(ci_layer_norm, axes), "1", 1, CI_MAX_RANK,
     "How many trailing axes share a mean and a variance."},
    {"eps", CI_ATTR_FLOAT, offsetof(ci_layer_norm, eps), "1e-5", 0, FLT_MAX, "Added to the variance."},
    {0},
};

static ci_shape normalized_shape(const ci_node *node) {
    const ci_shape *whole = &node->tensor.shape;
    ci_shape trailing = {((const ci_layer_norm *)node->attrs)->axes};
    for (int i = 0; i < trailing.rank; i++)
        trailing.dims[i] = whole->dims[whole->rank - trailing.rank + i];
    return trailing;
}

static cinfer_status shape(ci_node *node) {
    const ci_layer_norm *norm = node->attrs;
    node->tensor.shape = node->inputs[0]->tensor.shape;
    if (norm->axes > node->tensor.shape.rank)
        return ci_fail(CINFER_ERROR_FORMAT, "\"axes\" is %d, but its input %s has only %d", norm->axes,
                       ci_shape_text(&node->tensor.shape).text, node->tensor.shape.rank);
    CI_TRY(ci_bind_weight(node, 0, "weight", false, normalized_shape(node)));
    return ci_bind_weight(node, 1, "bias", false, normalized_shape(node));
}

static int mixed_axes(const ci_node *node) { return ((const ci_layer_norm *)node->attrs)->axes; }

ci_layer_norm_task ci_layer_norm_task_of(const ci_node *node) {
    const ci_shape group = normalized_shape(node);
    const ci_order order = ci_order_row_major(node->tensor.shape.rank);
    const int64_t columns = group.dims[group.rank - 1];
    return (ci_layer_norm_task){
        .groups = ci_shape_count(&node->tensor.shape) / ci_shape_count(&group),
        .rows = ci_shape_count(&group) / columns,
        .columns = columns,
        .input_pitch = ci_tensor_pitch(&node->inputs[0]->tensor, order, columns),
        .output_pitch = ci_tensor_pitch(&node->tensor, order, columns),
        .eps = ((const ci_layer_norm *)node->attrs)->eps,
    };
}

/* Each array is padded with zeros, so that a kernel can load it in whole vectors. */
static int64_t affine_stride(const ci_node *node) {
    const ci_shape group = normalized_shape(node);
    return ci_round_up(ci_shape_count(&group), 8);
}

static cinfer_status fill_affine(const void *argument, void *memory) {
    const ci_node *node = argument;
    const ci_shape group = normalized_shape(node);
    const int64_t count = ci_shape_count(&group);
    float *weight = memory, *bias = weight + affine_stride(node);
    for (int64_t i = 0; i < count; i++) {
        weight[i] = node->weights[0] ? ci_weight_at(node->weights[0], i) : 1;
        bias[i] = node->weights[1] ? ci_weight_at(node->weights[1], i) : 0;
    }
    return CINFER_OK;
}

cinfer_status ci_layer_norm_affine(ci_step *step, const ci_node *node, const float **weight, const float **bias) {
    /* Without weights, the size can differ between a net's plans. */
    const int64_t stride = affine_stride(node);
    const ci_shape group = normalized_shape(node);
    const void *memory;
    CI_TRY(ci_constant(step, node, ci_shape_text(&group).text, 2 * (size_t)stride * sizeof(float), fill_affine, node,
                       &memory));
    *weight = memory;
    *bias = *weight + stride;
    return CINFER_OK;
}

extern const ci_impl ci_layer_norm_cpu, ci_layer_norm_vector, ci_layer_norm_any, ci_layer_norm_rows,
    ci_layer_norm_depthwise;

const ci_layer_type ci_layer_norm_type = {
    .name = "layer_norm",
    .help = "Normalises over the trailing axes, then applies `.weight` and `.bias`, which have those axes' shape and "
            "are both optional.",
    .min_inputs = 1,
    .max_inputs = 1,
    .attrs = attrs,
    .attrs_size = sizeof(ci_layer_norm),
    .shape = shape,
    .mixed_axes = mixed_axes,
    .layout = CI_LAYOUT_ROWS,
    .impls =
        (const ci_impl *const[]){&ci_layer_norm_cpu, &ci_layer_norm_vector,
                                 CI_IF_CUDA(&ci_layer_norm_any, &ci_layer_norm_rows, &ci_layer_norm_depthwise) NULL},
};
