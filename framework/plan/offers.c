#include "plan/passes.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* A product this large is worth a vendor library's start-up where our kernels don't use tensor cores. */
#define HEAVY_FLOPS 4e9

enum { REASON_BYTES = 256 };

struct ci_offers {
    ci_plan *plan;
    int capacity;
    bool out_of_memory;
    char *reason; /* of the node in hand */
};

bool ci_cover(ci_step *step, ci_node *node) {
    if (!node || ci_covers(step, node))
        return node != NULL;
    if (step->offers->plan->options->unfused || step->node_count == CI_MAX_FUSED ||
        abs(node->index - step->node->index) >= CI_FUSION_REACH || !(node->is_view || ci_is_computed(node)))
        return false;
    const bool planners_copy = node->type != node->layer->type;
    if (!node->is_view && !planners_copy &&
        (node->precision != step->node->precision ||
         (node->backend_is_binding && node->backend != step->impl->backend)))
        return false;
    step->nodes[step->node_count++] = node;
    return true;
}

int ci_first_written(const ci_step *step) {
    int first = INT_MAX;
    for (int i = 0; i < step->node_count; i++)
        if (!step->nodes[i]->is_view && step->nodes[i]->index < first && ci_step_writes(step, step->nodes[i]))
            first = step->nodes[i]->index;
    return first;
}

/* A step runs in the place of its first output, so all that it reads must come before that. */
static bool has_a_place(const ci_step *step) {
    const int first = ci_first_written(step);
    for (int i = 0; i < step->node_count; i++)
        for (int j = 0; j < step->nodes[i]->input_count; j++)
            if (step->nodes[i]->inputs[j]->index > first && !ci_covers(step, step->nodes[i]->inputs[j]))
                return false;
    return true;
}

static bool make_room(struct ci_offers *offers) {
    ci_plan *plan = offers->plan;
    if (plan->offer_count < offers->capacity)
        return true;
    ci_step **larger = ci_pool_alloc(&plan->pool, 2 * (size_t)offers->capacity + 64, sizeof(ci_step *));
    if (!larger)
        return false;
    for (int i = 0; i < plan->offer_count; i++)
        larger[i] = plan->offers[i];
    plan->offers = larger;
    offers->capacity = 2 * offers->capacity + 64;
    return true;
}

void ci_offer(const ci_step *step, int variant, double cost) {
    ci_plan *plan = step->offers->plan;
    if (!has_a_place(step))
        return;
    ci_step *offer = ci_pool_alloc(&plan->pool, 1, sizeof *offer);
    void *state = ci_pool_alloc(&plan->pool, 1, step->impl->state_size);
    if (!offer || !state || !make_room(step->offers)) {
        step->offers->out_of_memory = true;
        return;
    }
    *offer = *step;
    offer->state = memcpy(state, step->state, step->impl->state_size);
    offer->variant = variant;
    offer->cost = cost;
    offer->offers = NULL;
    plan->offers[plan->offer_count++] = offer;
}

void ci_decline(const ci_step *step, const char *reason) { snprintf(step->offers->reason, REASON_BYTES, "%s", reason); }

static bool should_ask(const ci_plan *plan, const ci_node *node, const ci_impl *impl) {
    const ci_device *device = &plan->context->device;
    if ((impl->backend == CI_CPU) != (device->index < 0) ||
        (node->backend_is_binding && node->backend != impl->backend))
        return false;
    if (impl->backend == CI_CPU)
        return !plan->options->reference || impl == node->type->impls[0];
    if (impl->backend == CI_NATIVE || impl->backend == node->backend)
        return true;
    const bool ours_is_slow = node->type->flops && node->type->flops(node) >= HEAVY_FLOPS &&
                              (node->precision != CI_FP16 || device->arch < 80);
    return node->backend != CI_NATIVE && (plan->options->tune || plan->options->every_backend || ours_is_slow);
}

static cinfer_status ask(struct ci_offers *offers, ci_node *node, const ci_impl *impl) {
    ci_pool pool = {0};
    ci_step step = {.impl = impl,
                    .context = offers->plan->context,
                    .node = node,
                    .nodes = {node},
                    .node_count = 1,
                    .state = ci_pool_alloc(&pool, 1, impl->state_size),
                    .offers = offers};
    if (!step.state)
        return ci_no_memory();
    if (impl->propose)
        impl->propose(&step);
    else
        ci_offer(&step, 0, ci_roofline(&step, 0.7, 0.01));
    ci_pool_free(&pool);
    return offers->out_of_memory ? ci_no_memory() : CINFER_OK;
}

static cinfer_status unserved(const ci_plan *plan, const ci_node *node, const char *reason) {
    const bool gpu = plan->context->device.index >= 0;
    if (!node->backend_is_binding)
        ci_error_set("no backend can run it%s%s", *reason ? ": " : "", reason);
    else if ((node->backend == CI_CPU) == gpu)
        ci_error_set("backend %s can't serve a net on the %s", ci_backend_names[node->backend], gpu ? "GPU" : "CPU");
    else if (*reason)
        ci_error_set("backend %s can't run it: %s", ci_backend_names[node->backend], reason);
    else
        ci_error_set("backend %s can't run this %s layer", ci_backend_names[node->backend], node->type->name);
    return ci_blame(node, CINFER_ERROR_UNSUPPORTED);
}

/* What the offers say of one node. */
typedef struct {
    char reason[REASON_BYTES]; /* why an implementation declined it */
    const ci_step *first;      /* offer that covers it */
    uint32_t companions;       /* those nodes of `first` that all its offers cover */
    const ci_node *leader;     /* the earliest node that is never run without it */
} record;

static void note_offer(record *records, const ci_step *offer) {
    for (int i = 0; i < offer->node_count; i++) {
        record *r = &records[offer->nodes[i]->index];
        if (!r->first) {
            r->first = offer;
            r->companions = ~0u;
        }
        for (int j = 0; j < r->first->node_count; j++)
            if (!ci_covers(offer, r->first->nodes[j]))
                r->companions &= ~(1u << j);
    }
}

/* Drops the offers that no plan could hold, such as a batch norm alone after a convolution that always folds it. */
static void prune(ci_plan *plan, record *records) {
    for (int i = plan->node_count - 1; i >= 0; i--) {
        const ci_step *first = plan->nodes[i]->is_view ? NULL : records[i].first;
        for (int j = 0; first && j < first->node_count; j++)
            if (records[i].companions >> j & 1 && !first->nodes[j]->is_view)
                records[first->nodes[j]->index].leader = plan->nodes[i];
    }
    int kept = 0;
    for (int i = 0; i < plan->offer_count; i++) {
        ci_step *offer = plan->offers[i];
        bool holdable = true;
        for (int j = 0; j < offer->node_count; j++)
            holdable &= offer->nodes[j]->is_view || ci_covers(offer, records[offer->nodes[j]->index].leader);
        if (holdable)
            plan->offers[kept++] = offer;
    }
    plan->offer_count = kept;
}

static cinfer_status gather(ci_plan *plan, record *records) {
    struct ci_offers offers = {.plan = plan};
    for (int i = 0; i < plan->node_count; i++) {
        ci_node *node = plan->nodes[i];
        offers.reason = records[i].reason;
        for (int j = 0; ci_is_computed(node) && node->type->impls[j]; j++)
            if (should_ask(plan, node, node->type->impls[j]))
                CI_TRY(ask(&offers, node, node->type->impls[j]));
    }
    for (int i = 0; i < plan->offer_count; i++)
        note_offer(records, plan->offers[i]);
    for (int i = 0; i < plan->node_count; i++)
        if (ci_is_computed(plan->nodes[i]) && !records[i].first)
            return unserved(plan, plan->nodes[i], records[i].reason);
    prune(plan, records);
    return CINFER_OK;
}

cinfer_status ci_pass_offers(ci_plan *plan) {
    record *records = calloc((size_t)plan->node_count, sizeof *records);
    const cinfer_status status = records ? gather(plan, records) : ci_no_memory();
    free(records);
    return status;
}
