#include "common/common.h"

#include <string.h>

typedef struct {
    int axis, start, stop, step;
} slice;

/* Stands for the end even of a longer axis. */
#define TO_THE_END INT_MAX

static const ci_attr attrs[] = {
    {"axis", CI_ATTR_INT, offsetof(slice, axis), NULL, -CI_MAX_RANK, CI_MAX_RANK - 1, "The axis to cut."},
    {"start", CI_ATTR_INT, offsetof(slice, start), "0", -INT_MAX, INT_MAX, "The first index.", .formulas = true},
    {"stop", CI_ATTR_INT, offsetof(slice, stop), "2147483647", -INT_MAX, INT_MAX,
     "The index to stop before; the default is the end.", .formulas = true},
    {"step", CI_ATTR_INT, offsetof(slice, step), "1", 1, INT_MAX, "To go backwards, put a `flip` first.",
     .formulas = true},
    {0}};

static int64_t clamped(int64_t index, int64_t size) {
    return index < 0 ? ci_max(index + size, 0) : ci_min(index, size);
}

static cinfer_status shape(ci_node *node) {
    const slice *s = node->attrs;
    CI_TRY(ci_need_axis(node, s->axis));
    node->tensor.shape = ci_input_of(node, 0)->shape;
    int64_t *size = &node->tensor.shape.dims[ci_axis_of(node, s->axis)];
    const int64_t start = clamped(s->start, *size), stop = s->stop == TO_THE_END ? *size : clamped(s->stop, *size);
    if (stop <= start)
        return ci_bad_shape("its input is %s, and the range from %" PRId64 " to %" PRId64 " on axis %d is empty",
                            ci_shape_text(&node->tensor.shape).text, start, stop, s->axis);
    *size = ci_ceil_div(stop - start, s->step);
    return CINFER_OK;
}

static bool view(ci_node *node) {
    const slice *s = node->attrs;
    const ci_tensor *in = ci_input_of(node, 0);
    const int axis = ci_axis_of(node, s->axis);
    memcpy(node->tensor.strides, in->strides, sizeof in->strides);
    if (node->tensor.shape.dims[axis] == in->shape.dims[axis])
        return true;
    if (node->tensor.shape.dims[axis] > 1)
        node->tensor.strides[axis] *= s->step;
    node->offset += clamped(s->start, in->shape.dims[axis]) * in->strides[axis];
    return true;
}

const ci_layer_type ci_slice_type = {
    .name = "slice",
    .help = "Takes `start:stop:step` along an axis, by Python's rules: a negative index counts from the end, and the "
            "range is cut to the axis. A split is several slices.",
    .min_inputs = 1,
    .max_inputs = 1,
    .attrs = attrs,
    .attrs_size = sizeof(slice),
    .shape = shape,
    .only_changes_sizes = true,
    .is_slice = true,
    .layout = CI_LAYOUT_VIEW,
    .view = view,
};
