/* Small helpers for writing a layer type. */
#pragma once

#include "core/step.h"

#include <float.h>
#include <inttypes.h>
#include <limits.h>
#include <math.h>

/* The largest height, width, kernel or padding of an image layer: sums of a few of them fit an int. */
#define CI_MAX_SIDE (1 << 28)

#define ci_bad_shape(...) ci_fail(CINFER_ERROR_FORMAT, __VA_ARGS__)

/* Two entries of `impls` that share their host code, which reaches the device through CI_ON_DEVICE. */
#define CI_CPU_AND_CUDA(stem, ...)                                                                                     \
    &(const ci_impl){.name = stem "_cpu", .backend = CI_CPU, __VA_ARGS__},                                             \
        CI_IF_CUDA(&(const ci_impl){.name = stem "_cuda", .backend = CI_NATIVE, __VA_ARGS__})

/* Calls `stem`_on_cpu or `stem`_on_gpu. */
#ifdef CI_WITH_CUDA
#define CI_ON_DEVICE(stem, step, ...)                                                                                  \
    ((step)->impl->backend == CI_CPU ? stem##_on_cpu(step, __VA_ARGS__) : stem##_on_gpu(step, __VA_ARGS__))
#else
#define CI_ON_DEVICE(stem, step, ...) stem##_on_cpu(step, __VA_ARGS__)
#endif

CI_C_BEGIN

/* The shape rule of a layer whose result has its first input's shape. */
cinfer_status ci_same_shape(ci_node *node);
/* The score rule of a layer that only moves or mixes its inputs' values. */
ci_score_effect ci_keeps_scores(const void *attrs);
/* The rule of a layer that works element by element. */
int ci_mixes_none(const ci_node *node);
/* These check the first input. An image has rank 4 and sides of at most CI_MAX_SIDE. */
cinfer_status ci_need_rank(const ci_node *node, int least);
cinfer_status ci_need_image(const ci_node *node);
cinfer_status ci_need_axis(const ci_node *node, int64_t axis);
/* The set of the first input's axes that a list names, each once. */
cinfer_status ci_axis_set(const ci_node *node, const ci_ints *axes, unsigned *set);
/* The shape rule of a layer whose inputs broadcast against each other. */
cinfer_status ci_broadcast_shape(ci_node *node);
/* The widest type of the inputs from `first` on if all are whole, else what the node's precision stores. */
ci_dtype ci_common_type(const ci_node *node, int first);
/* The type rule of a layer that only moves values, whole ones included. */
ci_dtype ci_keeps_whole(const ci_node *node, int input);
/* An input's own type, so that reading it rounds nothing. For a quantised one, what the node's precision stores. */
ci_dtype ci_type_as_given(const ci_node *node, int input);
/* Are its inputs and its result neither whole nor quantised? */
bool ci_has_only_floats(const ci_node *node);
/* The shape that a list of at most CI_MAX_RANK sizes gives. */
cinfer_status ci_shape_of_list(const ci_ints *list, ci_shape *shape);

CI_C_END

static inline const ci_tensor *ci_input_of(const ci_node *node, int index) { return &node->inputs[index]->tensor; }

/* An axis of the first input, counted from the start. */
static inline int ci_axis_of(const ci_node *node, int64_t axis) {
    return (int)(axis < 0 ? axis + ci_input_of(node, 0)->shape.rank : axis);
}

static inline void *ci_element_at(const ci_tensor *tensor, int64_t offset) {
    return (char *)tensor->data + offset * (int64_t)ci_dtype_size(tensor->dtype);
}

/* A NaN on either side is the result. */
CI_INLINE float ci_larger(float a, float b) { return b > a || b != b ? b : a; }
CI_INLINE float ci_smaller(float a, float b) { return b < a || b != b ? b : a; }
