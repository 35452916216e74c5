// How fp16 kernels finish a product. The activations are within fp16's rounding of ci_activate, and far cheaper.
#pragma once

#include "kernels/parts/swizzle.cuh"
#include "kernels/product/product.h"

CI_DEVICE float fast_sigmoid(float x) { return fast_reciprocal(1 + fast_exp2(-1.44269504f * x)); }

// The exact form, x * Phi(x), with a polynomial fitted to atanh(2 * Phi(x) - 1): the fit's error is under 3e-5.
CI_DEVICE float fast_gelu(float x) {
    const float square = fminf(x * x, 50), half_x = 0.5f * x;
    return fmaf(half_x, fast_tanh(x * fmaf(square, fmaf(square, -3.51517e-4f, 3.70056e-2f), 0.797508f)), half_x);
}

CI_DEVICE float fast_silu(float x) { return fmaf(0.5f * x, fast_tanh(0.5f * x), 0.5f * x); }

// Applies a function that can be fused to N values, and packs them in pairs. It branches once for all of them.
template <int N>
CI_DEVICE void activate_and_pack(const ci_activation &a, const float (&x)[N], uint32_t (&packed)[N / 2]) {
    const auto apply = [&](auto function) {
#pragma unroll
        for (int i = 0; i < N / 2; i++)
            packed[i] = pack_halves(function(x[2 * i]), function(x[2 * i + 1]));
    };
    if (a.function <= CI_CLIP) {
        const half2 low = __float2half2_rn(a.min), high = __float2half2_rn(a.max);
#pragma unroll
        for (int i = 0; i < N / 2; i++)
            packed[i] =
                bits_as<uint32_t>(__hmin2_nan(__hmax2_nan(__floats2half2_rn(x[2 * i], x[2 * i + 1]), low), high));
    } else if (a.function == CI_SILU) {
        apply([](float v) { return fast_silu(v); });
    } else if (a.function == CI_GELU) {
        apply([](float v) { return fast_gelu(v); });
    } else if (a.function == CI_HARD_SWISH) {
        apply([](float v) { return v * __saturatef(fmaf(v, 1.f / 6, 0.5f)); });
    } else if (a.function == CI_LEAKY_RELU) {
        apply([&](float v) { return v < 0 ? a.alpha * v : v; });
    } else if (a.function == CI_HARD_SIGMOID) {
        apply([&](float v) { return ci_clamp(fmaf(v, a.alpha, a.beta), 0, 1); });
    } else if (a.function == CI_SIGMOID) {
        apply([](float v) { return fast_sigmoid(v); });
    } else {
        apply([](float v) { return v * fast_sigmoid(v * fmaf(v * v, 0.07135482f, 1.59576912f)); });
    }
}

// Where a product's sums go.
struct Outlet {
    half *output;
    const half *residual; // or null
    const float *shift;
    int64_t output_pitch, residual_pitch;
    int pixels, channels;
    ci_activation activation;

    // All but `shift`, once the tensors have their places.
    static Outlet of(const ci_product &p) {
        return {(half *)ci_pixels_data(p.output),
                (const half *)ci_pixels_data(p.residual),
                nullptr,
                p.output.pitch,
                p.residual.pitch,
                (int)ci_product_pixels(&p),
                p.out_channels,
                p.activation};
    }

    // Stores a pixel's channels from `first`, a multiple of 8, as far as they exist.
    __device__ void store_eight(int pixel, int first, const uint32_t (&packed)[4]) const {
        half *to = output + pixel * output_pitch + first;
        if (first + 8 <= channels) {
            // nvcc would split a plain store into four, to share them with the other branch.
            __stcg((uint4 *)to, make_uint4(packed[0], packed[1], packed[2], packed[3]));
            return;
        }
#pragma unroll
        for (int i = 0; i < 7; i++)
            if (first + i < channels)
                to[i] = bits_as<half>((uint16_t)(packed[i / 2] >> i % 2 * 16));
    }

    __device__ void finish_eight(int pixel, int first, float (&sums)[8]) const {
        if (pixel >= pixels || first >= channels)
            return;
        using Halves = Vector<half, 8>;
        const Halves added = residual ? *(const Halves *)(residual + pixel * residual_pitch + first) : Halves{};
#pragma unroll
        for (int i = 0; i < 8; i++)
            sums[i] += ((const Vector<float, 4> *)(shift + first))[i / 4].at[i % 4] + (float)added.at[i];
        uint32_t packed[4];
        activate_and_pack(activation, sums, packed);
        store_eight(pixel, first, packed);
    }
};

// mma leaves a lane two adjacent columns in each of four 8-column tiles. With column i holding channel
// adjacent_channel(i), they are eight adjacent channels of the 32. The function is its own inverse.
CI_INLINE int adjacent_channel(int column) {
    return column / 32 * 32 + column % 8 / 2 * 8 + column % 32 / 8 * 2 + column % 2;
}
