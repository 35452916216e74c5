// Batched matrix products for any strides, sizes and element type, one tile at a time, in strict fp32.
#include "matmul/matmul.h"
#include "matmul/tile.cuh"

namespace {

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
        float sums[4][4] = {};
        multiply_tile(sums, left, right, t.depth);
#pragma unroll
        for (int i = 0; i < 16; i++) {
            const int y = tile_row() + i / 4, x = tile_column() + i % 4;
            if (y < left.count && x < right.count)
                output[y * t.output.row + x * t.output.column] = (T)sums[i / 4][i % 4];
        }
    }
}

void propose(ci_step *step) { ci_offer(step, 3 + ci_plain_roofline(step, 0.3, 0.2)); }

cinfer_status run(ci_step *step) {
    const ci_matmul_task task = ci_matmul_task_of(step->node);
    ci_launch_shape shape = strided_grid(step, count_tiles(task) * TILE_THREADS, TILE_THREADS);
    shape.shared_bytes = TILE_SHARED_BYTES;
    return with_any_type(step->node->tensor.dtype, [&]<class T>() { return launch(step, matmul<T>, shape, task); });
}

} // namespace

extern "C" const ci_impl ci_matmul_tiled = {"matmul_tiled", CI_NATIVE, 0, propose, nullptr, run};
