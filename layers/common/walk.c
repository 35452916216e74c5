#include "common/walk.h"

#include "core/threads.h"

#include <string.h>

/* Elements that are worth handing to another thread. */
enum { TASK_ELEMENTS = 16384 };

/* Axes are matched from the last, as in broadcasting. */
static int64_t stride_from_end(const ci_tensor *tensor, int from_end) {
    const int axis = tensor ? tensor->shape.rank - from_end : -1;
    return axis < 0 || tensor->shape.dims[axis] == 1 ? 0 : tensor->strides[axis];
}

static void add_outer_axis(ci_walk *walk, int64_t size, const int64_t strides[CI_MAX_WALKED]) {
    const int last = walk->rank - 1;
    bool continues = last >= 0;
    for (int t = 0; continues && t < CI_MAX_WALKED; t++)
        continues = strides[t] == walk->strides[last][t] * walk->dims[last];
    walk->count *= size;
    if (continues) {
        walk->dims[last] *= size;
    } else {
        memcpy(walk->strides[walk->rank], strides, sizeof walk->strides[0]);
        walk->dims[walk->rank++] = size;
    }
}

ci_walk ci_walk_of(const ci_tensor *const tensors[CI_MAX_WALKED], unsigned axes) {
    const ci_shape *shape = &tensors[0]->shape;
    const ci_order order = ci_order_of(tensors[0]);
    ci_walk walk = {.count = 1, .dims = {1}};
    for (int i = shape->rank - 1; i >= 0; i--) {
        const int axis = order.axes[i];
        if (shape->dims[axis] == 1 || !(axes >> axis & 1))
            continue;
        int64_t strides[CI_MAX_WALKED];
        for (int t = 0; t < CI_MAX_WALKED; t++)
            strides[t] = stride_from_end(tensors[t], shape->rank - axis);
        add_outer_axis(&walk, shape->dims[axis], strides);
    }
    walk.rank = walk.rank ? walk.rank : 1;
    return walk;
}

ci_run ci_walk_run(const ci_walk *walk, int64_t position, int64_t most) {
    ci_run run = {ci_min(most, walk->dims[0] - position % walk->dims[0])};
    for (int axis = 0; position; axis++) {
        const int64_t index = position % walk->dims[axis];
        position /= walk->dims[axis];
        for (int t = 0; t < CI_MAX_WALKED; t++)
            run.offsets[t] += index * walk->strides[axis][t];
    }
    return run;
}

typedef struct {
    const ci_walk *walk;
    int64_t most, share;
    void (*visit)(const void *argument, const ci_run *run);
    const void *argument;
} shared_walk;

static void visit_share(void *argument, int64_t item, int thread) {
    (void)thread;
    const shared_walk *job = argument;
    const int64_t end = ci_min((item + 1) * job->share, job->walk->count);
    for (int64_t position = item * job->share; position < end;) {
        const ci_run run = ci_walk_run(job->walk, position, ci_min(job->most, end - position));
        job->visit(job->argument, &run);
        position += run.count;
    }
}

void ci_walk_in_parallel(const ci_step *step, const ci_walk *walk, int64_t most, int64_t work,
                         void (*visit)(const void *argument, const ci_run *run), const void *argument) {
    shared_walk job = {walk, most, ci_round_up(ci_ceil_div(TASK_ELEMENTS, work), most), visit, argument};
    ci_parallel(step->context->threads, ci_ceil_div(walk->count, job.share), visit_share, &job);
}
