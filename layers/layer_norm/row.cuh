// Layer norm of a row that neighbouring threads hold in registers, 16 bytes of elements to a vector.
// Of `lanes` threads, each has vectors number lane, lane + lanes and so on.
#pragma once

#include "kernels/parts/element.cuh"

// The fewest threads, a power of 2, that hold a row of this many vectors.
static inline int lanes_for(int64_t vectors, int each) {
    int lanes = 1;
    while ((int64_t)lanes * each < vectors && lanes < 1 << 30)
        lanes *= 2;
    return lanes;
}

CI_DEVICE float sum_within_warp(float x, unsigned lanes) {
#pragma unroll 1
    for (unsigned distance = lanes / 2; distance; distance /= 2)
        x += __shfl_xor_sync(~0u, x, distance);
    return x;
}

// Subtracts the mean, and gives the factor that makes the variance 1. Vectors from `held` on are zeros, and stay so.
// `sum` adds a number over the row's threads.
template <int VECTORS, int N, class Sum>
CI_DEVICE float centre_row(float (&x)[VECTORS][N], int held, float inverse_count, float eps, Sum sum) {
    float sums[4] = {}, squares[4] = {};
#pragma unroll
    for (int i = 0; i < VECTORS * N; i++)
        sums[i % 4] += x[i / N][i % N];
    const float mean = sum((sums[0] + sums[1]) + (sums[2] + sums[3])) * inverse_count;
#pragma unroll
    for (int i = 0; i < VECTORS * N; i++) {
        float &value = x[i / N][i % N];
        value -= i / N < held ? mean : 0;
        squares[i % 4] += value * value;
    }
    return rsqrtf(sum((squares[0] + squares[1]) + (squares[2] + squares[3])) * inverse_count + eps);
}

template <class T>
CI_DEVICE void widen(float (&x)[Element<T>::LANES], uint4 stored) {
    const uint32_t words[] = {stored.x, stored.y, stored.z, stored.w};
#pragma unroll
    for (int i = 0; i < Element<T>::LANES; i++)
        x[i] = element_of<T>(words, i);
}
template <class T>
CI_DEVICE uint4 narrow(const float (&x)[Element<T>::LANES]) {
    uint32_t words[4];
    pack_words<T, Element<T>::LANES>(words, [&](int i) { return x[i]; });
    return {words[0], words[1], words[2], words[3]};
}

// The weights and biases of one vector.
template <class T>
struct Affine {
    static constexpr int N = Element<T>::LANES;
    Vector<float, 4> weight[N / 4], bias[N / 4];

    __device__ __forceinline__ void load(const float *weights, const float *biases, int vector) {
#pragma unroll
        for (int i = 0; i < N / 4; i++) {
            weight[i] = ((const Vector<float, 4> *)weights)[vector * (N / 4) + i];
            bias[i] = ((const Vector<float, 4> *)biases)[vector * (N / 4) + i];
        }
    }
    __device__ __forceinline__ uint4 apply(const float (&centred)[N], float scale) const {
        float y[N];
#pragma unroll
        for (int i = 0; i < N; i++)
            y[i] = centred[i] * scale * weight[i / 4].at[i % 4] + bias[i / 4].at[i % 4];
        return narrow<T>(y);
    }
};
