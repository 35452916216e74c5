/* What a net lends to its steps: a device, a stream, threads and a store of packed weights. */
#pragma once

#include "core/base.h"

CI_C_BEGIN

typedef struct {
    int index; /* -1: the CPU, and the rest is zero */
    char name[256];
    int capability; /* of the GPU: 90 for compute capability 9.0 */
    int arch;       /* of the code that this build runs on it, which may be older */
    bool hopper;    /* that code has wgmma */
    int multiprocessors;
    int shared_bytes; /* the most that one block may have */
    size_t memory_bytes;
} ci_device;

typedef enum { CI_SLOT_CUDNN, CI_SLOT_CUBLAS, CI_SLOT_IMAGES, CI_SLOT_COUNT } ci_slot;

typedef struct {
    ci_device device;
    void *stream; /* a cudaStream_t. It differs between calls, so `run` reads it each time. */
    struct ci_threads *threads;
    struct ci_constants *constants;
    int *overflow; /* host memory that kernels can write: set to 1 on storing a non-finite value in a port */
    bool tune;
    /* State that a part of the library makes on first use and keeps for the net's life. */
    struct {
        void *state;
        void (*release)(void *state);
    } slots[CI_SLOT_COUNT];
} ci_context;

CI_C_END
