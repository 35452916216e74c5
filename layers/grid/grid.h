/* Sampling an image at the points of a grid, and making such a grid. A point is (x, y), each from -1 to 1 across the
 * image. */
#pragma once

#include "common/common.h"

CI_C_BEGIN

typedef enum { CI_SAMPLE_BILINEAR, CI_SAMPLE_NEAREST, CI_SAMPLE_BICUBIC } ci_sample_mode;
typedef enum { CI_OUTSIDE_ZEROS, CI_OUTSIDE_BORDER, CI_OUTSIDE_REFLECTION } ci_outside;

typedef struct {
    ci_sample_mode mode;
    ci_outside padding;
    bool align_corners;
} ci_sampling;

typedef struct {
    ci_sampling how;
    ci_tensor output, image, grid;
} ci_grid_sample;

typedef struct {
    ci_tensor output, matrices;
    bool align_corners;
} ci_affine_grid;

cinfer_status ci_grid_sample_on_gpu(ci_step *step, const ci_grid_sample *job);
cinfer_status ci_affine_grid_on_gpu(ci_step *step, const ci_affine_grid *job);

CI_C_END

/* The pixels that a point reads along one axis: 1, 2 or 4 of them. One that lies outside is -1. */
typedef struct {
    int at[4];
    float weights[4];
} ci_grid_taps;

CI_INLINE int ci_grid_tap_count(ci_sample_mode mode) {
    return mode == CI_SAMPLE_BILINEAR ? 2 : mode == CI_SAMPLE_NEAREST ? 1 : 4;
}

/* Brings a coordinate in pixels back into the image, unless the padding is zeros. */
CI_INLINE float ci_padded_coordinate(const ci_sampling *how, float x, float size) {
    if (how->padding == CI_OUTSIDE_REFLECTION) {
        const float low = how->align_corners ? 0 : -0.5f, span = how->align_corners ? size - 1 : size;
        const float folded = span ? fmodf(fabsf(x - low), 2 * span) : 0;
        x = low + (folded > span ? 2 * span - folded : folded);
    }
    return how->padding == CI_OUTSIDE_ZEROS ? x : fminf(fmaxf(x, 0), size - 1);
}

/* Keys' kernel with a = -0.75. */
CI_INLINE float ci_cubic_weight(float distance) {
    const float d = fabsf(distance);
    return d <= 1 ? (1.25f * d - 2.25f) * d * d + 1 : ((-0.75f * d + 3.75f) * d - 6) * d + 3;
}

/* The bounds are tested on floats, so that no coordinate is too large, and a NaN is outside. */
CI_INLINE ci_grid_taps ci_grid_taps_at(const ci_sampling *how, int count, float point, int64_t pixels) {
    const float size = (float)pixels;
    float x = how->align_corners ? (point + 1) / 2 * (size - 1) : ((point + 1) * size - 1) / 2;
    x = count == 4 ? x : ci_padded_coordinate(how, x, size);
    const float first = count == 1 ? rintf(x) : floorf(x) - (float)(count == 4);
    ci_grid_taps taps = {{0}, {0}};
    for (int i = 0; i < count; i++) {
        const float tap = first + (float)i, pixel = count == 4 ? ci_padded_coordinate(how, tap, size) : tap;
        taps.at[i] = pixel >= 0 && pixel < size ? (int)pixel : -1;
        taps.weights[i] = count == 1 ? 1 : count == 2 ? 1 - fabsf(x - tap) : ci_cubic_weight(x - tap);
    }
    return taps;
}

/* Writes the point with that row-major number. */
CI_INLINE void ci_transform_point(const ci_affine_grid *job, int64_t point) {
    const int64_t *sizes = job->output.shape.dims, *from = job->matrices.strides, *to = job->output.strides;
    const int64_t place[] = {point / sizes[2] / sizes[1], point / sizes[2] % sizes[1], point % sizes[2]};
    float centres[3];
    for (int axis = 1; axis < 3; axis++)
        centres[axis] = (float)(2 * place[axis] + 1 - sizes[axis]) / (float)ci_max(sizes[axis] - job->align_corners, 1);
    for (int row = 0; row < 2; row++) {
        const float *m = (const float *)job->matrices.data + place[0] * from[0] + row * from[1];
        ((float *)job->output.data)[place[0] * to[0] + place[1] * to[1] + place[2] * to[2] + row * to[3]] =
            m[0] * centres[2] + m[from[2]] * centres[1] + m[2 * from[2]];
    }
}
