#include "kernels/product/any/patches.cuh"

#include "kernels/parts/ptx.cuh"
#include "kernels/product/impls.h"

namespace {

struct Params {
    ci_product p;
    ci_tensor source;
    void *rows;
    int items;
    Divisor pieces, channels, kernel_w, out_w, out_h; // a row has `pieces` of 16 bytes
};

template <class T, class From>
__global__ void gather_rows(const __grid_constant__ Params q) {
    constexpr int N = 16 / sizeof(T);
    const ci_product &p = q.p;
    const int64_t *strides = q.source.strides;
    wait_for_inputs();
    release_next_kernel();
    CI_GRID_LOOP (item, q.items) {
        uint32_t image = (uint32_t)item, tap = N * q.pieces.take_remainder(image);
        const int left = q.out_w.take_remainder(image) * p.stride_w - p.pad_left;
        const int top = q.out_h.take_remainder(image) * p.stride_h - p.pad_top;
        int channel = q.channels.take_remainder(tap), j = q.kernel_w.take_remainder(tap), i = tap;
        const From *from = (const From *)q.source.data + image * strides[0];
        Vector<T, N> piece;
#pragma unroll
        for (T &element : piece.at) {
            const uint32_t y = top + i * p.dilation_h, x = left + j * p.dilation_w;
            const bool inside = i < p.kernel_h && y < (uint32_t)p.in_h && x < (uint32_t)p.in_w;
            element = (T)(inside ? (float)from[channel * strides[1] + y * strides[2] + x * strides[3]] : 0.f);
            if (++channel == p.in_channels)
                channel = 0, j++;
            if (j == p.kernel_w)
                j = 0, i++;
        }
        ((Vector<T, N> *)q.rows)[item] = piece;
    }
}

int64_t row_length(const ci_product &p) { return (int64_t)p.kernel_h * p.kernel_w * p.in_channels; }
int64_t row_pieces(const ci_product &p) { return ci_ceil_div(row_length(p), ci_dtype_lanes(p.head->tensor.dtype)); }

} // namespace

void Patches::match(ci_step *step, ci_product &product) {
    const int64_t pieces = row_pieces(product);
    if (product.in_channels > 4 || product.groups > 1 || (int64_t)product.kernel_h * product.kernel_w <= 49 ||
        (double)pieces * (double)ci_product_pixels(&product) > CI_MAX_PIXELS / 8)
        return;
    p = product;
    source = ci_product_source(step, &p);
    step->scratch_bytes = bytes();
    product.input = {nullptr, ci_dtype_lanes(p.head->tensor.dtype) * pieces};
    product.in_channels = (int)row_length(p);
    product.in_h = p.out_h, product.in_w = p.out_w;
    product.kernel_h = product.kernel_w = product.stride_h = product.stride_w = 1;
    product.pad_top = product.pad_left = 0;
}

size_t Patches::bytes() const { return source ? 16 * row_pieces(p) * ci_product_pixels(&p) : 0; }

double Patches::cost(const ci_step *step) const {
    return source ? 2 + 3 * bytes() / step->context->device.rates.bytes : 0;
}

cinfer_status Patches::gather(ci_step *step) const {
    if (!source)
        return CINFER_OK;
    const Params q = {p,
                      source->tensor,
                      step->scratch,
                      (int)(bytes() / 16),
                      Divisor::of(row_pieces(p)),
                      Divisor::of(p.in_channels),
                      Divisor::of(p.kernel_w),
                      Divisor::of(p.out_w),
                      Divisor::of(p.out_h)};
    return with_any_type(p.head->tensor.dtype, [&]<class T>() {
        return with_any_type(source->tensor.dtype, [&]<class From>() {
            return launch(step, gather_rows<T, From>, strided_grid(step, q.items, 128), q);
        });
    });
}
