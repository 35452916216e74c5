#include "common/common.h"
#include "core/threads.h"
#include "kernels/product/impls.h"

extern const ci_impl ci_dense_mlp;

typedef struct {
    int out_features;
} dense_attrs;

static const ci_attr attrs[] = {
    {"out_features", CI_ATTR_INT, offsetof(dense_attrs, out_features), NULL, 1, CI_MAX_SIDE, "The result's last size."},
    {0}};

static cinfer_status shape(ci_node *node) {
    CI_TRY(ci_need_rank(node, 1));
    const ci_shape *in = &ci_input_of(node, 0)->shape;
    const int64_t features = in->dims[in->rank - 1], out_features = ((const dense_attrs *)node->attrs)->out_features;
    if (features > CI_MAX_SIDE || ci_shape_count(in) / features > CI_MAX_PIXELS)
        return ci_bad_shape("its input is %s, past the limit of 2^30 rows or 2^28 features", ci_shape_text(in).text);
    node->tensor.shape = *in;
    node->tensor.shape.dims[in->rank - 1] = out_features;
    CI_TRY(ci_bind_weight(node, 0, "weight", true, (ci_shape){2, {out_features, features}}));
    return ci_bind_weight(node, 1, "bias", false, (ci_shape){1, {out_features}});
}

static int mixed_axes(const ci_node *node) {
    (void)node;
    return 1;
}

/* ---------------------------------------------------------------- the definition */

typedef struct {
    const ci_node *node;
    const float *matrix, *bias;
    int64_t features, out_features;
} projection;

static void project_row(void *argument, int64_t row, int thread) {
    (void)thread;
    const projection *p = argument;
    const ci_tensor *input = ci_input_of(p->node, 0), *output = &p->node->tensor;
    const float *x = ci_element_at(input, ci_tensor_offset(input, row * p->features));
    float *y = ci_element_at(output, ci_tensor_offset(output, row * p->out_features));
    for (int64_t i = 0; i < p->out_features; i++) {
        double sum = p->bias ? p->bias[i] : 0;
        for (int64_t j = 0; j < p->features; j++)
            sum += (double)x[j] * p->matrix[i * p->features + j];
        y[i] = (float)sum;
    }
}

static cinfer_status prepare(ci_step *step) {
    projection *p = step->state;
    const int64_t *sizes = step->node->weights[0]->shape.dims;
    *p = (projection){.node = step->node, .out_features = sizes[0], .features = sizes[1]};
    CI_TRY(ci_constant_floats(step, step->node, 0, &p->matrix));
    return ci_constant_floats(step, step->node, 1, &p->bias);
}

static cinfer_status run(ci_step *step) {
    projection *p = step->state;
    ci_parallel(step->context->threads, ci_shape_count(&step->node->tensor.shape) / p->out_features, project_row, p);
    return CINFER_OK;
}

static const ci_impl plain = {
    .name = "dense_cpu", .backend = CI_CPU, .state_size = sizeof(projection), .prepare = prepare, .run = run};
static const ci_impl *const impls[] = {&plain, CI_PRODUCT_IMPLS CI_IF_CUDA(&ci_dense_mlp) NULL};

const ci_layer_type ci_dense_type = {
    .name = "dense",
    .help = "PyTorch's Linear, along the last axis. `weight` is [out_features, features]; `bias` is optional.",
    .min_inputs = 1,
    .max_inputs = 1,
    .attrs = attrs,
    .attrs_size = sizeof(dense_attrs),
    .shape = shape,
    .mixed_axes = mixed_axes,
    .dtype = ci_product_dtype,
    .layout = CI_LAYOUT_ROWS,
    .flops = ci_product_flops,
    .impls = impls,
};
