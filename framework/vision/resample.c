/* The geometry of a recipe, and the tables of its filters. */
#include "vision/resample.h"

#include <math.h>
#include <string.h>

/* ---------------------------------------------------------------- geometry */

static int half_down(int n) { return (n - (n & 1)) / 2; }

/* torchvision rounds half to even, and pads a small image with the odd pixel after it. Transformers rounds down. */
static int crop_offset(ci_crop_round rounding, int spare) {
    if (rounding == CI_CROP_FLOOR)
        return half_down(spare);
    return spare < 0 ? spare / 2 : (int)nearbyint(spare / 2.0);
}

/* Sets `size` to those sides for an image of the size `from`, or to `from` if there are none. */
static cinfer_status apply_sides(const char *key, const ci_sides *sides, const double from[2], double size[2]) {
    for (int axis = 0; axis < 2; axis++) {
        size[axis] = from[axis];
        if (ci_sides_given(sides))
            CI_TRY(ci_sides_value(sides, from, axis, &size[axis]));
        if (!isfinite(size[axis]) || size[axis] < 1 || size[axis] != floor(size[axis]))
            return ci_fail(
                CINFER_ERROR_ARGUMENT,
                "the recipe's \"%s\" gives a %.0fx%.0f image a %s of %g, but a size must be whole and at least 1", key,
                from[1], from[0], axis ? "width" : "height", size[axis]);
    }
    return CINFER_OK;
}

static cinfer_status resized_size(const ci_recipe *recipe, const double source[2], double size[2]) {
    for (int axis = 0; axis < 2; axis++)
        if (recipe->letterbox[0]) {
            const double ratio = fmin(recipe->letterbox[0] / source[0], recipe->letterbox[1] / source[1]);
            size[axis] = fmax(nearbyint(source[axis] * ratio), 1);
        } else if (recipe->cover[0]) {
            size[axis] = nearbyint(source[axis] / fmin(source[0] / recipe->cover[0], source[1] / recipe->cover[1]));
        } else if (recipe->shorter) {
            size[axis] = floor(recipe->shorter * source[axis] / fmin(source[0], source[1]));
        } else {
            return apply_sides("resize", &recipe->resize, source, size);
        }
    return CINFER_OK;
}

cinfer_status ci_place(const ci_recipe *recipe, int height, int width, ci_placement *placement) {
    const double source[2] = {height, width};
    double resized[2], padded[2];
    CI_TRY(resized_size(recipe, source, resized));
    CI_TRY(apply_sides("pad", &recipe->pad, resized, padded));
    if (padded[0] < resized[0] || padded[1] < resized[1])
        return ci_fail(CINFER_ERROR_ARGUMENT, "the recipe pads to %.0fx%.0f, but this image is %.0fx%.0f by then",
                       padded[1], padded[0], resized[1], resized[0]);
    /* Only the crop is computed, so the rest may be of any size that can be counted. */
    if (recipe->crop[0] ? fmax(padded[0], padded[1]) > (1 << 30) : padded[0] * padded[1] > CI_MAX_IMAGE_PIXELS)
        return ci_fail(CINFER_ERROR_FORMAT, "the recipe would resize this %dx%d image to %.0fx%.0f, which is too large",
                       width, height, padded[1], padded[0]);
    for (int axis = 0; axis < 2; axis++) {
        ci_fit fit = {(int)source[axis], (int)resized[axis], 0, (int)padded[axis]};
        if (recipe->crop[axis]) {
            fit.input = recipe->crop[axis];
            fit.offset = crop_offset(recipe->crop_round, fit.resized - fit.input);
        } else if (recipe->align == CI_ALIGN_CENTER) {
            fit.offset = (fit.resized - fit.input) / 2;
        }
        placement->axes[axis] = fit;
    }
    return CINFER_OK;
}

/* ---------------------------------------------------------------- filters */

static double scale_of(const ci_fit *fit) { return (double)fit->source / fit->resized; }

/* How far the filter reaches, in source pixels. */
static double radius_of(const ci_recipe *recipe, const ci_fit *fit) {
    return (recipe->filter == CI_FILTER_BICUBIC ? 2 : 1) * (recipe->antialias ? fmax(scale_of(fit), 1) : 1);
}

static double filter_at(const ci_recipe *recipe, double distance) {
    const double x = fabs(distance), a = recipe->antialias ? -0.5 : -0.75;
    if (recipe->filter == CI_FILTER_BILINEAR)
        return x < 1 ? 1 - x : 0;
    if (x < 1)
        return ((a + 2) * x - (a + 3)) * x * x + 1;
    return x < 2 ? (((x - 5) * x + 8) * x - 4) * a : 0;
}

/* The source positions that resized position `i` may read: from *first up to the result. */
static int reach_of(const ci_recipe *recipe, const ci_fit *fit, int i, int *first) {
    const double centre = (i + 0.5) * scale_of(fit), radius = radius_of(recipe, fit);
    *first = (int)fmax(centre - radius + 0.5, 0);
    return (int)fmin(centre + radius + 0.5, fit->source);
}

/* Pillow widens the filter when it shrinks, cuts it at the image's edge, and normalises what is left. */
static void pillow_taps(const ci_recipe *recipe, const ci_fit *fit, int i, int32_t *row) {
    int first;
    const int end = reach_of(recipe, fit, i, &first);
    const double centre = (i + 0.5) * scale_of(fit), narrowing = 1 / fmax(scale_of(fit), 1);
    double total = 0;
    for (int j = first; j < end; j++)
        total += filter_at(recipe, (j - centre + 0.5) * narrowing);
    for (int j = first; j < end; j++) {
        const double weight = filter_at(recipe, (j - centre + 0.5) * narrowing) / total;
        row[2 + j - first] = (int32_t)(weight * (1 << CI_WEIGHT_BITS) + (weight < 0 ? -0.5 : 0.5));
    }
    row[0] = first;
    row[1] = end - first;
}

/* OpenCV keeps the filter's width, and repeats the pixels at the edge. */
static void opencv_taps(const ci_recipe *recipe, const ci_fit *fit, int i, int32_t *row) {
    const double at = (i + 0.5) * scale_of(fit) - 0.5;
    const int radius = (int)radius_of(recipe, fit), from = (int)floor(at) - radius + 1, last = fit->source - 1;
    row[0] = (int32_t)ci_min(ci_max(from, 0), last);
    row[1] = 0;
    for (int j = from; j < from + 2 * radius; j++) {
        const int tap = (int)ci_min(ci_max(j, 0), last) - row[0];
        if (tap == row[1])
            row[2 + row[1]++] = 0;
        row[2 + tap] += (int32_t)nearbyint(filter_at(recipe, j - at) * (1 << CI_WEIGHT_BITS / 2));
    }
}

/* Drops the taps at either end that weigh nothing. Shrinking by 3 without antialiasing leaves one. */
static void trim(int32_t *row) {
    int32_t *weights = row + 2;
    while (row[1] > 1 && !weights[row[1] - 1])
        row[1]--;
    for (; row[1] > 1 && !weights[0]; row[0]++)
        memmove(weights, weights + 1, (size_t)--row[1] * sizeof *weights);
}

/* Gives each position of the padding the taps of its mirror image. The pixel at the edge is repeated. */
static void mirror(const ci_fit *fit, int taps, int32_t *table) {
    const int64_t length = taps + 2, period = 2 * (int64_t)fit->resized;
    for (int at = 0; at < fit->input; at++) {
        const int64_t phase = ((at + fit->offset) % period + period) % period;
        const int64_t twin = ci_min(phase, period - 1 - phase) - fit->offset;
        if (twin != at)
            memcpy(table + at * length, table + twin * length, (size_t)(2 + table[twin * length + 1]) * sizeof *table);
    }
}

static void tabulate(const ci_recipe *recipe, const ci_fit *fit, int taps, int32_t *row) {
    /* Pillow finds nearest pixels by adding up steps, and the rounding errors decide ties. */
    const bool nearest = recipe->filter == CI_FILTER_NEAREST;
    double walked = scale_of(fit) / 2;
    for (int i = 0; nearest && i < fit->offset; i++)
        walked += scale_of(fit);

    for (int i = fit->offset; i < fit->offset + fit->input; i++, row += taps + 2) {
        if (i < 0 || i >= fit->resized) {
            row[0] = row[1] = 0;
        } else if (nearest) {
            const double at = recipe->antialias ? walked : i * (1 / ((double)fit->resized / fit->source));
            row[0] = (int32_t)fmin(at, fit->source - 1);
            row[1] = 1;
            row[2] = 1 << (recipe->antialias ? CI_WEIGHT_BITS : CI_WEIGHT_BITS / 2);
            walked += scale_of(fit);
        } else {
            (recipe->antialias ? pillow_taps : opencv_taps)(recipe, fit, i, row);
            trim(row);
        }
    }
}

/* ---------------------------------------------------------------- passes */

/* The rounding between the passes makes their order matter. This is Pillow's rule from version 13. */
static bool goes_vertically_first(const ci_placement *placement) {
    const int64_t rows_lost = placement->axes[0].source - placement->axes[0].resized;
    const int64_t columns_lost = placement->axes[1].source - placement->axes[1].resized;
    return rows_lost > 0 && rows_lost > 2 * columns_lost;
}

static ci_pass pass_of(const ci_recipe *recipe, const ci_fit *fit, int64_t step) {
    ci_pass pass = {.size = fit->input, .step = step};
    pass.taps = recipe->filter == CI_FILTER_NEAREST ? 1 : 2 * (int)ceil(radius_of(recipe, fit)) + 1;
    /* With a margin for the filters that place their taps by other sums. */
    const int margin = 2 + (int)scale_of(fit), last = (int)ci_min(fit->offset + fit->input, fit->resized) - 1;
    int first;
    pass.end = (int)ci_min(reach_of(recipe, fit, last, &first) + margin, fit->source);
    reach_of(recipe, fit, (int)ci_max(fit->offset, 0), &first);
    pass.begin = (int)ci_max(first - margin, 0);
    return pass;
}

ci_resampling ci_resampling_of(const ci_recipe *recipe, const cinfer_image *image, const ci_placement *placement) {
    const ci_image_view view = ci_image_view_of(image, recipe->exif);
    ci_resampling resampling = {.first_axis = goes_vertically_first(placement) ? 0 : 1,
                                .rounds_midway = recipe->antialias,
                                .to_gray = recipe->channels < image->channels,
                                .channels = image->channels,
                                .origin = view.origin,
                                .frame = image->frame};
    for (int pass = 0; pass < 2; pass++) {
        const int axis = pass ^ resampling.first_axis;
        resampling.passes[pass] = pass_of(recipe, &placement->axes[axis], view.step[axis]);
    }
    return resampling;
}

int64_t ci_resampling_entries(const ci_resampling *resampling) {
    return ci_pass_entries(&resampling->passes[0]) + ci_pass_entries(&resampling->passes[1]);
}

void ci_pass_tabulate(const ci_pass *pass, const ci_recipe *recipe, const ci_fit *fit, int32_t *table) {
    tabulate(recipe, fit, pass->taps, table);
    if (recipe->pad_mode == CI_PAD_MIRROR)
        mirror(fit, pass->taps, table);
}
