// A group's statistics from those of its channels, which a warp's lanes take in turn.
#pragma once

#include "kernels/parts/ptx.cuh"

struct GroupMoments {
    float mean, reciprocal_spread;

    // A channel's sum of squares is taken about its own mean.
    static __device__ GroupMoments of(const float *means, const float *squares, int64_t channels, float pixels,
                                      float eps) {
        const auto average = [&](auto term) {
            float sum = 0;
            for (int64_t c = threadIdx.x % 32; c < channels; c += 32)
                sum += term(c);
#pragma unroll
            for (int partner = 1; partner < 32; partner *= 2)
                sum += __shfl_xor_sync(~0u, sum, partner);
            return sum / (float)channels;
        };
        const float mean = means[0] + average([&](int64_t c) { return means[c] - means[0]; }), share = 1 / pixels;
        const float variance =
            average([&](int64_t c) { return squares[c] * share + (means[c] - mean) * (means[c] - mean); });
        return {mean, 1 / sqrtf(variance + eps)};
    }

    // The weight and the bias may be null.
    __device__ void fold(const float *weight, const float *bias, int64_t channel, float &scale, float &shift) const {
        scale = weight ? weight[channel] * reciprocal_spread : reciprocal_spread;
        shift = (bias ? bias[channel] : 0) - mean * scale;
    }
};
