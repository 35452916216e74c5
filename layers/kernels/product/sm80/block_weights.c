/* Packs folded weights in the order in which the kernels of block.h load them. */
#include "kernels/product/sm80/block.h"

#include <stdlib.h>
#include <string.h>

int ci_filter_span(const ci_product *filter) {
    const int width = filter->in_channels / filter->groups;
    int span = 1;
    while (span * CI_GROUP % width)
        span++;
    return span;
}

int ci_filter_groups(const ci_product *filter) {
    return (int)ci_round_up(ci_groups(filter->out_channels), ci_filter_span(filter));
}

static int tap_count(const ci_product *p) { return p->kernel_h * p->kernel_w; }

static int filter_record(const ci_product *p) {
    if (ci_product_is_depthwise(p))
        return (int)ci_round_up(tap_count(p), 8) * CI_GROUP * 2 + CI_SHIFT_BYTES;
    return ci_record_bytes(ci_filter_span(p) * tap_count(p));
}

ci_block_records ci_block_records_of(const ci_block *block) {
    return (ci_block_records){
        .expand = block->expands ? ci_record_bytes(ci_groups(block->expand.in_channels)) : 0,
        .filter = filter_record(&block->filter),
        .project = block->tail == CI_TAIL_PROJECT ? ci_groups(block->project.out_channels) * CI_FRAGMENT_BYTES : 0};
}

/* A product's weights with its folded layers, and the place where the next packed bytes go. */
typedef struct {
    const ci_product *product;
    float *weights, *shift;
    char *to;
} packer;

/* Zero outside the product's channels and between its groups. */
static float weight_at(const packer *k, int out, int in, int tap) {
    const ci_product *p = k->product;
    const int width = p->in_channels / p->groups;
    if (p->groups > 1)
        in -= out / width * width;
    if (out >= p->out_channels || in < 0 || in >= width || tap >= tap_count(p))
        return 0;
    return k->weights[((int64_t)out * width + in) * tap_count(p) + tap];
}

static void put_elements(packer *k, const float *values, int count) {
    ci_from_floats(k->to, k->product->head->tensor.dtype, values, count);
    k->to += (size_t)count * 2;
}

static void put_shift(packer *k, int group) {
    const int64_t first = (int64_t)group * CI_GROUP, count = ci_min(k->product->out_channels - first, CI_GROUP);
    if (count > 0)
        memcpy(k->to, k->shift + first, (size_t)count * sizeof(float));
    k->to += CI_SHIFT_BYTES;
}

/* Each lane has four registers of two halves: both B registers of one mma, then those of a second. */
static void put_fragment(packer *k, int out_group, int in_group, int tap, bool quads) {
    float values[CI_GROUP * CI_GROUP];
    for (int i = 0; i < CI_COUNT(values); i++) {
        const int lane = i / 8, column = lane / 4, mma = i / 4 % 2;
        const int out = quads ? column / 2 * 4 + mma * 2 + column % 2 : mma * 8 + column;
        const int in = i / 2 % 2 * 8 + lane % 4 * 2 + i % 2;
        values[i] = weight_at(k, out_group * CI_GROUP + out, in_group * CI_GROUP + in, tap);
    }
    put_elements(k, values, CI_COUNT(values));
}

static void put_by_output(packer *k) {
    for (int out = 0; out < ci_groups(k->product->out_channels); out++) {
        for (int in = 0; in < ci_groups(k->product->in_channels); in++)
            put_fragment(k, out, in, 0, false);
        put_shift(k, out);
    }
}

static void put_by_input(packer *k) {
    for (int in = 0; in < ci_groups(k->product->in_channels); in++)
        for (int out = 0; out < ci_groups(k->product->out_channels); out++)
            put_fragment(k, out, in, 0, true);
}

static void put_grouped(packer *k) {
    const int span = ci_filter_span(k->product);
    for (int out = 0; out < ci_filter_groups(k->product); out++) {
        for (int in = 0; in < span; in++)
            for (int tap = 0; tap < tap_count(k->product); tap++)
                put_fragment(k, out, out / span * span + in, tap, false);
        put_shift(k, out);
    }
}

static void put_depthwise(packer *k) {
    for (int group = 0; group < ci_groups(k->product->out_channels); group++) {
        for (int first = 0; first < tap_count(k->product); first += 8) {
            float values[CI_GROUP * 8];
            for (int i = 0; i < CI_COUNT(values); i++)
                values[i] = weight_at(k, group * CI_GROUP + i / 8, group * CI_GROUP + i / 8, first + i % 8);
            put_elements(k, values, CI_COUNT(values));
        }
        put_shift(k, group);
    }
}

typedef struct {
    const ci_product *product;
    void (*put)(packer *k);
} packing;

static cinfer_status fill(const void *argument, void *memory) {
    const packing *how = argument;
    const ci_product *p = how->product;
    const int64_t outs = p->out_channels, row = (int64_t)(p->in_channels / p->groups) * tap_count(p);
    float *weights = malloc((size_t)(outs * (row + 2)) * sizeof(float));
    if (!weights)
        return ci_no_memory();
    float *scale = weights + outs * row;
    packer k = {p, weights, scale + outs, memory};
    ci_product_fold(p, scale, k.shift);
    ci_weight_read(p->head->weights[0], 0, outs * row, weights);
    for (int64_t out = 0; out < outs; out++)
        for (int64_t i = 0; i < row; i++)
            weights[out * row + i] *= scale[out];
    how->put(&k);
    free(weights);
    return CINFER_OK;
}

static cinfer_status pack(ci_step *step, packing how, const char *layout, int records, int record_bytes,
                          const char **weights) {
    return ci_product_constant(step, how.product, layout, (size_t)records * (size_t)record_bytes, fill, &how,
                               (const void **)weights);
}

cinfer_status ci_pack_by_output(ci_step *step, const ci_product *product, int groups, const char **weights) {
    return pack(step, (packing){product, put_by_output}, "by output", groups,
                ci_record_bytes(ci_groups(product->in_channels)), weights);
}

cinfer_status ci_pack_by_input(ci_step *step, const ci_product *product, const char **weights) {
    return pack(step, (packing){product, put_by_input}, "by input", ci_groups(product->in_channels),
                ci_groups(product->out_channels) * CI_FRAGMENT_BYTES, weights);
}

cinfer_status ci_pack_filter(ci_step *step, const ci_product *filter, const char **weights) {
    return pack(step, (packing){filter, ci_product_is_depthwise(filter) ? put_depthwise : put_grouped}, "filter",
                ci_filter_groups(filter), filter_record(filter), weights);
}
