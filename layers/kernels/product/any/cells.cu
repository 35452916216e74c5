#include "kernels/product/any/cells.cuh"

#include "kernels/product/impls.h"

#include <stdlib.h>

namespace {

constexpr int MOST_CHANNELS = 4, MOST_STRIDE = 8, MOST_TAPS = 64;

int taps_h(const ci_product &p) { return (int)ci_ceil_div(p.kernel_h, p.stride_h); }
int taps_w(const ci_product &p) { return (int)ci_ceil_div(p.kernel_w, p.stride_w); }
int cell_channels(const ci_product &p) { return p.stride_h * p.stride_w * p.in_channels; }

struct Regrouping {
    const ci_product &p;
    int64_t padded, count; // the elements of a tap, and of a filter
    float *filter;
    ci_filter_visit visit;
    void *argument;
};

void regroup(void *argument, int k, const float *written, int64_t) {
    const auto &r = *(const Regrouping *)argument;
    const ci_product &p = r.p;
    for (int i = 0; i < p.kernel_h; i++)
        for (int j = 0; j < p.kernel_w; j++)
            for (int c = 0; c < p.in_channels; c++) {
                const int tap = i / p.stride_h * taps_w(p) + j / p.stride_w;
                const int pixel = i % p.stride_h * p.stride_w + j % p.stride_w;
                r.filter[tap * r.padded + pixel * p.in_channels + c] = *written++;
            }
    r.visit(r.argument, k, r.filter, r.count);
}

} // namespace

bool Cells::match(ci_step *step, ci_product &p) {
    const int64_t taps = (int64_t)taps_h(p) * taps_w(p);
    if (p.in_channels > MOST_CHANNELS || p.groups > 1 || (int64_t)p.kernel_h * p.kernel_w <= 49 || taps == 1 ||
        taps > MOST_TAPS || p.stride_h * (int64_t)p.stride_w == 1 || ci_max(p.stride_h, p.stride_w) > MOST_STRIDE ||
        ci_max(p.dilation_h, p.dilation_w) > 1)
        return false;
    const int height = p.out_h + taps_h(p) - 1, width = p.out_w + taps_w(p) - 1;
    const int64_t pitch = ci_round_up(cell_channels(p), ci_dtype_lanes(p.head->tensor.dtype));
    if ((double)p.batch * height * width * (double)pitch > CI_MAX_PIXELS)
        return false;
    written = p;
    patches = {p, ci_product_source(step, &p)};
    patches.p.kernel_h = p.stride_h, patches.p.kernel_w = p.stride_w;
    patches.p.out_h = height, patches.p.out_w = width;
    step->scratch_bytes = patches.bytes();

    p.input = {nullptr, pitch};
    p.in_h = height, p.in_w = width, p.in_channels = cell_channels(written);
    p.kernel_h = taps_h(written), p.kernel_w = taps_w(written);
    p.stride_h = p.stride_w = 1;
    p.pad_top = p.pad_left = 0;
    return true;
}

cinfer_status Cells::visit_filters(int multiple, ci_filter_visit visit, void *argument) const {
    const int64_t padded = ci_round_up(cell_channels(written), multiple),
                  count = padded * taps_h(written) * taps_w(written);
    Regrouping r = {written, padded, count, (float *)calloc(count, sizeof(float)), visit, argument};
    const cinfer_status status = r.filter ? ci_product_visit_filters(&written, 1, regroup, &r) : ci_no_memory();
    free(r.filter);
    return status;
}
