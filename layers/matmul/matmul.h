/* The product of two tensors of matrices, whose leading axes broadcast. */
#pragma once

#include "core/step.h"

CI_C_BEGIN

/* One matrix for each index along the output's leading axes, with a stride of 0 where it is repeated. */
typedef struct {
    void *data;
    int64_t leading[CI_MAX_RANK - 2], row, column;
} ci_matrices;

/* A node's sizes and tensors. The pointers are those of the moment. */
typedef struct {
    int leading_rank;
    int64_t leading[CI_MAX_RANK - 2], count; /* the leading sizes, and their product */
    int64_t rows, depth, columns;
    ci_matrices left;   /* rows by depth */
    ci_matrices right;  /* depth by columns */
    ci_matrices output; /* rows by columns */
} ci_matmul_task;

ci_matmul_task ci_matmul_task_of(const ci_node *node);

extern const ci_layer_type ci_matmul_type;

CI_C_END

/* Where an operand's matrix starts for product number `index`, which is below task->count. */
CI_INLINE int64_t ci_matrix_offset(const ci_matmul_task *task, const ci_matrices *operand, int64_t index) {
    int64_t offset = 0;
    for (int axis = CI_MAX_RANK - 3; axis >= 0; axis--)
        if (axis < task->leading_rank) {
            offset += index % task->leading[axis] * operand->leading[axis];
            index /= task->leading[axis];
        }
    return offset;
}
