/* Short kernels overlap their neighbours and find colder caches in a chain than alone, so the fastest alone is not
 * always the best. This tries each step's close rivals in the whole chain. A winner's cost is set just under that of
 * the step it replaces, and kept in the cache under a key of this plan's own. */
#include "core/constants.h"
#include "plan/timings.h"

#include <math.h>
#include <stdlib.h>

#define LONGEST_CHAIN 1500.0 /* microseconds; longer ones gain nothing */
#define CLOSE 1.3            /* a rival's cost alone, over the step's */
#define CLEAR_GAIN 0.998     /* a chain's time over the best so far */
#define UNDERCUT 0.002       /* microseconds: more than the cache's rounding */

enum { MOST_RIVALS = 8 };

typedef struct {
    ci_plan *plan;
    ci_timings *timings;
    ci_chain_timer time_chain;
    void *argument;
    uint64_t *keys; /* by offer */
    double *alone;
    bool *tried;
    double best;
} search;

/* Marks all the offers that share this one's key as tried, at this cost. */
static void set_cost(const search *s, int offer, double cost) {
    for (int i = 0; i < s->plan->offer_count; i++)
        if (s->keys[i] == s->keys[offer]) {
            s->plan->offers[i]->cost = cost;
            s->tried[i] = true;
        }
}

static bool are_rivals(const ci_step *a, const ci_step *b) {
    return a->node == b->node && a->node_count == b->node_count;
}

/* The cheapest untried offer for the same nodes, the step itself included, or -1. */
static int next_rival(const search *s, const ci_step *step) {
    ci_step *const *offers = s->plan->offers;
    int next = -1;
    for (int i = 0; i < s->plan->offer_count; i++)
        if (!s->tried[i] && are_rivals(offers[i], step) && offers[i]->cost <= CLOSE * step->cost &&
            (next < 0 || offers[i]->cost < offers[next]->cost))
            next = i;
    return next;
}

static cinfer_status challenge(search *s, const ci_step *step) {
    double least = step->cost, microseconds;
    for (int round = 0, rival; round <= MOST_RIVALS && (rival = next_rival(s, step)) >= 0; round++) {
        const ci_step *offer = s->plan->offers[rival];
        const double alone = offer->cost;
        set_cost(s, rival, offer == step ? alone : least - UNDERCUT);
        if (offer == step)
            continue;
        CI_TRY(ci_plan_choose(s->plan));
        CI_TRY(s->time_chain(s->argument, &microseconds));
        if (microseconds >= CLEAR_GAIN * s->best) {
            set_cost(s, rival, alone);
            continue;
        }
        s->best = microseconds;
        least = offer->cost;
        CI_TRY(ci_timings_add(s->timings, s->keys[rival], least, offer));
    }
    for (int rival; (rival = next_rival(s, step)) >= 0;)
        set_cost(s, rival, s->plan->offers[rival]->cost);
    return ci_plan_choose(s->plan);
}

/* Neighbours can suit each other in ways that no single change reaches. So the variants that the estimates would choose
 * are tried first, all at once. */
static cinfer_status try_estimated(search *s) {
    ci_step *const *offers = s->plan->offers;
    const int count = s->plan->offer_count;
    double microseconds;
    for (int i = 0; i < count; i++)
        s->alone[i] = offers[i]->cost;
    for (int i = 0; i < count; i++) {
        double least = s->alone[i];
        for (int j = 0; offers[i]->is_estimated_best && j < count; j++)
            least = are_rivals(offers[i], offers[j]) ? fmin(least, s->alone[j]) : least;
        if (least < s->alone[i])
            set_cost(s, i, fmax(least - UNDERCUT, 0));
    }
    CI_TRY(ci_plan_choose(s->plan));
    CI_TRY(s->time_chain(s->argument, &microseconds));
    const bool wins = microseconds < CLEAR_GAIN * s->best;
    s->best = wins ? microseconds : s->best;
    for (int i = 0; i < count; i++) {
        if (wins && s->tried[i] && offers[i]->is_estimated_best)
            CI_TRY(ci_timings_add(s->timings, s->keys[i], offers[i]->cost, offers[i]));
        offers[i]->cost = wins ? offers[i]->cost : s->alone[i];
        s->tried[i] = false;
    }
    return ci_plan_choose(s->plan);
}

static cinfer_status refine(search *s) {
    ci_plan *plan = s->plan;
    uint64_t plan_key = CI_HASH_SEED; /* the same whether or not the vendors' libraries were asked */
    for (int i = 0; i < plan->offer_count; i++) {
        s->keys[i] = ci_timing_key(plan->offers[i]);
        if (plan->offers[i]->impl->backend == CI_NATIVE && plan->offers[i]->node->type->flops)
            plan_key = ci_hash(plan_key, &s->keys[i], sizeof *s->keys);
    }
    for (int i = 0; i < plan->offer_count; i++) {
        s->keys[i] = ci_hash(plan_key, &s->keys[i], sizeof *s->keys);
        ci_timings_find(s->timings, s->keys[i], &plan->offers[i]->cost);
    }
    CI_TRY(ci_plan_choose(plan));
    double total = 0;
    for (int i = 0; i < plan->step_count; i++)
        total += plan->steps[i]->cost;
    if (!s->time_chain || total > LONGEST_CHAIN || ci_timings_find(s->timings, plan_key, &s->best))
        return CINFER_OK;

    CI_TRY(s->time_chain(s->argument, &s->best));
    CI_TRY(try_estimated(s));
    for (int i = 0; i < plan->step_count; i++)
        CI_TRY(challenge(s, plan->steps[i]));
    for (int i = 0; i < plan->offer_count; i++) /* choosing has released the steps */
        ci_constants_drop(plan->offers[i]);
    return ci_timings_add(s->timings, plan_key, s->best, plan->steps[0]);
}

cinfer_status ci_refine_chain(ci_plan *plan, ci_timings *timings, ci_chain_timer time_chain, void *argument) {
    const size_t count = (size_t)plan->offer_count;
    search s = {plan,
                timings,
                time_chain,
                argument,
                calloc(count, sizeof *s.keys),
                calloc(count, sizeof *s.alone),
                calloc(count, sizeof *s.tried)};
    const cinfer_status status = s.keys && s.alone && s.tried ? refine(&s) : ci_no_memory();
    free(s.keys);
    free(s.alone);
    free(s.tried);
    return status;
}
