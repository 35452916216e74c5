/* Each thread packs the stack of the right operand that it works on, and keeps it for its next block. */
#include "kernels/cpu/blocks.h"
#include "matmul/matmul.h"

typedef struct {
    const ci_step *step;
    ci_matmul_task task;
    ci_blocks blocks;
} job;

static ci_blocks blocks_of(const ci_step *step, const ci_matmul_task *t) {
    return ci_blocks_of(step, (ci_product_sizes){t->count, t->rows, t->depth, t->columns}, t->depth);
}

static void multiply_block(void *argument, int64_t index, int thread) {
    const job *j = argument;
    const ci_matmul_task *t = &j->task;
    const ci_kernels *kernels = ci_kernels_of(j->step);
    const ci_block block = ci_block_at(&j->blocks, index);
    ci_workspace *own = ci_thread_scratch(j->step, thread);
    if (own->holds != block.stack) {
        const float *right = (const float *)t->right.data + ci_matrix_offset(t, &t->right, block.product) +
                             block.first_column * t->right.column;
        ci_pack_right(kernels, own->floats, (ci_matrix){right, t->depth, block.columns, t->right.row, t->right.column},
                      1);
        own->holds = block.stack;
    }

    const float *left = (const float *)t->left.data + ci_matrix_offset(t, &t->left, block.product);
    float *output = (float *)t->output.data + ci_matrix_offset(t, &t->output, block.product) + block.first_column;
    const float *pointers[CI_MAX_STRIP_ROWS];
    ci_strip strip = {.columns = block.columns,
                      .segments = 1,
                      .length = t->depth,
                      .left = pointers,
                      .right = own->floats,
                      .output_pitch = t->output.row};
    for (int64_t i = block.first_strip; i < block.end_strip; i++) {
        const int64_t row = ci_strip_start(&j->blocks, i, &strip);
        ci_point_left(pointers,
                      (ci_matrix){left + row * t->left.row, strip.rows, t->depth, t->left.row, t->left.column},
                      own->floats + t->depth * j->blocks.widest);
        strip.output = output + row * t->output.row;
        kernels->multiply(&strip);
    }
}

static int64_t scratch_floats(const ci_step *step) {
    const ci_matmul_task t = ci_matmul_task_of(step->node);
    return CI_WORKSPACE_HEAD + t.depth * (blocks_of(step, &t).widest + CI_MAX_STRIP_ROWS);
}

static void propose(ci_step *step) {
    const ci_matmul_task t = ci_matmul_task_of(step->node);
    if (t.output.column == 1 || t.columns == 1)
        ci_offer_kernels(step, 0.6, 0.7, scratch_floats);
}

static cinfer_status run(ci_step *step) {
    job j = {step, ci_matmul_task_of(step->node)};
    j.blocks = blocks_of(step, &j.task);
    ci_empty_workspaces(step);
    ci_for_blocks(step, &j.blocks, multiply_block, &j);
    return CINFER_OK;
}

const ci_impl ci_matmul_packed = {.name = "matmul_packed", .backend = CI_CPU, .propose = propose, .run = run};
