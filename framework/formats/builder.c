/* The public builder: a draft that is filled one call at a time. */
#include "core/custom.h"
#include "formats/draft.h"

#include <stdlib.h>
#include <string.h>

struct cinfer_builder {
    ci_draft draft;
    cJSON *outputs; /* kept as JSON until the layers that they name are known */
    bool finished;
};

#define REQUIRE(pointer)                                                                                               \
    do {                                                                                                               \
        if (!(pointer))                                                                                                \
            return ci_fail(CINFER_ERROR_ARGUMENT, "%s: `%s` is NULL", __func__, #pointer);                             \
    } while (0)

static cinfer_status check_open(const cinfer_builder *builder) {
    if (!builder || builder->finished)
        return ci_fail(CINFER_ERROR_ARGUMENT, "the builder is %s", builder ? "already finished" : "NULL");
    return CINFER_OK;
}

static cinfer_status parse(const cinfer_builder *builder, const char *json, cJSON **object) {
    CI_TRY(check_open(builder));
    if (!json)
        return ci_fail(CINFER_ERROR_ARGUMENT, "the JSON text is NULL");
    return ci_json_parse(json, strlen(json), object);
}

cinfer_status cinfer_builder_create(cinfer_builder **builder) {
    REQUIRE(builder);
    *builder = calloc(1, sizeof **builder);
    if (!*builder)
        return ci_no_memory();
    (*builder)->outputs = cJSON_CreateArray();
    const cinfer_status status =
        (*builder)->outputs ? ci_draft_start(&(*builder)->draft, "built model") : ci_no_memory();
    if (status != CINFER_OK) {
        cinfer_builder_free(*builder);
        *builder = NULL;
    }
    return status;
}

void cinfer_builder_free(cinfer_builder *builder) {
    if (!builder)
        return;
    ci_draft_free(&builder->draft);
    cJSON_Delete(builder->outputs);
    free(builder);
}

cinfer_status cinfer_builder_add_input(cinfer_builder *builder, const char *json) {
    cJSON *object;
    CI_TRY(parse(builder, json, &object));
    const cinfer_status status = ci_draft_add_input(&builder->draft, object);
    cJSON_Delete(object);
    return status;
}

static cinfer_status add_layer(cinfer_builder *builder, const char *json, const ci_layer_type *type) {
    cJSON *object;
    CI_TRY(parse(builder, json, &object));
    const cinfer_status status = ci_draft_add_layer(&builder->draft, object, type);
    cJSON_Delete(object);
    return status;
}

cinfer_status cinfer_builder_add_layer(cinfer_builder *builder, const char *json) {
    return add_layer(builder, json, NULL);
}

cinfer_status cinfer_builder_add_custom_layer(cinfer_builder *builder, const char *json, cinfer_shape_callback shape,
                                              cinfer_run_callback run, void *user, unsigned flags) {
    REQUIRE(shape);
    REQUIRE(run);
    if (flags & ~CINFER_CUSTOM_CAPTURABLE)
        return ci_fail(CINFER_ERROR_ARGUMENT, "a custom layer has the unknown flags %#x", flags);
    CI_TRY(add_layer(builder, json, ci_callback_layer));
    *(ci_custom *)builder->draft.layers->layer.attrs = (ci_custom){shape, run, user, flags};
    return CINFER_OK;
}

cinfer_status cinfer_builder_add_output(cinfer_builder *builder, const char *json) {
    cJSON *object;
    CI_TRY(parse(builder, json, &object));
    cJSON_AddItemToArray(builder->outputs, object);
    return CINFER_OK;
}

static cinfer_status describe_weight(const cinfer_tensor *tensor, ci_weight *weight) {
    if (!tensor->data || tensor->memory != CINFER_HOST || tensor->layout != CINFER_NCHW ||
        (unsigned)tensor->dtype > CINFER_BOOL)
        return ci_fail(CINFER_ERROR_ARGUMENT, "it must have row-major data of a known dtype on the host");
    weight->dtype = ci_dtype_from_user(tensor->dtype);
    return ci_shape_from_user(tensor, &weight->shape);
}

cinfer_status cinfer_builder_add_weight(cinfer_builder *builder, const char *name, const cinfer_tensor *weight) {
    CI_TRY(check_open(builder));
    REQUIRE(name);
    REQUIRE(weight);
    ci_pool *pool = &builder->draft.model->pool;
    ci_weight *copy = ci_pool_alloc(&builder->draft.scratch, 1, sizeof *copy);
    if (!copy)
        return ci_no_memory();
    const cinfer_status status = describe_weight(weight, copy);
    if (status != CINFER_OK)
        return ci_error_prefix("weight \"%s\"", name), status;
    const size_t bytes = (size_t)ci_shape_count(&copy->shape) * ci_dtype_size(copy->dtype);
    void *data = ci_pool_alloc(pool, bytes, 1);
    copy->name = ci_pool_strdup(pool, name);
    if (!data || !copy->name)
        return ci_no_memory();
    copy->data = memcpy(data, weight->data, bytes);
    return ci_draft_add_weights(&builder->draft, copy, 1);
}

cinfer_status cinfer_builder_load_weights(cinfer_builder *builder, const char *path) {
    CI_TRY(check_open(builder));
    REQUIRE(path);
    return ci_draft_load_weights(&builder->draft, path);
}

cinfer_status cinfer_builder_finish(cinfer_builder *builder, cinfer_model **model) {
    REQUIRE(model);
    *model = NULL;
    CI_TRY(check_open(builder));
    builder->finished = true;
    return ci_draft_finish(&builder->draft, builder->outputs, model);
}
