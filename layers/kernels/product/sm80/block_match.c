/* Finds the chains of layers that the kernels of block.h can run. */
#include "kernels/product/sm80/block.h"
#include "kernels/reduce/reduce.h"
#include "pool2d/pool2d.h"

enum {
    MOST_CHANNELS = 1 << 14, /* keeps offsets into packed weights within 32 bits */
    MOST_ROW = 1 << 24,      /* likewise for elements between the rows of a tile */
    MOST_SPAN = 4
};

static bool match(ci_step *step, ci_node *head, unsigned takes, ci_product *p) {
    return ci_product_match(step, head, takes, p) && p->in_channels <= MOST_CHANNELS &&
           p->out_channels <= MOST_CHANNELS && p->input.pitch <= MOST_ROW / p->in_w &&
           ci_max(p->output.pitch, p->residual.pitch) <= INT32_MAX;
}

static bool is_pointwise(const ci_product *p) { return p->groups == 1 && ci_product_is_pointwise(p); }
static bool fills_slots(const ci_product *p) { return p->in_channels % 8 == 0 && p->out_channels % 8 == 0; }

static bool match_filter(ci_step *step, ci_node *head, ci_product *p) {
    return ci_node_is(head, "conv2d") && match(step, head, CI_TAKE_ACTIVATIONS, p) && p->groups > 1 &&
           p->in_channels == p->out_channels && fills_slots(p) && ci_is_common_window(p) &&
           (ci_product_is_depthwise(p) || (p->kernel_h == 3 && ci_filter_span(p) <= MOST_SPAN));
}

static bool match_pointwise(ci_step *step, ci_node *head, unsigned takes, ci_product *p) {
    return ci_node_is(head, "conv2d") && match(step, head, takes, p) && is_pointwise(p) && fills_slots(p);
}

static bool match_project(ci_step *step, ci_node *head, ci_product *project) {
    return match_pointwise(step, head, CI_TAKE_CLAMPS | CI_TAKE_RESIDUAL, project);
}

static bool is_mean_of_channels(const ci_node *node) {
    if (ci_node_is(node, "pool2d"))
        return ((const ci_pool2d *)node->attrs)->mode == CI_POOL_AVERAGE && ci_pool2d_is_global(node);
    return ci_node_is(node, "reduce") && ci_reduce_is_image_mean(node);
}

/* A product with one row for each image, which alone reads `from`. */
static bool match_vector_product(ci_step *step, ci_node *from, int batch, ci_product *p) {
    return match(step, ci_reader_through_views(step, from), CI_TAKE_ACTIVATIONS, p) && is_pointwise(p) &&
           ci_product_pixels(p) == batch;
}

static bool match_squeeze(ci_step *step, const ci_product *filter, ci_squeeze *s) {
    const ci_node *image = filter->output.node;
    for (int i = 0; i < image->reader_count; i++) {
        ci_node *mean = image->readers[i];
        if (is_mean_of_channels(mean))
            return ci_cover(step, mean) && match_vector_product(step, mean, filter->batch, &s->reduce) &&
                   match_vector_product(step, s->reduce.output.node, filter->batch, &s->restore) &&
                   s->restore.out_channels == filter->out_channels && ci_step_writes(step, image);
    }
    return false;
}

void ci_block_match(ci_step *step, ci_block *block, void (*offer)(ci_step *step)) {
    const int uncovered = step->node_count;
    block->expands = match_pointwise(step, step->node, CI_TAKE_ACTIVATIONS, &block->expand);
    if (!block->expands)
        step->node_count = uncovered;
    if (!match_filter(step, block->expands ? ci_sole_reader(block->expand.output.node) : step->node, &block->filter))
        return;
    const int filtered = step->node_count;
    block->tail = CI_TAIL_NONE;
    offer(step);

    block->tail = CI_TAIL_PROJECT;
    if (ci_product_is_depthwise(&block->filter) && block->filter.kernel_h <= 5 &&
        match_project(step, ci_sole_reader(block->filter.output.node), &block->project))
        offer(step);

    step->node_count = filtered;
    block->tail = CI_TAIL_SQUEEZE;
    if (match_squeeze(step, &block->filter, &block->squeeze))
        offer(step);
}

/* Is it a tensor whose pixels are evenly spaced runs of `channels` that start on 16 bytes? */
static bool as_pixels(ci_node *node, int channels, ci_pixels *pixels) {
    const ci_tensor *t = &node->tensor;
    if (t->shape.rank != 4 || t->shape.dims[1] != channels || node->is_port)
        return false;
    *pixels = (ci_pixels){node, ci_tensor_pitch(t, ci_order_channels_last(4), channels)};
    return pixels->pitch && pixels->pitch <= INT32_MAX && pixels->pitch % 8 == 0 && node->offset % 8 == 0;
}

bool ci_gated_match(ci_step *step, ci_gated *g) {
    ci_node *mul = step->node->inputs[0];
    if (!ci_node_is(mul, "mul") || !ci_sole_reader(mul) || !match_project(step, step->node, &g->project))
        return false;
    const ci_product *p = &g->project;
    const ci_shape gate_shape = {4, {p->batch, p->in_channels, 1, 1}};
    for (int i = 0; i < 2; i++) {
        ci_node *image = mul->inputs[i], *gate = mul->inputs[1 - i];
        if (ci_shape_equal(&image->tensor.shape, &mul->tensor.shape) &&
            ci_shape_equal(&gate->tensor.shape, &gate_shape))
            return as_pixels(image, p->in_channels, &g->image) && as_pixels(gate, p->in_channels, &g->gate) &&
                   ci_cover(step, mul);
    }
    return false;
}
