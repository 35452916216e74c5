#include "kernels/cpu/kernels.h"
#include "layer_norm/layer_norm.h"

enum { ITEM_FLOATS = 4096, WORK_A_FLOAT = 8 };

typedef struct {
    ci_layer_norm_task task;
    int64_t items;
    const float *weight, *bias;
} state;

static void normalize(void *argument, int64_t item, int thread) {
    (void)thread;
    const ci_step *step = argument;
    const state *s = step->state;
    const ci_layer_norm_task *t = &s->task;
    const float *input = step->node->inputs[0]->tensor.data;
    float *output = step->node->tensor.data;
    const int64_t end = ci_cut(t->groups, s->items, item + 1);
    for (int64_t group = ci_cut(t->groups, s->items, item); group < end; group++)
        ci_kernels_of(step)->normalize(output + group * t->rows * t->output_pitch,
                                       input + group * t->rows * t->input_pitch, t->rows * t->columns, s->weight,
                                       s->bias, t->eps);
}

static void propose(ci_step *step) {
    const ci_layer_norm_task t = ci_layer_norm_task_of(step->node);
    if (t.rows == 1 || (t.input_pitch == t.columns && t.output_pitch == t.columns))
        ci_offer_kernels(step, 0.8, 1, NULL);
    else
        ci_decline(step, "the normalised values are not adjacent");
}

static cinfer_status prepare(ci_step *step) {
    state *s = step->state;
    s->task = ci_layer_norm_task_of(step->node);
    s->items = ci_min(s->task.groups, ci_ceil_div(ci_shape_count(&step->node->tensor.shape), ITEM_FLOATS));
    return ci_layer_norm_affine(step, step->node, &s->weight, &s->bias);
}

static cinfer_status run(ci_step *step) {
    const state *s = step->state;
    ci_spread(step, (double)ci_shape_count(&step->node->tensor.shape) * WORK_A_FLOAT, s->items, normalize, step);
    return CINFER_OK;
}

const ci_impl ci_layer_norm_vector = {"layer_norm_vector", CI_CPU, sizeof(state), propose, prepare, run};
