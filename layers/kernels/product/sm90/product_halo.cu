// Hopper's kernel for a small filter of stride 1 over at most 64 channels, in and out. There the general kernel spends
// its time loading each pixel once for every tap. This one keeps all the weights in shared memory, and loads a tile
// once with its halo: a tap is then only an offset in wgmma's descriptor. The weights are the first operand and 256
// positions of the tile the second, since the other way round wgmma would wait for shared memory. In 8 bits the
// second half of every row is left unused.
#include "kernels/product/sm90/slots.cuh"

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
    ci_residual_place residual_place;
    ci_scaling scaling;
};

struct State {
    Params params;
    Sum sum;
};

// After this come the weights, each warpgroup's box of input, and each one's tile of results.
struct Header {
    uint64_t weights_full, box_full[2], results_ready[2], may_start[2];
    uint4 spare[THREADS / 16]; // takes the positions that lie in the halo
};

#if CI_HOPPER
// Two warpgroups take tiles in turn. Each does its own loading and storing, through its first thread.
template <class T>
struct Warpgroup {
    static constexpr bool QUANTIZED = Element<T>::QUANTIZED;
    static constexpr int MOVED = QUANTIZED ? 32 : 16; // positions that one instruction loads or stores
    using Sum = typename Element<T>::Sum;

    const Params &p;
    const int warp, lane = threadIdx.x % 32, group = warp / 4, taps = p.operands.steps;
    const bool leads = threadIdx.x % 128 == 0;
    const uint32_t header = shared_address(shared_memory()), weights = header + BARRIER_BYTES;
    const uint32_t box = weights + taps * SLOT_BYTES + group * p.box_bytes;
    const uint32_t results = weights + taps * SLOT_BYTES + 2 * p.box_bytes + group * p.result_bytes;

    __device__ uint32_t weights_full() const { return header + offsetof(Header, weights_full); }
    __device__ uint32_t box_full() const { return header + offsetof(Header, box_full) + 8 * group; }
    __device__ uint32_t results_ready() const { return header + offsetof(Header, results_ready) + 8 * group; }
    __device__ uint32_t may_start(int which) const { return header + offsetof(Header, may_start) + 8 * which; }
    __device__ void meet() const { sync_threads(1 + group, 128); }

    // (x, y, image)
    __device__ int3 corner(int turn) const {
        uint32_t image = p.schedule.tile(turn);
        const int x = p.across.take_remainder(image) * p.tile_w, y = p.down.take_remainder(image) * p.tile_h;
        return make_int3(x, y, image);
    }

    // This lane's row of each MOVED positions by the warp's 16 channels.
    __device__ __forceinline__ void locate(uint32_t (&places)[POSITIONS / MOVED]) const {
        const uint32_t spare = header + offsetof(Header, spare) + (2 * warp + lane / 8 % 2) * 16;
#pragma unroll
        for (int i = 0; i < POSITIONS / MOVED; i++) {
            uint32_t y = MOVED * i + (QUANTIZED ? lane : lane / 16 * 8 + lane % 8);
            const int x = p.box_w.take_remainder(y);
            places[i] =
                x < p.tile_w && (int)y < p.tile_h
                    ? results + ci_swizzled(y * p.tile_w + x, QUANTIZED ? warp % 4 : warp % 4 * 2 + lane / 8 % 2)
                    : spare;
        }
    }

    __device__ __forceinline__ void fetch_weights() const {
        barrier_expect(weights_full(), taps * SLOT_BYTES);
        for (int tap = 0; tap < taps; tap++)
            load_bytes(weights + tap * SLOT_BYTES, p.operands.weights_at(tap, 0), SLOT_BYTES, weights_full());
    }

    __device__ __forceinline__ void fetch_box(int turn) const {
        if (!leads || turn >= p.schedule.tiles)
            return;
        const int3 at = corner(turn);
        barrier_expect(box_full(), p.box_w.value * p.box_h * ROW_BYTES);
        load_box(box, p.input, box_full(), 0, at.x - p.pad_left, at.y - p.pad_top, at.z);
    }

    // Into the tile of results, once the last ones have left it.
    __device__ __forceinline__ void fetch_residual(int3 at) const {
        if (!leads)
            return;
        store_wait<0>();
        barrier_expect(results_ready(), p.residual_place ? p.tile_w * p.tile_h * ROW_BYTES : 0);
        if (p.residual_place)
            load_box(results, p.residual, results_ready(), 0, at.x, at.y, at.z);
    }

    // The other warpgroup may start when only the last tap is left. The box is free afterwards.
    __device__ __forceinline__ void multiply(Sum (&sums)[POSITIONS / 2], int phase) const {
        barrier_wait(box_full(), phase);
        barrier_wait(may_start(group), phase ^ (group == 0));
        for (int tap = 0, column = 0, offset = 0; tap < taps; tap++) {
            multiply_step<T, 64 * sizeof(T), QUANTIZED>(sums, weights + tap * SLOT_BYTES,
                                                        box + (offset + column) * ROW_BYTES, tap);
            if (++column == p.kernel_w)
                column = 0, offset += p.box_w.value;
        }
        wgmma_wait<1>();
        meet();
        if (leads)
            barrier_arrive(may_start(group ^ 1));
        wgmma_wait<0>();
        pin_all(sums);
        meet();
    }

    // Of the lane's two channels, which in 8 bits are adjacent.
    struct Factors {
        float scales[2], shifts[2];
    };

    __device__ __forceinline__ Factors load_factors() const {
        Factors factors;
#pragma unroll
        for (int i = 0; i < 2; i++) {
            const int channel = warp % 4 * 16 + (QUANTIZED ? lane / 4 * 2 + i : lane / 4 + 8 * i);
            factors.scales[i] = QUANTIZED ? p.scaling.scales[channel] : 1, factors.shifts[i] = p.shift[channel];
        }
        return factors;
    }

    // The sums are [channel][position], so they are transposed on their way, in units of 16 bits.
    __device__ __forceinline__ void finish(const Sum *sums, const Factors &factors, const uint32_t *places) const {
        float values[32];
        uint32_t words[16];
#pragma unroll
        for (int i = 0; i < 32; i++)
            values[QUANTIZED ? i / 4 * 4 + i % 2 * 2 + i / 2 % 2 : i] =
                (float)sums[i] * factors.scales[i / 2 % 2] + factors.shifts[i / 2 % 2];
        const auto load = [&](uint32_t *to) {
#pragma unroll
            for (int i = 0; i < 64 / MOVED; i++)
                load_matrices_transposed(*(uint32_t(*)[4])(to + 4 * i), places[i]);
        };
        if constexpr (QUANTIZED)
            finish_scaled<T, false>(
                p.scaling, p.activation, p.residual_place, values, words, [&](auto) { load(words); }, [](auto) {});
        else
            finish_sums<T>(p.activation, p.residual_place, values, load, words);
#pragma unroll
        for (int i = 0; i < 64 / MOVED; i++)
            store_matrices_transposed(places[i], *(uint32_t(*)[4])(words + 4 * i));
    }

    __device__ __forceinline__ void store(int3 at) const {
        async_fence();
        meet();
        if (leads) {
            store_box(results, p.output, 0, at.x, at.y, at.z);
            store_commit();
        }
    }
};
#endif

template <class T>
__global__ __launch_bounds__(THREADS, 1) void convolve(const __grid_constant__ Params p) {
#if CI_HOPPER
    const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
    const Warpgroup<T> g = {p, warp};
    const int first_turn = blockIdx.x + g.group * gridDim.x, turn_step = 2 * gridDim.x;

    // Before the wait: barriers, weights and addresses.
    if (warp < 7 && elected())
        barrier_init(g.header + 8 * warp, 1);
    barrier_init_fence();
    __syncthreads();
    if (threadIdx.x == 0)
        g.fetch_weights();
    const auto factors = g.load_factors();
    uint32_t places[POSITIONS / Warpgroup<T>::MOVED];
    g.locate(places);
    wait_for_inputs();
    if (p.schedule.early)
        release_next_kernel();
    g.fetch_box(first_turn);
    barrier_wait(g.weights_full(), 0);

    // A tile's residual travels during its products, and the next box during its epilogue.
    typename Element<T>::Sum sums[POSITIONS / 2];
    clear_sums(sums);
    for (int turn = first_turn, phase = 0; turn < p.schedule.tiles; turn += turn_step, phase ^= 1) {
        const int3 at = g.corner(turn);
        g.fetch_residual(at);
        g.multiply(sums, phase);
        g.fetch_box(turn + turn_step);
        barrier_wait(g.results_ready(), phase);
#pragma unroll
        for (int part = 0; part < POSITIONS / 64; part++)
            g.finish(sums + 32 * part, factors, places + 64 / g.MOVED * part);
        g.store(at);
    }
    if (g.leads)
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
    if (!multiplies_16_bits(step) || !s.sum.match(step, step->node) || c.in_channels > 64 || c.out_channels > 64 ||
        ci_product_is_quantized(&c) != ci_product_writes_8_bits(&c) || s.sum.patches.source || s.sum.steps() == 1 ||
        s.sum.steps() > MOST_TAPS || c.stride_h * c.stride_w > 1 || c.dilation_h > 1 || c.dilation_w > 1 ||
        !choose_tile(s.params, c, device.shared_bytes) || tile_count(s) < device.multiprocessors / 4)
        return;
    constexpr double START = 3, TAP = 0.33, LEAST_TILE = 1.5; // microseconds
    const double busy = (double)ci_ceil_div(tile_count(s), device.multiprocessors) *
                        fmax(s.sum.steps() * (ci_product_is_quantized(&c) ? TAP / 2 : TAP), LEAST_TILE);
    ci_offer(step, START + fmax(busy, memory_time(step, 0.95)));
}

cinfer_status map_image(CUtensorMap *map, const ci_product &c, ci_pixels tensor, int channels, int width, int height,
                        int box_w, int box_h) {
    const int box[4] = {ROW_BYTES / (int)ci_dtype_size(ci_product_input_type(&c)), box_w, box_h, 1};
    const ci_map_source image =
        image_source(ci_pixels_data(tensor), ci_arithmetic_of(c.head), tensor.pitch, channels, width, height, c.batch);
    return tensor.node ? ci_map_boxes(map, &image, box, ROW_BYTES) : CINFER_OK;
}

cinfer_status prepare(ci_step *step) {
    auto &[p, sum] = *(State *)step->state;
    const ci_product &c = sum.main;
    p.schedule = Schedule::of(step, tile_count(*(State *)step->state));
    p.activation = c.activation;
    p.residual_place = c.residual_place;
    p.kernel_w = c.kernel_w, p.pad_top = c.pad_top, p.pad_left = c.pad_left;
    CI_TRY(map_image(&p.input, c, c.input, c.in_channels, c.in_w, c.in_h, p.box_w.value, p.box_h));
    CI_TRY(map_image(&p.residual, c, c.residual, c.out_channels, c.out_w, c.out_h, p.tile_w, p.tile_h));
    CI_TRY(map_image(&p.output, c, c.output, c.out_channels, c.out_w, c.out_h, p.tile_w, p.tile_h));
    CI_TRY(ci_product_scaling(step, &c, &p.scaling));
    return p.operands.prepare(step, sum, 64, ci_product_is_quantized(&c) ? CI_TWO_IN_ROWS : CI_TWO_ADJACENT, &p.shift);
}

cinfer_status run(ci_step *step) {
    const Params &p = ((State *)step->state)->params;
    const ci_launch_shape shape = {p.schedule.persistent_grid(step), THREADS, shared_bytes(p, p.operands.steps)};
    return with_type<half, bfloat, q8, qu8, e4m3>(step->node->inputs[0]->tensor.dtype,
                                                  [&]<class T>() { return launch(step, convolve<T>, shape, p); });
}

} // namespace

extern "C" const ci_impl ci_product_halo = {"product_halo", CI_NATIVE, sizeof(State), propose, prepare, run};
