#include "batch_norm/batch_norm.h"

#include "kernels/elementwise/elementwise.h"

enum { WEIGHT, BIAS, MEAN, VARIANCE };

static const ci_attr attrs[] = {
    {"eps", CI_ATTR_FLOAT, offsetof(ci_batch_norm, eps), "1e-5", 0, FLT_MAX, "Added to the variance."}, {0}};

static cinfer_status shape(ci_node *node) {
    CI_TRY(ci_need_rank(node, 2));
    const ci_shape channels = {1, {ci_input_of(node, 0)->shape.dims[1]}};
    CI_TRY(ci_bind_weight(node, WEIGHT, "weight", false, channels));
    CI_TRY(ci_bind_weight(node, BIAS, "bias", false, channels));
    CI_TRY(ci_bind_weight(node, MEAN, "running_mean", true, channels));
    CI_TRY(ci_bind_weight(node, VARIANCE, "running_var", true, channels));
    return ci_same_shape(node);
}

void ci_batch_norm_channel(const ci_node *node, int64_t channel, double *scale, double *shift) {
    const ci_batch_norm *norm = node->attrs;
    const ci_weight *const *w = node->weights;
    *scale = (w[WEIGHT] ? ci_weight_at(w[WEIGHT], channel) : 1) /
             sqrt((double)ci_weight_at(w[VARIANCE], channel) + norm->eps);
    *shift = (w[BIAS] ? ci_weight_at(w[BIAS], channel) : 0) - ci_weight_at(w[MEAN], channel) * *scale;
}

/* The scales, and from here on the shifts, so that both are aligned for vector loads. */
static int64_t shifts_at(const ci_node *node) { return ci_round_up(node->tensor.shape.dims[1], 8); }

static cinfer_status fill(const void *argument, void *memory) {
    const ci_node *node = argument;
    float *values = memory;
    for (int64_t c = 0; c < node->tensor.shape.dims[1]; c++) {
        double scale, shift;
        ci_batch_norm_channel(node, c, &scale, &shift);
        values[c] = (float)scale;
        values[shifts_at(node) + c] = (float)shift;
    }
    return CINFER_OK;
}

cinfer_status ci_batch_norm_constants(ci_step *step, const ci_node *node, const float **scales, const float **shifts) {
    const size_t bytes = 2 * (size_t)shifts_at(node) * sizeof(float);
    CI_TRY(ci_constant(step, node, "scale and shift", bytes, fill, node, (const void **)scales));
    *shifts = *scales + shifts_at(node);
    return CINFER_OK;
}

typedef struct {
    const float *scales, *shifts;
} constants;

static cinfer_status prepare(ci_step *step) {
    constants *c = step->state;
    return ci_batch_norm_constants(step, step->node, &c->scales, &c->shifts);
}

static cinfer_status run(ci_step *step) {
    const ci_tensor *like = &step->node->tensor;
    const constants *c = step->state;
    const ci_tensor scale = ci_per_channel(like, c->scales, like->shape.dims[1]);
    const ci_tensor shift = ci_per_channel(like, c->shifts, like->shape.dims[1]);
    return ci_finish_elementwise(step, CI_MUL_ADD, &scale, &shift);
}

static const ci_impl *const impls[] = {CI_ELEMENTWISE_IMPLS("batch_norm", .state_size = sizeof(constants),
                                                            .propose = ci_propose_with_activation, .prepare = prepare,
                                                            .run = run) NULL};

const ci_layer_type ci_batch_norm_type = {
    .name = "batch_norm",
    .help = "Normalises each channel (axis 1) by its stored statistics. Weights, each [channels]: `running_mean`, "
            "`running_var`, and optionally `weight` and `bias`.",
    .min_inputs = 1,
    .max_inputs = 1,
    .attrs = attrs,
    .attrs_size = sizeof(ci_batch_norm),
    .shape = shape,
    .impls = impls,
};
