// Two pointwise products with an activation between them, for narrow inputs and outputs, as one Hopper kernel:
//
//     output = down * activation(up * input + up_shift) + down_shift + residual
//
// The wide hidden tensor never leaves registers. A warpgroup takes 64 rows and goes through the hidden channels a
// chunk at a time; while it applies the activation, the block's other warpgroups keep the tensor cores busy.
#include "device/tensor_map.h"
#include "kernels/parts/epilogue.cuh"
#include "kernels/parts/ping_pong.cuh"
#include "kernels/parts/ring.cuh"
#include "kernels/product/product.h"

#include <stdlib.h>

namespace {

constexpr int ROWS = 64, CHUNK = 64, MAX_GROUPS = 3, MAX_STAGES = 8;
constexpr int ROW_BYTES = CI_ROW_BYTES, PANEL_BYTES = 64 * ROW_BYTES; // a panel is 64 swizzled rows

struct Barriers {
    RingBarriers<MAX_STAGES> up, down;
    RingBarriers<MAX_GROUPS> inputs; // a ring of one stage for each warpgroup
    uint64_t turns[MAX_GROUPS];
};

// Sizes for `width` channels in and out. A chunk's weights are its rows of `up`, then its columns of `down`.
struct Sizes {
    int panels, up_bytes, down_bytes, chunk_bytes;

    __host__ __device__ constexpr Sizes(int width)
        : panels((width + 63) / 64), up_bytes(panels * PANEL_BYTES), down_bytes(width * ROW_BYTES),
          chunk_bytes(up_bytes + down_bytes) {}
};

struct Params {
    CUtensorMap input;
    const char *weights; // the chunks, then the shifts
    const uint16_t *residual;
    uint16_t *output;
    int64_t residual_pitch, output_pitch;
    ci_activation activation;
    int rows, out_channels, chunks, stages, shift_bytes;
    bool in_turn;
    bool backwards; // every other step takes its rows last to first, and so starts on what is still in L2
};

struct State {
    Params params;
    ci_product up, down;
    int width, groups;
};

#if CI_HOPPER
// The block's shared memory. Where all chunks fit, they stay; otherwise they go round a ring for each lap.
template <int WIDTH>
struct Shared {
    static constexpr Sizes SIZES = WIDTH;
    uint32_t inputs, stages, shifts;
    Barriers *barriers;

    __device__ Shared(const Params &p, int groups) {
        inputs = shared_address(shared_memory());
        stages = inputs + groups * SIZES.up_bytes;
        shifts = stages + p.stages * SIZES.chunk_bytes;
        barriers = (Barriers *)(shared_memory() + (shifts - inputs) + p.shift_bytes);
    }
    __device__ uint32_t input(int group) const { return inputs + group * SIZES.up_bytes; }
    __device__ uint32_t up(int stage) const { return stages + stage * SIZES.chunk_bytes; }
    __device__ uint32_t down(int stage) const { return up(stage) + SIZES.up_bytes; }
    __device__ Ring input_ring(int group) const {
        Ring ring(barriers->inputs, 1);
        ring.barriers = ring.full(group);
        return ring;
    }
};

// A warpgroup whose rows in the last lap lie beyond the tensor works on zeros.
CI_DEVICE int first_row(const Params &p, int lap, int group, int groups) {
    const int row = ((lap * groups + group) * gridDim.x + blockIdx.x) * ROWS;
    return p.backwards && row < p.rows ? (p.rows - 1) / ROWS * ROWS - row : row;
}

template <int WIDTH>
CI_DEVICE void fetch_weights(const Params &p, const Shared<WIDTH> &shared, int groups) {
    constexpr Sizes SIZES = WIDTH;
    Ring up(shared.barriers->up, p.stages), down(shared.barriers->down, p.stages);
    for (int lap = 0; first_row(p, lap, 0, groups) < p.rows; lap++) {
        for (int chunk = 0; chunk < p.chunks; chunk++, up.next(), down.next()) {
            const char *weights = p.weights + chunk * SIZES.chunk_bytes;
            const int extra = lap + chunk ? 0 : p.shift_bytes;
            const uint32_t full = up.acquire(SIZES.up_bytes + extra);
            if (extra)
                load_bytes(shared.shifts, p.weights + p.chunks * SIZES.chunk_bytes, extra, full);
            load_bytes(shared.up(up.index), weights, SIZES.up_bytes, full);
            load_bytes(shared.down(down.index), weights + SIZES.up_bytes, SIZES.down_bytes,
                       down.acquire(SIZES.down_bytes));
        }
        if (p.stages == p.chunks)
            return;
    }
}

template <int WIDTH>
CI_DEVICE void fetch_inputs(const Params &p, const Shared<WIDTH> &shared, int group, int groups) {
    constexpr Sizes SIZES = WIDTH;
    prefetch_map(p.input);
    wait_for_inputs();
    Ring ring = shared.input_ring(group);
    for (int lap = 0; first_row(p, lap, 0, groups) < p.rows; lap++, ring.next()) {
        const uint32_t full = ring.acquire(SIZES.up_bytes);
        for (int panel = 0; panel < SIZES.panels; panel++)
            load_box(shared.input(group) + panel * PANEL_BYTES, p.input, full, 64 * panel,
                     first_row(p, lap, group, groups));
    }
}

// A thread's part of a tile of the residual or the output: in each of two rows, a run of 8 channels in every 32.
template <int WIDTH>
struct Runs {
    Vector<uint32_t, 4> at[2][WIDTH / 32];

    template <class Visit>
    __device__ __forceinline__ void for_each(const Params &p, const uint16_t *data, int64_t pitch, int first,
                                             Visit visit) {
        const int channel = threadIdx.x % 4 * 8;
#pragma unroll
        for (int h = 0; h < 2; h++) {
            const int row = first + threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4 + 8 * h;
            const int channels = data && row < p.rows ? p.out_channels - channel : 0;
            auto *runs = (Vector<uint32_t, 4> *)(data + row * pitch + channel);
#pragma unroll
            for (int run = 0; run < WIDTH / 32; run++)
                visit(at[h][run], runs + 4 * run, 32 * run < channels);
        }
    }
    __device__ __forceinline__ void load_residual(const Params &p, int first) {
        for_each(p, p.residual, p.residual_pitch, first,
                 [](auto &held, auto *stored, bool exists) { held = exists ? *stored : Vector<uint32_t, 4>{}; });
    }
    template <class T>
    __device__ __forceinline__ void add_and_store(const Params &p, int first, const float (&sums)[WIDTH / 2]) {
#pragma unroll
        for (int i = 0; i < WIDTH / 4; i++) {
            uint32_t &pair = at[i % 2][i / 8].at[i / 2 % 4];
            pair = pack<T>(sums[2 * i] + unpack<T>(pair).x, sums[2 * i + 1] + unpack<T>(pair).y);
        }
        for_each(p, p.output, p.output_pitch, first, [](auto &held, auto *stored, bool exists) {
            if (exists)
                *stored = held;
        });
    }
};

// Sums start from the shifts. Each pair of those is stored twice, so that one load serves both of a thread's rows.
template <int N>
CI_DEVICE void start_sums(float (&sums)[N], const float4 *shifts) {
#pragma unroll
    for (int i = 0; i < N / 4; i++) {
        const float4 shift = shifts[4 * i + threadIdx.x % 4];
        sums[4 * i] = shift.x, sums[4 * i + 1] = shift.y, sums[4 * i + 2] = shift.z, sums[4 * i + 3] = shift.w;
    }
    pin_all(sums);
}

template <class T, int WIDTH>
CI_DEVICE void multiply(const Params &p, const Shared<WIDTH> &shared, int group, int groups) {
    constexpr bool FETCH_EARLY = WIDTH <= 96; // wider sums leave no registers for the residual to wait in
    constexpr bool OVERLAP = WIDTH <= 128;    // nor for two products at once
    const float4 *shifts = (const float4 *)(shared_memory() + (shared.shifts - shared.inputs));
    const bool streamed = p.stages < p.chunks;
    Ring ring(shared.barriers->up, p.stages), inputs = shared.input_ring(group);
    const Ring downs(shared.barriers->down, p.stages); // it keeps step with `ring`
    PingPong turns(shared_address(shared.barriers->turns), group, groups, p.in_turn);
    const uint64_t input = swizzled_operand(shared.input(group));
    wait_for_inputs();

    for (int lap = 0; first_row(p, lap, 0, groups) < p.rows; lap++, inputs.next()) {
        if (first_row(p, lap + 1, 0, groups) >= p.rows)
            release_next_kernel();
        const int first = first_row(p, lap, group, groups);
        Runs<WIDTH> runs;
        if (FETCH_EARLY)
            runs.load_residual(p, first);
        float sums[WIDTH / 2];
        ring.await(); // the first one brings the shifts
        start_sums(sums, shifts + p.chunks * CHUNK / 2);
        inputs.await();

        int previous = 0;
        for (int chunk = 0; chunk < p.chunks; chunk++) {
            float hidden[CHUNK / 2];
            ring.await();
            start_sums(hidden, shifts + chunk * CHUNK / 2);
            const uint64_t up = swizzled_operand(shared.up(ring.index));
            wgmma_fence();
#pragma unroll
            for (int k = 0; k < WIDTH / 16; k++) {
                const int at = k / 4 * PANEL_BYTES / 16 + k % 4 * 2;
                wgmma<T>(hidden, input + at, up + at, 1);
            }
            wgmma_commit();
            if (OVERLAP && chunk > 0)
                turns.pass();
            wgmma_wait<0>(); // also for the last chunk's second product
            pin_all(hidden);
            if (streamed)
                ring.release(ring.index);
            if (streamed && chunk > 0)
                downs.release(previous);
            if (chunk == p.chunks - 1)
                inputs.release(0);

            uint32_t activated[CHUNK / 4];
            activate_and_pack<T>(p.activation, hidden, activated);
            barrier_wait(downs.full(ring.index), ring.phase);
            const uint64_t down = swizzled_operand(shared.down(ring.index));
            pin_all(activated);
            turns.take();
            wgmma_fence();
#pragma unroll
            for (int k = 0; k < CHUNK / 16; k++)
                wgmma<T>(sums, *(const uint32_t(*)[4])(activated + 4 * k), down + 2 * k, 1);
            wgmma_commit();
            if (!OVERLAP || chunk == p.chunks - 1)
                turns.pass();
            if (!OVERLAP)
                wgmma_wait<0>();
            previous = ring.index;
            ring.next();
            ring.phase &= streamed;
        }
        wgmma_wait<0>();
        pin_all(sums);
        if (streamed)
            downs.release(previous);

        if (!FETCH_EARLY)
            runs.load_residual(p, first);
        runs.template add_and_store<T>(p, first, sums);
    }
}
#endif

// The first warpgroup moves data: its warp 0 the weights, and each other warp the inputs of one multiplying group.
template <class T, int WIDTH>
__global__ void __launch_bounds__(128 * (MAX_GROUPS + 1), 1) mlp(const __grid_constant__ Params p) {
#if CI_HOPPER
    const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), groups = blockDim.x / 128 - 1;
    const Shared<WIDTH> shared(p, groups);
    Ring::init(shared.barriers->up, 4 * groups), Ring::init(shared.barriers->down, 4 * groups);
    Ring::init(shared.barriers->inputs, 4);
    if (warp < MAX_GROUPS && elected())
        barrier_init(shared_address(&shared.barriers->turns[warp]), 4);
    barrier_init_fence();
    __syncthreads();

    if (warp < 4) {
        shrink_registers<32>();
        if (warp == 0 && elected())
            fetch_weights(p, shared, groups);
        else if (warp > 0 && warp <= groups && elected())
            fetch_inputs(p, shared, warp - 1, groups);
    } else {
        grow_registers<160>();
        multiply<T>(p, shared, warp / 4 - 1, groups);
    }
#endif
}

constexpr int WIDTHS[] = {96, 128, 192};

bool is_plain(const ci_product &p) { return ci_product_is_pointwise(&p) && p.groups == 1; }

bool cover_pair(ci_step *step, ci_product &up, ci_product &down) {
    return ci_product_match(step, step->node, CI_TAKE_ACTIVATIONS, &up) && is_plain(up) &&
           ci_product_match(step, ci_reader_through_views(step, up.output.node), CI_TAKE_RESIDUAL, &down) &&
           is_plain(down) && down.in_channels == up.out_channels &&
           ci_product_pixels(&down) == ci_product_pixels(&up) && down.out_channels % 8 == 0 &&
           ci_product_pixels(&up) < 1 << 30 && up.out_channels <= 8192;
}

int fixed_bytes(const State &s, int groups) {
    return groups * Sizes(s.width).up_bytes + s.params.shift_bytes + (int)sizeof(Barriers);
}

void propose(ci_step *step) {
    State &s = *(State *)step->state;
    Params &p = s.params;
    const ci_device &device = step->context->device;
    if (!device.hopper || !multiplies_16_bits(step) || !cover_pair(step, s.up, s.down))
        return ci_decline(step, "it needs Hopper, 16 bits, and a second product after this one");
    for (const int width : WIDTHS)
        if (!s.width && width >= ci_max(s.up.in_channels, s.down.out_channels))
            s.width = width;
    if (!s.width)
        return ci_decline(step, "the input or the output is too wide");
    p.rows = (int)ci_product_pixels(&s.up);
    p.chunks = (int)ci_ceil_div(s.up.out_channels, CHUNK);
    p.shift_bytes = 2 * (CHUNK * p.chunks + s.width) * sizeof(float);

    const int64_t tiles = ci_ceil_div(ci_ceil_div(p.rows, ROWS), device.multiprocessors); // of a block
    for (int groups = 1; groups <= ci_min(tiles, MAX_GROUPS); groups++) {
        const int room = (device.shared_bytes - fixed_bytes(s, groups)) / Sizes(s.width).chunk_bytes;
        p.stages = (int)ci_min(ci_min(room, MAX_STAGES), p.chunks);
        const double chunk = 0.22 + 0.0024 * s.width + groups * (0.18 + 0.00167 * s.width);
        const double cost =
            fmax(0.8 + (double)ci_ceil_div(tiles, groups) * p.chunks * chunk, ci_roofline(step, 0.85, 0.8));
        s.groups = groups;
        for (bool in_turn : {false, true})
            if (p.in_turn = in_turn; p.stages >= ci_min(p.chunks, 2) && groups > in_turn)
                ci_offer_variant(step, cost * (in_turn ? 1.01 : 1), "warpgroups %d%s", groups,
                                 in_turn ? " in turn" : "");
    }
}

cinfer_status fill_weights(const void *argument, void *memory) {
    const State &s = *(const State *)argument;
    const Sizes sizes = s.width;
    const int inputs = s.up.in_channels, hidden = s.up.out_channels, outputs = s.down.out_channels;
    float *up_scale = (float *)malloc(2 * (hidden + outputs) * sizeof(float));
    if (!up_scale)
        return ci_no_memory();
    float *up_shift = up_scale + hidden, *down_scale = up_shift + hidden, *down_shift = down_scale + outputs;
    ci_product_fold(&s.up, up_scale, up_shift);
    ci_product_fold(&s.down, down_scale, down_shift);

    const auto place = [&](char *rows, int row, int column, float weight) {
        ci_from_floats(rows + ci_swizzled(row, column / 8) + column % 8 * 2, s.up.head->tensor.dtype, &weight, 1);
    };
    float *shifts = (float *)((char *)memory + s.params.chunks * sizes.chunk_bytes);
    const auto place_shift = [&](int i, float shift) {
        shifts[i / 2 * 4 + i % 2] = shifts[i / 2 * 4 + i % 2 + 2] = shift;
    };
    const auto chunk_of = [&](int h) { return (char *)memory + h / CHUNK * sizes.chunk_bytes; };
    for (int h = 0; h < hidden; h++) {
        for (int i = 0; i < inputs; i++)
            place(chunk_of(h) + i / 64 * PANEL_BYTES, h % CHUNK, i % 64,
                  up_scale[h] * ci_weight_at(s.up.head->weights[0], h * inputs + i));
        place_shift(h, up_shift[h]);
    }
    for (int o = 0; o < outputs; o++) {
        const int column = ci_filter_place(o, CI_EIGHT_ADJACENT);
        for (int h = 0; h < hidden; h++)
            place(chunk_of(h) + sizes.up_bytes, column, h % CHUNK,
                  down_scale[o] * ci_weight_at(s.down.head->weights[0], o * hidden + h));
        place_shift(s.params.chunks * CHUNK + column, down_shift[o]);
    }
    free(up_scale);
    return CINFER_OK;
}

cinfer_status prepare(ci_step *step) {
    State &s = *(State *)step->state;
    Params &p = s.params;
    p.residual = (const uint16_t *)ci_pixels_data(s.down.residual);
    p.residual_pitch = s.down.residual.pitch;
    p.output = (uint16_t *)ci_pixels_data(s.down.output);
    p.output_pitch = s.down.output.pitch;
    p.out_channels = s.down.out_channels;
    p.backwards = step->position % 2;
    p.activation = s.up.activation;
    const ci_map_source input = {
        s.up.input.node->tensor.data, step->node->precision, 2, {s.up.in_channels, p.rows}, {1, s.up.input.pitch}};
    const int box[4] = {64, ROWS};
    CI_TRY(ci_map_boxes(&p.input, &input, box, ROW_BYTES));
    return ci_constant_from(step, ci_hash_product(ci_hash_product(CI_HASH_SEED, &s.up), &s.down), "perceptron",
                            p.chunks * Sizes(s.width).chunk_bytes + p.shift_bytes, fill_weights, &s,
                            (const void **)&p.weights);
}

cinfer_status run(ci_step *step) {
    const State &s = *(State *)step->state;
    const int64_t blocks = ci_min(ci_ceil_div(s.params.rows, ROWS), step->context->device.multiprocessors);
    const ci_launch_shape shape = {dim3((unsigned)blocks), 128 * (s.groups + 1),
                                   fixed_bytes(s, s.groups) + s.params.stages * Sizes(s.width).chunk_bytes};
    return with_16_bits(step->node->tensor.dtype, [&]<class T>() {
        return launch(step, s.width == 96 ? mlp<T, 96> : s.width == 128 ? mlp<T, 128> : mlp<T, 192>, shape, s.params);
    });
}

} // namespace

extern "C" const ci_impl ci_dense_mlp = {"dense_mlp", CI_NATIVE, sizeof(State), propose, prepare, run};
