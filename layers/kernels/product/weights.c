/* Folding a product's neighbours into its weights, and packing them. */
#include "batch_norm/batch_norm.h"
#include "core/threads.h"
#include "kernels/parts/swizzle.h"
#include "kernels/product/product.h"

#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static void fold_channel(const ci_product *p, int channel, float *scale, float *shift) {
    double times = 1, plus = p->head->weights[1] ? ci_weight_at(p->head->weights[1], channel) : 0;
    for (int i = 0; i < p->folded_count; i++) {
        const ci_node *node = p->folded[i];
        double a = 1, b = 0;
        if (ci_node_is(node, "batch_norm")) {
            ci_batch_norm_channel(node, channel, &a, &b);
        } else {
            const ci_weight *values = node->inputs[node->inputs[0]->type->layout != CI_LAYOUT_WEIGHT]->weights[0];
            *(ci_node_is(node, "mul") ? &a : &b) =
                ci_weight_at(values, ci_shape_count(&values->shape) > 1 ? channel : 0);
        }
        times *= a;
        plus = plus * a + b;
    }
    *scale = (float)times;
    *shift = (float)plus;
}

void ci_product_fold(const ci_product *product, float *scale, float *shift) {
    for (int k = 0; k < product->out_channels; k++)
        fold_channel(product, k, &scale[k], &shift[k]);
}

/* What 1 in a quantised product's sum stands for. */
static float unit_of(const ci_product *p, int channel) {
    float scale, shift;
    fold_channel(p, channel, &scale, &shift);
    return scale * ci_weight_scale(p->head->weights[0], channel) * p->input.node->tensor.quantum;
}

bool ci_product_can_share_sum(const ci_product *a, const ci_product *b) {
    bool same = ci_product_input_type(a) == ci_product_input_type(b);
    for (int k = 0; same && ci_product_is_quantized(a) && k < a->out_channels; k++)
        same = fabsf(unit_of(a, k) - unit_of(b, k)) <= 1e-5f * fabsf(unit_of(a, k));
    return same;
}

/* The factor that its scales and shift take in for the sake of a quantised output. */
static float gain_of(const ci_product *p) {
    const ci_tensor *output = &p->output.node->tensor;
    return ci_product_is_quantized(p) && ci_is_quantized(output->dtype) && p->activation.function <= CI_CLIP
               ? 1 / output->quantum
               : 1;
}

uint64_t ci_hash_product(uint64_t hash, const ci_product *product) {
    for (int i = 0; i < product->folded_count; i++)
        hash = ci_hash_node(hash, product->folded[i]);
    if (product->head && ci_product_is_quantized(product)) {
        const float units[] = {product->input.node->tensor.quantum, gain_of(product)};
        hash = ci_hash(hash, units, sizeof units);
    }
    if (product->head) {
        const int taps[] = {product->first_tap_h, product->first_tap_w, product->kernel_h, product->kernel_w};
        hash = ci_hash(hash, taps, sizeof taps);
    }
    return ci_hash_node(ci_hash_node(hash, product->norm), product->head);
}

cinfer_status ci_product_constant(ci_step *step, const ci_product *product, const char *layout, size_t bytes,
                                  ci_fill fill, const void *argument, const void **memory) {
    return ci_constant_from(step, ci_hash_product(CI_HASH_SEED, product), layout, bytes, fill, argument, memory);
}

static float sum_of(const float *values, int64_t count) {
    double sum = 0;
    for (int64_t i = 0; i < count; i++)
        sum += values[i];
    return (float)sum;
}

/* A filter that sums to zero ignores its input's mean. It must still do so once it is rounded, so the element with the
 * finest steps takes up what the others' rounding leaves. */
static void centre_filter(float *filter, int64_t count, ci_dtype dtype, void *spare) {
    const float mean = sum_of(filter, count) / (float)count;
    for (int64_t c = 0; c < count; c++)
        filter[c] -= mean;
    ci_from_floats(spare, dtype, filter, count);
    ci_to_floats(filter, spare, dtype, count);
    int64_t least = 0;
    for (int64_t c = 1; c < count; c++)
        if (fabsf(filter[c]) < fabsf(filter[least]))
            least = c;
    filter[least] -= sum_of(filter, count);
}

typedef struct {
    const ci_product *product;
    int multiple;
    ci_filter_visit visit;
    void *argument;
} visitor;

static cinfer_status visit_filters(const void *argument, int first, int end) {
    const visitor *v = argument;
    const ci_product *product = v->product;
    const int64_t channels = product->in_channels / product->groups, padded = ci_round_up(channels, v->multiple);
    const int64_t taps = (int64_t)product->kernel_h * product->kernel_w;
    const ci_shape *shape = &product->head->weights[0]->shape;
    const int64_t width = shape->rank == 4 ? shape->dims[3] : 1,
                  all_taps = shape->rank == 4 ? shape->dims[2] * width : 1;
    float *stored = calloc((size_t)(all_taps * channels + taps * padded + channels), sizeof *stored);
    if (!stored)
        return ci_no_memory();
    float *filter = stored + all_taps * channels, *norm_weight = NULL;
    if (product->norm && product->norm->weights[0])
        ci_weight_read(product->norm->weights[0], 0, channels, norm_weight = filter + taps * padded);
    for (int k = first; k < end; k++) {
        float scale = 1, shift;
        ci_weight weight = *product->head->weights[0];
        if (ci_product_is_quantized(product))
            weight.scales = NULL;
        else
            fold_channel(product, k, &scale, &shift);
        ci_weight_read(&weight, k * channels * all_taps, channels * all_taps, stored);
        for (int64_t tap = 0; tap < taps; tap++) {
            const int64_t y = product->first_tap_h + tap / product->kernel_w,
                          x = product->first_tap_w + tap % product->kernel_w;
            for (int64_t c = 0; c < channels; c++)
                filter[tap * padded + c] = scale * stored[c * all_taps + y * width + x];
        }
        for (int64_t c = 0; norm_weight && c < channels; c++)
            filter[c] *= norm_weight[c];
        if (product->norm)
            centre_filter(filter, channels, product->head->tensor.dtype, stored);
        v->visit(v->argument, k, filter, taps * padded);
    }
    free(stored);
    return CINFER_OK;
}

cinfer_status ci_product_visit_filters(const ci_product *product, int multiple, ci_filter_visit visit, void *argument) {
    return visit_filters(&(visitor){product, multiple, visit, argument}, 0, product->out_channels);
}

/* Work on the filters from `first` to before `end`, which can only fail for lack of memory. */
typedef cinfer_status (*filter_work)(const void *argument, int first, int end);

typedef struct {
    filter_work work;
    const void *argument;
    int64_t filters, piece;
    atomic_bool failed;
} shared_work;

static void do_piece(void *argument, int64_t item, int thread) {
    shared_work *s = argument;
    (void)thread;
    if (s->work(s->argument, (int)(item * s->piece), (int)ci_min((item + 1) * s->piece, s->filters)) != CINFER_OK)
        s->failed = true;
}

/* Packing is most of what a net adds to CUDA's own start. A small layer is one piece, and wakes no thread. */
static cinfer_status share_filters(const ci_step *step, const ci_product *p, filter_work work, const void *argument) {
    enum { PIECE_WEIGHTS = 1 << 16 };
    const int64_t length = ci_shape_count(&p->head->weights[0]->shape) / p->out_channels;
    shared_work s = {work, argument, p->out_channels, ci_ceil_div(PIECE_WEIGHTS, ci_max(length, 1))};
    ci_parallel(step->context->threads, ci_ceil_div(s.filters, s.piece), do_piece, &s);
    return s.failed ? ci_no_memory() : CINFER_OK;
}

typedef struct {
    const ci_step *step;
    const ci_product *product;
    int multiple;
    char *memory;
} rows;

static void store_row(void *argument, int k, const float *filter, int64_t count) {
    const rows *r = argument;
    const ci_dtype dtype = r->product->head->tensor.dtype;
    ci_from_floats(r->memory + (size_t)(k * count) * ci_dtype_size(dtype), dtype, filter, count);
}

static cinfer_status fill_rows(const void *argument, void *memory) {
    rows r = *(const rows *)argument;
    r.memory = memory;
    return share_filters(r.step, r.product, visit_filters, &(visitor){r.product, r.multiple, store_row, &r});
}

cinfer_status ci_product_weights(ci_step *step, const ci_product *p, int multiple, const void **weights) {
    const int64_t count =
        ci_round_up(p->in_channels / p->groups, multiple) * p->kernel_h * p->kernel_w * p->out_channels;
    return ci_product_constant(step, p, "rows", (size_t)count * ci_dtype_size(p->head->tensor.dtype), fill_rows,
                               &(rows){step, p, multiple}, weights);
}

int ci_product_steps(const ci_product *p, int tap_multiple) {
    if (!p->head)
        return 0;
    const int64_t count = ci_round_up(p->in_channels / p->groups, tap_multiple) * p->kernel_h * p->kernel_w;
    return (int)ci_ceil_div(count * (int64_t)ci_dtype_size(ci_product_weight_type(p)), CI_ROW_BYTES);
}

static size_t step_bytes(const ci_product *p) {
    return (size_t)p->groups * (size_t)ci_padded_filters(p) * CI_ROW_BYTES;
}

typedef struct {
    const ci_step *step;
    const ci_step_packing *how;
    char *first_step;
} steps;

/* Tensor cores would cut off the 13 lowest bits. */
static void round_to_tf32(uint32_t *bits, int count) {
    for (int i = 0; i < count; i++)
        if (ci_is_finite(&bits[i], CI_F32))
            bits[i] = (bits[i] + 0x1000) & ~0x1fffu;
}

static void store_steps(void *argument, int k, const float *filter, int64_t count) {
    const steps *to = argument;
    const ci_product *p = to->how->main;
    const ci_dtype dtype = ci_product_weight_type(p);
    const int group_out = p->out_channels / p->groups, channels = CI_ROW_BYTES / (int)ci_dtype_size(dtype);
    const int row = k / group_out * ci_padded_filters(p) + ci_filter_place(k % group_out, to->how->order);
    char *eight_rows = to->first_step + (size_t)(row & ~7) * CI_ROW_BYTES;
    for (int64_t at = 0; at < count; at += channels, eight_rows += step_bytes(p)) {
        uint32_t words[CI_ROW_BYTES / 4] = {0};
        ci_from_floats(words, dtype, filter + at, ci_min(count - at, channels));
        if (p->head->precision == CI_TF32)
            round_to_tf32(words, CI_COUNT(words));
        for (int piece = 0; piece < 8; piece++)
            memcpy(eight_rows + ci_swizzled(row & 7, piece), &words[4 * piece], 16);
    }
}

static cinfer_status fill_steps(const void *argument, void *memory) {
    steps to = *(const steps *)argument;
    const ci_product *both[] = {to.how->main, to.how->shortcut};
    to.first_step = memory;
    for (int i = 0; i < 2 && both[i]->head; i++) {
        const visitor storing = {both[i], to.how->tap_multiple, store_steps, &to};
        CI_TRY(share_filters(to.step, both[i], visit_filters, &storing));
        to.first_step += (size_t)ci_product_steps(both[i], to.how->tap_multiple) * step_bytes(both[0]);
    }
    return CINFER_OK;
}

cinfer_status ci_pack_steps(ci_step *step, const ci_step_packing *packing, const char **weights) {
    const int count = ci_product_steps(packing->main, packing->tap_multiple) +
                      ci_product_steps(packing->shortcut, packing->tap_multiple);
    char tag[64];
    snprintf(tag, sizeof tag, "steps in order %d of taps padded to %d", packing->order, packing->tap_multiple);
    return ci_constant_from(step, ci_hash_product(ci_hash_product(CI_HASH_SEED, packing->main), packing->shortcut), tag,
                            (size_t)count * step_bytes(packing->main) + (size_t)256 * CI_ROW_BYTES, fill_steps,
                            &(steps){step, packing}, (const void **)weights);
}

typedef struct {
    const ci_step *step;
    const ci_product *both[2];
    float *sums;
} shifts;

/* Adds what the product makes of its norm's bias. */
static cinfer_status add_norm_bias(const void *argument, int first, int end) {
    const shifts *to = argument;
    const ci_product *p = to->both[0];
    const int64_t count = p->in_channels;
    float *bias = malloc(2 * (size_t)count * sizeof *bias);
    if (!bias)
        return ci_no_memory();
    float *filter = bias + count, scale, shift;
    ci_weight_read(p->norm->weights[1], 0, count, bias);
    for (int k = first; k < end; k++) {
        double sum = 0;
        ci_weight_read(p->head->weights[0], k * count, count, filter);
        for (int64_t c = 0; c < count; c++)
            sum += filter[c] * bias[c];
        fold_channel(p, k, &scale, &shift);
        to->sums[k] += (float)(scale * sum);
    }
    free(bias);
    return CINFER_OK;
}

static cinfer_status fill_shift(const void *argument, void *memory) {
    shifts to = *(const shifts *)argument;
    const ci_product *const *both = to.both;
    float *sum = to.sums = memory, scale, shift;
    if (both[0]->norm && both[0]->norm->weights[1])
        CI_TRY(share_filters(to.step, both[0], add_norm_bias, &to));
    for (int i = 0; i < 2 && both[i]->head; i++)
        for (int k = 0; k < both[i]->out_channels; k++) {
            fold_channel(both[i], k, &scale, &shift);
            sum[k] += shift * gain_of(both[0]);
        }
    return CINFER_OK;
}

cinfer_status ci_product_joint_shift(ci_step *step, const ci_product *product, const ci_product *shortcut,
                                     const float **shift) {
    const void *memory = NULL;
    CI_TRY(ci_constant_from(step, ci_hash_product(ci_hash_product(CI_HASH_SEED, product), shortcut), "shift",
                            (size_t)(product->out_channels + 256) * sizeof(float), fill_shift,
                            &(shifts){step, {product, shortcut}}, &memory));
    *shift = memory;
    return CINFER_OK;
}

cinfer_status ci_product_shift(ci_step *step, const ci_product *product, const float **shift) {
    return ci_product_joint_shift(step, product, &(ci_product){0}, shift);
}

static cinfer_status fill_scales(const void *argument, void *memory) {
    const ci_product *p = argument;
    for (int k = 0; k < p->out_channels; k++)
        ((float *)memory)[k] = unit_of(p, k) * gain_of(p);
    return CINFER_OK;
}

cinfer_status ci_product_scaling(ci_step *step, const ci_product *p, ci_scaling *scaling) {
    if (!ci_product_is_quantized(p))
        return CINFER_OK;
    const ci_tensor *output = &p->output.node->tensor,
                    *residual = p->residual.node ? &p->residual.node->tensor : output;
    const float gain = gain_of(p), to_quanta = ci_is_quantized(output->dtype) ? 1 / output->quantum : 1;
    const bool late = p->residual_place == CI_AFTER_ACTIVATION;
    *scaling = (ci_scaling){.output = output->dtype,
                            .residual = residual->dtype,
                            .residual_factor =
                                (ci_is_quantized(residual->dtype) ? residual->quantum : 1) * (late ? to_quanta : gain),
                            .late_factor = to_quanta,
                            .min = p->activation.min * gain,
                            .max = p->activation.max * gain};
    scaling->clamps = scaling->max < INFINITY || scaling->min > (output->dtype == CI_QU8 && !late ? 0 : -INFINITY);
    return ci_product_constant(step, p, "scales", (size_t)(p->out_channels + 256) * sizeof(float), fill_scales, p,
                               (const void **)&scaling->scales);
}
