// Where a product's results go, for kernels that store them from registers.
#pragma once

#include "kernels/product/scaling.cuh"

struct Output {
    void *data;
    const void *residual;
    const float *shift;
    int64_t pitch, residual_pitch;
    int pixels, channels;
    ci_activation activation;
    ci_residual_place residual_place;
    ci_scaling scaling;

    // All but `shift` and `scaling`, once the tensors have their places.
    static Output of(const ci_product &p) {
        return {ci_pixels_data(p.output), ci_pixels_data(p.residual), nullptr,        p.output.pitch,
                p.residual.pitch,         (int)ci_product_pixels(&p), p.out_channels, p.activation,
                p.residual_place};
    }

    // For sums that started from a residual before the activation.
    __device__ ci_residual_place late_residual() const {
        return residual_place == CI_BEFORE_ACTIVATION ? CI_NO_RESIDUAL : residual_place;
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
    template <class T, int PIXELS, int N>
    __device__ __forceinline__ void finish_quantized(const int (&at)[PIXELS], int first, float (&sums)[N]) const {
        constexpr int RUNS = N / 8 / PIXELS;
#pragma unroll
        for (int i = 0; i < N; i++) {
            const int channel = first + i / 8 % RUNS * 32 + i % 8 / 4 * 4;
            sums[i] =
                fmaf(sums[i], load_four(scaling.scales + channel).at[i % 4], load_four(shift + channel).at[i % 4]);
        }
        uint32_t words[N / 2];
        const auto for_runs = [&]<class R>(const R *tensor, int64_t tensor_pitch, auto visit) {
            using Run = Vector<uint32_t, 2 * sizeof(R)>;
#pragma unroll
            for (int i = 0; i < N / 8; i++)
                visit(words + 2 * sizeof(R) * i, at[i / RUNS] >= 0 && first + i % RUNS * 32 < channels,
                      (Run *)(tensor + at[i / RUNS] * tensor_pitch + first + i % RUNS * 32));
        };
        const auto load = [&]<class R>(R) {
            for_runs((const R *)residual, residual_pitch, []<class Run>(uint32_t *to, bool exists, Run *from) {
                const Run run = exists ? *from : Run{};
                memcpy(to, &run, sizeof run);
            });
        };
        finish_scaled<T>(scaling, activation, residual_place, sums, words, load, [&]<class R>(R) {
            for_runs((const R *)data, pitch, []<class Run>(uint32_t *from, bool exists, Run *to) {
                Run run;
                memcpy(&run, from, sizeof run);
                if (exists)
                    *to = run;
            });
        });
    }
};
