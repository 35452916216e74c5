/* Scaled dot-product attention:
 *
 *     output = softmax(scale * query * key' + mask) * value
 *
 * A causal query sees the keys up to its own position. A query that sees no key gives zeros, as in PyTorch. */
#pragma once

#include "core/step.h"

CI_C_BEGIN

typedef struct {
    float scale; /* 0 stands for 1 / sqrt(size) */
    bool causal;
} ci_attention;

/* A [batch, heads, rows, columns] tensor, with a stride of 0 along each axis that is repeated. */
typedef struct {
    void *data;
    int64_t batch, head, row, column;
} ci_heads;

/* A node's attributes, sizes and tensors. The pointers are those of the moment. */
typedef struct {
    int64_t batch, heads, queries, keys, size, value_size;
    int64_t mask_period; /* the mask repeats along the batch after this many */
    float scale;
    bool causal, masked;
    ci_heads query;  /* queries by size */
    ci_heads key;    /* keys by size */
    ci_heads value;  /* keys by value_size */
    ci_heads mask;   /* queries by keys, if `masked` */
    ci_heads output; /* queries by value_size */
} ci_attention_task;

ci_heads ci_heads_of(const ci_tensor *tensor);
ci_attention_task ci_attention_task_of(const ci_node *node);

extern const ci_layer_type ci_attention_type;

CI_C_END

CI_INLINE int64_t ci_heads_offset(const ci_heads *tensor, int64_t batch, int64_t head, int64_t row) {
    return batch * tensor->batch + head * tensor->head + row * tensor->row;
}

CI_INLINE int64_t ci_mask_offset(const ci_attention_task *task, int64_t batch, int64_t head, int64_t query) {
    return ci_heads_offset(&task->mask, batch % task->mask_period, head, query);
}
