/* Copies that change the innermost axis, such as an image going to channels-last. They move narrow tiles that span the
 * output's two innermost axes, so that both sides use whole cache lines. */
#include "common/walk.h"

#include <string.h>

enum { TILE_FLOATS = 4096, LEAST_TILE_SIDE = 16 };

typedef struct {
    const ci_tensor *to, *from;
    ci_walk whole, outer; /* the second lacks the first's innermost axis */
} copying;

static copying copying_of(const ci_node *node) {
    copying c = {&node->tensor, ci_input_of(node, 0)};
    c.whole = ci_walk_of((const ci_tensor *[CI_MAX_WALKED]){c.to, c.from}, CI_ALL_AXES);
    c.outer = (ci_walk){c.whole.rank - 1, c.whole.count / c.whole.dims[0]};
    memcpy(c.outer.dims, c.whole.dims + 1, (size_t)c.outer.rank * sizeof c.outer.dims[0]);
    memcpy(c.outer.strides, c.whole.strides + 1, (size_t)c.outer.rank * sizeof c.outer.strides[0]);
    return c;
}

static void copy_tile(const void *argument, const ci_run *run) {
    const copying *c = argument;
    const int64_t *inner = c->whole.strides[0], *outer = c->outer.strides[0];
    for (int64_t j = 0; j < c->whole.dims[0]; j++) {
        float *to = (float *)c->to->data + run->offsets[0] + j * inner[0];
        const float *from = (const float *)c->from->data + run->offsets[1] + j * inner[1];
        for (int64_t i = 0; i < run->count; i++)
            to[i * outer[0]] = from[i * outer[1]];
    }
}

static void propose(ci_step *step) {
    const copying c = copying_of(step->node);
    if (c.to->dtype == CI_F32 && c.from->dtype == CI_F32 && c.outer.rank && c.whole.strides[0][1] > 1)
        ci_offer(step, ci_roofline(step, 0.8, 1));
}

static cinfer_status run(ci_step *step) {
    const copying c = copying_of(step->node);
    const int64_t side = ci_max(TILE_FLOATS / c.whole.dims[0], LEAST_TILE_SIDE);
    ci_walk_in_parallel(step, &c.outer, side, c.whole.dims[0], copy_tile, &c);
    return CINFER_OK;
}

const ci_impl ci_copy_tiled_cpu = {.name = "copy_tiled_cpu", .backend = CI_CPU, .propose = propose, .run = run};
