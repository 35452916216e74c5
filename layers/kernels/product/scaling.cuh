// From sums to results for a product that multiplies in 8 bits. The result's type is chosen at run time, which keeps
// the kernels few.
#pragma once

#include "kernels/parts/epilogue.cuh"
#include "kernels/product/product.h"

CI_DEVICE Vector<float, 4> load_four(const float *constants) {
    return bits_as<Vector<float, 4>>(__ldg((const float4 *)constants));
}

// What a product of T can write: its own family of types, and halves if it MAY_WIDEN.
template <class T, bool MAY_WIDEN, class Use>
CI_DEVICE void on_result_type(ci_dtype dtype, Use use) {
    if constexpr (MAY_WIDEN)
        if (dtype == CI_F16)
            return use(half());
    if constexpr (std::is_same_v<T, e4m3>)
        use(e4m3());
    else if (dtype == CI_QU8)
        use(qu8());
    else
        use(q8());
}

// The sums hold their scale and shift. load(R()) fills `words` with the residual, and store(R()) takes the results from
// there, each as N elements of type R.
template <class T, bool MAY_WIDEN = true, int N, class Load, class Store>
CI_DEVICE void finish_scaled(const ci_scaling &s, const ci_activation &activation, ci_residual_place place,
                             float (&sums)[N], uint32_t *words, Load load, Store store) {
    const auto change = [&](auto function) {
#pragma unroll
        for (int i = 0; i < N; i++)
            sums[i] = function(i);
    };
    const auto add_residual = [&]<class R>(R type) {
        load(type);
        change([&](int i) { return fmaf(element_of<R>(words, i), s.residual_factor, sums[i]); });
    };
    if (place == CI_BEFORE_ACTIVATION)
        on_result_type<T, MAY_WIDEN>(s.residual, add_residual);
    if (activation.function > CI_CLIP)
        with_curve<half>(activation,
                         [&](auto curve) { change([&](int i) { return curve(sums[i]) * s.late_factor; }); });
    else if (s.clamps)
        change([&](int i) { return ci_clamp(sums[i], s.min, s.max); });
    if (place == CI_AFTER_ACTIVATION)
        on_result_type<T, MAY_WIDEN>(s.residual, add_residual);
    on_result_type<T, MAY_WIDEN>(s.output, [&]<class R>(R type) {
        pack_words<R, N>(words, [&](int i) { return sums[i]; });
        store(type);
    });
}
