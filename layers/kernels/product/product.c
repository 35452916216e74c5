/* The fusion rules of conv2d and dense layers. */
#include "kernels/product/product.h"

#include "conv2d/conv2d.h"
#include "kernels/product/impls.h"
#include "layer_norm/layer_norm.h"

double ci_product_flops(const ci_node *node) {
    const ci_shape *filter = &node->weights[0]->shape;
    return 2 * (double)ci_shape_count(&node->tensor.shape) * (double)ci_shape_count(filter) / (double)filter->dims[0];
}

/* These limits keep a sum within 32 bits, and the layer within the reach of the 8-bit kernels. */
static bool suits_8_bits(const ci_node *node) {
    const ci_shape *filters = &node->weights[0]->shape;
    bool suits = filters->dims[0] < 1 << 22 && filters->dims[1] >= 16 &&
                 ci_shape_count(filters) <= filters->dims[0] << 16 &&
                 ci_shape_count(&ci_input_of(node, 0)->shape) < 1LL << 33;
    const ci_conv2d *conv = node->attrs;
    for (int axis = 0; filters->rank == 4 && axis < 2; axis++)
        suits &= conv->groups == 1 && conv->kernel[axis] < 16 && conv->stride[axis] <= 8 &&
                 (int64_t)conv->dilation[axis] * (conv->kernel[axis] - 1) < 120 && conv->padding[axis] < 120 &&
                 conv->padding[2 + axis] < 120;
    return suits;
}

ci_dtype ci_product_dtype(const ci_node *node, int input) {
    const ci_dtype given = ci_input_of(node, 0)->dtype;
    const bool keeps = input != CI_RESULT && node->may_use_8_bits && ci_is_quantized(given) &&
                       node->weights[0]->dtype == (given == CI_QU8 ? CI_Q8 : given) &&
                       (!node->backend_is_binding || node->backend == CI_NATIVE) && suits_8_bits(node);
    return keeps ? given : ci_precision_dtypes[node->precision];
}

static bool is_product(const ci_node *node) { return ci_node_is(node, "conv2d") || ci_node_is(node, "dense"); }

static bool is_constant(const ci_node *node) { return node->type->layout == CI_LAYOUT_WEIGHT && node->weights[0]; }

static bool keeps_places(const ci_node *view) {
    const ci_tensor *source = ci_input_of(view, 0);
    return view->is_view && view->input_count == 1 &&
           ci_shape_count(&view->tensor.shape) == ci_shape_count(&source->shape) &&
           ci_tensor_span(&view->tensor) == ci_tensor_span(source);
}

static ci_node *last_view(ci_step *step, ci_node *node) {
    for (ci_node *reader; (reader = ci_sole_reader(node)) && keeps_places(reader) && ci_cover(step, reader);)
        node = reader;
    return node;
}

ci_node *ci_reader_through_views(ci_step *step, ci_node *node) { return ci_sole_reader(last_view(step, node)); }

static ci_node *other_operand(const ci_node *binary, const ci_node *operand) {
    return binary->inputs[binary->inputs[0] == operand];
}

/* The node's tensor as pixels, when it is walked the way that `like` lies in memory. No node if it isn't such. */
static ci_pixels as_pixels(const ci_step *step, ci_node *node, const ci_node *like, int channels) {
    if (!ci_shape_equal(&node->tensor.shape, &like->tensor.shape))
        return (ci_pixels){0};
    const int64_t pitch = ci_tensor_pitch(&node->tensor, ci_order_of(&like->tensor), channels);
    const int multiple = step->context->device.index < 0 ? 1 : ci_dtype_lanes(node->tensor.dtype);
    return pitch && pitch % multiple == 0 && node->offset % multiple == 0 ? (ci_pixels){node, pitch} : (ci_pixels){0};
}

static bool is_channel_axis(const ci_tensor *tensor, int axis, int channels) {
    return tensor->shape.dims[axis] == channels && (tensor->strides[axis] == 1 || channels == 1);
}

/* Does `reader` scale or shift each channel of `seen` by a constant? */
static bool folds(const ci_node *reader, const ci_node *seen, int channels) {
    if (ci_node_is(reader, "batch_norm"))
        return is_channel_axis(&seen->tensor, 1, channels);
    if ((!ci_node_is(reader, "mul") && !ci_node_is(reader, "add")) || !is_constant(other_operand(reader, seen)))
        return false;
    const ci_shape *values = &other_operand(reader, seen)->tensor.shape;
    for (int i = 0; i < values->rank; i++)
        if (values->dims[i] > 1 &&
            !is_channel_axis(&seen->tensor, seen->tensor.shape.rank - values->rank + i, channels))
            return false;
    return true;
}

/* Does `node`, the other operand of an addition, end a product that has a better claim to it than `p`? One that adds
 * before its activation has, and otherwise the later one. */
static bool ends_rival(const ci_node *node, const ci_product *p) {
    const bool late = p->activation.function != CI_IDENTITY,
               rival_late = ci_node_is(node, "activation") && ci_sole_reader(node);
    if (rival_late)
        node = node->inputs[0];
    while (
        ci_sole_reader(node) && node->input_count && !is_product(node) &&
        (node->is_view || ci_node_is(node, "batch_norm") || (ci_node_is(node, "mul") && is_constant(node->inputs[1]))))
        node = node->inputs[0];
    return ci_sole_reader(node) && is_product(node) && (late == rival_late ? node->index > p->head->index : late);
}

/* Takes one more layer into the product. */
static bool absorb(ci_step *step, unsigned takes, ci_product *p) {
    ci_node *seen = last_view(step, p->output.node), *reader = ci_sole_reader(seen);
    const ci_pixels output = reader ? as_pixels(step, reader, seen, p->out_channels) : (ci_pixels){0};
    const bool activated = p->activation.function != CI_IDENTITY, added = p->residual.node;
    if (!output.node)
        return false;
    ci_product next = *p;
    next.output = output;
    if (!activated && p->residual_place != CI_AS_GATE && ci_node_is(reader, "activation")) {
        next.activation = ci_activation_of(reader);
        const ci_function function = next.activation.function;
        if (function > CI_LAST_FUSED || (function != CI_IDENTITY && !(takes & CI_TAKE(function))))
            return false;
    } else if (!activated && !added && p->folded_count < CI_MAX_FOLDED && folds(reader, seen, p->out_channels)) {
        next.folded[next.folded_count++] = reader;
    } else if (!added && takes & (activated ? CI_TAKE_LATE_RESIDUAL : CI_TAKE_RESIDUAL) && ci_node_is(reader, "add")) {
        next.residual = as_pixels(step, other_operand(reader, seen), seen, p->out_channels);
        next.residual_place = activated ? CI_AFTER_ACTIVATION : CI_BEFORE_ACTIVATION;
        if (!next.residual.node || ends_rival(next.residual.node, p))
            return false;
    } else if (!added && takes & CI_TAKE_LATE_RESIDUAL && ci_node_is(reader, "mul") && !ci_product_is_quantized(p)) {
        next.residual = as_pixels(step, other_operand(reader, seen), seen, p->out_channels);
        next.residual_place = CI_AS_GATE;
        if (!next.residual.node || next.residual.node->index >= seen->index) /* the later operand takes it */
            return false;
    } else {
        return false;
    }
    if (!ci_cover(step, reader))
        return false;
    *p = next;
    return true;
}

static bool narrows(const ci_node *reader, const ci_node *seen) {
    return ci_node_is(reader, "quantize") && ci_is_quantized(reader->tensor.dtype) && seen->tensor.dtype == CI_F16;
}

ci_node *ci_cover_quantize(ci_step *step, ci_node *node) {
    const int covered = step->node_count;
    const ci_node *seen = last_view(step, node);
    ci_node *reader = ci_sole_reader(seen);
    bool fits = narrows(reader, seen) && reader->offset % 8 == 0 && seen->offset == node->offset;
    for (int axis = 0; fits && axis < seen->tensor.shape.rank; axis++)
        fits = seen->tensor.shape.dims[axis] == 1 || seen->tensor.strides[axis] == reader->tensor.strides[axis];
    if (fits && ci_cover(step, reader))
        return reader;
    step->node_count = covered;
    return NULL;
}

/* A product of integers has only integers for its tail, and one of e4m3 only that. */
static bool suits_family(const ci_product *p, ci_pixels pixels) {
    return pixels.node && (!ci_product_is_quantized(p) ||
                           (pixels.node->tensor.dtype == CI_E4M3) == (ci_product_input_type(p) == CI_E4M3));
}

bool ci_product_match_quantize(ci_step *step, ci_product *p) {
    const int covered = step->node_count;
    ci_node *seen = last_view(step, p->output.node), *reader = ci_sole_reader(seen);
    const ci_pixels output = narrows(reader, seen) ? as_pixels(step, reader, seen, p->out_channels) : (ci_pixels){0};
    if (suits_family(p, output) && (!p->residual.node || ci_is_quantized(p->residual.node->tensor.dtype)) &&
        ci_cover(step, reader)) {
        p->output = output;
        return true;
    }
    step->node_count = covered;
    return false;
}

/* Reads the residual in 8 bits, if it was widened only for this product. */
static void match_dequantize(ci_step *step, ci_product *p) {
    ci_node *widened = p->residual.node;
    if (!ci_node_is(widened, "dequantize") || !ci_sole_reader(widened))
        return;
    const ci_pixels residual = as_pixels(step, widened->inputs[0], widened, p->out_channels);
    if (suits_family(p, residual) && ci_cover(step, widened))
        p->residual = residual;
}

static void read_geometry(ci_node *head, ci_product *p) {
    const ci_shape *in = &ci_input_of(head, 0)->shape, *out = &head->tensor.shape;
    const bool dense = ci_node_is(head, "dense");
    *p = (ci_product){.head = head, .activation = {.min = -INFINITY, .max = INFINITY}};
    p->in_channels = (int)in->dims[dense ? in->rank - 1 : 1];
    p->out_channels = (int)head->weights[0]->shape.dims[0];
    const ci_order order = dense ? ci_order_row_major(in->rank) : ci_order_channels_last(4);
    p->input = (ci_pixels){head->inputs[0], ci_tensor_pitch(ci_input_of(head, 0), order, p->in_channels)};
    p->output = (ci_pixels){head, ci_tensor_pitch(&head->tensor, order, p->out_channels)};
    if (dense) {
        p->batch = (int)(ci_shape_count(in) / p->in_channels);
        p->groups = p->in_h = p->in_w = p->out_h = p->out_w = p->kernel_h = p->kernel_w = 1;
        p->stride_h = p->stride_w = p->dilation_h = p->dilation_w = 1;
        return;
    }
    const ci_conv2d *conv = head->attrs;
    p->batch = (int)in->dims[0], p->groups = conv->groups;
    p->in_h = (int)in->dims[2], p->in_w = (int)in->dims[3];
    p->out_h = (int)out->dims[2], p->out_w = (int)out->dims[3];
    p->kernel_h = conv->kernel[0], p->kernel_w = conv->kernel[1];
    p->stride_h = conv->stride[0], p->stride_w = conv->stride[1];
    p->dilation_h = conv->dilation[0], p->dilation_w = conv->dilation[1];
    p->pad_top = ci_conv2d_padding(head, 0), p->pad_left = ci_conv2d_padding(head, 1);
}

bool ci_product_match(ci_step *step, ci_node *head, unsigned takes, ci_product *product) {
    if (!head || !is_product(head) || (ci_is_quantized(ci_input_of(head, 0)->dtype) && !(takes & CI_TAKE_8_BITS)) ||
        !ci_cover(step, head))
        return false;
    read_geometry(head, product);
    int covered = step->node_count;
    while (absorb(step, takes, product))
        covered = step->node_count;
    step->node_count = covered; /* views that led nowhere */
    if (ci_product_is_quantized(product)) {
        match_dequantize(step, product);
        ci_product_match_quantize(step, product);
    }
    return true;
}

/* Gives the first tap that stays. One does, whatever the padding. */
static int trim_axis(int in, int out, int stride, int dilation, int *kernel, int *pad) {
    const int64_t reach = (int64_t)(out - 1) * stride;
    const int last = (int)ci_min(((int64_t)in - 1 + *pad) / dilation, *kernel - 1);
    const int first = (int)ci_min(ci_min(ci_ceil_div(ci_max(*pad - reach, 0), dilation), *pad / dilation), last);
    *kernel = last + 1 - first;
    *pad -= first * dilation;
    return first;
}

void ci_product_trim(ci_product *p) {
    p->first_tap_h = trim_axis(p->in_h, p->out_h, p->stride_h, p->dilation_h, &p->kernel_h, &p->pad_top);
    p->first_tap_w = trim_axis(p->in_w, p->out_w, p->stride_w, p->dilation_w, &p->kernel_w, &p->pad_left);
}

bool ci_product_match_shortcut(ci_step *step, ci_product *product, ci_product *shortcut) {
    ci_node *head = product->residual_place == CI_BEFORE_ACTIVATION ? product->residual.node : NULL;
    while (head && ci_sole_reader(head) && ci_node_is(head, "batch_norm"))
        head = head->inputs[0];
    const int covered = step->node_count;
    if (ci_node_is(head, "conv2d") && ci_node_is(product->head, "conv2d") && ci_sole_reader(head) &&
        ci_product_match(step, head, CI_TAKE_8_BITS, shortcut) && shortcut->output.node == product->residual.node &&
        ci_shape_equal(&head->tensor.shape, &product->head->tensor.shape) && shortcut->groups == 1 &&
        product->groups == 1 && ci_product_can_share_sum(product, shortcut)) {
        product->residual = (ci_pixels){0};
        product->residual_place = CI_NO_RESIDUAL;
        if (ci_product_is_quantized(product))
            ci_product_match_quantize(step, product);
        return true;
    }
    step->node_count = covered;
    shortcut->head = NULL;
    return false;
}

static bool is_absorbable_norm(const ci_node *node) {
    return ci_node_is(node, "layer_norm") && node->tensor.dtype != CI_F32 &&
           ci_node_is(ci_sole_reader(node), "dense") && ci_layer_norm_task_of(node).rows <= 1;
}

bool ci_product_match_norm(ci_step *step, ci_product *product) {
    ci_node *norm = product->input.node;
    if (!is_absorbable_norm(norm))
        return false;
    const ci_pixels input = as_pixels(step, norm->inputs[0], norm, product->in_channels);
    if (!input.node || !ci_cover(step, norm))
        return false;
    product->input = input;
    product->norm = norm;
    return true;
}

const ci_node *ci_product_next_norm(const ci_step *step, const ci_product *product) {
    const int channels = product->out_channels;
    if (product->norm || product->groups > 1 || channels % 8 || ci_product_is_quantized(product) ||
        step->node->is_fixed)
        return NULL;
    for (ci_node *seen = product->output.node, *view; seen; seen = view) {
        view = NULL;
        for (int i = 0; i < seen->reader_count; i++) {
            ci_node *reader = seen->readers[i];
            if (is_absorbable_norm(reader) && seen->tensor.shape.dims[seen->tensor.shape.rank - 1] == channels &&
                as_pixels(step, seen, reader, channels).pitch == product->output.pitch)
                return reader;
            if (keeps_places(reader) && reader->offset == seen->offset)
                view = reader;
        }
    }
    return NULL;
}

const ci_node *ci_product_source(ci_step *step, const ci_product *product) {
    ci_node *input = product->input.node;
    return ci_node_is(input, "copy") && ci_sole_reader(input) && ci_cover(step, input) ? input->inputs[0] : input;
}
