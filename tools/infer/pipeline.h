/* Many inputs through a model. One thread lists them, several decode them, a few lanes with a net each run them in
 * batches, and the caller's thread gets the results in the order of the list. While one lane waits for the GPU,
 * another stages its next batch. */
#pragma once

#include "arguments.h"
#include "idx.h"
#include "npy_file.h"

/* A file with many inputs in it: a tensor's rows, or labelled images. */
typedef struct {
    int64_t rows;
    npy_file tensor; /* its first axis runs over the rows */
    const idx_array *images, *labels;
} table;

/* All that is kept for an input that waits its turn. */
typedef struct source {
    struct source *next;
    table *table;
    char *error; /* if listing it failed */
    int label;
    char path[];
} source;

typedef struct {
    cinfer_results *results;
    cinfer_tensor input;  /* it has `data` only with --save-input */
    int count, delivered; /* of the inputs, not counting padding */
} batch;

typedef struct item {
    struct item *next;
    source *source;
    int64_t row; /* in the source's table */
    enum { READING, WAITING_FOR_MEMORY, READY, DONE } state;
    size_t bytes; /* of the memory budget */

    cinfer_image *image; /* or NULL for a tensor's row */
    float *values;
    int rank;
    int64_t shape[CINFER_MAX_RANK]; /* as a batch of one */

    char *error;
    bool fatal; /* the error is not this input's fault */
    batch *batch;
    int slot;
} item;

typedef struct pipeline pipeline;

typedef struct {
    void (*list)(pipeline *into, void *user); /* on its own thread */
    void (*deliver)(const item *done, void *user);
    void *user;
} job;

/* Returns one of the nets when every input has been delivered. A fatal error ends the command. */
cinfer_net *pipeline_run(const arguments *args, const cinfer_model *model, job work);
/* For `list`. It takes over `error` and `rows`, which may be NULL. */
void pipeline_add(pipeline *p, const char *path, int label, char *error, table *rows);

/* ---------------------------------------------------------------- for the stages */

/* Waits until the item may hold this many bytes in all. */
void pipeline_reserve(pipeline *p, item *it, size_t bytes);
/* Gives the item its image and shape, or an error. */
void load_item(pipeline *p, const cinfer_model *model, item *it);

typedef struct {
    cinfer_net *net;
    item planned;      /* the shape of the latest batch */
    int planned_count; /* and the most of that shape so far */
} lane_net;

/* Gives items of one shape their batch, or an error. */
void run_items(const arguments *args, const cinfer_model *model, lane_net *on, item **items, int count);
/* The most inputs of this item's shape that go into a batch. */
int batch_limit(const arguments *args, const cinfer_model *model, const cinfer_net *net, const item *it);
bool same_shape(const item *a, const item *b);
int64_t elements_of(const int64_t *shape, int rank);
