/* Reads inputs, layers and weights into a draft. finish.c joins them up. */
#include "formats/draft.h"

#include "formats/safetensors.h"
#include "formats/sizes.h"
#include "vision/recipe.h"

#include <stdlib.h>
#include <string.h>

cinfer_status ci_draft_start(ci_draft *draft, const char *source) {
    *draft = (ci_draft){.model = calloc(1, sizeof *draft->model)};
    if (!draft->model)
        return ci_no_memory();
    draft->model->references = 1;
    draft->model->precision = CI_FP32;
    draft->model->source = ci_pool_strdup(&draft->model->pool, source);
    return draft->model->source ? CINFER_OK : ci_no_memory();
}

void ci_draft_free(ci_draft *draft) {
    cinfer_model_free(draft->model);
    ci_pool_free(&draft->scratch);
}

static cinfer_status copy_string(ci_pool *pool, const cJSON *object, const char *key, bool required,
                                 const char **copy) {
    CI_TRY(ci_json_string(object, key, required, copy));
    if (*copy && !(*copy = ci_pool_strdup(pool, *copy)))
        return ci_no_memory();
    return CINFER_OK;
}

/* ---------------------------------------------------------------- inputs */

static cinfer_status parse_input_shape(ci_pool *pool, const cJSON *list, ci_input *input) {
    const char *rule = "a list of up to 8 sizes, each a positive integer or a name such as \"batch\"";
    if (!cJSON_IsArray(list) || cJSON_GetArraySize(list) > CI_MAX_RANK)
        return ci_json_fail("shape", rule, list);
    double elements = 1;
    for (const cJSON *size = list->child; size; size = size->next) {
        const int axis = input->shape.rank++;
        if (cJSON_IsString(size) && *size->valuestring) {
            input->shape.dims[axis] = -1;
            input->size_names[axis] = ci_pool_strdup(pool, size->valuestring);
            if (!input->size_names[axis])
                return ci_no_memory();
        } else if (ci_json_is_integer(size) && size->valuedouble >= 1) {
            input->shape.dims[axis] = (int64_t)size->valuedouble;
            elements *= size->valuedouble;
        } else {
            return ci_json_fail("shape", rule, list);
        }
    }
    return elements > (double)CI_MAX_ELEMENTS ? ci_json_fail("shape", "within 2^40 elements", list) : CINFER_OK;
}

static cinfer_status parse_input(ci_pool *pool, const cJSON *object, ci_input *input) {
    static const char *const keys[] = {"name", "shape", "image", NULL};
    static const ci_attr dtype[] = {{"dtype", CI_ATTR_CHOICE, 0, "", .choices = ci_kind_names}, {0}};
    int kind = 0;
    CI_TRY(ci_attrs_parse(object, dtype, keys, &kind));
    input->dtype = ci_dtype_of_kind(kind);
    CI_TRY(parse_input_shape(pool, ci_json_get(object, "shape"), input));
    const cJSON *image = ci_json_get(object, "image");
    return image ? ci_recipe_parse(pool, image, &input->shape, ci_is_whole(input->dtype), &input->recipe) : CINFER_OK;
}

/* ---------------------------------------------------------------- layers */

static cinfer_status find_type(const cJSON *object, const ci_layer_type **type) {
    const char *name;
    CI_TRY(ci_json_string(object, "type", true, &name));
    *type = ci_find_layer_type(name);
    if (*type)
        return CINFER_OK;
    ci_words known = {0};
    for (int i = 0; ci_layer_types[i]; i++)
        ci_words_add(&known, ci_layer_types[i]->name);
    return ci_fail(CINFER_ERROR_FORMAT, "unknown layer type \"%.80s\"; the types are %s", name, known.text);
}

static cinfer_status check_input_count(const ci_layer *layer) {
    const ci_layer_type *type = layer->type;
    const bool few = layer->input_count < type->min_inputs;
    if (!few && layer->input_count <= type->max_inputs)
        return CINFER_OK;
    const char *bound = few ? "at least " : "at most ";
    return ci_fail(CINFER_ERROR_FORMAT, "it has %d input%s, but %s takes %s%d", layer->input_count,
                   layer->input_count == 1 ? "" : "s", type->name, type->min_inputs == type->max_inputs ? "" : bound,
                   few ? type->min_inputs : type->max_inputs);
}

static cinfer_status parse_input_names(ci_draft *draft, const cJSON *list, ci_entry *entry) {
    if (list && !cJSON_IsArray(list))
        return ci_json_fail("inputs", "a list of names", list);
    const int count = list ? cJSON_GetArraySize(list) : entry->layer.type->max_inputs > 0;
    entry->layer.input_count = count;
    CI_TRY(check_input_count(&entry->layer));
    entry->layer.inputs = entry->sources = ci_pool_alloc(&draft->model->pool, (size_t)count, sizeof(int));
    const char **names = entry->input_names = ci_pool_alloc(&draft->scratch, (size_t)count, sizeof *names);
    if (!entry->sources || !names)
        return ci_no_memory();

    if (!list && count) {
        if (!draft->layers && draft->model->input_count != 1)
            return ci_fail(CINFER_ERROR_FORMAT, "it must list its \"inputs\", as it comes first and the model has %d",
                           draft->model->input_count);
        names[0] = (draft->layers ? draft->layers : draft->inputs)->layer.name;
    }
    for (const cJSON *name = list ? list->child : NULL; name; name = name->next) {
        if (!cJSON_IsString(name))
            return ci_json_fail("inputs", "a list of names", list);
        *names = ci_pool_strdup(&draft->scratch, name->valuestring);
        if (!*names++)
            return ci_no_memory();
    }
    return CINFER_OK;
}

static cinfer_status parse_layer(ci_draft *draft, const cJSON *object, ci_entry *entry) {
    static const char *const keys[] = {"type", "name", "inputs", "weights", "backend", "precision", NULL};
    static const ci_attr choices[] = {
        {"backend", CI_ATTR_CHOICE, offsetof(ci_layer, backend), "", .choices = ci_backend_names},
        {"precision", CI_ATTR_CHOICE, offsetof(ci_layer, precision), "", .choices = ci_precision_names},
        {0}};
    ci_pool *pool = &draft->model->pool;
    ci_layer *layer = &entry->layer;
    const bool typed = layer->type;
    if (!typed)
        CI_TRY(find_type(object, &layer->type));
    CI_TRY(ci_layer_attrs_parse(pool, object, keys + typed, layer));
    CI_TRY(ci_attrs_read(object, choices, layer));
    CI_TRY(copy_string(pool, object, "weights", false, &layer->weights));
    if (!layer->weights)
        layer->weights = layer->name;
    return parse_input_names(draft, ci_json_get(object, "inputs"), entry);
}

/* ---------------------------------------------------------------- entries of either kind */

static cinfer_status add_entry(ci_draft *draft, const cJSON *object, bool is_input, const ci_layer_type *type) {
    cinfer_model *model = draft->model;
    if (model->layer_count == CI_MAX_LAYERS)
        return ci_fail(CINFER_ERROR_FORMAT, "there are more layers than the limit of %d", CI_MAX_LAYERS);
    ci_entry *entry = ci_pool_alloc(&draft->scratch, 1, sizeof *entry);
    if (!entry)
        return ci_no_memory();
    const char *kind = is_input ? "input" : "layer";
    cinfer_status status = copy_string(&model->pool, object, "name", true, &entry->layer.name);
    if (status != CINFER_OK) {
        ci_error_prefix("%ss[%d]", kind, is_input ? model->input_count : model->layer_count - model->input_count);
        return status;
    }
    entry->layer.type = type;
    status = is_input ? parse_input(&model->pool, object, &entry->input) : parse_layer(draft, object, entry);
    if (status != CINFER_OK)
        return ci_error_prefix("%s \"%s\"", kind, entry->layer.name), status;

    ci_entry **latest = is_input ? &draft->inputs : &draft->layers;
    entry->previous = *latest;
    *latest = entry;
    model->layer_count++;
    model->input_count += is_input;
    return CINFER_OK;
}

cinfer_status ci_draft_add_input(ci_draft *draft, const cJSON *object) { return add_entry(draft, object, true, NULL); }

cinfer_status ci_draft_add_layer(ci_draft *draft, const cJSON *object, const ci_layer_type *type) {
    return add_entry(draft, object, false, type);
}

/* ---------------------------------------------------------------- weights */

cinfer_status ci_draft_add_weights(ci_draft *draft, const ci_weight *weights, int count) {
    if (count > CI_MAX_TENSORS - draft->model->weight_count)
        return ci_fail(CINFER_ERROR_FORMAT, "there are more weights than the limit of %d", CI_MAX_TENSORS);
    ci_weight_batch *batch = ci_pool_alloc(&draft->scratch, 1, sizeof *batch);
    if (!batch)
        return ci_no_memory();
    *batch = (ci_weight_batch){draft->batches, weights, count};
    draft->batches = batch;
    draft->model->weight_count += count;
    return CINFER_OK;
}

cinfer_status ci_draft_read_weights(ci_draft *draft, const ci_source *source) {
    ci_weight *weights;
    int count;
    CI_TRY(ci_safetensors_read(&draft->model->pool, source, draft->export_id, &weights, &count));
    return ci_draft_add_weights(draft, weights, count);
}

cinfer_status ci_draft_load_weights(ci_draft *draft, const char *path) {
    ci_source source;
    cinfer_status status = ci_source_open(path, &source);
    if (status == CINFER_OK) {
        status = ci_draft_read_weights(draft, &source);
        ci_source_close(&source);
    }
    if (status != CINFER_OK)
        ci_error_prefix("weights \"%s\"", path);
    return status;
}
