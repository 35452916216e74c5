// Hopper's kernel for a small filter of stride 1 over at most 64 channels, in and out. There the general kernel spends
// its time loading each pixel once for every tap. This one keeps all the weights in shared memory, and loads a tile
// once with its halo: a tap is then only an offset in wgmma's descriptor. The weights are the first operand and 256
// positions of the tile the second, since the other way round wgmma would wait for shared memory.
#include "kernels/product/impls.h"
#include "kernels/product/sm90/slots.cuh"

#include <math.h>

namespace {

constexpr int THREADS = 256, POSITIONS = 256, MOST_TAPS = 9;

struct Params {
    CUtensorMap input, residual, output;
    Operands operands; // for the weights
    const float *shift;
    ci_activation activation;
    Schedule schedule;
    Divisor across, down, box_w; // tiles in an image, and a tile's width with its halo
    int tile_w, tile_h, box_h, kernel_w, pad_top, pad_left;
    int box_bytes, result_bytes; // a warpgroup's room, in whole swizzle patterns
    bool has_residual;
};

struct State {
    Params params;
    Sum sum;
};

// Two warpgroups take tiles in turn. Each does its own loading, and has a box of input and a tile of results.
__global__ __launch_bounds__(THREADS, 1) void convolve(const __grid_constant__ Params p) {
#if CI_HOPPER
    const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), lane = threadIdx.x % 32, group = warp / 4,
              taps = p.operands.steps;
    const uint32_t base = shared_address(shared_memory()), weights = base + BARRIER_BYTES;
    const uint32_t box = weights + taps * SLOT_BYTES + group * p.box_bytes;
    const uint32_t results = weights + taps * SLOT_BYTES + 2 * p.box_bytes + group * p.result_bytes;
    const uint32_t weights_full = base, box_full = base + 8 + 8 * group, results_ready = base + 24 + 8 * group;
    const auto may_start = [&](int which) { return base + 40 + 8 * which; };
    const uint32_t spare_row = base + BARRIER_BYTES / 2; // takes the positions that lie in the halo
    const auto corner = [&](int turn) {
        uint32_t image = p.schedule.tile(turn);
        const int x = p.across.take_remainder(image) * p.tile_w, y = p.down.take_remainder(image) * p.tile_h;
        return make_int4(x, y, image, 0);
    };
    const auto load_tile = [&](int turn) {
        const int4 at = corner(turn);
        barrier_expect(box_full, p.box_w.value * p.box_h * ROW_BYTES);
        load_box(box, p.input, box_full, 0, at.x - p.pad_left, at.y - p.pad_top, at.z);
    };
    const int first_turn = blockIdx.x + group * gridDim.x, turn_step = 2 * gridDim.x;
    const bool leads = threadIdx.x % 128 == 0;

    if (threadIdx.x < 7)
        barrier_init(base + 8 * threadIdx.x, 1);
    barrier_init_fence();
    __syncthreads();
    if (threadIdx.x == 0) {
        barrier_expect(weights_full, taps * SLOT_BYTES);
        for (int tap = 0; tap < taps; tap++)
            load_bytes(weights + tap * SLOT_BYTES, p.operands.weights_at(tap, 0), SLOT_BYTES, weights_full);
    }
    const float shifts[2] = {p.shift[warp % 4 * 16 + lane / 4], p.shift[warp % 4 * 16 + lane / 4 + 8]};
    uint32_t places[POSITIONS / 16]; // this lane's row of each 16 positions by the warp's 16 channels
#pragma unroll
    for (int i = 0; i < POSITIONS / 16; i++) {
        uint32_t y = 16 * i + lane / 16 * 8 + lane % 8;
        const int x = p.box_w.take_remainder(y), row = y * p.tile_w + x, piece = warp % 4 * 2 + lane / 8 % 2;
        places[i] = x < p.tile_w && (int)y < p.tile_h ? results + row * ROW_BYTES + (piece ^ row % 8) * 16
                                                      : spare_row + warp * 32 + lane / 8 % 2 * 16;
    }
    wait_for_inputs();
    if (p.schedule.early)
        release_next_kernel();
    if (leads && first_turn < p.schedule.tiles)
        load_tile(first_turn);
    barrier_wait(weights_full, 0);

    float sums[POSITIONS / 2];
    clear_sums(sums);
    for (int turn = first_turn, parity = 0; turn < p.schedule.tiles; turn += turn_step, parity ^= 1) {
        const int4 at = corner(turn);
        if (leads) {
            store_wait<0>();
            barrier_expect(results_ready, p.has_residual ? p.tile_w * p.tile_h * ROW_BYTES : 0);
            if (p.has_residual)
                load_box(results, p.residual, results_ready, 0, at.x, at.y, at.z);
        }
        barrier_wait(box_full, parity);
        barrier_wait(may_start(group), parity ^ (group == 0));
        for (int tap = 0, column = 0, offset = 0; tap < taps; tap++) {
            const uint64_t a = swizzled_operand(weights + tap * SLOT_BYTES),
                           b = swizzled_operand(box + (offset + column) * ROW_BYTES);
            wgmma_fence();
#pragma unroll
            for (int k = 0; k < 4; k++)
                wgmma(sums, a + 2 * k, b + 2 * k, tap | k);
            wgmma_commit();
            if (++column == p.kernel_w)
                column = 0, offset += p.box_w.value;
        }
        wgmma_wait<1>();
        sync_threads(1 + group, 128);
        if (leads)
            barrier_arrive(may_start(group ^ 1));
        wgmma_wait<0>();
        pin_all(sums);
        sync_threads(1 + group, 128);
        if (leads && turn + turn_step < p.schedule.tiles)
            load_tile(turn + turn_step);

        barrier_wait(results_ready, parity);
#pragma unroll
        for (int part = 0; part < POSITIONS / 64; part++) {
            float values[32];
            uint32_t packed[16] = {};
#pragma unroll
            for (int i = 0; p.has_residual && i < 4; i++)
                load_matrices_transposed(*(uint32_t(*)[4])(packed + 4 * i), places[4 * part + i]);
#pragma unroll
            for (int i = 0; i < 32; i++)
                values[i] = sums[32 * part + i] + shifts[i / 2 % 2] +
                            (i % 2 ? unpack_halves(packed[i / 2]).y : unpack_halves(packed[i / 2]).x);
            activate_and_pack(p.activation, values, packed);
#pragma unroll
            for (int i = 0; i < 4; i++)
                store_matrices_transposed(places[4 * part + i], *(uint32_t(*)[4])(packed + 4 * i));
        }
        async_fence();
        sync_threads(1 + group, 128);
        if (leads) {
            store_box(results, p.output, 0, at.x, at.y, at.z);
            store_commit();
        }
    }
    if (leads)
        store_wait<0>();
#endif
}

// wgmma reads every position at every tap, and so on past the last box: what it finds there is never stored.
int shared_bytes(const Params &p, int taps) {
    const int reach = (POSITIONS + (p.box_h - p.tile_h + 1) * p.box_w.value) * ROW_BYTES;
    return BARRIER_BYTES + taps * SLOT_BYTES + p.box_bytes + (int)ci_max(p.box_bytes + 2 * p.result_bytes, reach);
}

int64_t tile_count(const State &s) { return (int64_t)s.sum.main.batch * s.params.across.value * s.params.down.value; }

// Finds the tile that covers an image in the fewest pieces.
bool choose_tile(Params &best, const ci_product &c, int room) {
    int64_t fewest = INT64_MAX;
    Params p = best;
    for (p.tile_w = (int)ci_min(c.out_w, POSITIONS / 2); p.tile_w >= ci_min(c.out_w, 8); p.tile_w--) {
        p.box_w = Divisor::of(p.tile_w + c.kernel_w - 1);
        for (p.tile_h = 1; p.tile_h * (int)p.box_w.value <= POSITIONS && p.tile_h <= POSITIONS / 2; p.tile_h++) {
            p.box_h = p.tile_h + c.kernel_h - 1;
            p.box_bytes = (int)ci_round_up(p.box_w.value * p.box_h, 8) * ROW_BYTES;
            p.result_bytes = (int)ci_round_up(p.tile_w * p.tile_h, 8) * ROW_BYTES;
            const int64_t across = ci_ceil_div(c.out_w, p.tile_w), down = ci_ceil_div(c.out_h, p.tile_h);
            const int64_t score = across * down * (1 << 20) + p.box_bytes;
            if (score < fewest && shared_bytes(p, c.kernel_h * c.kernel_w) <= room) {
                fewest = score;
                best = p;
                best.across = Divisor::of(across), best.down = Divisor::of(down);
            }
        }
    }
    return fewest < INT64_MAX;
}

void propose(ci_step *step) {
    State &s = *(State *)step->state;
    const ci_product &c = s.sum.main;
    const ci_device &device = step->context->device;
    if (!s.sum.match(step, step->node) || !MappedOutlet::suits(c) || c.in_channels > 64 || c.out_channels > 64 ||
        s.sum.patches.source || s.sum.steps() == 1 || s.sum.steps() > MOST_TAPS || c.stride_h * c.stride_w > 1 ||
        c.dilation_h > 1 || c.dilation_w > 1 || !choose_tile(s.params, c, device.shared_bytes) ||
        tile_count(s) < device.multiprocessors / 4)
        return;
    const double busy = (double)ci_ceil_div(tile_count(s), device.multiprocessors) * fmax(s.sum.steps() * 0.33, 1.5);
    ci_offer(step, 0, 3 + fmax(busy, memory_time(step, 0.95)));
}

cinfer_status map_image(CUtensorMap *map, ci_pixels tensor, int channels, int width, int height, int batch, int box_w,
                        int box_h) {
    const int box[4] = {64, box_w, box_h, 1};
    const ci_map_source image = image_source(ci_pixels_data(tensor), tensor.pitch, channels, width, height, batch);
    return tensor.node ? ci_map_boxes(map, &image, box, ROW_BYTES) : CINFER_OK;
}

cinfer_status prepare(ci_step *step) {
    auto &[p, sum] = *(State *)step->state;
    const ci_product &c = sum.main;
    p.schedule = Schedule::of(step, tile_count(*(State *)step->state));
    p.activation = c.activation;
    p.has_residual = c.residual.node;
    p.kernel_w = c.kernel_w, p.pad_top = c.pad_top, p.pad_left = c.pad_left;
    CI_TRY(map_image(&p.input, c.input, c.in_channels, c.in_w, c.in_h, c.batch, p.box_w.value, p.box_h));
    CI_TRY(map_image(&p.residual, c.residual, c.out_channels, c.out_w, c.out_h, c.batch, p.tile_w, p.tile_h));
    CI_TRY(map_image(&p.output, c.output, c.out_channels, c.out_w, c.out_h, c.batch, p.tile_w, p.tile_h));
    return p.operands.prepare(step, sum, 64, false, &p.shift);
}

cinfer_status run(ci_step *step) {
    const Params &p = ((State *)step->state)->params;
    return launch(step, convolve, {p.schedule.shape(step).grid, THREADS, shared_bytes(p, p.operands.steps)}, p);
}

} // namespace

extern "C" const ci_impl ci_product_halo = {.name = "product_halo",
                                            .backend = CI_NATIVE,
                                            .state_size = sizeof(State),
                                            .propose = propose,
                                            .prepare = prepare,
                                            .run = run};
