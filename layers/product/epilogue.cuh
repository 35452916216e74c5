// Activations for fp16 kernels: within fp16's rounding of ci_activate, at a fraction of its cost.
#pragma once

#include "activation/activation.h"
#include "cuda/kernel.cuh"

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
            packed[i] = bits_as<uint32_t>(__hmin2_nan(__hmax2_nan(__floats2half2_rn(x[2 * i], x[2 * i + 1]), low), high));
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
