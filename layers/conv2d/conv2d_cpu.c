/* The definition of a convolution. */
#include "conv2d/conv2d.h"
#include "core/threads.h"

typedef struct {
    const ci_node *node;
    const float *filter, *bias;
} convolution;

static float convolve(const convolution *c, int64_t n, int64_t k, int64_t y, int64_t x) {
    const ci_conv2d *conv = c->node->attrs;
    const ci_tensor *in = ci_input_of(c->node, 0);
    const int64_t channels = in->shape.dims[1] / conv->groups, taps = (int64_t)conv->kernel[0] * conv->kernel[1];
    const int64_t first_channel = k / (conv->out_channels / conv->groups) * channels;
    const int64_t top = y * conv->stride[0] - ci_conv2d_padding(c->node, 0);
    const int64_t left = x * conv->stride[1] - ci_conv2d_padding(c->node, 1);
    double sum = c->bias ? c->bias[k] : 0;
    for (int64_t i = 0; i < conv->kernel[0]; i++)
        for (int64_t j = 0; j < conv->kernel[1]; j++) {
            const int64_t row = top + i * conv->dilation[0], column = left + j * conv->dilation[1];
            if (row < 0 || row >= in->shape.dims[2] || column < 0 || column >= in->shape.dims[3])
                continue;
            const float *pixel = ci_element_at(in, n * in->strides[0] + row * in->strides[2] + column * in->strides[3]);
            const float *tap = c->filter + k * channels * taps + i * conv->kernel[1] + j;
            for (int64_t channel = 0; channel < channels; channel++)
                sum += (double)pixel[first_channel + channel] * tap[channel * taps];
        }
    return (float)sum;
}

static void convolve_row(void *argument, int64_t item, int thread) {
    (void)thread;
    const convolution *c = argument;
    const ci_tensor *out = &c->node->tensor;
    const int64_t n = item / out->shape.dims[2], y = item % out->shape.dims[2];
    float *row = ci_element_at(out, n * out->strides[0] + y * out->strides[2]);
    for (int64_t k = 0; k < out->shape.dims[1]; k++)
        for (int64_t x = 0; x < out->shape.dims[3]; x++)
            row[x * out->strides[3] + k] = convolve(c, n, k, y, x);
}

static cinfer_status prepare(ci_step *step) {
    convolution *c = step->state;
    c->node = step->node;
    CI_TRY(ci_constant_floats(step, step->node, 0, &c->filter));
    return ci_constant_floats(step, step->node, 1, &c->bias);
}

static cinfer_status run(ci_step *step) {
    const ci_shape *shape = &step->node->tensor.shape;
    ci_parallel(step->context->threads, shape->dims[0] * shape->dims[2], convolve_row, step->state);
    return CINFER_OK;
}

const ci_impl ci_conv2d_cpu = {
    .name = "conv2d_cpu", .backend = CI_CPU, .state_size = sizeof(convolution), .prepare = prepare, .run = run};
