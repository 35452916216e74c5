/* The passes of planning, in their order. */
#pragma once

#include "plan/plan.h"

/* Makes a node, with its shape, for each input and each layer that an output needs. plan->outputs gets those layers. */
cinfer_status ci_pass_shapes(ci_plan *plan, const cinfer_tensor *inputs);
/* Gives each node the precision and backend that the user chose for it. */
void ci_pass_choices(ci_plan *plan);
/* Narrows the layers before a slice to the part that it takes. */
cinfer_status ci_pass_slices(ci_plan *plan);
/* Marks the nodes that don't depend on the inputs' values, and puts them first, so that they keep no others apart. */
cinfer_status ci_pass_fixed(ci_plan *plan);
/* Gives each node its element type, strides and owner, and adds the copies, among them those from and to ports. */
cinfer_status ci_pass_layout(ci_plan *plan, const cinfer_tensor *inputs, const cinfer_tensor *outputs);
/* Asks the implementations for their offers, fused ones included. */
cinfer_status ci_pass_offers(ci_plan *plan);
/* Fills plan->setup and plan->steps. */
cinfer_status ci_pass_selection(ci_plan *plan);
/* The same, but where the offers hold no cover it names the node that it can't get past. Otherwise `stuck` is -1. */
cinfer_status ci_find_cover(ci_plan *plan, int *stuck);
/* Fills plan->places and plan->kept_places. */
cinfer_status ci_pass_memory(ci_plan *plan);

/* Does every layer that the options name exist? */
bool ci_has_weights_for(const cinfer_model *model, ci_precision precision);
cinfer_status ci_check_choices(const cinfer_model *model, const cinfer_options *options);
/* The precision of the layers that have none of their own. */
ci_precision ci_net_precision(const ci_plan *plan);

/* A place in the storage of a channel concat, or none. */
typedef struct {
    ci_node *concat;
    int64_t channel;
} ci_home;
/* Fills a zeroed home for each node. Channels must start on a multiple of what `alignment` gives for the concat. */
void ci_find_homes(const ci_plan *plan, ci_home *homes, int (*alignment)(const ci_plan *, const ci_node *));

/* Lists each node's readers anew. */
cinfer_status ci_link_readers(ci_plan *plan);
/* Does a step have to compute it? */
static inline bool ci_is_computed(const ci_node *node) {
    return node->type->impls && !node->is_view && node->type->layout != CI_LAYOUT_WEIGHT;
}
/* Room for an owner's tensor, in whole units of the arena's alignment. */
size_t ci_storage_bytes(const ci_node *owner);
/* The index of the first node that the step writes: steps run in that order. */
int ci_first_written(const ci_step *step);
/* Puts the model and the node's layer before this thread's message, and gives `status`. */
cinfer_status ci_blame(const ci_node *node, cinfer_status status);
