/* Convolution and dense layers on the CPU. Each output pixel is a row of a matrix product whose left operand is read
 * in place, through one pointer for each tap; each group is a product of its own. */
#include "kernels/cpu/blocks.h"
#include "kernels/product/product.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* With fewer channels than this, a tap is too short a segment. */
enum { FEW_CHANNELS = 16 };

typedef struct {
    ci_product product;
    bool depthwise; /* it is then one product, with a column for each channel */
    int run;        /* adjacent taps in a segment: 1, or a whole row of the kernel */
    int64_t segments;
    int64_t channels; /* that a product reads from each pixel */
    ci_blocks blocks;
    const float *weights, *shift, *zeros;
} state;

/* ---------------------------------------------------------------- planning */

/* A thread's scratch: each segment's pointers, then its offset in a window, then runs that the image's edge cuts. */
static int64_t scratch_floats(const ci_step *step) {
    const state *s = step->state;
    const int64_t patches = s->run > 1 ? s->run * s->channels * CI_MAX_STRIP_ROWS : 0;
    return s->segments * (2 * (CI_MAX_STRIP_ROWS + 1) + patches);
}

static void propose(ci_step *step, bool depthwise) {
    state *s = step->state;
    const ci_product *p = &s->product;
    if (!ci_product_match(step, step->node, CI_TAKE_ACTIVATIONS | CI_TAKE_RESIDUAL, &s->product))
        return;
    s->depthwise = p->groups > 1 && ci_product_is_depthwise(p);
    if (s->depthwise != depthwise)
        return;
    s->channels = depthwise ? p->in_channels : p->in_channels / p->groups;
    const bool adjacent = p->groups == 1 && p->dilation_w == 1 && p->input.pitch == s->channels;
    s->run = adjacent && s->channels < FEW_CHANNELS ? p->kernel_w : 1;
    s->segments = (int64_t)p->kernel_h * p->kernel_w / s->run;
    ci_offer_kernels(step, 0.8, 0.8, scratch_floats);
}

static void propose_dense(ci_step *step) { propose(step, false); }

static void propose_depthwise(ci_step *step) { propose(step, true); }

typedef struct {
    const ci_step *step;
    const float *scale;
    float *packed;
} packing;

/* The file has each output's weights as [channel][tap]; a panel has them as [tap][channel][output]. */
static void pack_panel(void *argument, int64_t index, int thread) {
    (void)thread;
    const packing *job = argument;
    const state *s = job->step->state;
    const ci_kernels *kernels = ci_kernels_of(job->step);
    const int64_t depth = s->blocks.sizes.depth, columns = s->blocks.sizes.columns;
    const int64_t taps = s->segments * s->run, channels = depth / taps;
    const int64_t group = index / s->blocks.panels, first = index % s->blocks.panels * s->blocks.panel_width;
    const int64_t width = ci_panel_width(kernels, columns, first);
    float *panel = job->packed + group * ci_packed_floats(kernels, depth, columns) + first * depth;
    float values[256];
    for (int64_t done = 0; done < depth; done += CI_COUNT(values))
        for (int64_t column = 0; column < ci_min(width, columns - first); column++) {
            const int64_t output = group * columns + first + column, count = ci_min(CI_COUNT(values), depth - done);
            ci_weight_read(s->product.head->weights[0], output * depth + done, count, values);
            for (int64_t i = 0, tap = done % taps, channel = done / taps; i < count; i++) {
                panel[(tap * channels + channel) * width + column] = values[i] * job->scale[output];
                if (++tap == taps) {
                    tap = 0;
                    channel++;
                }
            }
        }
}

static int64_t weight_floats(const ci_step *step) {
    const ci_product_sizes *sizes = &((const state *)step->state)->blocks.sizes;
    return sizes->count * ci_packed_floats(ci_kernels_of(step), sizes->depth, sizes->columns);
}

/* Fills the panels and then the shifts. The zeros after them stand for the image's padding. */
static cinfer_status pack(const void *argument, void *memory) {
    const ci_step *step = argument;
    const state *s = step->state;
    float *scale = malloc((size_t)s->product.out_channels * sizeof *scale);
    if (!scale)
        return ci_no_memory();
    packing job = {step, scale, memory};
    ci_product_fold(&s->product, scale, job.packed + weight_floats(step));
    ci_spread(step, (double)weight_floats(step), s->blocks.sizes.count * s->blocks.panels, pack_panel, &job);
    free(scale);
    return CINFER_OK;
}

static cinfer_status prepare(ci_step *step) {
    state *s = step->state;
    const ci_product *p = &s->product;
    const int64_t count = s->depthwise ? 1 : p->groups, depth = s->segments * s->run * (p->in_channels / p->groups);
    const ci_product_sizes sizes = {count, ci_product_pixels(p), depth, p->out_channels / count};
    s->blocks =
        ci_blocks_of(step, sizes, s->channels * ci_min((int64_t)p->stride_h * p->stride_w, s->segments * s->run));

    char layout[32];
    snprintf(layout, sizeof layout, "panels of %d", ci_kernels_of(step)->lanes);
    const int64_t zeros_at = ci_round_up(weight_floats(step) + p->out_channels, 16);
    const void *memory;
    CI_TRY(ci_product_constant(step, p, layout, (size_t)(zeros_at + p->kernel_w * s->channels) * sizeof(float), pack,
                               step, &memory));
    s->weights = memory;
    s->shift = s->weights + weight_floats(step);
    s->zeros = s->weights + zeros_at;
    return CINFER_OK;
}

/* ---------------------------------------------------------------- running */

/* Walks the output's pixels, and points to what each one reads. */
typedef struct {
    const float *image;
    int64_t x, y;
    const float **pointers;
    int64_t *offsets;
    float *patches;
} cursor;

static cursor cursor_at(const ci_step *step, const ci_block *block, int64_t pixel, int thread) {
    const state *s = step->state;
    const ci_product *p = &s->product;
    const int64_t image = pixel / p->out_w / p->out_h * p->in_h * p->in_w * p->input.pitch;
    const int64_t channel = s->depthwise ? block->first_column : block->product * s->channels;
    cursor c = {(const float *)p->input.node->tensor.data + image + channel, pixel % p->out_w,
                pixel / p->out_w % p->out_h, ci_thread_scratch(step, thread)};
    c.offsets = (int64_t *)(c.pointers + s->segments * CI_MAX_STRIP_ROWS);
    c.patches = (float *)(c.offsets + s->segments);
    for (int64_t y = 0, segment = 0; y < p->kernel_h; y++)
        for (int64_t x = 0; x < p->kernel_w; x += s->run)
            c.offsets[segment++] = (y * p->dilation_h * p->in_w + x * p->dilation_w) * p->input.pitch;
    return c;
}

/* For a window that reaches into the padding. */
static void point_at_edge(const state *s, const cursor *c, int row, int64_t top, int64_t left) {
    const ci_product *p = &s->product;
    int64_t slot = row;
    for (int64_t i = 0; i < p->kernel_h; i++)
        for (int64_t j = 0; j < p->kernel_w; j += s->run, slot += CI_MAX_STRIP_ROWS) {
            const int64_t y = top + i * p->dilation_h, x = left + j * p->dilation_w;
            const int64_t first = ci_max(x, 0), inside = ci_min(x + s->run, p->in_w) - first;
            if (y < 0 || y >= p->in_h || inside <= 0) {
                c->pointers[slot] = s->zeros;
                continue;
            }
            c->pointers[slot] = c->image + (y * p->in_w + first) * p->input.pitch;
            if (inside < s->run) {
                const size_t pixel_bytes = (size_t)s->channels * sizeof(float);
                float *patch = memset(c->patches + slot * s->run * s->channels, 0, (size_t)s->run * pixel_bytes);
                memcpy(patch + (first - x) * s->channels, c->pointers[slot], (size_t)inside * pixel_bytes);
                c->pointers[slot] = patch;
            }
        }
}

static void point_and_advance(const state *s, cursor *c, int rows) {
    const ci_product *p = &s->product;
    const int64_t last_top = p->in_h - 1 - (int64_t)(p->kernel_h - 1) * p->dilation_h;
    const int64_t last_left = p->in_w - 1 - (int64_t)(p->kernel_w - 1) * p->dilation_w;
    for (int row = 0; row < rows; row++) {
        const int64_t top = c->y * p->stride_h - p->pad_top, left = c->x * p->stride_w - p->pad_left;
        if (top >= 0 && top <= last_top && left >= 0 && left <= last_left) {
            const float *corner = c->image + (top * p->in_w + left) * p->input.pitch;
            for (int64_t segment = 0; segment < s->segments; segment++)
                c->pointers[segment * CI_MAX_STRIP_ROWS + row] = corner + c->offsets[segment];
        } else {
            point_at_edge(s, c, row, top, left);
        }
        if (++c->x < p->out_w)
            continue;
        c->x = 0;
        if (++c->y < p->out_h)
            continue;
        c->y = 0;
        c->image += (int64_t)p->in_h * p->in_w * p->input.pitch;
    }
}

static void compute_block(void *argument, int64_t index, int thread) {
    const ci_step *step = argument;
    const state *s = step->state;
    const ci_product *p = &s->product;
    const ci_kernels *kernels = ci_kernels_of(step);
    const ci_product_sizes *sizes = &s->blocks.sizes;
    const ci_block block = ci_block_at(&s->blocks, index);
    const int64_t channel = block.product * sizes->columns + block.first_column;
    ci_strip strip = {.columns = block.columns,
                      .segments = s->segments,
                      .length = sizes->depth / s->segments,
                      .right = s->weights + block.product * ci_packed_floats(kernels, sizes->depth, sizes->columns) +
                               block.first_column * sizes->depth,
                      .shift = s->shift + channel,
                      .residual_pitch = p->residual.pitch,
                      .output_pitch = p->output.pitch,
                      .activation = &p->activation};
    cursor c = cursor_at(step, &block, ci_strip_start(&s->blocks, block.first_strip, &strip), thread);
    strip.left = c.pointers;
    /* Weights come from main memory, so the strips of a band share out the fetching of the next stack's. */
    const int64_t band_strips = ci_ceil_div(s->blocks.strips, s->blocks.bands);
    const int64_t panel_rows = ci_ceil_div(block.columns, s->blocks.panel_width) * sizes->depth;
    const char *next_stack = (const char *)(strip.right + block.columns * sizes->depth);
    strip.ahead_step = block.followed ? ci_ceil_div(s->blocks.panel_width * (int64_t)sizeof(float), band_strips) : 0;
    for (int64_t i = block.first_strip; i < block.end_strip; i++) {
        const int64_t pixel = ci_strip_start(&s->blocks, i, &strip);
        point_and_advance(s, &c, strip.rows);
        strip.ahead = next_stack + i % band_strips * panel_rows * strip.ahead_step;
        if (p->residual.node)
            strip.residual = (const float *)p->residual.node->tensor.data + pixel * p->residual.pitch + channel;
        strip.output = (float *)p->output.node->tensor.data + pixel * p->output.pitch + channel;
        (s->depthwise ? kernels->multiply_columnwise : kernels->multiply)(&strip);
    }
}

static cinfer_status run(ci_step *step) {
    ci_for_blocks(step, &((const state *)step->state)->blocks, compute_block, step);
    return CINFER_OK;
}

const ci_impl ci_product_packed = {"product_packed", CI_CPU, sizeof(state), propose_dense, prepare, run};
const ci_impl ci_conv2d_depthwise_cpu = {"conv2d_depthwise_cpu", CI_CPU,  sizeof(state),
                                         propose_depthwise,      prepare, run};
