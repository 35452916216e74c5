// The order in which a kernel takes its tiles.
#pragma once

#include "device/kernel.cuh"

struct Schedule {
    int tiles;
    bool backwards; // every other step takes its tiles last to first, and so starts on what is still in L2
    bool early;     // a persistent kernel lets the next one start ahead

    static Schedule of(const ci_step *step, int64_t tiles) {
        return {(int)tiles, step->position % 2 == 1, step->variant.releases_early};
    }
    __device__ int tile(int turn) const { return backwards ? tiles - 1 - turn : turn; }
    // One block on each multiprocessor.
    dim3 persistent_grid(const ci_step *step) const {
        return (unsigned)ci_min(tiles, step->context->device.multiprocessors);
    }
};
