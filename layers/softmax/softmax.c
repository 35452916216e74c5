#include "softmax/softmax.h"

#include "kernels/elementwise/elementwise.h"

extern const ci_impl ci_softmax_vector, ci_softmax_cuda, ci_softmax_cudnn;

static const ci_attr attrs[] = {
    {"axis", CI_ATTR_INT, offsetof(ci_softmax, axis), "-1", -CI_MAX_RANK, CI_MAX_RANK - 1, "The axis that sums to 1."},
    {"log", CI_ATTR_BOOL, offsetof(ci_softmax, log), "false", 0, 0, "Give the result's logarithm."},
    {0}};

static cinfer_status shape(ci_node *node) {
    const ci_softmax *softmax = node->attrs;
    CI_TRY(ci_need_axis(node, softmax->axis));
    return ci_same_shape(node);
}

static void softmax_line(const void *argument, const ci_run *run) {
    const ci_node *node = argument;
    const ci_softmax *softmax = node->attrs;
    const ci_tensor *input = ci_input_of(node, 0);
    const int axis = ci_axis_of(node, softmax->axis);
    const int64_t count = input->shape.dims[axis], from = input->strides[axis], to = node->tensor.strides[axis];
    const float *x = ci_element_at(input, run->offsets[0]);
    float *y = ci_element_at(&node->tensor, run->offsets[1]);

    float largest = -INFINITY;
    for (int64_t i = 0; i < count; i++)
        largest = ci_larger(largest, x[i * from]);
    double sum = 0;
    for (int64_t i = 0; i < count; i++) {
        y[i * to] = expf(x[i * from] - largest);
        sum += y[i * to];
    }
    const float log_sum = (float)log(sum);
    for (int64_t i = 0; i < count; i++)
        y[i * to] = softmax->log ? x[i * from] - largest - log_sum : y[i * to] / (float)sum;
}

static cinfer_status run(ci_step *step) {
    const ci_node *node = step->node;
    const ci_softmax *softmax = node->attrs;
    const int axis = ci_axis_of(node, softmax->axis);
    const ci_tensor *const tensors[CI_MAX_WALKED] = {ci_input_of(node, 0), &node->tensor};
    const ci_walk lines = ci_walk_of(tensors, ~(1u << axis));
    ci_walk_in_parallel(step, &lines, 1, node->tensor.shape.dims[axis], softmax_line, node);
    return CINFER_OK;
}

static ci_score_effect scores(const void *softmax) {
    return ((const ci_softmax *)softmax)->log ? CI_CHANGES_SCORES : CI_MAKES_SOFTMAX;
}

static const ci_impl plain = {.name = "softmax_cpu", .backend = CI_CPU, .run = run};
static const ci_impl *const impls[] = {&plain, &ci_softmax_vector,
                                       CI_IF_CUDA(&ci_softmax_cuda, &ci_elementwise_program, &ci_softmax_cudnn) NULL};

const ci_layer_type ci_softmax_type = {
    .name = "softmax",
    .help = "Exponentials, divided by their sum along an axis.",
    .min_inputs = 1,
    .max_inputs = 1,
    .attrs = attrs,
    .attrs_size = sizeof(ci_softmax),
    .shape = shape,
    .scores = scores,
    .impls = impls,
};
