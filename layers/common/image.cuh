// Channels-last images for kernels in which a thread makes one vector of channels of one output pixel.
#pragma once

#include "common/walk.cuh"

struct Pixel {
    int64_t image;
    int y, x, channel;
    int count; // of channels in the vector; 0 for a thread past the end
};

// The tensors of a CI_LAYOUT_IMAGE layer that keeps its channels.
struct Images {
    static constexpr int THREADS = 128;

    const void *input;
    void *output;
    int64_t in_strides[4], out_strides[4], items;
    WideDivisor vectors, width, height;
    int channels;

    static Images of(const ci_node *node) {
        const int64_t *dims = node->tensor.shape.dims;
        const int64_t vectors = ci_ceil_div(dims[1], 16 / ci_dtype_size(node->tensor.dtype));
        Images images = {ci_input_of(node, 0)->data, node->tensor.data};
        memcpy(images.in_strides, ci_input_of(node, 0)->strides, sizeof images.in_strides);
        memcpy(images.out_strides, node->tensor.strides, sizeof images.out_strides);
        images.items = dims[0] * dims[2] * dims[3] * vectors;
        images.vectors = WideDivisor::of(vectors);
        images.width = WideDivisor::of(dims[3]);
        images.height = WideDivisor::of(dims[2]);
        images.channels = (int)dims[1];
        return images;
    }

    ci_launch_shape grid() const { return grid_for(items, THREADS, THREADS); }

    template <class T>
    __device__ Pixel own_pixel() const {
        int64_t item = (int64_t)blockIdx.x * THREADS + threadIdx.x;
        const bool exists = item < items;
        Pixel pixel;
        pixel.channel = (int)vectors.take_remainder(item) * WIDE<T>;
        pixel.x = (int)width.take_remainder(item);
        pixel.y = (int)height.take_remainder(item);
        pixel.image = item;
        pixel.count = exists ? (int)ci_min(channels - pixel.channel, WIDE<T>) : 0;
        return pixel;
    }

    // The same channels at another place in the input. A whole vector may be loaded from there.
    template <class T>
    __device__ const T *source(const Pixel &pixel, int y, int x) const {
        return (const T *)input + pixel.image * in_strides[0] + y * in_strides[2] + x * in_strides[3] + pixel.channel;
    }

    template <class T>
    __device__ void store(const Pixel &pixel, const Vector<T, WIDE<T>> &vector) const {
        const int64_t at = pixel.image * out_strides[0] + pixel.y * out_strides[2] + pixel.x * out_strides[3];
        store_first((T *)output + at + pixel.channel, vector, pixel.count);
    }
};
