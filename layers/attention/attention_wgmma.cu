// Fused attention on Hopper, in 16 bits, for heads of up to 128 elements. A persistent block takes items of up to 256
// queries of one head, 64 to a warpgroup. One more warpgroup fetches the queries, and streams keys and values through a
// ring. A head lies in panels of 64 elements. It absorbs a quantize layer after it, and the addition of a mask's two
// terms before it.
#include "attention/mask.cuh"
#include "attention/softmax.cuh"
#include "device/tensor_map.h"
#include "kernels/parts/ping_pong.cuh"
#include "kernels/parts/ring.cuh"
#include "kernels/parts/schedule.cuh"
#include "kernels/product/product.h"

#include <numeric>

namespace {

constexpr int PANEL = 64, ROW_BYTES = 2 * PANEL, MAX_GROUPS = 4, MAX_STAGES = 8;
constexpr int TILE_BYTES = 64 * ROW_BYTES; // a panel of a warpgroup's rows
constexpr int BARRIER_BYTES = 1024;

// A longer chunk of keys shares each round's fixed costs among more of them. The longest spares a round of its own for
// the few tokens, such as a class token, that follow a power of two.
constexpr struct Form {
    int size, chunk;

    __host__ __device__ constexpr int panels() const { return (size + PANEL - 1) / PANEL; }
    // As many as have registers.
    __host__ __device__ constexpr int most_groups() const { return size + chunk > 144 ? 3 : MAX_GROUPS; }
    __host__ __device__ constexpr bool takes_mask() const { return chunk % 32 == 0; }
    __host__ __device__ constexpr int chunk_bytes() const { return chunk * ROW_BYTES; } // in one panel
    __host__ __device__ constexpr int stage_bytes() const { return 2 * panels() * chunk_bytes(); }
    __host__ __device__ constexpr int bytes_before_stages(int groups) const {
        return BARRIER_BYTES + (1 + 2 * panels()) * groups * TILE_BYTES;
    }
} FORMS[] = {{64, 64}, {64, 128}, {64, 144}, {80, 64}, {96, 64}, {128, 64}};

struct Params {
    CUtensorMap query, key, value;
    ci_attention_task task;
    Divisor query_blocks, heads;
    Schedule items;
    int groups;      // warpgroups that multiply
    int short_items; // of a head: those that have a tile of 64 queries for all warpgroups but one
    int form, stages;
    bool in_turn;
    const ci_node *quantize; // or null
    Narrowing narrowing;
    Mask mask;
    MaskTerms terms;
};

#if CI_HOPPER
// A head's short items are spread evenly among its others.
struct Item {
    int batch, head, first_query, tiles;

    __device__ Item(const Params &p, uint32_t number) {
        number = p.items.tile(number);
        const uint32_t index = p.query_blocks.take_remainder(number);
        const auto tiles_before = [&](uint32_t i) { return i * p.groups - p.query_blocks.quotient(i * p.short_items); };
        first_query = 64 * tiles_before(index);
        tiles = tiles_before(index + 1) - tiles_before(index);
        head = p.heads.take_remainder(number);
        batch = number;
    }
};

// After these come a tile of results for each warpgroup, two buffers of queries, the stages (keys, then values), and
// each warp's table of a mask's terms.
struct Barriers {
    RingBarriers<MAX_STAGES> stages;
    RingBarriers<2> queries;
    uint64_t turns[MAX_GROUPS];
};

template <int I>
struct Shared {
    static constexpr int PANELS = FORMS[I].panels(), CHUNK_BYTES = FORMS[I].chunk_bytes();
    uint32_t base;
    int groups;

    __device__ uint32_t queries(int buffer, int panel) const {
        return base + BARRIER_BYTES + (1 + buffer * PANELS + panel) * groups * TILE_BYTES;
    }
    __device__ uint32_t keys(int stage, int panel) const {
        return queries(2, 0) + (2 * PANELS * stage + panel) * CHUNK_BYTES;
    }
    __device__ uint32_t values(int stage, int panel) const { return keys(stage, PANELS + panel); }
};

template <int I>
CI_DEVICE void fetch(const Params &p, const Shared<I> &shared) {
    constexpr int PANELS = FORMS[I].panels(), KEYS = FORMS[I].chunk, STAGE_BYTES = FORMS[I].stage_bytes();
    Ring ring(shared_as<Barriers>().stages, p.stages), buffers(shared_as<Barriers>().queries, 2);
    prefetch_map(p.query), prefetch_map(p.key), prefetch_map(p.value);
    Item item(p, blockIdx.x);
    wait_for_inputs();
    for (uint32_t number = blockIdx.x; number < p.items.tiles; buffers.next()) {
        const uint32_t arrived = buffers.acquire(PANELS * shared.groups * TILE_BYTES);
        for (int i = 0; i < PANELS; i++)
            load_box(shared.queries(buffers.index, i), p.query, arrived, PANEL * i, item.first_query, item.head,
                     item.batch);
        for (int first_key = 0; first_key < (int)p.task.keys; first_key += KEYS, ring.next()) {
            const uint32_t full = ring.acquire(STAGE_BYTES);
            for (int i = 0; i < PANELS; i++) {
                load_box(shared.keys(ring.index, i), p.key, full, PANEL * i, first_key, item.head, item.batch);
                load_box(shared.values(ring.index, i), p.value, full, PANEL * i, first_key, item.head, item.batch);
            }
        }
        item = Item(p, number += gridDim.x);
    }
}

// A warp's 16 rows of a panel's results pass through a swizzled tile of its own, so that each lane stores 16 bytes.
template <class T, bool NARROWED, int N>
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
    using Stored = std::conditional_t<NARROWED, char, T>;
    Stored *output = (Stored *)t.output.data + ci_heads_offset(&t.output, item.batch, item.head, first_query) + column;
#pragma unroll
    for (int row = 0; row < 16; row += 4, output += 4 * t.output.row) {
        const uint4 vector = *(const uint4 *)place(row + lane / 8, lane % 8);
        if (row < rows && NARROWED)
            *(uint2 *)output = p.narrowing.apply(vector);
        else if (row < rows)
            *(uint4 *)output = vector;
    }
    __syncwarp();
}

template <int N, int M>
CI_DEVICE float (&part(float (&sums)[M], int first))[N] {
    return *(float(*)[N])(sums + first);
}

// A warpgroup that an item has no tile for only keeps the others going.
CI_DEVICE void stand_aside(Ring &ring, const Ring &buffers, PingPong &turns, int keys, int chunk) {
    buffers.await();
    for (int first_key = 0; first_key < keys; first_key += chunk, ring.next()) {
        ring.await();
        turns.take();
        __syncwarp();
        turns.pass();
        ring.release(ring.index);
    }
    buffers.release(buffers.index);
}

template <class T, int I, bool MASKED>
CI_DEVICE void multiply(const Params &p, const Shared<I> &shared, int warp) {
    constexpr int SIZE = FORMS[I].size, KEYS = FORMS[I].chunk, NEXT_PANEL = FORMS[I].chunk_bytes() / 16;
    constexpr bool OVERLAPS =
        KEYS == 64 && SIZE != 80; // a chunk's weights and the next one's scores both have registers
    constexpr int FIRST = PANEL / 2, SECOND = (SIZE - PANEL) / 2; // a thread's sums in each panel
    Ring ring(shared_as<Barriers>().stages, p.stages), buffers(shared_as<Barriers>().queries, 2);
    const auto previous = [&] { return (ring.index ? ring.index : ring.size) - 1; };
    PingPong turns(shared_address(shared_as<Barriers>().turns), warp / 4, shared.groups, p.in_turn);
    const uint32_t terms = p.terms.line_in(shared.keys(p.stages, 0) + warp * p.terms.table_bytes());
    wait_for_inputs();
    if (p.items.early)
        release_next_kernel();
    for (uint32_t number = blockIdx.x; number < p.items.tiles; number += gridDim.x, buffers.next()) {
        const Item item(p, number);
        if (warp / 4 >= item.tiles) {
            stand_aside(ring, buffers, turns, (int)p.task.keys, KEYS);
            continue;
        }
        const int first_query = item.first_query + 16 * warp;
        if (MASKED && p.mask.form == MaskForm::TERMS)
            p.terms.fill(terms, p.mask, p.task, item.batch, item.head, first_query);
        const T *mask = p.mask.matrix<T>(item.batch, item.head);
        const uint64_t queries = swizzled_operand(shared.queries(buffers.index, 0) + warp / 4 * TILE_BYTES);
        RunningSoftmax softmax;
        float sums[SIZE / 2] = {};
        int first_key = 0;
        const auto take = [&]<int N>(Keys<N>) {
            const uint64_t keys = swizzled_operand(shared.keys(ring.index, 0)),
                           values = keys + Shared<I>::PANELS * NEXT_PANEL;
            uint32_t weights[N / 16][4];
            ring.await();
            if (!OVERLAPS)
                wgmma_wait<0>();
            // Weights may well exceed 1, and rising is a third of the softmax's work. So without a mask only a first
            // chunk rises, and one that is done again because its weights came near fp16's limit.
            float added[2];
#pragma unroll 1
            for (bool rises = first_key == 0;; rises = true) {
                float scores[N / 2];
                wgmma_fence();
#pragma unroll
                for (int k = 0; k < SIZE / 16; k++)
                    wgmma<T>(scores, queries + k / 4 * shared.groups * (TILE_BYTES / 16) + k % 4 * 2,
                             keys + k / 4 * NEXT_PANEL + k % 4 * 2, k);
                wgmma_commit();
                if (!rises)
                    turns.pass();
                wgmma_wait<0>(); // also for the last chunk's values
                pin_all(scores), pin_all(sums);
                if (!rises)
                    ring.release(previous());
                if (MASKED && p.mask.form == MaskForm::TERMS)
                    p.terms.add<T>(scores, terms, p.mask.unscale, first_key);
                else if (MASKED)
                    p.mask.add(scores, mask, p.task, first_query, first_key);
                hide_keys(scores, p.task, first_query, first_key, MASKED && p.mask.form == MaskForm::PACKED);
                if (MASKED || rises)
                    softmax.rise(scores, p.task.scale, sums);
                added[0] = added[1] = -0.f;
                softmax.weigh<T>(scores, p.task.scale, weights[0], added);
                pin_all(weights);
                if (MASKED || rises ||
                    all_threads(1 + warp / 4, 128, added[0] + added[1] < RunningSoftmax::MOST_WEIGHT))
                    break;
            }
            softmax.partial[0] += added[0], softmax.partial[1] += added[1];
            pin_all(weights), pin_all(sums);
            turns.take();
            wgmma_fence();
#pragma unroll
            for (int k = 0; k < N / 16; k++) {
                wgmma<T, true>(part<FIRST>(sums, 0), weights[k], values + k * ROW_BYTES, 1);
                if constexpr (SECOND > 0)
                    wgmma<T, true>(part<SECOND>(sums, FIRST), weights[k], values + NEXT_PANEL + k * ROW_BYTES, 1);
            }
            wgmma_commit();
            first_key += N, ring.next();
            if (KEYS > 128) // or ptxas would keep registers for the weights of every size of chunk
                wgmma_wait<0>();
        };

        buffers.await();
        while (first_key + (KEYS - 1) / 32 * 32 < (int)p.task.keys)
            take(Keys<KEYS>());
        if constexpr (KEYS > 128)
            if (first_key + 96 < (int)p.task.keys)
                take(Keys<128>());
        if constexpr (KEYS > 64) {
            if (first_key + 64 < (int)p.task.keys)
                take(Keys<96>());
            if (first_key + 32 < (int)p.task.keys)
                take(Keys<64>());
        }
        if (first_key < (int)p.task.keys)
            take(Keys<32>());
        turns.pass();
        wgmma_wait<0>();
        pin_all(sums);
        ring.release(previous()), buffers.release(buffers.index);
        const auto store_panels = [&]<bool NARROWED>() {
            store<T, NARROWED>(p, item, warp, softmax, part<FIRST>(sums, 0), 0);
            if constexpr (SECOND > 0)
                store<T, NARROWED>(p, item, warp, softmax, part<SECOND>(sums, FIRST), PANEL);
        };
        if (std::is_same_v<T, half> && p.quantize)
            store_panels.template operator()<true>();
        else
            store_panels.template operator()<false>();
    }
}
#endif

template <class T, int I, bool MASKED>
__global__ void __launch_bounds__(128 * (FORMS[I].most_groups() + 1), 1) attend(const __grid_constant__ Params p) {
#if CI_HOPPER
    const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
    const Shared<I> shared = {shared_address(shared_memory()), (int)blockDim.x / 128 - 1};
    Barriers &barriers = shared_as<Barriers>();
    Ring::init(barriers.stages, 4 * shared.groups), Ring::init(barriers.queries, 4 * shared.groups);
    if (warp < MAX_GROUPS && elected())
        barrier_init(shared_address(&barriers.turns[warp]), 4);
    barrier_init_fence();
    __syncthreads();

    if (warp < 4) {
        shrink_registers<32>();
        if (warp == 0 && elected())
            fetch(p, shared);
    } else {
        grow_registers<FORMS[I].most_groups() == 4 ? 112 : 160>();
        multiply<T, I, MASKED>(p, shared, warp - 4);
    }
#endif
}

int64_t count_tiles(const ci_attention_task &t) { return ci_ceil_div(t.queries, 64); }
int64_t count_query_blocks(const ci_attention_task &t, int groups) { return ci_ceil_div(count_tiles(t), groups); }

// A tensor map can't repeat an axis.
bool repeats(const ci_tensor &tensor) {
    for (int axis = 0; axis < 3; axis++)
        if (tensor.shape.dims[axis] > 1 && !tensor.strides[axis])
            return true;
    return false;
}

bool is_worth_trying(const Form &form, const ci_attention_task &t) {
    return form.takes_mask() ? form.chunk < t.keys + 64
                             : !t.masked && ci_ceil_div(t.keys, form.chunk) < ci_ceil_div(t.keys, form.chunk / 32 * 32);
}

// Of a form that holds the heads, or 0.
int least_size(const ci_attention_task &t) {
    for (const Form &form : FORMS)
        if (form.size >= ci_max(t.size, t.value_size))
            return form.size;
    return 0;
}

int bytes_beside_stages(const Params &p) {
    return FORMS[p.form].bytes_before_stages(p.groups) + 4 * p.groups * p.terms.table_bytes();
}

void offer_groups(ci_step *step, Params &p, const ci_attention_task &t) {
    // Microseconds on an H100: to start; and for 64 keys, in waits, and in each warpgroup's work.
    constexpr double START = 1.5, WAITS = 0.35, WORK = 0.2;
    // Factors for taking turns: by warpgroups; and for long chunks, where an item then starts so many chunks later.
    constexpr double IN_TURN[] = {1, 1, 0.98, 0.98, 1.03}, LONG_IN_TURN = 0.88, LONG_TURNS_START = 0.8;
    // Factors for a mask, by its form; and for long chunks without one. In a single round these would only crowd out
    // the neighbouring kernels.
    constexpr double MASKS[] = {1, 2, 1.3, 1.8}, LONG_UNMASKED = 0.88;
    constexpr double LONGEST = 1.05; // a factor for the keys in the longest chunks
    const ci_device &device = step->context->device;
    const Form &form = FORMS[p.form];
    for (p.groups = 1;
         p.groups <= form.most_groups() && bytes_beside_stages(p) + 2 * form.stage_bytes() <= device.shared_bytes;
         p.groups++) {
        const int64_t blocks = count_query_blocks(t, p.groups);
        if (ci_ceil_div(count_tiles(t), blocks) < p.groups) // one would never have a tile
            continue;
        const int64_t rounds = ci_ceil_div(t.batch * t.heads * blocks, device.multiprocessors);
        const double busy_groups = (double)ci_ceil_div(rounds * count_tiles(t), blocks) / rounds;
        const double start = form.chunk == 128 ? 1 : 0.5; // of an item
        const double chunks = ci_ceil_div(t.keys, 32) * (form.chunk > 128 ? LONGEST : 1) / 2 + start;
        const double kind = form.chunk > 64 && !t.masked && rounds > 1 ? LONG_UNMASKED : MASKS[(int)p.mask.form];
        const double chunk = (WAITS + WORK * busy_groups) * kind * form.size / PANEL;
        for (bool in_turn : {false, true}) {
            const double factor =
                !in_turn ? 1
                         : IN_TURN[p.groups] * (form.chunk > 64 ? LONG_IN_TURN + LONG_TURNS_START * start / chunks : 1);
            if (p.in_turn = in_turn; p.groups > in_turn)
                ci_offer_variant(step, fmax(START + rounds * chunks * chunk * factor, ci_roofline(step, 0.85, 0.6)),
                                 "warpgroups %d keys %d%s", p.groups, form.chunk, in_turn ? " in turn" : "");
        }
    }
}

void propose(ci_step *step) {
    Params &p = *(Params *)step->state;
    const ci_node *node = step->node;
    const ci_attention_task t = ci_attention_task_of(node);
    const int size = least_size(t);
    if (!step->context->device.hopper || !multiplies_16_bits(step) || !has_aligned_rows(node, 16) || !size ||
        repeats(node->inputs[0]->tensor) || repeats(node->inputs[1]->tensor) || repeats(node->inputs[2]->tensor))
        return ci_decline(step, "it needs Hopper, 16 bits, and aligned heads of up to 128 elements");
    p.quantize = ci_cover_quantize(step, step->node);
    p.mask.form = p.terms.cover(step) ? MaskForm::TERMS : Mask::form_of(node);
    for (p.form = 0; p.form < CI_COUNT(FORMS); p.form++)
        if (FORMS[p.form].size == size && is_worth_trying(FORMS[p.form], t))
            offer_groups(step, p, t);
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
    if (p.quantize)
        p.task.output.data = p.quantize->tensor.data, p.narrowing = Narrowing::to(p.quantize->tensor);
    CI_TRY(p.mask.prepare(step));
    if (p.mask.form == MaskForm::TERMS)
        p.terms.prepare();
    p.query_blocks = Divisor::of(count_query_blocks(p.task, p.groups));
    p.short_items = (int)(p.groups * p.query_blocks.value - count_tiles(p.task));
    p.heads = Divisor::of(p.task.heads);
    p.items = Schedule::of(step, p.task.batch * p.task.heads * p.query_blocks.value);
    CI_TRY(map_heads(&p.query, node, 0, 64 * p.groups));
    CI_TRY(map_heads(&p.key, node, 1, FORMS[p.form].chunk));
    return map_heads(&p.value, node, 2, FORMS[p.form].chunk);
}

// A grid that shares a factor with a head's items would give all the short ones to the same blocks.
dim3 choose_grid(const ci_step *step, const Params &p) {
    const unsigned most = p.items.persistent_grid(step).x, items = p.query_blocks.value;
    const int64_t rounds = ci_ceil_div(p.items.tiles, most);
    for (unsigned grid = most; p.short_items && grid * rounds >= p.items.tiles; grid--)
        if (std::gcd(grid, items) == 1)
            return grid;
    return most;
}

cinfer_status run(ci_step *step) {
    Params &p = *(Params *)step->state;
    const dim3 grid = choose_grid(step, p);
    const Form &form = FORMS[p.form];
    const int beside = bytes_beside_stages(p),
              room = (step->context->device.shared_bytes - beside) / form.stage_bytes();
    const int64_t chunks = ci_ceil_div(p.items.tiles, grid.x) * ci_ceil_div(p.task.keys, form.chunk);
    p.stages = (int)ci_min(ci_min(MAX_STAGES, chunks), room);
    const ci_launch_shape shape = {grid, 128 * (p.groups + 1), beside + p.stages * form.stage_bytes()};
    return with_16_bits(step->node->tensor.dtype, [&]<class T>() {
        return with_index<CI_COUNT(FORMS)>(p.form, [&]<int I>() {
            return launch(step, p.task.masked ? attend<T, I, FORMS[I].takes_mask()> : attend<T, I, false>, shape, p);
        });
    });
}

} // namespace

extern "C" const ci_impl ci_attention_wgmma = {"attention_wgmma", CI_NATIVE, sizeof(Params), propose, prepare, run};
