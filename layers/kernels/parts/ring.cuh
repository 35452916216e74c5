// A ring of stages in shared memory, between one thread that has them filled and the warps that multiply from them.
#pragma once

#include "kernels/parts/hopper.cuh"
#include "kernels/parts/registers.cuh"
#include "kernels/parts/swizzle.h"

template <int MOST_STAGES>
struct RingBarriers {
    struct {
        uint64_t full, empty;
    } stages[MOST_STAGES];
};

// The start of shared memory, as the struct that a kernel keeps there.
template <class Layout>
CI_DEVICE Layout &shared_as() {
    return *(Layout *)shared_memory();
}

// A wgmma operand in swizzled rows. Adding 2 to a descriptor moves it on by 32 bytes along the rows.
CI_DEVICE uint64_t swizzled_operand(uint32_t address) {
    return (address & 0x3FFFF) >> 4 | (uint64_t)(8 * CI_ROW_BYTES >> 4) << 32 | 1ull << 62;
}

#if CI_HOPPER
// Each thread has its own position in the ring. `phase` flips each time that it has been round.
struct Ring {
    uint32_t barriers;
    int size, index = 0, phase = 0;

    template <int MOST_STAGES>
    __device__ Ring(RingBarriers<MOST_STAGES> &all, int size) : barriers(shared_address(&all)), size(size) {}

    // Called by the whole block, before barrier_init_fence and a __syncthreads. The instruction takes its address from
    // a uniform register, so a warp's lanes would go through a slow loop one by one. Four warps share the work instead.
    template <int MOST_STAGES>
    static __device__ void init(RingBarriers<MOST_STAGES> &all, int readers) {
        const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
        const Ring ring(all, MOST_STAGES);
        if (warp < min(4, MOST_STAGES) && elected())
#pragma unroll
            for (int first = 0; first < MOST_STAGES; first += 4)
                if (first + 4 <= MOST_STAGES || first + warp < MOST_STAGES)
                    barrier_init(ring.full(first + warp), 1), barrier_init(ring.empty(first + warp), readers);
    }

    __device__ uint32_t full(int stage) const { return barriers + 16 * stage; }
    __device__ uint32_t empty(int stage) const { return barriers + 16 * stage + 8; }
    __device__ void next() {
        if (++index == size)
            index = 0, phase ^= 1;
    }
    __device__ void skip_few(int stages) { // at most the ring's size, which spares skip's division
        if ((index += stages) >= size)
            index -= size, phase ^= 1;
    }
    __device__ void skip(uint32_t stages) {
        const uint32_t position = index + stages;
        index = position % size, phase ^= position / size % 2;
    }

    // The producer waits until the stage is free, and gets the barrier to which its copies must deliver `bytes`.
    __device__ uint32_t acquire(int bytes) const {
        barrier_wait(empty(index), phase ^ 1);
        barrier_expect(full(index), bytes);
        return full(index);
    }

    // It waits until all stages are free.
    __device__ void drain() {
        for (int i = 0; i < size; i++, next())
            barrier_wait(empty(index), phase ^ 1);
    }

    // A reading warp waits for the stage, and later releases it.
    __device__ void await() const { barrier_wait(full(index), phase); }
    __device__ void release(int stage) const {
        if (threadIdx.x % 32 == 0)
            barrier_arrive(empty(stage));
    }
};

// Starts the products of one step, from the first BYTES of both operands' rows. The first step of a sum doesn't `add`.
template <class T, int BYTES = CI_ROW_BYTES, bool SWAPPED = false, class Sum, int N>
CI_DEVICE void multiply_step(Sum (&sums)[N], uint32_t a_rows, uint32_t b_rows, int add) {
    const uint64_t a = swizzled_operand(a_rows), b = swizzled_operand(b_rows);
    wgmma_fence();
#pragma unroll
    for (int k = 0; k < BYTES / 32; k++)
        wgmma<T, SWAPPED>(sums, a + 2 * k, b + 2 * k, add | k);
    wgmma_commit();
}
#endif
