// A short product and the pointwise one after it as one Hopper kernel, as where one bottleneck block ends and the next
// begins. The wide tensor between them is written for its other readers but not read back: each 64 channels of it go
// from the first product's epilogue, in registers, into the second's sum. Where those readers are shortcuts of stride
// 2, only the quarter of it that they read is written.
#include "conv2d/conv2d.h"
#include "kernels/product/impls.h"
#include "kernels/product/sm90/slots.cuh"

#include <math.h>

namespace {

constexpr int BM = 128, INPUT_BYTES = BM * ROW_BYTES; // each of the two consumers takes 64 of a tile's pixels

struct Params {
    Operands first, second;
    MappedOutlet middle, last;
    Schedule schedule;
    Divisor tile_slots;        // slots of results in a consumer's tile
    int inputs, stages, slots; // ring sizes: steps of the first sum's pixels, both sums' weights for a slot, slots
    int stage_bytes;
    Outlet quarter; // if it has an output, it takes the middle's even rows and columns, and the slots store none
};

struct State {
    Params params;
    Sum first, second;
};

#if CI_HOPPER
// Where a lane stores its part of this pixel, or null if that lies on an odd row or column.
CI_DEVICE half *place_in_quarter(const Params &p, int pixel) {
    uint32_t rest = pixel;
    const uint32_t x = p.first.out_w.take_remainder(rest), y = p.first.out_h.take_remainder(rest);
    const int channel = threadIdx.x % 2 * 8 + threadIdx.x % 4 / 2 * 4;
    return pixel < p.quarter.pixels && (x | y) % 2 == 0 ? p.quarter.output + pixel * p.quarter.output_pitch + channel
                                                        : nullptr;
}

// Neighbouring lanes trade halves, so that each store fills whole sectors.
CI_DEVICE void store_quarter(half *const (&places)[2], int channel, const uint32_t (&packed)[16]) {
    const bool odd = threadIdx.x % 2;
#pragma unroll
    for (int i = 0; i < 8; i++) {
        const uint32_t low = packed[i / 2 * 4 + i % 2], high = packed[i / 2 * 4 + i % 2 + 2];
        const uint32_t other = __shfl_xor_sync(~0u, odd ? low : high, 1);
        if (places[i % 2])
            __stcg((uint2 *)(places[i % 2] + channel + i / 2 * 16),
                   odd ? make_uint2(other, high) : make_uint2(low, other));
    }
}
#endif

template <int BN>
__global__ __launch_bounds__(PERSISTENT_THREADS, 1) void multiply(const __grid_constant__ Params p) {
#if CI_HOPPER
    const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
    const int consumer = warp < 4 ? warp - 1 : warp / 4 - 1; // the one that this warp is, or serves
    const uint32_t base = shared_address(shared_memory()), inputs = base + BARRIER_BYTES;
    const uint32_t stages = inputs + p.inputs * INPUT_BYTES;
    // Each stage has two parts, for the two sums, so that one is refilled while the other is in use.
    const auto input_full = [&](int input) { return base + SLOT_BARRIER_BYTES + 8 * input; };
    const auto full = [&](int stage, int part) { return input_full((1 + part) * MOST_STAGES + stage); };
    const auto input_empty = [&](int input) { return input_full(3 * MOST_STAGES + input); };
    const auto empty = [&](int stage, int part) { return input_empty((1 + part) * MOST_STAGES + stage); };
    const int steps = p.first.steps, chunks = p.second.steps;
    const int turns = (p.schedule.tiles - blockIdx.x + gridDim.x - 1) / gridDim.x;
    const auto first_pixel = [&](int turn) { return p.schedule.tile(blockIdx.x + turn * gridDim.x) * BM; };
    Slots slots(base, stages + p.stages * p.stage_bytes, p.slots, consumer);

    Slots::init_barriers(base);
    if (threadIdx.x < 6 * MOST_STAGES)
        barrier_init(input_full(threadIdx.x), threadIdx.x < 3 * MOST_STAGES ? 1 : 8);
    barrier_init_fence();
    __syncthreads();
    wait_for_inputs();
    if (p.schedule.early)
        release_next_kernel();

    Ring input, ring;
    if (warp < 4) {
        shrink_registers<40>();
        if (warp == 0 && elected()) {
            for (int turn = 0; turn < turns; turn++)
                for (Cursor cursor(p.first, first_pixel(turn)); cursor.step < steps; input.next(p.inputs)) {
                    barrier_wait(input_empty(input.index), input.parity ^ 1);
                    barrier_expect(input_full(input.index), INPUT_BYTES);
                    cursor.load(p.first, inputs + input.index * INPUT_BYTES, input_full(input.index));
                }
        } else if (warp == 3 && elected()) {
            for (int turn = 0; turn < turns; turn++)
                for (int chunk = 0; chunk < chunks; chunk++, ring.next(p.stages)) {
                    const uint32_t stage = stages + ring.index * p.stage_bytes;
                    barrier_wait(empty(ring.index, 0), ring.parity ^ 1);
                    barrier_expect(full(ring.index, 0), steps * SLOT_BYTES);
                    for (int step = 0; step < steps; step++)
                        load_bytes(stage + step * SLOT_BYTES, p.first.weights_at(step, 64 * chunk), SLOT_BYTES,
                                   full(ring.index, 0));
                    barrier_wait(empty(ring.index, 1), ring.parity ^ 1);
                    barrier_expect(full(ring.index, 1), BN * ROW_BYTES);
                    load_bytes(stage + steps * SLOT_BYTES, p.second.weights_at(chunk, 0), BN * ROW_BYTES,
                               full(ring.index, 1));
                }
        } else if ((warp == 1 || warp == 2) && elected()) {
            slots.serve(turns * p.tile_slots.value, [&](uint32_t i) {
                const int chunk = p.tile_slots.take_remainder(i), pixel = first_pixel(i) + 64 * consumer;
                return chunk < chunks ? Place{&p.middle, 64 * chunk, pixel, false, p.quarter.output != nullptr}
                                      : Place{&p.last, 64 * (chunk - chunks), pixel, false};
            });
        }
    } else {
        grow_registers<232>();
        float middle[32], last[BN / 2];
        clear_sums(middle);
        clear_sums(last);
        uint32_t packed[16];
        for (int turn = 0; turn < turns; turn++) {
            const Ring first_input = input;
            const int pixel = first_pixel(turn) + (warp - 4) * 16 + lane / 4;
            half *const places[] = {place_in_quarter(p, pixel), place_in_quarter(p, pixel + 8)};
            for (int chunk = 0; chunk < chunks; chunk++, ring.next(p.stages)) {
                const uint32_t stage = stages + ring.index * p.stage_bytes;
                barrier_wait(full(ring.index, 0), ring.parity);
                input = first_input;
                for (int step = 0; step < steps; step++, input.next(p.inputs)) {
                    const uint64_t a = swizzled_operand(inputs + input.index * INPUT_BYTES + consumer * SLOT_BYTES);
                    const uint64_t b = swizzled_operand(stage + step * SLOT_BYTES);
                    if (chunk == 0)
                        barrier_wait(input_full(input.index), input.parity);
                    wgmma_fence();
#pragma unroll
                    for (int k = 0; k < 4; k++)
                        wgmma(middle, a + 2 * k, b + 2 * k, step | k);
                    wgmma_commit();
                }
                wgmma_wait<0>();
                pin_all(middle);
                if (lane == 0)
                    barrier_arrive(empty(ring.index, 0));
                if (chunk == chunks - 1 && lane < steps)
                    barrier_arrive(input_empty((first_input.index + lane) % p.inputs));
                slots.finish(p.middle, 64 * chunk, middle, packed);

                const uint64_t b = swizzled_operand(stage + steps * SLOT_BYTES);
                barrier_wait(full(ring.index, 1), ring.parity);
                wgmma_fence();
#pragma unroll
                for (int k = 0; k < 4; k++)
                    wgmma(last, {packed[4 * k], packed[4 * k + 1], packed[4 * k + 2], packed[4 * k + 3]}, b + 2 * k,
                          chunk | k);
                wgmma_commit();
                if (p.quarter.output)
                    store_quarter(places, 64 * chunk, packed);
                wgmma_wait<0>();
                if (lane == 0)
                    barrier_arrive(empty(ring.index, 1));
            }
            pin_all(last);
#pragma unroll
            for (int j = 0; j < BN / 64; j++)
                slots.finish(p.last, 64 * j, last + 32 * j, packed);
        }
    }
#endif
}

int width_of(const State &s) {
    return s.second.main.out_channels <= 64 ? 64 : s.second.main.out_channels <= 128 ? 128 : 256;
}

int64_t tile_count(const State &s) { return ci_ceil_div(ci_product_pixels(&s.first.main), BM); }

double estimate(const ci_step *step, const State &s) {
    const double waves = (double)ci_ceil_div(tile_count(s), step->context->device.multiprocessors);
    const double per_chunk = 0.3 + (s.first.steps() + width_of(s) / 64) * 0.14;
    const double busy = waves * (s.second.steps() * per_chunk + width_of(s) / 64 * 0.25);
    const double unwritten = step->partly_written ? 1.5 * ci_shape_count(&step->partly_written->tensor.shape) : 0;
    const double memory = memory_time(step, 0.93) * (1 - unwritten / ci_step_bytes(step));
    return 3 + fmax(busy, memory) + 0.1 * fmin(busy, memory);
}

// Does everything outside the step read only the even rows and columns of this result?
bool is_subsampled(const ci_step *step, const ci_product &p) {
    const ci_node *result = p.output.node;
    for (int i = 0; i < result->reader_count; i++) {
        const ci_node *reader = result->readers[i];
        if (ci_covers(step, reader))
            continue;
        if (!ci_node_is(reader, "conv2d"))
            return false;
        const ci_conv2d &conv = *(const ci_conv2d *)reader->attrs;
        for (int axis : {0, 1})
            if (conv.kernel[axis] != 1 || conv.stride[axis] != 2 || ci_conv2d_padding(reader, axis))
                return false;
    }
    return ci_node_is(p.head, "conv2d") && ci_shape_equal(&result->tensor.shape, &p.head->tensor.shape);
}

// Beyond the least that works, memory goes to the next tile's pixels and then to more weights.
void offer_rings(ci_step *step, State &s) {
    Params &p = s.params;
    const int steps = s.first.steps();
    p.stage_bytes = steps * SLOT_BYTES + width_of(s) * ROW_BYTES;
    step->partly_written = is_subsampled(step, s.first.main) ? s.first.main.output.node : nullptr;
    for (int slots : {2, 4, 6}) {
        int room = step->context->device.shared_bytes - BARRIER_BYTES - 2 * slots * SLOT_BYTES - 2 * p.stage_bytes;
        p.slots = slots;
        p.inputs = (int)ci_min(room / INPUT_BYTES, ci_min(2 * steps, MOST_STAGES));
        p.stages = (int)ci_min(2 + (room - p.inputs * INPUT_BYTES) / p.stage_bytes, MOST_STAGES);
        if (p.inputs >= steps)
            ci_offer(step, slots + (step->partly_written ? 10 : 0), estimate(step, s));
    }
}

void offer_readers(ci_step *step, State &s) {
    const ci_product &first = s.first.main, &second = s.second.main;
    const int covered = step->node_count;
    for (int i = 0; s.first.steps() <= MOST_STAGES && i < first.output.node->reader_count; i++) {
        if (s.second.match(step, first.output.node->readers[i]) && ci_product_is_pointwise(&second) &&
            !second.residual.node && second.in_channels == first.out_channels &&
            second.input.pitch == first.output.pitch && second.out_channels <= 256 && MappedOutlet::suits(second) &&
            ci_node_is(second.head, first.head->type->name) && ci_step_writes(step, first.output.node))
            offer_rings(step, s);
        step->node_count = covered;
    }
}

void propose(ci_step *step) {
    State &s = *(State *)step->state;
    if (!s.first.match(step, step->node) || s.first.patches.source || s.first.main.out_channels % 64 ||
        tile_count(s) < step->context->device.multiprocessors / 4)
        return;
    offer_readers(step, s);
    if (s.first.match_shortcut(step))
        offer_readers(step, s);
}

cinfer_status prepare(ci_step *step) {
    State &s = *(State *)step->state;
    Params &p = s.params;
    p.schedule = Schedule::of(step, tile_count(s));
    p.tile_slots = Divisor::of(s.second.steps() + width_of(s) / 64);
    p.quarter = step->partly_written ? Outlet::of(s.first.main) : Outlet{};
    CI_TRY(p.middle.prepare(s.first.main));
    CI_TRY(p.last.prepare(s.second.main));
    CI_TRY(p.first.prepare(step, s.first, BM, false, &p.middle.shift));
    return p.second.prepare(step, s.second, BM, false, &p.last.shift);
}

cinfer_status run(ci_step *step) {
    const State &s = *(State *)step->state;
    const auto kernel = width_of(s) == 64 ? multiply<64> : width_of(s) == 128 ? multiply<128> : multiply<256>;
    return launch(step, kernel, s.params.schedule.shape(step), s.params);
}

} // namespace

extern "C" const ci_impl ci_product_pair = {.name = "product_pair",
                                            .backend = CI_NATIVE,
                                            .state_size = sizeof(State),
                                            .propose = propose,
                                            .prepare = prepare,
                                            .run = run};
