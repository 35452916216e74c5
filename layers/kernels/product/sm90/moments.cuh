// The variance of a warp's 16 rows, gathered from a product's stages while wgmma reads them too.
#pragma once

#include "kernels/product/sm90/operands.cuh"

// As in mma's results, a lane works on rows lane / 4 and lane / 4 + 8, which it shares with three others.
struct Moments {
    float sums[2] = {}, squares[2] = {};

    // The order within a row doesn't matter, so the swizzle is ignored. The stage may be freed after this.
    template <class T>
    __device__ __forceinline__ void add(const char *rows) {
        const int lane = threadIdx.x % 32;
        Vector<uint32_t, 4> pieces[4];
#pragma unroll
        for (int i = 0; i < 4; i++)
            pieces[i] =
                ((const Vector<uint32_t, 4> *)(rows + (lane / 4 + i % 2 * 8) * ROW_BYTES))[lane % 8 ^ i / 2 * 4];
#pragma unroll
        for (int i = 0; i < 16; i++) {
            const float2 x = unpack<T>(pieces[i % 4].at[i / 4]);
            sums[i % 2] += x.x + x.y;
            squares[i % 2] = fmaf(x.x, x.x, fmaf(x.y, x.y, squares[i % 2]));
        }
        __syncwarp();
    }

    // 1 / sqrt(variance + eps) of the lane's first or second row.
    __device__ __forceinline__ float factor(int row, float inverse_count, float eps) const {
        const auto average = [&](float x) {
            x += __shfl_xor_sync(~0u, x, 1);
            return (x + __shfl_xor_sync(~0u, x, 2)) * inverse_count;
        };
        const float mean = average(sums[row]);
        return rsqrtf(fmaxf(average(squares[row]) - mean * mean, 0) + eps);
    }
};
