#include "common/walk.h"
#include "kernels/cpu/kernels.h"
#include "softmax/softmax.h"

static int axis_of(const ci_node *node) { return ci_axis_of(node, ((const ci_softmax *)node->attrs)->axis); }

static void softmax_line(const void *argument, const ci_run *run) {
    const ci_step *step = argument;
    const ci_node *node = step->node;
    ci_kernels_of(step)->softmax(ci_element_at(&node->tensor, run->offsets[1]),
                                 ci_element_at(ci_input_of(node, 0), run->offsets[0]),
                                 node->tensor.shape.dims[axis_of(node)], NAN);
}

static void propose(ci_step *step) {
    const ci_node *node = step->node;
    const int axis = axis_of(node);
    if (!((const ci_softmax *)node->attrs)->log && node->tensor.strides[axis] == 1 &&
        ci_input_of(node, 0)->strides[axis] == 1)
        ci_offer_kernels(step, 1, 1, NULL);
}

static cinfer_status run(ci_step *step) {
    const ci_node *node = step->node;
    const ci_tensor *const tensors[CI_MAX_WALKED] = {ci_input_of(node, 0), &node->tensor};
    const ci_walk lines = ci_walk_of(tensors, ~(1u << axis_of(node)));
    ci_walk_in_parallel(step, &lines, 1, node->tensor.shape.dims[axis_of(node)], softmax_line, step);
    return CINFER_OK;
}

const ci_impl ci_softmax_vector = {.name = "softmax_vector", .backend = CI_CPU, .propose = propose, .run = run};
