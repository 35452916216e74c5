#include "kernels/reduce/reduce.h"

/* Neighbouring lines advance together, so that a cache line of a channels-last tensor is read once. */
enum { LINES = 16 };

typedef struct {
    const ci_reduction *job;
    ci_walk kept, reduced;
} walked_reduction;

static inline void accumulate(const walked_reduction *w, ci_reducer f, const ci_run *lines, const float *centres,
                              double *totals) {
    const int64_t across = w->kept.strides[0][0], along = w->reduced.strides[0][0];
    for (int64_t position = 0; position < w->reduced.count; position += w->reduced.dims[0]) {
        const ci_run run = ci_walk_run(&w->reduced, position, INT64_MAX);
        const float *x = ci_element_at(w->job->input, lines->offsets[0] + run.offsets[0]);
        for (int64_t j = 0; j < run.count; j++)
            for (int64_t i = 0; i < lines->count; i++)
                totals[i] = ci_reduce_combine(f, totals[i], ci_reduce_term(f, x[j * along + i * across] - centres[i]));
    }
}

static void reduce_lines(const void *argument, const ci_run *lines) {
    const walked_reduction *w = argument;
    const ci_reduction *job = w->job;
    const int64_t *across = w->kept.strides[0];
    float centres[LINES];
    double totals[LINES];
    for (int64_t i = 0; i < lines->count; i++) {
        centres[i] = job->centre ? *(const float *)ci_element_at(job->centre, lines->offsets[2] + i * across[2]) : 0;
        totals[i] = ci_reduce_start(job->function);
    }
    if (job->function <= CI_MEAN) /* a constant function gives the commonest case a loop without branches */
        accumulate(w, CI_SUM, lines, centres, totals);
    else
        accumulate(w, job->function, lines, centres, totals);
    float *y = ci_element_at(job->output, lines->offsets[1]);
    for (int64_t i = 0; i < lines->count; i++)
        y[i * across[1]] = ci_reduce_finish(job->function, totals[i], (double)w->reduced.count);
}

cinfer_status ci_reduction_on_cpu(ci_step *step, const ci_reduction *job) {
    const ci_tensor *const tensors[CI_MAX_WALKED] = {job->input, job->output, job->centre};
    const walked_reduction w = {job, ci_walk_of(tensors, ~job->axes), ci_walk_of(tensors, job->axes)};
    ci_walk_in_parallel(step, &w.kept, LINES, w.reduced.count, reduce_lines, &w);
    return CINFER_OK;
}

size_t ci_reduction_parts(const ci_step *step, const ci_reduction *job, ci_tensor *parts, int *axis) {
    /* A block takes about LINES lines at the least, and has this many elements in flight. */
    const int64_t in_flight = 16384, lines = ci_shape_count(&job->output->shape);
    const int64_t rounds = ci_shape_count(&job->input->shape) / lines * ci_min(lines, LINES) / in_flight;
    const int64_t count = ci_min(rounds, 4 * step->context->device.multiprocessors / ci_ceil_div(lines, LINES));
    if (count < 4) /* not worth a second kernel */
        return 0;
    *axis = __builtin_ctz(job->axes);
    *parts = (ci_tensor){CI_F32, job->output->shape, .data = step->scratch};
    parts->shape.dims[*axis] = count;
    ci_tensor_pack(parts, ci_order_of(job->input), 4);
    return (size_t)ci_round_up(ci_tensor_span(parts) * (int64_t)sizeof(float), 256);
}

size_t ci_reduction_scratch(const ci_step *step, const ci_reduction *job) {
    ci_tensor parts;
    int axis;
    return ci_reduction_parts(step, job, &parts, &axis);
}
