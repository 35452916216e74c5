/* Strict JSON on top of cJSON. Messages name the key; the caller adds the file and the object with ci_error_prefix. */
#pragma once

#include "core/layer.h"

#include <cJSON.h>

#define CI_MAX_JSON_BYTES ((size_t)32 << 20)
#define CI_MAX_JSON_DEPTH 64
#define CI_MAX_JSON_VALUES 1000000

/* Parses one object, whatever the locale. It skips a byte-order mark, and refuses trailing text, repeated keys and
 * anything past the limits above. Free the result with cJSON_Delete. */
cinfer_status ci_json_parse(const char *text, size_t size, cJSON **object);
/* The value as compact text in the pool. */
cinfer_status ci_json_print(ci_pool *pool, const cJSON *value, const char **text);

/* NULL if the key is absent. */
static inline const cJSON *ci_json_get(const cJSON *object, const char *key) {
    return cJSON_GetObjectItemCaseSensitive(object, key);
}

/* Says that `key` must be `rule` ("a list of names"), but is `value`, which may be NULL for a missing key. */
void ci_json_explain(const char *key, const char *rule, const cJSON *value);
#define ci_json_fail(key, rule, value) (ci_json_explain(key, rule, value), CINFER_ERROR_FORMAT)

/* A string that is not empty, and lives as long as `object`. An optional one that is absent is NULL. */
cinfer_status ci_json_string(const cJSON *object, const char *key, bool required, const char **text);
/* Is it a whole number that a double holds exactly? */
bool ci_json_is_integer(const cJSON *value);

/* Fills the zeroed struct `attrs` from an object, by `table`, which may be NULL. Any key that is neither in the table
 * nor among `other_keys` (which ends in NULL, or is NULL) is an error. A range of [0, 0] means any number. */
cinfer_status ci_attrs_parse(const cJSON *object, const ci_attr *table, const char *const *other_keys, void *attrs);
/* The same, but it leaves the other keys unchecked. */
cinfer_status ci_attrs_read(const cJSON *object, const ci_attr *table, void *attrs);

/* Words with commas between them, for messages. What doesn't fit is left out. */
typedef struct {
    char text[768];
} ci_words;
void ci_words_add(ci_words *words, const char *word);
