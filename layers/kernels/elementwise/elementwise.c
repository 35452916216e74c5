#include "kernels/elementwise/elementwise.h"

#include "activation/functions.h"
#include "kernels/typed/typed.h"

enum { RUN = 512 };

typedef struct {
    const ci_elementwise *job;
    ci_walk walk;
} walked_job;

/* The run's elements of one input, side by side. */
static const float *gather(const walked_job *w, const ci_run *run, int input, float *buffer) {
    const float *from = ci_element_at(w->job->inputs[input], run->offsets[input + 1]);
    const int64_t stride = w->walk.strides[0][input + 1];
    if (stride == 1)
        return from;
    for (int64_t i = 0; i < run->count; i++)
        buffer[i] = from[i * stride];
    return buffer;
}

static inline void operate(ci_operation operation, int64_t count, float *restrict y, const float *const x[3]) {
    for (int64_t i = 0; i < count; i++)
        y[i] = ci_operate(operation, x[0][i], x[1][i], x[2][i]);
}

static void activate(ci_activation a, int64_t count, float *y) {
    if (a.function == CI_IDENTITY)
        return;
    if (a.function <= CI_CLIP)
        for (int64_t i = 0; i < count; i++)
            y[i] = ci_clamp(y[i], a.min, a.max);
    else
        for (int64_t i = 0; i < count; i++)
            y[i] = ci_apply_function(&a, y[i]);
}

static void compute_run(const void *argument, const ci_run *run) {
    const walked_job *w = argument;
    const ci_elementwise *job = w->job;
    float buffers[4][RUN];
    const float *x[3] = {gather(w, run, 0, buffers[0])};
    for (int i = 1; i < 3; i++)
        x[i] = job->inputs[i] ? gather(w, run, i, buffers[i]) : x[0];

    float *output = ci_element_at(job->output, run->offsets[0]);
    const int64_t stride = w->walk.strides[0][0];
    float *y = stride == 1 ? output : buffers[3];
    /* A constant operation lets the compiler vectorise the loop. */
    if (job->operation == CI_FIRST)
        operate(CI_FIRST, run->count, y, x);
    else if (job->operation == CI_ADD)
        operate(CI_ADD, run->count, y, x);
    else if (job->operation == CI_MUL)
        operate(CI_MUL, run->count, y, x);
    else if (job->operation == CI_MUL_ADD)
        operate(CI_MUL_ADD, run->count, y, x);
    else
        operate(job->operation, run->count, y, x);
    activate(job->activation, run->count, y);
    for (int64_t i = 0; stride != 1 && i < run->count; i++)
        output[i * stride] = y[i];
}

cinfer_status ci_elementwise_on_cpu(ci_step *step, const ci_elementwise *job) {
    const walked_job w = {job, ci_elementwise_walk(job)};
    ci_walk_in_parallel(step, &w.walk, RUN, 1, compute_run, &w);
    return CINFER_OK;
}

cinfer_status ci_move(ci_step *step, const ci_tensor *to, const ci_tensor *from) {
    if (!ci_is_float(to->dtype))
        return ci_run_typed(step, (ci_typed){CI_CONVERT}, (const ci_tensor *[CI_MAX_WALKED]){to, from});
    const ci_elementwise job = {CI_FIRST, {CI_IDENTITY}, to, {from}};
    return CI_ON_DEVICE(ci_elementwise, step, &job);
}

double ci_elementwise_share(const ci_step *step, const ci_node *node) {
    const ci_shape *shape = &node->tensor.shape;
    if (step->context->device.index < 0 || !shape->rank)
        return 0.8;
    const int from_end = shape->rank - ci_order_of(&node->tensor).axes[shape->rank - 1];
    bool has_vectors = shape->dims[shape->rank - from_end] > 2;
    for (int i = 0; i < node->input_count; i++) {
        const ci_tensor *input = ci_input_of(node, i);
        const int axis = input->shape.rank - from_end;
        has_vectors &= axis < 0 || input->shape.dims[axis] == 1 ||
                       (input->strides[axis] <= 1 && node->inputs[i]->offset % ci_dtype_lanes(input->dtype) == 0);
    }
    return has_vectors ? 0.8 : 0.2;
}

void ci_propose_with_activation(ci_step *step) {
    const double share = ci_elementwise_share(step, step->node);
    ci_offer(step, ci_roofline(step, share, 1));
    ci_node *next = ci_sole_reader(step->node);
    if (next && ci_node_is(next, "activation") && ci_cover(step, next))
        ci_offer(step, ci_roofline(step, share, 1));
}

cinfer_status ci_finish_elementwise(ci_step *step, ci_operation operation, const ci_tensor *second,
                                    const ci_tensor *third) {
    const ci_node *last = step->node_count > 1 ? ci_sole_reader(step->node) : step->node;
    ci_elementwise job = {operation, {CI_IDENTITY}, &last->tensor, {ci_input_of(step->node, 0), second, third}};
    if (last != step->node)
        job.activation = ci_activation_of(last);
    return CI_ON_DEVICE(ci_elementwise, step, &job);
}

ci_tensor ci_per_channel(const ci_tensor *like, const float *values, int64_t count) {
    ci_tensor tensor = {CI_F32, {count > 1 ? like->shape.rank - 1 : 0, {count}}, {1}, (void *)values};
    for (int i = 1; i < tensor.shape.rank; i++)
        tensor.shape.dims[i] = 1;
    return tensor;
}
