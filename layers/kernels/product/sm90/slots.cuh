// How the persistent Hopper kernels finish their sums. Each consumer warpgroup has a ring of slots in shared memory,
// each 64 pixels by 64 channels, and a thread that serves it. That thread fills a slot with the residual, the consumer
// turns it into results in place, and the thread stores it. So the consumer never waits for global memory.
#pragma once

#include "kernels/product/sm90/operands.cuh"

constexpr int SLOT_BYTES = 64 * ROW_BYTES, MOST_SLOTS = 8;
constexpr int SLOT_BARRIER_BYTES = 2 * 2 * MOST_SLOTS * 8; // for two consumers

// An output and its residual, in boxes of one slot.
struct MappedOutlet {
    CUtensorMap output, residual;
    const float *shift;
    ci_activation activation;
    bool has_residual;

    // The copy engine would write on to a multiple of 16 bytes.
    static bool suits(const ci_product &p) { return p.out_channels % 8 == 0; }

    cinfer_status prepare(const ci_product &p) {
        activation = p.activation;
        has_residual = p.residual.node;
        CI_TRY(map_pixels(&residual, ci_pixels_data(p.residual), p.residual.pitch, ci_product_pixels(&p),
                          p.out_channels, 64));
        return map_pixels(&output, ci_pixels_data(p.output), p.output.pitch, ci_product_pixels(&p), p.out_channels, 64);
    }
};

#if CI_HOPPER
struct Place {
    const MappedOutlet *outlet;
    int channel, pixel;
    bool ends_burst;        // no results follow for a while
    bool discarded = false; // the slot only brings the residual
};

struct Slots {
    uint32_t barriers, memory; // this consumer's
    int count;
    Ring ring;

    __device__ Slots(uint32_t all_barriers, uint32_t all_memory, int slots, int consumer)
        : barriers(all_barriers + consumer * SLOT_BARRIER_BYTES / 2),
          memory(all_memory + consumer * slots * SLOT_BYTES), count(slots) {}

    // Called by every thread of the block.
    static __device__ void init_barriers(uint32_t all_barriers) {
        if (threadIdx.x < SLOT_BARRIER_BYTES / 8)
            barrier_init(all_barriers + 8 * threadIdx.x, threadIdx.x % 2 ? 4 : 1);
    }
    __device__ uint32_t ready(int slot) const { return barriers + 16 * slot; } // it is free, or holds the residual
    __device__ uint32_t written(int slot) const { return barriers + 16 * slot + 8; } // each warp has left results in it

    // The serving thread's whole job. place_of(i) says where the consumer's i-th slot of results belongs.
    template <class PlaceOf>
    __device__ void serve(int total, PlaceOf place_of) {
        Ring filling;
        for (int filled = 0, stored = 0, drained = 0; stored < total;) {
            for (; filled < min(drained + count, total); filled++, filling.next(count)) {
                const Place at = place_of(filled);
                barrier_expect(ready(filling.index), at.outlet->has_residual ? SLOT_BYTES : 0);
                if (at.outlet->has_residual)
                    load_box(memory + filling.index * SLOT_BYTES, at.outlet->residual, ready(filling.index), at.channel,
                             at.pixel);
                // With few slots the residual is asked for late, so it had better be in L2 by then.
                if (const Place later = place_of(filled + 2);
                    count <= 2 && filled + 2 < total && later.outlet->has_residual)
                    prefetch_box(later.outlet->residual, later.channel, later.pixel);
            }
            const Place at = place_of(stored++);
            barrier_wait(written(ring.index), ring.parity);
            if (!at.discarded)
                store_box(memory + ring.index * SLOT_BYTES, at.outlet->output, at.channel, at.pixel);
            store_commit();
            ring.next(count);
            if (at.ends_burst || count <= 2) {
                store_wait<0>();
                drained = stored;
            } else {
                store_wait<1>();
                drained = stored - 1;
            }
        }
        store_wait<0>();
    }

    // Finishes 64 channels from `channel` on, whose sums start at `sums`. The results also come back in `packed`, four
    // registers for each 16 channels, as wgmma takes its first operand.
    __device__ __forceinline__ void finish(const MappedOutlet &outlet, int channel, float *sums,
                                           uint32_t (&packed)[16]) {
        const int lane = threadIdx.x % 32;
        float(&values)[32] = *(float(*)[32])sums; // in place, for want of registers
#pragma unroll
        for (int i = 0; i < 32; i += 4) {
            const float2 shift = __ldg((const float2 *)(outlet.shift + channel + 2 * i) + lane % 4);
            values[i] += shift.x, values[i + 1] += shift.y, values[i + 2] += shift.x, values[i + 3] += shift.y;
        }
        const uint32_t row = memory + ring.index * SLOT_BYTES + (threadIdx.x % 128 / 32 * 16 + lane % 16) * ROW_BYTES;
        const auto address = [&](int j) { return row + ((2 * j + lane / 16) ^ lane % 8) * 16; };
        barrier_wait(ready(ring.index), ring.parity);
        if (outlet.has_residual) {
#pragma unroll
            for (int j = 0; j < 4; j++) {
                uint32_t pairs[4];
                load_matrices(pairs, address(j));
#pragma unroll
                for (int i = 0; i < 4; i++) {
                    values[8 * j + 2 * i] += unpack_halves(pairs[i]).x;
                    values[8 * j + 2 * i + 1] += unpack_halves(pairs[i]).y;
                }
            }
        }
        activate_and_pack(outlet.activation, values, packed);
#pragma unroll
        for (int j = 0; j < 4; j++)
            store_matrices(address(j), {packed[4 * j], packed[4 * j + 1], packed[4 * j + 2], packed[4 * j + 3]});
        async_fence();
        __syncwarp();
        if (lane == 0)
            barrier_arrive(written(ring.index));
        ring.next(count);
    }
};
#endif

// What the persistent kernels share on the host.
constexpr int PERSISTENT_THREADS = 384, BARRIER_BYTES = 1024, MOST_STAGES = 8;

struct Schedule {
    int tiles;
    bool backwards; // every other step takes its tiles last to first, and so starts on what is still in L2
    bool early;     // lets the next kernel start ahead, which only short kernels gain from

    static Schedule of(const ci_step *step, int64_t tiles) {
        return {(int)tiles, step->position % 2 == 1, step->cost < 60};
    }
    __device__ int tile(int turn) const { return backwards ? tiles - 1 - turn : turn; }
    ci_launch_shape shape(const ci_step *step) const {
        const ci_device &device = step->context->device;
        return {dim3((unsigned)ci_min(tiles, device.multiprocessors)), PERSISTENT_THREADS, device.shared_bytes};
    }
};
