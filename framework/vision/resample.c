/* The geometry of a recipe, and the tables of its filters. */
#include "vision/resample.h"

#include <math.h>

/* ---------------------------------------------------------------- geometry */

static int half_down(int n) { return (n - (n & 1)) / 2; }

/* torchvision rounds half to even, and pads a small image with the odd pixel after it. Transformers rounds down. */
static int crop_offset(ci_crop_round rounding, int spare) {
    if (rounding == CI_CROP_FLOOR)
        return half_down(spare);
    return spare < 0 ? spare / 2 : (int)nearbyint(spare / 2.0);
}

static double resized_size(const ci_recipe *recipe, const int source[2], int axis) {
    if (recipe->letterbox[0]) {
        const double ratio = fmin((double)recipe->letterbox[0] / source[0], (double)recipe->letterbox[1] / source[1]);
        return fmax(nearbyint(source[axis] * ratio), 1);
    }
    if (recipe->cover[0])
        return nearbyint(source[axis] /
                         fmin((double)source[0] / recipe->cover[0], (double)source[1] / recipe->cover[1]));
    if (recipe->shorter)
        return floor((double)recipe->shorter * source[axis] / (double)ci_min(source[0], source[1]));
    return recipe->resize[axis] ? recipe->resize[axis] : source[axis];
}

cinfer_status ci_place(const ci_recipe *recipe, int height, int width, ci_placement *placement) {
    const int source[2] = {height, width};
    const double resized[2] = {resized_size(recipe, source, 0), resized_size(recipe, source, 1)};
    /* Only the crop is computed, so the rest may be of any size that can be counted. */
    if (recipe->crop[0] ? fmax(resized[0], resized[1]) > (1 << 30) : resized[0] * resized[1] > CI_MAX_IMAGE_PIXELS)
        return ci_fail(CINFER_ERROR_FORMAT, "the recipe would resize this %dx%d image to %.0fx%.0f, which is too large",
                       width, height, resized[1], resized[0]);
    for (int axis = 0; axis < 2; axis++) {
        ci_fit fit = {source[axis], (int)resized[axis], 0, (int)resized[axis]};
        if (recipe->letterbox[axis]) {
            fit.input = recipe->letterbox[axis];
            fit.offset = recipe->align == CI_ALIGN_CENTER ? (fit.resized - fit.input) / 2 : 0;
        } else if (recipe->crop[axis]) {
            fit.input = recipe->crop[axis];
            fit.offset = crop_offset(recipe->crop_round, fit.resized - fit.input);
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
                                .origin = view.origin};
    for (int pass = 0; pass < 2; pass++) {
        const int axis = pass ^ resampling.first_axis;
        resampling.passes[pass] = pass_of(recipe, &placement->axes[axis], view.step[axis]);
    }
    return resampling;
}

static int64_t entries_of(const ci_pass *pass) { return (int64_t)pass->size * (pass->taps + 2); }

int64_t ci_resampling_entries(const ci_resampling *resampling) {
    return entries_of(&resampling->passes[0]) + entries_of(&resampling->passes[1]);
}

void ci_resampling_tabulate(ci_resampling *resampling, const ci_recipe *recipe, const ci_placement *placement,
                            int32_t *entries, int64_t at) {
    for (int i = 0; i < 2; i++) {
        ci_pass *pass = &resampling->passes[i];
        pass->table = at;
        tabulate(recipe, &placement->axes[i ^ resampling->first_axis], pass->taps, entries + at);
        at += entries_of(pass);
    }
}
