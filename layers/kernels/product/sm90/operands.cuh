// How the Hopper kernels get a product's operands. One step of the sum covers 128 bytes of one tap's input channels,
// and a projection shortcut that is folded in supplies further steps. Channels past the last arrive as zeros.
#pragma once

#include "device/tensor_map.h"
#include "kernels/parts/ring.cuh"
#include "kernels/product/any/patches.cuh"
#include "kernels/product/tiles.cuh"

constexpr int ROW_BYTES = CI_ROW_BYTES;

template <class Use>
static cinfer_status with_wgmma_type(const ci_step *step, Use use) {
    const ci_dtype input = step->node->inputs[0]->tensor.dtype;
    return ci_is_quantized(input) ? with_type<q8, qu8, e4m3>(input, use)
                                  : with_type<half, bfloat, tfloat>(step->node->precision, use);
}

// A product, and the shortcut that it may have absorbed in place of a residual.
struct Sum {
    ci_product main, shortcut; // shortcut.head may be null
    Patches patches;           // if it has a source, `main` is a pointwise product over the patches

    // Covers a product that these kernels can run.
    bool match(ci_step *step, ci_node *head);
    bool match_shortcut(ci_step *step);
    int steps() const;
};

struct Source {
    CUtensorMap map;
    Divisor chunks, kernel_w; // `chunks` is the steps in a tap
    int stride_h, stride_w, pad_top, pad_left, dilation_h, dilation_w;
    bool pointwise; // the map is then a plain matrix
};

struct Operands {
    Source sources[2];
    const char *weights; // from ci_pack_steps
    int64_t step_bytes;
    int main_steps, steps;
    Divisor out_w, out_h;
    int in_h, kernel_h;
    Divisor dilation_h;
    bool skips; // some tiles may need only some of the filter's rows

    // For tiles of `rows` pixels. It also gives the shift.
    cinfer_status prepare(ci_step *step, const Sum &sum, int rows, ci_filter_order order, const float **shift);

    // The steps that a tile needs: all but the filter's first and last rows, where those meet only padding.
    __device__ int2 steps_for(int first_pixel, int rows) const {
        if (!skips)
            return make_int2(0, steps);
        uint32_t first = out_w.quotient(first_pixel), last = out_w.quotient(first_pixel + rows - 1);
        const int top = out_h.take_remainder(first), bottom = out_h.take_remainder(last);
        if (first != last) // image
            return make_int2(0, steps);
        const Source &s = sources[0];
        const int above = max(s.pad_top - bottom * s.stride_h, 0), below = max(in_h + s.pad_top - top * s.stride_h, 1);
        const int end = min((int)dilation_h.quotient(below - 1) + 1, kernel_h),
                  row_steps = s.kernel_w.value * s.chunks.value;
        return make_int2(min((int)dilation_h.quotient(above + s.dilation_h - 1), end - 1) * row_steps, end * row_steps);
    }

    __device__ const char *weights_at(int step, int channel) const {
        return weights + step * step_bytes + channel * ROW_BYTES;
    }
};

static inline ci_map_source image_source(const void *data, ci_precision precision, int64_t pitch, int channels,
                                         int width, int height, int batch) {
    return {data, precision, 4, {channels, width, height, batch}, {1, pitch, pitch * width, pitch * width * height}};
}

// A map of a tensor's pixels as a matrix, in boxes of `rows` pixels by 64 or 128 bytes.
cinfer_status map_pixels(CUtensorMap *map, const void *data, ci_precision precision, int64_t pitch, int64_t pixels,
                         int channels, int rows, int row_bytes);

#if CI_HOPPER
// Walks the steps of one tile's sum.
template <class T>
struct Cursor {
    int pixel, n, y, x; // the tile's first
    int step = 0;
    uint32_t chunk = 0, tap_x = 0, tap_y = 0;

    __device__ Cursor(const Operands &o, int first_pixel, int first_step = 0) : pixel(first_pixel) {
        uint32_t rest = pixel;
        x = o.out_w.take_remainder(rest);
        y = o.out_h.take_remainder(rest);
        n = rest;
        if (first_step)
            seek(o, first_step);
    }

    __device__ void seek(const Operands &o, int to) {
        const Source &s = o.sources[to >= o.main_steps];
        step = to, tap_y = to >= o.main_steps ? to - o.main_steps : to;
        chunk = s.chunks.take_remainder(tap_y);
        tap_x = s.kernel_w.take_remainder(tap_y);
    }

    // Requests this step's pixels, and moves on. It waits for the kernel ahead itself, as the last thing before the
    // request: whatever came after the wait, such as a first look at the parameters, would delay the whole kernel.
    __device__ void load(const Operands &o, uint32_t to, uint32_t barrier) {
        if (step < o.main_steps)
            load_from(o.sources[0], to, barrier);
        else
            load_from(o.sources[1], to, barrier);
        if (++step == o.main_steps)
            tap_y = 0;
    }

    __device__ void load_from(const Source &s, uint32_t to, uint32_t barrier) {
        if (s.pointwise) {
            wait_for_inputs();
            load_box(to, s.map, barrier, Element<T>::STEP_CHANNELS * chunk, pixel);
        } else {
            wait_for_inputs();
            load_im2col(to, s.map, barrier, Element<T>::STEP_CHANNELS * chunk, x * s.stride_w - s.pad_left,
                        y * s.stride_h - s.pad_top, n, tap_x * s.dilation_w, tap_y * s.dilation_h);
        }
        if (++chunk < s.chunks.value)
            return;
        chunk = 0;
        if (++tap_x == s.kernel_w.value)
            tap_x = 0, tap_y++;
    }
};
#endif
