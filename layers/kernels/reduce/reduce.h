/* The engine behind reductions, global pooling and the statistics of norms. */
#pragma once

#include "common/walk.h"

CI_C_BEGIN

typedef enum {
    CI_SUM,
    CI_MEAN,
    CI_LARGEST,
    CI_SMALLEST,
    CI_PRODUCT,
    CI_L1,
    CI_L2,
    CI_SUM_SQUARE,
    CI_LOG_SUM,
    CI_LOG_SUM_EXP
} ci_reducer;

/* output = function(input - centre) over a set of axes, on which the output has size 1. The output may be fp32 where
 * the input is not. The centre is NULL, or fp32 and of the output's shape. */
typedef struct {
    ci_reducer function;
    unsigned axes;
    const ci_tensor *input, *output, *centre;
} ci_reduction;

cinfer_status ci_reduction_on_cpu(ci_step *step, const ci_reduction *job);
cinfer_status ci_reduction_on_gpu(ci_step *step, const ci_reduction *job);

/* Where few long lines would leave a GPU idle, each is cut into parts, whose totals go to this tensor at the start of
 * the step's scratch. They lie along `axis`. It needs no `data` in the job, and gives the tensor's bytes, or 0. */
size_t ci_reduction_parts(const ci_step *step, const ci_reduction *job, ci_tensor *parts, int *axis);
size_t ci_reduction_scratch(const ci_step *step, const ci_reduction *job);

/* A reduce layer's function, and the set of its input's axes that it reduces. */
ci_reducer ci_reduce_function(const ci_node *node, unsigned *axes);
/* Is it a reduce layer that takes the mean over an image's height and width? */
bool ci_reduce_is_image_mean(const ci_node *node);

CI_C_END

/* Totals are double on the CPU, and float in kernels. */
#ifdef __cplusplus
typedef float ci_total;
#else
typedef double ci_total;
#endif

/* A reduction is finish(combine(start, term(x[0]), term(x[1]), ...)), combined in any order. */
CI_INLINE ci_total ci_reduce_start(ci_reducer f) {
    return f == CI_LARGEST || f == CI_LOG_SUM_EXP ? -INFINITY : f == CI_SMALLEST ? INFINITY : f == CI_PRODUCT ? 1 : 0;
}

CI_INLINE ci_total ci_reduce_term(ci_reducer f, ci_total x) {
    return f == CI_L1 ? fabs(x) : f == CI_L2 || f == CI_SUM_SQUARE ? x * x : x;
}

CI_INLINE ci_total ci_reduce_combine(ci_reducer f, ci_total a, ci_total b) {
    switch (f) {
    case CI_LARGEST:
        return ci_larger((float)a, (float)b);
    case CI_SMALLEST:
        return ci_smaller((float)a, (float)b);
    case CI_PRODUCT:
        return a * b;
    case CI_LOG_SUM_EXP: /* equal infinities have no difference */
        return (a > b ? a : b) + log1p(exp(a == b ? 0 : -fabs(a - b)));
    default:
        return a + b;
    }
}

CI_INLINE float ci_reduce_finish(ci_reducer f, ci_total total, ci_total count) {
    return (float)(f == CI_MEAN ? total / count : f == CI_L2 ? sqrt(total) : f == CI_LOG_SUM ? log(total) : total);
}
