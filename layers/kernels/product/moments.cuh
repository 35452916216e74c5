// A product that has absorbed a layer norm divides each row's sums by the spread of that row's input: see
// ci_product_match_norm. The spread comes from the row's moments, its sum and its sum of squares. These reach the
// product in a table in its scratch. The product that wrote the rows fills it, with a part for each share of their
// channels, or else a small kernel that runs first.
#pragma once

#include "kernels/parts/element.cuh"
#include "kernels/product/product.h"

// For each 16 rows and each part, eight times: the sum and the squares of a row, and those of the row 8 further on.
struct MomentTable {
    float *data; // or null
    int parts, last_row;
    float inverse_count, eps;

    // For `prepare`: the table that a step reads, or the one that it fills.
    static MomentTable of_input(const ci_step *step, const ci_product &p);
    static MomentTable of_output(const ci_step *step, const ci_product &p);

    __device__ float *part_at(int row, int part) const { return data + ((int64_t)(row / 16) * parts + part) * 32; }

    // One row's numbers in the first part.
    __device__ float2 *pair_at(int row) const { return (float2 *)part_at(row, 0) + row % 8 * 2 + row / 8 % 2; }

    // 1 / sqrt(variance + eps)
    __device__ float factor(float sum, float squares) const {
        const float mean = sum * inverse_count, variance = squares * inverse_count - mean * mean;
        return rsqrtf((variance < 0 ? 0 : variance) + eps);
    }
    // Adds up every EVERY-th part from `first` on, for pair `within` of the 16 rows that `row` lies in.
    template <int IN_FLIGHT, int EVERY = 1>
    __device__ __forceinline__ float4 total(int row, int within, int first = 0) const {
        const float4 *from = (const float4 *)part_at(min(row, last_row), first) + within;
        float4 sum = {};
#pragma unroll 1
        for (int left = parts - first; left > 0; left -= IN_FLIGHT * EVERY, from += 8 * IN_FLIGHT * EVERY) {
            float4 loaded[IN_FLIGHT];
#pragma unroll
            for (int i = 0; i < IN_FLIGHT; i++)
                loaded[i] = i * EVERY < left ? from[8 * i * EVERY] : float4{};
#pragma unroll
            for (const float4 &x : loaded)
                sum = {sum.x + x.x, sum.y + x.y, sum.z + x.z, sum.w + x.w};
        }
        return sum;
    }
    __device__ float2 factors(float4 x) const { return make_float2(factor(x.x, x.y), factor(x.z, x.w)); }
};

// For `propose`, before each offer: the step could fill a table of so many parts for a norm after it.
void offer_moments(ci_step *step, const ci_product &p, int64_t parts);
// For `propose`, after the offers of a product that has absorbed a norm: turns to those that are given its moments, if
// there can be any.
bool expect_moments(ci_step *step, const ci_product &p);

// The small kernel, for a step that needs it. The others get 0 or nothing.
size_t moment_bytes(const ci_step *step, const ci_product &p);
double measuring_cost(const ci_step *step, const ci_product &p);
cinfer_status measure_moments(ci_step *step, const ci_product &p);

// Those of a warp's 16 rows. As in mma's results, a lane works on rows lane / 4 and lane / 4 + 8, which it shares with
// three others.
struct Moments {
    float sums[2] = {}, squares[2] = {};

    template <class T>
    __device__ __forceinline__ void add(int row, uint32_t pair) {
        const float2 x = unpack<T>(pair);
        sums[row] += x.x + x.y;
        squares[row] = fmaf(x.x, x.x, fmaf(x.y, x.y, squares[row]));
    }

    // From the rows in a stage. The order within a row doesn't matter, so the swizzle is ignored. The stage may be
    // freed after this.
    template <class T>
    __device__ __forceinline__ void add_stage(const char *rows) {
        const int lane = threadIdx.x % 32;
        Vector<uint32_t, 4> pieces[4];
#pragma unroll
        for (int i = 0; i < 4; i++)
            pieces[i] =
                ((const Vector<uint32_t, 4> *)(rows + (lane / 4 + i % 2 * 8) * CI_ROW_BYTES))[lane % 8 ^ i / 2 * 4];
#pragma unroll
        for (int i = 0; i < 16; i++)
            add<T>(i % 2, pieces[i % 4].at[i / 4]);
        __syncwarp();
    }

    // This lane's number in a part of the table.
    __device__ __forceinline__ float share() const {
        const bool odd = threadIdx.x & 1, second = threadIdx.x & 2;
        float pair[2];
#pragma unroll
        for (int i = 0; i < 2; i++)
            pair[i] = (odd ? squares[i] : sums[i]) + __shfl_xor_sync(~0u, odd ? sums[i] : squares[i], 1);
        return (second ? pair[1] : pair[0]) + __shfl_xor_sync(~0u, second ? pair[0] : pair[1], 2);
    }
    static __device__ __forceinline__ void store(const MomentTable &table, int first_row, int part, float share) {
        if (first_row <= table.last_row && part < table.parts)
            table.part_at(first_row, part)[threadIdx.x % 32] = share;
    }

    static __device__ __forceinline__ Moments load(const MomentTable &table, int first_row) {
        const float4 x = table.total<8, 4>(first_row, threadIdx.x % 32 / 4, threadIdx.x % 4);
        __syncwarp();
        return {{x.x, x.z}, {x.y, x.w}};
    }

    // Those of the lane's two rows.
    __device__ __forceinline__ float2 factors(const MomentTable &table) const {
        const float own = share(), factor = table.factor(own, __shfl_xor_sync(~0u, own, 1)); // in the even lanes
        return make_float2(__shfl_sync(~0u, factor, threadIdx.x & 28),
                           __shfl_sync(~0u, factor, (threadIdx.x & 28) + 2));
    }
};
