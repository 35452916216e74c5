#include "plan/passes.h"

#include <string.h>

/* What a reader needs of a tensor. */
typedef enum { ANY, IMAGE, ROWS, PACKED } need;

typedef struct {
    ci_plan *plan;
    ci_node **copies; /* those that several readers may share */
    ci_home *homes;   /* by the index that a layer had before the copies came */
    int copy_count;
} pass;

static ci_dtype dtype_for(const ci_node *node, int input) {
    return node->type->dtype ? node->type->dtype(node, input) : ci_precision_dtypes[node->precision];
}

static int alignment(const pass *p, ci_dtype dtype) {
    return p->plan->context->device.index < 0 ? 1 : ci_dtype_lanes(dtype);
}

static int result_alignment(const ci_plan *plan, const ci_node *node) {
    return plan->context->device.index < 0 ? 1 : ci_dtype_lanes(node->tensor.dtype);
}

static ci_order order_for(need wanted, int rank) {
    return wanted == IMAGE || (wanted == ANY && rank == 4) ? ci_order_channels_last(rank) : ci_order_row_major(rank);
}

static bool meets(const pass *p, const ci_node *node, need wanted, ci_dtype dtype) {
    const ci_tensor *tensor = &node->tensor;
    const int rank = tensor->shape.rank, multiple = alignment(p, dtype);
    if (node->is_port || tensor->dtype != dtype)
        return false;
    if (wanted == ANY || rank == 0)
        return true;
    const ci_order order = order_for(wanted, rank);
    if (wanted == PACKED)
        return ci_tensor_pitch(tensor, order, ci_shape_count(&tensor->shape)) != 0;
    const int64_t pitch = ci_tensor_pitch(tensor, order, tensor->shape.dims[order.axes[rank - 1]]);
    return pitch && pitch % multiple == 0 && node->offset % multiple == 0;
}

static void append(ci_plan *plan, ci_node *node) {
    node->index = plan->node_count;
    plan->nodes[plan->node_count++] = node;
}

static ci_node *add_copy(const pass *p, ci_node *source, ci_dtype dtype, ci_order order, int multiple) {
    ci_node *copy = ci_pool_alloc(&p->plan->pool, 1, sizeof *copy);
    ci_node **inputs = ci_pool_alloc(&p->plan->pool, 1, sizeof(ci_node *));
    if (!copy || !inputs)
        return NULL;
    *inputs = source;
    *copy = (ci_node){.model = source->model,
                      .layer = source->layer,
                      .type = ci_is_quantized(source->tensor.dtype) ? ci_quantized_adapter_layer : ci_adapter_layer,
                      .inputs = inputs,
                      .input_count = 1,
                      .owner = copy,
                      .is_fixed = source->is_fixed,
                      .tensor = {.dtype = dtype, .shape = source->tensor.shape, .quantum = source->tensor.quantum},
                      .precision = source->precision};
    ci_tensor_pack(&copy->tensor, order, multiple);
    append(p->plan, copy);
    return copy;
}

/* Replaces an input that doesn't meet the need with a copy that does. */
static cinfer_status adapt(pass *p, ci_node **input, need wanted, ci_dtype dtype) {
    ci_node *source = *input;
    if (ci_is_whole(source->tensor.dtype) != ci_is_whole(dtype))
        return ci_fail(CINFER_ERROR_FORMAT, "its input \"%s\" is %s, but must be %s: put a cast layer between them",
                       source->layer->name, ci_kind_name(source->tensor.dtype), ci_kind_name(dtype));
    if (meets(p, source, wanted, dtype))
        return CINFER_OK;
    for (int i = p->copy_count - 1; i >= 0; i--)
        if (p->copies[i]->inputs[0] == source && meets(p, p->copies[i], wanted, dtype)) {
            *input = p->copies[i];
            return CINFER_OK;
        }
    const ci_order order =
        wanted == ANY && !source->is_port ? ci_order_of(&source->tensor) : order_for(wanted, source->tensor.shape.rank);
    if (!(*input = add_copy(p, source, dtype, order, wanted == PACKED ? 1 : alignment(p, dtype))))
        return ci_no_memory();
    p->copies[p->copy_count++] = *input;
    return CINFER_OK;
}

static bool try_view(ci_node *node) {
    const ci_node *source = node->inputs[0];
    node->owner = source->owner;
    node->offset = source->offset;
    return !source->is_port && node->type->view(node);
}

/* Would the view drop the only channel of a product's image, and leave each element alone in its 16 bytes? */
static bool is_sparse(const pass *p, const ci_node *view) {
    const ci_node *image = view->inputs[0];
    return image->type->flops && image->type->layout == CI_LAYOUT_IMAGE && image->tensor.shape.dims[1] == 1 &&
           view->tensor.shape.rank < 4 && alignment(p, image->tensor.dtype) > 1;
}

static cinfer_status lay_out_view(pass *p, ci_node *node) {
    node->is_view = true;
    if (!is_sparse(p, node) && try_view(node))
        return CINFER_OK;
    CI_TRY(adapt(p, &node->inputs[0], PACKED, node->tensor.dtype));
    return try_view(node) ? CINFER_OK : ci_fail(CINFER_ERROR_UNSUPPORTED, "strides can't express it");
}

static ci_order output_order(const ci_node *node) {
    const int rank = node->tensor.shape.rank;
    if (node->type->layout == CI_LAYOUT_IMAGE)
        return ci_order_channels_last(rank);
    if (node->type->layout == CI_LAYOUT_HEADS)
        return (ci_order){{0, 2, 1, 3}};
    const ci_tensor *largest = NULL;
    int64_t most = 0;
    for (int i = 0; node->type->layout == CI_LAYOUT_FOLLOW && i < node->input_count; i++) {
        const ci_tensor *input = &node->inputs[i]->tensor;
        /* Of equal sizes, a constant's order counts for less than that of a computed tensor. */
        const int64_t size =
            2 * ci_min(ci_shape_count(&input->shape), ci_tensor_span(input)) + !node->inputs[i]->is_fixed;
        /* An image that is reduced from more axes keeps its channels innermost. */
        if (rank == 4 && input->shape.rank > rank &&
            input->shape.dims[ci_order_of(input).axes[input->shape.rank - 1]] == node->tensor.shape.dims[1])
            return ci_order_channels_last(rank);
        if (input->shape.rank == rank && size > most) {
            largest = input;
            most = size;
        }
    }
    return largest ? ci_order_of(largest) : ci_order_row_major(rank);
}

/* Moves a channels-last image to its home. A concat follows any input that has moved there. */
static void move_home(const pass *p, ci_node *node) {
    const ci_home home = p->homes[node->index];
    const ci_dtype dtype = node->tensor.dtype;
    if (!home.concat || home.concat == node || home.concat->tensor.dtype != dtype ||
        home.concat->is_fixed != node->is_fixed)
        return;
    /* Any other layout can pass for an image when it has one channel, but needs its last axis to stay adjacent. */
    bool moves = (node->type->layout == CI_LAYOUT_IMAGE || node->type->layout == CI_LAYOUT_FOLLOW) &&
                 meets(p, node, IMAGE, dtype);
    for (int i = 0; node->type->joined_axis && i < node->input_count; i++)
        moves |= node->inputs[i]->owner == home.concat && node->type->joined_axis(node) == 1;
    if (!moves)
        return;
    home.concat->owner = node->owner = home.concat;
    ci_tensor_pack(&home.concat->tensor, ci_order_channels_last(4), alignment(p, dtype));
    memcpy(node->tensor.strides, home.concat->tensor.strides, sizeof node->tensor.strides);
    node->offset = home.channel;
}

/* Copies a fixed operand whose elements lie apart along the result's innermost axis, since that is done only once. */
static cinfer_status align_operand(pass *p, const ci_node *node, ci_node **operand) {
    const ci_tensor *result = &node->tensor, *tensor = &(*operand)->tensor;
    const int rank = tensor->shape.rank;
    if (node->is_fixed || !(*operand)->is_fixed || !ci_is_float(tensor->dtype) || !rank || !result->shape.rank ||
        ci_shape_count(&tensor->shape) > ci_tensor_span(tensor))
        return CINFER_OK;
    const int inner = ci_order_of(result).axes[result->shape.rank - 1], axis = inner + rank - result->shape.rank;
    if (axis < 0 || tensor->strides[axis] <= 1 || tensor->shape.dims[axis] == 1 ||
        tensor->shape.dims[axis] != result->shape.dims[inner])
        return CINFER_OK;
    ci_order order = ci_order_row_major(rank);
    for (int i = axis; i < rank; i++)
        order.axes[i] = i + 1 < rank ? i + 1 : axis;
    *operand = add_copy(p, *operand, tensor->dtype, order, alignment(p, tensor->dtype));
    return *operand ? CINFER_OK : ci_no_memory();
}

static cinfer_status lay_out(pass *p, ci_node *node) {
    const ci_layout layout = node->type->layout;
    if (layout == CI_LAYOUT_VIEW)
        return lay_out_view(p, node);
    const ci_dtype dtype = node->tensor.dtype;
    const need first = layout == CI_LAYOUT_IMAGE ? IMAGE : layout == CI_LAYOUT_ROWS ? ROWS : ANY;
    for (int i = 0; i < node->input_count; i++)
        CI_TRY(adapt(p, &node->inputs[i],
                     layout == CI_LAYOUT_PACKED ? PACKED
                     : i == 0                   ? first
                                                : ANY,
                     dtype_for(node, i)));
    if (node->owner) /* a concat that an input has moved into */
        return CINFER_OK;
    node->owner = node;
    const bool padded = layout != CI_LAYOUT_PACKED && layout != CI_LAYOUT_WEIGHT;
    const ci_order order = output_order(node);
    const ci_shape *shape = &node->tensor.shape;
    /* Such as pairs of coordinates, which no product reads. */
    const bool tuples = layout == CI_LAYOUT_FOLLOW && shape->rank > 4 &&
                        2 * shape->dims[order.axes[shape->rank - 1]] <= alignment(p, dtype);
    ci_tensor_pack(&node->tensor, order, padded && !tuples ? alignment(p, dtype) : 1);
    if (padded)
        move_home(p, node);
    for (int i = 0; layout == CI_LAYOUT_FOLLOW && i < node->input_count; i++)
        CI_TRY(align_operand(p, node, &node->inputs[i]));
    return CINFER_OK;
}

static cinfer_status port_order(const ci_node *node, const cinfer_tensor *given, ci_order *order) {
    const int rank = node->tensor.shape.rank;
    if (given->layout == CINFER_NHWC && rank != 4)
        return ci_blame(node, ci_fail(CINFER_ERROR_ARGUMENT, "NHWC needs a rank of 4, but its rank is %d", rank));
    *order = order_for(given->layout == CINFER_NHWC ? IMAGE : PACKED, rank);
    return CINFER_OK;
}

/* To the layers, an input of whole numbers has the type that the model declares, whatever the caller gives. */
static cinfer_status type_input(ci_node *port, const cinfer_tensor *given) {
    const ci_dtype declared = port->model->inputs[port->index].dtype, dtype = ci_dtype_from_user(given->dtype);
    port->tensor.dtype = ci_is_whole(declared) ? declared : dtype;
    if (ci_is_whole(declared) || !ci_is_whole(dtype))
        return CINFER_OK;
    return ci_fail(CINFER_ERROR_ARGUMENT, "the tensor is %s, but the model takes floats", ci_kind_name(dtype));
}

static cinfer_status add_output(pass *p, ci_node **output, const cinfer_tensor *given) {
    const ci_dtype own = (*output)->tensor.dtype;
    const ci_dtype dtype = ci_dtype_from_user(given->dtype == CINFER_OWN_DTYPE ? ci_dtype_for_user(own) : given->dtype);
    if (ci_is_whole(dtype) && !ci_is_whole(own))
        return ci_blame(*output, ci_fail(CINFER_ERROR_ARGUMENT, "it gives floats, but the tensor for it is %s",
                                         ci_kind_name(dtype)));
    ci_order order;
    CI_TRY(port_order(*output, given, &order));
    if ((*output)->is_port && ci_is_whole(own)) /* an input, which first takes its declared type */
        CI_TRY(adapt(p, output, ANY, own));
    if (!(*output = add_copy(p, *output, dtype, order, 1)))
        return ci_no_memory();
    (*output)->is_port = true;
    (*output)->is_fixed = false;
    return CINFER_OK;
}

/* A view has its source's type, unless it shows a copy of a port's floats. */
static void choose_type(ci_node *node) {
    const ci_node *source = node->input_count ? node->inputs[0] : NULL;
    const bool shows =
        source && node->type->layout == CI_LAYOUT_VIEW && (!source->is_port || ci_is_whole(source->tensor.dtype));
    node->tensor.dtype = shows ? source->tensor.dtype : dtype_for(node, CI_RESULT);
    if (source && ci_is_quantized(node->tensor.dtype) && !node->tensor.quantum)
        node->tensor.quantum = source->tensor.quantum;
}

cinfer_status ci_pass_layout(ci_plan *plan, const cinfer_tensor *inputs, const cinfer_tensor *outputs) {
    ci_node **layers = plan->nodes;
    const int layer_count = plan->node_count;
    size_t most_copies = 2 * (size_t)plan->output_count;
    for (int i = 0; i < layer_count; i++)
        most_copies += 2 * (size_t)layers[i]->input_count;
    pass p = {plan, ci_pool_alloc(&plan->pool, most_copies, sizeof(ci_node *)),
              ci_pool_alloc(&plan->pool, (size_t)layer_count, sizeof(ci_home))};
    for (int i = 0; i < layer_count; i++) {
        layers[i]->index = i;
        if (layers[i]->is_port)
            CI_TRY(ci_blame(layers[i], type_input(layers[i], &inputs[i])));
        else
            choose_type(layers[i]);
    }
    if (p.homes)
        ci_find_homes(plan, p.homes, result_alignment);
    plan->nodes = ci_pool_alloc(&plan->pool, (size_t)layer_count + most_copies, sizeof(ci_node *));
    plan->node_count = 0;
    if (!p.copies || !p.homes || !plan->nodes)
        return ci_no_memory();

    ci_order order;
    for (int i = 0; i < layer_count; i++) {
        ci_node *node = layers[i];
        if (node->is_port) {
            CI_TRY(port_order(node, &inputs[i], &order));
            node->owner = node;
            ci_tensor_pack(&node->tensor, order, 1);
        } else {
            CI_TRY(ci_blame(node, lay_out(&p, node)));
        }
        append(plan, node);
    }
    for (int i = 0; i < plan->output_count; i++)
        CI_TRY(add_output(&p, &plan->outputs[i], &outputs[i]));
    for (int i = 0; i < plan->input_count; i++)
        plan->inputs[i]->tensor.dtype = ci_dtype_from_user(inputs[i].dtype);
    return ci_link_readers(plan);
}
