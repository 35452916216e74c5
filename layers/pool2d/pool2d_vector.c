#include "kernels/cpu/kernels.h"
#include "pool2d/pool2d.h"

enum { WORK_A_FLOAT = 8 };

typedef struct {
    const ci_kernels *kernels;
    const ci_tensor *input, *output;
    bool largest;
    ci_window rows, columns;
} job;

static void pool_row(void *argument, int64_t item, int thread) {
    (void)thread;
    const job *j = argument;
    const int64_t image = item / j->rows.out, y = item % j->rows.out, channels = j->input->shape.dims[1];
    const int64_t *in = j->input->strides, *out = j->output->strides;
    const ci_taps rows = ci_window_taps(&j->rows, (int)y);
    for (int x = 0; x < j->columns.out; x++) {
        const ci_taps columns = ci_window_taps(&j->columns, x);
        const float scale = 1 / ((float)rows.divisor * (float)columns.divisor);
        float *pixel = ci_element_at(j->output, image * out[0] + y * out[2] + x * out[3]);
        if (rows.count && columns.count) {
            const float *first = ci_element_at(j->input, image * in[0] + rows.first * in[2] + columns.first * in[3]);
            const ci_patch patch = {
                first, rows.count, columns.count, channels, in[2] * j->rows.dilation, in[3] * j->columns.dilation};
            j->kernels->pool(pixel, &patch, j->largest, scale);
        } else { /* a dilated window can step over the whole image */
            for (int64_t channel = 0; channel < channels; channel++)
                pixel[channel] = j->largest ? -INFINITY : 0 * scale;
        }
    }
}

static void propose(ci_step *step) { ci_offer_kernels(step, 0.7, 1, NULL); }

static cinfer_status run(ci_step *step) {
    const ci_node *node = step->node;
    job j = {.kernels = ci_kernels_of(step),
             .input = ci_input_of(node, 0),
             .output = &node->tensor,
             .largest = ((const ci_pool2d *)node->attrs)->mode == CI_POOL_MAX,
             .rows = ci_pool2d_window(node, 0),
             .columns = ci_pool2d_window(node, 1)};
    ci_spread(step, (double)ci_shape_count(&j.input->shape) * WORK_A_FLOAT, j.input->shape.dims[0] * j.rows.out,
              pool_row, &j);
    return CINFER_OK;
}

const ci_impl ci_pool2d_vector = {.name = "pool2d_vector", .backend = CI_CPU, .propose = propose, .run = run};
