#include "formats/sizes.h"
#include "plan/passes.h"

#include <inttypes.h>
#include <string.h>

static const ci_layer_type input_type = {.name = "input"};

static cinfer_status check_sizes(const ci_shape *shape, cinfer_status status) {
    int64_t count = 1;
    for (int i = 0; i < shape->rank; i++) {
        if (shape->dims[i] < 1)
            return ci_fail(status, "its shape would be %s, but every size must be at least 1",
                           ci_shape_text(shape).text);
        if (__builtin_mul_overflow(count, shape->dims[i], &count) || count > CI_MAX_ELEMENTS)
            return ci_fail(status, "its shape would be %s, past the limit of 2^40 elements", ci_shape_text(shape).text);
    }
    return CINFER_OK;
}

/* The size that the caller gave for the first axis with this name. */
static int64_t named_size(const cinfer_model *model, const cinfer_tensor *given, const char *name) {
    for (int i = 0; i < model->input_count; i++)
        for (int axis = 0; axis < model->inputs[i].shape.rank; axis++)
            if (model->inputs[i].size_names[axis] && !strcmp(model->inputs[i].size_names[axis], name))
                return given[i].shape[axis];
    return -1;
}

static cinfer_status shape_input(ci_node *node, const cinfer_tensor *given, int index) {
    const ci_input *input = &node->model->inputs[index];
    ci_shape *shape = &node->tensor.shape;
    shape->rank = given[index].rank;
    memcpy(shape->dims, given[index].shape, (size_t)shape->rank * sizeof shape->dims[0]);
    bool fits = shape->rank == input->shape.rank;
    for (int axis = 0; fits && axis < shape->rank; axis++)
        fits = input->shape.dims[axis] < 0 || input->shape.dims[axis] == shape->dims[axis];
    if (!fits)
        return ci_fail(CINFER_ERROR_ARGUMENT, "the tensor is %s, but the model takes %s (-1 is any size)",
                       ci_shape_text(shape).text, ci_shape_text(&input->shape).text);
    for (int axis = 0; axis < shape->rank; axis++) {
        const char *name = input->size_names[axis];
        if (name && named_size(node->model, given, name) != shape->dims[axis])
            return ci_fail(CINFER_ERROR_ARGUMENT, "its size \"%s\" is %" PRId64 ", but was %" PRId64 " before", name,
                           shape->dims[axis], named_size(node->model, given, name));
    }
    return check_sizes(shape, CINFER_ERROR_ARGUMENT);
}

/* Such as padding by a formula that gives 0. */
static bool is_idle(const ci_plan *plan, const ci_node *node) {
    const bool left_out = node->type->is_left_out && node->type->is_left_out(node, &plan->context->device);
    if (!left_out && (!node->layer->formulas || !node->type->only_changes_sizes))
        return false;
    for (int i = 0; i < plan->output_count; i++)
        if (plan->outputs[i] == node)
            return false;
    return ci_shape_count(&node->tensor.shape) == ci_shape_count(&node->inputs[0]->tensor.shape);
}

static cinfer_status shape_layer(ci_plan *plan, ci_node *node, const ci_scope *scope) {
    for (int i = 0; i < node->input_count; i++)
        if (is_idle(plan, node->inputs[i]))
            node->inputs[i] = node->inputs[i]->inputs[0];
    if (node->layer->formulas)
        CI_TRY(ci_layer_attrs_at(&plan->pool, node->layer, scope, &node->attrs));
    CI_TRY(node->type->shape(node));
    return check_sizes(&node->tensor.shape, CINFER_ERROR_FORMAT);
}

static cinfer_status check_labels(const ci_output *output, const ci_node *node) {
    const ci_shape *shape = &node->tensor.shape;
    if (output->task != CINFER_TASK_CLASSIFY || !output->label_count || !shape->rank)
        return CINFER_OK;
    const int64_t classes = ci_shape_count(shape) / shape->dims[0];
    if (classes == output->label_count)
        return CINFER_OK;
    return ci_blame(node, ci_fail(CINFER_ERROR_FORMAT, "there are %d labels, but the model has %" PRId64 " classes",
                                  output->label_count, classes));
}

static ci_node *node_for(ci_plan *plan, ci_node **by_layer, int layer) {
    if (!by_layer[layer])
        by_layer[layer] = ci_pool_alloc(&plan->pool, 1, sizeof(ci_node));
    return by_layer[layer];
}

/* From the outputs backwards, so that layers which no output needs get no node. */
static cinfer_status make_nodes(ci_plan *plan, ci_node **by_layer) {
    const cinfer_model *model = plan->model;
    const ci_choice *chosen = plan->options->outputs;
    for (int i = 0; i < plan->output_count; i++, chosen = chosen ? chosen->next : NULL) {
        const int layer = chosen ? ci_model_find_layer(model, chosen->layers) : model->outputs[i].layer;
        if (!(plan->outputs[i] = node_for(plan, by_layer, layer)))
            return ci_no_memory();
    }
    for (int i = 0; i < plan->input_count; i++)
        if (!(plan->inputs[i] = node_for(plan, by_layer, i)))
            return ci_no_memory();
    for (int i = model->layer_count - 1; i >= 0; i--) {
        const ci_layer *layer = &model->layers[i];
        ci_node *node = by_layer[i];
        if (!node)
            continue;
        *node = (ci_node){.model = model, .layer = layer, .attrs = layer->attrs, .input_count = layer->input_count};
        node->type = layer->type ? layer->type : &input_type;
        node->is_port = !layer->type;
        if (!(node->inputs = ci_pool_alloc(&plan->pool, (size_t)layer->input_count, sizeof(ci_node *))))
            return ci_no_memory();
        for (int j = 0; j < layer->input_count; j++)
            if (!(node->inputs[j] = node_for(plan, by_layer, layer->inputs[j])))
                return ci_no_memory();
    }
    return CINFER_OK;
}

cinfer_status ci_pass_shapes(ci_plan *plan, const cinfer_tensor *inputs) {
    const cinfer_model *model = plan->model;
    ci_node **by_layer = ci_pool_alloc(&plan->pool, (size_t)model->layer_count, sizeof(ci_node *));
    if (!by_layer)
        return ci_no_memory();
    CI_TRY(make_nodes(plan, by_layer));
    plan->nodes = by_layer; /* the nodes close ranks in place */
    for (int i = 0; i < model->input_count; i++, plan->node_count++)
        CI_TRY(ci_blame(by_layer[i], shape_input(by_layer[i], inputs, i)));
    ci_scope scope = {0};
    CI_TRY(ci_sizes_bind(model, inputs, &scope));
    for (int i = model->input_count; i < model->layer_count; i++) {
        ci_node *node = by_layer[i];
        if (!node)
            continue;
        CI_TRY(ci_blame(node, shape_layer(plan, node, &scope)));
        if (!is_idle(plan, node))
            plan->nodes[plan->node_count++] = node;
    }
    for (int i = 0; !plan->options->outputs && i < plan->output_count; i++)
        CI_TRY(check_labels(&model->outputs[i], plan->outputs[i]));
    return ci_link_readers(plan);
}
