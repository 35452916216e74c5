// One thread for each output element. It serves any groups.
#include "common/walk.cuh"
#include "conv_transpose2d/conv_transpose2d.h"

namespace {

constexpr int THREADS = 256;

struct Params {
    ci_transposed t;
    WideDivisor channels, width, height;
};

template <class T>
__global__ void __launch_bounds__(THREADS) transposed_direct(const __grid_constant__ Params p) {
    const ci_transposed &t = p.t;
    int64_t n = (int64_t)blockIdx.x * THREADS + threadIdx.x;
    const int o = (int)p.channels.take_remainder(n), x = (int)p.width.take_remainder(n),
              y = (int)p.height.take_remainder(n);
    const int ins = t.in_channels / t.groups, group = o / (t.out_channels / t.groups);
    const int64_t *from = t.input.strides, *to = t.output.strides;
    wait_for_inputs();
    release_next_kernel();
    if (n >= t.output.shape.dims[0])
        return;
    float sum = t.bias ? t.bias[o] : 0;
    for (int i = 0; i < t.rows.kernel; i++) {
        const int row = ci_spread_source(&t.rows, y, i);
        for (int j = 0; row >= 0 && j < t.columns.kernel; j++) {
            const int column = ci_spread_source(&t.columns, x, j);
            const T *pixel = (const T *)t.input.data + n * from[0] + row * from[2] + column * from[3] + group * ins;
            const float *weights =
                (const float *)t.weights + ((int64_t)i * t.columns.kernel + j) * ins * t.out_channels + o;
            for (int64_t c = 0; column >= 0 && c < ins; c++)
                sum += (float)pixel[c] * weights[c * t.out_channels];
        }
    }
    ((T *)t.output.data)[n * to[0] + y * to[2] + x * to[3] + o] = (T)sum;
}

void propose(ci_step *step) { ci_offer(step, ci_plain_roofline(step, 0.2, 0.032)); }

cinfer_status run(ci_step *step) {
    const ci_transposed &t = *(const ci_transposed *)step->state;
    const Params p = {t, WideDivisor::of(t.out_channels), WideDivisor::of(t.columns.out), WideDivisor::of(t.rows.out)};
    return with_any_type(step->node->tensor.dtype, [&]<class T>() {
        return launch(step, transposed_direct<T>, grid_for(ci_shape_count(&t.output.shape), THREADS, THREADS), p);
    });
}

} // namespace

extern "C" const ci_impl ci_conv_transpose2d_direct = {.name = "conv_transpose2d_direct",
                                                       .backend = CI_NATIVE,
                                                       .state_size = sizeof(ci_transposed),
                                                       .propose = propose,
                                                       .prepare = ci_transposed_prepare,
                                                       .run = run};
