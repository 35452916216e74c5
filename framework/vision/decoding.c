/* The keys of an output that say how results come from its tensor. */
#include "formats/json.h"
#include "vision/recipe.h"

#include <string.h>

/* ---------------------------------------------------------------- what the graph ends in */

static bool is_one_of(const char *name, const char *const *names) {
    while (*names && strcmp(name, *names) != 0)
        names++;
    return *names;
}

static const ci_attr *attr_of(const ci_layer *layer, const char *key) {
    const ci_attr *attr = layer->type->attrs;
    while (strcmp(attr->key, key) != 0)
        attr++;
    return attr;
}

static const void *value_of(const ci_layer *layer, const char *key) {
    return (const char *)layer->attrs + attr_of(layer, key)->offset;
}

/* Looks through the layers that only move, pick or blend values, and through `concats` levels of concat. A log-softmax
 * doesn't count: its scores still need a softmax. */
static ci_scores ending_of(const cinfer_model *model, const ci_layer *layer, int concats) {
    while (layer->type && (layer->type->layout == CI_LAYOUT_VIEW ||
                           is_one_of(layer->type->name, CI_WORDS("copy", "flip", "resize", "pool2d"))))
        layer = &model->layers[layer->inputs[0]];
    const char *type = layer->type ? layer->type->name : "";
    if (!strcmp(type, "softmax"))
        return *(const bool *)value_of(layer, "log") ? CI_SCORES_NONE : CI_SCORES_SOFTMAX;
    if (!strcmp(type, "activation")) {
        const char *function = attr_of(layer, "function")->choices[*(const int *)value_of(layer, "function")];
        return is_one_of(function, CI_WORDS("sigmoid", "hard_sigmoid")) ? CI_SCORES_SIGMOID : CI_SCORES_NONE;
    }
    if (strcmp(type, "concat") != 0 || !concats)
        return CI_SCORES_NONE;
    ci_scores ending = CI_SCORES_SOFTMAX;
    for (int i = 0; i < layer->input_count && ending != CI_SCORES_NONE; i++)
        ending = ending_of(model, &model->layers[layer->inputs[i]], concats - 1);
    return ending;
}

/* ---------------------------------------------------------------- keys */

#define AT(member) offsetof(ci_decoding, member)
#define SCORES_ATTR                                                                                                    \
    { "scores", CI_ATTR_CHOICE, AT(scores), "", .choices = CI_WORDS("softmax", "sigmoid", "none") }

static const ci_attr scores_attrs[] = {SCORES_ATTR, {0}};

static const ci_attr detect_attrs[] = {
    SCORES_ATTR,
    {"head", CI_ATTR_CHOICE, AT(head), "", .choices = CI_WORDS("auto", "yolo", "yolo_objectness", "detr")},
    {"box", CI_ATTR_CHOICE, AT(box), "", .choices = CI_WORDS("cxcywh", "xyxy")},
    {"units", CI_ATTR_CHOICE, AT(units), "", .choices = CI_WORDS("pixels", "fraction")},
    {"threshold", CI_ATTR_FLOAT, AT(threshold), "", 0, 1},
    {"iou", CI_ATTR_FLOAT, AT(iou), "", 0, 1},
    {"max_boxes", CI_ATTR_INT, AT(max_boxes), "300", 1, 100000},
    {0},
};

cinfer_status ci_decoding_parse(ci_pool *pool, const cJSON *object, const cinfer_model *model, ci_output *output) {
    ci_decoding *made = ci_pool_alloc(pool, 1, sizeof *made);
    if (!made)
        return ci_no_memory();
    const ci_attr *attrs = output->task == CINFER_TASK_DETECT ? detect_attrs : scores_attrs;
    CI_TRY(ci_attrs_parse(object, attrs, CI_WORDS("layer", "task", "labels", "name"), made));
    made->made_by = ending_of(model, &model->layers[output->layer], 1);
    if (!ci_json_get(object, "scores"))
        made->scores = made->made_by == CI_SCORES_NONE ? CI_SCORES_DEFAULT : CI_SCORES_NONE;
    if (made->scores == made->made_by)
        made->scores = CI_SCORES_NONE;
    made->labels_in_file = cJSON_IsString(ci_json_get(object, "labels"));
    if (!ci_json_get(object, "units"))
        made->units = CI_UNITS_DEFAULT;
    if (!ci_json_get(object, "threshold"))
        made->threshold = -1;
    if (!ci_json_get(object, "iou"))
        made->iou = -1;
    output->decoding = made;
    return CINFER_OK;
}
