/* The inner loops of the fast CPU layers. kernel_source.h has them once, and each instruction set compiles it. */
#pragma once

#include "activation/activation.h"

#define CI_MAX_STRIP_ROWS 8

/* A few rows of
 *
 *     output = activation(left * right + shift + residual)
 *
 * `left` is read in place, so a row comes in `segments` pieces of `length` values: the taps of a convolution. `right`
 * is packed in panels, each [segments * length][2 * lanes]; the last is only `lanes` wide if that holds the rest. */
typedef struct {
    int rows;
    int64_t columns, segments, length;
    const float *const *left; /* [segments][CI_MAX_STRIP_ROWS] */
    const float *right;
    const float *shift, *residual; /* each may be NULL */
    float *output;
    int64_t residual_pitch, output_pitch;
    const ci_activation *activation; /* or NULL */
    /* Memory to prefetch for a later strip, or NULL. It moves on by so many bytes for each row of a panel. */
    const char *ahead;
    int64_t ahead_step;
} ci_strip;

/* Evenly spaced pixels of adjacent channels. Steps are in elements. */
typedef struct {
    const float *first;
    int64_t rows, columns, channels, row_step, column_step;
} ci_patch;

typedef struct {
    int lanes; /* floats in a vector */
    int rows;  /* the most in a strip */
    bool (*usable)(void);
    void (*multiply)(const ci_strip *strip);
    /* With `length` 1, but each column takes its own value from each segment: a depthwise convolution. */
    void (*multiply_columnwise)(const ci_strip *strip);
    /* Each channel's largest value, or its sum times `scale`. */
    void (*pool)(float *output, const ci_patch *patch, bool largest, float scale);
    void (*normalize)(float *output, const float *input, int64_t count, const float *weight, const float *bias,
                      float eps);
    /* The output may be the input. A row that is all minus infinity gives zero times `if_empty`. */
    void (*softmax)(float *output, const float *input, int64_t count, float if_empty);
} ci_kernels;

/* Offers the step once for each instruction set that this processor has. The shares, as in ci_roofline, are those of
 * the widest. `scratch_floats`, if not NULL, gives what one thread needs. */
void ci_offer_kernels(ci_step *step, double memory_share, double arithmetic_share,
                      int64_t (*scratch_floats)(const ci_step *step));
/* The instruction set of a step so offered, and a thread's part of its scratch. */
const ci_kernels *ci_kernels_of(const ci_step *step);
void *ci_thread_scratch(const ci_step *step, int thread);

/* ci_parallel, but on the caller alone if `work`, in multiplications or the like, would not repay a hand-off. */
void ci_spread(const ci_step *step, double work, int64_t items, void (*task)(void *argument, int64_t item, int thread),
               void *argument);

/* Where part number `part` starts when `total` is cut into nearly equal `parts`. */
static inline int64_t ci_cut(int64_t total, int64_t parts, int64_t part) {
    return total / parts * part + total % parts * part / parts;
}
