/* Finds the layer where an fp16 run left the finite numbers, by running again one step at a time. */
#include "device/gpu.h"
#include "plan/passes.h"
#include "runtime/net.h"

#include <stdlib.h>

static bool all_finite(const ci_tensor *tensor, const ci_order *order, const void *data, int depth, int64_t at) {
    if (depth == tensor->shape.rank)
        return ci_is_finite((const char *)data + (size_t)at * ci_dtype_size(tensor->dtype), tensor->dtype);
    const int axis = order->axes[depth];
    for (int64_t i = 0; i < tensor->shape.dims[axis]; i++)
        if (!all_finite(tensor, order, data, depth + 1, at + i * tensor->strides[axis]))
            return false;
    return true;
}

static cinfer_status inspect(const ci_plan *plan, const ci_tensor *tensor, bool *finite) {
    const size_t bytes = (size_t)ci_tensor_span(tensor) * ci_dtype_size(tensor->dtype);
    const ci_order order = ci_order_of(tensor);
    void *copy = malloc(bytes);
    cinfer_status status = copy ? ci_gpu_copy(copy, tensor->data, bytes, plan->context->stream) : ci_no_memory();
    if (!status)
        status = ci_gpu_wait(plan->context->stream);
    *finite = status || all_finite(tensor, &order, copy, 0, 0);
    free(copy);
    return status;
}

static cinfer_status report(const ci_step *step, const ci_node *written) {
    const char *advice = "is not finite in fp16, whose largest number is 65504; give that layer or the whole net "
                         "--precision bf16 or fp32";
    if (written == step->node)
        ci_error_set("its result %s", advice);
    else
        ci_error_set("its result, fused up to \"%s\", %s", written->layer->name, advice);
    return ci_blame(step->node, CINFER_ERROR_OVERFLOW);
}

cinfer_status ci_explain_overflow(ci_plan *plan) {
    bool finite = true;
    for (int i = 0; finite && i < plan->input_count; i++)
        CI_TRY(inspect(plan, &plan->inputs[i]->tensor, &finite));
    for (int i = 0; finite && i < plan->step_count; i++) {
        ci_step *step = plan->steps[i];
        CI_TRY(step->impl->run(step));
        for (int j = 0; j < step->node_count; j++) {
            if (step->nodes[j]->is_view || step->nodes[j] == step->partly_written ||
                !ci_step_writes(step, step->nodes[j]))
                continue;
            CI_TRY(inspect(plan, &step->nodes[j]->tensor, &finite));
            if (!finite)
                return report(step, step->nodes[j]);
        }
    }
    return CINFER_OK;
}
