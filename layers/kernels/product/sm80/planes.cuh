// Pixels in planes of shared memory, and products between them and packed weights. See block.h for the terms.
#pragma once

#include "kernels/parts/epilogue.cuh"
#include "kernels/parts/hopper.cuh"
#include "kernels/product/sm80/block.h"

constexpr int BLOCK_THREADS = 32 * CI_BLOCK_WARPS;
// Within the first CI_SHARED_HEAD bytes of shared memory: a slot of zeros, and the Loader's barrier.
constexpr int ZEROS_AT = 0, LOADER_AT = 16;

// Sums for one group of one patch: [8 channels][16 pixels] tiles, as mma holds them.
using Sums = float[2][2][4];

template <class T>
CI_DEVICE T &shared_at(int offset) {
    return *(T *)(shared_memory() + offset);
}
CI_DEVICE uint32_t address_of(int offset) { return shared_address(shared_memory()) + offset; }
CI_DEVICE int lane_index() { return threadIdx.x % 32; }
// The shuffle tells the compiler that the whole warp has one value.
CI_DEVICE int warp_index() { return __shfl_sync(~0u, threadIdx.x / 32, 0); }

// Brings weights into shared memory in rounds. Each `start` is followed by one `await`, and a __syncthreads comes
// between the first of each.
struct Loader {
    int parity = 0;

    __device__ Loader() {
#if CI_HOPPER
        if (threadIdx.x == BLOCK_THREADS - 1) {
            barrier_init(address_of(LOADER_AT), 1);
            barrier_init_fence();
        }
#endif
    }
    // `list` calls its argument with (to, from, bytes) for each piece.
    template <class List>
    __device__ void start(List list) const {
#if CI_HOPPER
        if (threadIdx.x != BLOCK_THREADS - 1)
            return;
        int total = 0;
        list([&](int, const void *, int bytes) { total += bytes; });
        barrier_expect(address_of(LOADER_AT), total);
        list([](int to, const void *from, int bytes) {
            if (bytes > 0)
                load_bytes(address_of(to), from, bytes, address_of(LOADER_AT));
        });
#else
        list([](int to, const void *from, int bytes) {
#pragma unroll 1
            for (int at = threadIdx.x * 16; at < bytes; at += BLOCK_THREADS * 16)
                copy_async(address_of(to + at), (const char *)from + at);
        });
#endif
    }
    // Also waits for fetch_planes, and for the whole block.
    __device__ void await() {
#if CI_HOPPER
        barrier_wait(address_of(LOADER_AT), parity);
        parity ^= 1;
#endif
        copy_commit();
        copy_wait<0>();
        __syncthreads();
    }
};

// A pixel's slot in the first plane, and its channels in global memory.
struct PixelCopy {
    int to;
    const uint16_t *from;
};

// The whole block copies `count` pixels, with 2^log_lanes threads for each. Planes past `channels` get zeros.
template <class Locate>
CI_DEVICE void fetch_planes(int log_lanes, int count, int planes, int plane_bytes, unsigned channels, Locate locate) {
    const int lanes = 1 << log_lanes, own = threadIdx.x & (lanes - 1);
#pragma unroll 1
    for (int number = threadIdx.x >> log_lanes; number < count; number += BLOCK_THREADS >> log_lanes) {
        const PixelCopy pixel = locate(number);
        const uint16_t *from = pixel.from + own * 8;
        uint32_t to = address_of(pixel.to + own * plane_bytes);
#pragma unroll 1
        for (int plane = own; plane < planes; plane += lanes, from += lanes * 8, to += lanes * plane_bytes)
            copy_async_if(to, from, plane < (int)(channels / 8));
    }
}

// Starts the sums from a group's shift.
CI_DEVICE void start_sums(Sums &sums, int shift_at) {
    for (int n = 0; n < 2; n++) {
        const float2 shift = shared_at<float2>(shift_at + n * 32 + lane_index() % 4 * 8);
        for (int m = 0; m < 2; m++)
            sums[n][m][0] = sums[n][m][2] = shift.x, sums[n][m][1] = sums[n][m][3] = shift.y;
    }
}

// This lane's part in loading one group of a patch that starts at `patch_at`.
CI_DEVICE uint32_t patch_address(int patch_at, int plane) {
    return address_of(patch_at + lane_index() / 16 * plane + lane_index() % 16 * CI_SLOT_BYTES);
}
CI_DEVICE void load_patch(uint32_t (&pixels)[2][4], uint32_t address) {
    load_matrices(pixels[0], address);
    load_matrices(pixels[1], address + 16 * CI_SLOT_BYTES);
}

CI_DEVICE uint4 load_fragment(int at) { return shared_at<uint4>(at + lane_index() * 16); }

template <class T>
CI_DEVICE void multiply(Sums &sums, const uint32_t (&pixels)[2][4], uint4 weights) {
    for (int m = 0; m < 2; m++) {
        mma<T>(sums[0][m], pixels[m], weights.x, weights.y);
        mma<T>(sums[1][m], pixels[m], weights.z, weights.w);
    }
}

// Activates the sums and stores them in two planes. Lane i names the slot for the patch's pixel i in the first.
template <class T>
CI_DEVICE void store_patch(const Sums &sums, const ci_activation &activation, int slot_at, int plane) {
    float values[16];
    uint32_t packed[8];
    for (int i = 0; i < 16; i++)
        values[i] = sums[i / 8][i / 4 % 2][i % 4];
    activate_and_pack<T>(activation, values, packed);
#if CI_HOPPER
    store_matrices(address_of(slot_at), {packed[0], packed[1], packed[2], packed[3]});
    store_matrices(address_of(slot_at + plane), {packed[4], packed[5], packed[6], packed[7]});
#else
    for (int i = 0; i < 4; i++) {
        const int at = __shfl_sync(~0u, slot_at, i * 8 + lane_index() / 4) + lane_index() % 4 * 4;
        shared_at<uint32_t>(at) = packed[i];
        shared_at<uint32_t>(at + plane) = packed[4 + i];
    }
#endif
}

#if CI_HOPPER

// Where the blocks of a cluster leave partial sums for this one: a barrier, then rows of one float4 for each lane. A
// block stays until all that it expects has come, and nobody reads remotely, so no barrier closes the cluster.
struct Inbox {
    int at;

    // Before the wait for inputs, and before a __syncthreads.
    __device__ void open(int bytes) const {
        if (threadIdx.x == 0) {
            barrier_init(address_of(at), 1);
            barrier_init_fence();
            barrier_expect(address_of(at), bytes);
        }
        cluster_arrive_relaxed();
    }
    // Once, before the first `send`.
    __device__ void await_open() const { cluster_wait(); }
    __device__ int row_at(int row) const { return at + CI_INBOX_HEAD + row * CI_INBOX_ROW + lane_index() * 16; }
    __device__ void send(int rank, int row, float4 sums) const {
        send_to_block(in_block(address_of(row_at(row)), rank), sums, in_block(address_of(at), rank));
    }
    __device__ void await_rows() const { barrier_wait(address_of(at), 0); }
    // Adds consecutive rows in a fixed order.
    __device__ float4 sum(int first, int count) const {
        float4 rows[CI_MOST_SPLIT] = {};
        for (int i = 0; i < CI_MOST_SPLIT; i++)
            if (i < count)
                rows[i] = shared_at<float4>(row_at(first + i));
        for (int i = CI_MOST_SPLIT - 1; i > 0; i--) {
            float4 &to = rows[i & (i - 1)];
            to.x += rows[i].x, to.y += rows[i].y, to.z += rows[i].z, to.w += rows[i].w;
        }
        return rows[0];
    }
};

#endif
