#include "cumsum/cumsum.h"

static const ci_attr attrs[] = {{"axis", CI_ATTR_INT, 0, "-1", -CI_MAX_RANK, CI_MAX_RANK - 1, "The axis to sum along."},
                                {0}};

static cinfer_status shape(ci_node *node) {
    CI_TRY(ci_need_axis(node, *(const int *)node->attrs));
    return ci_same_shape(node);
}

static ci_dtype dtype(const ci_node *node, int input) {
    const ci_dtype given = ci_type_as_given(node, 0);
    return input != CI_RESULT ? given : ci_is_whole(given) ? CI_I64 : ci_precision_dtypes[node->precision];
}

typedef struct {
    const ci_running_sum *job;
    const ci_walk *lines;
} walked_job;

static void sum_run(const void *argument, const ci_run *run) {
    const walked_job *w = argument;
    const int64_t *strides = w->lines->strides[0];
    for (int64_t i = 0; i < run->count; i++)
        ci_sum_line(w->job, run->offsets[0] + i * strides[0], run->offsets[1] + i * strides[1]);
}

static cinfer_status ci_cumsum_on_cpu(ci_step *step, const ci_running_sum *job, const ci_walk *lines) {
    ci_walk_in_parallel(step, lines, 16, job->size, sum_run, &(walked_job){job, lines});
    return CINFER_OK;
}

static cinfer_status run(ci_step *step) {
    const ci_tensor *out = &step->node->tensor, *in = ci_input_of(step->node, 0);
    const int axis = ci_axis_of(step->node, *(const int *)step->node->attrs);
    const ci_running_sum job = {ci_elements_of(out), ci_elements_of(in), in->shape.dims[axis], out->strides[axis],
                                in->strides[axis]};
    const ci_walk lines = ci_walk_of((const ci_tensor *[CI_MAX_WALKED]){out, in}, ~(1u << axis));
    return CI_ON_DEVICE(ci_cumsum, step, &job, &lines);
}

static const ci_impl *const impls[] = {CI_CPU_AND_CUDA("cumsum", .run = run) NULL};

const ci_layer_type ci_cumsum_type = {
    .name = "cumsum",
    .help = "The running sum along an axis. That of integers or booleans is int64.",
    .min_inputs = 1,
    .max_inputs = 1,
    .attrs = attrs,
    .attrs_size = sizeof(int),
    .shape = shape,
    .dtype = dtype,
    .impls = impls,
};
