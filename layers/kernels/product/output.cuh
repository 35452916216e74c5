// Where a product's results go, for kernels that store them from registers.
#pragma once

#include "kernels/parts/epilogue.cuh"
#include "kernels/product/product.h"

struct Output {
    void *data;
    const void *residual;
    const float *shift;
    int64_t pitch, residual_pitch;
    int pixels, channels;
    ci_activation activation;
    ci_residual_place residual_place;
    const float *spreads; // or null: see spreads.cuh

    // All but `shift` and `spreads`, once the tensors have their places.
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
};
