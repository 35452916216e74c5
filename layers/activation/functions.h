/* Every function of an activation layer. It is apart from activation.h to keep fused kernels small. */
#pragma once

#include "activation/activation.h"

CI_INLINE float ci_softplus(float x) { return (x > 0 ? x : 0) + log1pf(expf(-fabsf(x))); }

CI_INLINE float ci_apply_function(const ci_activation *a, float x) {
    const float alpha = a->alpha, beta = a->beta;
    switch (a->function) {
    case CI_ELU:
        return x > 0 ? x : alpha * expm1f(x);
    case CI_SELU:
        return beta * (x > 0 ? x : alpha * expm1f(x));
    case CI_CELU:
        return x > 0 ? x : alpha * expm1f(x / alpha);
    case CI_TANH:
        return tanhf(x);
    case CI_MISH:
        return x * tanhf(ci_softplus(x));
    case CI_SOFTPLUS:
        return ci_softplus(beta * x) / beta;
    case CI_SOFTSIGN:
        return x / (1 + fabsf(x));
    case CI_LOG_SIGMOID:
        return -ci_softplus(-x);
    case CI_THRESHOLD:
        return x <= alpha ? beta : x;
    case CI_SHRINK:
        return fabsf(x) <= alpha ? 0 : x < 0 ? x + beta : x - beta;
    case CI_EXP:
        return expf(x);
    case CI_EXPM1:
        return expm1f(x);
    case CI_LOG:
        return logf(x);
    case CI_LOG1P:
        return log1pf(x);
    case CI_SQRT:
        return sqrtf(x);
    case CI_RSQRT:
        return 1 / sqrtf(x);
    case CI_ABS:
        return fabsf(x);
    case CI_NEG:
        return -x;
    case CI_RECIPROCAL:
        return 1 / x;
    case CI_ERF:
        return erff(x);
    case CI_FLOOR:
        return floorf(x);
    case CI_CEIL:
        return ceilf(x);
    case CI_ROUND:
        return rintf(x);
    case CI_TRUNC:
        return truncf(x);
    case CI_SIGN:
        return x > 0 ? 1 : x < 0 ? -1 : x;
    case CI_SIN:
        return sinf(x);
    case CI_COS:
        return cosf(x);
    case CI_TAN:
        return tanf(x);
    case CI_ASIN:
        return asinf(x);
    case CI_ACOS:
        return acosf(x);
    case CI_ATAN:
        return atanf(x);
    case CI_SINH:
        return sinhf(x);
    case CI_COSH:
        return coshf(x);
    case CI_ASINH:
        return asinhf(x);
    case CI_ACOSH:
        return acoshf(x);
    case CI_ATANH:
        return atanhf(x);
    default:
        return ci_activate(a, x);
    }
}
