// The best few of many floats. A block holds a chunk of a line in registers, as keys of 32 bits. Histograms of their
// leading digits narrow down the k-th key until few more than k reach it, and only those survivors are ranked. A line
// of several chunks takes another round, over the best of each.
#include "common/walk.cuh"
#include "top_k/top_k.h"

namespace {

constexpr int THREADS = CI_MOST_SELECTED, WARPS = THREADS / 32, HELD = 32, GROUP = 4;
constexpr int CHUNK_BITS = 15, CHUNK = 1 << CHUNK_BITS, DIGIT_BITS = 12;
constexpr uint32_t SIGN = 1u << 31;
static_assert(CHUNK == THREADS * HELD && 1 << DIGIT_BITS == 4 * THREADS);

struct Params {
    ci_ranking job;
    Walk<2> lines;
    uint32_t infinity, nan_key; // a float of 16 bits lies in the upper half of a word
    int spare_bits;             // below it
    int most_survivors;
    int count, width, chunks; // a round reads `count` candidates of each line in chunks of `width`
    const ci_candidate *from; // null in the first round, which reads the input
    ci_candidate *to;         // null in the last, which writes the output
};

struct Shared {
    uint4 bins[THREADS]; // four for each thread
    uint32_t warp_totals[WARPS];
    uint32_t bin, above, within; // where the wanted key is, and the keys in higher bins and in that one
    uint32_t survivor_count;
    uint64_t survivors[THREADS], runs[THREADS];
};

// The better element has the larger key, and none has a leading digit of 0.
CI_DEVICE uint32_t key_of(const Params &p, uint32_t bits) {
    const uint32_t key = (bits & ~SIGN) > p.infinity ? p.nan_key : bits & SIGN ? -bits : bits | SIGN;
    return key * (p.job.smallest ? -1 : 1);
}

// Calls use(read, convert), where convert(read(i)) is the key at place i of the chunk.
template <class Use>
CI_DEVICE void with_reader(const Params &p, int64_t start, Use use) {
    const int stride = (int)p.job.input_stride;
    if (p.from)
        use([&](int i) { return (uint32_t)p.from[start + i].key; }, [](uint32_t key) { return key; });
    else if (const uint16_t *halves = (const uint16_t *)p.job.input.data + start; p.spare_bits)
        use([&](int i) { return halves[i * stride]; }, [&](uint32_t bits) { return key_of(p, bits << 16); });
    else
        use([&](int i) { return ((const uint32_t *)p.job.input.data + start)[i * stride]; },
            [&](uint32_t bits) { return key_of(p, bits); });
}

// Calls visit(j, place in the chunk) for a thread's keys. The last group may reach past `count`.
template <class Visit>
CI_DEVICE void for_held(int count, Visit visit) {
#pragma unroll
    for (int group = 0; group < HELD; group += GROUP)
        if (group * THREADS < count)
#pragma unroll
            for (int j = group; j < group + GROUP; j++)
                visit(j, j * THREADS + (int)threadIdx.x);
}

// The sum over this lane and the higher ones.
CI_DEVICE uint32_t sum_from_lane(uint32_t x) {
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
        const uint32_t other = __shfl_down_sync(~0u, x, distance);
        x += threadIdx.x % 32 + distance < 32 ? other : 0;
    }
    return x;
}

// Finds the bin of the wanted-th largest key, and clears the histogram.
CI_DEVICE void find_bin(Shared &s, uint32_t wanted) {
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    __syncthreads();
    const auto bins = bits_as<Vector<uint32_t, 4>>(s.bins[threadIdx.x]);
    s.bins[threadIdx.x] = {};
    const uint32_t own = bins.at[0] + bins.at[1] + bins.at[2] + bins.at[3], in_warp = sum_from_lane(own);
    if (!lane)
        s.warp_totals[warp] = in_warp;
    __syncthreads();
    uint32_t above = in_warp - own + __shfl_sync(~0u, sum_from_lane(lane > warp ? s.warp_totals[lane] : 0), 0);
#pragma unroll
    for (int i = 3; i >= 0; above += bins.at[i--])
        if (above < wanted && wanted <= above + bins.at[i])
            s.bin = 4 * threadIdx.x + i, s.above = above, s.within = bins.at[i];
    __syncthreads();
}

// Gives a bit for each of a thread's keys that survives. It spoils the keys.
CI_DEVICE uint32_t select(const Params &p, Shared &s, uint32_t (&keys)[HELD], int count) {
    // The k-th key is the wanted-th of those from `low` on that differ from it only in the last `bits`.
    uint32_t low = 0, wanted = p.job.k;
#pragma unroll 1
    for (int bits = 32, spare_bits = p.spare_bits;;) {
        const int shift = max(bits - DIGIT_BITS, spare_bits);
        const uint32_t bins = 1 << (bits - shift);
        for_held(count, [&](int j, int) {
            if (const uint32_t digit = (keys[j] - low) >> shift; digit < bins)
                atomicAdd((uint32_t *)s.bins + digit, 1);
        });
        find_bin(s, wanted);
        low += s.bin << shift, wanted -= s.above, bits = shift;
        if (p.job.k - wanted + s.within <= p.most_survivors)
            break;
        if (bits == spare_bits) { // too many are equal, so their places become their keys
            for_held(count, [&](int j, int i) {
                keys[j] = keys[j] == low ? 2 * CHUNK - 1 - i : keys[j] > low ? ~0u : 0;
            });
            low = CHUNK, bits = CHUNK_BITS, spare_bits = 0;
        }
    }
    uint32_t surviving = 0;
    for_held(count, [&](int j, int) { surviving |= keys[j] >= low ? 1u << j : 0; });
    return surviving;
}

// The number of survivors above this thread's, which is 0 if it has none. Each warp sorts its own, and each thread
// searches every such run.
CI_DEVICE int rank_of(Shared &s, uint64_t own, int survivors) {
    const int first = threadIdx.x & ~31;
    if (first < survivors) {
        s.survivors[threadIdx.x] = own;
        __syncwarp();
        int place = 0;
#pragma unroll 8
        for (int i = 0; i < 32; i++)
            place += s.survivors[first + i] > own;
        s.runs[own ? first + place : threadIdx.x] = own;
    }
    __syncthreads();
    int rank = 0;
#pragma unroll 4
    for (int run = 0; run < (own ? survivors : 0); run += 32) {
        int place = 0;
#pragma unroll
        for (int step = 16; step; step /= 2)
            place += s.runs[run + place + step - 1] > own ? step : 0;
        rank += place + (s.runs[run + place] > own);
    }
    return rank;
}

__global__ void __launch_bounds__(THREADS) select_and_rank(const __grid_constant__ Params p) {
    __shared__ Shared s;
    const int64_t line_number = blockIdx.x / p.chunks;
    const int first = blockIdx.x % p.chunks * p.width, count = min(p.width, p.count - first);
    const Place<2> line = p.lines.locate(line_number);
    const int64_t start = p.from ? line_number * p.count + first : line.offsets[1] + first * p.job.input_stride;
    s.bins[threadIdx.x] = {};
    if (!threadIdx.x)
        s.survivor_count = 0;
    __syncthreads();
    wait_for_inputs();
    release_next_kernel();

    // Load, with all of a thread's reads in flight together.
    uint32_t keys[HELD] = {};
    with_reader(p, start, [&](auto read, auto convert) {
        for_held(count, [&](int j, int i) { keys[j] = read(min(i, count - 1)); });
        for_held(count, [&](int j, int i) { keys[j] = i < count ? convert(keys[j]) : 0; });
    });

    // List the survivors' places, in any order.
    uint32_t surviving = select(p, s, keys, count);
    for (uint32_t at = surviving ? atomicAdd(&s.survivor_count, __popc(surviving)) : 0; surviving;
         surviving &= surviving - 1)
        s.survivors[at++] = (__ffs(surviving) - 1) * THREADS + threadIdx.x;
    __syncthreads();

    // Rank them by key and then by place, and store the first k.
    const int survivors = s.survivor_count, place = threadIdx.x < survivors ? (int)s.survivors[threadIdx.x] : 0;
    uint32_t key;
    with_reader(p, start, [&](auto read, auto convert) { key = convert(read(place)); });
    const int rank = rank_of(s, threadIdx.x < survivors ? (uint64_t)key << 32 | (CHUNK - place) : 0, survivors);
    if (threadIdx.x >= survivors || rank >= p.job.k)
        return;
    const int index = p.from ? p.from[start + place].index : first + place;
    if (p.to)
        p.to[(int64_t)blockIdx.x * p.job.k + rank] = {key, index};
    else
        p.job.output[line.offsets[0] + rank * p.job.output_stride] = index;
}

} // namespace

bool ci_suits_radix(const ci_ranking *job) {
    return ci_is_float(job->input.dtype) && job->k <= CI_MOST_SELECTED && job->size > THREADS / 2 &&
           job->input_stride < INT_MAX / CHUNK;
}

cinfer_status ci_rank_by_radix(ci_step *step, const ci_ranking *job) {
    ci_candidate *const halves[] = {(ci_candidate *)step->scratch,
                                    (ci_candidate *)step->scratch + step->scratch_bytes / sizeof(ci_candidate) / 2};
    Params p = {*job, Walk<2>::of(job->lines, 1)};
    p.infinity = job->input.dtype == CI_F16 ? 0x7c000000 : 0x7f800000;
    p.nan_key = job->nan_key > 0 ? 0xfff00000 : 0x00100000;
    p.spare_bits = job->input.dtype == CI_F32 ? 0 : 16;
    p.most_survivors = (int)ci_min(job->k + 256, THREADS); // ranking these costs about as much as another digit
    p.count = job->size;
    for (int round = 0; !round || p.from; round++, p.from = p.to, p.count = p.chunks * job->k) {
        p.chunks = (int)ci_ceil_div(p.count, CHUNK);
        p.width = (int)ci_ceil_div(p.count, p.chunks); // so the last chunk too has k candidates
        p.to = p.chunks > 1 ? halves[round % 2] : nullptr;
        CI_TRY(launch(step, select_and_rank, grid_for(p.lines.items * p.chunks, 1, THREADS), p));
    }
    return CINFER_OK;
}
