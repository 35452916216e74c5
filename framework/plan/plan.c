#include "core/constants.h"
#include "device/gpu.h"
#include "plan/passes.h"

#include <stdlib.h>
#include <string.h>

cinfer_status ci_blame(const ci_node *node, cinfer_status status) {
    if (status)
        ci_error_prefix("%s: %s \"%s\"", node->model->source, node->layer->type ? "layer" : "input", node->layer->name);
    return status;
}

cinfer_status ci_link_readers(ci_plan *plan) {
    size_t edges = 0;
    for (int i = 0; i < plan->node_count; i++) {
        const ci_node *node = plan->nodes[i];
        plan->nodes[i]->reader_count = 0;
        for (int j = 0; j < node->input_count; j++, edges++)
            node->inputs[j]->reader_count++;
    }
    ci_node **room = ci_pool_alloc(&plan->pool, edges, sizeof(ci_node *));
    if (!room)
        return ci_no_memory();
    for (int i = 0; i < plan->node_count; i++) {
        ci_node *node = plan->nodes[i];
        node->readers = room;
        room += node->reader_count;
        node->reader_count = 0;
        for (int j = 0; j < node->input_count; j++)
            node->inputs[j]->readers[node->inputs[j]->reader_count++] = node;
    }
    return CINFER_OK;
}

static cinfer_status run_passes(ci_plan *plan, const cinfer_tensor *inputs, const cinfer_tensor *outputs) {
    plan->input_count = plan->model->input_count;
    plan->output_count = ci_output_count(plan->model, plan->options);
    plan->inputs =
        ci_pool_alloc(&plan->pool, (size_t)plan->input_count + (size_t)plan->output_count, sizeof(ci_node *));
    if (!plan->inputs)
        return ci_no_memory();
    plan->outputs = plan->inputs + plan->input_count;
    CI_TRY(ci_pass_shapes(plan, inputs));
    ci_pass_choices(plan);
    CI_TRY(ci_pass_slices(plan));
    CI_TRY(ci_pass_fixed(plan));
    CI_TRY(ci_pass_layout(plan, inputs, outputs));
    plan->setup = ci_pool_alloc(&plan->pool, (size_t)plan->node_count, sizeof(ci_step *));
    plan->places = ci_pool_alloc(&plan->pool, 2 * (size_t)plan->node_count, sizeof *plan->places);
    plan->kept_places = ci_pool_alloc(&plan->pool, (size_t)plan->node_count, sizeof *plan->kept_places);
    return plan->setup && plan->places && plan->kept_places ? ci_pass_offers(plan) : ci_no_memory();
}

cinfer_status ci_plan_create(const cinfer_model *model, const cinfer_options *options, ci_context *context,
                             const cinfer_tensor *inputs, const cinfer_tensor *outputs, ci_plan **plan) {
    if (!(*plan = malloc(sizeof **plan)))
        return ci_no_memory();
    **plan = (ci_plan){.model = model, .options = options, .context = context, .constants.context = context};
    const cinfer_status status = run_passes(*plan, inputs, outputs);
    if (status) {
        ci_plan_free(*plan);
        *plan = NULL;
    }
    return status;
}

static void release_steps(ci_plan *plan) {
    while (plan->prepared) {
        ci_step *step = plan->setup[--plan->prepared];
        if (step->impl->release)
            step->impl->release(step);
        step->next = NULL, step->moments = NULL;
    }
}

cinfer_status ci_plan_choose(ci_plan *plan) {
    release_steps(plan);
    CI_TRY(ci_pass_selection(plan));
    return ci_pass_memory(plan);
}

static cinfer_status fill_constant(const void *argument, void *memory) {
    const ci_node *node = argument;
    const int64_t count = ci_shape_count(&node->tensor.shape);
    if (ci_is_whole(node->tensor.dtype)) {
        memcpy(memory, node->weights[0]->data, (size_t)count * ci_dtype_size(node->tensor.dtype));
        return CINFER_OK;
    }
    float floats[1024];
    for (int64_t at = 0; at < count; at += CI_COUNT(floats)) {
        const int64_t some = ci_min(count - at, CI_COUNT(floats));
        for (int64_t i = 0; node->type->element && i < some; i++)
            floats[i] = node->type->element(node, at + i);
        if (!node->type->element)
            ci_weight_read(node->weights[0], at, some, floats);
        ci_from_floats((char *)memory + (size_t)at * ci_dtype_size(node->tensor.dtype), node->tensor.dtype, floats,
                       some);
    }
    return CINFER_OK;
}

static cinfer_status point_tensor(ci_plan *plan, ci_node *node, char *arena) {
    const ci_node *owner = node->owner;
    const void *storage = NULL;
    if (node->type->layout == CI_LAYOUT_WEIGHT)
        CI_TRY(ci_constant(&plan->constants, node, "tensor", ci_storage_bytes(node), fill_constant, node, &storage));
    else if (owner->type->layout == CI_LAYOUT_WEIGHT)
        storage = owner->tensor.data;
    else if (plan->kept_places[owner->index] != CI_NOWHERE)
        storage = (char *)plan->kept.data + plan->kept_places[owner->index];
    else if (plan->places[owner->index] != CI_NOWHERE)
        storage = arena + plan->places[owner->index];
    node->tensor.data = storage ? (char *)storage + (size_t)node->offset * ci_dtype_size(node->tensor.dtype) : NULL;
    return CINFER_OK;
}

static cinfer_status run_steps(ci_step **steps, int count) {
    for (int i = 0; i < count; i++)
        CI_TRY(ci_blame(steps[i]->node, steps[i]->impl->run(steps[i])));
    return CINFER_OK;
}

cinfer_status ci_plan_prepare(ci_plan *plan, void *arena) {
    const int count = plan->setup_count + plan->step_count;
    release_steps(plan);
    if (plan->kept_bytes)
        CI_TRY(ci_buffer_reserve(&plan->context->device, &plan->kept, plan->kept_bytes));
    for (int i = 0; i < plan->node_count; i++)
        if (!plan->nodes[i]->is_port)
            CI_TRY(ci_blame(plan->nodes[i], point_tensor(plan, plan->nodes[i], arena)));
    for (int i = 0; i < count; i++) {
        ci_step *step = plan->setup[i];
        step->scratch = step->scratch_bytes ? (char *)arena + plan->places[plan->node_count + i] : NULL;
        if (step->giver)
            step->giver->moments = step->scratch;
    }
    while (plan->prepared < count) {
        ci_step *step = plan->setup[plan->prepared++];
        step->next = plan->prepared < count ? plan->setup[plan->prepared] : NULL;
        if (step->impl->prepare)
            CI_TRY(ci_blame(step->node, step->impl->prepare(step)));
    }
    CI_TRY(run_steps(plan->setup, plan->setup_count));
    return plan->setup_count && plan->context->device.index >= 0 ? ci_gpu_wait(plan->context->stream) : CINFER_OK;
}

cinfer_status ci_plan_run(ci_plan *plan) { return run_steps(plan->steps, plan->step_count); }

void ci_plan_free(ci_plan *plan) {
    if (!plan)
        return;
    release_steps(plan);
    for (int i = 0; i < plan->offer_count; i++)
        ci_constants_drop(plan->offers[i]);
    ci_constants_drop(&plan->constants);
    if (plan->kept.data)
        ci_buffer_free(&plan->context->device, &plan->kept);
    ci_pool_free(&plan->pool);
    free(plan);
}
