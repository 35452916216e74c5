// Stands in for CUDA's header of half-precision types.
#pragma once

#include "intrinsics.h"

using half = _Float16;
using __half = half;
struct alignas(4) half2 {
    half x, y;
};
using __half2 = half2;

inline float __half2float(half x) { return x; }
inline half __float2half(float x) { return x; }
inline half __float2half_rn(float x) { return x; }
inline half __int2half_rn(int x) { return (float)x; }
inline half __ushort_as_half(uint16_t x) { return __builtin_bit_cast(half, x); }
inline uint16_t __half_as_ushort(half x) { return __builtin_bit_cast(uint16_t, x); }
inline bool __hisnan(half x) { return isnan((float)x); }
inline int __hisinf(half x) { return __builtin_isinf_sign((float)x); }

inline half2 make_half2(half low, half high) { return {low, high}; }
inline half2 __halves2half2(half low, half high) { return {low, high}; }
inline half2 __half2half2(half x) { return {x, x}; }
inline half2 __floats2half2_rn(float low, float high) { return {(half)low, (half)high}; }
inline half2 __float2half2_rn(float x) { return {(half)x, (half)x}; }
inline half2 __float22half2_rn(float2 v) { return {(half)v.x, (half)v.y}; }
inline float2 __half22float2(half2 v) { return {v.x, v.y}; }
inline float __low2float(half2 v) { return v.x; }
inline float __high2float(half2 v) { return v.y; }
inline half __low2half(half2 v) { return v.x; }
inline half __high2half(half2 v) { return v.y; }
inline half2 __low2half2(half2 v) { return {v.x, v.x}; }
inline half2 __high2half2(half2 v) { return {v.y, v.y}; }
inline half2 __lowhigh2highlow(half2 v) { return {v.y, v.x}; }
inline half2 __lows2half2(half2 a, half2 b) { return {a.x, b.x}; }
inline half2 __highs2half2(half2 a, half2 b) { return {a.y, b.y}; }

#define ON_HALVES(one, two, result)                                                                                    \
    inline half one(half first, half second) {                                                                         \
        const float a = first, b = second;                                                                             \
        return result;                                                                                                 \
    }                                                                                                                  \
    inline half2 two(half2 a, half2 b) { return {one(a.x, b.x), one(a.y, b.y)}; }
ON_HALVES(__hadd, __hadd2, a + b)
ON_HALVES(__hsub, __hsub2, a - b)
ON_HALVES(__hmul, __hmul2, (a * b))
ON_HALVES(__hmax, __hmax2, fmaxf(a, b))
ON_HALVES(__hmin, __hmin2, fminf(a, b))
ON_HALVES(__hmax_nan, __hmax2_nan, a > b || isnan(a) ? a : b)
ON_HALVES(__hmin_nan, __hmin2_nan, a < b || isnan(a) ? a : b)
#undef ON_HALVES

inline half __hfma(half a, half b, half c) { return fmaf(a, b, c); }
inline half2 __hfma2(half2 a, half2 b, half2 c) { return {__hfma(a.x, b.x, c.x), __hfma(a.y, b.y, c.y)}; }
inline half2 __hfma2_sat(half2 a, half2 b, half2 c) {
    return __floats2half2_rn(__saturatef(fmaf(a.x, b.x, c.x)), __saturatef(fmaf(a.y, b.y, c.y)));
}
inline half2 __habs2(half2 v) { return __floats2half2_rn(fabsf(v.x), fabsf(v.y)); }
inline half2 operator+(half2 a, half2 b) { return __hadd2(a, b); }
inline half2 operator-(half2 a, half2 b) { return __hsub2(a, b); }
inline half2 operator*(half2 a, half2 b) { return __hmul2(a, b); }
inline half2 &operator+=(half2 &a, half2 b) { return a = a + b; }
inline half2 &operator*=(half2 &a, half2 b) { return a = a * b; }
