#include "conv_transpose2d/phases.h"

#include "conv_transpose2d/conv_transpose2d.h"
#include "kernels/product/impls.h"

#include <stdlib.h>

enum { MOST_FILTERS = 1 << 16 };

static int phase_channels(const ci_transposed *t) { return (int)ci_round_up(t->out_channels, 4); }

/* The product's sizes along one axis. */
static int taps_of(const ci_transposed_axis *s) { return (s->kernel - 1) * s->dilation / s->stride + 1; }
static int cells_of(const ci_transposed_axis *s) { return (s->before % s->stride + s->out - 1) / s->stride + 1; }
static int padding_of(const ci_transposed_axis *s) { return taps_of(s) - 1 - s->before / s->stride; }

/* The layer's tap that is this tap of a phase, or -1. */
static int tap_of(const ci_transposed_axis *s, int phase, int tap) {
    const int distance = phase + (taps_of(s) - 1 - tap) * s->stride;
    return distance % s->dilation == 0 && distance / s->dilation < s->kernel ? distance / s->dilation : -1;
}

static ci_pixels pixels_of(ci_node *node) {
    return (ci_pixels){node, ci_tensor_pitch(&node->tensor, ci_order_channels_last(4), node->tensor.shape.dims[1])};
}

/* Makes `reader` the product's output, if that can be covered and lies as the kernels need. */
static bool absorb(ci_step *step, ci_product *p, ci_node *reader) {
    const ci_pixels output = pixels_of(reader);
    const int lanes = ci_dtype_lanes(reader->tensor.dtype);
    if (!output.pitch || output.pitch % lanes || reader->offset % lanes || !ci_cover(step, reader))
        return false;
    p->output = output;
    return true;
}

bool ci_phases_match(ci_step *step, ci_product *p, ci_phases *phases) {
    const ci_transposed t = ci_transposed_of(step->node);
    const double batch = (double)t.input.shape.dims[0];
    if (t.groups > 1 || (double)t.rows.stride * t.columns.stride * phase_channels(&t) > MOST_FILTERS ||
        batch * t.rows.out * t.columns.out > CI_MAX_PIXELS)
        return false;
    *phases = (ci_phases){t.rows.stride,
                          t.columns.stride,
                          t.rows.before % t.rows.stride,
                          t.columns.before % t.columns.stride,
                          t.rows.out,
                          t.columns.out,
                          phase_channels(&t)};
    *p = (ci_product){.head = step->node,
                      .input = pixels_of(step->node->inputs[0]),
                      .output = pixels_of(step->node),
                      .batch = (int)batch,
                      .activation = {.min = -INFINITY, .max = INFINITY}};
    p->in_h = t.rows.in, p->in_w = t.columns.in, p->in_channels = t.in_channels;
    p->out_h = cells_of(&t.rows), p->out_w = cells_of(&t.columns);
    p->out_channels = phases->cell_h * phases->cell_w * phases->channels;
    p->kernel_h = taps_of(&t.rows), p->kernel_w = taps_of(&t.columns);
    p->pad_top = padding_of(&t.rows), p->pad_left = padding_of(&t.columns);
    p->groups = p->stride_h = p->stride_w = p->dilation_h = p->dilation_w = 1;

    ci_node *reader = ci_sole_reader(step->node);
    if (ci_node_is(reader, "batch_norm") && absorb(step, p, reader))
        p->folded[p->folded_count++] = reader;
    reader = ci_sole_reader(p->output.node);
    if (ci_node_is(reader, "activation") && ci_activation_of(reader).function <= CI_LAST_FUSED &&
        absorb(step, p, reader))
        p->activation = ci_activation_of(reader);
    return true;
}

/* The scale of each of a phase's filters, then the shift of each, and then `spare` zeros. The caller frees them. */
static float *fold(const ci_product *p, const ci_transposed *t, int64_t spare) {
    float *values = calloc((size_t)(2 * (int64_t)phase_channels(t) + spare), sizeof *values);
    ci_product layer = *p;
    layer.out_channels = t->out_channels;
    if (values)
        ci_product_fold(&layer, values, values + phase_channels(t));
    return values;
}

cinfer_status ci_phases_visit_filters(const ci_product *p, int multiple, ci_filter_visit visit, void *argument) {
    const ci_transposed t = ci_transposed_of(p->head);
    const int channels = phase_channels(&t), taps = p->kernel_h * p->kernel_w;
    const int64_t padded = ci_round_up(p->in_channels, multiple);
    float *scales = fold(p, &t, taps * padded);
    if (!scales)
        return ci_no_memory();
    float *filter = scales + 2 * (int64_t)channels;
    for (int k = 0; k < p->out_channels; k++) {
        const int phase = k / channels, out = k % channels;
        for (int tap = 0; tap < taps; tap++) {
            const int i = tap_of(&t.rows, phase / t.columns.stride, tap / p->kernel_w);
            const int j = tap_of(&t.columns, phase % t.columns.stride, tap % p->kernel_w);
            const bool exists = i >= 0 && j >= 0 && out < t.out_channels;
            for (int64_t in = 0; in < p->in_channels; in++) {
                const int64_t at = ((in * t.out_channels + out) * t.rows.kernel + i) * t.columns.kernel + j;
                filter[tap * padded + in] = exists ? scales[out] * ci_weight_at(p->head->weights[0], at) : 0;
            }
        }
        visit(argument, k, filter, taps * padded);
    }
    free(scales);
    return CINFER_OK;
}

static cinfer_status fill_shift(const void *argument, void *memory) {
    const ci_product *p = argument;
    const ci_transposed t = ci_transposed_of(p->head);
    float *values = fold(p, &t, 0);
    if (!values)
        return ci_no_memory();
    for (int k = 0; k < p->out_channels; k++)
        ((float *)memory)[k] = values[phase_channels(&t) + k % phase_channels(&t)];
    free(values);
    return CINFER_OK;
}

cinfer_status ci_phases_shift(ci_step *step, const ci_product *p, const float **shift) {
    return ci_product_constant(step, p, "shift of phases", (size_t)(p->out_channels + 256) * sizeof(float), fill_shift,
                               p, (const void **)shift);
}
