/* Running a net on the caller's tensors. */
#include "device/gpu.h"
#include "plan/passes.h"
#include "runtime/net.h"

#include <string.h>

typedef struct {
    const cinfer_tensor *inputs, *outputs;
    int input_count, output_count;
    bool blocking;
    void *stream;
    ci_work follow; /* or NULL */
    void *argument;
} call;

typedef struct {
    const ci_node *port;
    bool found;
} search;

static void look_for_port(void *argument, ci_node *node) {
    search *s = argument;
    s->found |= node == s->port;
}

cinfer_status ci_point_port(ci_ready_plan *ready, ci_node *port, void *data) {
    if (port->tensor.data == data)
        return CINFER_OK;
    port->tensor.data = data;
    for (int i = 0; ready->graph && i < ready->plan->step_count; i++) {
        ci_step *step = ready->plan->steps[i];
        search s = {port, false};
        if (step->graph_node)
            ci_step_visit(step, look_for_port, &s);
        const cinfer_status status = s.found ? ci_gpu_update(ready->graph, step) : CINFER_OK;
        if (status) {
            port->tensor.data = NULL;
            return status;
        }
    }
    return CINFER_OK;
}

cinfer_status ci_enqueue(void *ready_plan) {
    const ci_ready_plan *ready = ready_plan;
    void *stream = ready->plan->context->stream;
    return ready->graph && !ci_gpu_is_capturing(stream) ? ci_gpu_replay(ready->graph, stream)
                                                        : ci_plan_run(ready->plan);
}

static cinfer_status take_turn(cinfer_net *net, ci_ready_plan *ready) {
    CI_TRY(ci_gpu_follow(net->own_stream, net->turns->latest_run));
    CI_TRY(ci_enqueue(ready));
    CI_TRY(ci_gpu_mark(&net->latest_run, net->own_stream));
    net->turns->latest_run = net->latest_run;
    return CINFER_OK;
}

static cinfer_status enqueue_in_turn(cinfer_net *net, ci_ready_plan *ready) {
    if (!net->turns)
        return ci_enqueue(ready);
    pthread_mutex_lock(&net->turns->lock);
    const cinfer_status status = take_turn(net, ready);
    pthread_mutex_unlock(&net->turns->lock);
    return status;
}

static size_t port_bytes(const ci_node *port) {
    return (size_t)ci_shape_count(&port->tensor.shape) * ci_dtype_size(port->tensor.dtype);
}

static cinfer_status check_port(const ci_device *device, const ci_node *port, const cinfer_tensor *given,
                                bool blocking) {
    const ci_shape *shape = &port->tensor.shape;
    if (given->rank != shape->rank || memcmp(given->shape, shape->dims, (size_t)shape->rank * sizeof(int64_t)) != 0)
        return ci_fail(CINFER_ERROR_ARGUMENT, "the tensor for it must be %s", ci_shape_text(shape).text);
    if (given->dtype == CINFER_OWN_DTYPE)
        return ci_fail(CINFER_ERROR_ARGUMENT, "the tensor's dtype is still CINFER_OWN_DTYPE");
    if (!given->data || (uintptr_t)given->data % ci_dtype_size(port->tensor.dtype))
        return ci_fail(CINFER_ERROR_ARGUMENT, "the tensor's data is %s", given->data ? "misaligned" : "null");
    if (given->memory == CINFER_HOST)
        return blocking ? CINFER_OK : ci_fail(CINFER_ERROR_ARGUMENT, "an asynchronous run needs it on the device");
    if (device->index < 0)
        return ci_fail(CINFER_ERROR_ARGUMENT, "the tensor is on a device, but the net runs on the CPU");
    if (given->data != port->tensor.data && !ci_gpu_reaches(device, given->data))
        return ci_fail(CINFER_ERROR_ARGUMENT, "the tensor's data is not in the memory of GPU %d", device->index);
    return CINFER_OK;
}

static bool uses_fp16(const ci_plan *plan) {
    for (int i = 0; i < plan->node_count; i++)
        if (plan->nodes[i]->tensor.dtype == CI_F16)
            return true;
    return false;
}

/* A fault that is not this plan's comes from an asynchronous run that ended late. */
static cinfer_status report_fault(const ci_plan *plan) {
    const ci_fault *fault = plan->context->fault;
    for (int i = 0; fault->node && i < plan->node_count; i++)
        if (plan->nodes[i] == fault->node) {
            fault->node->type->explain_fault(fault->node, fault->value);
            return ci_blame(fault->node, CINFER_ERROR_VALUE);
        }
    return CINFER_OK;
}

static cinfer_status run_plan(cinfer_net *net, ci_ready_plan *ready, const call *c) {
    ci_plan *plan = ready->plan;
    ci_context *context = &net->context;
    const bool gpu = context->device.index >= 0;
    for (int i = 0; i < c->input_count + c->output_count; i++) {
        const cinfer_tensor *given = i < c->input_count ? &c->inputs[i] : &c->outputs[i - c->input_count];
        ci_node *port = plan->inputs[i];
        CI_TRY(ci_blame(port, check_port(&context->device, port, given, c->blocking)));
        const bool staged = gpu && given->memory == CINFER_HOST;
        CI_TRY(
            ci_point_port(ready, port, staged ? (char *)net->staging.data + ci_staging_offset(plan, i) : given->data));
        if (staged && i < c->input_count)
            CI_TRY(ci_gpu_copy(port->tensor.data, given->data, port_bytes(port), context->stream));
    }
    if (!c->blocking) {
        CI_TRY(ci_enqueue(ready));
        return ci_gpu_is_capturing(c->stream) ? CINFER_OK : ci_gpu_mark(&net->latest_run, c->stream);
    }
    context->fault->node = NULL;
    if (!gpu) {
        CI_TRY(ci_enqueue(ready));
        return report_fault(plan);
    }

    *context->overflow = 0;
    CI_TRY(enqueue_in_turn(net, ready));
    if (c->follow)
        CI_TRY(c->follow(c->argument));
    for (int i = 0; i < c->output_count; i++)
        if (c->outputs[i].memory == CINFER_HOST)
            CI_TRY(ci_gpu_copy(c->outputs[i].data, plan->outputs[i]->tensor.data, port_bytes(plan->outputs[i]),
                               context->stream));
    CI_TRY(ci_gpu_wait(context->stream));
    CI_TRY(report_fault(plan));
    return *context->overflow && uses_fp16(plan) ? ci_explain_overflow(plan) : CINFER_OK;
}

static cinfer_status plan_and_run(cinfer_net *net, const call *c) {
    if (!c->outputs)
        return ci_fail(CINFER_ERROR_ARGUMENT, "the outputs are null");
    if (!c->blocking && net->context.device.index < 0)
        return ci_fail(CINFER_ERROR_UNSUPPORTED, "an asynchronous run needs a net on a GPU");
    ci_ready_plan *ready;
    CI_TRY(ci_net_plan(net, c->inputs, c->input_count, c->outputs, c->output_count, &ready));
    net->context.stream = c->blocking ? net->own_stream : c->stream;
    const cinfer_status status = run_plan(net, ready, c);
    net->context.stream = net->own_stream;
    if (status && c->blocking && net->own_stream)
        ci_gpu_wait(net->own_stream); /* a copy may be under way */
    return status;
}

static cinfer_status run(cinfer_net *net, call c) {
    int previous;
    CI_TRY(ci_net_enter(net, &previous));
    const cinfer_status status = plan_and_run(net, &c);
    ci_net_leave(net, previous);
    return status;
}

cinfer_status cinfer_net_run(cinfer_net *net, const cinfer_tensor *inputs, int input_count,
                             const cinfer_tensor *outputs, int output_count) {
    return run(net, (call){inputs, outputs, input_count, output_count, true, NULL});
}

cinfer_status ci_net_run_before(cinfer_net *net, const cinfer_tensor *inputs, int input_count,
                                const cinfer_tensor *outputs, int output_count, ci_work follow, void *argument) {
    return run(net, (call){inputs, outputs, input_count, output_count, true, NULL, follow, argument});
}

cinfer_status cinfer_net_run_async(cinfer_net *net, const cinfer_tensor *inputs, int input_count,
                                   const cinfer_tensor *outputs, int output_count, void *stream) {
    return run(net, (call){inputs, outputs, input_count, output_count, false, stream});
}
