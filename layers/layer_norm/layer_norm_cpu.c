#include "core/threads.h"
#include "layer_norm/layer_norm.h"

#include <math.h>

static void normalize(void *argument, int64_t group, int thread) {
    (void)thread;
    const ci_node *node = argument;
    const ci_layer_norm_task t = ci_layer_norm_task_of(node);
    const float *input = (const float *)node->inputs[0]->tensor.data + group * t.rows * t.input_pitch;
    float *output = (float *)node->tensor.data + group * t.rows * t.output_pitch;
    const int64_t count = t.rows * t.columns;

    double mean = 0, variance = 0;
    for (int64_t i = 0; i < count; i++)
        mean += input[i / t.columns * t.input_pitch + i % t.columns];
    mean /= (double)count;
    for (int64_t i = 0; i < count; i++) {
        const double deviation = input[i / t.columns * t.input_pitch + i % t.columns] - mean;
        variance += deviation * deviation;
    }
    variance /= (double)count;

    for (int64_t i = 0; i < count; i++) {
        const int64_t row = i / t.columns, column = i % t.columns;
        const double normal = (input[row * t.input_pitch + column] - mean) / sqrt(variance + t.eps);
        const double weight = node->weights[0] ? ci_weight_at(node->weights[0], i) : 1;
        const double bias = node->weights[1] ? ci_weight_at(node->weights[1], i) : 0;
        output[row * t.output_pitch + column] = (float)(normal * weight + bias);
    }
}

static void propose(ci_step *step) { ci_offer(step, ci_roofline(step, 0.02, 1)); }

static cinfer_status run(ci_step *step) {
    ci_parallel(step->context->threads, ci_layer_norm_task_of(step->node).groups, normalize, step->node);
    return CINFER_OK;
}

const ci_impl ci_layer_norm_cpu = {.name = "layer_norm_cpu", .backend = CI_CPU, .propose = propose, .run = run};
