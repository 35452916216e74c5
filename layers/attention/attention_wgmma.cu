// Fused attention on Hopper, in 16 bits, for heads of up to 128 elements. A persistent block takes items of up to 256
// queries of one head, 64 to a warpgroup. One more warpgroup fetches the queries, and streams keys and values through a
// ring. A head lies in panels of 64 elements.
#include "attention/softmax.cuh"
#include "device/tensor_map.h"
#include "kernels/parts/ping_pong.cuh"
#include "kernels/parts/ring.cuh"
#include "kernels/parts/schedule.cuh"

namespace {

constexpr int PANEL = 64, ROW_BYTES = 2 * PANEL, MAX_GROUPS = 4, MAX_STAGES = 8;
constexpr int TILE_BYTES = 64 * ROW_BYTES,
              BARRIER_BYTES = 1024; // a tile is a panel of a warpgroup's rows, or of a chunk
static_assert(CHUNK == 64);

constexpr int SIZES[] = {64, 96, 128};
__host__ __device__ constexpr int panels_of(int size) { return (size + PANEL - 1) / PANEL; }
__host__ __device__ constexpr int most_groups(int size) { return size > PANEL ? 3 : MAX_GROUPS; } // for their registers

struct Params {
    CUtensorMap query, key, value;
    ci_attention_task task;
    Divisor query_blocks, heads;
    Schedule items;
    int groups; // warpgroups that multiply
    int stages;
    bool in_turn;
};

#if CI_HOPPER
struct Item {
    int batch, head, first_query;

    __device__ Item(const Params &p, uint32_t number, int groups) {
        number = p.items.tile(number);
        first_query = p.query_blocks.take_remainder(number) * groups * 64;
        head = p.heads.take_remainder(number);
        batch = number;
    }
};

// After these come a tile of results for each warpgroup, two buffers of queries, and the stages: keys, then values.
struct Barriers {
    RingBarriers<MAX_STAGES> stages;
    RingBarriers<2> queries;
    uint64_t turns[MAX_GROUPS];
};

template <int PANELS>
struct Shared {
    uint32_t base;
    int groups;

    __device__ uint32_t queries(int buffer, int panel) const {
        return base + BARRIER_BYTES + (1 + buffer * PANELS + panel) * groups * TILE_BYTES;
    }
    __device__ uint32_t keys(int stage, int panel) const {
        return queries(2, 0) + (2 * PANELS * stage + panel) * TILE_BYTES;
    }
    __device__ uint32_t values(int stage, int panel) const { return keys(stage, PANELS + panel); }
};

template <int PANELS>
CI_DEVICE void fetch(const Params &p, const Shared<PANELS> &shared) {
    Ring ring(shared_as<Barriers>().stages, p.stages), buffers(shared_as<Barriers>().queries, 2);
    prefetch_map(p.query), prefetch_map(p.key), prefetch_map(p.value);
    Item item(p, blockIdx.x, shared.groups);
    wait_for_inputs();
    for (uint32_t number = blockIdx.x; number < p.items.tiles; buffers.next()) {
        const uint32_t arrived = buffers.acquire(PANELS * shared.groups * TILE_BYTES);
        for (int i = 0; i < PANELS; i++)
            load_box(shared.queries(buffers.index, i), p.query, arrived, PANEL * i, item.first_query, item.head,
                     item.batch);
        for (int first_key = 0; first_key < (int)p.task.keys; first_key += CHUNK, ring.next()) {
            const uint32_t full = ring.acquire(2 * PANELS * TILE_BYTES);
            for (int i = 0; i < PANELS; i++) {
                load_box(shared.keys(ring.index, i), p.key, full, PANEL * i, first_key, item.head, item.batch);
                load_box(shared.values(ring.index, i), p.value, full, PANEL * i, first_key, item.head, item.batch);
            }
        }
        item = Item(p, number += gridDim.x, shared.groups);
    }
}

// A warp's 16 rows of a panel's results pass through a swizzled tile of its own, so that each lane stores 16 bytes.
template <class T, int N>
CI_DEVICE void store(const Params &p, const Item &item, int warp, const RunningSoftmax &softmax, const float (&sums)[N],
                     int first_column) {
    const ci_attention_task &t = p.task;
    const int lane = threadIdx.x % 32, first_query = item.first_query + 16 * warp + lane / 8;
    char *tile = shared_memory() + BARRIER_BYTES + warp * 16 * ROW_BYTES;
    const auto place = [&](int row, int vector) { return tile + ci_swizzled(row, vector); };
    const float inverse[] = {inverse_of_total(softmax.total(0)), inverse_of_total(softmax.total(1))};
#pragma unroll
    for (int k = 0; k < N / 8; k++) {
        uint32_t packed[4];
#pragma unroll
        for (int i = 0; i < 4; i++)
            packed[i] = pack<T>(sums[8 * k + 2 * i] * inverse[i % 2], sums[8 * k + 2 * i + 1] * inverse[i % 2]);
        store_matrices(shared_address(place(lane % 16, 2 * k + lane / 16)), packed);
    }
    __syncwarp();
    const int column = first_column + lane % 8 * 8,
              rows = column < (int)t.value_size ? (int)t.queries - first_query : 0;
    T *output = (T *)t.output.data + ci_heads_offset(&t.output, item.batch, item.head, first_query) + column;
#pragma unroll
    for (int row = 0; row < 16; row += 4, output += 4 * t.output.row) {
        const uint4 vector = *(const uint4 *)place(row + lane / 8, lane % 8);
        if (row < rows)
            *(uint4 *)output = vector;
    }
    __syncwarp();
}

template <int N, int M>
CI_DEVICE float (&part(float (&sums)[M], int first))[N] {
    return *(float(*)[N])(sums + first);
}

template <class T, int SIZE>
CI_DEVICE void multiply(const Params &p, const Shared<panels_of(SIZE)> &shared, int warp) {
    constexpr int FIRST = PANEL / 2, SECOND = (SIZE - PANEL) / 2; // a thread's sums in each panel
    Ring ring(shared_as<Barriers>().stages, p.stages), buffers(shared_as<Barriers>().queries, 2);
    const auto previous = [&] { return (ring.index ? ring.index : ring.size) - 1; };
    PingPong turns(shared_address(shared_as<Barriers>().turns), warp / 4, shared.groups, p.in_turn);
    wait_for_inputs();
    if (p.items.early)
        release_next_kernel();
    for (uint32_t number = blockIdx.x; number < p.items.tiles; number += gridDim.x, buffers.next()) {
        const Item item(p, number, shared.groups);
        const uint64_t queries = swizzled_operand(shared.queries(buffers.index, 0) + warp / 4 * TILE_BYTES);
        RunningSoftmax softmax;
        float sums[SIZE / 2] = {};
        int first_key = 0;
        const auto take = [&]<int N>(Keys<N>) {
            const uint64_t keys = swizzled_operand(shared.keys(ring.index, 0)),
                           values = keys + panels_of(SIZE) * TILE_BYTES / 16;
            float scores[N / 2];
            uint32_t weights[N / 16][4];
            ring.await();
            wgmma_fence();
#pragma unroll
            for (int k = 0; k < SIZE / 16; k++)
                wgmma<T>(scores, queries + k / 4 * shared.groups * (TILE_BYTES / 16) + k % 4 * 2,
                         keys + k / 4 * (TILE_BYTES / 16) + k % 4 * 2, k);
            wgmma_commit();
            if (first_key > 0)
                turns.pass();
            wgmma_wait<0>(); // also for the last chunk's values
            pin_all(scores), pin_all(sums);
            if (first_key > 0)
                ring.release(previous());
            mask_scores<T>(scores, p.task, item.batch, item.head, item.first_query + 16 * warp, first_key);
            softmax.weigh<T>(scores, p.task.scale, weights[0], sums);
            pin_all(weights), pin_all(sums);
            turns.take();
            wgmma_fence();
#pragma unroll
            for (int k = 0; k < N / 16; k++) {
                wgmma<T, true>(part<FIRST>(sums, 0), weights[k], values + k * ROW_BYTES, 1);
                if constexpr (SECOND > 0)
                    wgmma<T, true>(part<SECOND>(sums, FIRST), weights[k], values + TILE_BYTES / 16 + k * ROW_BYTES, 1);
            }
            wgmma_commit();
            first_key += N, ring.next();
        };

        buffers.await();
        while (first_key + CHUNK / 2 < (int)p.task.keys)
            take(Keys<CHUNK>());
        if (first_key < (int)p.task.keys)
            take(Keys<CHUNK / 2>());
        turns.pass();
        wgmma_wait<0>();
        pin_all(sums);
        ring.release(previous()), buffers.release(buffers.index);
        store<T>(p, item, warp, softmax, part<FIRST>(sums, 0), 0);
        if constexpr (SECOND > 0)
            store<T>(p, item, warp, softmax, part<SECOND>(sums, FIRST), PANEL);
    }
}
#endif

template <class T, int SIZE>
__global__ void __launch_bounds__(128 * (most_groups(SIZE) + 1), 1) attend(const __grid_constant__ Params p) {
#if CI_HOPPER
    const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
    const Shared<panels_of(SIZE)> shared = {shared_address(shared_memory()), (int)blockDim.x / 128 - 1};
    Barriers &barriers = shared_as<Barriers>();
    Ring::init(barriers.stages, 4 * shared.groups), Ring::init(barriers.queries, 4 * shared.groups);
    if (threadIdx.x < MAX_GROUPS)
        barrier_init(shared_address(&barriers.turns[threadIdx.x]), 4);
    barrier_init_fence();
    __syncthreads();

    if (warp < 4) {
        shrink_registers<32>();
        if (warp == 0 && elected())
            fetch(p, shared);
    } else {
        grow_registers<most_groups(SIZE) == 4 ? 112 : 160>();
        multiply<T, SIZE>(p, shared, warp - 4);
    }
#endif
}

int64_t count_query_blocks(const ci_attention_task &t, int groups) { return ci_ceil_div(t.queries, 64 * groups); }

int size_index(const ci_attention_task &t) { return (int)ci_max(ci_ceil_div(ci_max(t.size, t.value_size), 32) - 2, 0); }

// A tensor map can't repeat an axis.
bool repeats(const ci_tensor &tensor) {
    for (int axis = 0; axis < 3; axis++)
        if (tensor.shape.dims[axis] > 1 && !tensor.strides[axis])
            return true;
    return false;
}

void propose(ci_step *step) {
    Params &p = *(Params *)step->state;
    const ci_node *node = step->node;
    const ci_attention_task t = ci_attention_task_of(node);
    if (!step->context->device.hopper || !multiplies_16_bits(step) || !has_vector_rows(node) ||
        size_index(t) >= CI_COUNT(SIZES) || repeats(node->inputs[0]->tensor) || repeats(node->inputs[1]->tensor) ||
        repeats(node->inputs[2]->tensor))
        return ci_decline(step, "it needs Hopper, 16 bits, and aligned heads of up to 128 elements");
    const int size = SIZES[size_index(t)];
    for (int groups = 1; groups <= most_groups(size) && 64 * (groups - 1) < t.queries; groups++) {
        const int64_t items = t.batch * t.heads * count_query_blocks(t, groups);
        const double laps = (double)ci_ceil_div(items, step->context->device.multiprocessors);
        const double chunks = (double)ci_ceil_div(t.keys, CHUNK / 2) / 2;
        const double chunk = (0.35 + 0.2 * groups) * (t.masked ? 2 : 1) * (0.5 + size / 128.0);
        const double cost = fmax(1.5 + laps * (0.5 + chunks) * chunk, ci_roofline(step, 0.85, 0.6));
        p.groups = groups;
        if (BARRIER_BYTES + ((1 + 2 * panels_of(size)) * groups + 4 * panels_of(size)) * TILE_BYTES >
            step->context->device.shared_bytes)
            return; // it needs two stages
        for (bool in_turn : {false, true})
            if (p.in_turn = in_turn; groups > in_turn)
                ci_offer_variant(step, cost * (in_turn ? 1.01 : 1), "warpgroups %d%s", groups,
                                 in_turn ? " in turn" : "");
    }
}

cinfer_status map_heads(CUtensorMap *map, const ci_node *reader, int input, int rows) {
    const ci_tensor &tensor = reader->inputs[input]->tensor;
    ci_map_source source = {tensor.data, reader->precision, 4};
    for (int i = 0; i < 4; i++) {
        source.sizes[i] = tensor.shape.dims[3 - i];
        source.strides[i] = source.sizes[i] > 1 ? tensor.strides[3 - i] : PANEL;
    }
    const int box[] = {PANEL, rows, 1, 1};
    return ci_map_boxes(map, &source, box, ROW_BYTES);
}

cinfer_status prepare(ci_step *step) {
    Params &p = *(Params *)step->state;
    const ci_node *node = step->node;
    p.task = ci_attention_task_of(node);
    p.query_blocks = Divisor::of(count_query_blocks(p.task, p.groups));
    p.heads = Divisor::of(p.task.heads);
    p.items = Schedule::of(step, p.task.batch * p.task.heads * p.query_blocks.value);
    CI_TRY(map_heads(&p.query, node, 0, 64 * p.groups));
    CI_TRY(map_heads(&p.key, node, 1, CHUNK));
    return map_heads(&p.value, node, 2, CHUNK);
}

cinfer_status run(ci_step *step) {
    Params &p = *(Params *)step->state;
    const dim3 grid = p.items.persistent_grid(step);
    const int panels = panels_of(SIZES[size_index(p.task)]), stage_bytes = 2 * panels * TILE_BYTES;
    const int other_bytes = BARRIER_BYTES + (1 + 2 * panels) * p.groups * TILE_BYTES;
    const int64_t chunks = ci_ceil_div(p.items.tiles, grid.x) * ci_ceil_div(p.task.keys, CHUNK);
    p.stages =
        (int)ci_min(ci_min(MAX_STAGES, chunks), (step->context->device.shared_bytes - other_bytes) / stage_bytes);
    const ci_launch_shape shape = {grid, 128 * (p.groups + 1), other_bytes + p.stages * stage_bytes};
    return with_16_bits(step->node->tensor.dtype, [&]<class T>() {
        return with_index<CI_COUNT(SIZES)>(size_index(p.task),
                                           [&]<int I>() { return launch(step, attend<T, SIZES[I]>, shape, p); });
    });
}

} // namespace

extern "C" const ci_impl ci_attention_wgmma = {"attention_wgmma", CI_NATIVE, sizeof(Params), propose, prepare, run};
