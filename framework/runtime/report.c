/* The JSON that describes a plan or a device. */
#include "core/constants.h"
#include "device/gpu.h"
#include "plan/passes.h"
#include "runtime/net.h"

#include <cJSON.h>
#include <stdlib.h>

/* Each of these is false when memory runs out, as is every cJSON_Add* call on a null object. */

static cJSON *append_object(cJSON *list) {
    cJSON *object = list ? cJSON_CreateObject() : NULL;
    return cJSON_AddItemToArray(list, object) ? object : NULL;
}

static bool add_shape(cJSON *object, const ci_shape *shape) {
    return cJSON_AddRawToObject(object, "shape", ci_shape_text(shape).text);
}

/* The planner's copies and slices have the layer of their source. */
static bool is_layer(const ci_node *node) {
    return node->type == node->layer->type && (!node->input_count || node->inputs[0]->layer != node->layer);
}

static double parameters_of(const ci_node *node) {
    double count = 0;
    for (int slot = 0; slot < CI_MAX_WEIGHTS; slot++)
        if (node->weights[slot])
            count += (double)ci_shape_count(&node->weights[slot]->shape);
    return count;
}

static bool add_layer(cJSON *list, const ci_node *node, const ci_step *step) {
    cJSON *layer = append_object(list);
    ci_shape shape = node->tensor.shape;
    if (node->whole_size)
        shape.dims[node->whole_axis] = node->whole_size;
    return cJSON_AddStringToObject(layer, "name", node->layer->name) &&
           cJSON_AddStringToObject(layer, "type", node->type->name) && add_shape(layer, &shape) &&
           cJSON_AddNumberToObject(layer, "parameters", parameters_of(node)) &&
           cJSON_AddStringToObject(layer, "backend", step ? ci_backend_names[step->impl->backend] : "none") &&
           cJSON_AddNumberToObject(layer, "step", step ? step->position : -1);
}

static bool add_step(cJSON *list, const ci_step *step, const double *microseconds) {
    cJSON *entry = append_object(list), *names = cJSON_AddArrayToObject(entry, "layers");
    const ci_node *last = step->node;
    for (int i = 0; i < step->node_count; i++) {
        const ci_node *node = step->nodes[i];
        const bool named = !node->is_view && (node->type == node->layer->type || step->node_count == 1);
        if (!names || (named && !cJSON_AddItemToArray(names, cJSON_CreateString(node->layer->name))))
            return false;
        last = node->index > last->index ? node : last;
    }
    return cJSON_AddStringToObject(entry, "implementation", step->impl->name) &&
           cJSON_AddNumberToObject(entry, "variant", step->variant.number) &&
           cJSON_AddStringToObject(entry, "variant_name", step->variant.name) &&
           cJSON_AddStringToObject(entry, "backend", ci_backend_names[step->impl->backend]) &&
           add_shape(entry, &last->tensor.shape) && cJSON_AddNumberToObject(entry, "flops", ci_step_flops(step)) &&
           cJSON_AddNumberToObject(entry, "bytes", ci_step_bytes(step)) &&
           cJSON_AddNumberToObject(entry, "roofline_microseconds", ci_roofline(step, 1, 1)) &&
           (!microseconds || cJSON_AddNumberToObject(entry, "microseconds", microseconds[step->position]));
}

static bool add_plan(cJSON *report, const ci_plan *plan, const double *microseconds, const ci_step **step_of) {
    cJSON *layers = cJSON_AddArrayToObject(report, "layers"), *steps = cJSON_AddArrayToObject(report, "steps");
    for (int i = 0; i < plan->step_count; i++) {
        const ci_step *step = plan->steps[i];
        for (int j = 0; j < step->node_count; j++)
            step_of[step->nodes[j]->index] = step->nodes[j]->is_view ? NULL : step;
        if (!add_step(steps, step, microseconds))
            return false;
    }
    double parameters = 0;
    for (int i = 0; i < plan->node_count; i++) {
        parameters += parameters_of(plan->nodes[i]);
        if (is_layer(plan->nodes[i]) && !add_layer(layers, plan->nodes[i], step_of[i]))
            return false;
    }
    const ci_context *context = plan->context;
    const size_t weight_bytes = ci_constants_bytes(context->constants) + plan->kept_bytes;
    return cJSON_AddStringToObject(report, "device", context->device.index < 0 ? "CPU" : context->device.name) &&
           cJSON_AddStringToObject(report, "precision", ci_precision_names[ci_net_precision(plan)]) &&
           cJSON_AddNumberToObject(report, "parameters", parameters) &&
           cJSON_AddNumberToObject(report, "weight_bytes", (double)weight_bytes) &&
           cJSON_AddNumberToObject(report, "arena_bytes", (double)plan->arena_bytes);
}

cinfer_status ci_report_plan(cinfer_net *net, const ci_plan *plan, const double *microseconds) {
    const ci_step **step_of = calloc((size_t)plan->node_count, sizeof(ci_step *));
    cJSON *report = cJSON_CreateObject();
    free(net->report);
    net->report = step_of && add_plan(report, plan, microseconds, step_of) ? cJSON_PrintUnformatted(report) : NULL;
    cJSON_Delete(report);
    free(step_of);
    return net->report ? CINFER_OK : ci_no_memory();
}

cinfer_status cinfer_device_count(int *count) {
    if (!count)
        return ci_fail(CINFER_ERROR_ARGUMENT, "the place for the device count is null");
    *count = 0;
    return ci_gpu_count(count);
}

cinfer_status cinfer_device_describe(int index, const char **json) {
    static _Thread_local char text[2048];
    if (!json)
        return ci_fail(CINFER_ERROR_ARGUMENT, "the place for the report is null");
    ci_device device;
    CI_TRY(ci_gpu_open(index, &device));
    cJSON *report = cJSON_CreateObject();
    const bool made = cJSON_AddNumberToObject(report, "index", index) &&
                      cJSON_AddStringToObject(report, "name", device.name) &&
                      cJSON_AddNumberToObject(report, "capability", device.capability) &&
                      cJSON_AddNumberToObject(report, "multiprocessors", device.multiprocessors) &&
                      cJSON_AddNumberToObject(report, "memory_bytes", (double)device.memory_bytes) &&
                      cJSON_PrintPreallocated(report, text, sizeof text, false);
    cJSON_Delete(report);
    *json = made ? text : NULL;
    return made ? CINFER_OK : ci_no_memory();
}
