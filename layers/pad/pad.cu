#include "common/walk.cuh"
#include "pad/pad.h"

namespace {

constexpr int THREADS = 256;

struct Params {
    ci_padding padding;
    WideDivisor dims[CI_MAX_RANK]; // in items
};

template <class T, int N>
__global__ void __launch_bounds__(THREADS) pad(const __grid_constant__ Params params) {
    const ci_padding &p = params.padding;
    int64_t item = (int64_t)blockIdx.x * THREADS + threadIdx.x, from = 0, to = 0;
    int count = 0;
    bool constant = false;
    for (int i = 0; i < p.rank; i++) {
        const int64_t index = params.dims[i].take_remainder(item) * (i ? 1 : N);
        const int64_t source = ci_pad_source(p.mode, &p.axes[i], index);
        count = i ? count : (int)ci_min(p.axes[0].out - index, N);
        constant |= source < 0;
        from += source * p.axes[i].in_stride;
        to += index * p.axes[i].out_stride;
    }
    wait_for_inputs();
    release_next_kernel();
    if (item) // past the end
        return;
    Vector<T, N> values;
#pragma unroll
    for (int i = 0; i < N; i++)
        values.at[i] = (T)p.value;
    store_first((T *)p.output + to, constant ? values : load_first<N>((const T *)p.input + from, count), count);
}

// Vectors need an innermost axis that is not padded.
template <class T>
cinfer_status launch_pad(ci_step *step, const ci_padding &p) {
    const ci_pad_axis &inner = p.axes[0];
    bool wide = inner.in == inner.out && inner.in_stride == 1 && inner.out_stride == 1 &&
                ((uintptr_t)p.input | (uintptr_t)p.output) % 16 == 0;
    for (int i = 1; i < p.rank; i++)
        wide = wide && (p.axes[i].in_stride | p.axes[i].out_stride) % WIDE<T> == 0;
    Params params = {p};
    int64_t items = 1;
    for (int i = 0; i < p.rank; i++) {
        params.dims[i] = WideDivisor::of(ci_ceil_div(p.axes[i].out, wide && !i ? WIDE<T> : 1));
        items *= params.dims[i].value;
    }
    return launch(step, wide ? pad<T, WIDE<T>> : pad<T, 1>, grid_for(items, THREADS, THREADS), params);
}

} // namespace

cinfer_status ci_pad_on_gpu(ci_step *step, const ci_padding *padding) {
    return with_any_type(step->node->tensor.dtype, [&]<class T>() { return launch_pad<T>(step, *padding); });
}
