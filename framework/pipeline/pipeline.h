/* Many inputs through a model. Submissions wait in a queue, decoder threads turn them into items, lanes with a net
 * each run the items in batches, and the caller takes them in order. While one lane waits for the GPU, another stages
 * its next batch. */
#pragma once

#include "runtime/net.h"

#include <pthread.h>
#include <sys/types.h>

#define CI_NEVER INT64_MAX

/* With small JPEGs, a lane spends several times as long on decoding and staging as its batch does in the net. */
enum { CI_LANES_PER_GPU = 5, CI_FEW_LANES = 3 };

/* All that is kept for an input that waits its turn. */
typedef struct ci_submission {
    struct ci_submission *next;
    void *tag;
    size_t bytes; /* that the caller holds for it */
    enum { CI_FROM_FILE, CI_FROM_BYTES, CI_FROM_FRAME, CI_FROM_TENSOR } kind;
    const void *data;          /* the path, the bytes, or the copy of the struct that follows this one */
    cinfer_read_callback read; /* of a tensor that has no elements yet */
} ci_submission;

typedef struct {
    cinfer_results *results;
    cinfer_tensor input; /* it has `data` only if that is kept */
    int holders;
} ci_batch;

/* Those of one form can share a batch. */
typedef struct {
    bool is_image;
    ci_shape shape; /* as a batch of one */
    cinfer_dtype dtype;
} ci_form;

typedef struct ci_item {
    struct ci_item *next;
    cinfer_pipeline *pipeline;
    ci_submission *source;
    int64_t number; /* from 0, in the order of submission */
    enum { CI_READING, CI_WAITING, CI_READY, CI_DONE } state;
    size_t bytes; /* of the memory budget */
    int64_t ready_at;
    bool relieves_gpu; /* its decoder thread took it on though the hardware could have */

    cinfer_image *image;
    float *elements; /* a tensor's: the item's own if its source has `read` */
    ci_form form;
    ci_batch *batch;
    char *error;
    cinfer_answer answer;
} ci_item;

/* The unbatched items up to `end` that can run together, with the failed ones among them. */
typedef struct {
    const ci_item *first; /* of the good ones */
    ci_item *end;
    int count;        /* of the good ones */
    int jpegs;        /* those that are left to the lane to decode */
    size_t gpu_bytes; /* that this will take */
} ci_run;

/* What the lanes of a net that was added share: its device, and that one's JPEG engines. */
typedef struct ci_hardware {
    struct ci_hardware *next;
    ci_device device;
    ci_turns turns;
    enum { CI_UNOPENED, CI_OPENING, CI_OPEN, CI_UNUSABLE } state;
    struct ci_jpeg_engines *engines;
    char problem[256]; /* why it is unusable */
    int ready_seats;   /* those that are opened with it */
    int misses;        /* batches in a row that were mostly left to libjpeg */
} ci_hardware;

/* A decoder, a lane, or a thread that opens the hardware. */
typedef struct ci_worker {
    struct ci_worker *next;
    cinfer_pipeline *pipeline;
    pthread_t thread;

    ci_hardware *hardware;
    int seat; /* the lane's number among those that share it */
    cinfer_net *net;
    int helpers;       /* lanes that it will start on the same device */
    ci_form planned;   /* of its latest batch */
    int planned_count; /* the most of that form so far */
} ci_worker;

struct cinfer_pipeline {
    cinfer_model *model;
    pid_t process;
    int cores;

    pthread_mutex_t lock; /* guards the rest, and each item's `next`, `state` and `bytes` */
    pthread_cond_t may_decode, has_memory, may_run, may_take, has_room, opened;
    int64_t settings[CINFER_PIPELINE_JPEG_DECODER + 1];
    bool closed, stopping;
    ci_worker *workers;
    int decoders, idle_decoders, lanes, timing_lanes; /* `lanes` counts the helpers to come */

    ci_submission *queue, **queue_end;
    ci_item *items, **items_end; /* claimed by a decoder, and not yet given back by the caller */
    ci_item *unbatched;          /* the first of them that no lane has taken */
    bool first_is_taken;
    int64_t submitted, flushed, claimed, released; /* counts from the start */
    size_t queued_bytes, bytes;                    /* the second is the items' */

    ci_run front;
    int batch_size;
    int64_t window;             /* the most items at once */
    int64_t widest, widened_at; /* the largest window under these settings, and since when */

    ci_hardware *hardware;
    double jpeg_pixels; /* of all plain JPEGs so far */
    bool is_long;       /* enough to repay opening the hardware */
    int relieving;      /* decoder threads whose item relieves the GPU */
};

/* Times are microseconds on the monotonic clock. */
int64_t ci_pipeline_now(void);

/* ---------------------------------------------------------------- with the lock held */

/* False once `until` has passed. */
bool ci_pipeline_wait(cinfer_pipeline *p, pthread_cond_t *condition, int64_t until);
/* Starts a thread with a copy of `model`, which owns its net if that succeeds. */
cinfer_status ci_pipeline_start(cinfer_pipeline *p, void *(*body)(void *worker), ci_worker model);
bool ci_pipeline_has_room(const cinfer_pipeline *p);
int ci_pipeline_most_decoders(const cinfer_pipeline *p);

/* Each sets a thread going if there is work for one. */
void ci_wake_a_decoder(cinfer_pipeline *p);
void ci_wake_a_lane(cinfer_pipeline *p);
/* Sets the batch size, and with it the window. */
void ci_fit_window(cinfer_pipeline *p, int batch_size);

/* Begins to open the hardware, if the setting and the job call for it. */
void ci_open_hardware(cinfer_pipeline *p);
bool ci_has_large_jpegs(const cinfer_pipeline *p);

/* ---------------------------------------------------------------- without it */

void *ci_decoder(void *worker);
void *ci_lane(void *worker);

/* Is the item's plain JPEG left to its lane? */
bool ci_defer_jpeg(void *user, int64_t pixels);
bool ci_is_deferred(const ci_item *item);

/* Gives the item this thread's latest error. */
void ci_item_fail(ci_item *item, cinfer_status status, bool fatal);
/* The bytes of its elements, or 0 if its shape is absurd. */
size_t ci_submitted_bytes(const cinfer_tensor *tensor);
bool ci_same_form(const ci_form *a, const ci_form *b);

/* How a lane runs a batch. */
typedef struct {
    int size;      /* at least the number of items: the last one is repeated */
    int lone_size; /* for an item that must run alone */
    bool keep_input, findings_only;
} ci_run_rules;

/* Gives items of one form their batch, or an error. */
void ci_run_items(cinfer_net *net, ci_item **items, int count, ci_run_rules rules);
/* Likewise, after decoding the JPEGs that were left to the lane. */
void ci_decode_and_run(const ci_worker *lane, ci_item **items, int count, ci_run_rules rules);
void ci_batch_free(ci_batch *batch);
