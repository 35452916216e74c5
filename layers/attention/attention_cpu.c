#include "attention/attention.h"
#include "core/threads.h"

#include <math.h>

typedef struct {
    ci_attention_task task;
    double *scores; /* [threads, keys] */
} job;

static void attend(void *argument, int64_t item, int thread) {
    const job *j = argument;
    const ci_attention_task *t = &j->task;
    const int64_t row = item % t->queries, head = item / t->queries % t->heads, batch = item / t->queries / t->heads;
    const float *query = (const float *)t->query.data + ci_heads_offset(&t->query, batch, head, row);
    const float *key = (const float *)t->key.data + ci_heads_offset(&t->key, batch, head, 0);
    const float *value = (const float *)t->value.data + ci_heads_offset(&t->value, batch, head, 0);
    float *output = (float *)t->output.data + ci_heads_offset(&t->output, batch, head, row);
    const int64_t keys = t->causal ? ci_min(row + 1, t->keys) : t->keys;
    double *scores = j->scores + thread * t->keys;

    double largest = -INFINITY;
    for (int64_t k = 0; k < keys; k++) {
        double product = 0;
        for (int64_t i = 0; i < t->size; i++)
            product += (double)query[i * t->query.column] * key[k * t->key.row + i * t->key.column];
        scores[k] = t->scale * product;
        if (t->masked)
            scores[k] += ((const float *)t->mask.data)[ci_mask_offset(t, batch, head, row) + k * t->mask.column];
        largest = fmax(largest, scores[k]);
    }

    double total = 0;
    for (int64_t k = 0; k < keys; k++) {
        scores[k] = scores[k] == -INFINITY ? 0 : exp(scores[k] - largest);
        total += scores[k];
    }

    for (int64_t i = 0; i < t->value_size; i++) {
        double sum = 0;
        for (int64_t k = 0; k < keys; k++)
            sum += scores[k] * value[k * t->value.row + i * t->value.column];
        output[i * t->output.column] = total == 0 ? 0 : (float)(sum / total);
    }
}

static void propose(ci_step *step) {
    const size_t keys = (size_t)ci_attention_task_of(step->node).keys;
    step->scratch_bytes = (size_t)ci_threads_count(step->context->threads) * keys * sizeof(double);
    ci_offer(step, ci_roofline(step, 0.1, 0.01));
}

static cinfer_status run(ci_step *step) {
    job j = {ci_attention_task_of(step->node), step->scratch};
    ci_parallel(step->context->threads, j.task.batch * j.task.heads * j.task.queries, attend, &j);
    return CINFER_OK;
}

const ci_impl ci_attention_cpu = {.name = "attention_cpu", .backend = CI_CPU, .propose = propose, .run = run};
