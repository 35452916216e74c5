/* A thread packs one head's keys and values, and takes its queries a strip at a time, so that the scores never leave
 * its cache. */
#include "attention/attention.h"
#include "kernels/cpu/blocks.h"

#include <string.h>

typedef struct {
    const ci_step *step;
    ci_attention_task task;
    ci_blocks blocks;
} job;

/* Where the parts of a thread's workspace start, after the keys. */
typedef struct {
    int64_t values, scores, queries, end;
} layout;

static layout layout_of(const ci_kernels *kernels, const ci_attention_task *t) {
    layout at = {.values = ci_packed_floats(kernels, t->size, t->keys)};
    at.scores = at.values + ci_packed_floats(kernels, t->keys, t->value_size);
    at.queries = at.scores + ci_packed_floats(kernels, CI_MAX_STRIP_ROWS, t->keys);
    at.end = at.queries + CI_MAX_STRIP_ROWS * t->size;
    return at;
}

static ci_matrix part_of(const job *j, const ci_heads *tensor, int64_t head, int64_t row, int64_t rows,
                         int64_t columns) {
    const int64_t offset = ci_heads_offset(tensor, head / j->task.heads, head % j->task.heads, row);
    return (ci_matrix){(const float *)tensor->data + offset, rows, columns, tensor->row, tensor->column};
}

static void weigh_keys(const job *j, float *scores, int64_t head, int64_t query) {
    const ci_attention_task *t = &j->task;
    const int64_t seen = t->causal ? ci_min(query + 1, t->keys) : t->keys;
    if (t->masked) {
        const float *mask = (const float *)t->mask.data + ci_mask_offset(t, head / t->heads, head % t->heads, query);
        for (int64_t key = 0; key < seen; key++)
            scores[key] += mask[key * t->mask.column];
    }
    ci_kernels_of(j->step)->softmax(scores, scores, seen, 0);
    memset(scores + seen, 0, (size_t)(t->keys - seen) * sizeof *scores);
}

static void attend(void *argument, int64_t index, int thread) {
    const job *j = argument;
    const ci_attention_task *t = &j->task;
    const ci_kernels *kernels = ci_kernels_of(j->step);
    const ci_block block = ci_block_at(&j->blocks, index);
    const int64_t head = block.product, pitch = ci_round_up(t->keys, kernels->lanes);
    const layout at = layout_of(kernels, t);
    ci_workspace *own = ci_thread_scratch(j->step, thread);
    if (own->holds != head) {
        const float *keys = part_of(j, &t->key, head, 0, t->keys, t->size).data;
        ci_pack_right(kernels, own->floats, (ci_matrix){keys, t->size, t->keys, t->key.column, t->key.row}, t->scale);
        ci_pack_right(kernels, own->floats + at.values, part_of(j, &t->value, head, 0, t->keys, t->value_size), 1);
        own->holds = head;
    }

    const float *queries[CI_MAX_STRIP_ROWS], *weights[CI_MAX_STRIP_ROWS];
    ci_strip scores = {.columns = pitch,
                       .segments = 1,
                       .length = t->size,
                       .left = queries,
                       .right = own->floats,
                       .output = own->floats + at.scores,
                       .output_pitch = pitch};
    ci_strip result = {.columns = t->value_size,
                       .segments = 1,
                       .length = t->keys,
                       .left = weights,
                       .right = own->floats + at.values,
                       .output_pitch = t->output.row};
    for (int64_t i = block.first_strip; i < block.end_strip; i++) {
        const int64_t first = ci_strip_start(&j->blocks, i, &scores);
        ci_point_left(queries, part_of(j, &t->query, head, first, scores.rows, t->size), own->floats + at.queries);
        kernels->multiply(&scores);
        for (int row = 0; row < scores.rows; row++) {
            weigh_keys(j, scores.output + row * pitch, head, first + row);
            weights[row] = scores.output + row * pitch;
        }
        result.rows = scores.rows;
        result.output = (float *)t->output.data + ci_heads_offset(&t->output, head / t->heads, head % t->heads, first);
        kernels->multiply(&result);
    }
}

static int64_t scratch_floats(const ci_step *step) {
    const ci_attention_task t = ci_attention_task_of(step->node);
    return CI_WORKSPACE_HEAD + layout_of(ci_kernels_of(step), &t).end;
}

static void propose(ci_step *step) {
    const ci_attention_task t = ci_attention_task_of(step->node);
    if (t.output.column == 1 || t.value_size == 1)
        ci_offer_kernels(step, 0.6, 0.6, scratch_floats);
}

static cinfer_status run(ci_step *step) {
    job j = {step, ci_attention_task_of(step->node)};
    const ci_attention_task *t = &j.task;
    /* As one deep column, so that only the queries are cut. */
    const ci_product_sizes sizes = {t->batch * t->heads, t->queries, t->keys * (t->size + t->value_size), 1};
    j.blocks = ci_blocks_of(step, sizes, t->size);
    ci_empty_workspaces(step);
    ci_for_blocks(step, &j.blocks, attend, &j);
    return CINFER_OK;
}

const ci_impl ci_attention_packed = {.name = "attention_packed", .backend = CI_CPU, .propose = propose, .run = run};
