// How the persistent Hopper kernels finish their sums. Each consumer warpgroup has a ring of slots in shared memory,
// each 64 pixels by 128 bytes (64 in 8 bits), and a thread that serves it. That thread fills a slot with the residual,
// the consumer turns it into results in place, and the thread stores it. So the consumer never waits for global memory.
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
    int residual_bytes; // in a slot
    ci_scaling scaling;

    // Also prepares the operands, whose filters must lie so that a lane's sums make whole words.
    cinfer_status prepare(ci_step *step, const Sum &sum, Operands &operands, int rows) {
        const ci_product &p = sum.main;
        const bool narrow = ci_product_writes_8_bits(&p);
        const ci_precision exact = narrow ? CI_INT8 : p.head->precision == CI_TF32 ? CI_FP32 : p.head->precision;
        const int row_bytes = narrow ? ROW_BYTES / 2 : ROW_BYTES;
        const auto map = [&](CUtensorMap *to, ci_pixels pixels) {
            return map_pixels(to, ci_pixels_data(pixels), exact, pixels.pitch, ci_product_pixels(&p), p.out_channels,
                              64, row_bytes);
        };
        activation = p.activation;
        residual_place = p.residual_place;
        residual_bytes = residual_place ? 64 * row_bytes : 0;
        CI_TRY(map(&residual, p.residual));
        CI_TRY(map(&output, p.output));
        CI_TRY(ci_product_scaling(step, &p, &scaling));
        return operands.prepare(step, sum, rows, ci_product_is_quantized(&p) ? CI_FOUR_ADJACENT : CI_TWO_ADJACENT,
                                &shift);
    }
};

template <class T>
constexpr int SLOT_CHANNELS = Element<typename Element<T>::Result>::STEP_CHANNELS;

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
                barrier_expect(full, at.to->residual_bytes);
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
    // in 8 or 16 bits, four registers for each 32 bytes, as wgmma takes its first operand. The last two scale the
    // lane's rows.
    template <class T, bool MAY_WIDEN = true>
    __device__ __forceinline__ void finish(const MappedOutput &to, int channel, typename Element<T>::Sum *sums,
                                           uint32_t (&words)[16], float upper = 1, float lower = 1) {
        if constexpr (Element<T>::QUANTIZED)
            finish_quantized<T, MAY_WIDEN>(to, channel, sums, words);
        else
            finish_floats<T>(to, channel, sums, words, upper, lower);
        async_fence();
        __syncwarp();
        ring.release(ring.index);
        ring.next();
    }

  private:
    template <class T>
    __device__ __forceinline__ void finish_floats(const MappedOutput &to, int channel, float *sums,
                                                  uint32_t (&words)[16], float upper, float lower) {
        constexpr int N = SLOT_CHANNELS<T> / 2;
        float(&values)[N] = *(float(*)[N])sums; // in place, for want of registers
#pragma unroll
        for (int i = 0; i < N; i += 4) {
            const float2 shift = __ldg((const float2 *)(to.shift + channel + 2 * i) + threadIdx.x % 32 % 4);
            values[i] = values[i] * upper + shift.x, values[i + 1] = values[i + 1] * upper + shift.y;
            values[i + 2] = values[i + 2] * lower + shift.x, values[i + 3] = values[i + 3] * lower + shift.y;
        }
        const uint32_t rows = own_rows(ROW_BYTES);
        ring.await();
        finish_sums<T>(
            to.activation, to.residual_place, values,
            [&](uint32_t *residual) { move<sizeof(T), 2, false>(rows, residual); }, words);
        move<sizeof(T), 2, true>(rows, words);
    }

    // A lane's values go by four adjacent channels, in its two rows by turns.
    template <class T, bool MAY_WIDEN, class Sum>
    __device__ __forceinline__ void finish_quantized(const MappedOutput &to, int channel, Sum *sums,
                                                     uint32_t (&words)[16]) {
        const auto sum_of = [&](int i) -> Sum & { return sums[i / 8 * 8 + i % 4 / 2 * 4 + i / 4 % 2 * 2 + i % 2]; };
        float values[32];
#pragma unroll
        for (int i = 0; i < 32; i++) {
            const int own = channel + i / 8 * 16 + threadIdx.x % 4 * 4;
            values[i] = fmaf((float)sum_of(i), load_four(to.scaling.scales + own).at[i % 4],
                             load_four(to.shift + own).at[i % 4]);
        }
        ring.await();
        finish_scaled<T, MAY_WIDEN>(
            to.scaling, to.activation, to.residual_place, values, words,
            [&]<class R>(R) { move<sizeof(R), 4, false>(own_rows(64 * sizeof(R)), words); },
            [&]<class R>(R) { move<sizeof(R), 4, true>(own_rows(64 * sizeof(R)), words); });
        // The next wgmma seems to read the sums. This tells the compiler that their registers were free.
#pragma unroll
        for (int i = 0; i < 32; i++)
            sum_of(i) = 0;
    }

    __device__ uint32_t own_rows(int row_bytes) const {
        return memory + ring.index * SLOT_BYTES + threadIdx.x % 128 / 32 * 16 * row_bytes;
    }

    // Moves a warp's 16 rows between a slot and registers, 32 bytes of each row at a time. A lane has ADJACENT elements
    // of BYTES side by side.
    template <int BYTES, int ADJACENT, bool STORE>
    static __device__ __forceinline__ void move(uint32_t rows, uint32_t *words) {
        const int lane = threadIdx.x % 32;
#pragma unroll
        for (int j = 0; j < (BYTES == 1 ? 2 : 4); j++) {
            uint32_t(&four)[4] = *(uint32_t(*)[4])(words + 4 * j);
            if constexpr (BYTES * ADJACENT == 4) {
                const int row = lane % 16, piece = 2 * j + lane / 16;
                const uint32_t address = rows + (BYTES == 1 ? ci_half_swizzled(row, piece) : ci_swizzled(row, piece));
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
