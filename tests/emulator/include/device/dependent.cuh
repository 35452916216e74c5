// Stands in for framework/device/dependent.cuh, and brings the emulator's launches.
#pragma once

#include "device/launch.h"
#include "intrinsics.h"

#ifndef CI_ARCH
#define CI_ARCH 90
#endif
#define CI_DEVICE static inline

namespace emulator {
using Call = void (*)(const void *kernel, const void *params);
cinfer_status enqueue(ci_step *step, Call call, const void *kernel, ci_launch_shape shape, const void *params,
                      size_t bytes);
} // namespace emulator

// A better match than the function in launch.h, and one that knows the parameters' type.
template <class Params>
cinfer_status ci_launch(ci_step *step, const void *kernel, ci_launch_shape shape, const Params *params) {
    const auto call = [](const void *function, const void *p) { ((void (*)(Params))function)(*(const Params *)p); };
    return emulator::enqueue(step, call, kernel, shape, params, sizeof *params);
}

void wait_for_inputs();
inline void release_next_kernel() {}
