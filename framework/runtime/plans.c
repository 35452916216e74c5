/* A net's plans: finding the one for a call's tensors, making it, and capturing it as a CUDA graph. */
#include "device/gpu.h"
#include "plan/passes.h"
#include "runtime/net.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

static cinfer_status check_format(const cinfer_tensor *tensor, bool is_output, int index) {
    if (((unsigned)tensor->dtype > CINFER_BOOL && !(is_output && tensor->dtype == CINFER_OWN_DTYPE)) ||
        (unsigned)tensor->layout > CINFER_NHWC || (unsigned)tensor->memory > CINFER_DEVICE)
        return ci_fail(CINFER_ERROR_ARGUMENT, "%s %d has an unknown dtype, layout or memory",
                       is_output ? "output" : "input", index);
    return CINFER_OK;
}

static cinfer_status check_tensors(const cinfer_net *net, const cinfer_tensor *inputs, int input_count,
                                   const cinfer_tensor *outputs, int output_count) {
    if (!inputs || input_count != net->model->input_count)
        return ci_fail(CINFER_ERROR_ARGUMENT, "%s takes %d input(s), but got %d", net->model->source,
                       net->model->input_count, inputs ? input_count : 0);
    if (outputs && output_count != net->output_count)
        return ci_fail(CINFER_ERROR_ARGUMENT, "%s gives %d output(s), but there is room for %d", net->model->source,
                       net->output_count, output_count);
    for (int i = 0; i < input_count; i++) {
        CI_TRY(check_format(&inputs[i], false, i));
        if (inputs[i].rank < 0 || inputs[i].rank > CI_MAX_RANK)
            return ci_fail(CINFER_ERROR_ARGUMENT, "input %d has rank %d, but the most is %d", i, inputs[i].rank,
                           CI_MAX_RANK);
    }
    for (int i = 0; outputs && i < output_count; i++)
        CI_TRY(check_format(&outputs[i], true, i));
    return CINFER_OK;
}

static bool same_format(const cinfer_tensor *a, const cinfer_tensor *b) {
    return a->dtype == b->dtype && a->layout == b->layout;
}

static cinfer_tensor resolved(const ci_plan *plan, int output, cinfer_tensor given) {
    if (given.dtype == CINFER_OWN_DTYPE)
        given.dtype = ci_dtype_for_user(plan->outputs[output]->inputs[0]->tensor.dtype);
    return given;
}

static bool serves(const ci_ready_plan *ready, const cinfer_tensor *inputs, const cinfer_tensor *outputs) {
    static const cinfer_tensor default_output;
    const cinfer_tensor *port = ready->ports;
    for (int i = 0; i < ready->plan->input_count; i++, port++)
        if (!same_format(port, &inputs[i]) || port->rank != inputs[i].rank ||
            memcmp(port->shape, inputs[i].shape, (size_t)port->rank * sizeof port->shape[0]) != 0)
            return false;
    for (int i = 0; i < ready->plan->output_count; i++, port++) {
        const cinfer_tensor wanted = resolved(ready->plan, i, outputs ? outputs[i] : default_output);
        if (!same_format(port, &wanted))
            return false;
    }
    return true;
}

static void drop(ci_ready_plan *ready) {
    ci_gpu_graph_free(ready->graph);
    ci_plan_free(ready->plan);
    free(ready->ports);
}

void ci_net_drop_plans(cinfer_net *net) {
    while (net->plan_count)
        drop(&net->plans[--net->plan_count]);
}

size_t ci_staging_offset(const ci_plan *plan, int port) {
    size_t offset = 0;
    for (int i = 0; i < port; i++)
        offset += ci_storage_bytes(plan->inputs[i]);
    return offset;
}

static cinfer_status run_plan(void *plan) { return ci_plan_run(plan); }

/* Prepares the plan on the arena as it is now. The run before the capture loads kernels and settles the vendor
 * libraries, which a capture does not allow. */
static cinfer_status settle(cinfer_net *net, ci_ready_plan *ready) {
    ci_plan *plan = ready->plan;
    ci_gpu_graph_free(ready->graph);
    ready->graph = NULL;
    CI_TRY(ci_plan_prepare(plan, net->arena.data));
    bool capturable = net->context.device.index >= 0;
    for (int i = 0; i < plan->step_count; i++) {
        capturable &= !plan->steps[i]->uncapturable;
        plan->steps[i]->graph_node = NULL;
    }
    for (int i = 0; net->own_stream && i < plan->input_count + plan->output_count; i++)
        plan->inputs[i]->tensor.data = (char *)net->staging.data + ci_staging_offset(plan, i);
    if (!capturable)
        return CINFER_OK;
    CI_TRY(ci_gpu_fill(net->staging.data, 0, ci_staging_offset(plan, plan->input_count), net->context.stream));
    CI_TRY(ci_plan_run(plan));
    CI_TRY(ci_gpu_capture(&net->context, run_plan, plan, &ready->graph));
    return ci_gpu_wait(net->context.stream);
}

/* The other plans point into the arena, so they move with it. If it can't grow they are dropped, to be made again. */
static cinfer_status grow_arena(cinfer_net *net, size_t bytes) {
    if (bytes <= net->arena.bytes)
        return CINFER_OK;
    cinfer_status status = ci_buffer_reserve(&net->context.device, &net->arena, bytes);
    for (int i = 0; !status && i < net->plan_count; i++)
        status = settle(net, &net->plans[i]);
    return status;
}

static cinfer_status settle_new(cinfer_net *net, ci_ready_plan *ready) {
    const ci_plan *plan = ready->plan;
    cinfer_status status = CINFER_OK;
    if (net->context.device.index >= 0)
        status = ci_buffer_reserve(&net->context.device, &net->staging,
                                   ci_staging_offset(plan, plan->input_count + plan->output_count));
    if (!status)
        status = grow_arena(net, plan->arena_bytes);
    if (status) {
        ci_net_drop_plans(net);
        ci_error_prefix("%s: an input of %s", net->model->source, ci_shape_text(&plan->inputs[0]->tensor.shape).text);
    }
    return status ? status : settle(net, ready);
}

typedef struct {
    cinfer_net *net;
    ci_ready_plan *ready;
} trial;

enum { TRIAL_RUNS = 4, TRIAL_SAMPLES = 4 };

static cinfer_status enqueue_runs(void *ready) {
    for (int i = 0; i < TRIAL_RUNS; i++)
        CI_TRY(ci_enqueue(ready));
    return CINFER_OK;
}

static cinfer_status time_chain(void *argument, double *microseconds) {
    const trial *t = argument;
    float milliseconds[TRIAL_SAMPLES];
    CI_TRY(settle_new(t->net, t->ready));
    CI_TRY(ci_gpu_time(t->net->context.stream, enqueue_runs, t->ready, TRIAL_SAMPLES, milliseconds));
    *microseconds = INFINITY;
    for (int i = 0; i < TRIAL_SAMPLES; i++)
        *microseconds = fmin(*microseconds, 1000.0 * milliseconds[i] / TRIAL_RUNS);
    return CINFER_OK;
}

static cinfer_status make(cinfer_net *net, const cinfer_tensor *inputs, const cinfer_tensor *outputs,
                          ci_ready_plan *ready) {
    const size_t input_count = (size_t)net->model->input_count, output_count = (size_t)net->output_count;
    if (!(ready->ports = calloc(input_count + output_count, sizeof *ready->ports)))
        return ci_no_memory();
    memcpy(ready->ports, inputs, input_count * sizeof *inputs);
    if (outputs)
        memcpy(ready->ports + input_count, outputs, output_count * sizeof *outputs);
    if (net->context.device.index >= 0)
        CI_TRY(ci_gpu_wait_for_mark(net->latest_run)); /* it may still use the arena */
    CI_TRY(ci_plan_create(net->model, net->options, &net->context, inputs, ready->ports + input_count, &ready->plan));
    for (size_t i = 0; i < output_count; i++)
        ready->ports[input_count + i].dtype = resolved(ready->plan, (int)i, ready->ports[input_count + i]).dtype;
    if (net->context.tune)
        CI_TRY(ci_plan_tune(ready->plan, time_chain, &(trial){net, ready}));
    else if (net->context.device.index >= 0)
        CI_TRY(ci_plan_recall(ready->plan));
    CI_TRY(ci_plan_choose(ready->plan));
    return settle_new(net, ready);
}

cinfer_status ci_net_plan(cinfer_net *net, const cinfer_tensor *inputs, int input_count, const cinfer_tensor *outputs,
                          int output_count, ci_ready_plan **ready) {
    CI_TRY(check_tensors(net, inputs, input_count, outputs, output_count));
    int at = 0;
    while (at < net->plan_count && !serves(&net->plans[at], inputs, outputs))
        at++;
    if (at == net->plan_count) {
        ci_ready_plan made = {0};
        net->context.stream = net->planning_stream;
        const cinfer_status status = make(net, inputs, outputs, &made);
        net->context.stream = net->own_stream;
        if (status) {
            drop(&made);
            return status;
        }
        if (net->plan_count == CI_MAX_PLANS)
            drop(&net->plans[--net->plan_count]);
        at = net->plan_count++;
        net->plans[at] = made;
    }
    const ci_ready_plan found = net->plans[at];
    memmove(net->plans + 1, net->plans, (size_t)at * sizeof found);
    net->plans[0] = found;
    *ready = net->plans;
    return CINFER_OK;
}

cinfer_status cinfer_net_prepare(cinfer_net *net, const cinfer_tensor *inputs, int input_count, cinfer_tensor *outputs,
                                 int output_count) {
    int previous;
    ci_ready_plan *ready;
    CI_TRY(ci_net_enter(net, &previous));
    const cinfer_status status = ci_net_plan(net, inputs, input_count, outputs, output_count, &ready);
    ci_net_leave(net, previous);
    for (int i = 0; !status && outputs && i < output_count; i++) {
        const ci_shape *shape = &ready->plan->outputs[i]->tensor.shape;
        outputs[i].dtype = ready->ports[input_count + i].dtype;
        outputs[i].rank = shape->rank;
        memcpy(outputs[i].shape, shape->dims, sizeof shape->dims);
    }
    return status;
}
