/* From a table's file to models with invented weights and inputs. */
#include "harness.h"

#include "formats/draft.h"

#include <fnmatch.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

static const char *const case_keys[] = {"x",     "inputs", "layers",          "outputs", "expect", "on",
                                        "large", "range",  "absent",          "nan",     "ports",  "error",
                                        "int8",  "fp8",    "multiprocessors", NULL};

bool case_says(const layer_case *c, const char *key) { return cJSON_IsTrue(ci_json_get(c->json, key)); }

bool list_has(const cJSON *list, const char *word) {
    for (const cJSON *glob = list ? list->child : NULL; glob; glob = glob->next)
        if (cJSON_IsString(glob) && !fnmatch(glob->valuestring, word, 0))
            return true;
    return false;
}

bool has_8_bits(const layer_case *c) {
    for (int i = 0; c->model && i < c->model->layer_count; i++)
        if (i >= c->model->input_count && !strcmp(c->model->layers[i].type->name, "quantize"))
            return true;
    return false;
}

/* ---------------------------------------------------------------- tables */

static void name_layers(const cJSON *row) {
    int index = 0;
    cJSON *layer;
    cJSON_ArrayForEach(layer, ci_json_get(row, "layers")) {
        char name[16];
        snprintf(name, sizeof name, "%d", index++);
        if (!ci_json_get(layer, "name"))
            cJSON_AddStringToObject(layer, "name", name);
    }
}

/* A change's key is one of the case's, "layer.key", or a key of the first layer. */
static cinfer_status apply_change(cJSON *row, const cJSON *change) {
    const char *key = change->string, *dot = strrchr(key, '.');
    cJSON *object = cJSON_GetArrayItem(ci_json_get(row, "layers"), 0);
    for (int i = 0; case_keys[i]; i++)
        if (!strcmp(key, case_keys[i]) && (strcmp(key, "inputs") != 0 || cJSON_IsObject(change)))
            object = row;
    for (; dot && object; object = object->next) {
        const char *name = cJSON_GetStringValue(ci_json_get(object, "name"));
        if (name && strlen(name) == (size_t)(dot - key) && !strncmp(name, key, strlen(name)))
            break;
    }
    if (!object)
        return test_fail("no layer takes the change \"%s\"", key);
    key = dot ? dot + 1 : key;
    cJSON_DeleteItemFromObjectCaseSensitive(object, key);
    if (!cJSON_IsNull(change))
        cJSON_AddItemToObject(object, key, cJSON_Duplicate(change, true));
    return CINFER_OK;
}

static cinfer_status add_rows(cJSON *rows, cJSON *entry) {
    name_layers(entry);
    const cJSON *each = ci_json_get(entry, "each");
    for (int i = 0; i < (each ? cJSON_GetArraySize(each) : 1); i++) {
        char name[200];
        snprintf(name, sizeof name, each ? "%s #%d" : "%s", entry->string, i);
        cJSON *row = cJSON_Duplicate(entry, true);
        cJSON_AddItemToObject(rows, name, row);
        cJSON_DeleteItemFromObjectCaseSensitive(row, "each");
        for (const cJSON *change = each ? cJSON_GetArrayItem(each, i)->child : NULL; change; change = change->next)
            CI_TRY(apply_change(row, change));
    }
    return CINFER_OK;
}

cinfer_status read_table(const char *table, cJSON **rows) {
    char path[1024], *text;
    snprintf(path, sizeof path, "%s/%s.json", CASES_FOLDER, table);
    ci_pool pool = {0};
    size_t size;
    cJSON *entries = NULL;
    cinfer_status status = ci_text_read(&pool, path, CI_MAX_JSON_BYTES, &text, &size);
    if (!status)
        status = ci_json_parse(text, size, &entries);
    *rows = cJSON_CreateObject();
    for (cJSON *entry = status ? NULL : entries->child; entry && !status; entry = entry->next)
        status = add_rows(*rows, entry);
    cJSON_Delete(entries);
    ci_pool_free(&pool);
    return status;
}

/* ---------------------------------------------------------------- values */

/* SplitMix64, as a number in [0, 1). */
static double next_random(uint64_t *state) {
    uint64_t z = *state += 0x9e3779b97f4a7c15u;
    z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9u;
    z = (z ^ z >> 27) * 0x94d049bb133111ebu;
    return (double)((z ^ z >> 31) >> 11) * 0x1p-53;
}

/* Uniform in the case's own range for this name, or else in the given one, with `negated` of them negated. */
static void invent_values(const layer_case *c, const char *name, double low, double high, double negated, int64_t count,
                          float *values) {
    const cJSON *range;
    cJSON_ArrayForEach(range, ci_json_get(c->json, "range")) {
        if (range->string && !fnmatch(range->string, name, 0)) {
            low = cJSON_GetNumberValue(cJSON_GetArrayItem(range, 0));
            high = cJSON_GetNumberValue(cJSON_GetArrayItem(range, 1));
            negated = 0;
        }
    }
    uint64_t state = ci_hash(CI_HASH_SEED, name, strlen(name));
    for (int64_t i = 0; i < count; i++)
        values[i] =
            (float)((low + (high - low) * next_random(&state)) * (negated && next_random(&state) < negated ? -1 : 1));
    uint16_t halves[1024];
    for (int64_t at = 0; at < count; at += CI_COUNT(halves)) {
        const int64_t some = ci_min(count - at, CI_COUNT(halves));
        ci_from_floats(halves, CI_F16, values + at, some);
        ci_to_floats(values + at, halves, CI_F16, some);
    }
}

void invent_input(const layer_case *c, int input, int64_t count, float *values) {
    invent_values(c, c->model->layers[input].name, -2, 2, 0, count, values);
    for (int64_t i = 0; c->coarse && i < count; i++) {
        uint16_t stored;
        ci_from_floats(&stored, CI_BF16, values + i, 1);
        ci_to_floats(values + i, &stored, CI_BF16, 1);
    }
    if (case_says(c, "nan") && input == 0)
        values[count / 3] = NAN;
}

typedef struct invention {
    ci_weight weight;
    const struct invention *previous;
} invention;

static const layer_case *open_one;
static const invention *inventions;

/* A filter's scale is a power of two that depends only on its number, so that two products can share a sum. */
static bool quantize_weight(ci_pool *pool, ci_weight *weight, ci_dtype dtype) {
    const int64_t filters = weight->shape.dims[0], length = ci_shape_count(&weight->shape) / filters;
    ci_weight *scales = ci_pool_alloc(pool, 1, sizeof *scales);
    float *factors = ci_pool_alloc(pool, (size_t)filters, sizeof *factors), *values = (float *)weight->data;
    void *bytes = ci_pool_alloc(pool, (size_t)filters, (size_t)length);
    if (!scales || !factors || !bytes)
        return false;
    for (int64_t k = 0; k < filters; k++) {
        factors[k] = ldexpf(1, -8 - (int)(k * k % 7 % 3));
        for (int64_t i = 0; i < length; i++)
            values[k * length + i] /= factors[k];
    }
    ci_from_floats(bytes, dtype, values, filters * length);
    *scales = (ci_weight){.name = "scales", .dtype = CI_F32, .shape = {1, {filters}}, .data = factors};
    weight->dtype = dtype, weight->data = bytes, weight->scales = scales;
    return true;
}

static const ci_weight *invent_weight(const cinfer_model *model, const char *name, const ci_shape *shape) {
    for (const invention *old = inventions; old; old = old->previous)
        if (!strcmp(old->weight.name, name))
            return &old->weight;
    if (list_has(ci_json_get(open_one->json, "absent"), name))
        return NULL;
    ci_pool *pool = &((cinfer_model *)model)->pool;
    const int64_t count = ci_shape_count(shape);
    invention *made = ci_pool_alloc(pool, 1, sizeof *made);
    float *values = ci_pool_alloc(pool, (size_t)count, sizeof *values);
    if (!made || !values)
        return NULL;
    const char *suffix = strrchr(name, '.');
    const bool multiplies = !strcmp(suffix, ".weight");
    if (!strcmp(suffix, ".running_var") || (multiplies && shape->rank == 1)) {
        invent_values(open_one, name, 0.5, 1.5, multiplies ? 0.25 : 0, count, values);
    } else { /* a matrix keeps its input's variance */
        const double limit = multiplies ? sqrt(3. * (double)shape->dims[0] / (double)count) : 1;
        invent_values(open_one, name, -limit, limit, 0, count, values);
    }
    *made =
        (invention){{.name = ci_pool_strdup(pool, name), .dtype = CI_F32, .shape = *shape, .data = values}, inventions};
    inventions = made;
    const bool fp8 = list_has(ci_json_get(open_one->json, "fp8"), name);
    if ((fp8 || list_has(ci_json_get(open_one->json, "int8"), name)) &&
        !quantize_weight(pool, &made->weight, fp8 ? CI_E4M3 : CI_Q8))
        return NULL;
    return &made->weight;
}

/* ---------------------------------------------------------------- models */

static cinfer_status add_input(ci_draft *draft, const cJSON *shape) {
    cJSON *input = cJSON_CreateObject();
    cJSON_AddStringToObject(input, "name", shape->string);
    cJSON_AddItemToObject(input, "shape", cJSON_Duplicate(shape, true));
    const cinfer_status status = ci_draft_add_input(draft, input);
    cJSON_Delete(input);
    return status;
}

static void add_output(cJSON *outputs, const char *layer) {
    cJSON *output = cJSON_CreateObject();
    cJSON_AddStringToObject(output, "layer", layer);
    cJSON_AddItemToArray(outputs, output);
}

static cinfer_status build_model(layer_case *c, ci_draft *draft, cJSON *outputs) {
    const cJSON *item;
    CI_TRY(ci_attrs_parse(c->json, NULL, case_keys, NULL));
    CI_TRY(ci_draft_start(draft, "case"));
    if ((item = ci_json_get(c->json, "x")))
        CI_TRY(add_input(draft, item));
    cJSON_ArrayForEach(item, ci_json_get(c->json, "inputs")) { CI_TRY(add_input(draft, item)); }
    cJSON_ArrayForEach(item, ci_json_get(c->json, "layers")) { CI_TRY(ci_draft_add_layer(draft, item, NULL)); }
    cJSON_ArrayForEach(item, ci_json_get(c->json, "outputs")) { add_output(outputs, cJSON_GetStringValue(item)); }
    if (!outputs->child && draft->layers)
        add_output(outputs, draft->layers->layer.name);
    return ci_draft_finish(draft, outputs, &c->model);
}

static cinfer_tensor port_format(const layer_case *c, const char *half, const char *channels_last, int rank) {
    const cJSON *ports = ci_json_get(c->json, "ports");
    return (cinfer_tensor){.dtype = list_has(ports, half) ? CINFER_FLOAT16 : CINFER_FLOAT32,
                           .layout = list_has(ports, channels_last) && rank == 4 ? CINFER_NHWC : CINFER_NCHW,
                           .rank = rank};
}

cinfer_status open_case(const char *table, cJSON *row, layer_case *c) {
    *c = (layer_case){.json = row};
    snprintf(c->name, sizeof c->name, "%s: %s", table, row->string);
    ci_draft draft = {0};
    cJSON *outputs = cJSON_CreateArray();
    const cinfer_status status = build_model(c, &draft, outputs);
    cJSON_Delete(outputs);
    ci_draft_free(&draft);
    CI_TRY(status);
    if (c->model->input_count > MAX_PORTS || c->model->output_count > MAX_PORTS)
        return test_fail("a case can have at most %d inputs and as many outputs", MAX_PORTS);

    open_one = c;
    inventions = NULL;
    c->model->invent_weight = invent_weight;
    c->model->precision = has_8_bits(c) ? CI_INT8 : c->model->precision;
    for (int i = 0; i < c->model->input_count; i++) {
        const ci_shape *shape = &c->model->inputs[i].shape;
        c->inputs[i] = port_format(c, "fp16_in", "nhwc_in", shape->rank);
        memcpy(c->inputs[i].shape, shape->dims, sizeof shape->dims);
    }
    for (int i = 0; i < c->model->output_count; i++)
        c->outputs[i] = port_format(c, "fp16_out", "nhwc_out", 4);
    return CINFER_OK;
}

void close_case(layer_case *c) {
    cinfer_model_free(c->model);
    open_one = NULL;
}
