/* The planner puts a copy wherever a tensor must change its strides or element type, and at each port. */
#include "kernels/elementwise/elementwise.h"
#include "kernels/typed/typed.h"

extern const ci_impl ci_copy_tiled_cpu, ci_copy_cuda;

typedef struct {
    const ci_tensor *to, *from;
    ci_walk walk;
} copying;

static void copy_run(const void *argument, const ci_run *run) {
    const copying *c = argument;
    const int64_t *strides = c->walk.strides[0];
    const bool floats = c->to->dtype == CI_F32 && c->from->dtype == CI_F32;
    float *to = ci_element_at(c->to, run->offsets[0]);
    const float *from = ci_element_at(c->from, run->offsets[1]);
    for (int64_t i = 0; floats && i < run->count; i++)
        to[i * strides[0]] = from[i * strides[1]];
    for (int64_t i = 0; !floats && i < run->count; i++) {
        float value;
        ci_to_floats(&value, ci_element_at(c->from, run->offsets[1] + i * strides[1]), c->from->dtype, 1);
        ci_from_floats(ci_element_at(c->to, run->offsets[0] + i * strides[0]), c->to->dtype, &value, 1);
    }
}

static cinfer_status run(ci_step *step) {
    if (!ci_has_only_floats(step->node))
        return ci_compute_typed(step, CI_CONVERT);
    copying c = {&step->node->tensor, ci_input_of(step->node, 0)};
    c.walk = ci_walk_of((const ci_tensor *[CI_MAX_WALKED]){c.to, c.from}, CI_ALL_AXES);
    ci_walk_in_parallel(step, &c.walk, 4096, 1, copy_run, &c);
    return CINFER_OK;
}

static const ci_impl plain = {.name = "copy_cpu", .backend = CI_CPU, .run = run};
static const ci_impl *const impls[] = {&plain, &ci_copy_tiled_cpu,
                                       CI_IF_CUDA(&ci_copy_cuda, &ci_elementwise_program) NULL};

const ci_layer_type ci_copy_type = {
    .name = "copy",
    .help = "Its input, unchanged.",
    .min_inputs = 1,
    .max_inputs = 1,
    .shape = ci_same_shape,
    .dtype = ci_keeps_whole,
    .layout = CI_LAYOUT_FOLLOW,
    .scores = ci_keeps_scores,
    .impls = impls,
};
