/* A model: the graph and weights as the user wrote them. Nothing changes it once it is made. */
#pragma once

#include "core/tensor.h"

CI_C_BEGIN

#define CI_MAX_LAYERS 16384 /* inputs included */
#define CI_MAX_OUTPUTS 1024
#define CI_MAX_TENSORS 65536

typedef enum { CI_AUTO, CI_NATIVE, CI_CUDNN, CI_CUBLAS, CI_CPU } ci_backend;

/* Names in the order of the values, ending in NULL. */
extern const char *const ci_backend_names[];

typedef struct ci_weight {
    const char *name;
    ci_dtype dtype;
    ci_shape shape;
    const void *data; /* row-major and possibly unaligned: read it with ci_weight_read */
    /* If set, the file's name for a type that we can't read, such as "F64". The shape is then [0]. */
    const char *foreign_type;
    /* Of a quantised one: NAME_scale, a factor for each index of its first axis or one for all. */
    const struct ci_weight *scales;
} ci_weight;

/* A layer has one result. The model's inputs are its first layers, with no type. */
typedef struct {
    const char *name;
    const struct ci_layer_type *type;
    const void *attrs;    /* the type's own struct, zeroed and then filled from its attribute table */
    const char *formulas; /* its JSON, if attributes are formulas: only a node's `attrs` then has their values */
    const char *weights;  /* the prefix of its weights' names: the "weights" key, else its name */
    const int *inputs;    /* indices of earlier layers */
    int input_count;
    ci_backend backend;
    ci_precision precision;
} ci_layer;

typedef struct {
    ci_shape shape;                      /* -1 where the caller chooses */
    const char *size_names[CI_MAX_RANK]; /* of those sizes; equal names must get equal sizes */
    ci_dtype dtype;                      /* a whole type, or CI_F32 for any floats */
    const struct ci_recipe *recipe;      /* the "image" key, or NULL */
} ci_input;

typedef struct {
    int layer;
    const char *name; /* the "name" key, else the layer's */
    cinfer_task task;
    const char *const *labels;
    int label_count;
    const struct ci_decoding *decoding; /* how results come from the tensor: "scores" and a task's own keys */
} ci_output;

typedef struct {
    struct {
        const char *name, *text; /* a condition has no name */
    } * at;
    int count;
} ci_formulas;

struct cinfer_model {
    ci_pool pool;
    int references;     /* changed atomically */
    const char *source; /* the file's path, or a stand-in, for messages */
    const char *metadata;
    ci_precision precision;
    ci_layer *layers; /* each after those that it reads */
    ci_input *inputs;
    ci_output *outputs;
    ci_formulas sizes, conditions;
    ci_weight *weights; /* sorted by name */
    int layer_count, input_count, output_count, weight_count;
    /* If set, supplies the weights that the table lacks. Tests and fuzzers make random ones with it. */
    const ci_weight *(*invent_weight)(const cinfer_model *model, const char *name, const ci_shape *shape);
};

/* Takes a reference, which cinfer_model_free gives back. */
cinfer_model *ci_model_retain(const cinfer_model *model);
/* -1 or NULL if there is none. An output's name also finds its layer. */
int ci_model_find_layer(const cinfer_model *model, const char *name);
const ci_weight *ci_model_find_weight(const cinfer_model *model, const char *name);
/* Orders weights by name, for qsort. */
int ci_weight_compare(const void *a, const void *b);

/* A quantised weight's elements come with their scales applied. */
void ci_weight_read(const ci_weight *weight, int64_t first, int64_t count, float *to);
/* The scale of that index of its first axis; 1 unless it is quantised. */
float ci_weight_scale(const ci_weight *weight, int64_t index);

static inline float ci_weight_at(const ci_weight *weight, int64_t index) {
    float value;
    ci_weight_read(weight, index, 1, &value);
    return value;
}

CI_C_END
