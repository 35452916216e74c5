/* Flatten and reshape: the same elements in row-major order, under another shape. */
#include "view/sizes.h"

/* From the last axis, the new sizes use up stretches of the input that are evenly spaced. A new axis that would
 * straddle two stretches has no stride. */
static bool view(ci_node *node) {
    const ci_tensor *in = ci_input_of(node, 0);
    ci_tensor *out = &node->tensor;
    int next = in->shape.rank - 1;
    int64_t left = 1, stride = 0; /* the elements that remain of the stretch, and their spacing */
    for (int axis = out->shape.rank - 1; axis >= 0; axis--) {
        const int64_t size = out->shape.dims[axis];
        for (; left % size; next--) {
            if (left == 1)
                stride = in->strides[next];
            else if (in->shape.dims[next] > 1 && in->strides[next] != stride * left)
                return false;
            left *= in->shape.dims[next];
        }
        /* An axis of size 1 goes outermost, where it has no say in the order of the others. */
        out->strides[axis] = size == 1 ? ci_round_up(ci_tensor_span(in), 8) : stride;
        stride *= size;
        left /= size;
    }
    return true;
}

typedef struct {
    int start, end;
} flatten;

static const ci_attr flatten_attrs[] = {
    {"start", CI_ATTR_INT, offsetof(flatten, start), "1", -CI_MAX_RANK, CI_MAX_RANK - 1, "The first axis to merge."},
    {"end", CI_ATTR_INT, offsetof(flatten, end), "-1", -CI_MAX_RANK, CI_MAX_RANK - 1, "The last axis to merge."},
    {0}};

static cinfer_status flatten_shape(ci_node *node) {
    const flatten *attrs = node->attrs;
    CI_TRY(ci_need_axis(node, attrs->start));
    CI_TRY(ci_need_axis(node, attrs->end));
    const int start = ci_axis_of(node, attrs->start), end = ci_axis_of(node, attrs->end);
    if (start > end)
        return ci_bad_shape("\"start\" is axis %d, which comes after \"end\", axis %d", start, end);
    const ci_shape *in = &ci_input_of(node, 0)->shape;
    ci_shape out = {0};
    for (int axis = 0; axis < in->rank; axis++)
        if (axis > start && axis <= end)
            out.dims[start] *= in->dims[axis];
        else
            out.dims[out.rank++] = in->dims[axis];
    node->tensor.shape = out;
    return CINFER_OK;
}

const ci_layer_type ci_flatten_type = {
    .name = "flatten",
    .help = "Merges a range of axes into one, in row-major order.",
    .min_inputs = 1,
    .max_inputs = 1,
    .attrs = flatten_attrs,
    .attrs_size = sizeof(flatten),
    .shape = flatten_shape,
    .layout = CI_LAYOUT_VIEW,
    .view = view,
};

static const ci_attr reshape_attrs[] = {
    {"shape", CI_ATTR_INTS, offsetof(ci_sizes, shape), NULL, -1, (double)CI_MAX_ELEMENTS,
     "The new sizes. 0 takes a size from the last input, and one -1 stands for what is left.", .formulas = true,
     .sizes = true},
    CI_COPY_AXES_ATTR,
    {0}};

static cinfer_status reshape_shape(ci_node *node) {
    const ci_shape *in = &ci_input_of(node, 0)->shape;
    ci_shape asked;
    CI_TRY(ci_sizes_of(node, &asked));
    ci_shape out = asked;
    int64_t left = ci_shape_count(in), *inferred = NULL;
    for (int axis = 0; axis < out.rank; axis++) {
        int64_t *size = &out.dims[axis];
        if (*size > 0)
            left = left % *size ? 0 : left / *size;
        else if (inferred)
            return ci_bad_shape("\"shape\" is %s, but only one size can be -1", ci_shape_text(&asked).text);
        else
            inferred = size;
    }
    if (inferred ? left == 0 : left != 1)
        return ci_bad_shape("its input is %s, whose %" PRId64 " elements don't make the shape %s",
                            ci_shape_text(in).text, ci_shape_count(in), ci_shape_text(&asked).text);
    if (inferred)
        *inferred = left;
    node->tensor.shape = out;
    return CINFER_OK;
}

const ci_layer_type ci_reshape_type = {
    .name = "reshape",
    .help = "Gives the same elements, in row-major order, another shape. A second input lends only its sizes.",
    .min_inputs = 1,
    .max_inputs = 2,
    .attrs = reshape_attrs,
    .attrs_size = sizeof(ci_sizes),
    .shape = reshape_shape,
    .layout = CI_LAYOUT_VIEW,
    .view = view,
};
