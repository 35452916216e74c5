/* Describing, profiling and timing a net on input that it makes up. */
#include "device/gpu.h"
#include "runtime/net.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { WARM_UP_MILLISECONDS = 50, CPU_PROFILE_RUNS = 5, NOISE_ELEMENTS = 65521 };

static double now_milliseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec * 1e3 + (double)now.tv_nsec / 1e6;
}

/* Uniform noise of unit variance, repeated with a prime period. */
static cinfer_status fill_with_noise(const ci_context *context, const ci_tensor *tensor) {
    const size_t size = ci_dtype_size(tensor->dtype), bytes = (size_t)ci_shape_count(&tensor->shape) * size;
    char *noise = malloc(NOISE_ELEMENTS * size);
    if (!noise)
        return ci_no_memory();
    for (size_t i = 0; i < NOISE_ELEMENTS; i++) {
        const float value = ((float)(ci_hash(CI_HASH_SEED, &i, sizeof i) >> 20 & 0xffff) / 32768 - 1) * 1.732f;
        ci_from_floats(noise + i * size, tensor->dtype, &value, 1);
    }
    cinfer_status status = CINFER_OK;
    for (size_t at = 0; !status && at < bytes; at += NOISE_ELEMENTS * size) {
        const size_t some = bytes - at < NOISE_ELEMENTS * size ? bytes - at : NOISE_ELEMENTS * size;
        if (context->device.index < 0)
            memcpy((char *)tensor->data + at, noise, some);
        else if (!(status = ci_gpu_copy((char *)tensor->data + at, noise, some, context->stream)))
            status = ci_gpu_wait(context->stream);
    }
    free(noise);
    return status;
}

static cinfer_status feed(cinfer_net *net, ci_ready_plan *ready) {
    const ci_plan *plan = ready->plan;
    const int ports = plan->input_count + plan->output_count;
    CI_TRY(ci_buffer_reserve(&net->context.device, &net->staging, ci_staging_offset(plan, ports)));
    for (int i = 0; i < ports; i++)
        CI_TRY(ci_point_port(ready, plan->inputs[i], (char *)net->staging.data + ci_staging_offset(plan, i)));
    for (int i = 0; i < plan->input_count; i++)
        CI_TRY(fill_with_noise(&net->context, &plan->inputs[i]->tensor));
    return CINFER_OK;
}

static cinfer_status time_runs(cinfer_net *net, ci_ready_plan *ready, int runs, float *milliseconds) {
    if (net->context.device.index >= 0)
        return ci_gpu_time(net->own_stream, ci_enqueue, ready, runs, milliseconds);
    for (int i = 0; i < runs; i++) {
        const double start = now_milliseconds();
        CI_TRY(ci_enqueue(ready));
        milliseconds[i] = (float)(now_milliseconds() - start);
    }
    return CINFER_OK;
}

static cinfer_status warm_up(cinfer_net *net, ci_ready_plan *ready) {
    CI_TRY(feed(net, ready));
    float unused;
    for (const double end = now_milliseconds() + WARM_UP_MILLISECONDS; now_milliseconds() < end;)
        CI_TRY(time_runs(net, ready, 1, &unused));
    return CINFER_OK;
}

/* In running order, so that each step reads real data. */
static cinfer_status time_steps_on_gpu(const ci_plan *plan, double *microseconds) {
    cinfer_status status = CINFER_OK;
    for (int i = 0; !status && i < plan->step_count; i++) {
        ci_step *step = plan->steps[i];
        ci_gpu_range_begin(step->node->layer->name);
        status = ci_step_time(step, &microseconds[i]);
        ci_gpu_range_end();
    }
    return status;
}

static cinfer_status time_steps_on_cpu(const ci_plan *plan, double *microseconds) {
    for (int run = 0; run < CPU_PROFILE_RUNS; run++)
        for (int i = 0; i < plan->step_count; i++) {
            const double start = now_milliseconds();
            CI_TRY(plan->steps[i]->impl->run(plan->steps[i]));
            microseconds[i] = fmin(run ? microseconds[i] : INFINITY, 1000 * (now_milliseconds() - start));
        }
    return CINFER_OK;
}

static cinfer_status profile(cinfer_net *net, ci_ready_plan *ready) {
    CI_TRY(warm_up(net, ready));
    double *microseconds = calloc((size_t)ready->plan->step_count, sizeof *microseconds);
    if (!microseconds)
        return ci_no_memory();
    cinfer_status status = (net->own_stream ? time_steps_on_gpu : time_steps_on_cpu)(ready->plan, microseconds);
    if (!status)
        status = ci_report_plan(net, ready->plan, microseconds);
    free(microseconds);
    return status;
}

static cinfer_status report(cinfer_net *net, const cinfer_tensor *inputs, int input_count, bool timed,
                            const char **json) {
    if (!json)
        return ci_fail(CINFER_ERROR_ARGUMENT, "the place for the report is null");
    int previous;
    ci_ready_plan *ready;
    CI_TRY(ci_net_enter(net, &previous));
    cinfer_status status = ci_net_plan(net, inputs, input_count, NULL, 0, &ready);
    if (!status)
        status = timed ? profile(net, ready) : ci_report_plan(net, ready->plan, NULL);
    ci_net_leave(net, previous);
    *json = status ? NULL : net->report;
    return status;
}

cinfer_status cinfer_net_describe(cinfer_net *net, const cinfer_tensor *inputs, int input_count, const char **json) {
    return report(net, inputs, input_count, false, json);
}

cinfer_status cinfer_net_profile(cinfer_net *net, const cinfer_tensor *inputs, int input_count, const char **json) {
    return report(net, inputs, input_count, true, json);
}

cinfer_status cinfer_net_bench(cinfer_net *net, const cinfer_tensor *inputs, int input_count, int runs,
                               float *milliseconds) {
    if (runs < 1 || !milliseconds)
        return ci_fail(CINFER_ERROR_ARGUMENT, "a benchmark needs at least one run, and room for the times");
    int previous;
    ci_ready_plan *ready;
    CI_TRY(ci_net_enter(net, &previous));
    cinfer_status status = ci_net_plan(net, inputs, input_count, NULL, 0, &ready);
    if (!status)
        status = warm_up(net, ready);
    if (!status)
        status = time_runs(net, ready, runs, milliseconds);
    ci_net_leave(net, previous);
    return status;
}
