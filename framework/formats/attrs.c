/* The one parser of attribute tables. */
#include "formats/json.h"

#include <limits.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

/* How each numeric kind is written. Bit n of `lengths` allows a list of n numbers. */
#define ANY_LENGTH ((2u << CI_MAX_LIST) - 1)
static const struct {
    const char *rule;
    unsigned lengths;
    double largest; /* of a whole number; 0 for floats */
} kinds[] = {
    [CI_ATTR_INT] = {"an integer", 0, INT_MAX},
    [CI_ATTR_FLOAT] = {"a number", 0},
    [CI_ATTR_PAIR] = {"an integer or [height, width]", 1u << 2, INT_MAX},
    [CI_ATTR_SIDES] = {"an integer, [height, width] or [top, left, bottom, right]", 1u << 2 | 1u << 4, INT_MAX},
    [CI_ATTR_INTS] = {"an integer or a list of up to 16", ANY_LENGTH, 0x1p53},
    [CI_ATTR_FLOATS] = {"a number or a list of up to 16", ANY_LENGTH},
};

static bool has_range(const ci_attr *attr) { return attr->min != 0 || attr->max != 0; }

static bool read_number(const ci_attr *attr, const cJSON *value, double *number) {
    const char *text = cJSON_GetStringValue(value);
    const bool whole = kinds[attr->kind].largest != 0;
    if (text && !whole && !strcmp(text + (*text == '-'), "inf"))
        *number = *text == '-' ? -INFINITY : INFINITY;
    else if (whole ? ci_json_is_integer(value) && fabs(value->valuedouble) <= kinds[attr->kind].largest
                   : cJSON_IsNumber(value) && isfinite((float)value->valuedouble))
        *number = value->valuedouble;
    else
        return false;
    return !has_range(attr) || (*number >= attr->min && *number <= attr->max);
}

/* Gives their count, or -1 if the value breaks the attribute's rule. */
static int read_numbers(const ci_attr *attr, const cJSON *value, double numbers[CI_MAX_LIST]) {
    if (!cJSON_IsArray(value))
        return read_number(attr, value, numbers) ? 1 : -1;
    int count = 0;
    for (const cJSON *item = value->child; item; item = item->next)
        if (count == CI_MAX_LIST || !read_number(attr, item, &numbers[count++]))
            return -1;
    return kinds[attr->kind].lengths >> count & 1 ? count : -1;
}

static cinfer_status set_numbers(const ci_attr *attr, const cJSON *value, void *field) {
    double numbers[CI_MAX_LIST] = {0};
    const int count = value ? read_numbers(attr, value, numbers) : -1;
    if (count < 0) {
        char rule[160];
        snprintf(rule, sizeof rule, has_range(attr) ? "%s, from %.10g to %.10g" : "%s", kinds[attr->kind].rule,
                 attr->min, attr->max);
        return ci_json_fail(attr->key, rule, value);
    }
    if (attr->kind == CI_ATTR_FLOAT) {
        *(float *)field = (float)numbers[0];
    } else if (attr->kind == CI_ATTR_INTS) {
        ci_ints *ints = field;
        for (ints->count = 0; ints->count < count; ints->count++)
            ints->at[ints->count] = (int64_t)numbers[ints->count];
    } else if (attr->kind == CI_ATTR_FLOATS) {
        ci_floats *floats = field;
        for (floats->count = 0; floats->count < count; floats->count++)
            floats->at[floats->count] = (float)numbers[floats->count];
    } else {
        const int length = attr->kind == CI_ATTR_SIDES ? 4 : attr->kind == CI_ATTR_PAIR ? 2 : 1;
        for (int i = 0; i < length; i++) /* a shorter list repeats */
            ((int *)field)[i] = (int)numbers[i < count ? i : count == 2 ? i - 2 : 0];
    }
    return CINFER_OK;
}

static cinfer_status set_choice(const ci_attr *attr, const cJSON *value, int *field) {
    const char *text = cJSON_GetStringValue(value);
    for (int i = 0; text && *text && attr->choices[i]; i++)
        if (!strcmp(text, attr->choices[i])) {
            *field = i;
            return CINFER_OK;
        }
    ci_words choices = {0};
    for (int i = 0; attr->choices[i]; i++)
        ci_words_add(&choices, attr->choices[i]);
    char rule[sizeof choices.text + 8];
    snprintf(rule, sizeof rule, "one of %s", choices.text);
    return ci_json_fail(attr->key, rule, value);
}

/* A NULL `value` is a required key that is missing. */
static cinfer_status set_field(const ci_attr *attr, const cJSON *value, void *field) {
    if (attr->kind == CI_ATTR_CHOICE)
        return set_choice(attr, value, field);
    if (attr->kind != CI_ATTR_BOOL)
        return set_numbers(attr, value, field);
    if (!cJSON_IsBool(value))
        return ci_json_fail(attr->key, "true or false", value);
    *(bool *)field = cJSON_IsTrue(value);
    return CINFER_OK;
}

/* A default may lie outside the range, to mean "not given". */
static cinfer_status set_default(const ci_attr *attr, void *field) {
    char text[256];
    cJSON *object;
    snprintf(text, sizeof text, "{\"default\": %s}", attr->fallback);
    CI_TRY(ci_json_parse(text, strlen(text), &object));
    const ci_attr unbounded = {.key = attr->key, .kind = attr->kind, .choices = attr->choices};
    const cinfer_status status = set_field(&unbounded, object->child, field);
    cJSON_Delete(object);
    return status;
}

static cinfer_status check_key(const char *key, const ci_attr *table, const char *const *other_keys) {
    for (const ci_attr *attr = table; attr && attr->key; attr++)
        if (!strcmp(key, attr->key))
            return CINFER_OK;
    for (const char *const *other = other_keys; other && *other; other++)
        if (!strcmp(key, *other))
            return CINFER_OK;
    ci_words known = {0};
    for (; table && table->key; table++)
        ci_words_add(&known, table->key);
    for (; other_keys && *other_keys; other_keys++)
        ci_words_add(&known, *other_keys);
    return ci_fail(CINFER_ERROR_FORMAT, "unknown key \"%.80s\"; the keys are %s", key, known.text);
}

cinfer_status ci_attrs_parse(const cJSON *object, const ci_attr *table, const char *const *other_keys, void *attrs) {
    if (!cJSON_IsObject(object))
        return ci_fail(CINFER_ERROR_FORMAT, "it must be an object, in braces");
    for (const cJSON *member = object->child; member; member = member->next)
        CI_TRY(check_key(member->string, table, other_keys));
    return ci_attrs_read(object, table, attrs);
}

cinfer_status ci_attrs_read(const cJSON *object, const ci_attr *table, void *attrs) {
    for (const ci_attr *attr = table; attr && attr->key; attr++) {
        const cJSON *value = ci_json_get(object, attr->key);
        void *field = (char *)attrs + attr->offset;
        if (value || !attr->fallback)
            CI_TRY(set_field(attr, value, field));
        else if (*attr->fallback)
            CI_TRY(set_default(attr, field));
    }
    return CINFER_OK;
}
