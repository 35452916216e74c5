// Three ways to rank a line, beside that of top_k_radix.cu. The order of candidates is total, so all give the same
// indices.
#include "common/walk.cuh"
#include "top_k/top_k.h"

namespace {

constexpr int THREADS = 256, MOST_SORTERS = 1024;

struct Params {
    ci_ranking job;
    Walk<2> lines;
    int lanes; // find_best: threads that share a line
    // sort_chunks: a round reads `count` candidates of each line in chunks of `width`, a power of two.
    int count, width, chunks;
    const ci_candidate *from; // null in the first round, which reads the input
    ci_candidate *to;         // null in the last, which writes the output
};

CI_DEVICE ci_candidate nobody() { return {INT64_MIN, INT32_MAX}; }

// For k = 1.
__global__ void __launch_bounds__(THREADS) find_best(const __grid_constant__ Params p) {
    const int lane = threadIdx.x % p.lanes;
    const Place<2> line = p.lines.locate((int64_t)blockIdx.x * (THREADS / p.lanes) + threadIdx.x / p.lanes);
    wait_for_inputs();
    release_next_kernel();
    ci_candidate best = nobody();
    for (int i = lane; line.count && i < p.job.size; i += p.lanes)
        if (const ci_candidate next = ci_candidate_at(&p.job, line.offsets[1], i); ci_beats(next, best))
            best = next;
    for (int flip = 1; flip < p.lanes; flip *= 2) {
        const ci_candidate other = {__shfl_xor_sync(~0u, (long long)best.key, flip),
                                    __shfl_xor_sync(~0u, best.index, flip)};
        best = ci_beats(other, best) ? other : best;
    }
    if (line.count && !lane)
        p.job.output[line.offsets[0]] = best.index;
}

struct Chunk {
    int64_t keys[CI_SORTED_CHUNK];
    int32_t indices[CI_SORTED_CHUNK];

    __device__ ci_candidate at(int i) const { return {keys[i], indices[i]}; }
    __device__ void put(int i, ci_candidate candidate) { keys[i] = candidate.key, indices[i] = candidate.index; }
    // Leaves the better of the two at i.
    __device__ void order(int i, int j) {
        if (const ci_candidate a = at(i), b = at(j); ci_beats(b, a))
            put(i, b), put(j, a);
    }
};

// A block sorts one chunk with a bitonic network. Once its sorted runs have k candidates or more, each merge goes on
// only with the better half.
__global__ void __launch_bounds__(MOST_SORTERS) sort_chunks(const __grid_constant__ Params p) {
    __shared__ Chunk chunk;
    const int64_t line_number = blockIdx.x / p.chunks;
    const int first = blockIdx.x % p.chunks * p.width, k = p.job.k;
    const Place<2> line = p.lines.locate(line_number);
    wait_for_inputs();
    release_next_kernel();

    // Load.
    for (int i = threadIdx.x; i < p.width; i += blockDim.x)
        chunk.put(i, first + i >= p.count ? nobody()
                     : p.from             ? p.from[line_number * p.count + first + i]
                                          : ci_candidate_at(&p.job, line.offsets[1], first + i));
    __syncthreads();

    // Merge neighbouring runs, which start `spacing` apart and have `length` candidates.
    for (int spacing = 1, length = 1; spacing < p.width; spacing *= 2) {
        const int merges = p.width / (2 * spacing);
        for (int pair = threadIdx.x; pair < merges * length; pair += blockDim.x) {
            const int i = pair & (length - 1), start = (pair >> (__ffs(length) - 1)) * 2 * spacing;
            chunk.order(start + i, start + spacing + length - 1 - i);
        }
        __syncthreads();
        const int span = length; // each half is bitonic now
        length = length < k ? 2 * length : length;
        for (int gap = span / 2; gap; gap /= 2) {
            for (int pair = threadIdx.x; pair < merges * length / 2; pair += blockDim.x) {
                const int within = pair & (length / 2 - 1), start = (pair >> (__ffs(length) - 2)) * 2 * spacing;
                const int i = start + 2 * within - (within & (gap - 1));
                chunk.order(i, i + gap);
            }
            __syncthreads();
        }
    }

    // Store.
    for (int i = threadIdx.x; i < k; i += blockDim.x)
        if (p.to)
            p.to[(int64_t)blockIdx.x * k + i] = chunk.at(i);
        else
            p.job.output[line.offsets[0] + i * p.job.output_stride] = chunk.indices[i];
}

// For a large k in a long line: an element's place is the number of those that beat it.
__global__ void __launch_bounds__(THREADS) count_betters(const __grid_constant__ Params p) {
    const Place<2> line = p.lines.locate(blockIdx.x / p.chunks);
    const int index = blockIdx.x % p.chunks * THREADS + threadIdx.x;
    wait_for_inputs();
    release_next_kernel();
    if (index >= p.job.size)
        return;
    const ci_candidate own = ci_candidate_at(&p.job, line.offsets[1], index);
    int place = 0;
    for (int i = 0; i < p.job.size && place < p.job.k; i++)
        place += ci_beats(ci_candidate_at(&p.job, line.offsets[1], i), own);
    if (place < p.job.k)
        p.job.output[line.offsets[0] + place * p.job.output_stride] = index;
}

cinfer_status sort_in_rounds(ci_step *step, Params p) {
    ci_candidate *const halves[] = {(ci_candidate *)step->scratch,
                                    (ci_candidate *)step->scratch + step->scratch_bytes / sizeof(ci_candidate) / 2};
    p.count = p.job.size;
    for (int round = 0; !round || p.from; round++, p.from = p.to, p.count = p.chunks * p.job.k) {
        p.width = 2;
        while (p.width < ci_min(p.count, CI_SORTED_CHUNK))
            p.width *= 2;
        p.chunks = (int)ci_ceil_div(p.count, p.width);
        p.to = p.chunks > 1 ? halves[round % 2] : nullptr;
        const int threads = (int)ci_min(ci_max(p.width / 2, 32), MOST_SORTERS);
        CI_TRY(launch(step, sort_chunks, grid_for(p.lines.items * p.chunks, 1, threads), p));
    }
    return CINFER_OK;
}

} // namespace

cinfer_status ci_rank_on_gpu(ci_step *step, const ci_ranking *job) {
    Params p = {*job, Walk<2>::of(job->lines, 1), 1};
    if (job->k == 1 && job->size <= CI_SORTED_CHUNK) {
        const bool lines_are_adjacent = job->lines.strides[0][1] == 1 && job->lines.count >= 1024;
        while (!lines_are_adjacent && p.lanes < 32 && 4 * p.lanes < job->size)
            p.lanes *= 2;
        return launch(step, find_best, grid_for(p.lines.items, THREADS / p.lanes, THREADS), p);
    }
    if (ci_suits_radix(job))
        return ci_rank_by_radix(step, job);
    if (job->size <= CI_SORTED_CHUNK || job->k <= CI_MOST_KEPT)
        return sort_in_rounds(step, p);
    p.chunks = (int)ci_ceil_div(job->size, THREADS);
    return launch(step, count_betters, grid_for(p.lines.items * p.chunks, 1, THREADS), p);
}
