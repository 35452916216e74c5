// Two pointwise products with an activation between them, for narrow inputs and outputs, as one Hopper kernel:
//
//     output = down * activation(up * input + up_shift) + down_shift + residual
//
// The wide hidden tensor never leaves registers. A warpgroup takes 64 rows and goes through the hidden channels a
// chunk at a time; while it applies the activation, the block's other warpgroups keep the tensor cores busy.
#include "device/tensor_map.h"
#include "kernels/parts/epilogue.cuh"
#include "kernels/parts/hopper.cuh"
#include "kernels/parts/registers.cuh"
#include "kernels/parts/rota.cuh"
#include "kernels/product/product.h"

#include <stdlib.h>

namespace {

constexpr int ROWS = 64, CHUNK = 64, MAX_GROUPS = 3, MAX_STAGES = 8;
constexpr int ROW_BYTES = 128, PANEL_BYTES = 64 * ROW_BYTES; // a panel is 64 swizzled rows of 64 halves
constexpr int BARRIER_BYTES = 8 * (4 * MAX_STAGES + 3 * MAX_GROUPS);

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
    const half *residual;
    half *output;
    int64_t residual_pitch, output_pitch;
    ci_activation activation;
    int rows, out_channels, chunks, stages, shift_bytes;
    bool in_turn;
    bool backwards; // every other step takes its rows last to first, and so starts on what is still in L2
};

struct State {
    Params params;
    ci_product up, down;
    int width;
};

#if CI_HOPPER
// The block's shared memory. Where all chunks fit, they stay; otherwise they go round a ring for each lap.
template <int WIDTH>
struct Shared {
    static constexpr Sizes SIZES = WIDTH;
    uint32_t inputs, ring, shifts, barriers;

    __device__ Shared(const Params &p, int groups) {
        inputs = shared_address(shared_memory());
        ring = inputs + groups * SIZES.up_bytes;
        shifts = ring + p.stages * SIZES.chunk_bytes;
        barriers = shifts + p.shift_bytes;
    }
    __device__ uint32_t input(int group) const { return inputs + group * SIZES.up_bytes; }
    __device__ uint32_t weights(int stage, int half) const {
        return ring + stage * SIZES.chunk_bytes + half * SIZES.up_bytes;
    }
    __device__ uint32_t full(int stage, int half) const { return barriers + 8 * (2 * stage + half); }
    __device__ uint32_t empty(int stage, int half) const { return full(MAX_STAGES + stage, half); }
    __device__ uint32_t input_full(int group) const { return full(2 * MAX_STAGES + group, 0); }
    __device__ uint32_t input_empty(int group) const { return full(2 * MAX_STAGES + group, 1); }
    __device__ uint32_t turns() const { return input_full(MAX_GROUPS); }
};

// A warpgroup whose rows in the last lap lie beyond the tensor works on zeros.
CI_DEVICE int first_row(const Params &p, int lap, int group, int groups) {
    const int row = ((lap * groups + group) * gridDim.x + blockIdx.x) * ROWS;
    return p.backwards && row < p.rows ? (p.rows - 1) / ROWS * ROWS - row : row;
}

template <int WIDTH>
CI_DEVICE void fetch_weights(const Params &p, const Shared<WIDTH> &shared, int groups) {
    constexpr Sizes SIZES = WIDTH;
    for (int lap = 0, stage = 0, parity = 1; first_row(p, lap, 0, groups) < p.rows; lap++) {
        for (int chunk = 0; chunk < p.chunks; chunk++) {
            for (int half = 0; half < 2; half++) {
                const int bytes = half ? SIZES.down_bytes : SIZES.up_bytes;
                const int extra = lap + chunk + half ? 0 : p.shift_bytes;
                barrier_wait(shared.empty(stage, half), parity);
                barrier_expect(shared.full(stage, half), bytes + extra);
                if (extra)
                    load_bytes(shared.shifts, p.weights + p.chunks * SIZES.chunk_bytes, extra, shared.full(0, 0));
                load_bytes(shared.weights(stage, half), p.weights + chunk * SIZES.chunk_bytes + half * SIZES.up_bytes,
                           bytes, shared.full(stage, half));
            }
            if (++stage == p.stages)
                stage = 0, parity ^= 1;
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
    for (int lap = 0; first_row(p, lap, 0, groups) < p.rows; lap++) {
        barrier_wait(shared.input_empty(group), (lap & 1) ^ 1);
        barrier_expect(shared.input_full(group), SIZES.up_bytes);
        for (int panel = 0; panel < SIZES.panels; panel++)
            load_box(shared.input(group) + panel * PANEL_BYTES, p.input, shared.input_full(group), 64 * panel,
                     first_row(p, lap, group, groups));
    }
}

// A thread's part of a tile of the residual or the output: in each of two rows, a run of 8 channels in every 32.
template <int WIDTH>
struct Runs {
    Vector<uint32_t, 4> at[2][WIDTH / 32];

    template <class Visit>
    __device__ __forceinline__ void for_each(const Params &p, const half *data, int64_t pitch, int first, Visit visit) {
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
    __device__ __forceinline__ void add_and_store(const Params &p, int first, const float (&sums)[WIDTH / 2]) {
#pragma unroll
        for (int i = 0; i < WIDTH / 4; i++) {
            uint32_t &pair = at[i % 2][i / 8].at[i / 2 % 4];
            pair = pack_halves(sums[2 * i] + unpack_halves(pair).x, sums[2 * i + 1] + unpack_halves(pair).y);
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

template <int WIDTH>
CI_DEVICE void multiply(const Params &p, const Shared<WIDTH> &shared, int group, int groups) {
    constexpr int UP = 0, DOWN = 1;
    constexpr bool FETCH_EARLY = WIDTH <= 96; // wider sums leave no registers for the residual to wait in
    constexpr bool OVERLAP = WIDTH <= 128;    // nor for two products at once
    const float4 *shifts = (const float4 *)(shared_memory() + (shared.shifts - shared.inputs));
    const bool streamed = p.stages < p.chunks, leads = threadIdx.x % 32 == 0;
    Rota rota(shared.turns(), group, groups, p.in_turn);
    const uint64_t input = swizzled_operand(shared.input(group));
    wait_for_inputs();

    for (int lap = 0, stage = 0, parity = 0; first_row(p, lap, 0, groups) < p.rows; lap++) {
        if (first_row(p, lap + 1, 0, groups) >= p.rows)
            release_next_kernel();
        const int first = first_row(p, lap, group, groups);
        Runs<WIDTH> runs;
        if (FETCH_EARLY)
            runs.load_residual(p, first);
        float sums[WIDTH / 2];
        barrier_wait(shared.full(stage, UP), parity); // the first one brings the shifts
        start_sums(sums, shifts + p.chunks * CHUNK / 2);
        barrier_wait(shared.input_full(group), lap & 1);

        int previous = 0;
        for (int chunk = 0; chunk < p.chunks; chunk++) {
            float hidden[CHUNK / 2];
            barrier_wait(shared.full(stage, UP), parity);
            start_sums(hidden, shifts + chunk * CHUNK / 2);
            const uint64_t up = swizzled_operand(shared.weights(stage, UP));
            wgmma_fence();
#pragma unroll
            for (int k = 0; k < WIDTH / 16; k++) {
                const int at = k / 4 * PANEL_BYTES / 16 + k % 4 * 2;
                wgmma(hidden, input + at, up + at, 1);
            }
            wgmma_commit();
            if (OVERLAP && chunk > 0)
                rota.pass();
            wgmma_wait<0>(); // also for the last chunk's second product
            pin_all(hidden);
            if (leads && streamed)
                barrier_arrive(shared.empty(stage, UP));
            if (leads && streamed && chunk > 0)
                barrier_arrive(shared.empty(previous, DOWN));
            if (leads && chunk == p.chunks - 1)
                barrier_arrive(shared.input_empty(group));

            uint32_t activated[CHUNK / 4];
            activate_and_pack(p.activation, hidden, activated);
            barrier_wait(shared.full(stage, DOWN), parity);
            const uint64_t down = swizzled_operand(shared.weights(stage, DOWN));
            pin_all(activated);
            rota.take();
            wgmma_fence();
#pragma unroll
            for (int k = 0; k < CHUNK / 16; k++)
                wgmma(sums, *(const uint32_t(*)[4])(activated + 4 * k), down + 2 * k, 1);
            wgmma_commit();
            if (!OVERLAP || chunk == p.chunks - 1)
                rota.pass();
            if (!OVERLAP)
                wgmma_wait<0>();
            previous = stage;
            if (++stage == p.stages)
                stage = 0, parity ^= streamed;
        }
        wgmma_wait<0>();
        pin_all(sums);
        if (leads && streamed)
            barrier_arrive(shared.empty(previous, DOWN));

        if (!FETCH_EARLY)
            runs.load_residual(p, first);
        runs.add_and_store(p, first, sums);
    }
}
#endif

// The first warpgroup moves data: its warp 0 the weights, and each other warp the inputs of one multiplying group.
template <int WIDTH>
__global__ void __launch_bounds__(128 * (MAX_GROUPS + 1), 1) mlp(const __grid_constant__ Params p) {
#if CI_HOPPER
    const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), groups = blockDim.x / 128 - 1;
    const Shared<WIDTH> shared(p, groups);
    if (threadIdx.x < 2 * MAX_STAGES)
        barrier_init(shared.full(0, threadIdx.x), 1), barrier_init(shared.empty(0, threadIdx.x), 4 * groups);
    if (threadIdx.x < MAX_GROUPS)
        barrier_init(shared.input_full(threadIdx.x), 1), barrier_init(shared.input_empty(threadIdx.x), 4);
    if (threadIdx.x < MAX_GROUPS)
        barrier_init(shared.turns() + 8 * threadIdx.x, 4);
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
        multiply(p, shared, warp / 4 - 1, groups);
    }
#endif
}

constexpr struct {
    int width;
    void (*kernel)(Params);
} KERNELS[] = {{96, mlp<96>}, {128, mlp<128>}, {192, mlp<192>}};

bool is_plain(const ci_product &p) { return ci_product_is_pointwise(&p) && p.groups == 1; }

bool cover_pair(ci_step *step, ci_product &up, ci_product &down) {
    return ci_product_match(step, step->node, CI_TAKE_ACTIVATIONS, &up) && is_plain(up) &&
           ci_product_match(step, ci_reader_through_views(step, up.output.node), CI_TAKE_RESIDUAL, &down) &&
           is_plain(down) && down.in_channels == up.out_channels &&
           ci_product_pixels(&down) == ci_product_pixels(&up) && down.out_channels % 8 == 0 &&
           ci_product_pixels(&up) < 1 << 30 && up.out_channels <= 8192;
}

int fixed_bytes(const State &s, int groups) {
    return groups * Sizes(s.width).up_bytes + s.params.shift_bytes + BARRIER_BYTES;
}

// The variant is the number of multiplying warpgroups, plus 10 if they keep to a rota.
void propose(ci_step *step) {
    State &s = *(State *)step->state;
    Params &p = s.params;
    const ci_device &device = step->context->device;
    if (!device.hopper || step->node->tensor.dtype != CI_F16 || !cover_pair(step, s.up, s.down))
        return ci_decline(step, "it needs Hopper, fp16, and a second product after this one");
    for (const auto &kernel : KERNELS)
        if (!s.width && kernel.width >= ci_max(s.up.in_channels, s.down.out_channels))
            s.width = kernel.width;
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
        if (p.stages >= ci_min(p.chunks, 2))
            ci_offer(step, groups, cost);
        if (p.stages >= ci_min(p.chunks, 2) && groups > 1)
            ci_offer(step, 10 + groups, 1.01 * cost);
    }
}

// Puts a weight where wgmma looks for it, in rows of 64 halves that are swizzled by 128 bytes.
void place(char *rows, int row, int column, float weight) {
    ci_from_floats(rows + row * ROW_BYTES + (column / 8 ^ row % 8) * 16 + column % 8 * 2, CI_F16, &weight, 1);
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
        // Output channels are shuffled so that a thread's sums are runs of 8 neighbours.
        const int column = o / 32 * 32 + o / 2 % 4 * 8 + o / 8 % 4 * 2 + o % 2;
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
    p.residual = s.down.residual.node ? (const half *)s.down.residual.node->tensor.data : nullptr;
    p.residual_pitch = s.down.residual.pitch;
    p.output = (half *)s.down.output.node->tensor.data;
    p.output_pitch = s.down.output.pitch;
    p.out_channels = s.down.out_channels;
    p.in_turn = step->variant > 10;
    p.backwards = step->position % 2;
    p.activation = s.up.activation;
    const ci_map_source input = {s.up.input.node->tensor.data, 2, {s.up.in_channels, p.rows}, {1, s.up.input.pitch}};
    const int box[4] = {64, ROWS};
    CI_TRY(ci_map_boxes(&p.input, &input, box, ROW_BYTES));
    return ci_product_constant(step, &s.down, "after a product", p.chunks * Sizes(s.width).chunk_bytes + p.shift_bytes,
                               fill_weights, &s, (const void **)&p.weights);
}

cinfer_status run(ci_step *step) {
    const State &s = *(State *)step->state;
    const int groups = step->variant % 10,
              bytes = fixed_bytes(s, groups) + s.params.stages * Sizes(s.width).chunk_bytes;
    const int64_t blocks = ci_min(ci_ceil_div(s.params.rows, ROWS), step->context->device.multiprocessors);
    const auto *chosen = KERNELS;
    while (chosen->width != s.width)
        chosen++;
    return launch(step, chosen->kernel, {dim3((unsigned)blocks), 128 * (groups + 1), bytes, 0}, s.params);
}

} // namespace

extern "C" const ci_impl ci_dense_mlp = {"dense_mlp", CI_NATIVE, sizeof(State), propose, prepare, run};
