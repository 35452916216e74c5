// From sums to results, for every kernel. The sums hold the product's scale and shift by now.
#pragma once

#include "kernels/parts/activation.h"
#include "kernels/parts/element.cuh"

// These are within T's rounding of ci_activate, and far cheaper.
CI_DEVICE float fast_sigmoid(float x) { return fast_reciprocal(1 + fast_exp2(-1.44269504f * x)); }

template <class T>
CI_DEVICE float fast_silu(float x) {
    return Element<T>::PAIRED ? fmaf(0.5f * x, fast_tanh(0.5f * x), 0.5f * x) : x * fast_sigmoid(x);
}

// The exact form, x * Phi(x). For 16 bits a polynomial is fitted to atanh(2 * Phi(x) - 1), with an error under 3e-5.
// Floats take formula 26.2.17 of Abramowitz and Stegun for 1 - Phi(|x|), whose error is under 8e-8.
template <class T>
CI_DEVICE float fast_gelu(float x) {
    if constexpr (Element<T>::PAIRED) {
        const float square = fminf(x * x, 50), half_x = 0.5f * x;
        return fmaf(half_x, fast_tanh(x * fmaf(square, fmaf(square, -3.51517e-4f, 3.70056e-2f), 0.797508f)), half_x);
    } else {
        const float t = fast_reciprocal(fmaf(fabsf(x), 0.2316419f, 1));
        const float series =
            t *
            fmaf(t, fmaf(t, fmaf(t, fmaf(t, 0.530702715f, -0.726576014f), 0.710706871f), -0.142248368f), 0.127414796f);
        const float tail = series * fast_exp2(-0.72134752f * x * x);
        return x * (x < 0 ? tail : 1 - tail);
    }
}

template <class T>
CI_DEVICE float fast_tanh_gelu(float x) {
    const float inner = x * fmaf(x * x, 0.03567741f, 0.79788456f);
    return Element<T>::PAIRED ? fmaf(0.5f * x, fast_tanh(inner), 0.5f * x) : x * fast_sigmoid(2 * inner);
}

// Calls `apply` with a function that can be fused and is more than a clamp.
template <class T, class Apply>
CI_DEVICE void with_curve(const ci_activation &a, Apply apply) {
    if (a.function == CI_SILU) {
        apply([](float v) { return fast_silu<T>(v); });
    } else if (a.function == CI_GELU) {
        apply([](float v) { return fast_gelu<T>(v); });
    } else if (a.function == CI_HARD_SWISH) {
        apply([](float v) { return v * __saturatef(fmaf(v, 1.f / 6, 0.5f)); });
    } else if (a.function == CI_LEAKY_RELU) {
        apply([&](float v) { return v < 0 ? a.alpha * v : v; });
    } else if (a.function == CI_HARD_SIGMOID) {
        apply([&](float v) { return ci_clamp(fmaf(v, a.alpha, a.beta), 0, 1); });
    } else if (a.function == CI_SIGMOID) {
        apply([](float v) { return fast_sigmoid(v); });
    } else {
        apply([](float v) { return fast_tanh_gelu<T>(v); });
    }
}

// Applies a function that can be fused to N values, and converts them. It branches once for all of them.
template <class T, int N>
CI_DEVICE void activate_and_pack(const ci_activation &a, const float (&x)[N], Words<T, N> &results) {
    const auto apply = [&](auto function) { pack_words<T, N>(results, [&](int i) { return function(x[i]); }); };
    if (a.function <= CI_CLIP) {
        if constexpr (Element<T>::PAIRED) {
            const uint32_t low = pack_twice<T>(a.min), high = pack_twice<T>(a.max);
#pragma unroll
            for (int i = 0; i < N / 2; i++)
                results[i] = smaller_pairs<T>(larger_pairs<T>(pack<T>(x[2 * i], x[2 * i + 1]), low), high);
        } else {
            apply([&](float v) { return ci_clamp(v, a.min, a.max); });
        }
    } else {
        with_curve<T>(a, apply);
    }
}

// load_residual(words) gives N elements in the order of the sums. It is called only if and when they are needed.
template <class T, int N, class LoadResidual>
CI_DEVICE void finish_sums(const ci_activation &activation, ci_residual_place place, float (&sums)[N],
                           LoadResidual load_residual, Words<T, N> &results) {
    Words<T, N> residual;
    if (place == CI_BEFORE_ACTIVATION) {
        load_residual(residual);
#pragma unroll
        for (int i = 0; i < N; i++)
            sums[i] += element_of<T>(residual, i);
    }
    activate_and_pack<T>(activation, sums, results);
    if (place < CI_AFTER_ACTIVATION)
        return;
    load_residual(residual);
    const bool gates = place == CI_AS_GATE;
#pragma unroll
    for (int i = 0; i < CI_COUNT(residual); i++)
        if constexpr (Element<T>::PAIRED) {
            results[i] = gates ? multiply_pairs<T>(results[i], residual[i]) : add_pairs<T>(results[i], residual[i]);
        } else {
            const float result = element_of<T>(results, i), other = element_of<T>(residual, i);
            results[i] = __float_as_uint(gates ? result * other : result + other);
        }
}

// The same for one value, with the exact functions.
CI_DEVICE float finish_sum(const ci_activation &activation, ci_residual_place place, float sum, float residual) {
    const float result = ci_activate(&activation, place < CI_AFTER_ACTIVATION ? sum + residual : sum);
    return place == CI_AS_GATE ? result * residual : place == CI_AFTER_ACTIVATION ? result + residual : result;
}
