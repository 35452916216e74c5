/* A quantize layer's result is real numbers on a grid. A GPU stores them in 8 bits where it can, and the planner puts a
 * dequantize node before each reader that needs floats. Elsewhere they are floats from the start, which simulates it.
 */
#include "quantize/quantize.h"

static const char *const grids[] = {"int8", "uint8", "fp8", NULL};

static const ci_attr attrs[] = {
    {"to", CI_ATTR_CHOICE, offsetof(ci_quantize, to), NULL, 0, 0, "The type to round to. `fp8` is e4m3.", grids},
    {"step", CI_ATTR_FLOAT, offsetof(ci_quantize, step), NULL, 1e-30, 1e30, "What 1 in that type stands for."},
    {"zero_point", CI_ATTR_INT, offsetof(ci_quantize, zero_point), "0", -128, 255, "The integer that stands for 0."},
    {0}};

ci_rounding ci_rounding_of(const ci_node *node) {
    if (node->type != node->layer->type)
        return (ci_rounding){0};
    const ci_quantize *q = node->attrs;
    const float low = (float)((q->to == CI_TO_INT8 ? -128 : 0) - q->zero_point);
    return (ci_rounding){q->step, low, low + 255, q->to == CI_TO_FP8};
}

static cinfer_status shape(ci_node *node) {
    const ci_quantize *q = node->attrs;
    const ci_rounding r = ci_rounding_of(node);
    if (r.e4m3 ? q->zero_point != 0 : r.low > 0 || r.high < 0)
        return ci_bad_shape("%s can't have a zero point of %d", grids[q->to], q->zero_point);
    node->tensor.quantum = q->step;
    return ci_same_shape(node);
}

/* Rounding would only cost a GPU without FP8 time and accuracy. */
static bool is_left_out(const ci_node *node, const ci_device *device) {
    return ci_rounding_of(node).e4m3 && device->index >= 0 && !device->hopper;
}

static ci_dtype dtype(const ci_node *node, int input) {
    const ci_rounding r = ci_rounding_of(node);
    const ci_dtype given = ci_input_of(node, 0)->dtype, plain = ci_precision_dtypes[node->precision];
    if (!node->may_use_8_bits)
        return plain;
    if (input != CI_RESULT) /* a wider result may not fit in fp16 */
        return given == CI_F32 || given == CI_BF16 ? given : plain;
    return r.e4m3 ? CI_E4M3 : r.low == -128 ? CI_Q8 : r.low == 0 ? CI_QU8 : plain;
}

ci_dtype ci_keeps_8_bits(const ci_node *node, int input) {
    if (input != CI_RESULT)
        return node->tensor.dtype;
    const ci_tensor *first = ci_input_of(node, 0);
    bool keeps = node->may_use_8_bits && ci_is_quantized(first->dtype);
    for (int i = 1; i < node->input_count; i++)
        keeps &= ci_input_of(node, i)->dtype == first->dtype && ci_input_of(node, i)->quantum == first->quantum;
    return keeps ? first->dtype : ci_precision_dtypes[node->precision];
}

typedef struct {
    const ci_tensor *to, *from;
    ci_walk walk;
    ci_rounding rounding;
} converting;

static void round_run(const void *argument, const ci_run *run) {
    const converting *c = argument;
    const int64_t *strides = c->walk.strides[0];
    const ci_rounding r = c->rounding;
    float *restrict to = ci_element_at(c->to, run->offsets[0]);
    const float *from = ci_element_at(c->from, run->offsets[1]);
    for (int64_t i = 0; i < run->count; i++)
        to[i * strides[0]] = ci_rounded(&r, from[i * strides[1]]);
}

static cinfer_status ci_convert_on_cpu(ci_step *step, const ci_rounding *rounding) {
    converting c = {&step->node->tensor, ci_input_of(step->node, 0), .rounding = *rounding};
    c.walk = ci_walk_of((const ci_tensor *[CI_MAX_WALKED]){c.to, c.from}, CI_ALL_AXES);
    ci_walk_in_parallel(step, &c.walk, 4096, 1, round_run, &c);
    return CINFER_OK;
}

static cinfer_status run(ci_step *step) {
    const ci_rounding rounding = ci_rounding_of(step->node);
    return CI_ON_DEVICE(ci_convert, step, &rounding);
}

static const ci_impl *const impls[] = {CI_CPU_AND_CUDA("quantize", .run = run) NULL};

const ci_layer_type ci_quantize_type = {
    .name = "quantize",
    .help = "Rounds to the nearest number that a type of 8 bits can hold, in units of `step`, and saturates. See "
            "[8 bits](quantize.md).",
    .min_inputs = 1,
    .max_inputs = 1,
    .attrs = attrs,
    .attrs_size = sizeof(ci_quantize),
    .shape = shape,
    .mixed_axes = ci_mixes_none,
    .is_left_out = is_left_out,
    .dtype = dtype,
    .scores = ci_keeps_scores,
    .impls = impls,
};

const ci_layer_type ci_dequantize_type = {.name = "dequantize", .impls = impls};
