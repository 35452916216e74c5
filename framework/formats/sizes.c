#include "formats/sizes.h"

#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

/* ---------------------------------------------------------------- attributes */

static bool is_formula(const cJSON *item) {
    const char *text = cJSON_GetStringValue(item);
    return text && strcmp(text + (*text == '-'), "inf") != 0;
}

/* Puts numbers in place of the object's formulas: their values, or with `stand_in` any that the attribute allows.
 * Without a scope the formulas aren't read. */
static cinfer_status substitute(cJSON *object, const ci_attr *table, const ci_scope *scope, bool stand_in, int *count) {
    for (const ci_attr *attr = table; attr && attr->key; attr++) {
        cJSON *value = attr->formulas ? cJSON_GetObjectItemCaseSensitive(object, attr->key) : NULL;
        const bool list = value && cJSON_IsArray(value);
        for (cJSON *item = list ? value->child : value; item; item = list ? item->next : NULL) {
            if (!is_formula(item))
                continue;
            double number = 0;
            const cinfer_status status = scope ? ci_formula_value(scope, item->valuestring, &number) : CINFER_OK;
            if (status)
                return ci_error_prefix("\"%s\"", attr->key), status;
            if (!stand_in && !isfinite(number))
                return ci_fail(CINFER_ERROR_ARGUMENT, "\"%s\": the formula \"%.80s\" has no value at these sizes",
                               attr->key, item->valuestring);
            if (!stand_in && attr->sizes && number < 1)
                return ci_fail(CINFER_ERROR_ARGUMENT,
                               "\"%s\": the formula \"%.80s\" gives %.0f, but every size must be at least 1", attr->key,
                               item->valuestring, number);
            item->type = cJSON_Number; /* cJSON_Delete still frees the string */
            cJSON_SetNumberHelper(item, stand_in ? 1 : number);
            ++*count;
        }
    }
    return CINFER_OK;
}

cinfer_status ci_layer_attrs_parse(ci_pool *pool, const cJSON *object, const char *const *other_keys, ci_layer *layer) {
    void *attrs = ci_pool_alloc(pool, 1, layer->type->attrs_size);
    cJSON *plain = attrs ? cJSON_Duplicate(object, true) : NULL;
    if (!plain)
        return ci_no_memory();
    layer->attrs = attrs;
    int count = 0;
    cinfer_status status = substitute(plain, layer->type->attrs, NULL, true, &count);
    if (!status)
        status = ci_attrs_parse(plain, layer->type->attrs, other_keys, attrs);
    cJSON_Delete(plain);
    return status || !count ? status : ci_json_print(pool, object, &layer->formulas);
}

/* Without `attrs` it only checks the formulas. */
static cinfer_status read_again(const ci_layer *layer, const ci_scope *scope, void *attrs) {
    cJSON *object;
    int count = 0;
    CI_TRY(ci_json_parse(layer->formulas, strlen(layer->formulas), &object));
    cinfer_status status = substitute(object, layer->type->attrs, scope, !attrs, &count);
    if (!status && attrs)
        status = ci_attrs_read(object, layer->type->attrs, attrs);
    cJSON_Delete(object);
    return status;
}

cinfer_status ci_layer_attrs_at(ci_pool *pool, const ci_layer *layer, const ci_scope *scope, const void **attrs) {
    void *made = ci_pool_alloc(pool, 1, layer->type->attrs_size);
    *attrs = made;
    return made ? read_again(layer, scope, made) : ci_no_memory();
}

/* ---------------------------------------------------------------- sizes and conditions */

static cinfer_status parse_formulas(ci_pool *pool, const cJSON *root, const char *key, bool named, ci_formulas *all) {
    const char *rule = named ? "an object that gives each name a formula, in quotes" : "a list of formulas, in quotes";
    const cJSON *group = ci_json_get(root, key);
    if (!group)
        return CINFER_OK;
    if (!(named ? cJSON_IsObject(group) : cJSON_IsArray(group)))
        return ci_json_fail(key, rule, group);
    if (!(all->at = ci_pool_alloc(pool, (size_t)cJSON_GetArraySize(group), sizeof *all->at)))
        return ci_no_memory();
    for (const cJSON *item = group->child; item; item = item->next, all->count++) {
        if (!cJSON_IsString(item))
            return ci_json_fail(key, rule, group);
        if (!(all->at[all->count].text = ci_pool_strdup(pool, item->valuestring)) ||
            (named && !(all->at[all->count].name = ci_pool_strdup(pool, item->string))))
            return ci_no_memory();
    }
    return CINFER_OK;
}

cinfer_status ci_sizes_parse(cinfer_model *model, const cJSON *root) {
    CI_TRY(parse_formulas(&model->pool, root, "sizes", true, &model->sizes));
    return parse_formulas(&model->pool, root, "conditions", false, &model->conditions);
}

/* Without tensors every open size is 1. `listed` gets the open sizes, for messages. */
static cinfer_status fill_scope(const cinfer_model *model, const cinfer_tensor *inputs, ci_scope *scope,
                                ci_words *listed) {
    for (int i = 0; i < model->input_count; i++)
        for (int axis = 0; axis < model->inputs[i].shape.rank; axis++) {
            const char *name = model->inputs[i].size_names[axis];
            const int64_t size = inputs ? inputs[i].shape[axis] : 1;
            if (!name || !ci_scope_add(scope, name, (double)size))
                continue;
            char words[128];
            snprintf(words, sizeof words, "%.80s is %" PRId64, name, size);
            ci_words_add(listed, words);
        }
    for (int i = 0; i < model->sizes.count; i++) {
        const char *name = model->sizes.at[i].name;
        double value;
        cinfer_status status = ci_formula_value(scope, model->sizes.at[i].text, &value);
        if (!status && scope->count == CI_MAX_SIZE_NAMES)
            status = ci_fail(CINFER_ERROR_FORMAT, "there are more names than the limit of %d", CI_MAX_SIZE_NAMES);
        if (!status && !ci_scope_add(scope, name, value))
            status = ci_fail(CINFER_ERROR_FORMAT, "an input has a size of that name");
        if (status)
            return ci_error_prefix("size \"%.80s\"", name), status;
    }
    return CINFER_OK;
}

cinfer_status ci_sizes_check(const cinfer_model *model) {
    ci_scope scope = {0};
    CI_TRY(fill_scope(model, NULL, &scope, &(ci_words){0}));
    for (int i = 0; i < model->conditions.count; i++) {
        const cinfer_status status = ci_formula_value(&scope, model->conditions.at[i].text, &(double){0});
        if (status)
            return ci_error_prefix("conditions[%d]", i), status;
    }
    for (const ci_layer *layer = model->layers; layer < model->layers + model->layer_count; layer++) {
        const cinfer_status status = layer->formulas ? read_again(layer, &scope, NULL) : CINFER_OK;
        if (status)
            return ci_error_prefix("layer \"%s\"", layer->name), status;
    }
    return CINFER_OK;
}

cinfer_status ci_sizes_bind(const cinfer_model *model, const cinfer_tensor *inputs, ci_scope *scope) {
    ci_words listed = {0};
    CI_TRY(fill_scope(model, inputs, scope, &listed));
    for (int i = 0; i < model->conditions.count; i++) {
        double value;
        CI_TRY(ci_formula_value(scope, model->conditions.at[i].text, &value));
        if (value == 0 || !isfinite(value))
            return ci_fail(CINFER_ERROR_ARGUMENT, "%s takes only sizes for which %.200s, but %s", model->source,
                           model->conditions.at[i].text, *listed.text ? listed.text : "none is open");
    }
    return CINFER_OK;
}
