// Stands in for CUDA's header of half-precision types.
#pragma once

#include "intrinsics.h"

using half = _Float16;
struct alignas(4) half2 {
    half x, y;
};

inline half2 __floats2half2_rn(float low, float high) { return {(half)low, (half)high}; }
inline half2 __float2half2_rn(float x) { return {(half)x, (half)x}; }
inline float2 __half22float2(half2 v) { return {v.x, v.y}; }

#define ON_PAIRS(name, result)                                                                                         \
    inline half2 name(half2 first, half2 second) {                                                                     \
        const auto one = [](float a, float b) { return (half)(result); };                                              \
        return {one(first.x, second.x), one(first.y, second.y)};                                                       \
    }
ON_PAIRS(__hadd2, a + b)
ON_PAIRS(__hmul2, (a * b))
ON_PAIRS(__hmax2_nan, a > b || isnan(a) ? a : b)
ON_PAIRS(__hmin2_nan, a < b || isnan(a) ? a : b)
#undef ON_PAIRS
