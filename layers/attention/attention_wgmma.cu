// Fused fp16 attention for large batches on Hopper, with heads of up to 64 elements. A persistent block takes items of
// up to 256 queries of one head, 64 to a warpgroup. Keys and values stream through a ring that all warpgroups read;
// each warp moves its own queries and results.
#include "attention/softmax.cuh"
#include "cuda/hopper.cuh"
#include "cuda/registers.cuh"
#include "cuda/tensor_map.h"

namespace {

constexpr int SIZE = 64, ROW_BYTES = 2 * SIZE, MAX_WARPS = 16;
constexpr int STAGES = 8, WARP_BYTES = 16 * ROW_BYTES, CHUNK_BYTES = CHUNK * ROW_BYTES;
constexpr int SHARED_BYTES = STAGES * 2 * CHUNK_BYTES + MAX_WARPS * 2 * WARP_BYTES + 8 * (2 * STAGES + MAX_WARPS);

struct Params {
    CUtensorMap query, key, value, output;
    ci_attention_task task;
    Divisor query_blocks, heads, chunks;
    int items;
    bool backwards, early; // as in a product's Schedule
};

struct Item {
    int batch, head, query_block;

    __device__ Item(const Params &p, uint32_t number) {
        number = p.backwards ? p.items - 1 - number : number;
        query_block = p.query_blocks.take_remainder(number);
        head = p.heads.take_remainder(number);
        batch = number;
    }
};

__global__ void __launch_bounds__(32 * MAX_WARPS, 1) attend(const __grid_constant__ Params p) {
#if CI_HOPPER
    constexpr int AHEAD = STAGES - 2; // the slack lets warpgroups drift apart, so that their phases overlap
    const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), lane = threadIdx.x % 32, warps = blockDim.x / 32;
    const uint32_t ring = shared_address(shared_memory()), tiles = ring + STAGES * 2 * CHUNK_BYTES;
    const uint32_t query_tile = tiles + warp * 2 * WARP_BYTES, output_tile = query_tile + WARP_BYTES;
    const uint32_t barriers = tiles + MAX_WARPS * 2 * WARP_BYTES, query_full = barriers + 8 * (2 * STAGES + warp);
    const auto stage = [&](uint32_t turn) { return ring + turn % STAGES * 2 * CHUNK_BYTES; };
    const auto full = [&](uint32_t turn) { return barriers + turn % STAGES * 8; };
    const auto empty = [&](uint32_t turn) { return full(turn) + STAGES * 8; };
    // Where this lane's row of 16 columns starts in a warp's swizzled tile.
    const auto place = [&](int k) { return lane % 16 * ROW_BYTES + ((2 * k + lane / 16) ^ lane % 8) * 16; };
    const auto first_query_of = [&](const Item &item) { return (item.query_block * warps + warp) * 16; };

    // One thread calls each of these.
    const auto fetch_queries = [&](int number) {
        const Item item(p, number);
        barrier_expect(query_full, WARP_BYTES);
        load_box(query_tile, p.query, query_full, 0, first_query_of(item), item.head, item.batch);
    };
    const auto fetch_chunk = [&](uint32_t turn) {
        uint32_t lap = turn;
        const int first_key = p.chunks.take_remainder(lap) * CHUNK, number = blockIdx.x + lap * gridDim.x;
        if (number >= p.items)
            return;
        const Item item(p, number);
        barrier_wait(empty(turn), (turn / STAGES & 1) ^ 1);
        barrier_expect(full(turn), 2 * CHUNK_BYTES);
        load_box(stage(turn), p.key, full(turn), 0, first_key, item.head, item.batch);
        load_box(stage(turn) + CHUNK_BYTES, p.value, full(turn), 0, first_key, item.head, item.batch);
    };

    if (threadIdx.x < STAGES)
        barrier_init(full(lane), 1), barrier_init(empty(lane), warps);
    if (lane == 0)
        barrier_init(query_full, 1);
    if (warp < 4 && elected())
        prefetch_map((&p.query)[warp]);
    barrier_init_fence();
    __syncthreads();
    wait_for_inputs();
    if (p.early)
        release_next_kernel();
    if (elected()) {
        fetch_queries(blockIdx.x);
        if (warp == warps - 1)
            for (int turn = 0; turn < AHEAD; turn++)
                fetch_chunk(turn);
    }
    __syncwarp();

    uint32_t turn = 0;
    for (int number = blockIdx.x, lap = 0; number < p.items; number += gridDim.x, lap++) {
        const Item item(p, number);
        uint32_t query[SIZE / 16][4];
        barrier_wait(query_full, lap & 1);
#pragma unroll
        for (int k = 0; k < SIZE / 16; k++)
            load_matrices(query[k], query_tile + place(k));
        async_fence();
        __syncwarp();
        if (number + (int)gridDim.x < p.items && elected())
            fetch_queries(number + gridDim.x);
        __syncwarp();

        RunningSoftmax softmax;
        float sums[SIZE / 2] = {};
        for (int first_key = 0; first_key < (int)p.task.keys; first_key += CHUNK, turn++) {
            const auto take = [&]<int N>(Keys<N>) {
                const uint64_t keys = swizzled_operand(stage(turn)), values = keys + CHUNK_BYTES / 16;
                float scores[N / 2];
                uint32_t weights[N / 16][4];
                wgmma_fence();
#pragma unroll
                for (int k = 0; k < SIZE / 16; k++)
                    wgmma(scores, query[k], keys + 2 * k, k);
                wgmma_commit();
                wgmma_wait<0>();
                pin_all(scores);
                mask_scores(scores, p.task, item.batch, item.head, first_query_of(item), first_key);
                softmax.weigh(scores, p.task.scale, weights, sums);
                pin_all(weights), pin_all(sums);
                wgmma_fence();
#pragma unroll
                for (int k = 0; k < N / 16; k++)
                    wgmma<true>(sums, weights[k], values + k * ROW_BYTES, 1);
                wgmma_commit();
                if (warp == warps - 1 && elected())
                    fetch_chunk(turn + AHEAD);
                __syncwarp();
                wgmma_wait<0>();
                pin_all(sums);
            };
            barrier_wait(full(turn), turn / STAGES & 1);
            if (first_key + CHUNK / 2 < (int)p.task.keys)
                take(Keys<CHUNK>());
            else
                take(Keys<CHUNK / 2>());
            if (lane == 0)
                barrier_arrive(empty(turn));
        }

        const float inverse[] = {inverse_of_total(softmax.total(0)), inverse_of_total(softmax.total(1))};
        if (elected())
            store_wait<0>();
        __syncwarp();
#pragma unroll
        for (int k = 0; k < SIZE / 16; k++) {
            uint32_t packed[4];
#pragma unroll
            for (int i = 0; i < 4; i++)
                packed[i] = pack_halves(sums[8 * k + 2 * i] * inverse[i % 2], sums[8 * k + 2 * i + 1] * inverse[i % 2]);
            store_matrices(output_tile + place(k), packed);
        }
        async_fence();
        __syncwarp();
        if (first_query_of(item) < (int)p.task.queries && elected()) {
            store_box(output_tile, p.output, 0, first_query_of(item), item.head, item.batch);
            store_commit();
        }
        __syncwarp();
    }
    if (elected())
        store_wait<0>();
#endif
}

// The variant is the number of warpgroups.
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
    for (int groups = 1; groups <= MAX_WARPS / 4 && 64 * (groups - 1) < t.queries; groups++) {
        const int64_t items = t.batch * t.heads * count_query_blocks(t, groups);
        const double laps = (double)ci_ceil_div(items, step->context->device.multiprocessors);
        const double chunks = (double)ci_ceil_div(t.keys, CHUNK / 2) / 2;
        const double chunk = fmax(0.6, 0.24 * groups) * (t.masked ? 2 : 1);
        ci_offer(step, groups, fmax(2.5 + laps * (0.4 + chunks * chunk), ci_roofline(step, 0.85, 0.6)));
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
    p.query_blocks = Divisor::of(count_query_blocks(p.task, step->variant));
    p.heads = Divisor::of(p.task.heads);
    p.chunks = Divisor::of(ci_ceil_div(p.task.keys, CHUNK));
    p.items = (int)(p.task.batch * p.task.heads * p.query_blocks.value);
    p.backwards = step->position % 2, p.early = step->cost < 60;
    CI_TRY(map_heads(&p.query, node->inputs[0], 16));
    CI_TRY(map_heads(&p.key, node->inputs[1], CHUNK));
    CI_TRY(map_heads(&p.value, node->inputs[2], CHUNK));
    return map_heads(&p.output, node, 16);
}

cinfer_status run(ci_step *step) {
    const Params &p = *(Params *)step->state;
    const unsigned blocks = (unsigned)ci_min(p.items, step->context->device.multiprocessors);
    return launch(step, attend, {dim3(blocks), 128 * step->variant, SHARED_BYTES, 0}, p);
}

} // namespace

extern "C" const ci_impl ci_attention_wgmma = {"attention_wgmma", CI_NATIVE, sizeof(Params), propose, prepare, run};
