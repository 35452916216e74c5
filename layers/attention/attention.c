#include "attention/attention.h"

#include <float.h>
#include <math.h>

static const ci_attr attrs[] = {
    {"scale", CI_ATTR_FLOAT, offsetof(ci_attention, scale), "", FLT_MIN, FLT_MAX,
     "Multiplies the products of queries and keys; by default 1 / sqrt(size)."},
    {"causal", CI_ATTR_BOOL, offsetof(ci_attention, causal), "false", 0, 1,
     "Each query sees only the keys up to its own position."},
    {0},
};

static int64_t mask_period(const ci_node *node) {
    const ci_shape *mask = node->input_count > 3 ? &node->inputs[3]->tensor.shape : NULL;
    return mask && mask->rank == 4 ? mask->dims[0] : 1;
}

static bool mask_fits(const ci_node *node, const ci_shape *scores) {
    const ci_shape *mask = &node->inputs[3]->tensor.shape;
    bool fits = mask->rank <= 4 && scores->dims[0] % mask_period(node) == 0;
    for (int i = 1; fits && i <= ci_min(mask->rank, 3); i++)
        fits = mask->dims[mask->rank - i] == 1 || mask->dims[mask->rank - i] == scores->dims[4 - i];
    return fits;
}

static cinfer_status shape(ci_node *node) {
    const ci_shape *q = &node->inputs[0]->tensor.shape, *k = &node->inputs[1]->tensor.shape,
                   *v = &node->inputs[2]->tensor.shape;
    const bool agree = q->rank == 4 &&
                       ci_shape_equal(k, &(ci_shape){4, {q->dims[0], q->dims[1], k->dims[2], q->dims[3]}}) &&
                       ci_shape_equal(v, &(ci_shape){4, {q->dims[0], q->dims[1], k->dims[2], v->dims[3]}});
    if (!agree)
        return ci_fail(CINFER_ERROR_FORMAT,
                       "its inputs are %s, %s and %s, but must be [batch, heads, queries, size], "
                       "[batch, heads, keys, size] and [batch, heads, keys, value size]",
                       ci_shape_text(q).text, ci_shape_text(k).text, ci_shape_text(v).text);

    const ci_shape scores = {4, {q->dims[0], q->dims[1], q->dims[2], k->dims[2]}};
    if (node->input_count > 3 && !mask_fits(node, &scores))
        return ci_fail(CINFER_ERROR_FORMAT, "its mask is %s, which does not broadcast to the scores' %s",
                       ci_shape_text(&node->inputs[3]->tensor.shape).text, ci_shape_text(&scores).text);

    node->tensor.shape = *q;
    node->tensor.shape.dims[3] = v->dims[3];
    return CINFER_OK;
}

ci_heads ci_heads_of(const ci_tensor *tensor) {
    int64_t strides[4] = {0};
    for (int axis = 0; axis < tensor->shape.rank; axis++)
        strides[4 - tensor->shape.rank + axis] = tensor->shape.dims[axis] > 1 ? tensor->strides[axis] : 0;
    return (ci_heads){tensor->data, strides[0], strides[1], strides[2], strides[3]};
}

ci_attention_task ci_attention_task_of(const ci_node *node) {
    const ci_attention *attention = node->attrs;
    const int64_t *q = node->inputs[0]->tensor.shape.dims, *v = node->inputs[2]->tensor.shape.dims;
    const bool masked = node->input_count > 3;
    return (ci_attention_task){
        .batch = q[0],
        .heads = q[1],
        .queries = q[2],
        .keys = v[2],
        .size = q[3],
        .value_size = v[3],
        .mask_period = mask_period(node),
        .scale = attention->scale > 0 ? attention->scale : 1 / sqrtf((float)q[3]),
        .causal = attention->causal,
        .masked = masked,
        .query = ci_heads_of(&node->inputs[0]->tensor),
        .key = ci_heads_of(&node->inputs[1]->tensor),
        .value = ci_heads_of(&node->inputs[2]->tensor),
        .mask = masked ? ci_heads_of(&node->inputs[3]->tensor) : (ci_heads){0},
        .output = ci_heads_of(&node->tensor),
    };
}

static double flops(const ci_node *node) {
    const ci_attention_task t = ci_attention_task_of(node);
    return 2.0 * (double)(t.batch * t.heads * t.queries) * (double)t.keys * (double)(t.size + t.value_size);
}

extern const ci_impl ci_attention_cpu, ci_attention_packed, ci_attention_tiled, ci_attention_mma, ci_attention_wgmma,
    ci_attention_cudnn;

const ci_layer_type ci_attention_type = {
    .name = "attention",
    .help = "Scaled dot-product attention over queries, keys and values, each [batch, heads, tokens, size]. A fourth "
            "input is a mask, which is broadcast and added to the scores. If it has four axes, the first may be any "
            "divisor of the batch, along which it then repeats. A query that sees no key gives zeros.",
    .min_inputs = 3,
    .max_inputs = 4,
    .attrs = attrs,
    .attrs_size = sizeof(ci_attention),
    .shape = shape,
    .layout = CI_LAYOUT_HEADS,
    .flops = flops,
    .impls = (const ci_impl *const[]){&ci_attention_cpu, &ci_attention_packed,
                                      CI_IF_CUDA(&ci_attention_tiled, &ci_attention_mma, &ci_attention_wgmma,
                                                 &ci_attention_cudnn) NULL},
};
