/* Joins a draft's parts into a model: resolves names, sorts the layers and weights, and reads the outputs. */
#include "formats/draft.h"

#include "formats/labels.h"
#include "formats/sizes.h"
#include "vision/recipe.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* ---------------------------------------------------------------- layers */

typedef struct {
    cinfer_model *model;
    ci_entry **by_name;
    int placed;
} sorter;

static int compare_entries(const void *a, const void *b) {
    return strcmp((*(ci_entry *const *)a)->layer.name, (*(ci_entry *const *)b)->layer.name);
}

static ci_entry *find_entry(const sorter *sort, const char *name) {
    const ci_entry wanted = {.layer.name = name}, *key = &wanted;
    ci_entry **found = bsearch(&key, sort->by_name, (size_t)sort->model->layer_count, sizeof key, compare_entries);
    return found ? *found : NULL;
}

/* Places the entry after all that it reads. The `waiter` links are the stack, so a long chain can't overflow one. */
static cinfer_status place(sorter *sort, ci_entry *entry) {
    while (entry && entry->state != CI_PLACED) {
        entry->state = CI_WAITING;
        if (entry->resolved == entry->layer.input_count) {
            entry->state = CI_PLACED;
            entry->index = sort->placed++;
            sort->model->layers[entry->index] = entry->layer;
            entry = entry->waiter;
            continue;
        }
        const char *name = entry->input_names[entry->resolved];
        ci_entry *source = find_entry(sort, name);
        if (!source)
            return ci_fail(CINFER_ERROR_FORMAT, "layer \"%s\": its input \"%s\" is not a layer or a model input",
                           entry->layer.name, name);
        if (source->state == CI_WAITING)
            return ci_fail(CINFER_ERROR_FORMAT, "layer \"%s\": its input \"%s\" depends on it, which makes a cycle",
                           entry->layer.name, name);
        if (source->state == CI_PLACED) {
            entry->sources[entry->resolved++] = source->index;
        } else {
            source->waiter = entry;
            entry = source;
        }
    }
    return CINFER_OK;
}

static cinfer_status sort_layers(ci_draft *draft, sorter *sort) {
    cinfer_model *model = draft->model;
    const size_t count = (size_t)model->layer_count;
    ci_entry **listed = ci_pool_alloc(&draft->scratch, count, sizeof(ci_entry *));
    sort->by_name = ci_pool_alloc(&draft->scratch, count, sizeof(ci_entry *));
    model->layers = ci_pool_alloc(&model->pool, count, sizeof *model->layers);
    model->inputs = ci_pool_alloc(&model->pool, (size_t)model->input_count, sizeof *model->inputs);
    if (!listed || !sort->by_name || !model->layers || !model->inputs)
        return ci_no_memory();

    size_t at = count;
    for (ci_entry *entry = draft->layers; entry; entry = entry->previous)
        listed[--at] = entry;
    for (ci_entry *entry = draft->inputs; entry; entry = entry->previous) {
        listed[--at] = entry;
        model->inputs[at] = entry->input;
    }
    memcpy(sort->by_name, listed, count * sizeof(ci_entry *));
    qsort(sort->by_name, count, sizeof(ci_entry *), compare_entries);
    for (size_t i = 1; i < count; i++)
        if (!compare_entries(&sort->by_name[i - 1], &sort->by_name[i]))
            return ci_fail(CINFER_ERROR_FORMAT, "two layers or inputs are named \"%s\"", sort->by_name[i]->layer.name);
    for (size_t i = 0; i < count; i++)
        CI_TRY(place(sort, listed[i]));
    return CINFER_OK;
}

/* ---------------------------------------------------------------- weights */

/* One that has none is refused only if a layer uses it. */
static cinfer_status find_scales(cinfer_model *model, ci_weight *weight) {
    char *name;
    if (asprintf(&name, "%s_scale", weight->name) < 0)
        return ci_no_memory();
    const ci_weight *scales = ci_model_find_weight(model, name);
    free(name);
    const int64_t count = scales && !ci_is_quantized(scales->dtype) ? ci_shape_count(&scales->shape) : 0;
    if (count == 1 || (count && count == weight->shape.dims[0]))
        weight->scales = scales;
    return CINFER_OK;
}

static cinfer_status sort_weights(ci_draft *draft) {
    cinfer_model *model = draft->model;
    ci_weight *next = model->weights = ci_pool_alloc(&model->pool, (size_t)model->weight_count, sizeof *next);
    if (!next)
        return ci_no_memory();
    for (const ci_weight_batch *batch = draft->batches; batch; batch = batch->previous)
        next = mempcpy(next, batch->weights, (size_t)batch->count * sizeof *next);
    qsort(model->weights, (size_t)model->weight_count, sizeof *next, ci_weight_compare);
    for (int i = 1; i < model->weight_count; i++)
        if (!ci_weight_compare(&model->weights[i - 1], &model->weights[i]))
            return ci_fail(CINFER_ERROR_FORMAT, "two weights are named \"%s\"", model->weights[i].name);
    for (int i = 0; i < model->weight_count; i++)
        if (ci_is_quantized(model->weights[i].dtype))
            CI_TRY(find_scales(model, &model->weights[i]));
    return CINFER_OK;
}

/* ---------------------------------------------------------------- outputs */

static cinfer_status parse_output(ci_draft *draft, const sorter *sort, const cJSON *object, ci_output *output) {
    static const char *const tasks[] = {"", "classify", "detect", "segment", "image", NULL};
    static const ci_attr task[] = {{"task", CI_ATTR_CHOICE, offsetof(ci_output, task), "", .choices = tasks}, {0}};
    cinfer_model *model = draft->model;
    const char *layer, *name;
    CI_TRY(ci_json_string(object, "layer", true, &layer));
    const ci_entry *entry = find_entry(sort, layer);
    if (!entry)
        return ci_fail(CINFER_ERROR_FORMAT, "there is no layer \"%s\"", layer);
    output->layer = entry->index;
    CI_TRY(ci_json_string(object, "name", false, &name));
    output->name = name ? ci_pool_strdup(&model->pool, name) : entry->layer.name;
    if (!output->name)
        return ci_no_memory();
    CI_TRY(ci_attrs_read(object, task, output));
    const cJSON *labels = ci_json_get(object, "labels");
    if (labels)
        CI_TRY(ci_labels_parse(&model->pool, labels, draft->path, output));
    return ci_decoding_parse(&model->pool, object, model, output);
}

static cinfer_status parse_outputs(ci_draft *draft, const sorter *sort, const cJSON *list) {
    cinfer_model *model = draft->model;
    const int count = cJSON_GetArraySize(list);
    if (count > CI_MAX_OUTPUTS)
        return ci_fail(CINFER_ERROR_FORMAT, "%d outputs are past the limit of %d", count, CI_MAX_OUTPUTS);
    model->outputs = ci_pool_alloc(&model->pool, (size_t)count, sizeof *model->outputs);
    if (!model->outputs)
        return ci_no_memory();
    for (const cJSON *object = list->child; object; object = object->next, model->output_count++) {
        const cinfer_status status = parse_output(draft, sort, object, &model->outputs[model->output_count]);
        if (status != CINFER_OK)
            return ci_error_prefix("outputs[%d]", model->output_count), status;
    }
    return CINFER_OK;
}

cinfer_status ci_draft_finish(ci_draft *draft, const cJSON *outputs, cinfer_model **model) {
    if (!draft->inputs || !outputs->child)
        return ci_fail(CINFER_ERROR_FORMAT, "a model needs at least one %s", draft->inputs ? "output" : "input");
    sorter sort = {.model = draft->model};
    CI_TRY(sort_layers(draft, &sort));
    CI_TRY(ci_sizes_check(draft->model));
    CI_TRY(sort_weights(draft));
    CI_TRY(parse_outputs(draft, &sort, outputs));
    *model = draft->model;
    draft->model = NULL;
    return CINFER_OK;
}
