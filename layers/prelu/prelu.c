#include "kernels/elementwise/elementwise.h"

static cinfer_status shape(ci_node *node) {
    const ci_shape *in = &ci_input_of(node, 0)->shape;
    const ci_shape each = {1, {in->rank > 1 ? in->dims[1] : 1}}, shared = {1, {1}};
    if (ci_bind_weight(node, 0, "weight", true, each) != CINFER_OK &&
        ci_bind_weight(node, 0, "weight", true, shared) != CINFER_OK)
        return ci_bind_weight(node, 0, "weight", true, each); /* for its message */
    return ci_same_shape(node);
}

static cinfer_status prepare(ci_step *step) { return ci_constant_floats(step, step->node, 0, step->state); }

static cinfer_status run(ci_step *step) {
    const ci_node *node = step->node;
    const float *const *values = step->state;
    const ci_tensor slopes = ci_per_channel(&node->tensor, *values, node->weights[0]->shape.dims[0]);
    return ci_finish_elementwise(step, CI_PRELU, &slopes, NULL);
}

static const ci_impl *const impls[] = {
    CI_ELEMENTWISE_IMPLS("prelu", .state_size = sizeof(const float *), .prepare = prepare, .run = run) NULL};

const ci_layer_type ci_prelu_type = {
    .name = "prelu",
    .help = "Multiplies negative elements by a learned slope. Weights: `weight` [channels] along axis 1, or [1].",
    .min_inputs = 1,
    .max_inputs = 1,
    .shape = shape,
    .impls = impls,
};
