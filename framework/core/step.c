#include "core/step.h"

#include "core/threads.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

/* In a microsecond. */
#define CPU_THREAD_BYTES 10e3
#define CPU_THREAD_FLOPS 100e3

cinfer_status ci_bind_weight(ci_node *node, int slot, const char *suffix, bool required, ci_shape shape) {
    char name[1024];
    if (snprintf(name, sizeof name, "%s.%s", node->layer->weights, suffix) >= (int)sizeof name)
        return ci_fail(CINFER_ERROR_FORMAT, "its weights' names are longer than %zu bytes", sizeof name - 1);
    const ci_weight *weight = ci_model_find_weight(node->model, name);
    if (!weight && node->model->invent_weight)
        weight = node->model->invent_weight(node->model, name, &shape);
    if (!weight && required)
        return ci_fail(CINFER_ERROR_FORMAT, "weight \"%s\" is missing; it should be %s", name,
                       ci_shape_text(&shape).text);
    if (weight && (weight->foreign_type || (ci_is_whole(weight->dtype) && node->type->layout != CI_LAYOUT_WEIGHT)))
        return ci_fail(CINFER_ERROR_FORMAT,
                       "weight \"%s\" is %s, but only F32, F16 and BF16 can be read, or I8 and F8_E4M3 with scales",
                       name, weight->foreign_type ? weight->foreign_type : ci_dtypes[weight->dtype].name);
    if (weight && ci_is_quantized(weight->dtype) && !weight->scales)
        return ci_fail(
            CINFER_ERROR_FORMAT,
            "weight \"%s\" is %s, so it needs \"%s_scale\": one float, or one for each index of its first axis", name,
            ci_dtypes[weight->dtype].name, name);
    if (weight && !ci_shape_equal(&weight->shape, &shape))
        return ci_fail(CINFER_ERROR_FORMAT, "weight \"%s\" is %s, but its input needs %s", name,
                       ci_shape_text(&weight->shape).text, ci_shape_text(&shape).text);
    node->weights[slot] = weight;
    return CINFER_OK;
}

bool ci_covers(const ci_step *step, const ci_node *node) {
    for (int i = 0; i < step->node_count; i++)
        if (step->nodes[i] == node)
            return true;
    return false;
}

ci_node *ci_sole_reader(const ci_node *node) { return node->reader_count == 1 ? node->readers[0] : NULL; }

bool ci_node_is(const ci_node *node, const char *type) { return node && !strcmp(node->type->name, type); }

bool ci_step_writes(const ci_step *step, const ci_node *node) {
    for (int i = 0; i < node->reader_count; i++) {
        const ci_node *reader = node->readers[i];
        if (!ci_covers(step, reader) || (reader->is_view && ci_step_writes(step, reader)))
            return true;
    }
    return node->reader_count == 0;
}

void ci_step_visit(const ci_step *step, void (*visit)(void *argument, ci_node *node), void *argument) {
    for (int i = 0; i < step->node_count; i++)
        for (int j = 0; j < step->nodes[i]->input_count; j++)
            if (!ci_covers(step, step->nodes[i]->inputs[j]))
                visit(argument, step->nodes[i]->inputs[j]);
    for (int i = 0; i < step->node_count; i++)
        if (!step->nodes[i]->is_view && ci_step_writes(step, step->nodes[i]))
            visit(argument, step->nodes[i]);
}

static void note_port(void *found, ci_node *node) { *(bool *)found |= node->is_port; }

bool ci_step_touches_port(const ci_step *step) {
    bool found = false;
    ci_step_visit(step, note_port, &found);
    return found;
}

ci_precision ci_arithmetic_of(const ci_node *node) {
    const ci_dtype read = node->type->flops ? node->inputs[0]->tensor.dtype : CI_F32;
    return read == CI_E4M3 ? CI_FP8 : ci_is_quantized(read) ? CI_INT8 : node->precision;
}

static void add_bytes(void *sum, ci_node *node) {
    const ci_tensor *tensor = &node->tensor;
    const int64_t elements = ci_min(ci_shape_count(&tensor->shape), ci_tensor_span(tensor));
    *(double *)sum += (double)elements * (double)ci_dtype_size(tensor->dtype);
}

double ci_step_bytes(const ci_step *step) {
    double bytes = 0;
    ci_step_visit(step, add_bytes, &bytes);
    for (int i = 0; i < step->node_count; i++)
        for (int slot = 0; slot < CI_MAX_WEIGHTS; slot++)
            if (step->nodes[i]->weights[slot])
                bytes += (double)ci_shape_count(&step->nodes[i]->weights[slot]->shape) *
                         (double)ci_dtype_size(ci_precision_dtypes[ci_arithmetic_of(step->nodes[i])]);
    return bytes;
}

double ci_step_flops(const ci_step *step) {
    double flops = 0;
    for (int i = 0; i < step->node_count; i++)
        if (step->nodes[i]->type->flops)
            flops += step->nodes[i]->type->flops(step->nodes[i]);
    return flops;
}

static double roofline(const ci_step *step, double bytes, double flops) {
    return CI_LAUNCH_COST + fmax(ci_step_bytes(step) / bytes, ci_step_flops(step) / flops);
}

double ci_roofline(const ci_step *step, double memory_share, double arithmetic_share) {
    const ci_device *device = &step->context->device;
    if (device->index >= 0)
        return roofline(step, device->rates.bytes * memory_share,
                        device->rates.flops[ci_arithmetic_of(step->node)] * arithmetic_share);
    const double threads = ci_threads_count(step->context->threads);
    return roofline(step, threads * CPU_THREAD_BYTES * memory_share, threads * CPU_THREAD_FLOPS * arithmetic_share);
}

double ci_plain_roofline(const ci_step *step, double memory_share, double arithmetic_share) {
    const ci_rates *rates = &step->context->device.rates;
    return roofline(step, rates->bytes * memory_share, rates->flops[CI_FP32] * arithmetic_share);
}
