// Depthwise convolution on CUDA cores: any filter, stride, dilation and number of filters for each channel, in any
// type.
//
// A thread computes LANES adjacent channels of a run of pixels, which lie a dilation apart. Their windows then overlap,
// so it loads each input once for several taps. Runs follow the filter's longer side.
#include "kernels/parts/epilogue.cuh"
#include "kernels/product/product.h"

#include <math.h>
#include <stdlib.h>

namespace {

constexpr int LANES = 4, THREADS = 128;

// An instance takes a line of the filter in pieces of `taps`. That of one tap shares no loads, so its pixels are
// adjacent and its stride is free. Those of three take a whole 3x3 filter at once, and no multiplier.
constexpr struct Shape {
    int taps, stride, run;
} SHAPES[] = {{1, 1, 4}, {3, 1, 4}, {3, 2, 4}, {5, 1, 4}, {5, 2, 4}, {7, 1, 4}, {7, 2, 4}, {5, 1, 8}, {7, 2, 8}};

// The height or the width. Positions outside the image may wrap around.
struct Axis {
    uint32_t in, out, kernel, stride, dilation, before;
    uint32_t in_step, pixel_step; // in bytes, and in output pixels
};

struct Params {
    const void *input, *residual;
    void *output;
    const float *taps; // [across.kernel * along.kernel + 1][quads * LANES]; the last row is the shift
    int64_t in_image, out_pitch, residual_pitch;
    Axis along, across; // the runs
    uint32_t items;
    Divisor quads, spacing, runs, lines, multiplier;
    ci_activation activation;
    ci_residual_place residual_place;
};

// With a multiplier, adjacent outputs share inputs, which still lie in one aligned vector. Nibble c of `sources` names
// the one for output c.
template <class T>
CI_DEVICE void repeat_channels(Vector<uint32_t, sizeof(T)> &words, uint32_t sources) {
    const auto in = words;
#pragma unroll
    for (int i = 0; i < (int)sizeof(T); i++)
        if constexpr (Element<T>::PAIRED) {
            const uint32_t pair = (sources >> 8 * i & 3) | (sources >> (8 * i + 4) & 3) << 8;
            words.at[i] = __byte_perm(in.at[0], in.at[1], pair * 0x22 + 0x1010);
        } else {
            const uint32_t source = sources >> 4 * i;
            words.at[i] = source & 2 ? (source & 1 ? in.at[3] : in.at[2]) : (source & 1 ? in.at[1] : in.at[0]);
        }
}

template <class T, int TAPS, int STRIDE, int RUN>
__global__ __launch_bounds__(THREADS) void depthwise(const __grid_constant__ Params p) {
    constexpr int REACH = (RUN - 1) * STRIDE + TAPS, LINES = TAPS == 3 ? 3 : 1;
    using Quad = Vector<uint32_t, sizeof(T)>;
    const uint32_t length = TAPS == 3 ? 3 : p.along.kernel, breadth = TAPS == 3 ? 3 : p.across.kernel;

    // Before the wait: this thread's pixels and channels, and the shift.
    uint32_t item = blockIdx.x * THREADS + threadIdx.x;
    const bool idle = item >= p.items;
    const uint32_t channel = p.quads.take_remainder(item) * LANES;
    uint32_t run = p.runs.take_remainder(item);
    const uint32_t phase = p.spacing.take_remainder(run), x = run * RUN * p.spacing.value + phase;
    const uint32_t y = p.lines.take_remainder(item), image = item;
    const uint32_t top = y * p.across.stride - p.across.before, left = x * p.along.stride - p.along.before;
    const uint32_t apart = TAPS > 1 ? p.along.dilation : p.along.stride; // of its loads
    uint32_t source = channel, sources = 0;
    const bool repeats = TAPS != 3 && p.multiplier.value > 1;
    if (repeats) {
        source = p.multiplier.quotient(channel) / LANES * LANES;
#pragma unroll
        for (int c = 0; c < LANES; c++)
            sources |= p.multiplier.quotient(channel + c) % LANES << 4 * c;
    }
    const char *from = (const char *)((const T *)p.input + image * p.in_image + source);
    const auto *taps = (const Vector<float, LANES> *)(p.taps + channel);
    const Vector<float, LANES> shift = taps[breadth * length * p.quads.value];
    float sums[RUN * LANES];
#pragma unroll
    for (int i = 0; i < RUN * LANES; i++)
        sums[i] = shift.at[i % LANES];
    wait_for_inputs();
    release_next_kernel();
    if (idle)
        return;

#pragma unroll 1
    for (uint32_t piece = 0; piece < length; piece += TAPS) {
        const uint32_t start = left + piece * p.along.dilation;
        if (TAPS == 1 && start + (RUN - 1) * apart >= p.along.in + (RUN - 1) * apart)
            continue;
#pragma unroll 1
        for (uint32_t line = 0; line < breadth; line += LINES) {
            // Load the inputs under LINES lines of this piece, unless they are all padding.
            if (LINES == 1 && top + line * p.across.dilation >= p.across.in)
                continue;
            Quad in[LINES][REACH] = {};
#pragma unroll
            for (int l = 0; l < LINES; l++) {
                const uint32_t row = top + (line + l) * p.across.dilation;
                const char *pixels = from + (uint64_t)row * p.across.in_step;
                pin(pixels);
#pragma unroll
                for (int i = 0; i < REACH; i++)
                    if (const uint32_t column = start + i * apart; row < p.across.in && column < p.along.in)
                        in[l][i] = *(const Quad *)(pixels + (uint64_t)column * p.along.in_step);
            }
            if (repeats) {
#pragma unroll
                for (int i = 0; i < LINES * REACH; i++)
                    repeat_channels<T>(in[i / REACH][i % REACH], sources);
            }

            // Multiply.
#pragma unroll
            for (int k = 0; k < LINES * TAPS; k++) {
                const uint32_t l = k / TAPS, tap = piece + k % TAPS;
                const Vector<float, LANES> weight = taps[((line + l) * length + min(tap, length - 1)) * p.quads.value];
#pragma unroll
                for (int i = 0; i < RUN * LANES; i++)
                    if (const float value = element_of<T>(in[l][i / LANES * STRIDE + k % TAPS].at, i % LANES);
                        tap < length)
                        sums[i] = fmaf(value, weight.at[i % LANES], sums[i]);
            }
        }
    }

    // Finish.
    const uint32_t first = image * p.along.out * p.across.out + y * p.across.pixel_step + x * p.along.pixel_step;
    const auto exists = [&](int i) { return x + i * p.spacing.value < p.along.out; };
    const auto place = [&](const void *data, int64_t pitch, int i) {
        return (Quad *)((T *)data + (first + i * p.spacing.value * p.along.pixel_step) * pitch + channel);
    };
    const auto residual = [&](uint32_t *to) {
#pragma unroll
        for (int i = 0; i < RUN; i++) {
            const Quad quad = exists(i) ? *place(p.residual, p.residual_pitch, i) : Quad{};
            memcpy(to + i * sizeof(T), &quad, sizeof quad);
        }
    };
    uint32_t words[RUN * sizeof(T)];
    finish_sums<T>(p.activation, p.residual_place, sums, residual, words);
#pragma unroll
    for (int i = 0; i < RUN; i++) {
        Quad quad;
        memcpy(&quad, words + i * sizeof(T), sizeof quad);
        if (exists(i))
            *place(p.output, p.out_pitch, i) = quad;
    }
}

// ---------------------------------------------------------------- the host

struct State {
    ci_product product;
    int shape;
    const float *taps;
};

bool runs_down(const ci_product &c) { return c.kernel_h > c.kernel_w; }

Axis axis_of(const ci_product &c, bool height) {
    const int64_t bytes = c.input.pitch * (int64_t)ci_dtype_size(c.head->tensor.dtype);
    const auto axis = [](auto... fields) { return Axis{(uint32_t)fields...}; };
    return height ? axis(c.in_h, c.out_h, c.kernel_h, c.stride_h, c.dilation_h, c.pad_top, c.in_w * bytes, c.out_w)
                  : axis(c.in_w, c.out_w, c.kernel_w, c.stride_w, c.dilation_w, c.pad_left, bytes, 1);
}

struct Layout {
    Axis along, across;
    int64_t quads, spacing, runs, items;

    Layout(const ci_product &c, const Shape &shape)
        : along(axis_of(c, runs_down(c))), across(axis_of(c, !runs_down(c))) {
        quads = ci_ceil_div(c.out_channels, LANES);
        spacing = shape.taps > 1 ? along.dilation : 1;
        runs = ci_ceil_div(along.out, shape.run * spacing) * spacing;
        items = ci_min(runs * across.out * c.batch, INT32_MAX) * quads;
    }
};

// Beside its multiplications a thread loads and converts its inputs. It keeps the plain cores about 63% busy.
double estimate(const ci_step *step, const ci_product &c, const Shape &shape, const Layout &l) {
    constexpr double LOAD = 8, REPEAT = 2, THREAD = 200, PIXEL = 25, BUSY = 0.634, ROUND_WAIT = 0.9;
    const double rounds = (double)(ci_ceil_div(l.along.kernel, shape.taps) * l.across.kernel);
    const double load = LOAD + (c.out_channels > c.groups ? REPEAT : 0);
    const double round = shape.run * LANES * shape.taps + load * (shape.run * shape.stride + shape.taps);
    const double issue = (double)l.items * (rounds * round + THREAD + PIXEL * shape.run) /
                         (BUSY * step->context->device.rates.flops[CI_FP32] / 2);
    const double waits = ROUND_WAIT * fmax(rounds - 2, 1) * (shape.run > 4 ? 1.3 : 1);
    return fmax(ci_roofline(step, 0.8, 1), CI_LAUNCH_COST + issue) + waits;
}

bool suits(const ci_product &c, const Shape &shape, const Layout &l) {
    const bool is_3x3 = l.along.kernel == 3 && l.across.kernel == 3 && c.out_channels == c.groups;
    const bool fits = shape.taps == 1 ||
                      (l.along.kernel > 1 && (uint32_t)shape.stride == l.along.stride && is_3x3 == (shape.taps == 3));
    return fits && l.items <= INT32_MAX - THREADS && l.along.stride < 1 << 24 && l.along.dilation < 1 << 24;
}

void propose(ci_step *step) {
    State &s = *(State *)step->state;
    const ci_product &c = s.product;
    if (!ci_product_match(step, step->node, CI_TAKE_ALL, &s.product) || c.groups != c.in_channels ||
        (c.groups == 1 && c.out_channels > 1) || (double)c.in_w * (double)c.input.pitch >= 1 << 30 ||
        (double)c.kernel_h * c.kernel_w * c.out_channels > 1 << 28)
        return;
    for (s.shape = 0; s.shape < CI_COUNT(SHAPES); s.shape++) {
        const Shape &shape = SHAPES[s.shape];
        if (const Layout l(c, shape); suits(c, shape, l))
            ci_offer_variant(step, estimate(step, c, shape, l), "taps %d run %d", shape.taps, shape.run);
    }
}

cinfer_status fill_taps(const void *product, void *memory) {
    const ci_product &c = *(const ci_product *)product;
    const int64_t count = c.kernel_h * c.kernel_w, pitch = ci_round_up(c.out_channels, LANES);
    float *taps = (float *)memory, *scale = (float *)malloc(c.out_channels * sizeof(float));
    if (!scale)
        return ci_no_memory();
    ci_product_fold(&c, scale, taps + count * pitch);
    for (int64_t k = 0; k < c.out_channels; k++)
        for (int64_t tap = 0; tap < count; tap++) {
            const int64_t row = runs_down(c) ? tap % c.kernel_w * c.kernel_h + tap / c.kernel_w : tap;
            taps[row * pitch + k] = scale[k] * ci_weight_at(c.head->weights[0], k * count + tap);
        }
    free(scale);
    return CINFER_OK;
}

cinfer_status prepare(ci_step *step) {
    State &s = *(State *)step->state;
    const ci_product &c = s.product;
    const size_t bytes = (c.kernel_h * c.kernel_w + 1) * ci_round_up(c.out_channels, LANES) * sizeof(float);
    return ci_product_constant(step, &c, "taps", bytes, fill_taps, &c, (const void **)&s.taps);
}

cinfer_status run(ci_step *step) {
    const State &s = *(const State *)step->state;
    const ci_product &c = s.product;
    const Layout l(c, SHAPES[s.shape]);
    const Params p = {.input = ci_pixels_data(c.input),
                      .residual = ci_pixels_data(c.residual),
                      .output = ci_pixels_data(c.output),
                      .taps = s.taps,
                      .in_image = c.input.pitch * c.in_h * c.in_w,
                      .out_pitch = c.output.pitch,
                      .residual_pitch = c.residual.pitch,
                      .along = l.along,
                      .across = l.across,
                      .items = (uint32_t)l.items,
                      .quads = Divisor::of(l.quads),
                      .spacing = Divisor::of(l.spacing),
                      .runs = Divisor::of(l.runs),
                      .lines = Divisor::of(l.across.out),
                      .multiplier = Divisor::of(c.out_channels / c.groups),
                      .activation = c.activation,
                      .residual_place = c.residual_place};
    return with_any_type(step->node->tensor.dtype, [&]<class T>() {
        return with_index<CI_COUNT(SHAPES)>(s.shape, [&]<int I>() {
            return launch(step, depthwise<T, SHAPES[I].taps, SHAPES[I].stride, SHAPES[I].run>,
                          {dim3((unsigned)ci_ceil_div(p.items, THREADS)), THREADS}, p);
        });
    });
}

} // namespace

extern "C" const ci_impl ci_conv2d_depthwise = {"conv2d_depthwise", CI_NATIVE, sizeof(State), propose, prepare, run};
