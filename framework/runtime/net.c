/* A net's life: its device, stream and buffers. */
#include "runtime/net.h"

#include "core/constants.h"
#include "core/threads.h"
#include "device/gpu.h"
#include "plan/passes.h"

#include <stdlib.h>
#include <string.h>

cinfer_status ci_net_enter(const cinfer_net *net, int *previous) {
    *previous = -1;
    if (!net)
        return ci_fail(CINFER_ERROR_ARGUMENT, "the net is null");
    return net->context.device.index < 0 ? CINFER_OK : ci_gpu_enter(&net->context.device, previous);
}

void ci_net_leave(const cinfer_net *net, int previous) {
    if (net->context.device.index >= 0)
        ci_gpu_leave(previous);
}

void ci_pinned_free(ci_buffer *pinned) {
    if (pinned->data)
        ci_gpu_free_pinned(pinned->data);
    *pinned = (ci_buffer){0};
}

cinfer_status ci_pinned_reserve(ci_buffer *pinned, size_t bytes) {
    if (bytes <= pinned->bytes)
        return CINFER_OK;
    ci_pinned_free(pinned);
    CI_TRY(ci_gpu_alloc_pinned(bytes + bytes / 4, &pinned->data));
    pinned->bytes = bytes + bytes / 4;
    return CINFER_OK;
}

void ci_mirror_free(const ci_device *device, ci_mirror *mirror) {
    ci_pinned_free(&mirror->pinned);
    ci_buffer_free(device, &mirror->on_gpu);
}

cinfer_status ci_mirror_reserve(const ci_device *device, ci_mirror *mirror, size_t bytes) {
    CI_TRY(ci_pinned_reserve(&mirror->pinned, bytes));
    return ci_buffer_reserve(device, &mirror->on_gpu, mirror->pinned.bytes);
}

static cinfer_status choose_device(cinfer_net *net) {
    const int wanted = net->options->device;
    if (wanted == CI_DEVICE_CPU)
        return CINFER_OK;
    ci_device device;
    const cinfer_status status = ci_gpu_open(wanted == CI_DEVICE_AUTO ? 0 : wanted, &device);
    if (!status)
        net->context.device = device;
    if (!status || wanted != CI_DEVICE_AUTO)
        return status;
    return (net->notice = strdup(cinfer_last_error())) ? CINFER_OK : ci_no_memory();
}

static cinfer_status note_missing_fp8(cinfer_net *net) {
    const ci_device *device = &net->context.device;
    const ci_precision precision = net->options->precision ? net->options->precision : net->model->precision;
    if (device->index < 0 || device->hopper || precision < CI_INT8 || !ci_has_weights_for(net->model, CI_FP8))
        return CINFER_OK;
    net->notice = strdup("FP8 needs the Hopper kernels, so this GPU computes the model's FP8 layers in fp16");
    return net->notice ? CINFER_OK : ci_no_memory();
}

static cinfer_status start_gpu(cinfer_net *net) {
    int previous;
    void *flag = NULL, *fault = NULL;
    CI_TRY(ci_net_enter(net, &previous));
    cinfer_status status = ci_gpu_stream_create(true, &net->own_stream);
    if (!status)
        status = ci_gpu_stream_create(false, &net->planning_stream);
    if (!status)
        status = ci_gpu_alloc_pinned(sizeof(int), &flag);
    if (!status)
        status = ci_gpu_alloc_pinned(sizeof(ci_fault), &fault);
    net->context.stream = net->own_stream;
    net->context.overflow = flag;
    net->context.fault = fault ? memset(fault, 0, sizeof(ci_fault)) : &net->fault;
    ci_net_leave(net, previous);
    return status;
}

static cinfer_status start(cinfer_net *net, const cinfer_options *options, const cinfer_net *original) {
    CI_TRY(ci_options_copy(options, &net->options));
    CI_TRY(ci_check_choices(net->model, net->options));
    net->output_count = ci_output_count(net->model, net->options);
    if (original) {
        net->context.device = original->context.device;
        net->context.constants = ci_constants_retain(original->context.constants);
        if (original->notice && !(net->notice = strdup(original->notice)))
            return ci_no_memory();
    } else {
        CI_TRY(choose_device(net));
        CI_TRY(note_missing_fp8(net));
        CI_TRY(ci_constants_create(&net->context.constants));
    }
    CI_TRY(ci_threads_create(net->options->threads, &net->context.threads));
    net->context.tune = net->options->tune && net->context.device.index >= 0;
    return net->context.device.index < 0 ? CINFER_OK : start_gpu(net);
}

static cinfer_status create(const cinfer_model *model, const cinfer_options *options, const cinfer_net *original,
                            cinfer_net **result) {
    if (result)
        *result = NULL;
    if (!model || !result)
        return ci_fail(CINFER_ERROR_ARGUMENT, "can't make a net: an argument is null");
    cinfer_net *net = calloc(1, sizeof *net);
    if (!net)
        return ci_no_memory();
    net->model = ci_model_retain(model);
    net->context.device.index = -1;
    net->context.fault = &net->fault;
    const cinfer_status status = start(net, options, original);
    if (status)
        cinfer_net_free(net);
    else
        *result = net;
    return status;
}

cinfer_status cinfer_net_create(const cinfer_model *model, const cinfer_options *options, cinfer_net **net) {
    return create(model, options, NULL, net);
}

cinfer_status cinfer_net_clone(const cinfer_net *net, cinfer_net **clone) {
    return create(net ? net->model : NULL, net ? net->options : NULL, net, clone);
}

static void free_device_state(cinfer_net *net) {
    if (net->own_stream)
        ci_gpu_wait_for_mark(net->latest_run);
    ci_net_drop_plans(net);
    for (int slot = 0; slot < CI_SLOT_COUNT; slot++)
        if (net->context.slots[slot].state)
            net->context.slots[slot].release(net->context.slots[slot].state);
    ci_buffer_free(&net->context.device, &net->arena);
    ci_buffer_free(&net->context.device, &net->staging);
    ci_gpu_free_pinned(net->context.overflow);
    if (net->context.fault != &net->fault)
        ci_gpu_free_pinned(net->context.fault);
    ci_gpu_stream_free(net->own_stream);
    ci_gpu_stream_free(net->planning_stream);
    ci_gpu_mark_free(net->latest_run);
}

void cinfer_net_free(cinfer_net *net) {
    if (!net)
        return;
    int previous;
    if (!ci_net_enter(net, &previous)) { /* in a forked child, what lies on the GPU is the parent's */
        free_device_state(net);
        ci_net_leave(net, previous);
    }
    ci_threads_free(net->context.threads);
    ci_constants_release(net->context.constants);
    cinfer_options_free(net->options);
    cinfer_model_free(net->model);
    free(net->notice);
    free(net->report);
    free(net);
}

int cinfer_net_device(const cinfer_net *net) { return net ? net->context.device.index : -1; }

const char *cinfer_net_notice(const cinfer_net *net) { return net ? net->notice : NULL; }

int cinfer_net_output_count(const cinfer_net *net) { return net ? net->output_count : 0; }
