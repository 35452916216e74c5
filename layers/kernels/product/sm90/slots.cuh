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
        const auto row_bytes = [](ci_pixels pixels) {
            return !pixels.node ? 0 : ci_is_quantized(pixels.node->tensor.dtype) ? ROW_BYTES / 2 : ROW_BYTES;
        };
        const ci_precision exact = p.head->precision == CI_TF32 ? CI_FP32 : p.head->precision;
        const auto map = [&](CUtensorMap *to, ci_pixels pixels) {
            return map_pixels(to, ci_pixels_data(pixels), row_bytes(pixels) < ROW_BYTES ? CI_INT8 : exact, pixels.pitch,
                              ci_product_pixels(&p), p.out_channels, 64, row_bytes(pixels));
        };
        activation = p.activation;
        residual_place = p.residual_place;
        residual_bytes = 64 * row_bytes(p.residual);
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

// The scales and shifts of a lane's channels in one slot. A kernel loads the first ones before it waits for its sums.
// The lane's values go by two adjacent channels, or four in 8 bits, in its two rows by turns.
template <class T>
struct Constants {
    static constexpr bool QUANTIZED = Element<T>::QUANTIZED;
    static constexpr int ADJACENT = QUANTIZED ? 4 : 2, GROUPS = SLOT_CHANNELS<T> / 4 / ADJACENT;
    using Group = Vector<float, ADJACENT>;
    Group scales[GROUPS], shifts[GROUPS];

    static __device__ constexpr int sum_of(int value) {
        return QUANTIZED ? value / 8 * 8 + value % 4 / 2 * 4 + value / 4 % 2 * 2 + value % 2 : value;
    }

    __device__ __forceinline__ void load(const MappedOutput &to, int channel) {
        using Loaded = std::conditional_t<QUANTIZED, float4, float2>;
        const auto load_all = [&](Group *groups, const float *all) {
            const Loaded *own = (const Loaded *)(all + channel) + threadIdx.x % 4;
#pragma unroll
            for (int i = 0; i < GROUPS; i++)
                groups[i] = bits_as<Group>(__ldg(own + 4 * i));
        };
        load_all(shifts, to.shift);
        if constexpr (QUANTIZED)
            load_all(scales, to.scaling.scales);
    }

    __device__ __forceinline__ float apply(int value, float sum, float2 row_factors) const {
        const int group = value / (2 * ADJACENT), i = value % ADJACENT;
        const float scale = QUANTIZED ? scales[group].at[i] : value / 2 % 2 ? row_factors.y : row_factors.x;
        return fmaf(sum, scale, shifts[group].at[i]);
    }
};

// A slot is `full` once it is free or holds the residual, and `empty` once each thread has left its results in it.
struct Slots {
    struct Nothing {
        __device__ void operator()(int) const {}
    };

    Ring ring;
    uint32_t memory;

    __device__ Slots(RingBarriers<MOST_SLOTS> (&barriers)[2], uint32_t all_memory, int count, int consumer)
        : ring(barriers[consumer & 1], count), memory(all_memory + consumer * count * SLOT_BYTES) {}

    static __device__ void init(RingBarriers<MOST_SLOTS> (&barriers)[2]) {
        Ring::init(barriers[0], 128), Ring::init(barriers[1], 128);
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

    // Finishes a tile of MI by NI slots, column by column. row_factors(i) scales the lane's two rows in row i of the
    // slots. The last results also come back in `words`: in 8 or 16 bits, four registers for each 32 bytes, as wgmma
    // takes its first operand. finished(k) is called while they hold the k-th slot's.
    //
    // Unrolled, the loop would overflow the instruction cache. So each slot's sums move to the first one's registers
    // as they are scaled, and one copy of the epilogue serves all.
    template <bool MAY_WIDEN = true, class T, class Sum, int MI, int COLUMNS, class Factors, class Finished = Nothing>
    __device__ __forceinline__ void finish(const MappedOutput &to, int channel, Constants<T> &constants,
                                           Sum (&sums)[MI][COLUMNS], uint32_t (&words)[16], Factors row_factors,
                                           Finished finished = {}) {
        constexpr int N = SLOT_CHANNELS<T> / 2, COUNT = MI * COLUMNS / N;
        constexpr bool AHEAD = MI * COLUMNS <= 128; // there are registers to keep a column's constants
        float values[N];
        const auto scale = [&]<int K>() {
            const float2 factors = row_factors(K % MI);
            if (!AHEAD && K > 0)
                constants.load(to, channel + K / MI * 2 * N);
#pragma unroll
            for (int i = 0; i < N; i++) {
                const float sum = bits_as<float>(sums[K % MI][K / MI * N + Constants<T>::sum_of(i)]);
                pin(values[i] = constants.apply(i, sum, factors));
            }
            if (AHEAD && (K + 1) % MI == 0 && K + 1 < COUNT)
                constants.load(to, channel + (K + 1) / MI * 2 * N);
        };
#pragma unroll
        for (int i = 0; i < MI * COLUMNS; i++) // in place, or the compiler would convert ahead into further registers
            sums[i % MI][i / MI] = bits_as<Sum>((float)sums[i % MI][i / MI]);
        scale.template operator()<0>();
#pragma unroll 1
        for (int slot = 1;; slot++) {
            ring.await();
            finish_slot<T, MAY_WIDEN>(to, values, words);
            async_fence();
            barrier_arrive(ring.empty(ring.index));
            ring.next();
            finished(slot - 1);
            if (slot == COUNT)
                break;
            if constexpr (COUNT > 1)
                on_index<1, COUNT>(slot, scale);
        }
        // The next wgmma seems to read the sums. This tells the compiler that their registers were free.
#pragma unroll
        for (int i = 0; COUNT > 1 && i < N; i++)
            sums[0][i] = 0;
    }

  private:
    template <class T, bool MAY_WIDEN, int N>
    __device__ __forceinline__ void finish_slot(const MappedOutput &to, float (&values)[N], uint32_t (&words)[16]) {
        if constexpr (Element<T>::QUANTIZED) {
            finish_scaled<T, MAY_WIDEN>(
                to.scaling, to.activation, to.residual_place, values, words,
                [&]<class R>(R) { move<sizeof(R), 4, false>(own_rows(64 * sizeof(R)), words); },
                [&]<class R>(R) {
                    // Results that are wider than the residual overwrite other warps' rows of it.
                    if (sizeof(R) == 2 && to.residual_bytes == SLOT_BYTES / 2)
                        sync_threads(threadIdx.x / 128, 128);
                    move<sizeof(R), 4, true>(own_rows(64 * sizeof(R)), words);
                });
        } else {
            const uint32_t rows = own_rows(ROW_BYTES);
            finish_sums<T>(
                to.activation, to.residual_place, values,
                [&](uint32_t *residual) { move<sizeof(T), 2, false>(rows, residual); }, words);
            move<sizeof(T), 2, true>(rows, words);
        }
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
