// PTX instructions up to sm_80, each wrapped once. Shared addresses are 32-bit.
// On sm_75 the copies are ordinary loads and stores, and only halves and integers can be multiplied.
#pragma once

#include "device/kernel.cuh"

// The block's dynamic shared memory. It is aligned to 1024 bytes in a kernel that has no static shared memory.
CI_DEVICE char *shared_memory() {
    extern __shared__ __align__(1024) char dynamic_shared[];
    return dynamic_shared;
}
CI_DEVICE uint32_t shared_address(const void *pointer) { return (uint32_t)__cvta_generic_to_shared(pointer); }
template <class T>
CI_DEVICE T &at_address(uint32_t address) {
    return *(T *)__cvta_shared_to_generic(address);
}

// Keeps the compiler from moving a value's computation past this point.
CI_DEVICE void pin(uint32_t &value) { asm volatile("" : "+r"(value)); }
CI_DEVICE void pin(int &value) { asm volatile("" : "+r"(value)); }
CI_DEVICE void pin(float &value) { asm volatile("" : "+f"(value)); }
template <class T>
CI_DEVICE void pin(T *&global) {
    asm volatile("" : "+l"(global));
    __builtin_assume(__isGlobal(global));
}

// A barrier for `threads` of the block's threads. Number 0 is __syncthreads.
CI_DEVICE void sync_threads(int number, int threads) { CI_PTX("bar.sync %0, %1;" ::"r"(number), "r"(threads)); }
// The same barrier, which also tells whether `holds` is true for all of them.
CI_DEVICE bool all_threads(int number, int threads, bool holds) {
    uint32_t all;
    CI_PTX("{.reg .pred p; setp.ne.b32 p, %3, 0; bar.red.and.pred p, %1, %2, p; selp.u32 %0, 1, 0, p;}"
           : "=r"(all)
           : "r"(number), "r"(threads), "r"((int)holds));
    return __all_sync(~0u, all); // shows the compiler that a branch on it keeps the warp together
}

CI_DEVICE void prefetch_line(const void *global) { CI_PTX("prefetch.global.L2 [%0];" ::"l"(global)); }

// One instruction each, with a relative error near 2^-11 (tanh) or 2^-22.
CI_DEVICE float fast_tanh(float x) {
    asm("tanh.approx.f32 %0, %0;" : "+f"(x));
    return x;
}
CI_DEVICE float fast_exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}
CI_DEVICE float fast_reciprocal(float x) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

// Four 8x8 matrices of halves. Lane i gives the address of row i % 8 of matrix i / 8, and gets from each matrix
// columns 2 * (i % 4) and the next of row i / 4.
CI_DEVICE void load_matrices(uint32_t (&r)[4], uint32_t address) {
    CI_PTX("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
           : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
           : "r"(address));
}
CI_DEVICE void load_matrices_transposed(uint32_t (&r)[4], uint32_t address) {
    CI_PTX("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
           : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
           : "r"(address));
}

CI_DEVICE uint32_t round_to_tf32(uint32_t bits) {
#if CI_ARCH >= 80
    asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(__uint_as_float(bits)));
#endif
    return bits;
}

// Four integers, each saturated to a byte, the first lowest.
template <bool SIGNED>
CI_DEVICE uint32_t pack_bytes(int a, int b, int c, int d) {
    uint32_t word;
#define CI_PACK(type)                                                                                                  \
    asm("{.reg .b32 high; cvt.pack.sat." type ".s32.b32 high, %4, %3, 0; cvt.pack.sat." type                           \
        ".s32.b32 %0, %2, %1, high;}"                                                                                  \
        : "=r"(word)                                                                                                   \
        : "r"(a), "r"(b), "r"(c), "r"(d))
    if constexpr (SIGNED)
        CI_PACK("s8");
    else
        CI_PACK("u8");
    return word;
}

// Two floats to e4m3, saturated, in the low 16 bits; and those to two halves. Nothing holds e4m3 before sm_90.
CI_DEVICE uint32_t pack_e4m3([[maybe_unused]] float low, [[maybe_unused]] float high) {
    uint16_t pair = 0;
#if CI_ARCH >= 90
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;" : "=h"(pair) : "f"(low), "f"(high));
#endif
    return pair;
}
CI_DEVICE uint32_t unpack_e4m3(uint32_t pair) {
#if CI_ARCH >= 90
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"((uint16_t)pair));
#endif
    return pair;
}

#define CI_MMA(shape, type)                                                                                            \
    asm("mma.sync.aligned." shape ".row.col.f32." type "." type                                                        \
        ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"                                                   \
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                                                               \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
#define CI_HALF_MMA(type)                                                                                              \
    asm("mma.sync.aligned.m16n8k8.row.col.f32." type "." type ".f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"      \
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                                                               \
        : "r"(a0), "r"(a1), "r"(b))

// c[16x8] += a[16x8] * b[8x8], for a type of 16 bits.
template <class T>
CI_DEVICE void mma_k8(float (&c)[4], uint32_t a0, uint32_t a1, uint32_t b) {
    if constexpr (std::is_same_v<T, half>)
        CI_HALF_MMA("f16");
    else if constexpr (CI_ARCH >= 80)
        CI_HALF_MMA("bf16");
}

// c[16x8] += a[16xk] * b[kx8], where k elements are 32 bytes.
template <class T>
CI_DEVICE void mma(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
    if constexpr (CI_ARCH < 80)
        mma_k8<T>(c, a[0], a[1], b0), mma_k8<T>(c, a[2], a[3], b1);
    else if constexpr (std::is_same_v<T, half>)
        CI_MMA("m16n8k16", "f16");
    else if constexpr (std::is_same_v<T, bfloat>)
        CI_MMA("m16n8k16", "bf16");
    else
        CI_MMA("m16n8k8", "tf32");
}

// The same for a of q8 or qu8, and b of q8.
template <class T>
CI_DEVICE void mma(int (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#if CI_ARCH >= 80
#define CI_BYTE_MMA(type)                                                                                              \
    asm("mma.sync.aligned.m16n8k32.row.col.s32." type ".s8.s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"  \
        : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])                                                               \
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
#else
#define CI_BYTE_MMA(type)                                                                                              \
    _Pragma("unroll") for (int i = 0; i < 4; i++) asm("mma.sync.aligned.m8n8k16.row.col.s32." type                     \
                                                      ".s8.s32 {%0,%1}, {%2}, {%3}, {%0,%1};" : "+r"(c[i % 2 * 2]),    \
                                                      "+r"(c[i % 2 * 2 + 1]) : "r"(a[i]), "r"(i < 2 ? b0 : b1))
#endif
    if constexpr (std::is_same_v<T, q8>) {
        CI_BYTE_MMA("s8");
    } else {
        CI_BYTE_MMA("u8");
    }
}

#if CI_ARCH >= 80
// Fills 16 bytes of shared memory: the first `bytes` from global memory, the rest with zeros. Both ends are aligned.
CI_DEVICE void copy_async(uint32_t to, const void *from, int bytes = 16) {
    CI_PTX("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(bytes));
}
// Nothing unless it is `enabled`, and then all 16 bytes or zeros; there is no branch.
CI_DEVICE void copy_async_when(bool enabled, uint32_t to, const void *from, bool wanted = true) {
    CI_PTX("{.reg .pred p, skip; setp.ne.u32 p, %3, 0; setp.eq.u32 skip, %2, 0; @p cp.async.cg.shared.global [%0], "
           "[%1], 16, skip;}" ::"r"(to),
           "l"(from), "r"((int)wanted), "r"((int)enabled));
}
// All 16 bytes, or zeros.
CI_DEVICE void copy_async_if(uint32_t to, const void *from, bool wanted) {
    CI_PTX("{.reg .pred skip; setp.eq.u32 skip, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, skip;}" ::"r"(to),
           "l"(from), "r"((int)wanted));
}
CI_DEVICE void copy_commit() { CI_PTX("cp.async.commit_group;" ::); }
// Waits until at most PENDING of this thread's committed groups are unfinished.
template <int PENDING>
CI_DEVICE void copy_wait() {
    CI_PTX("cp.async.wait_group %0;" ::"n"(PENDING));
}
#else
CI_DEVICE void copy_async(uint32_t to, const void *from, int bytes = 16) {
    at_address<uint4>(to) = first_bytes(bytes ? __ldg((const uint4 *)from) : uint4{}, bytes);
}
CI_DEVICE void copy_async_if(uint32_t to, const void *from, bool wanted) {
    at_address<uint4>(to) = wanted ? __ldg((const uint4 *)from) : uint4{};
}
CI_DEVICE void copy_commit() {}
template <int PENDING>
CI_DEVICE void copy_wait() {}
#endif
