/* Stands in for the driver's header. */
#pragma once

#include <stdint.h>

typedef struct __attribute__((aligned(128))) {
    uint64_t opaque[16];
} CUtensorMap;
