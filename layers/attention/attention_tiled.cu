// Attention for any strides, sizes and element type, in strict fp32. A block takes a tile of the output, and goes
// through the keys a tile at a time with a running softmax.
#include "attention/attention.h"
#include "matmul/tile.cuh"

#include <float.h>

namespace {

constexpr int SHARED_BYTES = TILE_SHARED_BYTES + TILE * TILE_PITCH * sizeof(float);

// Combines a value over the half warp that shares this thread's rows.
template <class Combine>
CI_DEVICE float across_row(float x, Combine combine) {
    for (int distance = 8; distance; distance /= 2)
        x = combine(x, __shfl_xor_sync(~0u, x, distance));
    return x;
}

CI_INLINE int64_t count_tiles(const ci_attention_task &t) {
    return t.batch * t.heads * ci_ceil_div(t.queries, TILE) * ci_ceil_div(t.value_size, TILE);
}

template <class T>
__global__ void __launch_bounds__(TILE_THREADS, 2) attend(ci_attention_task t) {
    float *weights = (float *)(shared_memory() + TILE_SHARED_BYTES); // [queries][keys]
    const int64_t across = ci_ceil_div(t.value_size, TILE), down = ci_ceil_div(t.queries, TILE);
    wait_for_inputs();
    for (int64_t tile = blockIdx.x; tile < count_tiles(t); tile += gridDim.x) {
        const int64_t column = tile % across * TILE, row = tile / across % down * TILE, pair = tile / across / down;
        const int64_t batch = pair / t.heads, head = pair % t.heads;
        const auto at = [&](const ci_heads &h, int64_t y, int64_t x) {
            return (T *)h.data + ci_heads_offset(&h, batch, head, y) + x * h.column;
        };
        const T *mask = (const T *)t.mask.data + ci_mask_offset(&t, batch, head, 0);
        const int64_t keys = t.causal ? ci_min(t.keys, row + TILE) : t.keys;
        float sums[4][4] = {}, totals[4] = {}, largest[4] = {-FLT_MAX, -FLT_MAX, -FLT_MAX, -FLT_MAX};

        for (int64_t first = 0; first < keys; first += TILE) {
            float scores[4][4] = {};
            multiply_tile(scores, Lines<T>{at(t.query, row, 0), t.query.row, t.query.column, t.queries - row},
                          Lines<T>{at(t.key, first, 0), t.key.row, t.key.column, keys - first}, t.size);
#pragma unroll
            for (int y = 0; y < 4; y++) {
                const int64_t query = row + tile_row() + y;
                float most = largest[y];
#pragma unroll
                for (int x = 0; x < 4; x++) {
                    const int64_t key = first + tile_column() + x;
                    const bool seen = query < t.queries && key < keys && (!t.causal || key <= query);
                    const float shift = seen && t.masked ? (float)mask[query * t.mask.row + key * t.mask.column] : 0;
                    scores[y][x] = seen ? scores[y][x] * t.scale + shift : -INFINITY;
                    most = fmaxf(most, scores[y][x]);
                }
                most = across_row(most, [](float a, float b) { return fmaxf(a, b); });
                const float fade = expf(largest[y] - most);
                largest[y] = most;
                totals[y] *= fade;
#pragma unroll
                for (int x = 0; x < 4; x++) {
                    const float weight = expf(scores[y][x] - most);
                    weights[(tile_row() + y) * TILE_PITCH + tile_column() + x] = weight;
                    totals[y] += weight;
                    sums[y][x] *= fade;
                }
            }
            multiply_tile(sums, Lines<float>{weights, TILE_PITCH, 1, TILE},
                          Lines<T>{at(t.value, first, column), t.value.column, t.value.row, t.value_size - column},
                          ci_min(TILE, keys - first));
        }

#pragma unroll
        for (int y = 0; y < 4; y++) {
            const float total = across_row(totals[y], [](float a, float b) { return a + b; });
#pragma unroll
            for (int x = 0; x < 4; x++)
                if (row + tile_row() + y < t.queries && column + tile_column() + x < t.value_size)
                    *at(t.output, row + tile_row() + y, column + tile_column() + x) =
                        (T)(total == 0 ? 0 : sums[y][x] / total);
        }
    }
}

void propose(ci_step *step) { ci_offer(step, 20 + ci_plain_roofline(step, 0.2, 0.17)); }

cinfer_status run(ci_step *step) {
    const ci_attention_task task = ci_attention_task_of(step->node);
    ci_launch_shape shape = strided_grid(step, count_tiles(task) * TILE_THREADS, TILE_THREADS);
    shape.shared_bytes = SHARED_BYTES;
    return with_any_type(step->node->tensor.dtype, [&]<class T>() { return launch(step, attend<T>, shape, task); });
}

} // namespace

extern "C" const ci_impl ci_attention_tiled = {"attention_tiled", CI_NATIVE, 0, propose, nullptr, run};
