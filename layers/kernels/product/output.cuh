// Where a product's results go, for kernels that store them from registers.
#pragma once

#include "kernels/parts/epilogue.cuh"
#include "kernels/product/product.h"

template <int N>
CI_DEVICE Vector<float, N> load_constants(const float *from) {
    return bits_as<Vector<float, N>>(__ldg((const std::conditional_t<N == 2, float2, float4> *)from));
}

// finish_sums for an output in 8 bits, whose residual has 8 bits too. The sums hold their scale and shift.
template <int N, class LoadResidual>
CI_DEVICE void finish_in_8_bits(const ci_scaling &s, const ci_activation &activation, ci_residual_place place,
                                float (&sums)[N], LoadResidual load_residual, uint32_t *results) {
    const auto change = [&](auto function) {
#pragma unroll
        for (int i = 0; i < N; i++)
            sums[i] = function(i);
    };
    const auto add_residual = [&] {
        load_residual(results);
        on_quantized_type(s.residual, [&]<class T>() {
            change([&](int i) { return fmaf(element_of<T>(results, i), s.residual_factor, sums[i]); });
        });
    };
    if (place == CI_BEFORE_ACTIVATION)
        add_residual();
    if (activation.function > CI_CLIP)
        with_curve<half>(activation,
                         [&](auto curve) { change([&](int i) { return curve(sums[i]) * s.late_factor; }); });
    else if (s.clamps)
        change([&](int i) { return fminf(fmaxf(sums[i], s.min), s.max); });
    if (place == CI_AFTER_ACTIVATION)
        add_residual();
    on_quantized_type(s.output, [&]<class T>() { pack_words<T, N>(results, [&](int i) { return sums[i]; }); });
}

struct Output {
    void *data;
    const void *residual;
    const float *shift;
    int64_t pitch, residual_pitch;
    int pixels, channels;
    ci_activation activation;
    ci_residual_place residual_place;
    const float *spreads; // or null: see spreads.cuh
    ci_scaling scaling;

    // All but `shift`, `spreads` and `scaling`, once the tensors have their places.
    static Output of(const ci_product &p) {
        return {ci_pixels_data(p.output), ci_pixels_data(p.residual), nullptr,        p.output.pitch,
                p.residual.pitch,         (int)ci_product_pixels(&p), p.out_channels, p.activation,
                p.residual_place};
    }

    // For sums that started from a residual before the activation.
    __device__ ci_residual_place late_residual() const {
        return residual_place == CI_AFTER_ACTIVATION ? CI_AFTER_ACTIVATION : CI_NO_RESIDUAL;
    }

    // These move a pixel's eight channels from `first` on, 16 bytes at a time, as far as those hold any below `end`.
    template <class T>
    __device__ void load_residual(int pixel, int first, int end, uint32_t *words) const {
        const T *from = (const T *)residual + pixel * residual_pitch + first;
#pragma unroll
        for (int i = 0; i < 8; i += Element<T>::LANES, words += 4) {
            const uint4 piece = first + i < end ? *(const uint4 *)(from + i) : uint4{};
            words[0] = piece.x, words[1] = piece.y, words[2] = piece.z, words[3] = piece.w;
        }
    }
    template <class T>
    __device__ void store(int pixel, int first, int end, const uint32_t *words) const {
        T *to = (T *)data + pixel * pitch + first;
#pragma unroll
        for (int i = 0; i < 8; i += Element<T>::LANES, words += 4)
            if (first + i < end)
                __stcg((uint4 *)(to + i), make_uint4(words[0], words[1], words[2], words[3]));
    }

    // Finishes and stores a quantised product's sums: eight from each of the channels `first`, first + 32 and so on,
    // for each pixel in turn. A pixel of -1 doesn't exist.
    template <int PIXELS, int N>
    __device__ __forceinline__ void finish_quantized(const int (&at)[PIXELS], int first, float (&sums)[N]) const {
        constexpr int RUNS = N / 8 / PIXELS;
#pragma unroll
        for (int i = 0; i < N; i++) {
            const int channel = first + i / 8 % RUNS * 32 + i % 8 / 4 * 4;
            sums[i] = fmaf(sums[i], load_constants<4>(scaling.scales + channel).at[i % 4],
                           load_constants<4>(shift + channel).at[i % 4]);
        }
        const auto finish = [&]<int WORDS>(uint32_t(&words)[WORDS], auto compute) {
            using Run = Vector<uint32_t, 8 * WORDS / N>;
            const auto for_runs = [&](const void *tensor, int64_t tensor_pitch, auto visit) {
#pragma unroll
                for (int i = 0; i < N / 8; i++)
                    visit(i * sizeof(Run) / 4, at[i / RUNS] >= 0 && first + i % RUNS * 32 < channels,
                          (Run *)tensor + (at[i / RUNS] * tensor_pitch + first) / 8 + i % RUNS * 4);
            };
            compute([&](uint32_t *to) {
                for_runs(residual, residual_pitch, [&](int word, bool exists, const Run *from) {
                    const Run run = exists ? *from : Run{};
                    memcpy(to + word, &run, sizeof run);
                });
            });
            for_runs(data, pitch, [&](int word, bool exists, Run *to) {
                Run run;
                memcpy(&run, words + word, sizeof run);
                if (exists)
                    *to = run;
            });
        };
        uint32_t halves[N / 2], bytes[N / 4];
        if (scaling.output == CI_F16)
            finish(halves, [&](auto load) { finish_sums<half>(activation, residual_place, sums, load, halves); });
        else
            finish(bytes, [&](auto load) { finish_in_8_bits(scaling, activation, residual_place, sums, load, bytes); });
    }
};
