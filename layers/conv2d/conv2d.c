#include "conv2d/conv2d.h"

#include "kernels/product/impls.h"

extern const ci_impl ci_conv2d_cpu, ci_conv2d_depthwise_cpu, ci_conv2d_cudnn;
extern const ci_impl ci_conv2d_depthwise, ci_conv2d_block, ci_conv2d_gated;

static const char *const sames[] = {"none", "upper", "lower", NULL};

static const ci_attr attrs[] = {
    {"out_channels", CI_ATTR_INT, offsetof(ci_conv2d, out_channels), NULL, 1, CI_MAX_SIDE, "The number of filters."},
    {"kernel", CI_ATTR_PAIR, offsetof(ci_conv2d, kernel), NULL, 1, CI_MAX_SIDE, "A filter's size."},
    {"stride", CI_ATTR_PAIR, offsetof(ci_conv2d, stride), "1", 1, CI_MAX_SIDE, "The step between a filter's places."},
    {"padding", CI_ATTR_SIDES, offsetof(ci_conv2d, padding), "0", 0, CI_MAX_SIDE, "Zeros around the image.",
     .formulas = true},
    {"dilation", CI_ATTR_PAIR, offsetof(ci_conv2d, dilation), "1", 1, CI_MAX_SIDE, "The step between a filter's taps."},
    {"groups", CI_ATTR_INT, offsetof(ci_conv2d, groups), "1", 1, CI_MAX_SIDE,
     "Splits the channels, in and out, into this many separate convolutions."},
    {"same", CI_ATTR_CHOICE, offsetof(ci_conv2d, same), "\"none\"", 0, 0, "Instead of `padding`, as in pool2d.", sames},
    {0}};

static int64_t extent_of(const ci_conv2d *conv, int axis) {
    return (int64_t)(conv->kernel[axis] - 1) * conv->dilation[axis] + 1;
}

static int64_t total_padding(const ci_node *node, int axis) {
    const ci_conv2d *conv = node->attrs;
    const int64_t size = ci_input_of(node, 0)->shape.dims[2 + axis], stride = conv->stride[axis];
    return conv->same ? ci_max((ci_ceil_div(size, stride) - 1) * stride + extent_of(conv, axis) - size, 0)
                      : conv->padding[axis] + conv->padding[2 + axis];
}

int ci_conv2d_padding(const ci_node *node, int axis) {
    const ci_conv2d *conv = node->attrs;
    return conv->same ? (int)(total_padding(node, axis) + (conv->same == CI_SAME_LOWER)) / 2 : conv->padding[axis];
}

static cinfer_status size_axis(ci_node *node, int axis) {
    const ci_conv2d *conv = node->attrs;
    const ci_shape *in = &ci_input_of(node, 0)->shape;
    const int64_t extent = extent_of(conv, axis);
    if (extent > CI_MAX_SIDE)
        return ci_bad_shape("its filter spans %" PRId64 " positions, but the limit is %d", extent, CI_MAX_SIDE);
    if (conv->same && conv->padding[axis] + conv->padding[2 + axis])
        return ci_bad_shape("\"padding\" can't go with \"same\"");
    const int64_t room = in->dims[2 + axis] + total_padding(node, axis) - extent;
    if (room < 0)
        return ci_bad_shape("its input is %s, too small for a filter that spans %" PRId64, ci_shape_text(in).text,
                            extent);
    node->tensor.shape.dims[2 + axis] = room / conv->stride[axis] + 1;
    return CINFER_OK;
}

static bool too_many_pixels(const ci_shape *s) {
    return (double)s->dims[0] * (double)(s->dims[2] * s->dims[3]) > CI_MAX_PIXELS;
}

static cinfer_status shape(ci_node *node) {
    CI_TRY(ci_need_image(node));
    const ci_conv2d *conv = node->attrs;
    const ci_shape *in = &ci_input_of(node, 0)->shape;
    if (in->dims[1] % conv->groups || conv->out_channels % conv->groups)
        return ci_bad_shape("%d groups don't divide its %" PRId64 " channels in and %d out", conv->groups, in->dims[1],
                            conv->out_channels);
    node->tensor.shape = (ci_shape){4, {in->dims[0], conv->out_channels}};
    CI_TRY(size_axis(node, 0));
    CI_TRY(size_axis(node, 1));
    if (in->dims[1] > CI_MAX_SIDE || too_many_pixels(in) || too_many_pixels(&node->tensor.shape))
        return ci_bad_shape("its input is %s, past the limit of 2^30 pixels in a batch, in or out, or of 2^28 channels",
                            ci_shape_text(in).text);
    const ci_shape filter = {4, {conv->out_channels, in->dims[1] / conv->groups, conv->kernel[0], conv->kernel[1]}};
    CI_TRY(ci_bind_weight(node, 0, "weight", true, filter));
    return ci_bind_weight(node, 1, "bias", false, (ci_shape){1, {conv->out_channels}});
}

static const ci_impl *const impls[] = {
    &ci_conv2d_cpu, &ci_conv2d_depthwise_cpu,
    CI_PRODUCT_IMPLS CI_IF_CUDA(&ci_conv2d_depthwise, &ci_conv2d_block, &ci_conv2d_gated, &ci_conv2d_cudnn) NULL};

const ci_layer_type ci_conv2d_type = {
    .name = "conv2d",
    .help = "A two-dimensional convolution. `weight` is [out_channels, channels / groups, height, width]; `bias` is "
            "optional.",
    .min_inputs = 1,
    .max_inputs = 1,
    .attrs = attrs,
    .attrs_size = sizeof(ci_conv2d),
    .shape = shape,
    .dtype = ci_product_dtype,
    .layout = CI_LAYOUT_IMAGE,
    .flops = ci_product_flops,
    .impls = impls,
};
