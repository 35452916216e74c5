/* The engine behind every layer that computes each element from the same position of its inputs. */
#pragma once

#include "activation/activation.h"
#include "common/walk.h"

CI_C_BEGIN

typedef enum { CI_FIRST, CI_ADD, CI_SUB, CI_MUL, CI_DIV, CI_POW, CI_MIN, CI_MAX, CI_PRELU, CI_MUL_ADD } ci_operation;

/* output = activation(operation(inputs)). The inputs broadcast, and may have negative strides. The first has the
 * output's element type; so has the second, unless it is fp32. Only CI_MUL_ADD has a third, and needs both in fp32. */
typedef struct {
    ci_operation operation;
    ci_activation activation;
    const ci_tensor *output, *inputs[3];
} ci_elementwise;

cinfer_status ci_elementwise_on_cpu(ci_step *step, const ci_elementwise *job);
cinfer_status ci_elementwise_on_gpu(ci_step *step, const ci_elementwise *job);

/* Runs any chain of such layers in one kernel: see program.cuh. */
extern const ci_impl ci_elementwise_program;
/* The entries of `impls` for a layer that a program can compute too. */
#define CI_ELEMENTWISE_IMPLS(stem, ...) CI_CPU_AND_CUDA(stem, __VA_ARGS__) CI_IF_CUDA(&ci_elementwise_program)

/* The share of the memory's rate at which the engine can read a node's inputs for it. */
double ci_elementwise_share(const ci_step *step, const ci_node *node);

/* A copy on the step's device, between tensors of one element type. */
cinfer_status ci_move(ci_step *step, const ci_tensor *to, const ci_tensor *from);

/* A `propose` that offers the node alone, and together with an activation that follows it. */
void ci_propose_with_activation(ci_step *step);
/* The job that ends such a step, from its operands. */
cinfer_status ci_finish_elementwise(ci_step *step, ci_operation operation, const ci_tensor *second,
                                    const ci_tensor *third);

/* Floats that broadcast along axis 1 of `like`: one for each channel, or one for all. */
ci_tensor ci_per_channel(const ci_tensor *like, const float *values, int64_t count);

CI_C_END

CI_INLINE float ci_operate(ci_operation operation, float a, float b, float c) {
    switch (operation) {
    case CI_ADD:
        return a + b;
    case CI_SUB:
        return a - b;
    case CI_MUL:
        return a * b;
    case CI_DIV:
        return a / b;
    case CI_POW:
        return b == 2 ? a * a : powf(a, b);
    case CI_MIN:
        return ci_smaller(a, b);
    case CI_MAX:
        return ci_larger(a, b);
    case CI_PRELU:
        return a < 0 ? a * b : a;
    case CI_MUL_ADD:
        return a * b + c;
    default:
        return a;
    }
}

static inline ci_walk ci_elementwise_walk(const ci_elementwise *job) {
    const ci_tensor *const tensors[] = {job->output, job->inputs[0], job->inputs[1], job->inputs[2]};
    return ci_walk_of(tensors, CI_ALL_AXES);
}
