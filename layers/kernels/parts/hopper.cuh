// Hopper's PTX instructions, each wrapped once: barriers, clusters, the copy engine (TMA) and wgmma.
// Code that uses them sits under `#if CI_HOPPER`.
#pragma once

#include "kernels/parts/ptx.cuh"

#include <cuda.h>

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define CI_HOPPER 1
#else
#define CI_HOPPER 0
#endif

#if CI_HOPPER

// ---------------------------------------------------------------- warps

// One lane of a converged warp. Unlike `lane == 0`, it lets the compiler issue copies from uniform registers.
CI_DEVICE bool elected() {
    uint32_t chosen;
    asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}" : "=r"(chosen));
    return chosen;
}
template <int REGISTERS>
CI_DEVICE void shrink_registers() {
    CI_PTX("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}
template <int REGISTERS>
CI_DEVICE void grow_registers() {
    CI_PTX("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}
// The reverse of load_matrices.
CI_DEVICE void store_matrices(uint32_t address, const uint32_t (&r)[4]) {
    CI_PTX("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(address), "r"(r[0]), "r"(r[1]),
           "r"(r[2]), "r"(r[3]));
}

CI_DEVICE void store_matrices_transposed(uint32_t address, const uint32_t (&r)[4]) {
    CI_PTX("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(address), "r"(r[0]), "r"(r[1]),
           "r"(r[2]), "r"(r[3]));
}

// ---------------------------------------------------------------- barriers: 8 bytes of shared memory each

CI_DEVICE void barrier_init(uint32_t barrier, int arrivals) {
    CI_PTX("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals));
}
CI_DEVICE void barrier_init_fence() { CI_PTX("fence.mbarrier_init.release.cluster;" ::); }
CI_DEVICE void barrier_arrive(uint32_t barrier) { CI_PTX("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier)); }
// Arrives, and holds the phase open until `bytes` more have been delivered.
CI_DEVICE void barrier_expect(uint32_t barrier, int bytes) {
    CI_PTX("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes));
}
CI_DEVICE bool barrier_passed(uint32_t barrier, int parity) {
    uint32_t passed;
    CI_PTX("{.reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}"
           : "=r"(passed)
           : "r"(barrier), "r"(parity));
    return passed;
}
// Waits for the end of the phase with this parity. A new barrier is in phase 0, and lets parity 1 through.
CI_DEVICE void barrier_wait(uint32_t barrier, int parity) {
    while (!barrier_passed(barrier, parity)) {
    }
}

// ---------------------------------------------------------------- clusters

// The relaxed form orders no memory.
CI_DEVICE void cluster_arrive() { CI_PTX("barrier.cluster.arrive;" ::); }
CI_DEVICE void cluster_arrive_relaxed() { CI_PTX("barrier.cluster.arrive.relaxed;" ::); }
CI_DEVICE void cluster_wait() { CI_PTX("barrier.cluster.wait;" ::); }
// The same shared address in the cluster's block of this rank.
CI_DEVICE uint32_t in_block(uint32_t address, int rank) {
    asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
    return address;
}
CI_DEVICE void arrive_in_block(uint32_t barrier) {
    CI_PTX("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(barrier));
}
// Delivers 16 bytes to a barrier. Both addresses come from in_block.
CI_DEVICE void send_to_block(uint32_t to, float4 value, uint32_t barrier) {
    CI_PTX("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1,%2,%3,%4}, [%5];" ::"r"(to),
           "f"(value.x), "f"(value.y), "f"(value.z), "f"(value.w), "r"(barrier));
}

// ---------------------------------------------------------------- the copy engine; coordinates run innermost first

// Makes this thread's ordinary stores to shared memory visible to the copy engine and to wgmma.
CI_DEVICE void async_fence() { CI_PTX("fence.proxy.async.shared::cta;" ::); }
CI_DEVICE void prefetch_map(const CUtensorMap &map) { CI_PTX("prefetch.tensormap [%0];" ::"l"(&map)); }

// Addresses and sizes are multiples of 16.
CI_DEVICE void prefetch_bytes(const void *from, int bytes) {
    CI_PTX("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
}
CI_DEVICE void load_bytes(uint32_t to, const void *from, int bytes, uint32_t barrier) {
    CI_PTX("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(to),
           "l"(from), "r"(bytes), "r"(barrier));
}
// One read fills the same place in both blocks of a cluster, and counts towards the same barrier in each.
CI_DEVICE void load_bytes_for_two(uint32_t to, const void *from, int bytes, uint32_t barrier) {
    CI_PTX("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%0], [%1], %2, [%3], "
           "%4;" ::"r"(to),
           "l"(from), "r"(bytes), "r"(barrier), "h"((uint16_t)3));
}
CI_DEVICE void prefetch_box(const CUtensorMap &map, int x, int y) {
    CI_PTX("cp.async.bulk.prefetch.tensor.2d.L2.global [%0, {%1,%2}];" ::"l"(&map), "r"(x), "r"(y));
}
// What lies outside the tensor arrives as zeros, and counts towards the barrier's bytes.
CI_DEVICE void load_box(uint32_t to, const CUtensorMap &map, uint32_t barrier, int x, int y) {
    CI_PTX(
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3,%4}], [%2];" ::"r"(
            to),
        "l"(&map), "r"(barrier), "r"(x), "r"(y));
}
// One read fills the same place in both blocks of a cluster, and counts towards the same barrier in each.
CI_DEVICE void load_box_for_two(uint32_t to, const CUtensorMap &map, uint32_t barrier, int x, int y) {
    CI_PTX("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
           " [%0], [%1, {%3,%4}], [%2], %5;" ::"r"(to),
           "l"(&map), "r"(barrier), "r"(x), "r"(y), "h"((uint16_t)3));
}
CI_DEVICE void load_box(uint32_t to, const CUtensorMap &map, uint32_t barrier, int c, int x, int y, int n) {
    CI_PTX("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
           " [%0], [%1, {%3,%4,%5,%6}], [%2];" ::"r"(to),
           "l"(&map), "r"(barrier), "r"(c), "r"(x), "r"(y), "r"(n));
}
// (x, y, n) is the input position of the first pixel's top-left tap, and (dx, dy) the wanted tap's distance from it.
CI_DEVICE void load_im2col(uint32_t to, const CUtensorMap &map, uint32_t barrier, int c, int x, int y, int n,
                           uint16_t dx, uint16_t dy) {
    CI_PTX("cp.async.bulk.tensor.4d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes"
           " [%0], [%1, {%3,%4,%5,%6}], [%2], {%7,%8};" ::"r"(to),
           "l"(&map), "r"(barrier), "r"(c), "r"(x), "r"(y), "r"(n), "h"(dx), "h"(dy));
}
// What lies outside the tensor is dropped, but its innermost axis counts as whole pieces of 16 bytes.
CI_DEVICE void store_box(uint32_t from, const CUtensorMap &map, int x, int y) {
    CI_PTX("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%1, {%2,%3}], [%0];" ::"r"(from), "l"(&map), "r"(x),
           "r"(y));
}
CI_DEVICE void store_box(uint32_t from, const CUtensorMap &map, int c, int x, int y, int n) {
    CI_PTX("cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%1, {%2,%3,%4,%5}], [%0];" ::"r"(from), "l"(&map),
           "r"(c), "r"(x), "r"(y), "r"(n));
}
CI_DEVICE void store_commit() { CI_PTX("cp.async.bulk.commit_group;" ::); }
// Waits until at most PENDING of this thread's committed groups still read shared memory.
template <int PENDING>
CI_DEVICE void store_wait() {
    CI_PTX("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING));
}

// ---------------------------------------------------------------- wgmma, issued by four aligned warps together

CI_DEVICE void wgmma_fence() { CI_PTX("wgmma.fence.sync.aligned;" ::); }
CI_DEVICE void wgmma_commit() { CI_PTX("wgmma.commit_group.sync.aligned;" ::); }
template <int PENDING>
CI_DEVICE void wgmma_wait() {
    CI_PTX("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING));
}

// The registers %0 to %(n - 1), and the operands that they stand for.
#define CI_TEN(t) "%" #t "0,%" #t "1,%" #t "2,%" #t "3,%" #t "4,%" #t "5,%" #t "6,%" #t "7,%" #t "8,%" #t "9,"
#define CI_TO_30 CI_TEN() CI_TEN(1) CI_TEN(2)
#define CI_TO_60 CI_TO_30 CI_TEN(3) CI_TEN(4) CI_TEN(5)
#define CI_TO_90 CI_TO_60 CI_TEN(6) CI_TEN(7) CI_TEN(8)
#define CI_TO_120 CI_TO_90 CI_TEN(9) CI_TEN(10) CI_TEN(11)
#define CI_D4(c, i) c(d[i]), c(d[i + 1]), c(d[i + 2]), c(d[i + 3])
#define CI_D16(c, i) CI_D4(c, i), CI_D4(c, i + 4), CI_D4(c, i + 8), CI_D4(c, i + 12)
#define CI_D32(c, i) CI_D16(c, i), CI_D16(c, i + 16)
#define CI_SUMS_16(c) CI_D4(c, 0), CI_D4(c, 4)
#define CI_SUMS_32(c) CI_D16(c, 0)
#define CI_SUMS_64(c) CI_D32(c, 0)
#define CI_SUMS_96(c) CI_SUMS_64(c), CI_D16(c, 32)
#define CI_SUMS_128(c) CI_SUMS_64(c), CI_D32(c, 32)
#define CI_SUMS_144(c) CI_SUMS_128(c), CI_D4(c, 64), CI_D4(c, 68)
#define CI_SUMS_160(c) CI_SUMS_128(c), CI_D16(c, 64)
#define CI_SUMS_192(c) CI_SUMS_128(c), CI_D32(c, 64)
#define CI_SUMS_256(c) CI_SUMS_192(c), CI_D32(c, 96)

// Picks the instruction for T. `transposition` is the operands that only the types of 16 bits have.
#define CI_WGMMA_AS(n, k_and_types, add, operands, constraint, ...)                                                    \
    asm volatile("{.reg .pred p; setp.ne.b32 p, %" #add ", 0; wgmma.mma_async.sync.aligned.m64n" #n k_and_types        \
                 " " operands ";}"                                                                                     \
                 : CI_SUMS_##n(constraint)                                                                             \
                 : __VA_ARGS__)
#define CI_WGMMA_FOR_T(n, add, operands, transposition, ...)                                                           \
    if constexpr (std::is_same_v<T, half>)                                                                             \
        CI_WGMMA_AS(n, "k16.f32.f16.f16", add, operands ", 1, 1" transposition, "+f", __VA_ARGS__);                    \
    else if constexpr (std::is_same_v<T, bfloat>)                                                                      \
        CI_WGMMA_AS(n, "k16.f32.bf16.bf16", add, operands ", 1, 1" transposition, "+f", __VA_ARGS__);                  \
    else if constexpr (std::is_same_v<T, tfloat>)                                                                      \
        CI_WGMMA_AS(n, "k8.f32.tf32.tf32", add, operands ", 1, 1", "+f", __VA_ARGS__);                                 \
    else if constexpr (std::is_same_v<T, e4m3>)                                                                        \
        CI_WGMMA_AS(n, "k32.f32.e4m3.e4m3", add, operands ", 1, 1", "+f", __VA_ARGS__);                                \
    else if constexpr (std::is_same_v<T, q8>)                                                                          \
        CI_WGMMA_AS(n, "k32.s32.s8.s8", add, operands, "+r", __VA_ARGS__);                                             \
    else if constexpr (SWAPPED)                                                                                        \
        CI_WGMMA_AS(n, "k32.s32.s8.u8", add, operands, "+r", __VA_ARGS__);                                             \
    else                                                                                                               \
        CI_WGMMA_AS(n, "k32.s32.u8.s8", add, operands, "+r", __VA_ARGS__)

// d[64 x n] = a[64 x k] * b[n x k]' + (add ? d : 0), where k elements are 32 bytes and n is 16, 144, 256, or a multiple
// of 32 up to 192. `b` is a descriptor; `a` is one too, or each warp's 16 rows as mma holds them. With B_TRANSPOSED, b
// is stored as [k x n]. For qu8, b is q8; or a is, if they are SWAPPED.
#define CI_WGMMA(n, sums, i0, i1, i2, i3, i4, i5, i6)                                                                  \
    template <class T, bool SWAPPED = false, class Sum>                                                                \
    CI_DEVICE void wgmma(Sum(&d)[n / 2], uint64_t a, uint64_t b, int add) {                                            \
        CI_WGMMA_FOR_T(n, i2, "{" sums "}, %" #i0 ", %" #i1 ", p", ", 0, 0", "l"(a), "l"(b), "r"(add));                \
    }                                                                                                                  \
    template <class T, bool B_TRANSPOSED = false, class Sum>                                                           \
    CI_DEVICE void wgmma(Sum(&d)[n / 2], const uint32_t(&a)[4], uint64_t b, int add) {                                 \
        [[maybe_unused]] constexpr bool SWAPPED = false;                                                               \
        CI_WGMMA_FOR_T(n, i5, "{" sums "}, {%" #i0 ",%" #i1 ",%" #i2 ",%" #i3 "}, %" #i4 ", p", ", %" #i6, "r"(a[0]),  \
                       "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(add), "n"((int)B_TRANSPOSED));                     \
    }
CI_WGMMA(16, "%0,%1,%2,%3,%4,%5,%6,%7", 8, 9, 10, 11, 12, 13, 14)
CI_WGMMA(32, CI_TEN() "%10,%11,%12,%13,%14,%15", 16, 17, 18, 19, 20, 21, 22)
CI_WGMMA(64, CI_TO_30 "%30,%31", 32, 33, 34, 35, 36, 37, 38)
CI_WGMMA(96, CI_TO_30 CI_TEN(3) "%40,%41,%42,%43,%44,%45,%46,%47", 48, 49, 50, 51, 52, 53, 54)
CI_WGMMA(128, CI_TO_60 "%60,%61,%62,%63", 64, 65, 66, 67, 68, 69, 70)
CI_WGMMA(144, CI_TO_60 CI_TEN(6) "%70,%71", 72, 73, 74, 75, 76, 77, 78)
CI_WGMMA(160, CI_TO_60 CI_TEN(6) "%70,%71,%72,%73,%74,%75,%76,%77,%78,%79", 80, 81, 82, 83, 84, 85, 86)
CI_WGMMA(192, CI_TO_90 "%90,%91,%92,%93,%94,%95", 96, 97, 98, 99, 100, 101, 102)
CI_WGMMA(256, CI_TO_120 "%120,%121,%122,%123,%124,%125,%126,%127", 128, 129, 130, 131, 132, 133, 134)

#endif
