/* What a model file says about how an output becomes results. */
#pragma once

#include "core/model.h"

CI_C_BEGIN

struct cJSON;

/* The default depends on the task, the head and the output's shape. */
typedef enum { CI_SCORES_SOFTMAX, CI_SCORES_SIGMOID, CI_SCORES_NONE, CI_SCORES_DEFAULT } ci_scores;
typedef enum { CI_HEAD_AUTO, CI_HEAD_YOLO, CI_HEAD_YOLO_OBJECTNESS, CI_HEAD_DETR } ci_head;
typedef enum { CI_BOX_CXCYWH, CI_BOX_XYXY } ci_box_form;
typedef enum { CI_UNITS_PIXELS, CI_UNITS_FRACTION, CI_UNITS_DEFAULT } ci_units;

typedef struct ci_decoding {
    ci_scores scores;    /* what is left to do */
    ci_scores made_by;   /* the softmax or sigmoid that the graph ends in, else CI_SCORES_NONE */
    bool labels_in_file; /* whose lines may be more or fewer than its writer meant */
    /* For detect. A negative threshold or IoU stands for the head's default. */
    ci_head head;
    ci_box_form box;
    ci_units units;
    float threshold, iou;
    int max_boxes;
} ci_decoding;

/* Reads an entry of "outputs", apart from its "layer", "task", "labels" and "name", which `output` has. Any other key
 * that the task doesn't know is an error. */
cinfer_status ci_decoding_parse(ci_pool *pool, const struct cJSON *object, const cinfer_model *model,
                                ci_output *output);

CI_C_END
