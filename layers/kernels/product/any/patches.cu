#include "kernels/product/any/patches.cuh"

#include "kernels/parts/ptx.cuh"
#include "kernels/product/impls.h"

namespace {

struct Params {
    ci_product p;
    ci_tensor source;
    Vector<half, 8> *rows;
    int items;
    Divisor pieces, channels, kernel_w, out_w, out_h; // a row has `pieces` of eight elements
};

template <class T>
__global__ void gather_rows(const __grid_constant__ Params q) {
    const ci_product &p = q.p;
    const int64_t *strides = q.source.strides;
    wait_for_inputs();
    release_next_kernel();
    CI_GRID_LOOP (item, q.items) {
        uint32_t image = (uint32_t)item, tap = 8 * q.pieces.take_remainder(image);
        const int left = q.out_w.take_remainder(image) * p.stride_w - p.pad_left;
        const int top = q.out_h.take_remainder(image) * p.stride_h - p.pad_top;
        int channel = q.channels.take_remainder(tap), j = q.kernel_w.take_remainder(tap), i = tap;
        const T *from = (const T *)q.source.data + image * strides[0];
        Vector<half, 8> piece;
#pragma unroll
        for (half &element : piece.at) {
            const uint32_t y = top + i * p.dilation_h, x = left + j * p.dilation_w;
            const bool inside = i < p.kernel_h && y < (uint32_t)p.in_h && x < (uint32_t)p.in_w;
            element = (half)(inside ? from[channel * strides[1] + y * strides[2] + x * strides[3]] : T(0.f));
            if (++channel == p.in_channels)
                channel = 0, j++;
            if (j == p.kernel_w)
                j = 0, i++;
        }
        q.rows[item] = piece;
    }
}

int64_t row_length(const ci_product &p) { return (int64_t)p.kernel_h * p.kernel_w * p.in_channels; }

} // namespace

void Patches::match(ci_step *step, ci_product &product) {
    const int64_t pieces = ci_ceil_div(row_length(product), 8);
    if (product.in_channels > 4 || product.groups > 1 || (int64_t)product.kernel_h * product.kernel_w <= 49 ||
        (double)pieces * (double)ci_product_pixels(&product) > CI_MAX_PIXELS / 8)
        return;
    p = product;
    source = ci_product_source(step, &p);
    step->scratch_bytes = 16 * pieces * ci_product_pixels(&p);
    product.input = {nullptr, 8 * pieces};
    product.in_channels = (int)row_length(p);
    product.in_h = p.out_h, product.in_w = p.out_w;
    product.kernel_h = product.kernel_w = product.stride_h = product.stride_w = 1;
    product.pad_top = product.pad_left = 0;
}

cinfer_status Patches::gather(ci_step *step) const {
    const Params q = {p,
                      source->tensor,
                      (Vector<half, 8> *)step->scratch,
                      (int)(step->scratch_bytes / 16),
                      Divisor::of(ci_ceil_div(row_length(p), 8)),
                      Divisor::of(p.in_channels),
                      Divisor::of(p.kernel_w),
                      Divisor::of(p.out_w),
                      Divisor::of(p.out_h)};
    return launch(step, source->tensor.dtype == CI_F32 ? gather_rows<float> : gather_rows<half>,
                  strided_grid(step, q.items, 128), q);
}
