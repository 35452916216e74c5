// Fused attention with mma.sync, in any type. A warp takes 16 or 32 queries and a chunk of keys in each round.
// Where queries are too few to fill the device, several warps share the same ones and divide the keys.
#include "attention/mask.cuh"
#include "attention/softmax.cuh"
#include "kernels/parts/schedule.cuh"
#include "kernels/parts/word_copy.cuh"

namespace {

constexpr int MAX_WARPS = 8;

constexpr struct Variant {
    int tiles, query_warps, key_warps; // of a warp; the most that a block may have; those that divide the keys
} VARIANTS[] = {{2, 8, 1}, {2, 4, 1}, {1, 8, 1}, {1, 4, 1}, {1, 4, 2}, {1, 2, 2}, {1, 2, 4}, {1, 1, 4}};

struct Params {
    ci_attention_task task;
    Mask mask;
    Variant variant;
    bool by_words; // rows lie on 4 bytes, but not on 16
    Schedule schedule;
    Divisor query_blocks, heads, query_warps;
    int key_warps, stages; // with two, the next round's keys and values travel during this one
};

// Shared memory has the queries, and then the stages: keys, then values. Its rows are padded by 16 bytes, against bank
// conflicts.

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
    int count, words; // rows; and a row's words

    __device__ RowCopy(uint32_t tile, const ci_heads &h, int batch, int head, int64_t rows, int columns,
                       bool by_words) {
        const int row = threadIdx.x / LANES, column = threadIdx.x % LANES * (by_words ? 4 : 16) / sizeof(T);
        words = columns * sizeof(T) / 4;
        from = (const T *)h.data + ci_heads_offset(&h, batch, head, row) + column;
        stride = h.row;
        to = tile + row * PITCH + sizeof(T) * column;
        count = column < columns ? (int)rows : 0;
    }

    // Without asynchronous copies, the next rows can at least be on their way to L2.
    __device__ void announce(int first, int rows) const {
        const int step = blockDim.x / LANES;
        for (int row = threadIdx.x / LANES; CI_ARCH < 80 && threadIdx.x % 8 == 0 && row < min(rows, count - first);
             row += step)
            prefetch_line(from + (first + row - threadIdx.x / LANES) * stride);
    }

    // Rows and columns beyond the matrix become zeros. Matrices of as many rows share one loop.
    template <class... Copies>
    static __device__ __forceinline__ void start(int first, int rows, int stage_offset, bool by_words,
                                                 Copies... copies) {
        const int step = blockDim.x / LANES;
        ((copies.from += first * copies.stride), ...);
        const auto for_rows = [&](auto copy) {
#pragma unroll 1
            for (int row = threadIdx.x / LANES; row < rows; row += step, stage_offset += step * PITCH)
                ((copy(copies, copies.to + stage_offset, first + row < copies.count),
                  copies.from += step * copies.stride),
                 ...);
        };
        if (by_words)
            for_rows([](const RowCopy &c, uint32_t target, bool exists) {
#pragma unroll
                for (int word = 0; word < BYTES / 4; word += LANES)
                    if (const int own = word + threadIdx.x % LANES; own < BYTES / 4)
                        copy_word_async_if(target + 4 * word, (const uint32_t *)c.from + word, exists && own < c.words);
            });
        else if (threadIdx.x % LANES * 16 < BYTES)
            for_rows([](const RowCopy &c, uint32_t target, bool exists) { copy_async_if(target, c.from, exists); });
    }
};

template <int N>
CI_DEVICE float (&four(float (&values)[N], int index))[4] {
    return *(float(*)[4])(values + 4 * index);
}

// Adds one mma's depth of values. Floats can't be loaded transposed, and mma wants its keys in another order than it
// gave the scores; but any order will do that the weights and the values share.
template <class T, int SIZE, int M>
CI_DEVICE void add_values(float (&sums)[M][SIZE / 2], const Words<T, CHUNK / 2> (&weights)[M], int k, uint32_t rows) {
    constexpr int PITCH = RowCopy<T, SIZE>::PITCH;
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int n = 0; n < SIZE / 16; n++) {
        uint32_t b[4];
        if constexpr (Element<T>::PAIRED)
            load_matrices_transposed(b, rows + lane % 16 * PITCH + lane / 16 * 16 + 32 * n);
        else
            for (int i = 0; i < 4; i++)
                b[i] =
                    at_address<uint32_t>(rows + (lane % 4 * 2 + i % 2) * PITCH + (16 * n + i / 2 * 8 + lane / 4) * 4);
#pragma unroll
        for (int m = 0; m < M; m++) {
            const uint32_t *own = weights[m] + 4 * k, reordered[] = {own[0], own[2], own[1], own[3]};
            const Operand<T, 4> a(Element<T>::PAIRED ? own : reordered);
            multiply_add(four(sums[m], 2 * n), a, Operand<T, 2>(b));
            multiply_add(four(sums[m], 2 * n + 1), a, Operand<T, 2>(b + 2));
        }
    }
}

// Stores as much of a piece as lies within its row.
template <class T>
CI_DEVICE void store_piece(const ci_attention_task &t, T *row, int column, const Vector<uint32_t, 4> &piece) {
    const int words = ((int)t.value_size - column) * (int)sizeof(T) / 4;
    if (words >= 4)
        *(Vector<uint32_t, 4> *)(row + column) = piece;
    else
#pragma unroll
        for (int i = 0; i < 3; i++)
            if (i < words)
                ((uint32_t *)(row + column))[i] = piece.at[i];
}

// A warp that took all the keys passes 16 rows of results through the place of their queries, and stores whole pieces.
template <class T, int SIZE>
CI_DEVICE void store_alone(const ci_attention_task &t, const RunningSoftmax &softmax, const float (&sums)[SIZE / 2],
                           uint32_t rows, T *output, int queries) {
    constexpr int PITCH = RowCopy<T, SIZE>::PITCH, PIECES = SIZE / Element<T>::LANES;
    const int lane = threadIdx.x % 32;
    const float inverse[] = {inverse_of_total(softmax.total(0)), inverse_of_total(softmax.total(1))};
    __syncwarp();
#pragma unroll
    for (int i = 0; i < SIZE / 4; i++) {
        Vector<uint32_t, sizeof(T) / 2> pair;
        pack_words<T, 2>(pair.at, [&](int j) { return sums[2 * i + j] * inverse[i % 2]; });
        at_address<decltype(pair)>(rows + (lane / 4 + i % 2 * 8) * PITCH + (i / 2 * 8 + lane % 4 * 2) * sizeof(T)) =
            pair;
    }
    __syncwarp();
#pragma unroll
    for (int i = 0; i < PIECES / 2; i++) {
        const int row = (32 * i + lane) / PIECES, piece = (32 * i + lane) % PIECES;
        if (row < queries)
            store_piece(t, output + row * t.output.row, piece * Element<T>::LANES,
                        Vector<uint32_t, 4>(at_address<Vector<uint32_t, 4>>(rows + row * PITCH + 16 * piece)));
    }
}

// Merges the results of the warps that share queries, through shared memory, and stores them.
template <class T, int SIZE>
CI_DEVICE void merge_and_store(const Params &p, const RunningSoftmax &softmax, const float (&sums)[SIZE / 2], T *output,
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
        store_piece(p.task, output + row * p.task.output.row, column, packed);
    }
}

// A warp has M tiles of 16 queries; more than one only if it takes all the keys.
template <class T, int SIZE, int M>
__global__ void __launch_bounds__(32 * MAX_WARPS, M *SIZE * sizeof(T) <= 128 ? 2 : 1)
    attend(const __grid_constant__ Params p) {
    if (!Element<T>::MULTIPLIED)
        return;
    constexpr int PITCH = RowCopy<T, SIZE>::PITCH, DEPTH = 32 / sizeof(T); // the latter of one mma
    constexpr int TOGETHER = SIZE > 32 ? M : 1; // tiles whose queries and scores are in registers at once
    const ci_attention_task &t = p.task;
    const int lane = threadIdx.x % 32, rows = 16 * M * p.query_warps.value, round = CHUNK * p.key_warps;
    uint32_t batch = p.schedule.tile(blockIdx.x), key_warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
    const int block_query = p.query_blocks.take_remainder(batch) * rows, head = p.heads.take_remainder(batch);
    const int warp_row = 16 * M * p.query_warps.take_remainder(key_warp), first_query = block_query + warp_row;
    const int keys = t.causal ? min((int)t.keys, block_query + rows) : (int)t.keys;

    const uint32_t query_tile = shared_address(shared_memory()), key_tile = query_tile + rows * PITCH,
                   value_tile = key_tile + round * PITCH;
    const RowCopy<T, SIZE> query_copy(query_tile, t.query, batch, head, t.queries, (int)t.size, p.by_words),
        key_copy(key_tile, t.key, batch, head, keys, (int)t.size, p.by_words),
        value_copy(value_tile, t.value, batch, head, keys, (int)t.value_size, p.by_words);
    const auto fetch = [&](int first, int stage) {
        const int count = min(round, (keys - first + CHUNK / 2 - 1) & -(CHUNK / 2));
        RowCopy<T, SIZE>::start(first, count, stage, p.by_words, key_copy, value_copy);
        copy_commit();
    };
    const uint32_t key_rows = key_tile + (key_warp * CHUNK + lane % 8 + lane / 16 * 8) * PITCH + lane / 8 % 2 * 16;
    const uint32_t value_rows = value_tile + key_warp * CHUNK * PITCH;
    T *output = (T *)t.output.data + ci_heads_offset(&t.output, batch, head, block_query);
    const T *mask = p.mask.matrix<T>(batch, head);
    pin(output);

    wait_for_inputs();
    release_next_kernel();
    key_copy.announce(0, 2 * round), value_copy.announce(0, 2 * round);
    RowCopy<T, SIZE>::start(block_query, rows, 0, p.by_words, query_copy);
    fetch(0, 0);
    copy_wait<0>();
    __syncthreads();
    uint32_t query[M][SIZE / DEPTH][4];
    const auto load_queries = [&](int tile) {
#pragma unroll
        for (int i = 0; i < TOGETHER * SIZE / DEPTH; i++) {
            const int m = tile + i % TOGETHER, k = i / TOGETHER;
            load_matrices(query[m][k], query_tile + (warp_row + m * 16 + lane % 16) * PITCH + lane / 16 * 16 + k * 32);
        }
    };
    if (TOGETHER == M)
        load_queries(0);

    RunningSoftmax softmax[M];
    float sums[M][SIZE / 2] = {};
    for (int first = 0, stage = 0;;) { // `stage` is an offset
        const int first_key = first + key_warp * CHUNK, mine = first_query < t.queries ? keys - first_key : 0;
        const auto take = [&]<int N>(Keys<N>) {
            Words<T, CHUNK / 2> weights[M];
#pragma unroll
            for (int tile = 0; tile < M; tile += TOGETHER) {
                if (TOGETHER < M)
                    load_queries(tile);
                float scores[TOGETHER][N / 2] = {};
#pragma unroll
                for (int k = 0; k < SIZE / DEPTH; k++)
#pragma unroll
                    for (int n = 0; n < N / 16; n++) {
                        uint32_t b[4];
                        load_matrices(b, key_rows + stage + 16 * n * PITCH + 32 * k);
#pragma unroll
                        for (int i = 0; i < 2 * TOGETHER; i++)
                            multiply_add(four(scores[i / 2], 2 * n + i % 2), Operand<T, 4>(query[tile + i / 2][k]),
                                         Operand<T, 2>(b + i % 2 * 2));
                    }
#pragma unroll
                for (int i = 0, m = tile; i < TOGETHER; i++, m++) {
                    p.mask.add(scores[i], mask, t, first_query + 16 * m, first_key);
                    hide_keys(scores[i], t, first_query + 16 * m, first_key, p.mask.form == MaskForm::PACKED);
                }
                // As in attention_wgmma.cu, a later chunk rises only if it must.
                float added[TOGETHER][2];
#pragma unroll 1
                for (bool rises = first_key < round || t.masked;; rises = true) {
                    float most = 0;
                    if (rises)
#pragma unroll
                        for (int i = 0; i < TOGETHER; i++)
                            softmax[tile + i].rise(scores[i], t.scale, sums[tile + i]);
#pragma unroll
                    for (int i = 0; i < TOGETHER; i++) {
                        added[i][0] = added[i][1] = -0.f;
                        softmax[tile + i].template weigh<T>(scores[i], t.scale, weights[tile + i], added[i]);
                        most += added[i][0] + added[i][1];
                    }
                    if (rises || __all_sync(~0u, most < RunningSoftmax::MOST_WEIGHT))
                        break;
                }
#pragma unroll
                for (int i = 0; i < 2 * TOGETHER; i++)
                    softmax[tile + i / 2].partial[i % 2] += added[i / 2][i % 2];
            }
#pragma unroll
            for (int k = 0; k < N / DEPTH; k++)
                add_values<T, SIZE>(sums, weights, k, value_rows + stage + DEPTH * k * PITCH);
        };

        first += round;
        key_copy.announce(first + round, round), value_copy.announce(first + round, round);
        if (first < keys && p.stages > 1)
            fetch(first, 2 * round * PITCH - stage);
        if (mine > CHUNK / 2)
            take(Keys<CHUNK>());
        else if (mine > (Element<T>::PAIRED ? CHUNK / 4 : 0))
            take(Keys<CHUNK / 2>());
        else if (Element<T>::PAIRED && mine > 0)
            take(Keys<CHUNK / 4>());
        if (first >= keys)
            break;
        if (p.stages > 1) {
            stage = 2 * round * PITCH - stage;
        } else {
            __syncthreads();
            fetch(first, 0);
        }
        copy_wait<0>();
        __syncthreads();
    }

    if (M == 1 && p.key_warps > 1)
        return merge_and_store<T, SIZE>(p, softmax[0], sums[0], output, min(rows, (int)t.queries - block_query));
#pragma unroll
    for (int row = warp_row, m = 0; m < M; m++, row += 16)
        store_alone<T, SIZE>(t, softmax[m], sums[m], query_tile + row * PITCH, output + row * t.output.row,
                             (int)t.queries - block_query - row);
}

constexpr int SIZES[] = {32, 64, 80, 128};

constexpr bool has_room_for_two(int size, int element_bytes) { return element_bytes == 2 && size <= 80; }

int size_index(const ci_attention_task &t) {
    int index = 0;
    while (SIZES[index] < ci_max(t.size, t.value_size))
        index++;
    return index;
}

// Spreads the queries evenly over the fewest blocks.
ci_launch_shape arrange(const ci_step *step, Params &p) {
    const Variant &v = p.variant;
    const ci_attention_task &t = p.task;
    const ci_device &device = step->context->device;
    const int64_t warps = ci_ceil_div(t.queries, 16 * v.tiles), blocks = ci_ceil_div(warps, v.query_warps);
    const int query_warps = (int)ci_ceil_div(warps, blocks), size = SIZES[size_index(t)];
    const int pitch = size * (int)ci_dtype_size(step->node->tensor.dtype) + 16, rows = 16 * v.tiles * query_warps;
    const auto operand_bytes = [&](int stages) { return (rows + stages * 2 * CHUNK * v.key_warps) * pitch; };
    p.query_blocks = Divisor::of(blocks);
    p.heads = Divisor::of(t.heads);
    p.query_warps = Divisor::of(query_warps);
    p.key_warps = v.key_warps;
    p.stages =
        device.arch >= 80 && t.keys > CHUNK * v.key_warps && operand_bytes(2) <= ci_min(device.shared_bytes, 113 << 10)
            ? 2
            : 1;
    const int merged_bytes = v.key_warps > 1 ? rows * v.key_warps * 4 * (size + 8) : 0;
    return {dim3((unsigned)(t.batch * t.heads * blocks)), 32 * query_warps * p.key_warps,
            (int)ci_max(operand_bytes(p.stages), merged_bytes)};
}

// The busiest multiprocessor's work; where that is little, the rounds' latency shows.
double estimate(const ci_step *step, const Params &p, const ci_launch_shape &shape) {
    constexpr double SOFTMAX = 0.08,
                     PRODUCTS =
                         0.0021; // microseconds for a warp's chunk on an H100; the latter for each element of a head
    constexpr double MASKS[] = {1, 1.6, 1.15}; // factors, by form
    const ci_attention_task &t = p.task;
    const ci_device &device = step->context->device;
    const int passes = step->node->precision == CI_FP32 ? 6 : step->node->precision == CI_TF32 ? 2 : 1;
    const double blocks = (double)ci_ceil_div(shape.grid.x, device.multiprocessors);
    const double warps = (double)ci_ceil_div(t.queries, 16) / p.query_blocks.value;
    const double chunks = (double)ci_ceil_div(t.keys, CHUNK / 2) / 2, rounds = ceil(chunks / p.key_warps);
    const double chunk =
        (SOFTMAX * ci_clock_slowness(&device) + PRODUCTS * passes * SIZES[size_index(t)] * ci_mma_slowness(&device)) *
        MASKS[(int)p.mask.form] * (p.query_warps.value > 4 ? 1.08 : 1);
    const double work = blocks * (warps * chunks * chunk + 0.3 * (p.key_warps - 1));
    return fmax(fmax(1.5 + 0.65 * rounds + 0.65 * work, 2 + work), ci_roofline(step, 0.75, INFINITY));
}

void propose(ci_step *step) {
    Params &p = *(Params *)step->state;
    p = {ci_attention_task_of(step->node), {Mask::form_of(step->node)}};
    p.by_words = !has_aligned_rows(step->node, 16);
    const ci_device &device = step->context->device;
    if ((device.arch < 80 && !multiplies_16_bits(step)) || !has_aligned_rows(step->node, 4) ||
        ci_max(p.task.size, p.task.value_size) > 128)
        return ci_decline(step, "it needs tensor cores for the type, and aligned heads of up to 128 elements");
    for (const Variant &variant : VARIANTS) {
        p.variant = variant;
        const ci_launch_shape shape = arrange(step, p);
        const bool split_helps = p.task.keys > p.key_warps / 2 * CHUNK && shape.grid.x <= 8u * device.multiprocessors;
        // Two tiles read the keys half as often, but leave few warps to hide the start of a short block.
        const bool streams =
            shape.grid.x > 2u * device.multiprocessors && (device.arch < 80 || p.task.keys > 4 * CHUNK);
        if (shape.shared_bytes <= device.shared_bytes && (p.key_warps == 1 || split_helps) &&
            (variant.tiles == 1 ||
             (p.task.queries > 16 &&
              has_room_for_two(SIZES[size_index(p.task)], (int)ci_dtype_size(step->node->tensor.dtype)))))
            ci_offer_variant(step, estimate(step, p, shape) * (variant.tiles > 1 && streams ? 0.85 : 1),
                             "%d warps of %d split %d", variant.query_warps, 16 * variant.tiles, variant.key_warps);
    }
}

cinfer_status prepare(ci_step *step) {
    Params &p = *(Params *)step->state;
    p.task = ci_attention_task_of(step->node);
    return p.mask.prepare(step);
}

cinfer_status run(ci_step *step) {
    Params &p = *(Params *)step->state;
    const ci_launch_shape shape = arrange(step, p);
    p.schedule = Schedule::of(step, shape.grid.x);
    return with_type<half, bfloat, tfloat, split_float>(step->node->precision, [&]<class T>() {
        return with_index<CI_COUNT(SIZES)>(size_index(p.task), [&]<int I>() {
            constexpr int MOST = has_room_for_two(SIZES[I], sizeof(T)) ? 2 : 1;
            return launch(step, p.variant.tiles > 1 ? attend<T, SIZES[I], MOST> : attend<T, SIZES[I], 1>, shape, p);
        });
    });
}

} // namespace

extern "C" const ci_impl ci_attention_mma = {"attention_mma", CI_NATIVE, sizeof(Params), propose, prepare, run};
