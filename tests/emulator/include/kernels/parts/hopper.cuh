// Stands in for layers/kernels/parts/hopper.cuh, which says what each function does.
#pragma once

#include "kernels/parts/ptx.cuh"

#include <cuda.h>

#define CI_HOPPER (CI_ARCH >= 90)

namespace emulator {
void wait_for_stores(int pending, Site site);
// `a_registers` may be null, for the descriptor `a`.
void start_wgmma(Types types, void *d, int n, const uint32_t *a_registers, uint64_t a, uint64_t b, bool b_transposed,
                 bool add, Site site);
void wait_for_wgmma(int pending, Site site);
} // namespace emulator

inline bool elected(Site site = {}) { return __ffs(__ballot_sync(~0u, 1, site)) - 1 == emulator::lane(); }
template <int REGISTERS>
void shrink_registers() {}
template <int REGISTERS>
void grow_registers() {}
void store_matrices_transposed(uint32_t address, const uint32_t (&r)[4], Site site = {});
void store_matrices(uint32_t address, const uint32_t (&r)[4], Site site = {});

void barrier_init(uint32_t barrier, int arrivals, Site site = {});
inline void barrier_init_fence() {}
void barrier_expect(uint32_t barrier, int bytes, Site site = {});
inline void barrier_arrive(uint32_t barrier, Site site = {}) { barrier_expect(barrier, 0, site); }
bool barrier_passed(uint32_t barrier, int parity, Site site = {});
void barrier_wait(uint32_t barrier, int parity, Site site = {});

void cluster_arrive(Site site = {});
inline void cluster_arrive_relaxed(Site site = {}) { cluster_arrive(site); }
void cluster_wait(Site site = {});
uint32_t in_block(uint32_t address, int rank, Site site = {});
inline void arrive_in_block(uint32_t barrier, Site site = {}) { barrier_arrive(barrier, site); }
void send_to_block(uint32_t to, float4 value, uint32_t barrier, Site site = {});

inline void async_fence() {}
inline void prefetch_map(const CUtensorMap &) {}
inline void prefetch_box(const CUtensorMap &, int, int) {}
inline void prefetch_bytes(const void *, int) {}
void load_bytes(uint32_t to, const void *from, int bytes, uint32_t barrier, Site site = {});
inline void load_bytes_for_two(uint32_t to, const void *from, int bytes, uint32_t barrier, Site site = {}) {
    for (int rank = 0; rank < 2; rank++)
        load_bytes(in_block(to, rank, site), from, bytes, in_block(barrier, rank, site), site);
}
void load_box(uint32_t to, const CUtensorMap &map, uint32_t barrier, int x, int y, Site site = {});
inline void load_box_for_two(uint32_t to, const CUtensorMap &map, uint32_t barrier, int x, int y, Site site = {}) {
    for (int rank = 0; rank < 2; rank++)
        load_box(in_block(to, rank, site), map, in_block(barrier, rank, site), x, y, site);
}
void load_box(uint32_t to, const CUtensorMap &map, uint32_t barrier, int c, int x, int y, int n, Site site = {});
void load_im2col(uint32_t to, const CUtensorMap &map, uint32_t barrier, int c, int x, int y, int n, uint16_t dx,
                 uint16_t dy, Site site = {});
void store_box(uint32_t from, const CUtensorMap &map, int x, int y, Site site = {});
void store_box(uint32_t from, const CUtensorMap &map, int c, int x, int y, int n, Site site = {});
void store_commit();
template <int PENDING>
void store_wait(Site site = {}) {
    emulator::wait_for_stores(PENDING, site);
}

void wgmma_fence(Site site = {});
void wgmma_commit();
template <int PENDING>
void wgmma_wait(Site site = {}) {
    emulator::wait_for_wgmma(PENDING, site);
}
template <class T, bool SWAPPED = false, class Sum, int SUMS>
void wgmma(Sum (&d)[SUMS], uint64_t a, uint64_t b, int add, Site site = {}) {
    emulator::start_wgmma(emulator::TYPES_OF<T, SWAPPED>, d, 2 * SUMS, nullptr, a, b, false, add, site);
}
template <class T, bool B_TRANSPOSED = false, class Sum, int SUMS>
void wgmma(Sum (&d)[SUMS], const uint32_t (&a)[4], uint64_t b, int add, Site site = {}) {
    emulator::start_wgmma(emulator::TYPES_OF<T>, d, 2 * SUMS, a, 0, b, B_TRANSPOSED, add, site);
}
