// Batched matrix products for any strides, one tile at a time: on tensor cores in 16 bits, else in strict fp32.
#include "matmul/matmul.h"
#include "matmul/tile.cuh"

namespace {

// Both forms call store(row, column, sum) for each element of the tile.
template <class T, class Store>
CI_DEVICE void multiply_plainly(const Lines<T> &left, const Lines<T> &right, int64_t depth, Store store) {
    float sums[4][4] = {};
    multiply_tile(sums, left, right, depth);
#pragma unroll
    for (int i = 0; i < 16; i++)
        store(tile_row() + i / 4, tile_column() + i % 4, sums[i / 4][i % 4]);
}

// Each warp takes 16 rows by 32 columns.
template <class T, class Store>
CI_DEVICE void multiply(const Lines<T> &left, const Lines<T> &right, int64_t depth, Store store) {
    constexpr int PITCH = TILE_DEPTH + 8;
    T *a = (T *)shared_memory(), *b = a + TILE * PITCH;
    const int lane = threadIdx.x % 32, row = threadIdx.x / 64 * 16, column = threadIdx.x / 32 % 2 * 32;
    float sums[4][4] = {};
    for (int64_t first = 0; first < depth; first += TILE_DEPTH) {
        __syncthreads();
        left.copy(first, depth, [&](int line, int k, T value) { a[line * PITCH + k] = value; });
        right.copy(first, depth, [&](int line, int k, T value) { b[line * PITCH + k] = value; });
        __syncthreads();
#pragma unroll
        for (int k = 0; k < TILE_DEPTH; k += 16) {
            uint32_t x[4], y[2][4];
            load_matrices(x, shared_address(a + (row + lane % 16) * PITCH + k + lane / 16 * 8));
            load_matrices(y[0], shared_address(b + (column + lane) * PITCH + k));
            load_matrices(y[1], shared_address(b + (column + lane) * PITCH + k + 8));
#pragma unroll
            for (int i = 0; i < 8; i++)
                mma_k8<T>(sums[i % 4], x[i / 4 * 2], x[i / 4 * 2 + 1], y[i / 4][i % 4]);
        }
    }
#pragma unroll
    for (int i = 0; i < 16; i++)
        store(row + lane / 4 + i / 2 % 2 * 8, column + i / 4 * 8 + lane % 4 * 2 + i % 2, sums[i / 4][i % 4]);
}

CI_INLINE int64_t count_tiles(const ci_matmul_task &t) {
    return t.count * ci_ceil_div(t.rows, TILE) * ci_ceil_div(t.columns, TILE);
}

template <class T>
__global__ void __launch_bounds__(TILE_THREADS) matmul(ci_matmul_task t) {
    const int64_t across = ci_ceil_div(t.columns, TILE), down = ci_ceil_div(t.rows, TILE);
    wait_for_inputs();
    for (int64_t tile = blockIdx.x; tile < count_tiles(t); tile += gridDim.x) {
        const int64_t column = tile % across * TILE, row = tile / across % down * TILE, index = tile / across / down;
        const auto corner = [&](const ci_matrices &m, int64_t y, int64_t x) {
            return (T *)m.data + ci_matrix_offset(&t, &m, index) + y * m.row + x * m.column;
        };
        const Lines<T> left = {corner(t.left, row, 0), t.left.row, t.left.column, t.rows - row};
        const Lines<T> right = {corner(t.right, 0, column), t.right.column, t.right.row, t.columns - column};
        T *output = corner(t.output, row, column);
        const auto store = [&](int y, int x, float sum) {
            if (y < left.count && x < right.count)
                output[y * t.output.row + x * t.output.column] = (T)sum;
        };
        if constexpr (Element<T>::PAIRED && Element<T>::MULTIPLIED)
            multiply(left, right, t.depth, store);
        else
            multiply_plainly(left, right, t.depth, store);
    }
}

void propose(ci_step *step) { ci_offer(step, 3 + ci_plain_roofline(step, 0.3, multiplies_16_bits(step) ? 0.8 : 0.2)); }

cinfer_status run(ci_step *step) {
    const ci_matmul_task task = ci_matmul_task_of(step->node);
    ci_launch_shape shape = strided_grid(step, count_tiles(task) * TILE_THREADS, TILE_THREADS);
    shape.shared_bytes = TILE_SHARED_BYTES;
    return with_any_type(step->node->tensor.dtype, [&]<class T>() { return launch(step, matmul<T>, shape, task); });
}

} // namespace

extern "C" const ci_impl ci_matmul_tiled = {"matmul_tiled", CI_NATIVE, 0, propose, nullptr, run};
