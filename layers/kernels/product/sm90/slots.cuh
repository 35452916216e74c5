// How the persistent Hopper kernels finish their sums. Each consumer warpgroup has a ring of slots in shared memory,
// each 64 pixels by 128 bytes, and a thread that serves it. That thread fills a slot with the residual, the consumer
// turns it into results in place, and the thread stores it. So the consumer never waits for global memory.
#pragma once

#include "kernels/parts/schedule.cuh"
#include "kernels/product/sm90/operands.cuh"

constexpr int PERSISTENT_THREADS = 384, BARRIER_BYTES = 1024, MOST_STAGES = 8;
constexpr int SLOT_BYTES = 64 * ROW_BYTES, MOST_SLOTS = 8;

// An output and its residual, in boxes of one slot.
struct MappedOutput {
    CUtensorMap output, residual;
    const float *shift;
    ci_activation activation;
    ci_residual_place residual_place;

    cinfer_status prepare(const ci_product &p) {
        const ci_precision exact = p.head->precision == CI_TF32 ? CI_FP32 : p.head->precision;
        const auto map = [&](CUtensorMap *to, ci_pixels pixels) {
            return map_pixels(to, ci_pixels_data(pixels), exact, pixels.pitch, ci_product_pixels(&p), p.out_channels,
                              64);
        };
        activation = p.activation;
        residual_place = p.residual_place;
        CI_TRY(map(&residual, p.residual));
        return map(&output, p.output);
    }
};

#if CI_HOPPER
struct Place {
    const MappedOutput *to;
    int channel, pixel;
    bool ends_burst;        // no results follow for a while
    bool discarded = false; // the slot only brings the residual
};

// A slot is `full` once it is free or holds the residual, and `empty` once each warp has left its results in it.
struct Slots {
    Ring ring;
    uint32_t memory;

    __device__ Slots(RingBarriers<MOST_SLOTS> (&barriers)[2], uint32_t all_memory, int count, int consumer)
        : ring(barriers[consumer & 1], count), memory(all_memory + consumer * count * SLOT_BYTES) {}

    static __device__ void init(RingBarriers<MOST_SLOTS> (&barriers)[2]) {
        Ring::init(barriers[0], 4), Ring::init(barriers[1], 4);
    }

    // The serving thread's whole job. place_of(i) says where the consumer's i-th slot of results belongs.
    template <class PlaceOf>
    __device__ void serve(int total, PlaceOf place_of) {
        Ring filling = ring;
        for (int filled = 0, stored = 0, drained = 0; stored < total;) {
            for (; filled < min(drained + ring.size, total); filled++, filling.next()) {
                const Place at = place_of(filled);
                const uint32_t full = ring.full(filling.index);
                barrier_expect(full, at.to->residual_place ? SLOT_BYTES : 0);
                if (at.to->residual_place)
                    load_box(memory + filling.index * SLOT_BYTES, at.to->residual, full, at.channel, at.pixel);
                // With few slots the residual is asked for late, so it had better be in L2 by then.
                if (const Place later = place_of(filled + 2);
                    ring.size <= 2 && filled + 2 < total && later.to->residual_place)
                    prefetch_box(later.to->residual, later.channel, later.pixel);
            }
            const Place at = place_of(stored++);
            barrier_wait(ring.empty(ring.index), ring.phase);
            if (!at.discarded)
                store_box(memory + ring.index * SLOT_BYTES, at.to->output, at.channel, at.pixel);
            store_commit();
            ring.next();
            if (at.ends_burst || ring.size <= 2) {
                store_wait<0>();
                drained = stored;
            } else {
                store_wait<1>();
                drained = stored - 1;
            }
        }
        store_wait<0>();
    }

    // Finishes a slot's channels from `channel` on, whose sums start at `sums`. The results also come back in `words`:
    // in 16 bits, four registers for each 16 channels, as wgmma takes its first operand. The last two scale the lane's
    // rows.
    template <class T>
    __device__ __forceinline__ void finish(const MappedOutput &to, int channel, float *sums, uint32_t (&words)[16],
                                           float upper = 1, float lower = 1) {
        constexpr int N = Element<T>::STEP_CHANNELS / 2;
        const int lane = threadIdx.x % 32;
        float(&values)[N] = *(float(*)[N])sums; // in place, for want of registers
#pragma unroll
        for (int i = 0; i < N; i += 4) {
            const float2 shift = __ldg((const float2 *)(to.shift + channel + 2 * i) + lane % 4);
            values[i] = values[i] * upper + shift.x, values[i + 1] = values[i + 1] * upper + shift.y;
            values[i + 2] = values[i + 2] * lower + shift.x, values[i + 3] = values[i + 3] * lower + shift.y;
        }
        const uint32_t rows = memory + ring.index * SLOT_BYTES + threadIdx.x % 128 / 32 * 16 * ROW_BYTES;
        ring.await();
        finish_sums<T>(
            to.activation, to.residual_place, values, [&](uint32_t(&residual)[16]) { move<T, false>(rows, residual); },
            words);
        move<T, true>(rows, words);
        async_fence();
        __syncwarp();
        ring.release(ring.index);
        ring.next();
    }

  private:
    // Moves a warp's 16 rows between a slot and registers in the order of the sums, 32 bytes of each row at a time.
    template <class T, bool STORE>
    static __device__ __forceinline__ void move(uint32_t rows, uint32_t (&words)[16]) {
        const int lane = threadIdx.x % 32;
#pragma unroll
        for (int j = 0; j < 4; j++) {
            uint32_t(&four)[4] = *(uint32_t(*)[4])(words + 4 * j);
            if constexpr (Element<T>::PAIRED) {
                const uint32_t address = rows + ci_swizzled(lane % 16, 2 * j + lane / 16);
                STORE ? store_matrices(address, four) : load_matrices(four, address);
            } else {
#pragma unroll
                for (int i = 0; i < 4; i += 2) {
                    uint2 &pair =
                        at_address<uint2>(rows + ci_swizzled(lane / 4 + 4 * i, 2 * j + lane / 2 % 2) + lane % 2 * 8);
                    if (STORE)
                        pair = make_uint2(four[i], four[i + 1]);
                    else
                        four[i] = pair.x, four[i + 1] = pair.y;
                }
            }
        }
    }
};
#endif
