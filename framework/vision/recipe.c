#include "vision/recipe.h"

#include "formats/formula.h"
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
    {"layout", CI_ATTR_CHOICE, AT(recipe.layout), "", .choices = CI_WORDS("nchw", "nhwc")},
    {"exif", CI_ATTR_BOOL, AT(recipe.exif), "true"},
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

static const ci_attr pad_attrs[] = {
    {"mode", CI_ATTR_CHOICE, AT(recipe.pad_mode), "", .choices = CI_WORDS("fill", "zero", "mirror")},
    {"fill", CI_ATTR_INTS, AT(fill), "0", 0, 255},
    {"align", CI_ATTR_CHOICE, AT(recipe.align), "\"top_left\"", .choices = CI_WORDS("center", "top_left")},
    {0},
};

/* ---------------------------------------------------------------- sides */

cinfer_status ci_sides_value(const ci_sides *sides, const double size[2], int axis, double *value) {
    *value = sides->numbers[axis];
    if (!sides->formulas[axis])
        return CINFER_OK;
    ci_scope scope;
    scope.count = 0;
    ci_scope_add(&scope, "height", size[0]);
    ci_scope_add(&scope, "width", size[1]);
    ci_scope_add(&scope, "side", size[axis]);
    ci_scope_add(&scope, "shorter", fmin(size[0], size[1]));
    ci_scope_add(&scope, "longer", fmax(size[0], size[1]));
    return ci_formula_value(&scope, sides->formulas[axis], value);
}

/* A number beside a formula is kept as one. */
static cinfer_status read_sides(ci_pool *pool, const cJSON *object, const char *key, bool required, ci_sides *sides) {
    const cJSON *value = ci_json_get(object, key);
    const bool pair = cJSON_IsArray(value) && cJSON_GetArraySize(value) == 2;
    const cJSON *items[2] = {pair ? value->child : value, pair ? value->child->next : value};
    if (!cJSON_IsString(items[0]) && !cJSON_IsString(items[1])) {
        const ci_attr numbers[] = {{key, CI_ATTR_PAIR, 0, required ? NULL : "", 1, CI_MAX_IMAGE_SIDE}, {0}};
        return ci_attrs_read(object, numbers, sides->numbers);
    }
    for (int axis = 0; axis < 2; axis++) {
        if (ci_json_is_integer(items[axis]) && items[axis]->valuedouble >= 1)
            CI_TRY(ci_json_print(pool, items[axis], &sides->formulas[axis]));
        else if (!cJSON_IsString(items[axis]))
            return ci_json_fail(key, "sizes of at least 1, or formulas", value);
        else if (!(sides->formulas[axis] = ci_pool_strdup(pool, items[axis]->valuestring)))
            return ci_no_memory();
        double unused;
        const cinfer_status status = ci_sides_value(sides, (const double[]){1, 1}, axis, &unused);
        if (status != CINFER_OK)
            return ci_error_prefix("\"%s\"", key), status;
    }
    return CINFER_OK;
}

/* ---------------------------------------------------------------- the recipe */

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
    const int64_t channels = shape->dims[ci_recipe_axis(recipe, 1)];
    if (!ci_json_get(image, "color") && channels == 1)
        recipe->color = CI_COLOR_GRAY;
    recipe->channels = recipe->color == CI_COLOR_GRAY ? 1 : 3;
    if (channels > 0 && channels != recipe->channels)
        return ci_fail(CINFER_ERROR_FORMAT, "\"color\" gives %d channels, but the input has %lld%s", recipe->channels,
                       (long long)channels,
                       shape->dims[3] == recipe->channels ? ": if its channels come last, set \"layout\" to \"nhwc\""
                                                          : "");
    return CINFER_OK;
}

static cinfer_status read_letterbox(ci_pool *pool, const cJSON *letterbox, written_recipe *written) {
    (void)pool;
    ci_recipe *recipe = &written->recipe;
    if (ci_sides_given(&recipe->resize) || recipe->cover[0] || recipe->crop[0])
        return ci_fail(CINFER_ERROR_FORMAT, "it takes the place of \"resize\" and \"crop\"");
    CI_TRY(ci_attrs_parse(letterbox, letterbox_attrs, NULL, written));
    recipe->pad = (ci_sides){{recipe->letterbox[0], recipe->letterbox[1]}};
    return CINFER_OK;
}

static cinfer_status read_pad(ci_pool *pool, const cJSON *pad, written_recipe *written) {
    ci_recipe *recipe = &written->recipe;
    if (recipe->crop[0] || recipe->letterbox[0])
        return ci_fail(CINFER_ERROR_FORMAT, "it takes the place of \"crop\" and \"letterbox\"");
    CI_TRY(ci_attrs_parse(pad, pad_attrs, CI_WORDS("size"), written));
    if (recipe->pad_mode != CI_PAD_FILL && ci_json_get(pad, "fill"))
        return ci_fail(CINFER_ERROR_FORMAT, "\"fill\" goes only with the mode \"fill\"");
    return read_sides(pool, pad, "size", true, &recipe->pad);
}

static cinfer_status read_padding(ci_pool *pool, const cJSON *image, const char *key,
                                  cinfer_status (*read)(ci_pool *, const cJSON *, written_recipe *),
                                  written_recipe *written) {
    const cJSON *object = ci_json_get(image, key);
    if (object && !cJSON_IsObject(object))
        return ci_json_fail(key, "an object", object);
    const cinfer_status status = object ? read(pool, object, written) : CINFER_OK;
    if (status != CINFER_OK)
        ci_error_prefix("\"%s\"", key);
    return status;
}

static cinfer_status check_size(const ci_recipe *recipe, const ci_shape *shape) {
    const ci_sides *last = ci_sides_given(&recipe->pad) ? &recipe->pad : &recipe->resize;
    const int *size = recipe->crop[0] ? recipe->crop : last->numbers;
    if ((int64_t)size[0] * size[1] > CI_MAX_IMAGE_PIXELS)
        return ci_fail(CINFER_ERROR_FORMAT, "[%d, %d] is past the limit of %lld pixels", size[0], size[1],
                       (long long)CI_MAX_IMAGE_PIXELS);
    for (int axis = 0; axis < 2; axis++) {
        const int64_t wanted = shape->dims[ci_recipe_axis(recipe, 2 + axis)];
        if (size[axis] && wanted > 0 && size[axis] != wanted)
            return ci_fail(CINFER_ERROR_FORMAT, "the recipe gives a %s of %d, but the input's is %lld",
                           axis ? "width" : "height", size[axis], (long long)wanted);
    }
    return CINFER_OK;
}

/* In float and in torchvision's order, for its very bits. */
static cinfer_status tabulate_levels(written_recipe *written) {
    ci_recipe *recipe = &written->recipe;
    CI_TRY(check_per_channel("mean", written->mean.count, recipe->channels));
    CI_TRY(check_per_channel("std", written->std.count, recipe->channels));
    CI_TRY(check_per_channel("fill", written->fill.count, recipe->channels));
    for (int c = 0; c < recipe->channels; c++) {
        const float mean = written->mean.at[c % written->mean.count], std = written->std.at[c % written->std.count];
        for (int level = 0; level < 256; level++) {
            recipe->levels[c][level] = ((float)level / 255 - mean) / std;
            if (!isfinite(recipe->levels[c][level]))
                return ci_fail(CINFER_ERROR_FORMAT, "\"mean\" must be finite, and \"std\" must not be 0");
        }
        const int64_t fill = written->fill.at[c % written->fill.count];
        recipe->padding[c] = recipe->pad_mode == CI_PAD_ZERO ? 0 : recipe->levels[c][fill];
    }
    return CINFER_OK;
}

cinfer_status ci_recipe_parse(ci_pool *pool, const cJSON *image, const ci_shape *input_shape, bool whole,
                              const ci_recipe **recipe) {
    if (!cJSON_IsObject(image))
        return ci_json_fail("image", "an object", image);
    written_recipe *written = ci_pool_alloc(pool, 1, sizeof *written);
    if (!written)
        return ci_no_memory();
    ci_recipe *made = &written->recipe;
    written->fill.count = 1; /* a crop pads with black */
    CI_TRY(ci_attrs_parse(image, recipe_attrs, CI_WORDS("resize", "letterbox", "pad"), written));
    if (whole && !ci_json_get(image, "std"))
        written->std = (ci_floats){.count = 1, .at = {1.0f / 255}};
    CI_TRY(read_sides(pool, image, "resize", false, &made->resize));
    CI_TRY(read_color(image, input_shape, made));
    if (made->cover[0] && (ci_sides_given(&made->resize) || !made->crop[0]))
        return ci_fail(CINFER_ERROR_FORMAT, "\"cover\" takes the place of \"resize\", and needs a \"crop\"");
    CI_TRY(read_padding(pool, image, "letterbox", read_letterbox, written));
    CI_TRY(read_padding(pool, image, "pad", read_pad, written));
    if (cJSON_IsNumber(ci_json_get(image, "resize"))) {
        made->shorter = made->resize.numbers[0];
        made->resize = (ci_sides){0};
    }
    CI_TRY(check_size(made, input_shape));
    CI_TRY(tabulate_levels(written));
    *recipe = made;
    return CINFER_OK;
}
