/* Functions of one element, defined once for the CPU, the GPU and the layers that absorb them. */
#pragma once

#include "core/base.h"

#include <math.h>

/* Those up to CI_LAST_FUSED can end a fused step. */
typedef enum {
    CI_IDENTITY,
    CI_RELU,
    CI_RELU6,
    CI_CLIP,
    CI_LEAKY_RELU,
    CI_HARD_SIGMOID,
    CI_HARD_SWISH,
    CI_SIGMOID,
    CI_SILU,
    CI_GELU,
    CI_GELU_TANH,
    CI_ELU,
    CI_SELU,
    CI_CELU,
    CI_TANH,
    CI_MISH,
    CI_SOFTPLUS,
    CI_SOFTSIGN,
    CI_LOG_SIGMOID,
    CI_THRESHOLD,
    CI_SHRINK,
    CI_EXP,
    CI_EXPM1,
    CI_LOG,
    CI_LOG1P,
    CI_SQRT,
    CI_RSQRT,
    CI_ABS,
    CI_NEG,
    CI_RECIPROCAL,
    CI_ERF,
    CI_FLOOR,
    CI_CEIL,
    CI_ROUND,
    CI_TRUNC,
    CI_SIGN,
    CI_SIN,
    CI_COS,
    CI_TAN,
    CI_ASIN,
    CI_ACOS,
    CI_ATAN,
    CI_SINH,
    CI_COSH,
    CI_ASINH,
    CI_ACOSH,
    CI_ATANH,
    CI_LAST_FUSED = CI_GELU_TANH
} ci_function;

/* The attributes of an activation layer. A zeroed one changes nothing. */
typedef struct {
    ci_function function;
    float alpha, beta, min, max;
} ci_activation;

/* As a gate, the residual multiplies the activation's result. */
typedef enum { CI_NO_RESIDUAL, CI_BEFORE_ACTIVATION, CI_AFTER_ACTIVATION, CI_AS_GATE } ci_residual_place;

/* A NaN passes through. */
CI_INLINE float ci_clamp(float x, float low, float high) {
    x = x < low ? low : x;
    return x > high ? high : x;
}

/* The functions that can be fused. layers/activation/functions.h has the rest. */
CI_INLINE float ci_activate(const ci_activation *a, float x) {
    switch (a->function) {
    case CI_RELU:
    case CI_RELU6:
    case CI_CLIP:
        return ci_clamp(x, a->min, a->max);
    case CI_LEAKY_RELU:
        return x < 0 ? a->alpha * x : x;
    case CI_HARD_SIGMOID:
        return ci_clamp(a->alpha * x + a->beta, 0, 1);
    case CI_HARD_SWISH:
        return x * ci_clamp(x / 6 + 0.5f, 0, 1);
    case CI_SIGMOID:
        return 1 / (1 + expf(-x));
    case CI_SILU:
        return x / (1 + expf(-x));
    case CI_GELU:
        return 0.5f * x * erfcf(-0.70710678f * x);
    case CI_GELU_TANH:
        return 0.5f * x * (1 + tanhf(0.79788456f * (x + 0.044715f * x * x * x)));
    default:
        return x;
    }
}
