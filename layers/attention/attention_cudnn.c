/* Attention through cuDNN's fused operation. */
#include "attention/attention.h"
#include "vendor/cudnn_engines.h"

#ifdef CI_WITH_CUDNN

typedef struct {
    ci_cudnn_step cudnn;
    float scale;
} attention_state;

/* This engine reads any strides that keep rows on 16 bytes, such as those of a packed QKV product. */
static ci_descriptor heads(ci_step *step, ci_cudnn_graph *graph, const ci_node *node) {
    const ci_tensor *tensor = &node->tensor;
    bool in_place = node->offset % 8 == 0 && tensor->strides[3] == 1;
    for (int axis = 0; axis < 3; axis++)
        in_place &= tensor->strides[axis] > 0 && tensor->strides[axis] % 8 == 0;
    if (in_place)
        return ci_cudnn_tensor(graph, *tensor);
    const ci_operand operand = {node, *tensor, ci_order_row_major(4), .is_output = node == step->node};
    return ci_cudnn_tensor(graph, ci_stage(step, &graph->staging, operand));
}

static void describe(ci_step *step, ci_cudnn_graph *graph) {
    const attention_state *state = step->state;
    const ci_node *node = step->node;
    graph->multiplies = true;
    ci_descriptor query = heads(step, graph, node->inputs[0]);
    ci_descriptor key = heads(step, graph, node->inputs[1]);
    ci_descriptor value = heads(step, graph, node->inputs[2]);
    ci_descriptor output = heads(step, graph, node);
    ci_descriptor scale = ci_cudnn_scalar(graph, &state->scale);
    ci_cudnn_add_operation(graph, CUDNN_BACKEND_OPERATION_SDPA_FWD_DESCRIPTOR,
                           CI_ATTRS(CI_LINK(OPERATION_SDPA_FWD_QDESC, query), CI_LINK(OPERATION_SDPA_FWD_KDESC, key),
                                    CI_LINK(OPERATION_SDPA_FWD_VDESC, value), CI_LINK(OPERATION_SDPA_FWD_ODESC, output),
                                    CI_LINK(OPERATION_SDPA_FWD_SCALEDESC, scale)));
}

static bool broadcasts(const ci_node *node) {
    const int64_t *full = node->tensor.shape.dims;
    for (int i = 0; i < 3; i++) {
        const ci_shape *shape = &node->inputs[i]->tensor.shape;
        if (shape->rank != 4 || shape->dims[0] != full[0] || shape->dims[1] != full[1])
            return true;
    }
    return false;
}

static void propose(ci_step *step) {
    attention_state *state = step->state;
    const ci_attention_task task = ci_attention_task_of(step->node);
    state->scale = task.scale;
    if (step->node->tensor.dtype == CI_F32)
        ci_decline(step, "cuDNN's attention needs 16 bits");
    else if (task.masked || task.causal)
        ci_decline(step, "cuDNN's attention takes no mask, causal or other");
    else if (task.size % 8 || task.value_size % 8)
        ci_decline(step, "cuDNN's attention needs head sizes that are multiples of 8");
    else if (task.scale < 0 || broadcasts(step->node))
        ci_decline(step, "cuDNN's attention needs a positive scale, and inputs of the same batch and head count");
    else
        ci_cudnn_offer(step, describe);
}

#endif

const ci_impl ci_attention_cudnn = {.name = "attention_cudnn",
                                    CI_CUDNN_GRAPH_FIELDS(attention_state, ci_cudnn_prepare)};
