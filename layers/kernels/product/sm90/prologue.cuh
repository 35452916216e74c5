// A batch norm and activation in front of a pointwise product, as in pre-activated and densely connected blocks. They
// can't fold into the weights, so the warpgroup that is about to multiply a stage first applies them to it in place.
#pragma once

#include "batch_norm/batch_norm.h"
#include "kernels/product/sm90/operands.cuh"

struct Prologue {
    const ci_node *norm; // or null
    const float *scales, *shifts;
    int channels;
    ci_activation activation;

    // Covers the two layers, if only the product reads them, and gives it their input.
    bool match(ci_step *step, ci_product &p) {
        ci_node *last = p.input.node, *first = ci_node_is(last, "activation") ? last->inputs[0] : last;
        activation = first == last ? ci_activation{CI_IDENTITY, 0, 0, -INFINITY, INFINITY} : ci_activation_of(last);
        if (!multiplies_16_bits(step) || !ci_node_is(p.head, "conv2d") || !ci_product_is_pointwise(&p) ||
            !ci_node_is(first, "batch_norm") || !ci_sole_reader(first) || !ci_sole_reader(last) ||
            ci_is_absorbed(step, first) || activation.function > CI_LAST_FUSED)
            return false;
        ci_node *source = first->inputs[0];
        const int64_t pitch = ci_tensor_pitch(&source->tensor, ci_order_channels_last(4), p.in_channels);
        if (!pitch || (pitch | source->offset) % 8 || !ci_cover(step, last) || !ci_cover(step, first))
            return false;
        p.input = {source, pitch}, norm = first, channels = p.in_channels;
        return true;
    }

    cinfer_status prepare(ci_step *step) {
        return norm ? ci_batch_norm_constants(step, norm, &scales, &shifts) : CINFER_OK;
    }

#if CI_HOPPER
    // Waits for the stage. A thread takes the same eight channels in each of its rows, whatever the swizzle.
    template <class T, int ROWS>
    __device__ __forceinline__ void apply(const Ring &ring, uint32_t stage, int step, int barrier) const {
        constexpr int AT_ONCE = 4;
        const int thread = threadIdx.x % 128, first = step * Element<T>::STEP_CHANNELS + thread % 8 * 8;
        Vector<float, 4> scale[2] = {}, shift[2] = {};
        for (int i = 0; i < 2 && first < channels; i++)
            scale[i] = ((const Vector<float, 4> *)(scales + first))[i],
            shift[i] = ((const Vector<float, 4> *)(shifts + first))[i];
        ring.await();
#pragma unroll 1
        for (int row = 0; row < ROWS; row += 16 * AT_ONCE) {
            Vector<uint32_t, 4> *pieces =
                &at_address<Vector<uint32_t, 4>>(stage + row * ROW_BYTES + ci_swizzled(thread / 8, thread % 8));
            float values[8 * AT_ONCE];
            uint32_t words[4 * AT_ONCE];
#pragma unroll
            for (int k = 0; k < AT_ONCE; k++) {
                const Vector<uint32_t, 4> piece = pieces[128 * k];
#pragma unroll
                for (int i = 0; i < 8; i++)
                    values[8 * k + i] = element_of<T>(piece.at, i) * scale[i / 4].at[i % 4] + shift[i / 4].at[i % 4];
            }
            activate_and_pack<T>(activation, values, words);
#pragma unroll
            for (int k = 0; k < AT_ONCE; k++)
                pieces[128 * k] = {{words[4 * k], words[4 * k + 1], words[4 * k + 2], words[4 * k + 3]}};
        }
        async_fence();
        sync_threads(barrier, 128);
    }
#endif
};
