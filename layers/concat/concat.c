#include "kernels/elementwise/elementwise.h"
#include "quantize/quantize.h"

static const ci_attr attrs[] = {
    {"axis", CI_ATTR_INT, 0, "1", -CI_MAX_RANK, CI_MAX_RANK - 1, "The one axis on which the inputs' sizes may differ."},
    {0}};

static int joined_axis(const ci_node *node) { return ci_axis_of(node, *(const int *)node->attrs); }

static cinfer_status shape(ci_node *node) {
    CI_TRY(ci_need_axis(node, *(const int *)node->attrs));
    const int axis = joined_axis(node);
    const ci_shape *first = &ci_input_of(node, 0)->shape;
    node->tensor.shape = *first;
    for (int i = 1; i < node->input_count; i++) {
        const ci_shape *part = &ci_input_of(node, i)->shape;
        ci_shape wanted = *first;
        wanted.dims[axis] = part->dims[axis];
        if (!ci_shape_equal(part, &wanted))
            return ci_bad_shape("its inputs are %s and %s, but may differ on axis %d only", ci_shape_text(first).text,
                                ci_shape_text(part).text, axis);
        /* The planner refuses the result long before this limit, which only keeps the sum from overflowing. */
        node->tensor.shape.dims[axis] = ci_min(node->tensor.shape.dims[axis] + part->dims[axis], INT64_MAX / 2);
    }
    return CINFER_OK;
}

static ci_dtype dtype(const ci_node *node, int input) {
    return ci_is_whole(ci_input_of(node, 0)->dtype) ? ci_keeps_whole(node, input) : ci_keeps_8_bits(node, input);
}

/* Does the input already lie in the output, from `start` on? */
static bool is_in_place(const ci_node *node, const ci_node *input, int64_t start) {
    bool same =
        input->owner == node->owner && input->offset == node->offset + start * node->tensor.strides[joined_axis(node)];
    for (int i = 0; same && i < node->tensor.shape.rank; i++)
        same = input->tensor.shape.dims[i] == 1 || input->tensor.strides[i] == node->tensor.strides[i];
    return same;
}

static void propose(ci_step *step) {
    const ci_node *node = step->node;
    const int axis = joined_axis(node);
    int64_t start = 0, copied = 0, launches = 0;
    bool aligned = true;
    for (int i = 0; i < node->input_count; i++) {
        const int64_t size = ci_input_of(node, i)->shape.dims[axis];
        if (!is_in_place(node, node->inputs[i], start)) {
            copied += size, launches++;
            aligned &= start * node->tensor.strides[axis] % ci_dtype_lanes(node->tensor.dtype) == 0;
        }
        start += size;
    }
    const double traffic = ci_roofline(step, aligned ? ci_elementwise_share(step, node) : 0.2, 1) - CI_LAUNCH_COST;
    ci_offer(step, (double)launches * CI_LAUNCH_COST + traffic * (double)copied / (double)start);
}

static cinfer_status run(ci_step *step) {
    const ci_node *node = step->node;
    const int axis = joined_axis(node);
    int64_t start = 0;
    for (int i = 0; i < node->input_count; i++) {
        ci_tensor part = node->tensor;
        part.shape = ci_input_of(node, i)->shape;
        part.data = ci_element_at(&node->tensor, start * part.strides[axis]);
        if (!is_in_place(node, node->inputs[i], start))
            CI_TRY(ci_move(step, &part, ci_input_of(node, i)));
        start += part.shape.dims[axis];
    }
    return CINFER_OK;
}

static const ci_impl *const impls[] = {CI_ELEMENTWISE_IMPLS("concat", .propose = propose, .run = run) NULL};

const ci_layer_type ci_concat_type = {
    .name = "concat",
    .help = "Joins its inputs end to end along an axis.",
    .min_inputs = 1,
    .max_inputs = INT_MAX,
    .attrs = attrs,
    .attrs_size = sizeof(int),
    .shape = shape,
    .dtype = dtype,
    .joined_axis = joined_axis,
    .scores = ci_keeps_scores,
    .impls = impls,
};
