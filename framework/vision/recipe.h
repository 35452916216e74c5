/* What a model file says about images: how they become its input, and how its outputs become results. */
#pragma once

#include "core/model.h"

CI_C_BEGIN

struct cJSON;

#define CI_WORDS(...) ((const char *const[]){__VA_ARGS__, NULL})

/* Of a decoded image, and of each size in a recipe. */
#define CI_MAX_IMAGE_SIDE (1 << 20)
#define CI_MAX_IMAGE_PIXELS ((int64_t)1 << 28)

typedef enum { CI_COLOR_RGB, CI_COLOR_BGR, CI_COLOR_GRAY } ci_color;
typedef enum { CI_FILTER_BILINEAR, CI_FILTER_BICUBIC, CI_FILTER_NEAREST } ci_filter;
typedef enum { CI_CROP_EVEN, CI_CROP_FLOOR } ci_crop_round;
typedef enum { CI_ALIGN_CENTER, CI_ALIGN_TOP_LEFT } ci_align;

/* Pairs are [height, width], and zero when absent. Per-channel values are in the tensor's order. */
typedef struct ci_recipe {
    ci_color color;
    int channels;
    bool exif, antialias;
    ci_filter filter;
    int shorter, resize[2], cover[2]; /* at most one of them */
    int crop[2];
    ci_crop_round crop_round;
    int letterbox[2], fill[3];
    ci_align align;
    float levels[3][256]; /* what each 8-bit value becomes */
} ci_recipe;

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

/* Reads an input's "image" object, and checks it against the input's shape, whose open sizes are -1. */
cinfer_status ci_recipe_parse(ci_pool *pool, const struct cJSON *image, const ci_shape *input_shape,
                              const ci_recipe **recipe);
/* Reads an entry of "outputs", apart from its "layer", "task", "labels" and "name", which `output` has. Any other key
 * that the task doesn't know is an error. */
cinfer_status ci_decoding_parse(ci_pool *pool, const struct cJSON *object, const cinfer_model *model,
                                ci_output *output);

CI_C_END
