#include "plan/passes.h"

#include <limits.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* The time of a step at the device's usual rates, in microseconds, up to which each launch setting pays. */
#define OVERLAP_LIMIT 20.0
#define EARLY_RELEASE_LIMIT 60.0

enum { REASON_BYTES = 256 };

/* What the offers say of one node. */
typedef struct {
    char reason[REASON_BYTES]; /* why an implementation declined it */
    bool shortened;            /* its implementations have been asked for shorter matches too */
    bool absorbed;             /* see ci_is_absorbed */
    bool has_moments;          /* see ci_has_moments */
    const ci_step *first;      /* offer that covers it */
    uint32_t companions;       /* those nodes of `first` that all its offers cover */
    const ci_node *leader;     /* the earliest node that is never run without it */
} record;

struct ci_offers {
    ci_plan *plan;
    record *records; /* by node */
    ci_step **all;   /* plan->offers are those of them that a plan could hold */
    int count, capacity;
    bool out_of_memory;
    int most_nodes, made; /* for the implementation in hand: what it may cover, and its offers so far */
};

bool ci_cover(ci_step *step, ci_node *node) {
    if (!node || ci_covers(step, node))
        return node != NULL;
    if (step->node_count >= step->offers->most_nodes || abs(node->index - step->node->index) >= CI_FUSION_REACH ||
        !(node->is_view || (ci_is_computed(node) && node->is_fixed == step->node->is_fixed)))
        return false;
    const bool planners_copy = node->type != node->layer->type;
    if (!node->is_view && !planners_copy &&
        (node->precision != step->node->precision ||
         (node->backend_is_binding && node->backend != step->impl->backend)))
        return false;
    step->nodes[step->node_count++] = node;
    return true;
}

bool ci_is_absorbed(const ci_step *step, const ci_node *node) { return step->offers->records[node->index].absorbed; }

bool ci_has_moments(const ci_step *step, const ci_node *norm) { return step->offers->records[norm->index].has_moments; }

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
    if (offers->count < offers->capacity)
        return true;
    ci_step **larger = realloc(offers->all, (2 * (size_t)offers->capacity + 64) * sizeof(ci_step *));
    if (!larger)
        return false;
    offers->all = larger;
    offers->capacity = 2 * offers->capacity + 64;
    return true;
}

static bool is_repeat(const struct ci_offers *offers, const ci_step *step, const char *name) {
    for (int i = 0; offers->records[step->node->index].shortened && i < offers->count; i++) {
        const ci_step *old = offers->all[i];
        if (old->impl == step->impl && old->node_count == step->node_count && !strcmp(old->variant.name, name) &&
            !memcmp(old->nodes, step->nodes, (size_t)step->node_count * sizeof(ci_node *)))
            return true;
    }
    return false;
}

void ci_offer_variant(const ci_step *step, double cost, const char *name_format, ...) {
    struct ci_offers *offers = step->offers;
    const double work = ci_roofline(step, 0.8, 0.7);
    ci_variant variant = {offers->made++, .overlaps = work < OVERLAP_LIMIT,
                          .releases_early = work < EARLY_RELEASE_LIMIT};
    va_list fields;
    va_start(fields, name_format);
    vsnprintf(variant.name, sizeof variant.name, name_format, fields);
    va_end(fields);
    if (!has_a_place(step) || is_repeat(offers, step, variant.name))
        return;
    ci_step *offer = ci_pool_alloc(&offers->plan->pool, 1, sizeof *offer);
    void *state = ci_pool_alloc(&offers->plan->pool, 1, step->impl->state_size);
    if (!offer || !state || !make_room(offers)) {
        offers->out_of_memory = true;
        return;
    }
    *offer = *step;
    offer->state = memcpy(state, step->state, step->impl->state_size);
    offer->variant = variant;
    offer->cost = cost;
    offer->offers = NULL;
    offers->all[offers->count++] = offer;
    if (step->gives_moments)
        offers->records[step->gives_moments->index].has_moments = true;
    for (int i = 0; step->node->type->flops && i < step->node_count; i++)
        offers->records[step->nodes[i]->index].absorbed |= step->nodes[i]->index > step->node->index;
}

void ci_offer(const ci_step *step, double cost) { ci_offer_variant(step, cost, "%s", ""); }

void ci_decline(const ci_step *step, const char *reason) {
    snprintf(step->offers->records[step->node->index].reason, REASON_BYTES, "%s", reason);
}

/* A vendor's library doubles the start-up time, so it is asked only when the user names it or tunes. */
static bool should_ask(const ci_plan *plan, const ci_node *node, const ci_impl *impl) {
    if ((impl->backend == CI_CPU) != (plan->context->device.index < 0) ||
        (node->backend_is_binding && node->backend != impl->backend))
        return false;
    if (impl->backend == CI_CPU)
        return !plan->options->reference || impl == node->type->impls[0];
    return impl->backend == CI_NATIVE || impl->backend == node->backend ||
           (node->backend != CI_NATIVE && (plan->options->tune || plan->options->every_backend));
}

/* Gathers the node's offers that cover at most this many nodes. */
static cinfer_status ask(struct ci_offers *offers, ci_node *node, int most_nodes) {
    ci_pool pool = {0};
    for (const ci_impl *const *impl = node->type->impls; ci_is_computed(node) && *impl; impl++) {
        if (!should_ask(offers->plan, node, *impl))
            continue;
        ci_step step = {.impl = *impl,
                        .context = offers->plan->context,
                        .node = node,
                        .nodes = {node},
                        .node_count = 1,
                        .state = ci_pool_alloc(&pool, 1, (*impl)->state_size),
                        .offers = offers};
        offers->most_nodes = offers->plan->options->unfused ? 1 : most_nodes;
        offers->made = 0;
        if (!step.state)
            offers->out_of_memory = true;
        else if (step.impl->propose)
            step.impl->propose(&step);
        else
            ci_offer(&step, ci_roofline(&step, 0.7, 0.01));
    }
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

/* Lists the offers that a plan could hold. A batch norm alone after a convolution that always folds it is not one. */
static cinfer_status list_holdable(const struct ci_offers *offers) {
    ci_plan *plan = offers->plan;
    record *records = offers->records;
    for (int i = 0; i < plan->node_count; i++)
        records[i].first = NULL, records[i].leader = plan->nodes[i];
    for (int i = 0; i < offers->count; i++)
        note_offer(records, offers->all[i]);
    for (int i = plan->node_count - 1; i >= 0; i--) {
        const ci_step *first = plan->nodes[i]->is_view ? NULL : records[i].first;
        for (int j = 0; first && j < first->node_count; j++)
            if (records[i].companions >> j & 1 && !first->nodes[j]->is_view)
                records[first->nodes[j]->index].leader = plan->nodes[i];
    }
    if (!(plan->offers = ci_pool_alloc(&plan->pool, (size_t)offers->count, sizeof(ci_step *))))
        return ci_no_memory();
    plan->offer_count = 0;
    for (int i = 0; i < offers->count; i++) {
        ci_step *offer = offers->all[i];
        bool holdable = true;
        for (int j = 0; j < offer->node_count; j++)
            holdable &= offer->nodes[j]->is_view || ci_covers(offer, records[offer->nodes[j]->index].leader);
        if (holdable)
            plan->offers[plan->offer_count++] = offer;
    }
    return CINFER_OK;
}

/* Asks again for the nodes within `reach` of `centre`, allowing each number of nodes below their longest match. */
static cinfer_status shorten(struct ci_offers *offers, int centre, int reach, bool *any) {
    const ci_plan *plan = offers->plan;
    for (int i = (int)ci_max(centre - reach, 0); i <= centre + reach && i < plan->node_count; i++) {
        if (offers->records[i].shortened)
            continue;
        *any = offers->records[i].shortened = true;
        int longest = 0;
        for (int j = 0; j < offers->count; j++)
            if (offers->all[j]->node == plan->nodes[i])
                longest = (int)ci_max(longest, offers->all[j]->node_count);
        for (int most = 1; most < ci_max(longest, 2); most++)
            CI_TRY(ask(offers, plan->nodes[i], most));
    }
    return CINFER_OK;
}

/* Implementations offer their longest matches, which keeps planning and tuning short. Where those collide, as when two
 * products take the same addition, the nodes around are asked for shorter ones. At the worst every node stands alone.
 */
static cinfer_status gather(struct ci_offers *offers) {
    ci_plan *plan = offers->plan;
    for (int i = 0; i < plan->node_count; i++)
        CI_TRY(ask(offers, plan->nodes[i], CI_MAX_FUSED));
    for (;;) {
        int stuck;
        CI_TRY(list_holdable(offers));
        CI_TRY(ci_find_cover(plan, &stuck));
        if (stuck < 0)
            return CINFER_OK;
        bool any = false;
        for (int reach = CI_FUSION_REACH / 4; !any && reach < 4 * (plan->node_count + CI_FUSION_REACH); reach *= 4)
            CI_TRY(shorten(offers, stuck, reach, &any));
        if (any)
            continue;
        for (int i = 0; i < plan->node_count; i++)
            if (ci_is_computed(plan->nodes[i]) && !offers->records[i].first)
                return unserved(plan, plan->nodes[i], offers->records[i].reason);
        return ci_pass_selection(plan);
    }
}

cinfer_status ci_pass_offers(ci_plan *plan) {
    struct ci_offers offers = {.plan = plan, .records = calloc((size_t)plan->node_count, sizeof(record))};
    const cinfer_status status = offers.records ? gather(&offers) : ci_no_memory();
    free(offers.records);
    free(offers.all);
    return status;
}
