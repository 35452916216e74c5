#include "common/image.cuh"
#include "resize/resize.h"

namespace {

struct Params {
    Images images;
    ci_resizing tables;
};

template <class T, int TAPS>
__global__ void __launch_bounds__(Images::THREADS) resize(const __grid_constant__ Params p) {
    constexpr int N = WIDE<T>;
    const Pixel pixel = p.images.own_pixel<T>();
    const ci_resize_taps rows = p.tables.rows[pixel.y], columns = p.tables.columns[pixel.x];
    wait_for_inputs();
    release_next_kernel();
    if (!pixel.count)
        return;
    float sums[N];
#pragma unroll
    for (int k = 0; k < TAPS * TAPS; k++) {
        const auto tap =
            *(const Vector<T, N> *)p.images.source<T>(pixel, rows.index[k / TAPS], columns.index[k % TAPS]);
        const float weight = rows.weight[k / TAPS] * columns.weight[k % TAPS];
#pragma unroll
        for (int i = 0; i < N; i++)
            sums[i] = k ? sums[i] + weight * (float)tap.at[i] : weight * (float)tap.at[i];
    }
    p.images.store<T>(pixel, narrowed<T>(sums));
}

// Nearest resizing of 8 bits, whatever they stand for.
__global__ void __launch_bounds__(Images::THREADS) pick_bytes(const __grid_constant__ Params p) {
    const Pixel pixel = p.images.own_pixel<uint8_t>();
    const int y = p.tables.rows[pixel.y].index[0], x = p.tables.columns[pixel.x].index[0];
    wait_for_inputs();
    release_next_kernel();
    if (pixel.count)
        p.images.store<uint8_t>(pixel, *(const Vector<uint8_t, 16> *)p.images.source<uint8_t>(pixel, y, x));
}

template <class T>
auto kernel_for(int taps) {
    return taps == 1 ? resize<T, 1> : taps == 2 ? resize<T, 2> : resize<T, 4>;
}

} // namespace

cinfer_status ci_resize_on_gpu(ci_step *step, const ci_resizing *resizing) {
    const Params p = {Images::of(step->node), *resizing};
    if (ci_is_quantized(step->node->tensor.dtype))
        return launch(step, pick_bytes, p.images.grid(), p);
    return with_any_type(step->node->tensor.dtype,
                         [&]<class T>() { return launch(step, kernel_for<T>(resizing->taps), p.images.grid(), p); });
}
