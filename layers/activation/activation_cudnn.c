/* Activations through cuDNN's pointwise operation. */
#include "activation/activation.h"
#include "vendor/cudnn_engines.h"

#ifdef CI_WITH_CUDNN

/* 0, which is cuDNN's addition, for a function that it lacks. */
static cudnnPointwiseMode_t mode_of(const ci_activation *a) {
    switch (a->function) {
    case CI_RELU:
    case CI_RELU6:
    case CI_LEAKY_RELU:
        return CUDNN_POINTWISE_RELU_FWD;
    case CI_CLIP:
        return isfinite(a->min) && a->min < a->max ? CUDNN_POINTWISE_RELU_FWD : 0;
    case CI_ELU:
        return CUDNN_POINTWISE_ELU_FWD;
    case CI_SIGMOID:
        return CUDNN_POINTWISE_SIGMOID_FWD;
    case CI_TANH:
        return CUDNN_POINTWISE_TANH_FWD;
    case CI_SILU:
        return CUDNN_POINTWISE_SWISH_FWD;
    case CI_GELU:
        return CUDNN_POINTWISE_GELU_FWD;
    case CI_GELU_TANH:
        return CUDNN_POINTWISE_GELU_APPROX_TANH_FWD;
    default:
        return 0;
    }
}

/* The node's elements in the output's order, as an image that is one pixel wide and has its channels in eights. */
static ci_descriptor column(ci_step *step, ci_cudnn_graph *graph, const ci_node *node) {
    const ci_shape *shape = &node->tensor.shape;
    ci_operand operand = {node, node->tensor, ci_order_of(&step->node->tensor), .is_output = node == step->node};
    const int innermost = operand.order.axes[shape->rank - 1];
    operand.after[innermost] = -shape->dims[innermost] & 7;
    ci_tensor tensor = ci_stage(step, &graph->staging, operand);
    const int64_t channels = tensor.shape.dims[innermost];
    tensor.shape = (ci_shape){4, {1, channels, ci_shape_count(&tensor.shape) / channels, 1}};
    ci_tensor_pack(&tensor, ci_order_channels_last(4), 1);
    return ci_cudnn_tensor(graph, tensor);
}

static void describe(ci_step *step, ci_cudnn_graph *graph) {
    const ci_activation a = ci_activation_of(step->node);
    const ci_cudnn_attr none = {0};
    const bool clamps = a.function == CI_RELU6 || a.function == CI_CLIP;
    const ci_cudnn_attr setting = clamps ? CI_VALUE(POINTWISE_RELU_LOWER_CLIP, DOUBLE, double, a.min)
                                  : a.function == CI_LEAKY_RELU
                                      ? CI_VALUE(POINTWISE_RELU_LOWER_CLIP_SLOPE, DOUBLE, double, a.alpha)
                                  : a.function == CI_ELU ? CI_VALUE(POINTWISE_ELU_ALPHA, DOUBLE, double, a.alpha)
                                                         : none;
    const ci_cudnn_attr ceiling =
        clamps && isfinite(a.max) ? CI_VALUE(POINTWISE_RELU_UPPER_CLIP, DOUBLE, double, a.max) : none;
    ci_descriptor input = column(step, graph, step->node->inputs[0]);
    ci_descriptor output = column(step, graph, step->node);
    ci_cudnn_unary(graph, mode_of(&a), setting, ceiling, input, output);
}

static void propose(ci_step *step) {
    const ci_activation a = ci_activation_of(step->node);
    if (!mode_of(&a))
        ci_decline(step, "cuDNN lacks this function");
    else if (!step->node->tensor.shape.rank)
        ci_decline(step, "cuDNN needs a tensor with at least one axis");
    else
        ci_cudnn_offer_if_named(step, describe);
}

#endif

const ci_impl ci_activation_cudnn = {.name = "activation_cudnn",
                                     CI_CUDNN_GRAPH_FIELDS(ci_cudnn_step, ci_cudnn_prepare)};
