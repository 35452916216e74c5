// A short product and the pointwise one after it as one Hopper kernel, as where one bottleneck block ends and the next
// begins. The wide tensor between them is written for its other readers but not read back: each 64 channels of it go
// from the first product's epilogue, in registers, into the second's sum. Where those readers are shortcuts of stride
// 2, only the quarter of it that they read is written.
#include "conv2d/conv2d.h"
#include "kernels/product/sm90/slots.cuh"

namespace {

constexpr int BM = 128, INPUT_BYTES = BM * ROW_BYTES; // each of the two consumers takes 64 of a tile's pixels

struct Params {
    Operands first, second;
    MappedOutput middle, last;
    Schedule schedule;
    Divisor tile_slots;        // slots of results in a consumer's tile
    int inputs, stages, slots; // ring sizes: steps of the first sum's pixels, both sums' weights for a slot, slots
    int stage_bytes, chunks;
    Output quarter; // if it has data, it takes the middle's even rows and columns, and the slots store none
};

struct State {
    Params params;
    Sum first, second;
};

#if CI_HOPPER
// Where a lane stores its part of this pixel, or null if that lies on an odd row or column.
template <class T>
CI_DEVICE T *place_in_quarter(const Params &p, int pixel) {
    uint32_t rest = pixel;
    const uint32_t x = p.first.out_w.take_remainder(rest), y = p.first.out_h.take_remainder(rest);
    const int channel = (threadIdx.x % 2 * 16 + threadIdx.x % 4 / 2 * 8) / sizeof(T);
    return pixel < p.quarter.pixels && (x | y) % 2 == 0 ? (T *)p.quarter.data + pixel * p.quarter.pitch + channel
                                                        : nullptr;
}

// Neighbouring lanes trade halves, so that each store fills whole sectors.
template <class T>
CI_DEVICE void store_quarter(T *const (&places)[2], int channel, const uint32_t (&packed)[16]) {
    const bool odd = threadIdx.x % 2;
#pragma unroll
    for (int i = 0; i < 4 * (int)sizeof(T); i++) {
        const uint32_t low = packed[i / 2 * 4 + i % 2], high = packed[i / 2 * 4 + i % 2 + 2];
        const uint32_t other = __shfl_xor_sync(~0u, odd ? low : high, 1);
        if (places[i % 2])
            __stcg((uint2 *)(places[i % 2] + channel + i / 2 * 32 / sizeof(T)),
                   odd ? make_uint2(other, high) : make_uint2(low, other));
    }
}
#endif

// After these come the inputs, the stages and each consumer's slots. A stage has weights for both sums, in two rings,
// so that one part is refilled while the other is in use.
struct Barriers {
    RingBarriers<MOST_SLOTS> slots[2];
    RingBarriers<MOST_STAGES> inputs, first_weights, second_weights;
};

template <class T, int BN>
__global__ __launch_bounds__(PERSISTENT_THREADS, 1) void multiply(const __grid_constant__ Params p) {
#if CI_HOPPER
    const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
    const int consumer = warp < 4 ? warp - 1 : warp / 4 - 1; // the one that this warp is, or serves
    Barriers &barriers = shared_as<Barriers>();
    const uint32_t inputs = shared_address(&barriers) + BARRIER_BYTES, stages = inputs + p.inputs * INPUT_BYTES;
    constexpr int STEP_CHUNKS = Element<T>::STEP_CHANNELS / 64, CHUNK_PARTS = 4 / STEP_CHUNKS; // of 32 bytes
    const int steps = p.first.steps, chunks = p.chunks;
    const int turns = (p.schedule.tiles - blockIdx.x + gridDim.x - 1) / gridDim.x;
    const auto first_pixel = [&](int turn) { return p.schedule.tile(blockIdx.x + turn * gridDim.x) * BM; };
    Slots slots(barriers.slots, stages + p.stages * p.stage_bytes, p.slots, consumer);
    Ring input(barriers.inputs, p.inputs), first(barriers.first_weights, p.stages),
        second(barriers.second_weights, p.stages);

    Slots::init(barriers.slots);
    Ring::init(barriers.inputs, 8), Ring::init(barriers.first_weights, 8), Ring::init(barriers.second_weights, 8);
    barrier_init_fence();
    __syncthreads();
    wait_for_inputs();
    if (p.schedule.early)
        release_next_kernel();

    if (warp < 4) {
        shrink_registers<40>();
        if (warp == 0 && elected()) {
            // Fetch the pixels.
            for (int turn = 0; turn < turns; turn++)
                for (Cursor<T> cursor(p.first, first_pixel(turn)); cursor.step < steps; input.next())
                    cursor.load(p.first, inputs + input.index * INPUT_BYTES, input.acquire(INPUT_BYTES));
        } else if (warp == 3 && elected()) {
            // Fetch the weights.
            for (int turn = 0; turn < turns; turn++)
                for (int chunk = 0; chunk < chunks; chunk++, first.next(), second.next()) {
                    const uint32_t stage = stages + first.index * p.stage_bytes,
                                   full = first.acquire(steps * SLOT_BYTES);
                    for (int step = 0; step < steps; step++)
                        load_bytes(stage + step * SLOT_BYTES, p.first.weights_at(step, 64 * chunk), SLOT_BYTES, full);
                    load_bytes(stage + steps * SLOT_BYTES, p.second.weights_at(chunk / STEP_CHUNKS, 0), BN * ROW_BYTES,
                               second.acquire(BN * ROW_BYTES));
                }
        } else if ((warp == 1 || warp == 2) && elected()) {
            // Store one consumer's slots.
            slots.serve(turns * p.tile_slots.value, [&](uint32_t i) {
                const int chunk = p.tile_slots.take_remainder(i), pixel = first_pixel(i) + 64 * consumer;
                return chunk < chunks ? Place{&p.middle, 64 * chunk, pixel, false, p.quarter.data != nullptr}
                                      : Place{&p.last, 64 * (chunk - chunks), pixel, false};
            });
        }
    } else {
        grow_registers<232>();
        typename Element<T>::Sum middle[1][32], last[1][BN / 2];
        clear_sums(middle);
        clear_sums(last);
        uint32_t packed[16];
        Constants<T> constants;
        const auto unscaled = [](int) { return make_float2(1, 1); };
        for (int turn = 0; turn < turns; turn++) {
            const Ring first_input = input;
            const int pixel = first_pixel(turn) + (warp - 4) * 16 + lane / 4;
            T *const places[] = {place_in_quarter<T>(p, pixel), place_in_quarter<T>(p, pixel + 8)};
            for (int chunk = 0; chunk < chunks; chunk++, first.next(), second.next()) {
                // 64 channels of the first product.
                const uint32_t stage = stages + first.index * p.stage_bytes;
                first.await();
                input = first_input;
                for (int step = 0; step < steps; step++, input.next()) {
                    if (chunk == 0)
                        input.await();
                    multiply_step<T>(middle[0], inputs + input.index * INPUT_BYTES + consumer * SLOT_BYTES,
                                     stage + step * SLOT_BYTES, step);
                }
                constants.load(p.middle, 64 * chunk);
                wgmma_wait<0>();
                pin_all(middle);
                first.release(first.index);
                if (const int used = first_input.index + lane; chunk == chunks - 1 && lane < steps)
                    barrier_arrive(input.empty(used < p.inputs ? used : used - p.inputs));
                slots.finish<false>(p.middle, 64 * chunk, constants, middle, packed, unscaled);

                // They are one step of the second, or in 8 bits half of one.
                const uint64_t b = swizzled_operand(stage + steps * SLOT_BYTES) + chunk % STEP_CHUNKS * 4;
                second.await();
                wgmma_fence();
#pragma unroll
                for (int k = 0; k < CHUNK_PARTS; k++)
                    wgmma<T>(last[0], {packed[4 * k], packed[4 * k + 1], packed[4 * k + 2], packed[4 * k + 3]},
                             b + 2 * k, chunk | k);
                wgmma_commit();
                if (p.quarter.data)
                    store_quarter(places, 64 * chunk, packed);
                wgmma_wait<0>();
                second.release(second.index);
            }
            pin_all(last);
            constants.load(p.last, 0);
            slots.finish(p.last, 0, constants, last, packed, unscaled);
        }
    }
#endif
}

int width_of(const State &s) {
    return s.second.main.out_channels <= 64 ? 64 : s.second.main.out_channels <= 128 ? 128 : 256;
}

int chunk_count(const State &s) { return s.first.main.out_channels / 64; }

int64_t tile_count(const State &s) { return ci_ceil_div(ci_product_pixels(&s.first.main), BM); }

double estimate(const ci_step *step, const State &s) {
    constexpr double START = 3, CHUNK = 0.3, STEP = 0.14, SLOT = 0.25; // microseconds
    const double waves = (double)ci_ceil_div(tile_count(s), step->context->device.multiprocessors);
    const double bytes = (double)ci_dtype_size(ci_product_input_type(&s.first.main));
    const double per_chunk = CHUNK + (s.first.steps() + width_of(s) / 128.0 * bytes) * STEP;
    const double busy = waves * (chunk_count(s) * per_chunk + width_of(s) / 64 * SLOT);
    const double unwritten =
        step->partly_written ? 0.75 * bytes * ci_shape_count(&step->partly_written->tensor.shape) : 0;
    const double memory = memory_time(step, 0.93) * (1 - unwritten / ci_step_bytes(step));
    return START + fmax(busy, memory) + 0.1 * fmin(busy, memory);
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
            ci_offer_variant(step, estimate(step, s), "slots %d%s", slots, step->partly_written ? " quarter" : "");
    }
}

void offer_readers(ci_step *step, State &s) {
    const ci_product &first = s.first.main, &second = s.second.main;
    const int covered = step->node_count;
    for (int i = 0; s.first.steps() <= MOST_STAGES && i < first.output.node->reader_count; i++) {
        if (s.second.match(step, first.output.node->readers[i]) && ci_product_is_pointwise(&second) &&
            ci_product_input_type(&second) == ci_product_input_type(&first) && !second.residual.node &&
            second.in_channels == first.out_channels && second.input.pitch == first.output.pitch &&
            second.out_channels <= 256 && ci_node_is(second.head, first.head->type->name) &&
            ci_step_writes(step, first.output.node))
            offer_rings(step, s);
        step->node_count = covered;
    }
}

void propose(ci_step *step) {
    State &s = *(State *)step->state;
    if (!multiplies_16_bits(step) || !s.first.match(step, step->node) || s.first.patches.source ||
        s.first.main.out_channels % 64 || tile_count(s) < step->context->device.multiprocessors / 4)
        return;
    offer_readers(step, s);
    if (s.first.match_shortcut(step))
        offer_readers(step, s);
}

cinfer_status prepare(ci_step *step) {
    State &s = *(State *)step->state;
    Params &p = s.params;
    p.schedule = Schedule::of(step, tile_count(s));
    p.chunks = chunk_count(s);
    p.tile_slots = Divisor::of(p.chunks + width_of(s) / 64);
    p.quarter = step->partly_written ? Output::of(s.first.main) : Output{};
    CI_TRY(p.middle.prepare(step, s.first, p.first, BM));
    return p.last.prepare(step, s.second, p.second, BM);
}

cinfer_status run(ci_step *step) {
    const State &s = *(State *)step->state;
    const ci_launch_shape shape = {s.params.schedule.persistent_grid(step), PERSISTENT_THREADS,
                                   step->context->device.shared_bytes};
    return with_type<half, bfloat, q8, qu8, e4m3>(ci_product_input_type(&s.first.main), [&]<class T>() {
        const auto kernel = width_of(s) == 64    ? multiply<T, 64>
                            : width_of(s) == 128 ? multiply<T, 128>
                                                 : multiply<T, 256>;
        return launch(step, kernel, shape, s.params);
    });
}

} // namespace

extern "C" const ci_impl ci_product_pair = {"product_pair", CI_NATIVE, sizeof(State), propose, prepare, run};
