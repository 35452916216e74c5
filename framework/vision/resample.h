/* A recipe's resize, crop and padding, as two passes of integer filters. The CPU and the GPU share this arithmetic,
 * so they give the same pixels: Pillow's with antialiasing, and without it OpenCV's to within one level. */
#pragma once

#include "vision/image.h"

CI_C_BEGIN

/* Where an image lands in the input tensor, along one axis. Input position i shows position i + offset of the resized
 * image, or padding if there is none. Mirrored padding is padding too. */
typedef struct {
    int source, resized, offset, input;
} ci_fit;

typedef struct {
    ci_fit axes[2]; /* vertical, horizontal */
} ci_placement;

cinfer_status ci_place(const ci_recipe *recipe, int height, int width, ci_placement *placement);

#define CI_WEIGHT_BITS 22

/* One pass. Its table has a row for each input position: the first source position, a count of taps, their weights. */
typedef struct {
    int size, taps;
    int begin, end; /* the source positions that it reads */
    int64_t step;   /* bytes between them */
    int64_t table;  /* the index of its first entry */
} ci_pass;

/* It holds offsets rather than pointers, so that it can be copied to a device. */
typedef struct {
    ci_pass passes[2];
    int first_axis;     /* of passes[0]: 0 is vertical */
    bool rounds_midway; /* to 8 bits, and each pass has all the weight bits; otherwise each has half */
    bool to_gray;
    int channels; /* of the source */
    int64_t origin;
    ci_frame frame; /* where a GPU reads it */
} ci_resampling;

/* Plans the passes, whose tables then need ci_resampling_entries entries. */
ci_resampling ci_resampling_of(const ci_recipe *recipe, const cinfer_image *image, const ci_placement *placement);
int64_t ci_resampling_entries(const ci_resampling *resampling);
/* Writes the table of one pass, whose axis is placed so. */
void ci_pass_tabulate(const ci_pass *pass, const ci_recipe *recipe, const ci_fit *fit, int32_t *table);

CI_C_END

CI_INLINE int64_t ci_pass_entries(const ci_pass *pass) { return (int64_t)pass->size * (pass->taps + 2); }

typedef struct {
    int32_t at[3];
} ci_pixel;

typedef struct {
    int32_t first, count; /* no taps: padding */
    const int32_t *weights;
} ci_taps;

CI_INLINE ci_taps ci_taps_at(const ci_pass *pass, const int32_t *entries, int position) {
    const int32_t *row = entries + pass->table + (int64_t)position * (pass->taps + 2);
    const ci_taps taps = {row[0], row[1], row + 2};
    return taps;
}

CI_INLINE void ci_accumulate(ci_pixel *sum, ci_pixel pixel, int32_t weight) {
    for (int c = 0; c < 3; c++)
        sum->at[c] += pixel.at[c] * weight;
}

CI_INLINE int32_t ci_to_level(int32_t sum) {
    const int32_t level = (sum + (1 << (CI_WEIGHT_BITS - 1))) >> CI_WEIGHT_BITS;
    return level < 0 ? 0 : level > 255 ? 255 : level;
}

/* Grey is ITU-R 601 luma, rounded as Pillow does. */
CI_INLINE ci_pixel ci_source_pixel(bool to_gray, int32_t red, int32_t green, int32_t blue) {
    if (to_gray)
        red = green = blue = (red * 19595 + green * 38470 + blue * 7471 + 0x8000) >> 16;
    const ci_pixel pixel = {{red, green, blue}};
    return pixel;
}

/* What the second pass reads, from the first one's sum. */
CI_INLINE ci_pixel ci_midway(bool rounds, ci_pixel sum) {
    for (int c = 0; rounds && c < 3; c++)
        sum.at[c] = ci_to_level(sum.at[c]);
    return sum;
}

/* The value of the tensor's channel `c`, from the second pass's sum. */
CI_INLINE float ci_input_value(const ci_recipe *recipe, ci_pixel sum, bool padding, int c) {
    const int32_t mine = recipe->color == CI_COLOR_BGR ? sum.at[2 - c] : sum.at[c];
    return padding ? recipe->padding[c] : recipe->levels[c][ci_to_level(mine)];
}
