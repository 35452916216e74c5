#include "view/sizes.h"

static const ci_attr attrs[] = {
    {"shape", CI_ATTR_INTS, offsetof(ci_sizes, shape), NULL, -1, (double)CI_MAX_ELEMENTS,
     "The new sizes, matched to the input's from the last. -1 keeps the input's size, and 0 takes a size from the "
     "last input, such as the batch.",
     .formulas = true, .sizes = true},
    CI_COPY_AXES_ATTR,
    {0}};

static cinfer_status shape(ci_node *node) {
    const ci_shape *in = &ci_input_of(node, 0)->shape;
    ci_shape *out = &node->tensor.shape;
    CI_TRY(ci_sizes_of(node, out));
    const int added = out->rank - in->rank;
    bool fits = added >= 0;
    for (int axis = 0; fits && axis < out->rank; axis++) {
        const int64_t old = axis < added ? 1 : in->dims[axis - added];
        out->dims[axis] = out->dims[axis] < 0 ? old : out->dims[axis];
        fits = old == 1 || old == out->dims[axis];
    }
    if (!fits)
        return ci_bad_shape("its input is %s, which doesn't broadcast to %s", ci_shape_text(in).text,
                            ci_shape_text(out).text);
    return CINFER_OK;
}

static bool view(ci_node *node) {
    const ci_tensor *in = ci_input_of(node, 0);
    ci_tensor *out = &node->tensor;
    for (int axis = 0; axis < out->shape.rank; axis++) {
        const int old = axis - (out->shape.rank - in->shape.rank);
        out->strides[axis] = old >= 0 && in->shape.dims[old] == out->shape.dims[axis] ? in->strides[old] : 0;
    }
    return true;
}

const ci_layer_type ci_expand_type = {
    .name = "expand",
    .help = "Repeats its first input along axes of size 1 and along new leading axes. A second input lends only its "
            "sizes.",
    .min_inputs = 1,
    .max_inputs = 2,
    .attrs = attrs,
    .attrs_size = sizeof(ci_sizes),
    .shape = shape,
    .layout = CI_LAYOUT_VIEW,
    .view = view,
};
