// Stands in for layers/kernels/parts/ptx.cuh, which says what each function does.
#pragma once

#include "device/kernel.cuh"

namespace emulator {
void wait_for_copies(int pending, Site site);
char *shared_bytes(uint32_t address, uint32_t bytes, uint32_t alignment);
// Of a product's two operands. CI_F32 stands for tf32.
struct Types {
    ci_dtype a, b;
};
template <class T, bool SWAPPED = false>
constexpr Types TYPES_OF = !std::is_same_v<T, qu8> ? Types{DTYPE_OF<T>, DTYPE_OF<T>}
                           : SWAPPED               ? Types{CI_Q8, CI_QU8}
                                                   : Types{CI_QU8, CI_Q8};
void mma(Types types, void *c, const uint32_t (&a)[4], uint32_t b0, uint32_t b1, Site site);
} // namespace emulator

char *shared_memory();
uint32_t shared_address(const void *pointer, Site site = {});
template <class T>
T &at_address(uint32_t address) {
    return *(T *)emulator::shared_bytes(address, sizeof(T), alignof(T));
}

template <class T>
void pin(T &) {}

bool all_threads(int number, int threads, bool holds, Site site = {});
inline void sync_threads(int number, int threads, Site site = {}) { all_threads(number, threads, true, site); }

inline void prefetch_line(const void *) {}

inline float fast_tanh(float x) { return tanhf(x); }
inline float fast_exp2(float x) { return x < -126 ? 0 : exp2f(x); }
inline float fast_reciprocal(float x) { return 1 / x; }

void load_matrices(uint32_t (&r)[4], uint32_t address, Site site = {});
void load_matrices_transposed(uint32_t (&r)[4], uint32_t address, Site site = {});

inline uint32_t round_to_tf32(uint32_t bits) { return ~bits & 0x7f800000 ? (bits + 0x1000) & ~0x1fffu : bits; }

template <bool SIGNED>
uint32_t pack_bytes(int a, int b, int c, int d) {
    const auto byte = [](int x) { return (uint32_t)ci_min(ci_max(x, SIGNED ? -128 : 0), SIGNED ? 127 : 255) & 0xff; };
    return byte(a) | byte(b) << 8 | byte(c) << 16 | byte(d) << 24;
}
inline uint32_t pack_e4m3(float low, float high) {
    const float values[] = {low, high};
    uint32_t pair = 0;
    ci_from_floats(&pair, CI_E4M3, values, 2);
    return pair;
}
inline uint32_t unpack_e4m3(uint32_t pair) {
    float values[2];
    ci_to_floats(values, &pair, CI_E4M3, 2);
    ci_from_floats(&pair, CI_F16, values, 2);
    return pair;
}

template <class T, class Sum>
void mma(Sum (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1, Site site = {}) {
    emulator::mma(emulator::TYPES_OF<T>, c, a, b0, b1, site);
}
template <class T>
void mma_k8(float (&c)[4], uint32_t a0, uint32_t a1, uint32_t b, Site site = {}) {
    mma<T>(c, {a0, a1, 0, 0}, b, 0, site);
}

void copy_async(uint32_t to, const void *from, int bytes = 16, Site site = {});
inline void copy_async_if(uint32_t to, const void *from, bool wanted, Site site = {}) {
    copy_async(to, from, wanted ? 16 : 0, site);
}
inline void copy_async_when(bool enabled, uint32_t to, const void *from, bool wanted = true, Site site = {}) {
    if (enabled)
        copy_async(to, from, wanted ? 16 : 0, site);
}
void copy_commit();
template <int PENDING>
void copy_wait(Site site = {}) {
    emulator::wait_for_copies(PENDING, site);
}
