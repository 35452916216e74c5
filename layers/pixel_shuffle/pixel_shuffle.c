#include "kernels/elementwise/elementwise.h"

static const ci_attr attrs[] = {
    {"factor", CI_ATTR_INT, 0, NULL, 1, CI_MAX_SIDE, "How many times higher and wider the image gets."}, {0}};

static cinfer_status shape(ci_node *node) {
    CI_TRY(ci_need_image(node));
    const int64_t factor = *(const int *)node->attrs, *in = ci_input_of(node, 0)->shape.dims;
    if (in[1] % (factor * factor))
        return ci_bad_shape("its input has %" PRId64 " channels, which is no multiple of the factor's square, %" PRId64,
                            in[1], factor * factor);
    node->tensor.shape = (ci_shape){4, {in[0], in[1] / (factor * factor), in[2] * factor, in[3] * factor}};
    return CINFER_OK;
}

/* out[n, c, y * r + i, x * r + j] = in[n, (c * r + i) * r + j, y, x]: a copy over the axes n, c, y, i, x, j. */
static cinfer_status run(ci_step *step) {
    const ci_tensor *in = ci_input_of(step->node, 0), *out = &step->node->tensor;
    const int64_t r = *(const int *)step->node->attrs, *a = in->strides, *b = out->strides;
    const ci_shape shape = {6, {out->shape.dims[0], out->shape.dims[1], in->shape.dims[2], r, in->shape.dims[3], r}};
    const ci_tensor from = {in->dtype, shape, {a[0], a[1] * r * r, a[2], a[1] * r, a[3], a[1]}, in->data};
    const ci_tensor to = {out->dtype, shape, {b[0], b[1], b[2] * r, b[2], b[3] * r, b[3]}, out->data};
    return ci_move(step, &to, &from);
}

static const ci_impl *const impls[] = {CI_CPU_AND_CUDA("pixel_shuffle", .run = run) NULL};

const ci_layer_type ci_pixel_shuffle_type = {
    .name = "pixel_shuffle",
    .help = "Spreads each run of `factor` * `factor` channels over a square of pixels, as PyTorch does.",
    .min_inputs = 1,
    .max_inputs = 1,
    .attrs = attrs,
    .attrs_size = sizeof(int),
    .shape = shape,
    .impls = impls,
};
