/* Times each offer alone, on storage of its own. */
#include "core/constants.h"
#include "device/gpu.h"
#include "plan/passes.h"
#include "plan/timings.h"

#include <math.h>

enum {
    SAMPLES = 3,
    MOST_REPEATS = 16,
    SAMPLE_MICROSECONDS = 300,
    PLAIN_BYTE = 0x2c /* repeated, it is a small positive number in fp16 and in fp32 */
};

typedef struct {
    ci_step *step;
    int count;
    ci_gpu_graph *graph;
} repeats;

static cinfer_status run_repeats(void *argument) {
    const repeats *r = argument;
    if (r->graph)
        return ci_gpu_replay(r->graph, r->step->context->stream);
    for (int i = 0; i < r->count; i++)
        CI_TRY(r->step->impl->run(r->step));
    return CINFER_OK;
}

static cinfer_status time_repeats(ci_step *step, int count, float *least) {
    repeats r = {step, count, NULL};
    ci_gpu_graph *graph = NULL;
    float milliseconds[SAMPLES];
    if (!step->uncapturable)
        CI_TRY(ci_gpu_capture(step->context, run_repeats, &r, &graph));
    r.graph = graph;
    const cinfer_status status = ci_gpu_time(step->context->stream, run_repeats, &r, SAMPLES, milliseconds);
    ci_gpu_graph_free(graph);
    *least = INFINITY;
    for (int i = 0; !status && i < SAMPLES; i++)
        *least = fminf(*least, 1000 * milliseconds[i]);
    return status;
}

/* The difference between a short chain and a long one leaves out the cost of starting a graph. */
cinfer_status ci_step_time(ci_step *step, double *microseconds) {
    float once, many;
    CI_TRY(step->impl->run(step));
    CI_TRY(time_repeats(step, 1, &once));
    const int more = (int)fmin(MOST_REPEATS, SAMPLE_MICROSECONDS / fmax(once, 1));
    *microseconds = once;
    if (more) {
        CI_TRY(time_repeats(step, 1 + more, &many));
        *microseconds = fmax(many - once, 0) / more;
    }
    return CINFER_OK;
}

/* Hands out storage from `base`, or with none only adds up the bytes. Tensors of one owner stay together. */
typedef struct {
    char *base;
    size_t used;
} bench;

static void clear_storage(void *unused, ci_node *node) {
    (void)unused;
    node->owner->tensor.data = NULL;
}

static void give_storage(void *argument, ci_node *node) {
    bench *b = argument;
    ci_node *owner = node->owner;
    if (!owner->tensor.data) {
        owner->tensor.data = b->base ? b->base + b->used : NULL;
        b->used += ci_storage_bytes(owner);
    }
    if (b->base)
        node->tensor.data = (char *)owner->tensor.data + (size_t)node->offset * ci_dtype_size(node->tensor.dtype);
}

static size_t set_up(ci_step *step, char *base) {
    bench b = {base, 0};
    ci_step_visit(step, clear_storage, NULL);
    ci_step_visit(step, give_storage, &b);
    for (int i = 0; base && i < step->node_count; i++)
        if (step->nodes[i]->is_view && step->nodes[i]->owner->tensor.data)
            give_storage(&b, step->nodes[i]);
    step->scratch = base && step->scratch_bytes ? base + b.used : NULL;
    return b.used + step->scratch_bytes;
}

static cinfer_status measure(ci_step *step, char *base, double *microseconds) {
    CI_TRY(ci_gpu_fill(base, PLAIN_BYTE, set_up(step, base), step->context->stream));
    cinfer_status status = step->impl->prepare ? step->impl->prepare(step) : CINFER_OK;
    if (!status)
        status = ci_step_time(step, microseconds);
    if (step->impl->release)
        step->impl->release(step);
    if (status)
        ci_error_prefix("timing %s", step->impl->name);
    return ci_blame(step->node, status);
}

/* Is there any other way to compute one of its nodes? */
static bool has_rival(const ci_plan *plan, const ci_step *step) {
    for (int i = 0; i < plan->offer_count; i++)
        for (int j = 0; plan->offers[i] != step && j < step->node_count; j++)
            if (ci_covers(plan->offers[i], step->nodes[j]))
                return true;
    return false;
}

static cinfer_status measure_all(ci_plan *plan, ci_timings *timings, void **storage) {
    size_t bytes = 0;
    for (int i = 0; i < plan->offer_count; i++)
        bytes = (size_t)ci_max((int64_t)bytes, (int64_t)set_up(plan->offers[i], NULL));
    ci_step *previous = NULL; /* keeps its packed weights until the next offer, which often shares them, is timed */
    for (int i = 0; i < plan->offer_count; i++) {
        ci_step *offer = plan->offers[i];
        const uint64_t key = ci_timing_key(offer);
        double microseconds = 0;
        if (ci_timings_find(timings, key, &offer->cost) || !has_rival(plan, offer))
            continue;
        if (!*storage)
            CI_TRY(ci_gpu_alloc(bytes, storage));
        CI_TRY(measure(offer, *storage, &microseconds));
        CI_TRY(ci_timings_add(timings, key, microseconds, offer));
        ci_timings_find(timings, key, &offer->cost); /* rounded as a later run will read it */
        if (previous)
            ci_constants_drop(previous);
        previous = offer;
    }
    if (previous)
        ci_constants_drop(previous);
    return CINFER_OK;
}

cinfer_status ci_plan_tune(ci_plan *plan, ci_chain_timer time_chain, void *argument) {
    ci_timings timings;
    void *storage = NULL;
    CI_TRY(ci_pass_selection(plan));
    for (int i = 0; i < plan->step_count; i++)
        plan->steps[i]->is_estimated_best = true;
    cinfer_status status = ci_timings_open(&timings, &plan->context->device, true);
    if (!status)
        status = measure_all(plan, &timings, &storage);
    ci_gpu_free(storage);
    if (!status)
        status = ci_refine_chain(plan, &timings, time_chain, argument);
    ci_timings_close(&timings);
    return status;
}

cinfer_status ci_plan_recall(ci_plan *plan) {
    ci_timings timings;
    cinfer_status status = ci_timings_open(&timings, &plan->context->device, false);
    for (int i = 0; !status && timings.count && i < plan->offer_count; i++)
        ci_timings_find(&timings, ci_timing_key(plan->offers[i]), &plan->offers[i]->cost);
    if (!status && timings.count)
        status = ci_refine_chain(plan, &timings, NULL, NULL);
    ci_timings_close(&timings);
    return status;
}
