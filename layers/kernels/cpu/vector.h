/* Arithmetic on vectors of LANES floats, for a file that has defined LANES and the attribute TARGET. */
#pragma once

#include "activation/activation.h"

#define INLINE static inline __attribute__((always_inline)) TARGET
#define UNROLLED(i, count) _Pragma("GCC unroll 16") for (int64_t i = 0; (i) < (count); (i)++)

typedef float vector __attribute__((vector_size(4 * LANES)));
typedef float unaligned __attribute__((vector_size(4 * LANES), aligned(4)));
typedef int32_t integers __attribute__((vector_size(4 * LANES)));

/* Each instruction set defines these. The first two give `b` if either is NaN; `count` is from 1 to LANES - 1. */
INLINE vector larger(vector a, vector b);
INLINE vector smaller(vector a, vector b);
INLINE vector load_part(const float *from, int count);
INLINE void store_part(float *to, vector value, int count);

/* These touch `count` floats, or a whole vector if that is fewer. Lanes that are not loaded are zero. */
INLINE vector load(const float *from, int64_t count) {
    if (__builtin_expect(count >= LANES, 1))
        return *(const unaligned *)from;
    return load_part(from, (int)count);
}
INLINE void store(float *to, vector value, int64_t count) {
    if (__builtin_expect(count >= LANES, 1))
        *(unaligned *)to = value;
    else
        store_part(to, value, (int)count);
}

INLINE vector all(float x) { return x - (vector){0}; }

INLINE vector choose(integers mask, vector yes, vector no) {
    return (vector)((mask & (integers)yes) | (~mask & (integers)no));
}

INLINE integers first_lanes(int64_t count) {
    static const float numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return *(const unaligned *)numbers < (float)count;
}

/* Replaces the lanes from `count` on. */
INLINE vector padded(vector x, int64_t count, float filler) {
    return count >= LANES ? x : choose(first_lanes(count), x, all(filler));
}

INLINE float sum_of_lanes(vector x) {
    float sum = 0;
    UNROLLED (i, LANES)
        sum += x[i];
    return sum;
}

/* A NaN passes through. */
INLINE vector clamp(vector x, float low, float high) { return smaller(all(high), larger(all(low), x)); }

/* 2^n * e^r, with Taylor's series for |r| < 0.35. The relative error is under 3e-7; results under 2e-38 are zero. */
INLINE vector exponential(vector x) {
    const float rounder = 0x1.8p23f + 127; /* adding it leaves the biased exponent in the lowest bits */
    const vector limited = clamp(x, -87, 89), shifted = limited * 1.44269504f + rounder, n = shifted - rounder;
    const vector r = limited - n * 0.693359375f + n * 2.12194440e-4f;
    const vector tail = 0.5f + r * (1.f / 6 + r * (1.f / 24 + r * (1.f / 120 + r * (1.f / 720))));
    const vector power = (vector)(((integers)shifted & 255) << 23);
    return choose(x < -87, all(0), power * (1 + r * (1 + r * tail)));
}

/* With erfc from Abramowitz and Stegun's formula 7.1.26, whose error is under 1.5e-7. */
INLINE vector gelu(vector x) {
    const vector t = 1 / (1 + 0.3275911f * 0.70710678f * larger(x, -x));
    const vector series =
        0.254829592f + t * (-0.284496736f + t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f)));
    const vector tail = 0.5f * t * series * exponential(-0.5f * x * x);
    return x * choose(x < 0, tail, 1 - tail);
}

/* ci_activate, for the functions after CI_CLIP that can be fused. */
INLINE vector activate(const ci_activation *a, vector x) {
    switch (a->function) {
    case CI_LEAKY_RELU:
        return choose(x < 0, a->alpha * x, x);
    case CI_HARD_SIGMOID:
        return clamp(a->alpha * x + a->beta, 0, 1);
    case CI_HARD_SWISH:
        return x * clamp(x * (1.f / 6) + 0.5f, 0, 1);
    case CI_SIGMOID:
        return 1 / (1 + exponential(-x));
    case CI_SILU:
        return x / (1 + exponential(-x));
    case CI_GELU_TANH:
        return x / (1 + exponential(x * (-1.59576912f - 0.07135482f * x * x)));
    default:
        return gelu(x);
    }
}
