/* The keys of an output that say how results come from its tensor. */
#include "vision/decoding.h"

#include "formats/json.h"
#include "vision/recipe.h"

#include <string.h>

/* ---------------------------------------------------------------- what the graph ends in */

static ci_score_effect effect_of(const ci_layer *layer) {
    if (layer->type && layer->type->layout == CI_LAYOUT_VIEW)
        return CI_KEEPS_SCORES;
    return layer->type && layer->type->scores ? layer->type->scores(layer->attrs) : CI_CHANGES_SCORES;
}

/* Looks through the layers that only move, pick or blend values, and through `concats` levels of concat. A log-softmax
 * doesn't count: its scores still need a softmax. */
static ci_scores ending_of(const cinfer_model *model, const ci_layer *layer, int concats) {
    while (effect_of(layer) == CI_KEEPS_SCORES && !layer->type->joined_axis)
        layer = &model->layers[layer->inputs[0]];
    const ci_score_effect effect = effect_of(layer);
    if (effect != CI_KEEPS_SCORES || !concats)
        return effect == CI_MAKES_SOFTMAX   ? CI_SCORES_SOFTMAX
               : effect == CI_MAKES_SIGMOID ? CI_SCORES_SIGMOID
                                            : CI_SCORES_NONE;
    ci_scores ending = CI_SCORES_SOFTMAX;
    for (int i = 0; i < layer->input_count && ending != CI_SCORES_NONE; i++)
        ending = ending_of(model, &model->layers[layer->inputs[i]], concats - 1);
    return ending;
}

/* ---------------------------------------------------------------- keys */

#define AT(member) offsetof(ci_decoding, member)
#define SCORES_ATTR                                                                                                    \
    { "scores", CI_ATTR_CHOICE, AT(scores), "", .choices = CI_WORDS("softmax", "sigmoid", "none") }
#define ENLARGE_ATTR(fallback, ...)                                                                                    \
    { "enlarge", CI_ATTR_CHOICE, AT(enlarge), fallback, .choices = CI_WORDS("nearest", "bilinear", ##__VA_ARGS__) }

static const ci_attr plain_attrs[] = {SCORES_ATTR, ENLARGE_ATTR("\"bilinear\"", "bicubic"), {0}};

static const ci_attr classify_attrs[] = {SCORES_ATTR, {0}};

static const ci_attr detect_attrs[] = {
    SCORES_ATTR,
    {"head", CI_ATTR_CHOICE, AT(head), "",
     .choices = CI_WORDS("auto", "yolo", "yolo_objectness", "detr", "end_to_end")},
    {"candidate_axis", CI_ATTR_INT, AT(candidate_axis), "", 1, 2},
    {"box", CI_ATTR_CHOICE, AT(box), "", .choices = CI_WORDS("cxcywh", "xyxy")},
    {"units", CI_ATTR_CHOICE, AT(units), "", .choices = CI_WORDS("pixels", "fraction")},
    {"threshold", CI_ATTR_FLOAT, AT(threshold), "-1", 0, 1},
    {"iou", CI_ATTR_FLOAT, AT(iou), "-1", 0, 1},
    {"max_boxes", CI_ATTR_INT, AT(max_boxes), "300", 1, 100000},
    {"multi_label", CI_ATTR_BOOL, AT(multi_label), "false"},
    {"masks", CI_ATTR_BOOL, AT(masks), "false"},
    {"keypoints", CI_ATTR_INT, AT(keypoints), "", 1, 100000},
    {"keypoint_scores", CI_ATTR_BOOL, AT(keypoint_scores), "true"},
    {"angle", CI_ATTR_BOOL, AT(angle), "false"},
    {0},
};

static const ci_attr segment_attrs[] = {
    SCORES_ATTR,
    ENLARGE_ATTR("\"nearest\""),
    {"class_map", CI_ATTR_BOOL, AT(class_map), "false"},
    {0},
};

static const ci_attr image_attrs[] = {
    ENLARGE_ATTR("\"bilinear\"", "bicubic"),
    {"color", CI_ATTR_CHOICE, AT(order), "", .choices = CI_WORDS("", "rgb", "bgr")},
    {"mean", CI_ATTR_FLOATS, AT(mean), ""},
    {"std", CI_ATTR_FLOATS, AT(std), ""},
    {0},
};

cinfer_status ci_decoding_parse(ci_pool *pool, const cJSON *object, const cinfer_model *model, ci_output *output) {
    static const ci_attr *const attrs[] = {[CINFER_TASK_NONE] = plain_attrs,
                                           [CINFER_TASK_CLASSIFY] = classify_attrs,
                                           [CINFER_TASK_DETECT] = detect_attrs,
                                           [CINFER_TASK_SEGMENT] = segment_attrs,
                                           [CINFER_TASK_IMAGE] = image_attrs};
    ci_decoding *made = ci_pool_alloc(pool, 1, sizeof *made);
    if (!made)
        return ci_no_memory();
    CI_TRY(ci_attrs_parse(object, attrs[output->task], CI_WORDS("layer", "task", "labels", "name"), made));
    made->made_by = ending_of(model, &model->layers[output->layer], 1);
    if (!ci_json_get(object, "scores"))
        made->scores = made->made_by == CI_SCORES_NONE ? CI_SCORES_DEFAULT : CI_SCORES_NONE;
    if (made->scores == made->made_by)
        made->scores = CI_SCORES_NONE;
    made->labels_in_file = cJSON_IsString(ci_json_get(object, "labels"));
    if (!ci_json_get(object, "units"))
        made->units = CI_UNITS_DEFAULT;
    if (!ci_json_get(object, "box") && made->head == CI_HEAD_END_TO_END && !made->angle)
        made->box = CI_BOX_XYXY;
    if (made->angle && made->box == CI_BOX_XYXY)
        return ci_fail(CINFER_ERROR_FORMAT, "a box with an \"angle\" must be \"cxcywh\"");
    output->decoding = made;
    return CINFER_OK;
}
