// Stands in for framework/cuda/ptx.cuh, which says what each function does.
#pragma once

#include "cuda/launch.h"

#include <cuda_fp16.h>

#ifndef CI_ARCH
#define CI_ARCH 90
#endif
#define CI_DEVICE static inline

namespace emulator {
using Call = void (*)(const void *kernel, const void *params);
cinfer_status enqueue(ci_step *step, Call call, const void *kernel, ci_launch_shape shape, const void *params,
                      size_t bytes);
void wait_for_copies(int pending, Site site);
} // namespace emulator

// A better match than the function in launch.h, and one that knows the parameters' type.
template <class Params>
cinfer_status ci_launch(ci_step *step, const void *kernel, ci_launch_shape shape, const Params *params) {
    const auto call = [](const void *function, const void *p) { ((void (*)(Params))function)(*(const Params *)p); };
    return emulator::enqueue(step, call, kernel, shape, params, sizeof *params);
}

char *shared_memory();
uint32_t shared_address(const void *pointer, Site site = {});

void wait_for_inputs();
inline void release_next_kernel() {}

template <class T>
void pin(T &) {}

void sync_threads(int number, int threads, Site site = {});

inline float fast_tanh(float x) { return tanhf(x); }
inline float fast_exp2(float x) { return x < -126 ? 0 : exp2f(x); }
inline float fast_reciprocal(float x) { return 1 / x; }

void load_matrices(uint32_t (&r)[4], uint32_t address, Site site = {});
void load_matrices_transposed(uint32_t (&r)[4], uint32_t address, Site site = {});
void mma_k8(float (&c)[4], uint32_t a0, uint32_t a1, uint32_t b, Site site = {});
void mma(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1, Site site = {});

void copy_async(uint32_t to, const void *from, int bytes = 16, Site site = {});
inline void copy_async_if(uint32_t to, const void *from, bool wanted, Site site = {}) {
    copy_async(to, from, wanted ? 16 : 0, site);
}
void copy_commit();
template <int PENDING>
void copy_wait(Site site = {}) {
    emulator::wait_for_copies(PENDING, site);
}
