// Stands in for CUDA's header of bfloat16 types.
#pragma once

#include "intrinsics.h"

struct __nv_bfloat16 {
    uint16_t bits;

    __nv_bfloat16() = default;
    __nv_bfloat16(float x) {
        const uint32_t all = __float_as_uint(x);
        bits = x != x ? 0x7fff : (all + 0x7fff + (all >> 16 & 1)) >> 16;
    }
    operator float() const { return __uint_as_float((uint32_t)bits << 16); }
};

struct alignas(4) __nv_bfloat162 {
    __nv_bfloat16 x, y;
};

inline __nv_bfloat162 __floats2bfloat162_rn(float low, float high) { return {low, high}; }
inline __nv_bfloat162 __float2bfloat162_rn(float x) { return {x, x}; }

#define ON_PAIRS(name, result)                                                                                         \
    inline __nv_bfloat162 name(__nv_bfloat162 first, __nv_bfloat162 second) {                                          \
        const auto one = [](float a, float b) { return result; };                                                      \
        return {one(first.x, second.x), one(first.y, second.y)};                                                       \
    }
ON_PAIRS(__hadd2, a + b)
ON_PAIRS(__hmul2, (a * b))
ON_PAIRS(__hmax2_nan, a > b || isnan(a) ? a : b)
ON_PAIRS(__hmin2_nan, a < b || isnan(a) ? a : b)
#undef ON_PAIRS
