/* Launching kernels. Every native kernel takes one struct by value and starts through ci_launch. */
#pragma once

#include "core/step.h"

#include <cuda_runtime_api.h>

CI_C_BEGIN

typedef struct {
    dim3 grid;
    int threads;
    int shared_bytes; /* dynamic; up to the device's limit */
    int cluster;      /* blocks along x, or 0 */
    int spacers;      /* those of the grid's blocks that end with the kernel ahead: see count_spacers in kernel.cuh */
} ci_launch_shape;

/* From sm_90 on, the kernel may start before the one ahead of it ends: see wait_for_inputs in dependent.cuh. */
cinfer_status ci_launch(ci_step *step, const void *kernel, ci_launch_shape shape, const void *params);

/* Turns a CUDA error into a status, with a message that starts with `doing`. */
cinfer_status ci_cuda_status(cudaError_t error, const char *doing);

/* A kernel whose attributes tell which of the build's architectures runs on the current device. */
const void *ci_probe_kernel(void);

CI_C_END
