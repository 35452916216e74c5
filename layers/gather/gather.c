/* The layers that take elements of the first input at the indices in the second. */
#include "kernels/typed/typed.h"

typedef struct {
    int axis;
    bool negative;
} gather;

static const ci_attr attrs[] = {{"axis", CI_ATTR_INT, offsetof(gather, axis), "0", -CI_MAX_RANK, CI_MAX_RANK - 1,
                                 "The axis that the indices count along."},
                                {"negative", CI_ATTR_BOOL, offsetof(gather, negative), "false", 0, 0,
                                 "A negative index counts from the end, and is no error."},
                                {0}};

static int axis_of(const ci_node *node) { return ci_axis_of(node, ((const gather *)node->attrs)->axis); }

static cinfer_status shape_of_slices(ci_node *node) {
    CI_TRY(ci_need_axis(node, ((const gather *)node->attrs)->axis));
    const ci_shape *in = &ci_input_of(node, 0)->shape, *indices = &ci_input_of(node, 1)->shape;
    const int axis = axis_of(node);
    ci_shape *out = &node->tensor.shape;
    if (in->rank + indices->rank - 1 > CI_MAX_RANK)
        return ci_bad_shape("its inputs are %s and %s, but a tensor can have at most %d axes", ci_shape_text(in).text,
                            ci_shape_text(indices).text, CI_MAX_RANK);
    out->rank = in->rank + indices->rank - 1;
    for (int i = 0; i < out->rank; i++)
        out->dims[i] = i < axis                   ? in->dims[i]
                       : i < axis + indices->rank ? indices->dims[i - axis]
                                                  : in->dims[i - indices->rank + 1];
    return CINFER_OK;
}

static cinfer_status shape_of_elements(ci_node *node) {
    CI_TRY(ci_need_axis(node, ((const gather *)node->attrs)->axis));
    const ci_shape *in = &ci_input_of(node, 0)->shape, *indices = &ci_input_of(node, 1)->shape;
    bool fits = in->rank == indices->rank;
    for (int i = 0; fits && i < in->rank; i++)
        fits = i == axis_of(node) || indices->dims[i] <= in->dims[i];
    if (!fits)
        return ci_bad_shape(
            "its inputs are %s and %s, but the indices must have as many axes, and be longer only on axis %d",
            ci_shape_text(in).text, ci_shape_text(indices).text, axis_of(node));
    node->tensor.shape = *indices;
    return CINFER_OK;
}

/* Floats keep their type too, so that a large table is never converted for the few rows that are read. */
static ci_dtype dtype(const ci_node *node, int input) {
    const ci_dtype indices = ci_input_of(node, 1)->dtype, values = ci_type_as_given(node, 0);
    if (input == 1)
        return ci_is_whole(indices) ? indices : CI_I64;
    return input == CI_RESULT ? values : node->tensor.dtype;
}

static void explain_fault(const ci_node *node, int64_t value) {
    ci_error_set("index %" PRId64 " is out of range for axis %d of %s", value, axis_of(node),
                 ci_shape_text(&ci_input_of(node, 0)->shape).text);
}

/* Both inputs have the result's shape, and the first stands still where the indices move it. */
static cinfer_status run(ci_step *step, const ci_tensor *values, const ci_tensor *indices) {
    const ci_node *node = step->node;
    const ci_tensor *in = ci_input_of(node, 0);
    const int64_t size = in->shape.dims[axis_of(node)];
    const ci_typed job = {CI_GATHER, ((const gather *)node->attrs)->negative ? -size : 0, size,
                          in->strides[axis_of(node)]};
    return ci_run_typed(step, job, (const ci_tensor *[CI_MAX_WALKED]){&node->tensor, values, indices});
}

static cinfer_status run_slices(ci_step *step) {
    const ci_tensor *in = ci_input_of(step->node, 0), *given = ci_input_of(step->node, 1);
    const int first = axis_of(step->node), end = first + given->shape.rank;
    ci_tensor values = *in, indices = *given;
    values.shape = indices.shape = step->node->tensor.shape;
    for (int i = 0; i < values.shape.rank; i++) {
        values.strides[i] = i < first ? in->strides[i] : i < end ? 0 : in->strides[i - end + first + 1];
        indices.strides[i] = i < first || i >= end ? 0 : given->strides[i - first];
    }
    return run(step, &values, &indices);
}

static cinfer_status run_elements(ci_step *step) {
    ci_tensor values = *ci_input_of(step->node, 0);
    values.shape = step->node->tensor.shape;
    values.strides[axis_of(step->node)] = 0;
    return run(step, &values, ci_input_of(step->node, 1));
}

static const ci_impl *const slice_impls[] = {CI_CPU_AND_CUDA("gather", .run = run_slices) NULL};
static const ci_impl *const element_impls[] = {CI_CPU_AND_CUDA("gather_elements", .run = run_elements) NULL};

const ci_layer_type ci_gather_type = {
    .name = "gather",
    .help = "Takes slices of the first input at the indices in the second, whose axes replace `axis`, as `numpy.take` "
            "does. On a `constant` it is an embedding. An index out of range is an error.",
    .min_inputs = 2,
    .max_inputs = 2,
    .attrs = attrs,
    .attrs_size = sizeof(gather),
    .shape = shape_of_slices,
    .dtype = dtype,
    .layout = CI_LAYOUT_FRESH,
    .explain_fault = explain_fault,
    .impls = slice_impls,
};

const ci_layer_type ci_gather_elements_type = {
    .name = "gather_elements",
    .help = "Takes one element of the first input for each index in the second, as `torch.gather` does. An index out "
            "of range is an error.",
    .min_inputs = 2,
    .max_inputs = 2,
    .attrs = attrs,
    .attrs_size = sizeof(gather),
    .shape = shape_of_elements,
    .dtype = dtype,
    .layout = CI_LAYOUT_FRESH,
    .explain_fault = explain_fault,
    .impls = element_impls,
};
