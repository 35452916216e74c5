#include "common/common.h"

#include <string.h>

typedef struct {
    int axis, size, step, dilation;
} unfold;

static const ci_attr attrs[] = {
    {"axis", CI_ATTR_INT, offsetof(unfold, axis), NULL, -CI_MAX_RANK, CI_MAX_RANK - 1,
     "The axis that the window slides along."},
    {"size", CI_ATTR_INT, offsetof(unfold, size), NULL, 1, CI_MAX_SIDE, "The elements in a window."},
    {"step", CI_ATTR_INT, offsetof(unfold, step), "1", 1, CI_MAX_SIDE, "From one window to the next."},
    {"dilation", CI_ATTR_INT, offsetof(unfold, dilation), "1", 1, CI_MAX_SIDE,
     "From one element of a window to the next."},
    {0}};

static cinfer_status shape(ci_node *node) {
    const unfold *u = node->attrs;
    CI_TRY(ci_need_axis(node, u->axis));
    ci_shape *out = &node->tensor.shape;
    *out = ci_input_of(node, 0)->shape;
    int64_t *length = &out->dims[ci_axis_of(node, u->axis)];
    const int64_t reach = (int64_t)(u->size - 1) * u->dilation + 1;
    if (out->rank == CI_MAX_RANK)
        return ci_bad_shape("its input is %s, but a tensor can have at most %d axes", ci_shape_text(out).text,
                            CI_MAX_RANK);
    if (reach > *length)
        return ci_bad_shape("its input is %s, and a window of %" PRId64 " doesn't fit on axis %d",
                            ci_shape_text(out).text, reach, u->axis);
    *length = (*length - reach) / u->step + 1;
    out->dims[out->rank++] = u->size;
    return CINFER_OK;
}

static bool view(ci_node *node) {
    const unfold *u = node->attrs;
    const ci_tensor *in = ci_input_of(node, 0);
    const int axis = ci_axis_of(node, u->axis);
    memcpy(node->tensor.strides, in->strides, sizeof in->strides);
    node->tensor.strides[in->shape.rank] = in->strides[axis] * (u->size > 1 ? u->dilation : 1);
    node->tensor.strides[axis] *= node->tensor.shape.dims[axis] > 1 ? u->step : 1;
    return true;
}

const ci_layer_type ci_unfold_type = {
    .name = "unfold",
    .help = "Sliding windows, as `Tensor.unfold` gives them: `axis` counts the windows, and a new last axis runs "
            "through each. Two of them make an image's patches.",
    .min_inputs = 1,
    .max_inputs = 1,
    .attrs = attrs,
    .attrs_size = sizeof(unfold),
    .shape = shape,
    .layout = CI_LAYOUT_VIEW,
    .view = view,
};
