// What the attention kernels on tensor cores share: a warp's running softmax for 16 queries, in the tensor cores'
// register order. Element i of a lane's scores or sums is in row lane / 4 + 8 * (i / 2 % 2) and column 8 * (i / 4) + 2
// * (lane % 4) + i % 2.
#pragma once

#include "attention/attention.h"
#include "kernels/parts/element.cuh"

#include <float.h>

// Keys are taken this many at a time, or fewer at the end.
constexpr int CHUNK = 64;

template <int N>
struct Keys {
    static constexpr int COUNT = N;
};

// Can a kernel move the rows of the queries, keys, values and output this many bytes at a time, and count them in ints?
static inline bool has_aligned_rows(const ci_node *node, int bytes) {
    const ci_attention_task t = ci_attention_task_of(node);
    const int lanes = bytes / (int)ci_dtype_size(node->tensor.dtype);
    const auto aligned = [&](const ci_node *n, const ci_heads &h) {
        return h.column == 1 && (n->offset | h.batch | h.head | h.row) % lanes == 0;
    };
    return (t.size | t.value_size) % lanes == 0 && t.keys < 1 << 30 && t.batch * t.heads * t.queries < 1 << 30 &&
           (!t.masked || (t.scale > 1e-9f && t.keys * t.mask.column < 1 << 30)) && aligned(node->inputs[0], t.query) &&
           aligned(node->inputs[1], t.key) && aligned(node->inputs[2], t.value) && aligned(node, t.output);
}

struct RunningSoftmax {
    static constexpr float LOG2_E = 1.44269504f, MOST_WEIGHT = 0x1p15f; // the latter is near fp16's limit
    float largest[2] = {-FLT_MAX, -FLT_MAX}; // of the scores that `rise` has seen: scaled, as powers of 2
    float partial[2] = {};                   // this lane's share of each row's total

    // Fades `sums` and the totals to the new largest score.
    template <int N, int M>
    __device__ __forceinline__ void rise(const float (&scores)[N], float scale, float (&sums)[M]) {
#pragma unroll
        for (int h = 0; h < 2; h++) {
            float even = scores[2 * h], odd = scores[2 * h + 1];
#pragma unroll
            for (int i = 4 + 2 * h; i < N; i += 4)
                even = fmaxf(even, scores[i]), odd = fmaxf(odd, scores[i + 1]);
            float most = fmaxf(fmaxf(even, odd) * (scale * LOG2_E), largest[h]);
            most = fmaxf(most, __shfl_xor_sync(~0u, most, 1));
            most = fmaxf(most, __shfl_xor_sync(~0u, most, 2));
            const float fade = fast_exp2(largest[h] - most);
            largest[h] = most;
            partial[h] *= fade;
#pragma unroll
            for (int i = 2 * h; i < M; i += 4)
                sums[i] *= fade, sums[i + 1] *= fade;
        }
    }

    // Turns scores into weights, in their order, and adds those to `totals`. The largest score has weight 1.
    template <class T, int N>
    __device__ __forceinline__ void weigh(const float (&scores)[N], float scale, uint32_t *weights,
                                          float (&totals)[2]) const {
#pragma unroll
        for (int i = 0; i < N / 2; i++) {
            const float low = fast_exp2(fmaf(scores[2 * i], scale * LOG2_E, -largest[i % 2]));
            const float high = fast_exp2(fmaf(scores[2 * i + 1], scale * LOG2_E, -largest[i % 2]));
            totals[i % 2] += low + high;
            pack_words<T, 2>(weights + i * sizeof(T) / 2, [&](int second) { return second ? high : low; });
        }
    }

    __device__ __forceinline__ float total(int h) const {
        const float pair = partial[h] + __shfl_xor_sync(~0u, partial[h], 1);
        return pair + __shfl_xor_sync(~0u, pair, 2);
    }
};

// A query that sees no key gives zeros.
CI_DEVICE float inverse_of_total(float total) { return total == 0 ? 0 : fast_reciprocal(total); }
