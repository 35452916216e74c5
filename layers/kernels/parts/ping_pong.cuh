// Warpgroups that alternate between tensor cores and other arithmetic fall into step, and then overlap neither.
// This makes them issue their products in turn. All must take the same number of turns.
#pragma once

#include "kernels/parts/hopper.cuh"

#if CI_HOPPER
struct PingPong {
    uint32_t own, next; // barriers that expect 4 arrivals
    int parity;
    bool used;

    __device__ PingPong(uint32_t barriers, int group, int groups, bool wanted)
        : own(barriers + 8 * group), next(barriers + 8 * (group + 1 < groups ? group + 1 : 0)), parity(group == 0),
          used(wanted) {}

    __device__ __forceinline__ void take() {
        if (used)
            barrier_wait(own, parity);
        parity ^= 1;
    }
    __device__ __forceinline__ void pass() const {
        if (used && threadIdx.x % 32 == 0)
            barrier_arrive(next);
    }
};
#endif
