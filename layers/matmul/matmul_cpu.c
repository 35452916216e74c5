#include "core/threads.h"
#include "matmul/matmul.h"

static void multiply_row(void *argument, int64_t item, int thread) {
    (void)thread;
    const ci_matmul_task *t = argument;
    const int64_t index = item / t->rows, row = item % t->rows;
    const float *left = (const float *)t->left.data + ci_matrix_offset(t, &t->left, index) + row * t->left.row;
    const float *right = (const float *)t->right.data + ci_matrix_offset(t, &t->right, index);
    float *output = (float *)t->output.data + ci_matrix_offset(t, &t->output, index) + row * t->output.row;

    for (int64_t column = 0; column < t->columns; column++) {
        double sum = 0;
        for (int64_t i = 0; i < t->depth; i++)
            sum += (double)left[i * t->left.column] * right[i * t->right.row + column * t->right.column];
        output[column * t->output.column] = (float)sum;
    }
}

static void propose(ci_step *step) { ci_offer(step, ci_roofline(step, 0.1, 0.01)); }

static cinfer_status run(ci_step *step) {
    ci_matmul_task task = ci_matmul_task_of(step->node);
    ci_parallel(step->context->threads, task.count * task.rows, multiply_row, &task);
    return CINFER_OK;
}

const ci_impl ci_matmul_cpu = {.name = "matmul_cpu", .backend = CI_CPU, .propose = propose, .run = run};
