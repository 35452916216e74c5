// Fused fp16 attention on tensor cores, from sm_80 on. A warp takes 16 queries and a chunk of keys in each round.
// Where queries are too few to fill the device, several warps share the same ones and divide the keys.
#include "attention/softmax.cuh"

namespace {

constexpr int MAX_WARPS = 8;

struct Params {
    ci_attention_task task;
    Divisor query_blocks, heads, query_warps;
    int key_warps;
};

// Rows in shared memory are padded by 8 elements, against bank conflicts.
constexpr int shared_bytes(int size, int query_warps, int key_warps) {
    const int operands = (16 * query_warps + 2 * CHUNK * key_warps) * 2, results = 16 * query_warps * key_warps * 4;
    return (operands > results ? operands : results) * (size + 8);
}

#if CI_ARCH >= 80
// One thread's part in copying rows of a matrix to shared memory.
template <int SIZE>
struct RowCopy {
    static constexpr int LANES = SIZE <= 32 ? 4 : SIZE <= 64 ? 8 : 16, PITCH = 2 * (SIZE + 8);
    const half *from;
    int64_t stride;
    uint32_t to;
    int count;

    __device__ RowCopy(uint32_t tile, const ci_heads &h, int batch, int head, int64_t rows, int64_t columns) {
        const int row = threadIdx.x / LANES, column = threadIdx.x % LANES * 8;
        from = (const half *)h.data + ci_heads_offset(&h, batch, head, row) + column;
        stride = h.row;
        to = tile + row * PITCH + 2 * column;
        count = column < columns ? (int)rows : 0;
    }

    // Rows and columns beyond the matrix become zeros.
    __device__ void start(int first, int rows) const {
        const int step = blockDim.x / LANES;
        const half *source = from + first * stride;
        uint32_t target = to;
        if (threadIdx.x % LANES * 8 < SIZE)
#pragma unroll 4
            for (int row = threadIdx.x / LANES; row < rows;
                 row += step, source += step * stride, target += step * PITCH)
                copy_async_if(target, source, first + row < count);
    }
};

template <int N>
CI_DEVICE float (&four(float (&values)[N], int index))[4] {
    return *(float(*)[4])(values + 4 * index);
}

// Merges the results of the warps that share queries, through shared memory, and stores them.
template <int SIZE>
CI_DEVICE void finish(const Params &p, const RunningSoftmax &softmax, const float (&sums)[SIZE / 2], half *output,
                      int queries) {
    constexpr int PITCH = SIZE + 8; // the padding holds a row's largest score and its total
    float *results = (float *)shared_memory();
    const int lane = threadIdx.x % 32, rows = 16 * p.query_warps.value;
    __syncthreads();
#pragma unroll
    for (int h = 0; h < 2; h++) {
        float *row = results + (threadIdx.x / 32 * 16 + lane / 4 + 8 * h) * PITCH + lane % 4 * 2;
#pragma unroll
        for (int i = 0; i < SIZE / 8; i++)
            *(float2 *)(row + 8 * i) = {sums[4 * i + 2 * h], sums[4 * i + 2 * h + 1]};
        *(float2 *)(row + SIZE) = {softmax.largest[h], softmax.total(h)};
    }
    __syncthreads();
    for (int i = threadIdx.x; i < queries * (SIZE / 8); i += blockDim.x) {
        const int row = i / (SIZE / 8), column = i % (SIZE / 8) * 8;
        const float *first = results + row * PITCH;
        float largest = -FLT_MAX, total = 0, merged[8] = {};
#pragma unroll
        for (int part = 0; part < 4; part++)
            if (part < p.key_warps)
                largest = fmaxf(largest, first[part * rows * PITCH + SIZE]);
#pragma unroll
        for (int part = 0; part < 4; part++)
            if (part < p.key_warps) {
                const float *from = first + part * rows * PITCH, fade = fast_exp2(from[SIZE] - largest);
                const Vector<float, 4> *values = (const Vector<float, 4> *)(from + column),
                                       pair[] = {values[0], values[1]};
                total += fade * from[SIZE + 1];
#pragma unroll
                for (int j = 0; j < 8; j++)
                    merged[j] += fade * pair[j / 4].at[j % 4];
            }
        const float inverse = inverse_of_total(total);
        Vector<uint32_t, 4> packed;
#pragma unroll
        for (int j = 0; j < 4; j++)
            packed.at[j] = pack_halves(merged[2 * j] * inverse, merged[2 * j + 1] * inverse);
        if (column < p.task.value_size)
            *(Vector<uint32_t, 4> *)(output + row * p.task.output.row + column) = packed;
    }
}
#endif

template <int SIZE>
__global__ void __launch_bounds__(32 * MAX_WARPS, SIZE <= 64 ? 2 : 1) attend(const __grid_constant__ Params p) {
#if CI_ARCH >= 80
    constexpr int PITCH = RowCopy<SIZE>::PITCH;
    const ci_attention_task &t = p.task;
    const int lane = threadIdx.x % 32, rows = 16 * p.query_warps.value, round = CHUNK * p.key_warps;
    uint32_t batch = blockIdx.x, key_warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
    const int block_query = p.query_blocks.take_remainder(batch) * rows, head = p.heads.take_remainder(batch);
    const int warp_row = 16 * p.query_warps.take_remainder(key_warp), first_query = block_query + warp_row;
    const int keys = t.causal ? min((int)t.keys, block_query + rows) : (int)t.keys;

    const uint32_t query_tile = shared_address(shared_memory()), key_tile = query_tile + rows * PITCH,
                   value_tile = key_tile + round * PITCH;
    const RowCopy<SIZE> query_copy(query_tile, t.query, batch, head, t.queries, t.size),
        key_copy(key_tile, t.key, batch, head, keys, t.size),
        value_copy(value_tile, t.value, batch, head, keys, t.value_size);
    const auto fetch = [&](const RowCopy<SIZE> &copy, int first) {
        copy.start(first, min(round, (keys - first + CHUNK / 2 - 1) & -(CHUNK / 2)));
        copy_commit();
    };
    const uint32_t key_rows = key_tile + (key_warp * CHUNK + lane % 8 + lane / 16 * 8) * PITCH + lane / 8 % 2 * 16;
    const uint32_t value_rows = value_tile + (key_warp * CHUNK + lane % 16) * PITCH + lane / 16 * 16;
    half *output = (half *)t.output.data + ci_heads_offset(&t.output, batch, head, block_query);
    pin(output);

    wait_for_inputs();
    release_next_kernel();
    query_copy.start(block_query, rows);
    fetch(key_copy, 0);
    fetch(value_copy, 0);
    copy_wait<1>();
    __syncthreads();
    uint32_t query[SIZE / 16][4];
#pragma unroll
    for (int k = 0; k < SIZE / 16; k++)
        load_matrices(query[k], query_tile + (warp_row + lane % 16) * PITCH + lane / 16 * 16 + 32 * k);

    // Values arrive while scores are computed, and the next keys while values are summed.
    RunningSoftmax softmax;
    float sums[SIZE / 2] = {};
    for (int first = 0;;) {
        const int first_key = first + key_warp * CHUNK, mine = first_query < t.queries ? keys - first_key : 0;
        uint32_t weights[CHUNK / 16][4], b[4];
        const auto score = [&]<int N>(Keys<N>) {
            float scores[N / 2] = {};
#pragma unroll
            for (int k = 0; k < SIZE / 16; k++)
#pragma unroll
                for (int n = 0; n < N / 16; n++) {
                    load_matrices(b, key_rows + 16 * n * PITCH + 32 * k);
                    mma(four(scores, 2 * n), query[k], b[0], b[1]);
                    mma(four(scores, 2 * n + 1), query[k], b[2], b[3]);
                }
            mask_scores(scores, t, batch, head, first_query, first_key);
            softmax.weigh(scores, t.scale, *(uint32_t(*)[N / 16][4]) weights, sums);
        };
        const auto sum = [&](int from_key) {
#pragma unroll
            for (int k = from_key / 16; k < from_key / 16 + CHUNK / 32; k++)
#pragma unroll
                for (int n = 0; n < SIZE / 16; n++) {
                    load_matrices_transposed(b, value_rows + 16 * k * PITCH + 32 * n);
                    mma(four(sums, 2 * n), weights[k], b[0], b[1]);
                    mma(four(sums, 2 * n + 1), weights[k], b[2], b[3]);
                }
        };

        if (mine > CHUNK / 2)
            score(Keys<CHUNK>());
        else if (mine > 0)
            score(Keys<CHUNK / 2>());
        copy_wait<0>();
        __syncthreads();
        first += round;
        if (first < keys)
            fetch(key_copy, first);
        if (mine > 0)
            sum(0);
        if (mine > CHUNK / 2)
            sum(CHUNK / 2);
        if (first >= keys)
            break;
        copy_wait<0>();
        __syncthreads();
        fetch(value_copy, first);
    }
    finish<SIZE>(p, softmax, sums, output, min(rows, (int)t.queries - block_query));
#endif
}

void (*const KERNELS[])(Params) = {attend<32>, attend<64>, attend<96>, attend<128>};
constexpr struct {
    int query_warps, key_warps; // the first is the most that a block may have
} VARIANTS[] = {{8, 1}, {4, 1}, {4, 2}, {2, 4}, {1, 4}};

int padded_size(const ci_attention_task &t) { return (int)ci_round_up(ci_max(t.size, t.value_size), 32); }

// Spreads the queries evenly over the fewest blocks.
ci_launch_shape arrange(Params &p, int variant) {
    const ci_attention_task &t = p.task;
    const int64_t tiles = ci_ceil_div(t.queries, 16), blocks = ci_ceil_div(tiles, VARIANTS[variant].query_warps);
    const int query_warps = (int)ci_ceil_div(tiles, blocks);
    p.query_blocks = Divisor::of(blocks);
    p.heads = Divisor::of(t.heads);
    p.query_warps = Divisor::of(query_warps);
    p.key_warps = VARIANTS[variant].key_warps;
    return {dim3((unsigned)(t.batch * t.heads * blocks)), 32 * query_warps * p.key_warps,
            shared_bytes(padded_size(t), query_warps, p.key_warps), 0};
}

// The busiest multiprocessor's work; where that is little, the rounds' latency shows.
double estimate(const ci_step *step, const Params &p, const ci_launch_shape &shape) {
    const ci_attention_task &t = p.task;
    const double blocks = (double)ci_ceil_div(shape.grid.x, step->context->device.multiprocessors);
    const double warps = (double)ci_ceil_div(t.queries, 16) / p.query_blocks.value;
    const double chunks = (double)ci_ceil_div(t.keys, CHUNK / 2) / 2, rounds = ceil(chunks / p.key_warps);
    const double chunk = (0.08 + 0.0021 * padded_size(t)) * (t.masked ? 1.6 : 1) * (p.query_warps.value > 4 ? 1.08 : 1);
    const double work = blocks * (warps * chunks * chunk + 0.3 * (p.key_warps - 1));
    return fmax(fmax(1.5 + 0.65 * rounds + 0.65 * work, 2 + work), ci_roofline(step, 0.75, 0.4));
}

void propose(ci_step *step) {
    Params p = {ci_attention_task_of(step->node)};
    const ci_device &device = step->context->device;
    if (device.arch < 80 || !has_vector_rows(step->node) || ci_max(p.task.size, p.task.value_size) > 128)
        return ci_decline(step, "it needs sm_80, fp16, and aligned heads of up to 128 elements");
    for (int variant = 0; variant < CI_COUNT(VARIANTS); variant++) {
        const ci_launch_shape shape = arrange(p, variant);
        const bool split_helps = p.task.keys > p.key_warps / 2 * CHUNK && shape.grid.x <= 8u * device.multiprocessors;
        if (shape.shared_bytes <= device.shared_bytes && (p.key_warps == 1 || split_helps))
            ci_offer(step, variant, estimate(step, p, shape));
    }
}

cinfer_status run(ci_step *step) {
    Params p = {ci_attention_task_of(step->node)};
    const ci_launch_shape shape = arrange(p, step->variant);
    return launch(step, KERNELS[padded_size(p.task) / 32 - 1], shape, p);
}

} // namespace

extern "C" const ci_impl ci_attention_mma = {"attention_mma", CI_NATIVE, 0, propose, nullptr, run};
