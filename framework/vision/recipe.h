/* What a model file says about images: how they become its input. */
#pragma once

#include "vision/decoding.h"

CI_C_BEGIN

#define CI_WORDS(...) ((const char *const[]){__VA_ARGS__, NULL})

/* Of a decoded image, and of each size in a recipe. */
#define CI_MAX_IMAGE_SIDE (1 << 20)
#define CI_MAX_IMAGE_PIXELS ((int64_t)1 << 28)

typedef enum { CI_COLOR_RGB, CI_COLOR_BGR, CI_COLOR_GRAY } ci_color;
typedef enum { CI_FILTER_BILINEAR, CI_FILTER_BICUBIC, CI_FILTER_NEAREST } ci_filter;
typedef enum { CI_CROP_EVEN, CI_CROP_FLOOR } ci_crop_round;
typedef enum { CI_ALIGN_CENTER, CI_ALIGN_TOP_LEFT } ci_align;
typedef enum { CI_PAD_FILL, CI_PAD_ZERO, CI_PAD_MIRROR } ci_pad_mode;
typedef enum { CI_CHANNELS_FIRST, CI_CHANNELS_LAST } ci_recipe_layout;

/* A height and a width: both numbers, both formulas, or neither. */
typedef struct {
    int numbers[2];
    const char *formulas[2];
} ci_sides;

/* Pairs are [height, width], and zero when absent. Per-channel values are in the tensor's order. */
typedef struct ci_recipe {
    ci_color color;
    ci_recipe_layout layout;
    int channels;
    bool exif, antialias;
    ci_filter filter;
    ci_sides resize;
    int shorter, cover[2], letterbox[2]; /* at most one of these and `resize` */
    int crop[2];
    ci_crop_round crop_round;
    ci_sides pad; /* a letterbox sets it too */
    ci_pad_mode pad_mode;
    ci_align align;
    float levels[3][256]; /* what each 8-bit value becomes */
    float padding[3];
} ci_recipe;

static inline bool ci_sides_given(const ci_sides *sides) { return sides->numbers[0] || sides->formulas[0]; }
/* The one along `axis`, for an image of that size. */
cinfer_status ci_sides_value(const ci_sides *sides, const double size[2], int axis, double *value);

/* Where the input has an axis of [batch, channels, height, width]. */
static inline int ci_recipe_axis(const ci_recipe *recipe, int axis) {
    return recipe->layout == CI_CHANNELS_FIRST || axis == 0 ? axis : axis == 1 ? 3 : axis - 1;
}

/* Reads an input's "image" object, and checks it against the input's shape, whose open sizes are -1. An input
 * of `whole` numbers gets levels from 0 to 255 by default. */
cinfer_status ci_recipe_parse(ci_pool *pool, const struct cJSON *image, const ci_shape *input_shape, bool whole,
                              const ci_recipe **recipe);

CI_C_END
