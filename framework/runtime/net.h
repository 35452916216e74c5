/* A net: a model on one device, with a plan for each shape that it has met. */
#pragma once

#include "plan/plan.h"

CI_C_BEGIN

#define CI_MAX_PLANS 16

/* Memory on the net's device that only grows. */
typedef struct {
    void *data;
    size_t bytes;
} ci_buffer;

typedef struct {
    ci_plan *plan;
    struct ci_gpu_graph *graph; /* NULL on the CPU, and for a plan that can't be captured */
    cinfer_tensor *ports;       /* the inputs and then the outputs that it was planned for */
} ci_ready_plan;

struct cinfer_net {
    cinfer_model *model;
    cinfer_options *options;
    ci_context context;    /* between calls its stream is own_stream */
    void *own_stream;      /* carries blocking runs */
    void *capture_stream;
    char *notice, *report;
    int output_count;
    ci_ready_plan plans[CI_MAX_PLANS]; /* the most recently used first */
    int plan_count;
    ci_buffer arena;   /* shared by the plans */
    ci_buffer staging; /* device copies of the caller's host tensors */
};

/* Brackets work on the net's device; a net on the CPU passes straight through. They nest. */
cinfer_status ci_net_enter(const cinfer_net *net, int *previous);
void ci_net_leave(const cinfer_net *net, int previous);

/* Makes room for `bytes`. Growing waits for the device and loses the contents; on failure the buffer is empty. */
cinfer_status ci_buffer_reserve(const ci_device *device, ci_buffer *buffer, size_t bytes);
void ci_buffer_free(const ci_device *device, ci_buffer *buffer);

CI_C_END
