// Depthwise convolution on CUDA cores, for any number of channels, in any type.
#include "kernels/parts/epilogue.cuh"
#include "kernels/product/sm80/block.h"

#include <stdlib.h>

namespace {

// A thread computes LANES adjacent channels of RUN adjacent pixels, and so loads each input once for a filter row.
constexpr int LANES = 4, RUN = 4, THREADS = 128;

struct Params {
    const void *input;
    void *output;
    const float *taps; // [kernel * kernel + 1][quads * LANES]; the last row is the shift
    int64_t in_pitch, out_pitch;
    int in_h, in_w, out_w, pad_top, pad_left;
    uint32_t items;
    Divisor quads, runs, rows;
    ci_activation activation;
};

template <class T, int KERNEL, int STRIDE>
__global__ __launch_bounds__(THREADS) void depthwise(const Params p) {
    constexpr int REACH = (RUN - 1) * STRIDE + KERNEL;
    uint32_t item = blockIdx.x * THREADS + threadIdx.x;
    const bool idle = item >= p.items;
    const int channel = p.quads.take_remainder(item) * LANES, x = p.runs.take_remainder(item) * RUN;
    const int y = p.rows.take_remainder(item), image = item;
    const int top = y * STRIDE - p.pad_top, left = x * STRIDE - p.pad_left;
    const auto *taps = (const Vector<float, LANES> *)(p.taps + channel);
    const Vector<float, LANES> shift = taps[KERNEL * KERNEL * p.quads.value];
    float sums[RUN][LANES];
    for (int i = 0; i < RUN; i++)
        for (int c = 0; c < LANES; c++)
            sums[i][c] = shift.at[c];
    wait_for_inputs();
    release_next_kernel();
    if (idle)
        return;

#pragma unroll(KERNEL == 3 ? 3 : 1)
    for (int ky = 0; ky < KERNEL; ky++) {
        const T *row = (const T *)p.input + (((int64_t)image * p.in_h + top + ky) * p.in_w + left) * p.in_pitch;
        Vector<T, LANES> in[REACH] = {};
#pragma unroll
        for (int i = 0; i < REACH; i++)
            if ((unsigned)(top + ky) < (unsigned)p.in_h && (unsigned)(left + i) < (unsigned)p.in_w)
                in[i] = *(const Vector<T, LANES> *)(row + i * p.in_pitch + channel);
#pragma unroll
        for (int kx = 0; kx < KERNEL; kx++) {
            const Vector<float, LANES> tap = taps[(ky * KERNEL + kx) * p.quads.value];
            for (int i = 0; i < RUN; i++)
                for (int c = 0; c < LANES; c++)
                    sums[i][c] = fmaf((float)in[i * STRIDE + kx].at[c], tap.at[c], sums[i][c]);
        }
    }

    T *out = (T *)p.output + (((int64_t)image * p.rows.value + y) * p.out_w + x) * p.out_pitch + channel;
#pragma unroll
    for (int i = 0; i < RUN; i++, out += p.out_pitch) {
        if (x + i >= p.out_w)
            break;
        Vector<uint32_t, sizeof(T)> words;
        activate_and_pack<T>(p.activation, sums[i], words.at);
        *(decltype(words) *)out = words;
    }
}

template <class T>
auto kernel_for(int kernel, int stride) {
    void (*const kernels[3][2])(Params) = {{depthwise<T, 3, 1>, depthwise<T, 3, 2>},
                                           {depthwise<T, 5, 1>, depthwise<T, 5, 2>},
                                           {depthwise<T, 7, 1>, depthwise<T, 7, 2>}};
    return kernels[kernel / 2 - 1][stride - 1];
}

struct State {
    ci_product product;
    const float *taps;
};

int64_t item_count(const ci_product *p) {
    return (int64_t)p->batch * p->out_h * ci_ceil_div(p->out_w, RUN) * ci_ceil_div(p->out_channels, LANES);
}

void propose(ci_step *step) {
    ci_product *p = &((State *)step->state)->product;
    if (!ci_product_match(step, step->node, CI_TAKE_ACTIVATIONS, p) || !ci_product_is_depthwise(p) ||
        !ci_is_common_window(p) || item_count(p) > INT32_MAX - THREADS)
        return;
    // Beside its multiplications a thread converts its inputs. It keeps the plain cores about 63% busy.
    const double instructions = p->kernel_h * (RUN * LANES * p->kernel_w + 8 * (RUN * p->stride_w + p->kernel_w)) + 300;
    const double issue =
        (double)item_count(p) * instructions / (0.634 * step->context->device.rates.flops[CI_FP32] / 2);
    ci_offer(step, fmax(ci_roofline(step, 0.8, 1), 1.8 + issue) + 0.9 * (p->kernel_h - 2));
}

cinfer_status fill_taps(const void *product, void *memory) {
    const ci_product *p = (const ci_product *)product;
    const int64_t count = p->kernel_h * p->kernel_w, pitch = ci_round_up(p->out_channels, LANES);
    float *taps = (float *)memory, *scale = (float *)malloc(p->out_channels * sizeof(float));
    if (!scale)
        return ci_no_memory();
    ci_product_fold(p, scale, taps + count * pitch);
    for (int64_t c = 0; c < p->out_channels; c++)
        for (int64_t tap = 0; tap < count; tap++)
            taps[tap * pitch + c] = scale[c] * ci_weight_at(p->head->weights[0], c * count + tap);
    free(scale);
    return CINFER_OK;
}

cinfer_status prepare(ci_step *step) {
    State *s = (State *)step->state;
    const ci_product *p = &s->product;
    const size_t bytes = (p->kernel_h * p->kernel_w + 1) * ci_round_up(p->out_channels, LANES) * sizeof(float);
    return ci_product_constant(step, p, "taps", bytes, fill_taps, p, (const void **)&s->taps);
}

cinfer_status run(ci_step *step) {
    const State *s = (const State *)step->state;
    const ci_product *p = &s->product;
    const Params params = {.input = p->input.node->tensor.data,
                           .output = p->output.node->tensor.data,
                           .taps = s->taps,
                           .in_pitch = p->input.pitch,
                           .out_pitch = p->output.pitch,
                           .in_h = p->in_h,
                           .in_w = p->in_w,
                           .out_w = p->out_w,
                           .pad_top = p->pad_top,
                           .pad_left = p->pad_left,
                           .items = (uint32_t)item_count(p),
                           .quads = Divisor::of(ci_ceil_div(p->out_channels, LANES)),
                           .runs = Divisor::of(ci_ceil_div(p->out_w, RUN)),
                           .rows = Divisor::of(p->out_h),
                           .activation = p->activation};
    return with_any_type(step->node->tensor.dtype, [&]<class T>() {
        return launch(step, kernel_for<T>(p->kernel_h, p->stride_h),
                      {dim3((unsigned)ci_ceil_div(params.items, THREADS)), THREADS}, params);
    });
}

} // namespace

extern "C" const ci_impl ci_conv2d_depthwise = {"conv2d_depthwise", CI_NATIVE, sizeof(State), propose, prepare, run};
