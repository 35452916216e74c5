/* Stands in for the driver's header. */
#pragma once

#include <stdint.h>

#define CUDA_VERSION 13000

typedef struct __attribute__((aligned(128))) {
    uint64_t opaque[16];
} CUtensorMap;
