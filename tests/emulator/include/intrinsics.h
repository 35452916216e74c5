// What nvcc gives every kernel file without an include.
#pragma once

#include <cuda_runtime_api.h>
#include <math.h>
#include <stdint.h>
#include <string.h>
#include <type_traits>

#define __host__
#define __device__
#define __global__
#define __constant__
#define __grid_constant__
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)
#define __maxnreg__(count)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __builtin_assume(condition) ((void)0)
// This gathers all static shared arrays in one stretch of memory, which the scheduler poisons and swaps.
#define __shared__ static thread_local

extern dim3 threadIdx, blockIdx, blockDim, gridDim;
constexpr int warpSize = 32;

// As a default argument, the caller's place in the source.
struct Site {
    const char *file;
    int line;
    Site(const char *file = __builtin_FILE(), int line = __builtin_LINE()) : file(file), line(line) {}
};

namespace emulator {
[[noreturn]] void fail(const char *format, ...) __attribute__((format(printf, 1, 2)));
uint64_t shuffle(uint32_t mask, uint64_t value, int source, Site site);
int lane();
// Lets all other threads run.
void yield(Site site);
} // namespace emulator

// ---------------------------------------------------------------- vectors

#define VECTORS(name, T)                                                                                               \
    struct alignas(2 * sizeof(T)) name##2 {                                                                            \
        T x, y;                                                                                                        \
    };                                                                                                                 \
    struct name##3 {                                                                                                   \
        T x, y, z;                                                                                                     \
    };                                                                                                                 \
    struct alignas(4 * sizeof(T)) name##4 {                                                                            \
        T x, y, z, w;                                                                                                  \
    };                                                                                                                 \
    inline name##2 make_##name##2(T x, T y) { return {x, y}; }                                                         \
    inline name##3 make_##name##3(T x, T y, T z) { return {x, y, z}; }                                                 \
    inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
VECTORS(float, float)
VECTORS(int, int)
VECTORS(uint, unsigned)
VECTORS(short, short)
VECTORS(ushort, unsigned short)
VECTORS(uchar, unsigned char)
#undef VECTORS

// ---------------------------------------------------------------- threads together

int __syncthreads_count(int predicate, Site site = {});
inline void __syncthreads(Site site = {}) { __syncthreads_count(0, site); }
inline int __syncthreads_or(int predicate, Site site = {}) { return __syncthreads_count(predicate, site) != 0; }
inline int __syncthreads_and(int predicate, Site site = {}) { return !__syncthreads_count(!predicate, site); }

uint32_t __ballot_sync(uint32_t mask, int predicate, Site site = {});
inline void __syncwarp(uint32_t mask = ~0u, Site site = {}) { __ballot_sync(mask, 0, site); }
inline int __any_sync(uint32_t mask, int predicate, Site site = {}) { return !!__ballot_sync(mask, predicate, site); }
inline int __all_sync(uint32_t mask, int predicate, Site site = {}) { return !__ballot_sync(mask, !predicate, site); }

template <class T>
T __shfl_sync(uint32_t mask, T value, int source, int width = 32, Site site = {}) {
    uint64_t bits = 0;
    memcpy(&bits, &value, sizeof value);
    bits = emulator::shuffle(mask, bits, (emulator::lane() & -width) | (source & (width - 1)), site);
    memcpy(&value, &bits, sizeof value);
    return value;
}
template <class T>
T __shfl_xor_sync(uint32_t mask, T value, int flip, int width = 32, Site site = {}) {
    const int own = emulator::lane();
    return __shfl_sync(mask, value, (own ^ flip) > (own | (width - 1)) ? own : own ^ flip, 32, site);
}
template <class T>
T __shfl_down_sync(uint32_t mask, T value, int distance, int width = 32, Site site = {}) {
    const int own = emulator::lane() % width;
    return __shfl_sync(mask, value, own + distance < width ? own + distance : own, width, site);
}
template <class T>
T __shfl_up_sync(uint32_t mask, T value, int distance, int width = 32, Site site = {}) {
    const int own = emulator::lane() % width;
    return __shfl_sync(mask, value, own >= distance ? own - distance : own, width, site);
}

inline void __threadfence() {}
inline void __threadfence_block() {}
inline void __nanosleep(unsigned, Site site = {}) { emulator::yield(site); }
inline void __trap(Site site = {}) { emulator::fail("trap at %s:%d", site.file, site.line); }

// ---------------------------------------------------------------- arithmetic

template <class A, class B>
constexpr std::common_type_t<A, B> min(A a, B b) {
    return a < b || b != b ? a : b;
}
template <class A, class B>
constexpr std::common_type_t<A, B> max(A a, B b) {
    return a > b || b != b ? a : b;
}

// The C library declares these names for itself.
#define __expf expf
#define __logf logf
#define __log2f log2f
#define __powf powf
#define __sinf sinf
#define __cosf cosf
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline float __frcp_rn(float x) { return 1 / x; }
inline float __fdividef(float a, float b) { return a / b; }
inline float __fdiv_rn(float a, float b) { return a / b; }
inline float __fadd_rn(float a, float b) { return a + b; }
inline float __fsub_rn(float a, float b) { return a - b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fmaf_rn(float a, float b, float c) { return fmaf(a, b, c); }
inline double __dadd_rn(double a, double b) { return a + b; }
inline double __dsub_rn(double a, double b) { return a - b; }
inline double __dmul_rn(double a, double b) { return a * b; }
inline double __ddiv_rn(double a, double b) { return a / b; }
inline float __saturatef(float x) { return x > 0 ? (x < 1 ? x : 1) : 0; }
inline int __float2int_rn(float x) { return x != x ? 0 : x >= 0x1p31f ? INT32_MAX : (int)rintf(fmaxf(x, -0x1p31f)); }
inline int __float2int_rd(float x) { return (int)floorf(x); }
inline int __float_as_int(float x) { return __builtin_bit_cast(int, x); }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline float __int_as_float(int x) { return __builtin_bit_cast(float, x); }
inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }

inline uint32_t __umulhi(uint32_t a, uint32_t b) { return (uint64_t)a * b >> 32; }
inline uint64_t __umul64hi(uint64_t a, uint64_t b) { return (unsigned __int128)a * b >> 64; }
inline int __popc(uint32_t x) { return __builtin_popcount(x); }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline uint32_t __funnelshift_r(uint32_t low, uint32_t high, uint32_t shift) {
    return ((uint64_t)high << 32 | low) >> shift % 32;
}
inline uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t selector) {
    uint32_t result = 0;
    for (int i = 0; i < 4; i++)
        result |= (((uint64_t)high << 32 | low) >> 8 * (selector >> 4 * i & 7) & 255) << 8 * i;
    return result;
}

// ---------------------------------------------------------------- memory

template <class T>
T __ldg(const T *from) {
    return *from;
}
#define __ldca __ldg
#define __ldcg __ldg
#define __ldcs __ldg
template <class T>
void __stcg(T *to, std::type_identity_t<T> value) {
    *to = value;
}
#define __stcs __stcg

// Threads change over only where they wait, so every plain update is atomic.
#define ATOMIC(name, result)                                                                                           \
    template <class T>                                                                                                 \
    T name(T *at, std::type_identity_t<T> value) {                                                                     \
        const T old = *at;                                                                                             \
        *at = result;                                                                                                  \
        return old;                                                                                                    \
    }
ATOMIC(atomicAdd, old + value)
ATOMIC(atomicMax, max(old, value))
ATOMIC(atomicMin, min(old, value))
ATOMIC(atomicOr, old | value)
ATOMIC(atomicExch, value)
ATOMIC(atomicInc, old >= value ? 0 : old + 1)
#undef ATOMIC
