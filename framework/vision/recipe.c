#include "vision/recipe.h"

#include "formats/json.h"

#include <math.h>

/* A recipe, with the keys that it holds in another form. */
typedef struct {
    ci_recipe recipe;
    ci_floats mean, std;
    ci_ints fill;
} written_recipe;

#define AT(member) offsetof(written_recipe, member)

static const ci_attr recipe_attrs[] = {
    {"color", CI_ATTR_CHOICE, AT(recipe.color), "", .choices = CI_WORDS("rgb", "bgr", "gray")},
    {"exif", CI_ATTR_BOOL, AT(recipe.exif), "true"},
    {"resize", CI_ATTR_PAIR, AT(recipe.resize), "", 1, CI_MAX_IMAGE_SIDE},
    {"cover", CI_ATTR_PAIR, AT(recipe.cover), "", 1, CI_MAX_IMAGE_SIDE},
    {"filter", CI_ATTR_CHOICE, AT(recipe.filter), "", .choices = CI_WORDS("bilinear", "bicubic", "nearest")},
    {"antialias", CI_ATTR_BOOL, AT(recipe.antialias), "true"},
    {"crop", CI_ATTR_PAIR, AT(recipe.crop), "", 1, CI_MAX_IMAGE_SIDE},
    {"crop_round", CI_ATTR_CHOICE, AT(recipe.crop_round), "", .choices = CI_WORDS("even", "floor")},
    {"mean", CI_ATTR_FLOATS, AT(mean), "0"},
    {"std", CI_ATTR_FLOATS, AT(std), "1"},
    {0},
};

static const ci_attr letterbox_attrs[] = {
    {"size", CI_ATTR_PAIR, AT(recipe.letterbox), NULL, 1, CI_MAX_IMAGE_SIDE},
    {"fill", CI_ATTR_INTS, AT(fill), "114", 0, 255},
    {"align", CI_ATTR_CHOICE, AT(recipe.align), "", .choices = CI_WORDS("center", "top_left")},
    {0},
};

static cinfer_status check_per_channel(const char *key, int count, int channels) {
    if (count == 1 || count == channels)
        return CINFER_OK;
    return ci_fail(CINFER_ERROR_FORMAT, "\"%s\" has %d values, but needs one, or one for each of %d channels", key,
                   count, channels);
}

static cinfer_status read_color(const cJSON *image, const ci_shape *shape, ci_recipe *recipe) {
    if (shape->rank != 4)
        return ci_fail(CINFER_ERROR_FORMAT, "images need an input of [batch, channels, height, width], not of rank %d",
                       shape->rank);
    if (!ci_json_get(image, "color") && shape->dims[1] == 1)
        recipe->color = CI_COLOR_GRAY;
    recipe->channels = recipe->color == CI_COLOR_GRAY ? 1 : 3;
    if (shape->dims[1] > 0 && shape->dims[1] != recipe->channels)
        return ci_fail(CINFER_ERROR_FORMAT, "\"color\" gives %d channels, but the input has %lld", recipe->channels,
                       (long long)shape->dims[1]);
    return CINFER_OK;
}

static cinfer_status read_letterbox(const cJSON *letterbox, written_recipe *written) {
    ci_recipe *recipe = &written->recipe;
    if (!cJSON_IsObject(letterbox))
        return ci_json_fail("letterbox", "an object", letterbox);
    if (recipe->resize[0] || recipe->cover[0] || recipe->crop[0])
        return ci_fail(CINFER_ERROR_FORMAT, "\"letterbox\" takes the place of \"resize\" and \"crop\"");
    const cinfer_status status = ci_attrs_parse(letterbox, letterbox_attrs, NULL, written);
    if (status != CINFER_OK) {
        ci_error_prefix("\"letterbox\"");
        return status;
    }
    CI_TRY(check_per_channel("fill", written->fill.count, recipe->channels));
    for (int c = 0; c < recipe->channels; c++)
        recipe->fill[c] = (int)written->fill.at[c % written->fill.count];
    return CINFER_OK;
}

static cinfer_status check_size(const ci_recipe *recipe, const ci_shape *shape) {
    const int *size = recipe->crop[0] ? recipe->crop : recipe->resize[0] ? recipe->resize : recipe->letterbox;
    if ((int64_t)size[0] * size[1] > CI_MAX_IMAGE_PIXELS)
        return ci_fail(CINFER_ERROR_FORMAT, "[%d, %d] is past the limit of %lld pixels", size[0], size[1],
                       (long long)CI_MAX_IMAGE_PIXELS);
    for (int axis = 0; axis < 2; axis++)
        if (size[axis] && shape->dims[2 + axis] > 0 && size[axis] != shape->dims[2 + axis])
            return ci_fail(CINFER_ERROR_FORMAT, "the recipe gives a %s of %d, but the input's is %lld",
                           axis ? "width" : "height", size[axis], (long long)shape->dims[2 + axis]);
    return CINFER_OK;
}

/* In float and in torchvision's order, for its very bits. */
static cinfer_status tabulate_levels(written_recipe *written) {
    ci_recipe *recipe = &written->recipe;
    CI_TRY(check_per_channel("mean", written->mean.count, recipe->channels));
    CI_TRY(check_per_channel("std", written->std.count, recipe->channels));
    for (int c = 0; c < recipe->channels; c++) {
        const float mean = written->mean.at[c % written->mean.count], std = written->std.at[c % written->std.count];
        for (int level = 0; level < 256; level++) {
            recipe->levels[c][level] = ((float)level / 255 - mean) / std;
            if (!isfinite(recipe->levels[c][level]))
                return ci_fail(CINFER_ERROR_FORMAT, "\"mean\" must be finite, and \"std\" must not be 0");
        }
    }
    return CINFER_OK;
}

cinfer_status ci_recipe_parse(ci_pool *pool, const cJSON *image, const ci_shape *input_shape,
                              const ci_recipe **recipe) {
    if (!cJSON_IsObject(image))
        return ci_json_fail("image", "an object", image);
    written_recipe *written = ci_pool_alloc(pool, 1, sizeof *written);
    if (!written)
        return ci_no_memory();
    ci_recipe *made = &written->recipe;
    CI_TRY(ci_attrs_parse(image, recipe_attrs, CI_WORDS("letterbox"), written));
    CI_TRY(read_color(image, input_shape, made));
    if (made->cover[0] && (made->resize[0] || !made->crop[0]))
        return ci_fail(CINFER_ERROR_FORMAT, "\"cover\" takes the place of \"resize\", and needs a \"crop\"");
    const cJSON *letterbox = ci_json_get(image, "letterbox");
    if (letterbox)
        CI_TRY(read_letterbox(letterbox, written));
    if (cJSON_IsNumber(ci_json_get(image, "resize"))) {
        made->shorter = made->resize[0];
        made->resize[0] = made->resize[1] = 0;
    }
    CI_TRY(check_size(made, input_shape));
    CI_TRY(tabulate_levels(written));
    *recipe = made;
    return CINFER_OK;
}
