#include "kernels/reduce/reduce.h"
#include "kernels/elementwise/elementwise.h"

typedef struct {
    ci_reducer function;
    ci_ints axes;
    bool keep_dims;
} reduce;

/* In the order of ci_reducer. */
static const char *const functions[] = {"sum", "mean",       "max",     "min",         "prod", "l1",
                                        "l2",  "sum_square", "log_sum", "log_sum_exp", NULL};

static const ci_attr attrs[] = {
    {"function", CI_ATTR_CHOICE, offsetof(reduce, function), NULL, 0, 0, "`max` and `min` pass a NaN on.", functions},
    {"axes", CI_ATTR_INTS, offsetof(reduce, axes), "", -CI_MAX_RANK, CI_MAX_RANK - 1,
     "The axes to reduce; all if absent or empty."},
    {"keep_dims", CI_ATTR_BOOL, offsetof(reduce, keep_dims), "false", 0, 0, "Keep those axes, with size 1."},
    {0}};

static cinfer_status reduced_axes(const ci_node *node, unsigned *axes) {
    const reduce *r = node->attrs;
    *axes = CI_ALL_AXES;
    return r->axes.count ? ci_axis_set(node, &r->axes, axes) : CINFER_OK;
}

static cinfer_status shape(ci_node *node) {
    const reduce *r = node->attrs;
    const ci_shape *in = &ci_input_of(node, 0)->shape;
    unsigned axes;
    CI_TRY(reduced_axes(node, &axes));
    ci_shape out = {0};
    for (int axis = 0; axis < in->rank; axis++)
        if (!(axes >> axis & 1) || r->keep_dims)
            out.dims[out.rank++] = axes >> axis & 1 ? 1 : in->dims[axis];
    node->tensor.shape = out;
    return CINFER_OK;
}

ci_reducer ci_reduce_function(const ci_node *node, unsigned *axes) {
    (void)reduced_axes(node, axes); /* the shape rule has checked them */
    return ((const reduce *)node->attrs)->function;
}

bool ci_reduce_is_image_mean(const ci_node *node) {
    unsigned axes;
    return ci_node_is(node, "reduce") && ((const reduce *)node->attrs)->function == CI_MEAN &&
           ci_input_of(node, 0)->shape.rank == 4 && !reduced_axes(node, &axes) && axes == (1u << 2 | 1u << 3);
}

/* `output` becomes the node's tensor with the reduced axes kept. */
static ci_reduction job_of(const ci_node *node, ci_tensor *output) {
    const reduce *r = node->attrs;
    ci_reduction job = {.input = ci_input_of(node, 0), .output = output};
    job.function = ci_reduce_function(node, &job.axes);
    *output = node->tensor;
    output->shape = job.input->shape;
    for (int axis = 0, own = 0; axis < output->shape.rank; axis++) {
        if (job.axes >> axis & 1)
            output->shape.dims[axis] = 1;
        if (!(job.axes >> axis & 1) || r->keep_dims)
            output->strides[axis] = node->tensor.strides[own++];
    }
    return job;
}

static void propose(ci_step *step) {
    ci_tensor output;
    const ci_reduction job = job_of(step->node, &output);
    step->scratch_bytes = ci_reduction_scratch(step, &job);
    /* Results are stored one by one, which tells where lines are short. */
    const double line = (double)ci_shape_count(&job.input->shape) / (double)ci_shape_count(&output.shape);
    ci_offer(step, ci_roofline(step, fmin(0.1 + line / 24, 0.8), 1));
}

static cinfer_status run(ci_step *step) {
    ci_tensor output;
    const ci_reduction job = job_of(step->node, &output);
    return CI_ON_DEVICE(ci_reduction, step, &job);
}

static const ci_impl *const impls[] = {CI_ELEMENTWISE_IMPLS("reduce", .propose = propose, .run = run) NULL};

const ci_layer_type ci_reduce_type = {
    .name = "reduce",
    .help = "Combines the elements along some axes.",
    .min_inputs = 1,
    .max_inputs = 1,
    .attrs = attrs,
    .attrs_size = sizeof(reduce),
    .shape = shape,
    .impls = impls,
};
