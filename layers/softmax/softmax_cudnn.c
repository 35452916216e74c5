/* Softmax through cuDNN, which sees rows that run along the layer's axis. */
#include "softmax/softmax.h"
#include "vendor/cudnn.h"
#include "vendor/staging.h"

#ifdef CI_WITH_CUDNN

typedef struct {
    ci_staging staging;
    ci_tensor input, output;
    int64_t rows, columns;
    cudnnTensorDescriptor_t descriptor;
} softmax_state;

static void stage(ci_step *step) {
    softmax_state *state = step->state;
    const ci_node *node = step->node, *input = node->inputs[0];
    const ci_shape *shape = &node->tensor.shape;
    const int axis = ci_axis_of(node, ((const ci_softmax *)node->attrs)->axis);
    const ci_order stored = ci_order_of(&node->tensor);
    ci_order order = stored;
    for (int i = 0, placed = 0; i < shape->rank; i++)
        order.axes[stored.axes[i] == axis ? shape->rank - 1 : placed++] = stored.axes[i];

    state->staging = (ci_staging){0};
    state->input = ci_stage(step, &state->staging, (ci_operand){input, input->tensor, order});
    state->output = ci_stage(step, &state->staging, (ci_operand){node, node->tensor, order, .is_output = true});
    state->columns = shape->dims[axis];
    state->rows = ci_shape_count(shape) / state->columns;
}

static void propose(ci_step *step) {
    const softmax_state *state = step->state;
    ci_cudnn_net *net;
    if (ci_shape_count(&step->node->tensor.shape) > INT32_MAX) {
        ci_decline(step, "cuDNN's softmax takes fewer than 2^31 elements");
    } else if (ci_cudnn_open(step->context, &net) != CINFER_OK) {
        ci_decline(step, cinfer_last_error());
    } else {
        stage(step);
        ci_staging_offer(step, &state->staging, 0, 0);
    }
}

static cinfer_status prepare(ci_step *step) {
    softmax_state *state = step->state;
    stage(step);
    CI_TRY(CI_CUDNN_CALL(cudnnCreateTensorDescriptor, &state->descriptor));
    return CI_CUDNN_CALL(cudnnSetTensor4dDescriptor, state->descriptor, CUDNN_TENSOR_NCHW,
                         ci_cudnn_type(state->output.dtype), (int)state->rows, (int)state->columns, 1, 1);
}

static cinfer_status run(ci_step *step) {
    const softmax_state *state = step->state;
    const ci_softmax *attrs = step->node->attrs;
    const float one = 1, zero = 0;
    cudnnHandle_t handle;
    CI_TRY(ci_cudnn_on_stream(step, &handle));
    CI_TRY(ci_staging_run(step, &state->staging, false));
    CI_TRY(CI_CUDNN_CALL(cudnnSoftmaxForward, handle, attrs->log ? CUDNN_SOFTMAX_LOG : CUDNN_SOFTMAX_ACCURATE,
                         CUDNN_SOFTMAX_MODE_INSTANCE, &one, state->descriptor, state->input.data, &zero,
                         state->descriptor, state->output.data));
    return ci_staging_run(step, &state->staging, true);
}

static void release(ci_step *step) {
    softmax_state *state = step->state;
    if (state->descriptor)
        ci_cudnn.cudnnDestroyTensorDescriptor(state->descriptor);
    state->descriptor = NULL;
}

#endif

const ci_impl ci_softmax_cudnn = {.name = "softmax_cudnn",
                                  CI_CUDNN_FIELDS(.state_size = sizeof(softmax_state), .propose = propose,
                                                  .prepare = prepare, .run = run, .release = release)};
