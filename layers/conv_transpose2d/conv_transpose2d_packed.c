/* The output pixels of one phase, which lie a stride apart, all gather through the same taps. So each phase is an
 * ordinary product, with weights of its own. */
#include "conv_transpose2d/conv_transpose2d.h"
#include "kernels/cpu/blocks.h"

#include <stdio.h>
#include <stdlib.h>

enum { MOST_TAPS = 256 };

static int taps_in_phase(const ci_transposed_axis *s, int phase) {
    return (int)ci_ceil_div(s->kernel - phase, s->stride);
}

/* The floats before a phase's panels. The phase after the last gives the place of the shifts, which zeros follow. */
static int64_t phase_start(const ci_step *step, int phase) {
    const ci_transposed *t = step->state;
    int64_t taps = 0;
    for (int i = 0; i < phase; i++)
        taps +=
            (int64_t)taps_in_phase(&t->rows, i / t->columns.stride) * taps_in_phase(&t->columns, i % t->columns.stride);
    return ci_packed_floats(ci_kernels_of(step), taps * t->in_channels, t->out_channels);
}

static int phases_of(const ci_transposed *t) { return t->rows.stride * t->columns.stride; }
static int64_t shift_floats(const ci_transposed *t) { return ci_round_up(t->out_channels, 32); }

static cinfer_status pack(const void *argument, void *memory) {
    const ci_step *step = argument;
    const ci_transposed *t = step->state;
    const ci_weight *const *weights = step->node->weights;
    const int64_t pairs = (int64_t)t->in_channels * t->out_channels;
    float *matrix = malloc((size_t)ci_shape_count(&weights[0]->shape) * sizeof *matrix);
    if (!matrix)
        return ci_no_memory();
    for (int phase = 0; phase < phases_of(t); phase++) {
        int64_t count = 0;
        for (int i = phase / t->columns.stride; i < t->rows.kernel; i += t->rows.stride)
            for (int j = phase % t->columns.stride; j < t->columns.kernel; j += t->columns.stride)
                for (int64_t pair = 0; pair < pairs; pair++)
                    matrix[count++] = ci_weight_at(weights[0], (pair * t->rows.kernel + i) * t->columns.kernel + j);
        ci_pack_right(ci_kernels_of(step), (float *)memory + phase_start(step, phase),
                      (ci_matrix){matrix, count / t->out_channels, t->out_channels, t->out_channels, 1}, 1);
    }
    free(matrix);
    if (weights[1])
        ci_weight_read(weights[1], 0, t->out_channels, (float *)memory + phase_start(step, phases_of(t)));
    return CINFER_OK;
}

static cinfer_status prepare(ci_step *step) {
    CI_TRY(ci_transposed_describe(step));
    ci_transposed *t = step->state;
    char layout[32];
    snprintf(layout, sizeof layout, "phases in panels of %d", ci_kernels_of(step)->lanes);
    const int64_t floats = phase_start(step, phases_of(t)) + shift_floats(t) + t->in_channels;
    return ci_constant(step, step->node, layout, (size_t)floats * sizeof(float), pack, step, &t->weights);
}

static void compute_row(void *argument, int64_t item, int thread) {
    (void)thread;
    const ci_step *step = argument;
    const ci_transposed *t = step->state;
    const ci_kernels *kernels = ci_kernels_of(step);
    const ci_transposed_axis *down = &t->rows, *across = &t->columns;
    const int64_t *from = t->input.strides, *to = t->output.strides, n = item / down->out, y = item % down->out;
    const float *shift = (const float *)t->weights + phase_start(step, phases_of(t)), *zeros = shift + shift_floats(t);
    const float *image = ci_element_at(&t->input, n * from[0]), *pointers[MOST_TAPS * CI_MAX_STRIP_ROWS];
    const int row_phase = (int)((y + down->before) % down->stride), row_taps = taps_in_phase(down, row_phase);
    const int64_t last_row = (y + down->before) / down->stride;
    for (int first = 0; first < across->stride; first++) {
        const int phase = (first + across->before) % across->stride, taps = taps_in_phase(across, phase);
        ci_strip strip = {.columns = t->out_channels,
                          .segments = (int64_t)row_taps * taps,
                          .length = t->in_channels,
                          .left = pointers,
                          .right = (const float *)t->weights + phase_start(step, row_phase * across->stride + phase),
                          .shift = shift,
                          .output_pitch = across->stride * to[3]};
        int64_t last_column = (first + across->before) / across->stride;
        for (int64_t x = first; x < across->out; x += (int64_t)strip.rows * across->stride, last_column += strip.rows) {
            strip.rows = (int)ci_min(kernels->rows, ci_ceil_div(across->out - x, across->stride));
            const float **next = pointers;
            for (int64_t row = last_row; row > last_row - row_taps; row--)
                for (int j = 0; j < taps; j++, next += CI_MAX_STRIP_ROWS)
                    for (int64_t i = 0, column = last_column - j; i < strip.rows; i++, column++)
                        next[i] = row >= 0 && row < down->in && column >= 0 && column < across->in
                                      ? image + row * from[2] + column * from[3]
                                      : zeros;
            strip.output = ci_element_at(&t->output, n * to[0] + y * to[2] + x * to[3]);
            kernels->multiply(&strip);
        }
    }
}

static cinfer_status run(ci_step *step) {
    const ci_transposed *t = step->state;
    ci_spread(step, ci_step_flops(step) / 2, t->output.shape.dims[0] * t->rows.out, compute_row, step);
    return CINFER_OK;
}

static void propose(ci_step *step) {
    const ci_transposed t = ci_transposed_of(step->node);
    if (t.groups == 1 && (int64_t)t.rows.kernel * t.columns.kernel <= MOST_TAPS && t.rows.dilation == 1 &&
        t.columns.dilation == 1 && t.rows.stride <= t.rows.kernel && t.columns.stride <= t.columns.kernel)
        ci_offer_kernels(step, 0.8, 0.7, NULL);
}

const ci_impl ci_conv_transpose2d_packed = {
    "conv_transpose2d_packed", CI_CPU, sizeof(ci_transposed), propose, prepare, run};
