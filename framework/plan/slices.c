/* Where only a slice of a result is read, as a transformer's class token is, the layers before it that treat each row
 * apart compute only that slice. They read their other inputs through copies of the slice, which are views. */
#include "plan/passes.h"

/* The layers that one slice could narrow. */
typedef struct {
    const ci_node *slice;
    int axis;
    ci_shape whole;
    ci_node **members;
    int count;
    int *readers_within; /* by node */
} region;

/* Does the tensor vary along the slice's axis, when it is broadcast to the whole? */
static bool varies(const region *r, const ci_node *node) {
    const ci_shape *shape = &node->tensor.shape;
    const int axis = r->axis + shape->rank - r->whole.rank;
    return axis >= 0 && shape->dims[axis] > 1;
}

static bool can_join(const ci_plan *plan, const region *r, const ci_node *node) {
    bool can = node->type->mixed_axes && r->axis < r->whole.rank - node->type->mixed_axes(node);
    for (int i = 0; i < plan->output_count; i++)
        can &= plan->outputs[i] != node;
    for (int i = 0; i < node->input_count; i++)
        can &= !varies(r, node->inputs[i]) || node->inputs[i]->tensor.shape.rank == r->whole.rank;
    return can;
}

static bool is_member(const ci_plan *plan, const region *r, const ci_node *node) {
    return r->readers_within[node->index] == node->reader_count && can_join(plan, r, node);
}

/* Finds the members. False if none multiplies by weights, as the rest would only lose their fusions. */
static bool gather(const ci_plan *plan, region *r) {
    bool multiplies = false;
    for (int i = -1; i < r->count; i++) {
        const ci_node *reader = i < 0 ? r->slice : r->members[i];
        multiplies |= reader->type->flops && reader->weights[0];
        for (int j = 0; j < reader->input_count; j++) {
            ci_node *input = reader->inputs[j];
            r->readers_within[input->index] += varies(r, input);
            if (is_member(plan, r, input))
                r->members[r->count++] = input;
        }
    }
    return multiplies;
}

static ci_node *slice_for(ci_plan *plan, const region *r, const ci_node *reader, ci_node *source) {
    ci_node *view = ci_pool_alloc(&plan->pool, 1, sizeof *view);
    ci_node **inputs = ci_pool_alloc(&plan->pool, 1, sizeof(ci_node *));
    if (!view || !inputs)
        return NULL;
    *inputs = source;
    *view = *r->slice;
    view->layer = source->layer, view->inputs = inputs, view->index = -1;
    view->precision = reader->precision, view->may_use_8_bits = reader->may_use_8_bits;
    view->tensor.shape = source->tensor.shape;
    view->tensor.shape.dims[r->axis] = r->slice->tensor.shape.dims[r->axis];
    return view;
}

static cinfer_status narrow(ci_plan *plan, const region *r) {
    for (int i = 0; i < r->count; i++)
        for (ci_node *node = r->members[i], **input = node->inputs; input < node->inputs + node->input_count; input++)
            if (varies(r, *input) && !is_member(plan, r, *input) && !(*input = slice_for(plan, r, node, *input)))
                return ci_no_memory();
    for (int i = 0; i < r->count; i++) {
        ci_node *node = r->members[i];
        node->whole_axis = r->axis, node->whole_size = r->whole.dims[r->axis];
        node->tensor.shape.dims[r->axis] = r->slice->tensor.shape.dims[r->axis];
    }
    return CINFER_OK;
}

static cinfer_status try_slice(ci_plan *plan, region r) {
    r.whole = r.slice->inputs[0]->tensor.shape;
    while (r.axis < r.whole.rank && 2 * r.slice->tensor.shape.dims[r.axis] > r.whole.dims[r.axis])
        r.axis++;
    if (r.axis == r.whole.rank)
        return CINFER_OK;
    if (gather(plan, &r))
        CI_TRY(narrow(plan, &r));
    for (int i = -1; i < r.count; i++) {
        const ci_node *reader = i < 0 ? r.slice : r.members[i];
        for (int j = 0; j < reader->input_count; j++) {
            const ci_node *input = reader->inputs[j];
            r.readers_within[(input->index < 0 ? input->inputs[0] : input)->index] = 0;
        }
    }
    return CINFER_OK;
}

cinfer_status ci_pass_slices(ci_plan *plan) {
    if (plan->options->reference)
        return CINFER_OK;
    ci_node **layers = plan->nodes;
    const int count = plan->node_count;
    size_t edges = 0;
    for (int i = 0; i < count; i++)
        layers[i]->index = i, edges += (size_t)layers[i]->input_count;
    region r = {.members = ci_pool_alloc(&plan->pool, (size_t)count, sizeof(ci_node *)),
                .readers_within = ci_pool_alloc(&plan->pool, (size_t)count, sizeof(int))};
    ci_node **nodes = ci_pool_alloc(&plan->pool, (size_t)count + edges, sizeof(ci_node *));
    if (!r.members || !r.readers_within || !nodes)
        return ci_no_memory();
    for (int i = 0; i < count; i++)
        if ((r.slice = layers[i])->type->is_slice)
            CI_TRY(try_slice(plan, r));
    plan->nodes = nodes, plan->node_count = 0;
    for (int i = 0; i < count; i++) {
        for (int j = 0; j < layers[i]->input_count; j++)
            if (layers[i]->inputs[j]->index < 0)
                nodes[plan->node_count++] = layers[i]->inputs[j];
        nodes[plan->node_count++] = layers[i];
    }
    return ci_link_readers(plan);
}
