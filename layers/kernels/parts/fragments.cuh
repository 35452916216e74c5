// A warp's operands for one slice of a step, in registers. Its sums are MI by NI tiles of 16x8, as mma holds them.
#pragma once

#include "kernels/parts/element.cuh"
#include "kernels/parts/swizzle.h"

template <class T, int MI, int NI>
struct Fragments {
    static constexpr int SLICES = 4;
    uint32_t a[MI][4], b[NI / 2][4];

    // `a_rows` and `b_rows` are the addresses of the warp's first swizzled rows.
    __device__ __forceinline__ void load(uint32_t a_rows, uint32_t b_rows, int slice) {
        const int lane = threadIdx.x % 32;
        a_rows += ci_swizzled(lane % 16, lane / 16) ^ 32 * slice;
        b_rows += ci_swizzled(lane % 8 + lane / 16 * 8, lane / 8 % 2) ^ 32 * slice;
#pragma unroll
        for (int i = 0; i < MI; i++)
            load_matrices(a[i], a_rows + 16 * i * CI_ROW_BYTES);
#pragma unroll
        for (int j = 0; j < NI / 2; j++)
            load_matrices(b[j], b_rows + 16 * j * CI_ROW_BYTES);
    }

    __device__ __forceinline__ void multiply(typename Element<T>::Sum (&sums)[MI][NI][4]) const {
#pragma unroll
        for (int i = 0; i < MI; i++) {
            const Operand<T, 4> pixels(a[i]);
#pragma unroll
            for (int turn = 0; turn < NI; turn++) {
                const int j = i % 2 ? NI - 1 - turn : turn; // to and fro, so that neighbours share an operand
                multiply_add(sums[i][j], pixels, Operand<T, 2, true>(b[j / 2] + j % 2 * 2));
            }
        }
    }
};

// On plain cores a lane loads four floats of each of its own rows and columns.
template <int MI, int NI>
struct Fragments<float, MI, NI> {
    static constexpr int SLICES = 8;
    Vector<float, 4> a[2 * MI], b[2 * NI];

    __device__ __forceinline__ void load(uint32_t a_rows, uint32_t b_rows, int slice) {
        const int lane = threadIdx.x % 32;
#pragma unroll
        for (int i = 0; i < 2 * MI; i++)
            a[i] = at_address<Vector<float, 4>>(a_rows + ci_swizzled(lane / 4, slice) + 8 * i * CI_ROW_BYTES);
#pragma unroll
        for (int j = 0; j < 2 * NI; j++)
            b[j] = at_address<Vector<float, 4>>(b_rows + ci_swizzled(lane % 4 * 2 + j % 2, slice) +
                                                j / 2 * 8 * CI_ROW_BYTES);
    }

    __device__ __forceinline__ void multiply(float (&sums)[MI][NI][4]) const {
#pragma unroll
        for (int k = 0; k < 4; k++)
#pragma unroll
            for (int i = 0; i < 2 * MI; i++)
#pragma unroll
                for (int j = 0; j < 2 * NI; j++)
                    sums[i / 2][j / 2][i % 2 * 2 + j % 2] += a[i].at[k] * b[j].at[k];
    }
};
