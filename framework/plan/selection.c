/* Chooses offers that cover each computed node once, at the least cost. It walks the nodes in order and keeps, for
 * each set of later nodes that the offers taken so far already cover, the cheapest way to get there. A way whose latest
 * offer gives a norm's moments is kept beside one that doesn't. */
#include "plan/passes.h"

#include <stdlib.h>

/* Outweighs any time, so that a backend chosen for all layers serves as many of them as it can. */
#define OFF_BACKEND_COST 1e9

enum { BEAM = 16 };

typedef unsigned __int128 node_set; /* bit i is the node i places ahead; CI_FUSION_REACH keeps offers within it */

typedef struct route {
    node_set covered;
    double cost;
    ci_step *taken; /* the offer that starts at the node just passed, if any */
    const struct route *before;
    ci_step *giver; /* the latest offer, if it gives moments */
} route;

typedef struct {
    route routes[BEAM];
    int route_count;
    int first_offer; /* that starts at this node, counting from 1; `next_offer` links the rest */
} station;

static int first_computed(const ci_step *step) {
    int first = step->node->index;
    for (int i = 0; i < step->node_count; i++)
        if (!step->nodes[i]->is_view && step->nodes[i]->index < first)
            first = step->nodes[i]->index;
    return first;
}

static const ci_node *moments_on(const route *way) { return way->giver ? way->giver->gives_moments : NULL; }

static void arrive(station *at, route arrival) {
    route *rival = NULL;
    for (int i = 0; i < at->route_count && !rival; i++)
        if (at->routes[i].covered == arrival.covered && moments_on(&at->routes[i]) == moments_on(&arrival))
            rival = &at->routes[i];
    if (!rival && at->route_count < BEAM) {
        at->routes[at->route_count++] = arrival;
        return;
    }
    if (!rival) { /* the route that is committed furthest ahead gives way */
        rival = at->routes;
        for (int i = 1; i < BEAM; i++)
            if (at->routes[i].covered > rival->covered)
                rival = &at->routes[i];
    }
    if (arrival.covered < rival->covered || (arrival.covered == rival->covered && arrival.cost < rival->cost))
        *rival = arrival;
}

static void take(ci_step *offer, int index, const route *from, station *next) {
    node_set covered = 0;
    double cost = from->cost + offer->cost;
    for (int i = 0; i < offer->node_count; i++) {
        const ci_node *node = offer->nodes[i];
        if (node->is_view)
            continue;
        covered |= (node_set)1 << (node->index - index);
        if (node->backend != CI_AUTO && node->backend != offer->impl->backend)
            cost += OFF_BACKEND_COST;
    }
    if (!(covered & from->covered) && (!offer->needs_moments || offer->needs_moments == moments_on(from)))
        arrive(next, (route){(covered | from->covered) >> 1, cost, offer, from, offer->gives_moments ? offer : NULL});
}

static int by_position(const void *a, const void *b) {
    const ci_step *x = *(ci_step *const *)a, *y = *(ci_step *const *)b;
    return x->node->is_fixed != y->node->is_fixed ? y->node->is_fixed - x->node->is_fixed : x->position - y->position;
}

/* Gives the node that no route gets past, or -1. */
static int walk(ci_plan *plan, station *stations, int *next_offer) {
    for (int i = plan->offer_count; i > 0; i--) {
        station *start = &stations[first_computed(plan->offers[i - 1])];
        next_offer[i] = start->first_offer;
        start->first_offer = i;
    }
    stations[0].route_count = 1;
    for (int i = 0; i < plan->node_count; i++) {
        for (const route *from = stations[i].routes; from < stations[i].routes + stations[i].route_count; from++) {
            if (from->covered & 1 || !ci_is_computed(plan->nodes[i]))
                arrive(&stations[i + 1], (route){from->covered >> 1, from->cost, NULL, from, from->giver});
            else
                for (int offer = stations[i].first_offer; offer; offer = next_offer[offer])
                    take(plan->offers[offer - 1], i, from, &stations[i + 1]);
        }
        if (!stations[i + 1].route_count)
            return i;
    }
    int count = 0;
    for (const route *at = stations[plan->node_count].routes; at; at = at->before)
        if (at->taken) {
            at->taken->position = ci_first_written(at->taken);
            at->taken->giver = at->taken->needs_moments ? at->before->giver : NULL;
            plan->setup[count++] = at->taken;
            plan->setup_count += at->taken->node->is_fixed;
        }
    qsort(plan->setup, (size_t)count, sizeof(ci_step *), by_position);
    plan->steps = plan->setup + plan->setup_count;
    plan->step_count = count - plan->setup_count;
    for (int i = 0; i < plan->step_count; i++)
        plan->steps[i]->position = i;
    return -1;
}

cinfer_status ci_find_cover(ci_plan *plan, int *stuck) {
    station *stations = calloc((size_t)plan->node_count + 1, sizeof *stations);
    int *next_offer = calloc((size_t)plan->offer_count + 1, sizeof *next_offer);
    plan->setup_count = plan->step_count = 0;
    const cinfer_status status = stations && next_offer ? CINFER_OK : ci_no_memory();
    *stuck = status ? -1 : walk(plan, stations, next_offer);
    free(stations);
    free(next_offer);
    return status;
}

cinfer_status ci_pass_selection(ci_plan *plan) {
    int stuck;
    CI_TRY(ci_find_cover(plan, &stuck));
    return stuck < 0 ? CINFER_OK
                     : ci_blame(plan->nodes[stuck],
                                ci_fail(CINFER_ERROR_UNSUPPORTED,
                                        "its backend can't be met together with those of its neighbours"));
}
