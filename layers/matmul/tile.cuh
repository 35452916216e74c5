// A block of 256 threads multiplies 64 rows by 64 columns of matrices that have any strides, in strict fp32.
#pragma once

#include "kernels/parts/element.cuh"

constexpr int TILE = 64, TILE_THREADS = 256, TILE_DEPTH = 32, TILE_PITCH = TILE + 4;
constexpr int TILE_SHARED_BYTES = 2 * TILE_DEPTH * TILE_PITCH * sizeof(float);

// Lines of a matrix: the rows of a left operand or the columns of a right one. Each runs along the summed axis.
template <class T>
struct Lines {
    const T *data;
    int64_t line_stride, depth_stride, count;

    // Calls store(line, depth, value) for TILE lines by TILE_DEPTH elements, with zeros beyond the matrix.
    // Neighbouring threads read along the axis that is denser in memory.
    template <class Store>
    __device__ void copy(int64_t first, int64_t depth, Store store) const {
        constexpr int EACH = TILE * TILE_DEPTH / TILE_THREADS;
        const bool along = depth_stride <= line_stride;
        const auto line_of = [&](int i) { return along ? i / TILE_DEPTH : i % TILE; };
        const auto depth_of = [&](int i) { return along ? i % TILE_DEPTH : i / TILE; };
        T values[EACH];
#pragma unroll
        for (int i = 0; i < EACH; i++) {
            const int at = i * TILE_THREADS + threadIdx.x;
            const int64_t line = line_of(at), k = first + depth_of(at);
            values[i] = line < count && k < depth ? data[line * line_stride + k * depth_stride] : (T)0.f;
        }
#pragma unroll
        for (int i = 0; i < EACH; i++) {
            const int at = i * TILE_THREADS + threadIdx.x;
            store(line_of(at), depth_of(at), values[i]);
        }
    }
};

// The first of this thread's four rows and of its four columns. Half a warp shares a row.
CI_DEVICE int tile_row() { return threadIdx.x / 16 * 4; }
CI_DEVICE int tile_column() { return threadIdx.x % 16 * 4; }

// Adds the product to `sums`. It uses the first TILE_SHARED_BYTES of shared memory, and starts with a barrier.
template <class Left, class Right>
CI_DEVICE void multiply_tile(float (&sums)[4][4], const Lines<Left> &left, const Lines<Right> &right, int64_t depth) {
    float *a = (float *)shared_memory(), *b = a + TILE_DEPTH * TILE_PITCH;
    for (int64_t first = 0; first < depth; first += TILE_DEPTH) {
        __syncthreads();
        left.copy(first, depth, [&](int line, int k, Left value) { a[k * TILE_PITCH + line] = (float)value; });
        right.copy(first, depth, [&](int line, int k, Right value) { b[k * TILE_PITCH + line] = (float)value; });
        __syncthreads();
#pragma unroll 8
        for (int k = 0; k < TILE_DEPTH; k++) {
            const auto x = *(const Vector<float, 4> *)(a + k * TILE_PITCH + tile_row());
            const auto y = *(const Vector<float, 4> *)(b + k * TILE_PITCH + tile_column());
#pragma unroll
            for (int i = 0; i < 16; i++)
                sums[i / 4][i % 4] += x.at[i / 4] * y.at[i % 4];
        }
    }
}
