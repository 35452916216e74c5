#include "lrn/lrn.h"

extern const ci_impl ci_lrn_cuda;

static const ci_attr attrs[] = {
    {"size", CI_ATTR_INT, offsetof(ci_lrn, size), NULL, 1, CI_MAX_SIDE,
     "The channels in a window, of which `size` / 2, rounded down, come before the centre."},
    {"alpha", CI_ATTR_FLOAT, offsetof(ci_lrn, alpha), "0.0001", -FLT_MAX, FLT_MAX, "The factor."},
    {"beta", CI_ATTR_FLOAT, offsetof(ci_lrn, beta), "0.75", -FLT_MAX, FLT_MAX, "The exponent."},
    {"k", CI_ATTR_FLOAT, offsetof(ci_lrn, k), "1", -FLT_MAX, FLT_MAX, "The offset."},
    {0}};

static cinfer_status shape(ci_node *node) {
    CI_TRY(ci_need_rank(node, 2));
    return ci_same_shape(node);
}

static void normalise_pixel(const void *argument, const ci_run *run) {
    const ci_node *node = argument;
    const ci_tensor *input = ci_input_of(node, 0);
    const int64_t channels = input->shape.dims[1], stride = input->strides[1];
    const float *x = ci_element_at(input, run->offsets[0]);
    float *y = ci_element_at(&node->tensor, run->offsets[1]);
    for (int64_t c = 0; c < channels; c++) {
        float squares = 0;
        for (int64_t i = ci_lrn_first(node->attrs, c); i < ci_lrn_end(node->attrs, c, channels); i++)
            squares += x[i * stride] * x[i * stride];
        y[c * node->tensor.strides[1]] = ci_lrn_result(node->attrs, x[c * stride], squares);
    }
}

static cinfer_status run(ci_step *step) {
    const ci_walk pixels = ci_lrn_pixels(step->node);
    ci_walk_in_parallel(step, &pixels, 1, step->node->tensor.shape.dims[1], normalise_pixel, step->node);
    return CINFER_OK;
}

static const ci_impl plain = {.name = "lrn_cpu", .backend = CI_CPU, .run = run};
static const ci_impl *const impls[] = {&plain, CI_IF_CUDA(&ci_lrn_cuda) NULL};

const ci_layer_type ci_lrn_type = {
    .name = "lrn",
    .help = "Local response normalisation: x / (`k` + `alpha` / `size` * s) ^ `beta`, where s is the sum of squares "
            "over a window of channels (axis 1).",
    .min_inputs = 1,
    .max_inputs = 1,
    .attrs = attrs,
    .attrs_size = sizeof(ci_lrn),
    .shape = shape,
    .impls = impls,
};
