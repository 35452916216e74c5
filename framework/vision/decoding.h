/* What a model file says about how an output becomes results. */
#pragma once

#include "core/layer.h"

CI_C_BEGIN

struct cJSON;

/* The default depends on the task, the head and the output's shape. */
typedef enum { CI_SCORES_SOFTMAX, CI_SCORES_SIGMOID, CI_SCORES_NONE, CI_SCORES_DEFAULT } ci_scores;
typedef enum { CI_HEAD_AUTO, CI_HEAD_YOLO, CI_HEAD_YOLO_OBJECTNESS, CI_HEAD_DETR, CI_HEAD_END_TO_END } ci_head;
typedef enum { CI_BOX_CXCYWH, CI_BOX_XYXY } ci_box_form;
typedef enum { CI_UNITS_PIXELS, CI_UNITS_FRACTION, CI_UNITS_DEFAULT } ci_units;
typedef enum {
    CI_ENLARGE_NEAREST,
    CI_ENLARGE_BILINEAR,
    CI_ENLARGE_BICUBIC,
    CI_ENLARGE_IN_STEPS /* bilinear: first until the padding can be cut off between cells, and then to the image */
} ci_enlarge;
typedef enum { CI_ORDER_DEFAULT, CI_ORDER_RGB, CI_ORDER_BGR } ci_channel_order;

typedef struct ci_decoding {
    ci_scores scores;    /* what is left to do */
    ci_scores made_by;   /* the softmax or sigmoid that the graph ends in, else CI_SCORES_NONE */
    bool labels_in_file; /* whose lines may be more or fewer than its writer meant */
    ci_enlarge enlarge;

    /* For detect. A negative threshold or IoU stands for the head's default. */
    ci_head head;
    int candidate_axis; /* or 0 */
    ci_box_form box;
    ci_units units;
    float threshold, iou;
    int max_boxes;
    bool multi_label;
    /* What follows a candidate's scores, in this order. */
    bool masks;
    int keypoints;
    bool keypoint_scores, angle;

    /* For segment. */
    bool class_map;

    /* For image. What is not given follows the recipe. */
    ci_channel_order order;
    ci_floats mean, std;
} ci_decoding;

/* Reads an entry of "outputs", apart from its "layer", "task", "labels" and "name", which `output` has. Any other key
 * that the task doesn't know is an error. */
cinfer_status ci_decoding_parse(ci_pool *pool, const struct cJSON *object, const cinfer_model *model,
                                ci_output *output);

CI_C_END
