/* The model file: its top level, and the two public ways to load one. */
#include "formats/draft.h"
#include "formats/sizes.h"

#include <string.h>

enum { FORMAT_VERSION = 1 };

/* This comes first, so that another program's JSON or a later version is not reported as an unknown key. */
static cinfer_status check_format(const cJSON *root) {
    const cJSON *format = ci_json_get(root, "format"), *version = ci_json_get(root, "version");
    if (!cJSON_IsString(format) || strcmp(format->valuestring, "cinfer") != 0) {
        ci_json_explain("format", "\"cinfer\"", format);
        return ci_error_prefix("not a cinfer model"), CINFER_ERROR_FORMAT;
    }
    if (!ci_json_is_integer(version) || version->valuedouble < 1)
        return ci_json_fail("version", "1", version);
    if (version->valuedouble > FORMAT_VERSION)
        return ci_fail(CINFER_ERROR_UNSUPPORTED, "version %.0f needs a newer cinfer: %s reads up to version %d",
                       version->valuedouble, CI_VERSION, FORMAT_VERSION);
    return CINFER_OK;
}

static cinfer_status get_objects(const cJSON *root, const char *key, const cJSON **list) {
    *list = ci_json_get(root, key);
    if (!cJSON_IsArray(*list))
        return ci_json_fail(key, "a list of objects", *list);
    return CINFER_OK;
}

static cinfer_status read_weights(ci_draft *draft, const cJSON *root, const ci_source *in_memory) {
    const char *name;
    CI_TRY(ci_json_string(root, "weights", false, &name));
    CI_TRY(ci_json_string(root, "export_id", false, &draft->export_id));
    if (in_memory) {
        const cinfer_status status = ci_draft_read_weights(draft, in_memory);
        if (status != CINFER_OK)
            ci_error_prefix("weights");
        return status;
    }
    if (!name || !draft->path)
        return CINFER_OK;
    const char *path = ci_path_beside(&draft->scratch, draft->path, name);
    return path ? ci_draft_load_weights(draft, path) : ci_no_memory();
}

static cinfer_status read_model(ci_draft *draft, const cJSON *root, const ci_source *weights, cinfer_model **model) {
    static const char *const keys[] = {"format",   "version", "weights",    "inputs",    "layers", "outputs",
                                       "metadata", "sizes",   "conditions", "export_id", NULL};
    static const ci_attr precision[] = {
        {"precision", CI_ATTR_CHOICE, offsetof(cinfer_model, precision), "", .choices = ci_precision_names}, {0}};
    CI_TRY(check_format(root));
    CI_TRY(ci_attrs_parse(root, precision, keys, draft->model));
    const cJSON *inputs, *layers, *outputs, *metadata = ci_json_get(root, "metadata");
    CI_TRY(get_objects(root, "inputs", &inputs));
    CI_TRY(get_objects(root, "layers", &layers));
    CI_TRY(get_objects(root, "outputs", &outputs));
    if (metadata)
        CI_TRY(ci_json_print(&draft->model->pool, metadata, &draft->model->metadata));
    CI_TRY(ci_sizes_parse(draft->model, root));
    for (const cJSON *input = inputs->child; input; input = input->next)
        CI_TRY(ci_draft_add_input(draft, input));
    for (const cJSON *layer = layers->child; layer; layer = layer->next)
        CI_TRY(ci_draft_add_layer(draft, layer, NULL));
    CI_TRY(read_weights(draft, root, weights));
    return ci_draft_finish(draft, outputs, model);
}

/* Reads the JSON from `path` if there is one. */
static cinfer_status load(const char *path, const char *json, size_t size, const ci_source *weights,
                          cinfer_model **model) {
    const char *source = path ? path : "model in memory";
    ci_draft draft;
    cJSON *root = NULL;
    char *text = NULL;
    cinfer_status status = ci_draft_start(&draft, source);
    draft.path = path;
    if (status == CINFER_OK && path)
        status = ci_text_read(&draft.scratch, path, CI_MAX_JSON_BYTES, &text, &size);
    if (status == CINFER_OK)
        status = ci_json_parse(path ? text : json, size, &root);
    if (status == CINFER_OK)
        status = read_model(&draft, root, weights, model);
    if (status != CINFER_OK)
        ci_error_prefix("%s", source);
    cJSON_Delete(root);
    ci_draft_free(&draft);
    return status;
}

cinfer_status cinfer_model_load(const char *path, cinfer_model **model) {
    if (model)
        *model = NULL;
    if (!path || !model)
        return ci_fail(CINFER_ERROR_ARGUMENT, "cinfer_model_load: `%s` is NULL", path ? "model" : "path");
    return load(path, NULL, 0, NULL, model);
}

cinfer_status cinfer_model_load_memory(const char *json, size_t json_size, const void *weights, size_t weights_size,
                                       cinfer_model **model) {
    if (model)
        *model = NULL;
    if (!json || !model)
        return ci_fail(CINFER_ERROR_ARGUMENT, "cinfer_model_load_memory: `%s` is NULL", json ? "model" : "json");
    const ci_source source = {.descriptor = -1, .memory = weights, .size = weights_size};
    return load(NULL, json, json_size, weights ? &source : NULL, model);
}
