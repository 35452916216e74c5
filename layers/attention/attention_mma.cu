// Fused attention with mma.sync, in any type. A warp takes 16 queries and a chunk of keys in each round.
// Where queries are too few to fill the device, several warps share the same ones and divide the keys.
#include "attention/softmax.cuh"

namespace {

constexpr int MAX_WARPS = 8;

struct Params {
    ci_attention_task task;
    Divisor query_blocks, heads, query_warps;
    int key_warps;
};

// Rows in shared memory are padded by 16 bytes, against bank conflicts.
constexpr int shared_bytes(int size, int element_bytes, int query_warps, int key_warps) {
    const int operands = (16 * query_warps + 2 * CHUNK * key_warps) * (size * element_bytes + 16),
              results = 16 * query_warps * key_warps * 4 * (size + 8);
    return operands > results ? operands : results;
}

// One thread's part in copying rows of a matrix to shared memory.
template <class T, int SIZE>
struct RowCopy {
    static constexpr int BYTES = SIZE * sizeof(T),
                         LANES = BYTES <= 64    ? 4
                                 : BYTES <= 128 ? 8
                                 : BYTES <= 256 ? 16
                                                : 32,
                         PITCH = BYTES + 16;
    const T *from;
    int64_t stride;
    uint32_t to;
    int count;

    __device__ RowCopy(uint32_t tile, const ci_heads &h, int batch, int head, int64_t rows, int64_t columns) {
        const int row = threadIdx.x / LANES, column = threadIdx.x % LANES * Element<T>::LANES;
        from = (const T *)h.data + ci_heads_offset(&h, batch, head, row) + column;
        stride = h.row;
        to = tile + row * PITCH + sizeof(T) * column;
        count = column < columns ? (int)rows : 0;
    }

    // Rows and columns beyond the matrix become zeros.
    __device__ void start(int first, int rows) const {
        const int step = blockDim.x / LANES;
        const T *source = from + first * stride;
        uint32_t target = to;
        if (threadIdx.x % LANES * 16 < BYTES)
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

// Adds one mma's depth of values. Floats can't be loaded transposed, and mma wants its keys in another order than it
// gave the scores; but any order will do that the weights and the values share.
template <class T, int SIZE>
CI_DEVICE void add_values(float (&sums)[SIZE / 2], const uint32_t *weights, uint32_t rows) {
    constexpr int PITCH = RowCopy<T, SIZE>::PITCH;
    const int lane = threadIdx.x % 32;
    const uint32_t reordered[] = {weights[0], weights[2], weights[1], weights[3]};
    const Operand<T, 4> a(Element<T>::PAIRED ? weights : reordered);
#pragma unroll
    for (int n = 0; n < SIZE / 16; n++) {
        uint32_t b[4];
        if constexpr (Element<T>::PAIRED)
            load_matrices_transposed(b, rows + lane % 16 * PITCH + lane / 16 * 16 + 32 * n);
        else
            for (int i = 0; i < 4; i++)
                b[i] =
                    at_address<uint32_t>(rows + (lane % 4 * 2 + i % 2) * PITCH + (16 * n + i / 2 * 8 + lane / 4) * 4);
        multiply_add(four(sums, 2 * n), a, Operand<T, 2>(b));
        multiply_add(four(sums, 2 * n + 1), a, Operand<T, 2>(b + 2));
    }
}

// Merges the results of the warps that share queries, through shared memory, and stores them.
template <class T, int SIZE>
CI_DEVICE void finish(const Params &p, const RunningSoftmax &softmax, const float (&sums)[SIZE / 2], T *output,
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
    constexpr int N = Element<T>::LANES;
    for (int i = threadIdx.x; i < queries * (SIZE / N); i += blockDim.x) {
        const int row = i / (SIZE / N), column = i % (SIZE / N) * N;
        const float *first = results + row * PITCH;
        float largest = -FLT_MAX, total = 0, merged[N] = {};
#pragma unroll
        for (int part = 0; part < 4; part++)
            if (part < p.key_warps)
                largest = fmaxf(largest, first[part * rows * PITCH + SIZE]);
#pragma unroll
        for (int part = 0; part < 4; part++)
            if (part < p.key_warps) {
                const float *from = first + part * rows * PITCH, fade = fast_exp2(from[SIZE] - largest);
                const Vector<float, 4> *values = (const Vector<float, 4> *)(from + column),
                                       pair[] = {values[0], values[N / 4 - 1]};
                total += fade * from[SIZE + 1];
#pragma unroll
                for (int j = 0; j < N; j++)
                    merged[j] += fade * pair[j / 4].at[j % 4];
            }
        const float inverse = inverse_of_total(total);
        Vector<uint32_t, 4> packed;
        pack_words<T, N>(packed.at, [&](int j) { return merged[j] * inverse; });
        if (column < p.task.value_size)
            *(Vector<uint32_t, 4> *)(output + row * p.task.output.row + column) = packed;
    }
}

template <class T, int SIZE>
__global__ void __launch_bounds__(32 * MAX_WARPS, SIZE * sizeof(T) <= 128 ? 2 : 1)
    attend(const __grid_constant__ Params p) {
    if (!Element<T>::MULTIPLIED)
        return;
    constexpr int PITCH = RowCopy<T, SIZE>::PITCH, DEPTH = 32 / sizeof(T); // the latter of one mma
    const ci_attention_task &t = p.task;
    const int lane = threadIdx.x % 32, rows = 16 * p.query_warps.value, round = CHUNK * p.key_warps;
    uint32_t batch = blockIdx.x, key_warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
    const int block_query = p.query_blocks.take_remainder(batch) * rows, head = p.heads.take_remainder(batch);
    const int warp_row = 16 * p.query_warps.take_remainder(key_warp), first_query = block_query + warp_row;
    const int keys = t.causal ? min((int)t.keys, block_query + rows) : (int)t.keys;

    const uint32_t query_tile = shared_address(shared_memory()), key_tile = query_tile + rows * PITCH,
                   value_tile = key_tile + round * PITCH;
    const RowCopy<T, SIZE> query_copy(query_tile, t.query, batch, head, t.queries, t.size),
        key_copy(key_tile, t.key, batch, head, keys, t.size),
        value_copy(value_tile, t.value, batch, head, keys, t.value_size);
    const auto fetch = [&](const RowCopy<T, SIZE> &copy, int first) {
        copy.start(first, min(round, (keys - first + CHUNK / 2 - 1) & -(CHUNK / 2)));
        copy_commit();
    };
    const uint32_t key_rows = key_tile + (key_warp * CHUNK + lane % 8 + lane / 16 * 8) * PITCH + lane / 8 % 2 * 16;
    const uint32_t value_rows = value_tile + key_warp * CHUNK * PITCH;
    T *output = (T *)t.output.data + ci_heads_offset(&t.output, batch, head, block_query);
    pin(output);

    wait_for_inputs();
    release_next_kernel();
    query_copy.start(block_query, rows);
    fetch(key_copy, 0);
    fetch(value_copy, 0);
    copy_wait<1>();
    __syncthreads();
    uint32_t query[SIZE / DEPTH][4];
#pragma unroll
    for (int k = 0; k < SIZE / DEPTH; k++)
        load_matrices(query[k], query_tile + (warp_row + lane % 16) * PITCH + lane / 16 * 16 + 32 * k);

    // Values arrive while scores are computed, and the next keys while values are summed.
    RunningSoftmax softmax;
    float sums[SIZE / 2] = {};
    for (int first = 0;;) {
        const int first_key = first + key_warp * CHUNK, mine = first_query < t.queries ? keys - first_key : 0;
        Words<T, CHUNK / 2> weights;
        const auto score = [&]<int N>(Keys<N>) {
            float scores[N / 2] = {};
#pragma unroll
            for (int k = 0; k < SIZE / DEPTH; k++)
#pragma unroll
                for (int n = 0; n < N / 16; n++) {
                    uint32_t b[4];
                    load_matrices(b, key_rows + 16 * n * PITCH + 32 * k);
                    multiply_add(four(scores, 2 * n), Operand<T, 4>(query[k]), Operand<T, 2>(b));
                    multiply_add(four(scores, 2 * n + 1), Operand<T, 4>(query[k]), Operand<T, 2>(b + 2));
                }
            mask_scores<T>(scores, t, batch, head, first_query, first_key);
            softmax.weigh<T>(scores, t.scale, weights, sums);
        };
        const auto sum = [&](int from_key) {
#pragma unroll
            for (int k = from_key / DEPTH; k < (from_key + CHUNK / 2) / DEPTH; k++)
                add_values<T, SIZE>(sums, weights + 4 * k, value_rows + DEPTH * k * PITCH);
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
    finish<T, SIZE>(p, softmax, sums, output, min(rows, (int)t.queries - block_query));
}

constexpr int SIZES[] = {32, 64, 80, 96, 128};
constexpr struct Variant {
    int query_warps, key_warps; // the first is the most that a block may have
} VARIANTS[] = {{8, 1}, {4, 1}, {4, 2}, {2, 2}, {2, 4}, {1, 4}};

int size_index(const ci_attention_task &t) {
    int index = 0;
    while (SIZES[index] < ci_max(t.size, t.value_size))
        index++;
    return index;
}

// Spreads the queries evenly over the fewest blocks.
ci_launch_shape arrange(const ci_step *step, Params &p, const Variant &variant) {
    const ci_attention_task &t = p.task;
    const int64_t tiles = ci_ceil_div(t.queries, 16), blocks = ci_ceil_div(tiles, variant.query_warps);
    const int query_warps = (int)ci_ceil_div(tiles, blocks);
    p.query_blocks = Divisor::of(blocks);
    p.heads = Divisor::of(t.heads);
    p.query_warps = Divisor::of(query_warps);
    p.key_warps = variant.key_warps;
    return {dim3((unsigned)(t.batch * t.heads * blocks)), 32 * query_warps * p.key_warps,
            shared_bytes(SIZES[size_index(t)], (int)ci_dtype_size(step->node->tensor.dtype), query_warps, p.key_warps),
            0};
}

// The busiest multiprocessor's work; where that is little, the rounds' latency shows.
double estimate(const ci_step *step, const Params &p, const ci_launch_shape &shape) {
    constexpr double SOFTMAX = 0.08,
                     PRODUCTS =
                         0.0021; // microseconds for a warp's chunk on an H100; the latter for each element of a head
    const ci_attention_task &t = p.task;
    const ci_device &device = step->context->device;
    const int passes = step->node->precision == CI_FP32 ? 6 : step->node->precision == CI_TF32 ? 2 : 1;
    const double blocks = (double)ci_ceil_div(shape.grid.x, device.multiprocessors);
    const double warps = (double)ci_ceil_div(t.queries, 16) / p.query_blocks.value;
    const double chunks = (double)ci_ceil_div(t.keys, CHUNK / 2) / 2, rounds = ceil(chunks / p.key_warps);
    const double chunk =
        (SOFTMAX * ci_clock_slowness(&device) + PRODUCTS * passes * SIZES[size_index(t)] * ci_mma_slowness(&device)) *
        (t.masked ? 1.6 : 1) * (p.query_warps.value > 4 ? 1.08 : 1);
    const double work = blocks * (warps * chunks * chunk + 0.3 * (p.key_warps - 1));
    return fmax(fmax(1.5 + 0.65 * rounds + 0.65 * work, 2 + work), ci_roofline(step, 0.75, INFINITY));
}

void propose(ci_step *step) {
    Params p = {ci_attention_task_of(step->node)};
    const ci_device &device = step->context->device;
    if ((device.arch < 80 && !multiplies_16_bits(step)) || !has_vector_rows(step->node) ||
        ci_max(p.task.size, p.task.value_size) > 128)
        return ci_decline(step, "it needs tensor cores for the type, and aligned heads of up to 128 elements");
    for (const Variant &variant : VARIANTS) {
        const ci_launch_shape shape = arrange(step, p, *(Variant *)step->state = variant);
        const bool split_helps = p.task.keys > p.key_warps / 2 * CHUNK && shape.grid.x <= 8u * device.multiprocessors;
        if (shape.shared_bytes <= device.shared_bytes && (p.key_warps == 1 || split_helps))
            ci_offer_variant(step, estimate(step, p, shape), "warps %d split %d", variant.query_warps,
                             variant.key_warps);
    }
}

cinfer_status run(ci_step *step) {
    Params p = {ci_attention_task_of(step->node)};
    const ci_launch_shape shape = arrange(step, p, *(Variant *)step->state);
    return with_type<half, bfloat, tfloat, split_float>(step->node->precision, [&]<class T>() {
        return with_index<CI_COUNT(SIZES)>(size_index(p.task),
                                           [&]<int I>() { return launch(step, attend<T, SIZES[I]>, shape, p); });
    });
}

} // namespace

extern "C" const ci_impl ci_attention_mma = {"attention_mma", CI_NATIVE, sizeof(Variant), propose, nullptr, run};
