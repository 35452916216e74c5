/* What a net lends to its steps: a device, a stream, threads and a store of packed weights. */
#pragma once

#include "core/dtype.h"

CI_C_BEGIN

/* What a whole GPU sustains in a microsecond. */
typedef struct {
    double clocks, bytes;
    double flops[CI_PRECISION_COUNT]; /* with this build's best instructions; on plain cores for fp32 */
    double mma_flops;                 /* in 16 bits with mma.sync, which doesn't reach the peak from Hopper on */
} ci_rates;

typedef struct ci_device {
    int index; /* -1: the CPU, and the rest is zero */
    char name[256];
    int capability; /* of the GPU: 90 for compute capability 9.0 */
    int arch;       /* of the code that this build runs on it, which may be older */
    bool hopper;    /* that code has wgmma */
    int multiprocessors;
    int shared_bytes; /* the most that one block may have */
    int multiprocessor_shared_bytes;
    int most_cluster; /* blocks, of any size; 1 where the code has no clusters */
    size_t memory_bytes, l2_bytes;
    ci_rates rates;
    void *context; /* its primary CUcontext */
} ci_device;

/* For estimates that were fitted on an H100: how many times as long a clock, or one multiprocessor's mma.sync, takes.
 */
double ci_clock_slowness(const ci_device *device);
double ci_mma_slowness(const ci_device *device);

/* Fills in the rates, from the other facts and these peaks. */
void ci_derive_rates(ci_device *device, double megahertz, double bytes_a_microsecond);

/* The first value in a run that a layer could do nothing with, such as an index out of range. */
typedef struct {
    const struct ci_node *node; /* or NULL */
    int64_t value;
} ci_fault;

typedef enum { CI_SLOT_CUDNN, CI_SLOT_CUBLAS, CI_SLOT_IMAGES, CI_SLOT_COUNT } ci_slot;

typedef struct {
    ci_device device;
    void *stream; /* a cudaStream_t. It differs between calls, so `run` reads it each time. */
    struct ci_threads *threads;
    struct ci_constants *constants;
    int *overflow;   /* host memory that kernels can write: set to 1 on storing a non-finite value in a port */
    ci_fault *fault; /* likewise, on either device */
    bool tune;
    struct {
        int64_t blocks;
        int shared_bytes, cluster;
    } latest_kernel; /* the one that was launched last, which the next may run beside */
    /* State that a part of the library makes on first use and keeps for the net's life. */
    struct {
        void *state;
        void (*release)(void *state);
    } slots[CI_SLOT_COUNT];
} ci_context;

CI_C_END
