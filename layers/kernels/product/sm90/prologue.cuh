// What can't fold into the weights of the pointwise product after it: a batch norm and activation, as in pre-activated
// and densely connected blocks, or a factor for each image and channel, as after squeeze-and-excite. The warpgroup that
// is about to multiply a stage first applies them to it in place.
#pragma once

#include "batch_norm/batch_norm.h"
#include "kernels/product/sm90/operands.cuh"

struct Prologue {
    const ci_node *norm, *gain; // at most one
    const float *scales, *shifts;
    int channels;
    ci_activation activation;
    const void *gains;
    int gain_pitch, last_image;
    Divisor image_pixels;

    bool exists() const { return norm || gain; }

    // Covers the layers, if only the product reads them, and gives it their input.
    bool match(ci_step *step, ci_product &p) {
        channels = p.in_channels;
        return multiplies_16_bits(step) && ci_product_is_pointwise(&p) && ci_sole_reader(p.input.node) &&
               (ci_node_is(p.input.node, "mul") ? match_gain(step, p) : match_norm(step, p));
    }

    bool match_gain(ci_step *step, ci_product &p) {
        ci_node *mul = p.input.node;
        const ci_shape &shape = mul->tensor.shape;
        const bool first = ci_shape_equal(&mul->inputs[0]->tensor.shape, &shape), dense = ci_node_is(p.head, "dense");
        ci_node *source = mul->inputs[!first];
        const ci_tensor &factors = mul->inputs[first]->tensor;
        const int axis = dense ? shape.rank - 1 : 1;
        if (shape.rank < 3 || !ci_shape_equal(&source->tensor.shape, &shape) || factors.shape.rank != shape.rank ||
            factors.shape.dims[0] != shape.dims[0] || factors.shape.dims[axis] != channels ||
            ci_shape_count(&factors.shape) != shape.dims[0] * channels || factors.strides[axis] != 1 ||
            ci_tensor_span(&factors) > INT32_MAX)
            return false;
        const ci_order order = dense ? ci_order_row_major(shape.rank) : ci_order_channels_last(4);
        const int64_t pitch = ci_tensor_pitch(&source->tensor, order, channels);
        if (!pitch || (pitch | source->offset | channels | factors.strides[0] | mul->inputs[first]->offset) % 8 ||
            ci_is_absorbed(step, mul) || !ci_cover(step, mul))
            return false;
        p.input = {source, pitch}, gain = mul->inputs[first];
        gain_pitch = (int)factors.strides[0], last_image = (int)shape.dims[0] - 1;
        image_pixels = Divisor::of(ci_product_pixels(&p) / shape.dims[0]);
        return true;
    }

    bool match_norm(ci_step *step, ci_product &p) {
        ci_node *last = p.input.node, *first = ci_node_is(last, "activation") ? last->inputs[0] : last;
        activation = first == last ? ci_activation{CI_IDENTITY, 0, 0, -INFINITY, INFINITY} : ci_activation_of(last);
        if (!ci_node_is(p.head, "conv2d") || !ci_node_is(first, "batch_norm") || !ci_sole_reader(first) ||
            ci_is_absorbed(step, first) || activation.function > CI_LAST_FUSED)
            return false;
        ci_node *source = first->inputs[0];
        const int64_t pitch = ci_tensor_pitch(&source->tensor, ci_order_channels_last(4), p.in_channels);
        if (!pitch || (pitch | source->offset) % 8 || !ci_cover(step, last) || !ci_cover(step, first))
            return false;
        p.input = {source, pitch}, norm = first;
        return true;
    }

    cinfer_status prepare(ci_step *step) {
        gains = gain ? gain->tensor.data : nullptr;
        return norm ? ci_batch_norm_constants(step, norm, &scales, &shifts) : CINFER_OK;
    }

#if CI_HOPPER
    // Waits for the stage. A thread takes the same eight channels in each of its rows, whatever the swizzle.
    template <class T, int ROWS>
    __device__ __forceinline__ void normalise(const Ring &ring, uint32_t stage, int step) const {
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
    }
#endif
};

#if CI_HOPPER
// A thread's part in a tile's prologue. Gains come from L2, so it loads them a step ahead, once for each image.
template <class T, int ROWS>
struct TilePrologue {
    static constexpr int OWN_ROWS = ROWS / 16;
    using Piece = Vector<uint32_t, 4>;
    const Prologue &p;
    const int thread = threadIdx.x % 128;
    int offsets[OWN_ROWS];
    Piece gains[OWN_ROWS] = {};

    __device__ __forceinline__ void start(int first_pixel) {
#pragma unroll
        for (int k = 0; k < OWN_ROWS; k++) {
            const int image = p.image_pixels.quotient(first_pixel + thread / 8 + 16 * k);
            offsets[k] = min(image, p.last_image) * p.gain_pitch;
        }
        fetch(0);
    }

    // Waits for the stage.
    __device__ __forceinline__ void apply(const Ring &ring, uint32_t stage, int step) {
        if (p.gains)
            multiply(ring, stage);
        else
            p.normalise<T, ROWS>(ring, stage, step);
        async_fence();
        sync_threads(threadIdx.x / 128, 128);
        fetch(step + 1);
    }

  private:
    __device__ bool starts_image(int k) const { return k == 0 || offsets[k] != offsets[k - 1]; }

    // Channels past the last are zeros, and may have any finite gain.
    __device__ __forceinline__ void fetch(int step) {
        const int first = min(step * Element<T>::STEP_CHANNELS + thread % 8 * 8, p.channels - 8);
        if (p.gains)
#pragma unroll
            for (int k = 0; k < OWN_ROWS; k++)
                if (starts_image(k))
                    gains[k] = *(const Piece *)((const T *)p.gains + offsets[k] + first);
    }

    __device__ __forceinline__ void multiply(const Ring &ring, uint32_t stage) {
        Piece *pieces = &at_address<Piece>(stage + ci_swizzled(thread / 8, thread % 8)), values[OWN_ROWS];
        ring.await();
#pragma unroll
        for (int k = 0; k < OWN_ROWS; k++)
            values[k] = pieces[128 * k];
#pragma unroll
        for (int k = 0; k < OWN_ROWS; k++) {
            if (!starts_image(k))
                gains[k] = gains[k - 1];
#pragma unroll
            for (int i = 0; i < 4; i++)
                values[k].at[i] = multiply_pairs<T>(values[k].at[i], gains[k].at[i]);
            pieces[128 * k] = values[k];
        }
    }
};
#endif
