/* A plan: the steps that run a model at one set of input shapes. Each pass has its own file. */
#pragma once

#include "core/buffer.h"
#include "core/options.h"
#include "core/step.h"

CI_C_BEGIN

/* The place of what needs no storage in the arena. */
#define CI_NOWHERE SIZE_MAX

typedef struct ci_plan {
    ci_pool pool;
    const cinfer_model *model;
    const cinfer_options *options;
    ci_context *context;

    ci_node **nodes;             /* each after its inputs */
    ci_node **inputs, **outputs; /* the ports; the outputs follow the inputs in one array */
    int node_count, input_count, output_count;

    ci_step **offers; /* every step that an implementation offered */
    int offer_count;
    /* The chosen ones in running order, in one array: those of fixed nodes, which run once, and those of each run. */
    ci_step **setup, **steps;
    int setup_count, step_count;

    size_t *places; /* where storage starts in the arena: for owners by index, then for the steps' scratch */
    size_t arena_bytes;
    /* The fixed tensors that runs read lie in the plan's own memory, since other plans share the arena. */
    size_t *kept_places, kept_bytes;
    ci_buffer kept;
    ci_step constants; /* holds the tensors of constant layers */
    int prepared;      /* how many steps, from `setup` on, `prepare` has been called on */
} ci_plan;

/* Runs the passes from shapes to offers. Of `inputs` it reads all but `data` and `memory`; of `outputs`, which has
 * one entry for each of the net's outputs, only `dtype` and `layout`. The first three arguments outlive the plan. */
cinfer_status ci_plan_create(const cinfer_model *model, const cinfer_options *options, ci_context *context,
                             const cinfer_tensor *inputs, const cinfer_tensor *outputs, ci_plan **plan);
/* Replaces the offers' estimated costs with measured ones. `time_chain` prepares the plan as it is chosen, and times a
 * whole run. */
typedef cinfer_status (*ci_chain_timer)(void *argument, double *microseconds);
cinfer_status ci_plan_tune(ci_plan *plan, ci_chain_timer time_chain, void *argument);
/* Replaces those that an earlier tuning measured, and measures nothing. */
cinfer_status ci_plan_recall(ci_plan *plan);
/* Chooses the offers that cover every node at the least cost, and places their tensors in an arena. It may be called
 * again with other costs. */
cinfer_status ci_plan_choose(ci_plan *plan);
/* Points the tensors into `arena`, of arena_bytes aligned to 256, prepares the steps, and runs the setup. */
cinfer_status ci_plan_prepare(ci_plan *plan, void *arena);
/* Calls each step's `run`, once the ports have their `data`. */
cinfer_status ci_plan_run(ci_plan *plan);
/* The microseconds that one prepared step takes on a GPU, repeated back to back. */
cinfer_status ci_step_time(ci_step *step, double *microseconds);
void ci_plan_free(ci_plan *plan);

CI_C_END
