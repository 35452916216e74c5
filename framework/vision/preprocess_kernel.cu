// A recipe's two passes in one kernel, with nothing stored between them. A thread has one position of the first pass,
// and a strip of neighbouring positions of the second. blockIdx.y is the image.
#include "device/kernel.cuh"
#include "vision/preprocess.h"

namespace {

constexpr int THREADS = 128, STRIP = 4;

// ---------------------------------------------------------------- sources

// Each gives the pixel at a position of the first pass, on a line across the second.
struct Rgb {
    const uint8_t *red;
    int64_t green, blue, step, line_step;

    __device__ explicit Rgb(const ci_resampling &r)
        : red(r.frame.first[0] + r.origin), green(r.frame.first[1] - r.frame.first[0]),
          blue(r.frame.first[2] - r.frame.first[0]), step(r.passes[0].step), line_step(r.passes[1].step) {}

    __device__ void read(int line, int position, uint8_t rgb[3]) const {
        const uint8_t *at = red + line * line_step + position * step;
        rgb[0] = __ldg(at), rgb[1] = __ldg(at + green), rgb[2] = __ldg(at + blue);
    }
};

template <bool LINES_ARE_ROWS>
struct Yuv {
    ci_frame frame;
    int top, left, step, line_step;

    __device__ explicit Yuv(const ci_resampling &r)
        : frame(r.frame), top((int)(r.origin / CI_MAX_IMAGE_SIDE)), left((int)(r.origin % CI_MAX_IMAGE_SIDE)),
          step(r.passes[0].step < 0 ? -1 : 1), line_step(r.passes[1].step < 0 ? -1 : 1) {
        // What the compiler is told here, it needn't keep in registers.
        frame.is_yuv = true, frame.steps[0] = 1, frame.steps[2] = frame.steps[1];
    }

    __device__ void read(int line, int position, uint8_t rgb[3]) const {
        const int along = position * step, across = line * line_step;
        ci_frame_pixel(&frame, top + (LINES_ARE_ROWS ? across : along), left + (LINES_ARE_ROWS ? along : across), rgb);
    }
};

// ---------------------------------------------------------------- the passes

CI_DEVICE bool reads(const ci_taps &taps, int line) { return (uint32_t)(line - taps.first) < (uint32_t)taps.count; }

// With antialiasing, neighbours share lines. The first of the strip's pixels to read one makes the first pass there,
// and adds it to the later ones too.
template <class Source>
CI_DEVICE void resample_wide(const ci_resampling &r, ci_taps first, const ci_taps (&second)[STRIP],
                             ci_pixel (&sums)[STRIP]) {
    const Source source(r);
    const bool to_gray = r.to_gray;
#pragma unroll
    for (int i = 0; i < STRIP; i++)
#pragma unroll 1
        for (int line = second[i].first; line < second[i].first + second[i].count; line++) {
            bool is_done = false;
#pragma unroll
            for (int earlier = 0; earlier < i; earlier++)
                is_done |= reads(second[earlier], line);
            if (is_done)
                continue;
            ci_pixel sum = {};
#pragma unroll 2
            for (int t = 0; t < first.count; t++) {
                uint8_t rgb[3];
                source.read(line, first.first + t, rgb);
                ci_accumulate(&sum, ci_source_pixel(to_gray, rgb[0], rgb[1], rgb[2]), __ldg(first.weights + t));
            }
            sum = ci_midway(true, sum);
#pragma unroll
            for (int k = i; k < STRIP; k++)
                if (reads(second[k], line))
                    ci_accumulate(&sums[k], sum, __ldg(second[k].weights + (line - second[k].first)));
        }
}

// Without it, taps are few and nothing is rounded between the passes. So their weights are multiplied, and the strip's
// pixels load together. One that has run out of lines reads its first again, for a weight of 0.
template <class Source>
CI_DEVICE void resample_narrow(const ci_resampling &r, ci_taps first, const ci_taps (&second)[STRIP], int lines,
                               ci_pixel (&sums)[STRIP]) {
    const Source source(r);
    const bool to_gray = r.to_gray;
#pragma unroll 1
    for (int line = 0; line < lines; line++)
#pragma unroll 1
        for (int t = 0; t < first.count; t++) {
            uint8_t rgb[STRIP][3];
#pragma unroll
            for (int i = 0; i < STRIP; i++)
                source.read(second[i].first + (line < second[i].count ? line : 0), first.first + t, rgb[i]);
#pragma unroll
            for (int i = 0; i < STRIP; i++) {
                const int32_t weight = line < second[i].count ? __ldg(second[i].weights + line) : 0;
                ci_accumulate(&sums[i], ci_source_pixel(to_gray, rgb[i][0], rgb[i][1], rgb[i][2]),
                              weight * __ldg(first.weights + t));
            }
        }
}

template <class T, bool ANTIALIASED>
__global__ void __launch_bounds__(THREADS, 5) preprocess(const __grid_constant__ ci_preprocess_params p) {
    wait_for_inputs();
    const ci_resampling &r = p.resamplings[blockIdx.y];
    const uint32_t item = blockIdx.x * THREADS + threadIdx.x, size = r.passes[0].size;
    const int position = item % size, top = item / size * STRIP, count = min(r.passes[1].size - top, STRIP);
    if (count <= 0)
        return;

    // Resample, unless all of the strip is padding.
    const ci_taps first = ci_taps_at(&r.passes[0], p.entries, position);
    ci_taps second[STRIP];
    ci_pixel sums[STRIP] = {};
    int lines = 0;
#pragma unroll
    for (int i = 0; i < STRIP; i++) {
        second[i] = ci_taps_at(&r.passes[1], p.entries, top + min(i, count - 1));
        lines = max(lines, second[i].count);
    }
    const auto resample = [&]<class Source>() {
        if constexpr (ANTIALIASED)
            resample_wide<Source>(r, first, second, sums);
        else
            resample_narrow<Source>(r, first, second, lines, sums);
    };
    if (first.count && lines) {
        if (!r.frame.is_yuv)
            resample.template operator()<Rgb>();
        else if (r.passes[0].step == 1 || r.passes[0].step == -1)
            resample.template operator()<Yuv<true>>();
        else
            resample.template operator()<Yuv<false>>();
    }

    // Look up all values before the first store, which the compiler must take to change the recipe.
    const int channels = (int)p.tensor.shape.dims[1];
    T values[STRIP][3];
#pragma unroll
    for (int i = 0; i < 3 * STRIP; i++)
        values[i / 3][i % 3] = (T)ci_input_value(p.recipe, sums[i / 3], !first.count || !second[i / 3].count, i % 3);
    const int64_t *strides = p.tensor.strides;
    const int64_t along = strides[r.first_axis ? 3 : 2], across = strides[r.first_axis ? 2 : 3];
    T *to = (T *)p.tensor.data + blockIdx.y * strides[0] + position * along + top * across;
#pragma unroll
    for (int i = 0; i < STRIP; i++, to += across)
#pragma unroll
        for (int c = 0; c < 3; c++)
            if (i < count && c < channels)
                to[c * strides[1]] = values[i][c];
}

} // namespace

cinfer_status ci_preprocess_launch(ci_context *context, const ci_preprocess_params *params) {
    const int64_t *dims = params->tensor.shape.dims;
    const int64_t items = ci_max(dims[2] * ci_ceil_div(dims[3], STRIP), dims[3] * ci_ceil_div(dims[2], STRIP));
    ci_step step = {};
    step.context = context;
    const dim3 grid((unsigned)ci_ceil_div(items, THREADS), (unsigned)dims[0]);
    return with_type<float, half>(params->tensor.dtype, [&]<class T>() {
        return launch(&step, params->antialiased ? preprocess<T, true> : preprocess<T, false>, {grid, THREADS, 0, 0},
                      *params);
    });
}
