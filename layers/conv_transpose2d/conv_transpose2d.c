#include "conv_transpose2d/conv_transpose2d.h"

#include "core/threads.h"
#include "kernels/product/impls.h"

extern const ci_impl ci_conv_transpose2d_packed, ci_conv_transpose2d_direct, ci_conv_transpose2d_tiled;

typedef struct {
    int out_channels, kernel[2], stride[2], padding[4], output_padding[2], dilation[2], groups;
} conv;

static const ci_attr attrs[] = {
    {"out_channels", CI_ATTR_INT, offsetof(conv, out_channels), NULL, 1, CI_MAX_SIDE, "The output's channels."},
    {"kernel", CI_ATTR_PAIR, offsetof(conv, kernel), NULL, 1, CI_MAX_SIDE, "A filter's size."},
    {"stride", CI_ATTR_PAIR, offsetof(conv, stride), "1", 1, CI_MAX_SIDE, "How far apart the input's pixels land."},
    {"padding", CI_ATTR_SIDES, offsetof(conv, padding), "0", 0, CI_MAX_SIDE, "Rows and columns cut from the output."},
    {"output_padding", CI_ATTR_PAIR, offsetof(conv, output_padding), "0", 0, CI_MAX_SIDE,
     "Rows and columns added at the bottom and the right."},
    {"dilation", CI_ATTR_PAIR, offsetof(conv, dilation), "1", 1, CI_MAX_SIDE, "The step between a filter's taps."},
    {"groups", CI_ATTR_INT, offsetof(conv, groups), "1", 1, CI_MAX_SIDE, "As in `conv2d`."},
    {0}};

static cinfer_status shape(ci_node *node) {
    CI_TRY(ci_need_image(node));
    const conv *c = node->attrs;
    const int64_t *in = ci_input_of(node, 0)->shape.dims;
    if (in[1] % c->groups || c->out_channels % c->groups)
        return ci_bad_shape("its channels, %" PRId64 " in and %d out, must be multiples of its %d groups", in[1],
                            c->out_channels, c->groups);
    node->tensor.shape = (ci_shape){4, {in[0], c->out_channels}};
    for (int axis = 0; axis < 2; axis++) {
        const int64_t uncut = (in[2 + axis] - 1) * c->stride[axis] +
                              (int64_t)(c->kernel[axis] - 1) * c->dilation[axis] + 1 + c->output_padding[axis];
        if (uncut > CI_MAX_SIDE)
            return ci_bad_shape("a side of its output would be %" PRId64 ", but the limit is %d", uncut, CI_MAX_SIDE);
        node->tensor.shape.dims[2 + axis] = uncut - c->padding[axis] - c->padding[2 + axis];
    }
    CI_TRY(ci_bind_weight(node, 0, "weight", true,
                          (ci_shape){4, {in[1], c->out_channels / c->groups, c->kernel[0], c->kernel[1]}}));
    return ci_bind_weight(node, 1, "bias", false, (ci_shape){1, {c->out_channels}});
}

static double flops(const ci_node *node) {
    const int64_t *in = ci_input_of(node, 0)->shape.dims;
    return 2 * (double)(in[0] * in[2] * in[3]) * (double)ci_shape_count(&node->weights[0]->shape);
}

ci_transposed ci_transposed_of(const ci_node *node) {
    const conv *c = node->attrs;
    ci_transposed t = {.input = *ci_input_of(node, 0), .output = node->tensor, .groups = c->groups};
    t.in_channels = (int)t.input.shape.dims[1];
    t.out_channels = c->out_channels;
    for (int axis = 0; axis < 2; axis++)
        *(axis ? &t.columns : &t.rows) = (ci_transposed_axis){(int)t.input.shape.dims[2 + axis],
                                                              (int)t.output.shape.dims[2 + axis],
                                                              c->kernel[axis],
                                                              c->stride[axis],
                                                              c->dilation[axis],
                                                              c->padding[axis]};
    return t;
}

cinfer_status ci_transposed_describe(ci_step *step) {
    ci_transposed *t = step->state;
    *t = ci_transposed_of(step->node);
    return ci_constant_floats(step, step->node, 1, &t->bias);
}

static cinfer_status fill_by_taps(const void *argument, void *memory) {
    const ci_step *step = argument;
    const ci_transposed *t = step->state;
    const int64_t taps = (int64_t)t->rows.kernel * t->columns.kernel;
    const int ins = t->in_channels / t->groups, outs = t->out_channels / t->groups;
    float *packed = memory;
    for (int64_t tap = 0; tap < taps; tap++)
        for (int64_t i = 0; i < ins; i++)
            for (int64_t o = 0; o < t->out_channels; o++)
                *packed++ = ci_weight_at(step->node->weights[0], ((o / outs * ins + i) * outs + o % outs) * taps + tap);
    return CINFER_OK;
}

cinfer_status ci_transposed_prepare(ci_step *step) {
    CI_TRY(ci_transposed_describe(step));
    ci_transposed *t = step->state;
    const size_t bytes = (size_t)ci_shape_count(&step->node->weights[0]->shape) * sizeof(float);
    return ci_constant(step, step->node, "floats by tap", bytes, fill_by_taps, step, &t->weights);
}

/* ---------------------------------------------------------------- the definition */

static void add_tap(const ci_transposed *t, float *restrict y, const float *x, const float *weights) {
    const int ins = t->in_channels / t->groups, outs = t->out_channels / t->groups;
    for (int64_t i = 0; i < ins; i++, weights += t->out_channels)
        for (int64_t group = 0; group < t->groups; group++)
            for (int64_t o = group * outs; o < (group + 1) * outs; o++)
                y[o] += x[group * ins + i] * weights[o];
}

static void convolve_row(void *argument, int64_t item, int thread) {
    (void)thread;
    const ci_transposed *t = argument;
    const int64_t *from = t->input.strides, *to = t->output.strides, n = item / t->rows.out;
    const int64_t tap_size = (int64_t)(t->in_channels / t->groups) * t->out_channels;
    const int y = (int)(item % t->rows.out);
    for (int x = 0; x < t->columns.out; x++) {
        float *pixel = ci_element_at(&t->output, n * to[0] + y * to[2] + x * to[3]);
        for (int o = 0; o < t->out_channels; o++)
            pixel[o] = t->bias ? t->bias[o] : 0;
        for (int i = 0; i < t->rows.kernel; i++) {
            const int row = ci_spread_source(&t->rows, y, i);
            for (int j = 0; row >= 0 && j < t->columns.kernel; j++) {
                const int column = ci_spread_source(&t->columns, x, j);
                if (column >= 0)
                    add_tap(t, pixel, ci_element_at(&t->input, n * from[0] + row * from[2] + column * from[3]),
                            (const float *)t->weights + ((int64_t)i * t->columns.kernel + j) * tap_size);
            }
        }
    }
}

static cinfer_status run(ci_step *step) {
    ci_transposed *t = step->state;
    ci_parallel(step->context->threads, t->output.shape.dims[0] * t->rows.out, convolve_row, t);
    return CINFER_OK;
}

static const ci_impl plain = {.name = "conv_transpose2d_cpu",
                              .backend = CI_CPU,
                              .state_size = sizeof(ci_transposed),
                              .prepare = ci_transposed_prepare,
                              .run = run};
static const ci_impl *const impls[] = {
    &plain, &ci_conv_transpose2d_packed,
    CI_IF_CUDA(&ci_conv_transpose2d_direct, &ci_conv_transpose2d_tiled, &ci_product_narrow) NULL};

const ci_layer_type ci_conv_transpose2d_type = {
    .name = "conv_transpose2d",
    .help = "A transposed convolution. Weights: `weight` [channels, out_channels / groups, height, width], and "
            "optionally `bias`.",
    .min_inputs = 1,
    .max_inputs = 1,
    .attrs = attrs,
    .attrs_size = sizeof(conv),
    .shape = shape,
    .layout = CI_LAYOUT_IMAGE,
    .flops = flops,
    .impls = impls,
};
