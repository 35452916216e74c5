#include "pad/pad.h"

#include "core/threads.h"
#include "kernels/elementwise/elementwise.h"

static const char *const modes[] = {"constant", "reflect", "edge", "wrap", NULL};

static const ci_attr attrs[] = {
    {"before", CI_ATTR_INTS, offsetof(ci_pad, before), NULL, 0, CI_MAX_SIDE,
     "For each axis, how much to add at its start.", .formulas = true},
    {"after", CI_ATTR_INTS, offsetof(ci_pad, after), NULL, 0, CI_MAX_SIDE, "For each axis, how much to add at its end.",
     .formulas = true},
    {"mode", CI_ATTR_CHOICE, offsetof(ci_pad, mode), "\"constant\"", 0, 0,
     "As in `numpy.pad`. PyTorch calls the last two `replicate` and `circular`.", modes},
    {"value", CI_ATTR_FLOAT, offsetof(ci_pad, value), "0", -INFINITY, INFINITY, "The constant."},
    {0}};

static cinfer_status shape(ci_node *node) {
    CI_TRY(ci_need_rank(node, 1));
    const ci_pad *p = node->attrs;
    ci_shape *out = &node->tensor.shape;
    *out = ci_input_of(node, 0)->shape;
    if (p->before.count != out->rank || p->after.count != out->rank)
        return ci_bad_shape("its input is %s, so \"before\" and \"after\" need %d entries each",
                            ci_shape_text(out).text, out->rank);
    for (int axis = 0; axis < out->rank; axis++)
        out->dims[axis] += p->before.at[axis] + p->after.at[axis];
    return CINFER_OK;
}

/* Fills a plane of the two innermost axes. At rank 1 the second has size 1. */
static void pad_plane(void *argument, int64_t plane, int thread) {
    (void)thread;
    const ci_padding *p = argument;
    const ci_pad_axis *across = &p->axes[0], *down = &p->axes[1];
    const float *input = p->input;
    float *output = p->output;
    for (const ci_pad_axis *axis = p->axes + 2; axis < p->axes + p->rank; plane /= axis++->out) {
        const int64_t source = ci_pad_source(p->mode, axis, plane % axis->out);
        input = input && source >= 0 ? input + source * axis->in_stride : NULL;
        output += plane % axis->out * axis->out_stride;
    }
    for (int64_t y = 0; y < down->out; y++) {
        const int64_t row = input ? ci_pad_source(p->mode, down, y) : -1;
        for (int64_t x = 0; x < across->out; x++) {
            const int64_t column = ci_pad_source(p->mode, across, x);
            output[y * down->out_stride + x * across->out_stride] =
                row < 0 || column < 0 ? p->value : input[row * down->in_stride + column * across->in_stride];
        }
    }
}

static cinfer_status ci_pad_on_cpu(ci_step *step, ci_padding *p) {
    const int64_t planes = ci_shape_count(&step->node->tensor.shape) / (p->axes[0].out * p->axes[1].out);
    ci_parallel(step->context->threads, planes, pad_plane, p);
    return CINFER_OK;
}

static cinfer_status run(ci_step *step) {
    const ci_pad *p = step->node->attrs;
    const ci_tensor *in = ci_input_of(step->node, 0), *out = &step->node->tensor;
    const ci_order order = ci_order_of(out);
    ci_padding padding = {p->mode, p->value, out->shape.rank, {{1, 1}, {1, 1}}, in->data, out->data};
    for (int i = 0; i < padding.rank; i++) {
        const int axis = order.axes[padding.rank - 1 - i];
        padding.axes[i] = (ci_pad_axis){in->shape.dims[axis], out->shape.dims[axis], p->before.at[axis],
                                        in->strides[axis], out->strides[axis]};
    }
    return CI_ON_DEVICE(ci_pad, step, &padding);
}

static const ci_impl *const impls[] = {CI_ELEMENTWISE_IMPLS("pad", .run = run) NULL};

const ci_layer_type ci_pad_type = {
    .name = "pad",
    .help = "Lengthens axes at both ends.",
    .min_inputs = 1,
    .max_inputs = 1,
    .attrs = attrs,
    .attrs_size = sizeof(ci_pad),
    .shape = shape,
    .only_changes_sizes = true,
    .impls = impls,
};
