/* A net: a model on one device, with a plan for each shape that it has met. */
#pragma once

#include "plan/plan.h"

#include <pthread.h>

CI_C_BEGIN

#define CI_MAX_PLANS 16

/* Page-locked memory, and as much on the GPU to copy it to. */
typedef struct {
    ci_buffer pinned, on_gpu;
} ci_mirror;

typedef struct {
    ci_plan *plan;
    struct ci_gpu_graph *graph; /* NULL on the CPU, and for a plan that can't be captured */
    cinfer_tensor *ports;       /* the inputs and then the outputs that it was planned for */
} ci_ready_plan;

/* Nets that share one of these have their blocking runs on the GPU one after another. Side by side they would all end
 * at once, and the GPU would then idle while their threads all do the host's part. */
typedef struct {
    pthread_mutex_t lock;
    void *latest_run; /* of the net that ran last */
} ci_turns;

struct cinfer_net {
    cinfer_model *model;
    cinfer_options *options;
    ci_context context;    /* between calls its stream is own_stream */
    void *own_stream;      /* carries blocking runs */
    void *planning_stream; /* unlike own_stream, it doesn't wait for the default stream */
    void *latest_run;      /* a mark after the latest run that was asynchronous, or took a turn */
    ci_turns *turns;       /* or NULL */
    char *notice, *report;
    int output_count;
    ci_ready_plan plans[CI_MAX_PLANS]; /* the most recently used first */
    int plan_count;
    ci_fault fault;    /* on the CPU */
    ci_buffer arena;   /* shared by the plans */
    ci_buffer staging; /* device copies of the caller's host tensors */
};

/* Brackets work on the net's device; a net on the CPU passes straight through. They nest. */
cinfer_status ci_net_enter(const cinfer_net *net, int *previous);
void ci_net_leave(const cinfer_net *net, int previous);

/* The plan for such tensors, made and prepared if it is new. `outputs` may be NULL, for the default formats. */
cinfer_status ci_net_plan(cinfer_net *net, const cinfer_tensor *inputs, int input_count, const cinfer_tensor *outputs,
                          int output_count, ci_ready_plan **ready);
void ci_net_drop_plans(cinfer_net *net);
/* Where port number `port`, counting inputs and then outputs, has room in `staging`. */
size_t ci_staging_offset(const ci_plan *plan, int port);
/* Points a port at memory on the net's device. */
cinfer_status ci_point_port(ci_ready_plan *ready, ci_node *port, void *data);
/* As cinfer_net_run. On a GPU, `follow` enqueues more work behind the run, and one wait serves both. */
cinfer_status ci_net_run_before(cinfer_net *net, const cinfer_tensor *inputs, int input_count,
                                const cinfer_tensor *outputs, int output_count, cinfer_status (*follow)(void *),
                                void *argument);
/* Enqueues one run on the context's stream. */
cinfer_status ci_enqueue(void *ready_plan);
/* After a run that set context.overflow: fails with the first layer whose result is not finite, unless an input
 * isn't either. */
cinfer_status ci_explain_overflow(ci_plan *plan);
/* Sets net->report. `microseconds`, one for each step, may be NULL. */
cinfer_status ci_report_plan(cinfer_net *net, const ci_plan *plan, const double *microseconds);

/* Likewise. Pinning is slow, so these grow with room to spare. */
cinfer_status ci_pinned_reserve(ci_buffer *pinned, size_t bytes);
void ci_pinned_free(ci_buffer *pinned);
cinfer_status ci_mirror_reserve(const ci_device *device, ci_mirror *mirror, size_t bytes);
void ci_mirror_free(const ci_device *device, ci_mirror *mirror);

CI_C_END
