#include "kernels/cpu/blocks.h"
#include "core/threads.h"

#include <string.h>

enum {
    STACK_FLOATS = 48 * 1024, /* under half of the smaller second-level caches */
    BLOCKS_A_THREAD = 8,      /* so that a thread which is held up can be helped */
    LEAST_BLOCK_WORK = 100000 /* multiplications */
};

/* Threads form a grid of bands by columns. This gives the bands for which each thread reads least. */
static int64_t best_bands(const ci_blocks *b, int64_t threads, int64_t left_floats) {
    int64_t best = 1;
    double least = INFINITY;
    for (int64_t bands = 1; bands <= threads; bands++) {
        const int64_t across = ci_min(threads / bands, b->panels);
        const double read = (double)b->sizes.rows * (double)left_floats / (double)bands +
                            (double)b->sizes.columns * (double)b->sizes.depth / (double)across;
        if (threads % bands == 0 && read < least) {
            least = read;
            best = bands;
        }
    }
    return best;
}

static double work_of(const ci_product_sizes *s) {
    return (double)s->count * (double)s->rows * (double)s->depth * (double)s->columns;
}

ci_blocks ci_blocks_of(const ci_step *step, ci_product_sizes sizes, int64_t left_floats) {
    const ci_kernels *kernels = ci_kernels_of(step);
    ci_blocks b = {.sizes = sizes, .panel_width = 2 * (int64_t)kernels->lanes};
    b.strips = ci_ceil_div(sizes.rows, kernels->rows);
    b.panels = ci_ceil_div(sizes.columns, b.panel_width);

    const int64_t all_threads = ci_threads_count(step->context->threads);
    const int64_t threads = ci_ceil_div(all_threads, sizes.count);
    const int64_t bands = best_bands(&b, threads, left_floats);
    const int64_t cached_panels = ci_max(1, STACK_FLOATS / (sizes.depth * b.panel_width));
    b.bands = ci_min(bands, b.strips);
    b.across = threads / bands;
    b.stacks = ci_min(b.panels, ci_round_up(ci_ceil_div(b.panels, cached_panels), b.across));
    b.widest = ci_ceil_div(b.panels, b.stacks) * b.panel_width;

    const int64_t unsliced = sizes.count * b.bands * b.stacks;
    const double wanted = fmin((double)all_threads * BLOCKS_A_THREAD, work_of(&sizes) / LEAST_BLOCK_WORK);
    b.slices = all_threads == 1 ? 1 : ci_min(ci_ceil_div((int64_t)wanted + 1, unsliced), b.strips / b.bands);
    b.count = unsliced * b.slices;
    return b;
}

ci_block ci_block_at(const ci_blocks *b, int64_t index) {
    const int64_t stack = index / b->slices % b->stacks, band = index / b->slices / b->stacks;
    const int64_t slice = band % b->bands * b->slices + index % b->slices, product = band / b->bands;
    const int64_t first = ci_cut(b->panels, b->stacks, stack) * b->panel_width;
    const int64_t end = ci_min(ci_cut(b->panels, b->stacks, stack + 1) * b->panel_width, b->sizes.columns);
    return (ci_block){.product = product,
                      .first_strip = ci_cut(b->strips, b->bands * b->slices, slice),
                      .end_strip = ci_cut(b->strips, b->bands * b->slices, slice + 1),
                      .first_column = first,
                      .columns = end - first,
                      .stack = product * b->stacks + stack,
                      .followed = stack * b->across / b->stacks == (stack + 1) * b->across / b->stacks};
}

void ci_for_blocks(const ci_step *step, const ci_blocks *blocks,
                   void (*task)(void *argument, int64_t index, int thread), void *argument) {
    ci_spread(step, work_of(&blocks->sizes), blocks->count, task, argument);
}

void ci_pack_right(const ci_kernels *kernels, float *packed, ci_matrix m, float scale) {
    for (int64_t first = 0, width; first < m.columns; first += width) {
        width = ci_panel_width(kernels, m.columns, first);
        const int64_t used = ci_min(width, m.columns - first);
        if (used < width) /* stale values could be subnormal, and slow */
            memset(packed, 0, (size_t)(m.rows * width) * sizeof(float));
        for (int64_t row = 0; row < m.rows; row++, packed += width) {
            const float *from = m.data + row * m.row_step + first * m.column_step;
            if (m.column_step == 1)
                for (int64_t i = 0; i < used; i++)
                    packed[i] = scale * from[i];
            else
                for (int64_t i = 0; i < used; i++)
                    packed[i] = scale * from[i * m.column_step];
        }
    }
}

void ci_point_left(const float *pointers[CI_MAX_STRIP_ROWS], ci_matrix m, float *spare) {
    for (int64_t row = 0; row < m.rows; row++) {
        pointers[row] = m.data + row * m.row_step;
        if (m.column_step == 1)
            continue;
        for (int64_t i = 0; i < m.columns; i++)
            spare[row * m.columns + i] = pointers[row][i * m.column_step];
        pointers[row] = spare + row * m.columns;
    }
}

void ci_empty_workspaces(const ci_step *step) {
    for (int thread = 0; thread < ci_threads_count(step->context->threads); thread++)
        ((ci_workspace *)ci_thread_scratch(step, thread))->holds = -1;
}
