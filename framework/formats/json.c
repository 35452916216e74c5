#include "formats/json.h"

#include "formats/file.h"

#include <errno.h>
#include <locale.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* cJSON reads and writes numbers in the thread's locale. The C locale is static, so making it can't fail. */
static locale_t enter_c_locale(void) { return uselocale(newlocale(LC_ALL_MASK, "C", (locale_t)0)); }
static void leave_c_locale(locale_t previous) { freelocale(uselocale(previous)); }

/* Applies the limits before cJSON allocates or recurses, and gives a bound on the number of values. */
static cinfer_status measure(const char *text, size_t size, size_t *values) {
    if (size > CI_MAX_JSON_BYTES)
        return ci_fail(CINFER_ERROR_FORMAT, "%zu bytes of JSON are past the limit of %zu MiB", size,
                       CI_MAX_JSON_BYTES >> 20);
    bool quoted = false;
    int depth = 0;
    *values = 1;
    for (size_t i = 0; i < size; i++) {
        const char c = text[i];
        if (c == '"') {
            quoted = !quoted;
        } else if (quoted && c == '\\') {
            if (size - i >= 6 && !memcmp(text + i, "\\u0000", 6))
                return ci_fail(CINFER_ERROR_FORMAT, "a JSON string holds \\u0000, which would cut it short");
            i++;
        } else if (!quoted) {
            depth += (c == '[' || c == '{') - (c == ']' || c == '}');
            *values += c == '[' || c == '{' || c == ',';
            if (depth > CI_MAX_JSON_DEPTH)
                return ci_fail(CINFER_ERROR_FORMAT, "the JSON nests deeper than the limit of %d", CI_MAX_JSON_DEPTH);
        }
    }
    if (*values > CI_MAX_JSON_VALUES)
        return ci_fail(CINFER_ERROR_FORMAT, "the JSON has more values than the limit of %d", CI_MAX_JSON_VALUES);
    return CINFER_OK;
}

static cinfer_status fail_at(const char *text, size_t size, const char *at, const char *problem) {
    int line = 1, column = 1, shown = 0;
    for (const char *c = text; c < at; c++) {
        line += *c == '\n';
        column = *c == '\n' ? 1 : column + 1;
    }
    while (shown < 24 && at + shown < text + size && at[shown] >= ' ' && at[shown] <= '~')
        shown++;
    return ci_fail(CINFER_ERROR_FORMAT, "%s at line %d, column %d%s%.*s", problem, line, column, shown ? ", near " : "",
                   shown, at);
}

static int compare_keys(const void *a, const void *b) {
    return strcmp(*(const char *const *)a, *(const char *const *)b);
}

/* `keys` has room for the members of any object. */
static cinfer_status refuse_repeated_keys(const cJSON *value, const char **keys) { // NOLINT(misc-no-recursion)
    size_t count = 0;
    for (const cJSON *member = value->child; member && member->string; member = member->next)
        keys[count++] = member->string;
    qsort(keys, count, sizeof *keys, compare_keys);
    for (size_t i = 1; i < count; i++)
        if (!strcmp(keys[i - 1], keys[i]))
            return ci_fail(CINFER_ERROR_FORMAT, "the key \"%s\" appears twice in one object", keys[i]);
    for (const cJSON *member = value->child; member; member = member->next)
        CI_TRY(refuse_repeated_keys(member, keys));
    return CINFER_OK;
}

static cinfer_status check_document(const char *text, size_t size, const char *end, size_t values, const cJSON *root) {
    for (; end < text + size; end++)
        if (!strchr(" \t\r\n", *end))
            return fail_at(text, size, end, "text follows the JSON");
    if (!cJSON_IsObject(root))
        return ci_fail(CINFER_ERROR_FORMAT, "the JSON must be one object, in braces");
    const char **keys = malloc(values * sizeof *keys);
    if (!keys)
        return ci_no_memory();
    const cinfer_status status = refuse_repeated_keys(root, keys);
    free(keys);
    return status;
}

cinfer_status ci_json_parse(const char *text, size_t size, cJSON **object) {
    *object = NULL;
    size_t values;
    CI_TRY(ci_text_trim(&text, &size));
    CI_TRY(measure(text, size, &values));
    if (!size)
        return ci_fail(CINFER_ERROR_FORMAT, "it is empty, but must be JSON");

    const char *end = text;
    const locale_t locale = enter_c_locale();
    errno = 0; /* the only sign that cJSON ran out of memory */
    cJSON *root = cJSON_ParseWithLengthOpts(text, size, &end, false);
    const bool out_of_memory = errno == ENOMEM;
    leave_c_locale(locale);
    if (!root)
        return out_of_memory ? ci_no_memory() : fail_at(text, size, end, "the JSON is broken");

    const cinfer_status status = check_document(text, size, end, values, root);
    if (status == CINFER_OK)
        *object = root;
    else
        cJSON_Delete(root);
    return status;
}

cinfer_status ci_json_print(ci_pool *pool, const cJSON *value, const char **text) {
    const locale_t locale = enter_c_locale();
    char *printed = cJSON_PrintUnformatted(value);
    leave_c_locale(locale);
    *text = printed ? ci_pool_strdup(pool, printed) : NULL;
    cJSON_free(printed);
    return *text ? CINFER_OK : ci_no_memory();
}

void ci_json_explain(const char *key, const char *rule, const cJSON *value) {
    ci_pool pool = {0};
    const char *text;
    if (!value)
        ci_error_set("\"%s\" is missing: it must be %s", key, rule);
    else if (ci_json_print(&pool, value, &text) == CINFER_OK)
        ci_error_set("\"%s\" is %.80s%s, but must be %s", key, text, strlen(text) > 80 ? "..." : "", rule);
    else
        ci_error_set("\"%s\" must be %s", key, rule);
    ci_pool_free(&pool);
}

cinfer_status ci_json_string(const cJSON *object, const char *key, bool required, const char **text) {
    const cJSON *value = ci_json_get(object, key);
    *text = cJSON_GetStringValue(value);
    if (*text ? !**text : value || required)
        return ci_json_fail(key, "a string that is not empty", value);
    return CINFER_OK;
}

bool ci_json_is_integer(const cJSON *value) {
    return cJSON_IsNumber(value) && fabs(value->valuedouble) <= 0x1p53 &&
           value->valuedouble == floor(value->valuedouble);
}

void ci_words_add(ci_words *words, const char *word) {
    const size_t used = strlen(words->text);
    if (*word)
        snprintf(words->text + used, sizeof words->text - used, "%s%s", used ? ", " : "", word);
}
