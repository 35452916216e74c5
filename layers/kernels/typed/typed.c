#include "kernels/typed/typed.h"

typedef struct {
    const ci_typed *job;
    const ci_walk *walk;
} walked_job;

static void compute_run(const void *argument, const ci_run *run) {
    const walked_job *w = argument;
    const ci_typed job = *w->job; /* a copy, which no store can change */
    for (int64_t i = 0; i < run->count; i++) {
        int64_t at[CI_MAX_WALKED];
        for (int t = 0; t < CI_MAX_WALKED; t++)
            at[t] = run->offsets[t] + i * w->walk->strides[0][t];
        ci_compute_at(&job, at);
    }
}

static cinfer_status ci_typed_on_cpu(ci_step *step, const ci_typed *job, const ci_walk *walk) {
    ci_walk_in_parallel(step, walk, 4096, 1, compute_run, &(walked_job){job, walk});
    return CINFER_OK;
}

cinfer_status ci_run_typed(ci_step *step, ci_typed job, const ci_tensor *const tensors[CI_MAX_WALKED]) {
    for (int t = 0; t < CI_MAX_WALKED && tensors[t]; t++)
        job.tensors[t] = ci_elements_of(tensors[t]);
    job.bytes = (int)ci_dtype_size(job.tensors[0].dtype);
    job.node = step->node;
    job.fault = step->context->fault;
    const ci_walk walk = ci_walk_of(tensors, CI_ALL_AXES);
    return CI_ON_DEVICE(ci_typed, step, &job, &walk);
}

cinfer_status ci_compute_typed(ci_step *step, ci_typed_operation operation) {
    const ci_tensor *tensors[CI_MAX_WALKED] = {&step->node->tensor};
    for (int i = 0; i < step->node->input_count; i++)
        tensors[i + 1] = ci_input_of(step->node, i);
    return ci_run_typed(step, (ci_typed){operation}, tensors);
}
