/* Pooling through cuDNN's resampling operation. */
#include "pool2d/pool2d.h"
#include "vendor/cudnn_engines.h"

#ifdef CI_WITH_CUDNN

/* How far the last window passes the stated padding, as it may under `ceil_mode`. */
static int64_t overhang(ci_window w) {
    return ci_max((int64_t)(w.out - 1) * w.stride + w.kernel - w.before - w.in - w.after, 0);
}

static bool counts_padding(ci_window h, ci_window w) {
    return h.count_padding && (h.before || h.after || w.before || w.after);
}

static ci_descriptor image(ci_step *step, ci_cudnn_graph *graph, const ci_node *node) {
    ci_operand operand = {node, node->tensor, ci_order_channels_last(4), .is_output = node == step->node};
    operand.after[1] = -node->tensor.shape.dims[1] & 7; /* its engines want channels in eights */
    return ci_cudnn_tensor(graph, ci_stage(step, &graph->staging, operand));
}

static void describe(ci_step *step, ci_cudnn_graph *graph) {
    const ci_node *node = step->node;
    const ci_window h = ci_pool2d_window(node, 0), w = ci_pool2d_window(node, 1);
    const bool is_max = ((const ci_pool2d *)node->attrs)->mode == CI_POOL_MAX;
    const cudnnResampleMode_t mode = is_max                 ? CUDNN_RESAMPLE_MAXPOOL
                                     : counts_padding(h, w) ? CUDNN_RESAMPLE_AVGPOOL_INCLUDE_PADDING
                                                            : CUDNN_RESAMPLE_AVGPOOL_EXCLUDE_PADDING;
    const cudnnFraction_t window[] = {{h.kernel, 1}, {w.kernel, 1}}, strides[] = {{h.stride, 1}, {w.stride, 1}};
    const cudnnFraction_t before[] = {{h.before, 1}, {w.before, 1}};
    const cudnnFraction_t after[] = {{h.after + overhang(h), 1}, {w.after + overhang(w), 1}};
    ci_descriptor input = image(step, graph, node->inputs[0]);
    ci_descriptor output = image(step, graph, node);
    ci_descriptor pooling = ci_cudnn_make(
        graph, CUDNN_BACKEND_RESAMPLE_DESCRIPTOR,
        CI_ATTRS(
            CI_VALUE(RESAMPLE_MODE, RESAMPLE_MODE, cudnnResampleMode_t, mode), CI_IN_FLOAT(RESAMPLE_COMP_TYPE),
            CI_VALUE(RESAMPLE_NAN_PROPAGATION, NAN_PROPOGATION, cudnnNanPropagation_t, CUDNN_PROPAGATE_NAN),
            CI_VALUE(RESAMPLE_PADDING_MODE, PADDING_MODE, cudnnPaddingMode_t,
                     is_max ? CUDNN_NEG_INF_PAD : CUDNN_ZERO_PAD),
            CI_VALUE(RESAMPLE_SPATIAL_DIMS, INT64, int64_t, 2), CI_ARRAY(RESAMPLE_WINDOW_DIMS, FRACTION, 2, window),
            CI_ARRAY(RESAMPLE_PRE_PADDINGS, FRACTION, 2, before), CI_ARRAY(RESAMPLE_POST_PADDINGS, FRACTION, 2, after),
            CI_ARRAY(RESAMPLE_STRIDES, FRACTION, 2, strides)));
    ci_cudnn_add_operation(graph, CUDNN_BACKEND_OPERATION_RESAMPLE_FWD_DESCRIPTOR,
                           CI_ATTRS(CI_LINK(OPERATION_RESAMPLE_FWD_DESC, pooling),
                                    CI_LINK(OPERATION_RESAMPLE_FWD_XDESC, input),
                                    CI_LINK(OPERATION_RESAMPLE_FWD_YDESC, output)));
}

static void propose(ci_step *step) {
    const ci_pool2d *attrs = step->node->attrs;
    const ci_window h = ci_pool2d_window(step->node, 0), w = ci_pool2d_window(step->node, 1);
    if (h.adaptive || w.adaptive)
        ci_decline(step, "cuDNN needs an output size that divides the input's");
    else if (step->node->tensor.dtype == CI_BF16)
        ci_decline(step, "cuDNN's pooling writes past the end of a tensor in bf16");
    else if (h.dilation > 1 || w.dilation > 1)
        ci_decline(step, "cuDNN has no dilated pooling");
    else if (attrs->mode == CI_POOL_AVERAGE && counts_padding(h, w) && (overhang(h) || overhang(w)))
        ci_decline(step, "cuDNN can't count the padding of a window that passes it under ceil_mode");
    else
        ci_cudnn_offer_if_named(step, describe);
}

#endif

const ci_impl ci_pool2d_cudnn = {.name = "pool2d_cudnn", CI_CUDNN_GRAPH_FIELDS(ci_cudnn_step, ci_cudnn_prepare)};
