/* A model in the making. The file loader and the public builder both fill one, so they obey the same rules. An
 * addition that fails leaves the draft as it was. */
#pragma once

#include "formats/file.h"
#include "formats/json.h"

/* An input or a layer, which still knows its inputs by name. */
typedef struct ci_entry {
    struct ci_entry *previous;
    ci_layer layer;
    const char **input_names;
    ci_input input;

    /* For sorting. */
    enum { CI_UNSEEN, CI_WAITING, CI_PLACED } state;
    struct ci_entry *waiter; /* the layer that waits for this one */
    int *sources;            /* layer.inputs, of which `resolved` are known */
    int resolved, index;
} ci_entry;

typedef struct ci_weight_batch {
    struct ci_weight_batch *previous;
    const ci_weight *weights;
    int count;
} ci_weight_batch;

typedef struct {
    cinfer_model *model; /* its pool holds what lasts, and its counts follow the additions */
    ci_pool scratch;
    const char *path;          /* of the model's file, or NULL */
    const char *export_id;     /* which its weights must not contradict, or NULL */
    ci_entry *inputs, *layers; /* the latest of each */
    ci_weight_batch *batches;
} ci_draft;

/* `source` names the model in messages. Call ci_draft_free whatever the result. */
cinfer_status ci_draft_start(ci_draft *draft, const char *source);
void ci_draft_free(ci_draft *draft);

cinfer_status ci_draft_add_input(ci_draft *draft, const cJSON *object);
/* With `type` NULL, the object's "type" names one in the registry. The layer is then draft->layers. */
cinfer_status ci_draft_add_layer(ci_draft *draft, const cJSON *object, const ci_layer_type *type);
/* The weights lie in the model's pool. */
cinfer_status ci_draft_add_weights(ci_draft *draft, const ci_weight *weights, int count);
cinfer_status ci_draft_read_weights(ci_draft *draft, const ci_source *source);
cinfer_status ci_draft_load_weights(ci_draft *draft, const char *path);

/* Sorts the layers, reads the list `outputs`, and hands the model over. */
cinfer_status ci_draft_finish(ci_draft *draft, const cJSON *outputs, cinfer_model **model);
