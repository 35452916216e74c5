#include "matmul/matmul.h"

/* Axes are counted from 1 at the end. One that a shape lacks has size 1. */
static int64_t size_from_end(const ci_shape *shape, int axis) {
    return axis <= shape->rank ? shape->dims[shape->rank - axis] : 1;
}

static cinfer_status shape(ci_node *node) {
    const ci_shape *left = &node->inputs[0]->tensor.shape, *right = &node->inputs[1]->tensor.shape;
    ci_shape *output = &node->tensor.shape;
    if (left->rank < 2 || right->rank < 2 || size_from_end(left, 1) != size_from_end(right, 2))
        return ci_fail(CINFER_ERROR_FORMAT,
                       "its inputs are %s and %s, but must be [..., rows, depth] and [..., depth, columns]",
                       ci_shape_text(left).text, ci_shape_text(right).text);

    output->rank = (int)ci_max(left->rank, right->rank);
    output->dims[output->rank - 1] = size_from_end(right, 1);
    output->dims[output->rank - 2] = size_from_end(left, 2);
    for (int axis = 3; axis <= output->rank; axis++) {
        const int64_t a = size_from_end(left, axis), b = size_from_end(right, axis);
        if (a != b && a != 1 && b != 1)
            return ci_fail(CINFER_ERROR_FORMAT, "its inputs are %s and %s, whose leading axes do not broadcast",
                           ci_shape_text(left).text, ci_shape_text(right).text);
        output->dims[output->rank - axis] = ci_max(a, b);
    }
    return CINFER_OK;
}

static ci_matrices matrices_of(const ci_tensor *tensor, int output_rank) {
    const int rank = tensor->shape.rank;
    ci_matrices matrices = {tensor->data, {0}, tensor->strides[rank - 2], tensor->strides[rank - 1]};
    for (int axis = 0; axis < rank - 2; axis++)
        matrices.leading[output_rank - rank + axis] = tensor->shape.dims[axis] > 1 ? tensor->strides[axis] : 0;
    return matrices;
}

ci_matmul_task ci_matmul_task_of(const ci_node *node) {
    const ci_shape *output = &node->tensor.shape;
    ci_matmul_task task = {
        .leading_rank = output->rank - 2,
        .count = 1,
        .rows = size_from_end(output, 2),
        .depth = size_from_end(&node->inputs[0]->tensor.shape, 1),
        .columns = size_from_end(output, 1),
        .left = matrices_of(&node->inputs[0]->tensor, output->rank),
        .right = matrices_of(&node->inputs[1]->tensor, output->rank),
        .output = matrices_of(&node->tensor, output->rank),
    };
    for (int axis = 0; axis < task.leading_rank; axis++) {
        task.leading[axis] = output->dims[axis];
        task.count *= output->dims[axis];
    }
    return task;
}

static double flops(const ci_node *node) {
    return 2.0 * (double)ci_shape_count(&node->tensor.shape) * (double)ci_matmul_task_of(node).depth;
}

extern const ci_impl ci_matmul_cpu, ci_matmul_packed, ci_matmul_tiled, ci_matmul_mma;

const ci_layer_type ci_matmul_type = {
    .name = "matmul",
    .help = "The matrix product of [..., rows, depth] and [..., depth, columns]. The leading axes broadcast.",
    .min_inputs = 2,
    .max_inputs = 2,
    .shape = shape,
    .layout = CI_LAYOUT_FRESH,
    .flops = flops,
    .impls =
        (const ci_impl *const[]){&ci_matmul_cpu, &ci_matmul_packed, CI_IF_CUDA(&ci_matmul_tiled, &ci_matmul_mma) NULL},
};
