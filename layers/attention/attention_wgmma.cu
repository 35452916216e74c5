// Fused fp16 attention on Hopper, for heads of up to 64 elements. A persistent block takes items of up to 256 queries
// of one head, 64 to a warpgroup. One more warpgroup fetches the queries, and streams keys and values through a ring.
#include "attention/softmax.cuh"
#include "device/tensor_map.h"
#include "kernels/parts/hopper.cuh"
#include "kernels/parts/registers.cuh"
#include "kernels/parts/rota.cuh"

namespace {

constexpr int SIZE = 64, ROW_BYTES = 2 * SIZE, MAX_GROUPS = 4, STAGES = 8;
constexpr int TILE_BYTES = 64 * ROW_BYTES, BARRIER_BYTES = 1024; // a tile is a warpgroup's rows, or a chunk
static_assert(CHUNK == 64);

struct Params {
    CUtensorMap query, key, value;
    ci_attention_task task;
    Divisor query_blocks, heads;
    int items;
    bool in_turn;
    bool backwards, early; // as in a product's Schedule
};

#if CI_HOPPER
struct Item {
    int batch, head, first_query;

    __device__ Item(const Params &p, uint32_t number, int groups) {
        number = p.backwards ? p.items - 1 - number : number;
        first_query = p.query_blocks.take_remainder(number) * groups * 64;
        head = p.heads.take_remainder(number);
        batch = number;
    }
};

// The block's shared memory. Queries have two buffers, which laps take in turn; each stage holds keys, then values.
struct Shared {
    uint32_t base;
    int groups;

    __device__ uint32_t full(uint32_t turn) const { return base + turn % STAGES * 8; }
    __device__ uint32_t empty(uint32_t turn) const { return full(turn) + STAGES * 8; }
    __device__ uint32_t queries_full(uint32_t lap) const { return base + (2 * STAGES + lap % 2) * 8; }
    __device__ uint32_t queries_empty(uint32_t lap) const { return queries_full(lap) + 2 * 8; }
    __device__ uint32_t turns() const { return queries_empty(0) + 2 * 8; }
    __device__ uint32_t queries(uint32_t lap) const {
        return base + BARRIER_BYTES + (1 + lap % 2) * groups * TILE_BYTES;
    }
    __device__ uint32_t stage(uint32_t turn) const { return queries(0) + 2 * (groups + turn % STAGES) * TILE_BYTES; }
};

CI_DEVICE void fetch(const Params &p, const Shared &shared) {
    prefetch_map(p.query), prefetch_map(p.key), prefetch_map(p.value);
    Item item(p, blockIdx.x, shared.groups);
    wait_for_inputs();
    for (uint32_t number = blockIdx.x, lap = 0, turn = 0; number < p.items; lap++) {
        barrier_wait(shared.queries_empty(lap), (lap / 2 & 1) ^ 1);
        barrier_expect(shared.queries_full(lap), shared.groups * TILE_BYTES);
        load_box(shared.queries(lap), p.query, shared.queries_full(lap), 0, item.first_query, item.head, item.batch);
        for (int first_key = 0; first_key < (int)p.task.keys; first_key += CHUNK, turn++) {
            barrier_wait(shared.empty(turn), (turn / STAGES & 1) ^ 1);
            barrier_expect(shared.full(turn), 2 * TILE_BYTES);
            load_box(shared.stage(turn), p.key, shared.full(turn), 0, first_key, item.head, item.batch);
            load_box(shared.stage(turn) + TILE_BYTES, p.value, shared.full(turn), 0, first_key, item.head, item.batch);
        }
        item = Item(p, number += gridDim.x, shared.groups);
    }
}

// A warp's 16 rows of results pass through a swizzled tile of its own, so that each lane stores 16 bytes.
CI_DEVICE void store(const Params &p, const Item &item, int warp, const RunningSoftmax &softmax,
                     const float (&sums)[SIZE / 2]) {
    const ci_attention_task &t = p.task;
    const int lane = threadIdx.x % 32, first_query = item.first_query + 16 * warp + lane / 8;
    char *tile = shared_memory() + BARRIER_BYTES + warp * 16 * ROW_BYTES;
    const auto place = [&](int row, int vector) { return tile + row * ROW_BYTES + (vector ^ row % 8) * 16; };
    const float inverse[] = {inverse_of_total(softmax.total(0)), inverse_of_total(softmax.total(1))};
#pragma unroll
    for (int k = 0; k < SIZE / 16; k++) {
        uint32_t packed[4];
#pragma unroll
        for (int i = 0; i < 4; i++)
            packed[i] = pack_halves(sums[8 * k + 2 * i] * inverse[i % 2], sums[8 * k + 2 * i + 1] * inverse[i % 2]);
        store_matrices(shared_address(place(lane % 16, 2 * k + lane / 16)), packed);
    }
    __syncwarp();
    half *output =
        (half *)t.output.data + ci_heads_offset(&t.output, item.batch, item.head, first_query) + lane % 8 * 8;
    const int rows = lane % 8 * 8 < (int)t.value_size ? (int)t.queries - first_query : 0;
#pragma unroll
    for (int row = 0; row < 16; row += 4, output += 4 * t.output.row) {
        const uint4 vector = *(const uint4 *)place(row + lane / 8, lane % 8);
        if (row < rows)
            *(uint4 *)output = vector;
    }
    __syncwarp();
}

CI_DEVICE void multiply(const Params &p, const Shared &shared, int warp) {
    const bool leads = threadIdx.x % 32 == 0;
    Rota rota(shared.turns(), warp / 4, shared.groups, p.in_turn);
    wait_for_inputs();
    if (p.early)
        release_next_kernel();
    for (uint32_t number = blockIdx.x, lap = 0, turn = 0; number < p.items; number += gridDim.x, lap++) {
        const Item item(p, number, shared.groups);
        const uint64_t queries = swizzled_operand(shared.queries(lap) + warp / 4 * TILE_BYTES);
        RunningSoftmax softmax;
        float sums[SIZE / 2] = {};
        int first_key = 0;
        const auto take = [&]<int N>(Keys<N>) {
            const uint64_t keys = swizzled_operand(shared.stage(turn)), values = keys + TILE_BYTES / 16;
            float scores[N / 2];
            uint32_t weights[N / 16][4];
            barrier_wait(shared.full(turn), turn / STAGES & 1);
            wgmma_fence();
#pragma unroll
            for (int k = 0; k < SIZE / 16; k++)
                wgmma(scores, queries + 2 * k, keys + 2 * k, k);
            wgmma_commit();
            if (first_key > 0)
                rota.pass();
            wgmma_wait<0>(); // also for the last chunk's values
            pin_all(scores), pin_all(sums);
            if (leads && first_key > 0)
                barrier_arrive(shared.empty(turn - 1));
            mask_scores(scores, p.task, item.batch, item.head, item.first_query + 16 * warp, first_key);
            softmax.weigh(scores, p.task.scale, weights, sums);
            pin_all(weights), pin_all(sums);
            rota.take();
            wgmma_fence();
#pragma unroll
            for (int k = 0; k < N / 16; k++)
                wgmma<true>(sums, weights[k], values + k * ROW_BYTES, 1);
            wgmma_commit();
            first_key += N, turn++;
        };

        barrier_wait(shared.queries_full(lap), lap / 2 & 1);
        while (first_key + CHUNK / 2 < (int)p.task.keys)
            take(Keys<CHUNK>());
        if (first_key < (int)p.task.keys)
            take(Keys<CHUNK / 2>());
        rota.pass();
        wgmma_wait<0>();
        pin_all(sums);
        if (leads)
            barrier_arrive(shared.empty(turn - 1)), barrier_arrive(shared.queries_empty(lap));
        store(p, item, warp, softmax, sums);
    }
}
#endif

__global__ void __launch_bounds__(128 * (MAX_GROUPS + 1), 1) attend(const __grid_constant__ Params p) {
#if CI_HOPPER
    const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
    const Shared shared = {shared_address(shared_memory()), (int)blockDim.x / 128 - 1};
    if (threadIdx.x < STAGES)
        barrier_init(shared.full(threadIdx.x), 1), barrier_init(shared.empty(threadIdx.x), 4 * shared.groups);
    if (threadIdx.x < 2)
        barrier_init(shared.queries_full(threadIdx.x), 1),
            barrier_init(shared.queries_empty(threadIdx.x), 4 * shared.groups);
    if (threadIdx.x < MAX_GROUPS)
        barrier_init(shared.turns() + 8 * threadIdx.x, 4);
    barrier_init_fence();
    __syncthreads();

    if (warp < 4) {
        shrink_registers<32>();
        if (warp == 0 && elected())
            fetch(p, shared);
    } else {
        grow_registers<112>();
        multiply(p, shared, warp - 4);
    }
#endif
}

// The variant is the number of multiplying warpgroups, plus 10 if they keep to a rota.
int64_t count_query_blocks(const ci_attention_task &t, int groups) { return ci_ceil_div(t.queries, 64 * groups); }

// A tensor map can't repeat an axis.
bool repeats(const ci_tensor &tensor) {
    for (int axis = 0; axis < 3; axis++)
        if (tensor.shape.dims[axis] > 1 && !tensor.strides[axis])
            return true;
    return false;
}

void propose(ci_step *step) {
    const ci_node *node = step->node;
    const ci_attention_task t = ci_attention_task_of(node);
    if (!step->context->device.hopper || !has_vector_rows(node) || ci_max(t.size, t.value_size) > SIZE ||
        repeats(node->inputs[0]->tensor) || repeats(node->inputs[1]->tensor) || repeats(node->inputs[2]->tensor))
        return ci_decline(step, "it needs Hopper, fp16, and aligned heads of up to 64 elements");
    for (int groups = 1; groups <= MAX_GROUPS && 64 * (groups - 1) < t.queries; groups++) {
        const int64_t items = t.batch * t.heads * count_query_blocks(t, groups);
        const double laps = (double)ci_ceil_div(items, step->context->device.multiprocessors);
        const double chunks = (double)ci_ceil_div(t.keys, CHUNK / 2) / 2;
        const double chunk = (0.35 + 0.2 * groups) * (t.masked ? 2 : 1);
        ci_offer(step, groups, fmax(1.5 + laps * (0.5 + chunks) * chunk, ci_roofline(step, 0.85, 0.6)));
        if (groups > 1)
            ci_offer(step, 10 + groups, 1.01 * fmax(1.5 + laps * (0.5 + chunks) * chunk, ci_roofline(step, 0.85, 0.6)));
    }
}

cinfer_status map_heads(CUtensorMap *map, const ci_node *node, int rows) {
    const ci_tensor &tensor = node->tensor;
    ci_map_source source = {tensor.data, 4};
    for (int i = 0; i < 4; i++) {
        source.sizes[i] = tensor.shape.dims[3 - i];
        source.strides[i] = source.sizes[i] > 1 ? tensor.strides[3 - i] : SIZE;
    }
    const int box[] = {SIZE, rows, 1, 1};
    return ci_map_boxes(map, &source, box, ROW_BYTES);
}

cinfer_status prepare(ci_step *step) {
    Params &p = *(Params *)step->state;
    const ci_node *node = step->node;
    p.task = ci_attention_task_of(node);
    p.query_blocks = Divisor::of(count_query_blocks(p.task, step->variant % 10));
    p.heads = Divisor::of(p.task.heads);
    p.items = (int)(p.task.batch * p.task.heads * p.query_blocks.value);
    p.in_turn = step->variant > 10;
    p.backwards = step->position % 2, p.early = step->cost < 60;
    CI_TRY(map_heads(&p.query, node->inputs[0], 64 * (step->variant % 10)));
    CI_TRY(map_heads(&p.key, node->inputs[1], CHUNK));
    return map_heads(&p.value, node->inputs[2], CHUNK);
}

cinfer_status run(ci_step *step) {
    const Params &p = *(Params *)step->state;
    const unsigned blocks = (unsigned)ci_min(p.items, step->context->device.multiprocessors);
    const int groups = step->variant % 10,
              stages = (int)ci_min(STAGES, ci_ceil_div(p.items, blocks) * ci_ceil_div(p.task.keys, CHUNK));
    return launch(step, attend,
                  {dim3(blocks), 128 * (groups + 1), BARRIER_BYTES + (3 * groups + 2 * stages) * TILE_BYTES, 0}, p);
}

} // namespace

extern "C" const ci_impl ci_attention_wgmma = {"attention_wgmma", CI_NATIVE, sizeof(Params), propose, prepare, run};
