/* A pipeline's life, and the calls of those who submit and take. */
#include "pipeline/pipeline.h"

#include "core/threads.h"
#include "vision/jpeg_engines.h"

#include <errno.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

/* ---------------------------------------------------------------- threads */

int64_t ci_pipeline_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (int64_t)now.tv_sec * 1000000 + now.tv_nsec / 1000;
}

static int64_t after(int milliseconds) {
    return milliseconds < 0 ? CI_NEVER : ci_pipeline_now() + 1000 * (int64_t)milliseconds;
}

bool ci_pipeline_wait(cinfer_pipeline *p, pthread_cond_t *condition, int64_t until) {
    if (until == CI_NEVER)
        return !pthread_cond_wait(condition, &p->lock);
    const struct timespec time = {until / 1000000, until % 1000000 * 1000};
    return ci_pipeline_now() < until && pthread_cond_timedwait(condition, &p->lock, &time) != ETIMEDOUT;
}

/* Workers block all signals, which belong to the host program's own threads. */
cinfer_status ci_pipeline_start(cinfer_pipeline *p, void *(*body)(void *worker), ci_worker model) {
    ci_worker *worker = malloc(sizeof *worker);
    if (!worker)
        return ci_no_memory();
    *worker = model;
    worker->next = p->workers;
    worker->pipeline = p;
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    const int error = pthread_create(&worker->thread, NULL, body, worker);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (error)
        return free(worker), ci_fail(CINFER_ERROR_MEMORY, "can't start a thread: %s", strerror(error));
    p->workers = worker;
    return CINFER_OK;
}

/* Takes the lock. A forked child has none of the threads, and one of them may have held it. */
static cinfer_status enter(cinfer_pipeline *p) {
    if (!p || p->process != getpid())
        return ci_fail(CINFER_ERROR_ARGUMENT, "the pipeline %s", p ? "belongs to the parent process" : "is null");
    pthread_mutex_lock(&p->lock);
    return CINFER_OK;
}

/* Gives the lock back, after a change that may make work. */
static cinfer_status leave(cinfer_pipeline *p, cinfer_status status) {
    ci_wake_a_decoder(p);
    ci_wake_a_lane(p);
    pthread_mutex_unlock(&p->lock);
    return status;
}

#define CONDITIONS(p)                                                                                                  \
    { &(p)->may_decode, &(p)->has_memory, &(p)->may_run, &(p)->may_take, &(p)->has_room, &(p)->opened }

static void wake_all(cinfer_pipeline *p) {
    pthread_cond_t *conditions[] = CONDITIONS(p);
    for (int i = 0; i < CI_COUNT(conditions); i++)
        pthread_cond_broadcast(conditions[i]);
}

/* ---------------------------------------------------------------- life */

static cinfer_status start(cinfer_pipeline *p) {
    pthread_condattr_t monotonic;
    pthread_condattr_init(&monotonic);
    pthread_condattr_setclock(&monotonic, CLOCK_MONOTONIC);
    pthread_cond_t *conditions[] = CONDITIONS(p);
    for (int i = 0; i < CI_COUNT(conditions); i++)
        pthread_cond_init(conditions[i], &monotonic);
    pthread_condattr_destroy(&monotonic);

    ci_threads *one_a_core;
    CI_TRY(ci_threads_create(0, &one_a_core));
    p->cores = ci_threads_count(one_a_core);
    ci_threads_free(one_a_core);
    CI_TRY(enter(p));
    ci_fit_window(p, 1);
    p->decoders = p->idle_decoders = 1; /* the others start when there is work for them */
    return leave(p, ci_pipeline_start(p, ci_decoder, (ci_worker){0}));
}

cinfer_status cinfer_pipeline_create(const cinfer_model *model, cinfer_pipeline **pipeline) {
    if (pipeline)
        *pipeline = NULL;
    if (!model || !pipeline)
        return ci_fail(CINFER_ERROR_ARGUMENT, "the model or the pipeline is null");
    if (model->input_count != 1)
        return ci_fail(CINFER_ERROR_ARGUMENT,
                       "%s: only a model with one input can take images or rows, and this has %d", model->source,
                       model->input_count);
    cinfer_pipeline *p = malloc(sizeof *p);
    if (!p)
        return ci_no_memory();
    *p = (cinfer_pipeline){ci_model_retain(model),
                           getpid(),
                           .lock = PTHREAD_MUTEX_INITIALIZER,
                           .settings = {[CINFER_PIPELINE_DEADLINE] = 10000, [CINFER_PIPELINE_MEMORY] = 1 << 30},
                           .queue_end = &p->queue,
                           .items_end = &p->items};
    const cinfer_status status = start(p);
    if (status != CINFER_OK)
        cinfer_pipeline_free(p);
    else
        *pipeline = p;
    return status;
}

static cinfer_status add_net(cinfer_pipeline *p, cinfer_net *net) {
    CI_TRY(enter(p));
    if (!net || net->model != p->model)
        return leave(p, ci_fail(CINFER_ERROR_ARGUMENT, "the net is null, or of another model than the pipeline"));
    const int lanes = cinfer_net_device(net) < 0 ? 1 : CI_LANES_PER_GPU;
    ci_hardware *hardware = malloc(sizeof *hardware);
    if (!hardware)
        return leave(p, ci_no_memory());
    *hardware = (ci_hardware){p->hardware, net->context.device, {PTHREAD_MUTEX_INITIALIZER}};
    const cinfer_status status =
        ci_pipeline_start(p, ci_lane, (ci_worker){.hardware = hardware, .net = net, .helpers = lanes - 1});
    if (status != CINFER_OK)
        return free(hardware), leave(p, status);
    p->hardware = hardware;
    p->lanes += lanes;
    ci_open_hardware(p);
    return leave(p, CINFER_OK);
}

cinfer_status cinfer_pipeline_add_net(cinfer_pipeline *pipeline, cinfer_net *net) {
    const cinfer_status status = add_net(pipeline, net);
    if (status != CINFER_OK)
        cinfer_net_free(net);
    return status;
}

cinfer_status cinfer_pipeline_set(cinfer_pipeline *pipeline, cinfer_pipeline_setting setting, int64_t value) {
    static const struct {
        const char *name;
        int64_t least, most;
    } ranges[] = {[CINFER_PIPELINE_BATCH] = {"batch size", 0, 1 << 24},
                  [CINFER_PIPELINE_DEADLINE] = {"deadline", -1, (int64_t)1 << 50},
                  [CINFER_PIPELINE_DECODERS] = {"number of decoders", 0, 1024},
                  [CINFER_PIPELINE_MEMORY] = {"memory budget", 1, INT64_MAX},
                  [CINFER_PIPELINE_KEEP_INPUT] = {"choice to keep the input", 0, 1},
                  [CINFER_PIPELINE_FINDINGS_ONLY] = {"choice of findings only", 0, 1},
                  [CINFER_PIPELINE_JPEG_DECODER] = {"JPEG decoder", CINFER_JPEG_AUTO, CINFER_JPEG_GPU}};
    if ((unsigned)setting >= (unsigned)CI_COUNT(ranges))
        return ci_fail(CINFER_ERROR_ARGUMENT, "%d is not a setting of a pipeline", (int)setting);
    if (value < ranges[setting].least || value > ranges[setting].most)
        return ci_fail(CINFER_ERROR_ARGUMENT, "the %s is %lld, but must be from %lld to %lld", ranges[setting].name,
                       (long long)value, (long long)ranges[setting].least, (long long)ranges[setting].most);
    CI_TRY(enter(pipeline));
    if (pipeline->settings[setting] != value) {
        pipeline->settings[setting] = value;
        pipeline->widest = 0;
        ci_fit_window(pipeline, 1); /* a lane works it out again */
        wake_all(pipeline);
    }
    return leave(pipeline, CINFER_OK);
}

static void empty_item(ci_item *item) {
    if (item->batch && --item->batch->holders == 0)
        ci_batch_free(item->batch);
    cinfer_image_free(item->image);
    if (item->source->read)
        free(item->elements);
    free(item->error);
    free(item->source);
}

void cinfer_pipeline_free(cinfer_pipeline *pipeline) {
    cinfer_pipeline *p = pipeline;
    if (!p || p->process != getpid())
        return;
    pthread_mutex_lock(&p->lock);
    p->stopping = true; /* and so no worker is added */
    wake_all(p);
    pthread_mutex_unlock(&p->lock);
    for (ci_worker *worker = p->workers; worker; worker = worker->next) /* a lane may follow another's net */
        pthread_join(worker->thread, NULL);
    for (ci_worker *worker = p->workers, *next; worker; worker = next) {
        next = worker->next;
        cinfer_net_free(worker->net);
        free(worker);
    }
    for (ci_hardware *hardware = p->hardware, *next; hardware; hardware = next) {
        next = hardware->next;
        ci_jpeg_engines_free(hardware->engines);
        free(hardware);
    }
    for (ci_item *item = p->items, *next; item; item = next) {
        next = item->next;
        empty_item(item);
        free(item);
    }
    for (ci_submission *source = p->queue, *next; source; source = next) {
        next = source->next;
        free(source);
    }
    cinfer_model_free(p->model);
    free(p);
}

/* ---------------------------------------------------------------- submitting */

/* With `struct_bytes`, the source's data is a struct to copy. */
static cinfer_status submit(cinfer_pipeline *p, ci_submission source, size_t struct_bytes) {
    if (!source.data)
        return ci_fail(CINFER_ERROR_ARGUMENT, "the input is null");
    CI_TRY(enter(p));
    if (p->closed)
        return leave(p, ci_fail(CINFER_ERROR_ARGUMENT, "the pipeline is closed"));
    ci_submission *added = malloc(sizeof *added + struct_bytes);
    if (!added)
        return leave(p, ci_no_memory());
    *added = source;
    if (struct_bytes)
        added->data = memcpy(added + 1, source.data, struct_bytes);
    *p->queue_end = added;
    p->queue_end = &added->next;
    p->submitted++;
    p->queued_bytes += source.bytes;
    return leave(p, CINFER_OK);
}

/* A wrong size is reported later, and must not upset the budget until then. */
static size_t bounded(double bytes) { return bytes > 0 && bytes < 0x1p40 ? (size_t)bytes : 0; }

cinfer_status cinfer_pipeline_submit_file(cinfer_pipeline *pipeline, const char *path, void *tag) {
    return submit(pipeline, (ci_submission){NULL, tag, 0, CI_FROM_FILE, path}, 0);
}

cinfer_status cinfer_pipeline_submit_bytes(cinfer_pipeline *pipeline, const void *bytes, size_t size, void *tag) {
    return submit(pipeline, (ci_submission){NULL, tag, size, CI_FROM_BYTES, bytes}, 0);
}

cinfer_status cinfer_pipeline_submit_frame(cinfer_pipeline *pipeline, const cinfer_frame *frame, void *tag) {
    const size_t bytes = frame && frame->memory != CINFER_DEVICE ? bounded(3.0 * frame->width * frame->height) : 0;
    return submit(pipeline, (ci_submission){NULL, tag, bytes, CI_FROM_FRAME, frame}, sizeof *frame);
}

size_t ci_submitted_bytes(const cinfer_tensor *tensor) {
    const bool known = tensor && (unsigned)tensor->dtype <= CINFER_BOOL;
    double bytes = (double)ci_dtype_size(known ? ci_dtype_from_user(tensor->dtype) : CI_F32);
    for (int axis = 0; tensor && axis < tensor->rank && axis < CI_MAX_RANK; axis++)
        bytes *= (double)tensor->shape[axis];
    return bounded(bytes);
}

cinfer_status cinfer_pipeline_submit_tensor(cinfer_pipeline *pipeline, const cinfer_tensor *tensor, void *tag) {
    const ci_submission source = {NULL, tag, ci_submitted_bytes(tensor), CI_FROM_TENSOR, tensor};
    return submit(pipeline, source, sizeof *tensor);
}

cinfer_status cinfer_pipeline_submit_reader(cinfer_pipeline *pipeline, const cinfer_tensor *tensor,
                                            cinfer_read_callback read, void *tag) {
    return submit(pipeline, (ci_submission){NULL, tag, 0, CI_FROM_TENSOR, read ? tensor : NULL, read}, sizeof *tensor);
}

bool ci_pipeline_has_room(const cinfer_pipeline *p) {
    const int64_t unanswered = p->submitted - p->released - p->first_is_taken;
    return !unanswered || (unanswered < p->window + p->batch_size &&
                           p->queued_bytes + p->bytes < (size_t)p->settings[CINFER_PIPELINE_MEMORY]);
}

int cinfer_pipeline_wait_for_room(cinfer_pipeline *pipeline, int milliseconds) {
    const int64_t until = after(milliseconds);
    if (enter(pipeline) != CINFER_OK)
        return 1; /* so that a submission says why */
    bool found;
    while (!(found = pipeline->closed || ci_pipeline_has_room(pipeline)) &&
           ci_pipeline_wait(pipeline, &pipeline->has_room, until)) {
    }
    pthread_mutex_unlock(&pipeline->lock);
    return found;
}

void cinfer_pipeline_flush(cinfer_pipeline *pipeline) {
    if (enter(pipeline) != CINFER_OK)
        return;
    pipeline->flushed = pipeline->submitted;
    leave(pipeline, CINFER_OK);
}

void cinfer_pipeline_close(cinfer_pipeline *pipeline) {
    if (enter(pipeline) != CINFER_OK)
        return;
    pipeline->closed = true;
    pipeline->flushed = pipeline->submitted;
    wake_all(pipeline);
    leave(pipeline, CINFER_OK);
}

/* ---------------------------------------------------------------- taking */

/* The item keeps its place in the window and its share of the budget until its memory is free. Waking a decoder costs
 * more than the rest, so one waking serves several answers that are ready together. */
static void release_first(cinfer_pipeline *p) {
    enum { ANSWERS_A_WAKING = 16 };
    ci_item *item = p->items;
    pthread_mutex_unlock(&p->lock);
    empty_item(item);
    pthread_mutex_lock(&p->lock);
    p->items = item->next;
    p->items_end = p->items ? p->items_end : &p->items;
    p->first_is_taken = false;
    p->released++;
    p->bytes -= item->bytes;
    free(item);
    pthread_cond_broadcast(&p->has_memory);
    pthread_cond_broadcast(&p->has_room);
    if (p->released % ANSWERS_A_WAKING == 0 || !p->items || p->items->state != CI_DONE)
        ci_wake_a_decoder(p);
    ci_wake_a_lane(p);
}

const cinfer_answer *cinfer_pipeline_take(cinfer_pipeline *pipeline, int milliseconds) {
    cinfer_pipeline *p = pipeline;
    const int64_t until = after(milliseconds);
    if (enter(p) != CINFER_OK)
        return NULL;
    if (p->first_is_taken)
        release_first(p);
    while (!(p->first_is_taken = p->items && p->items->state == CI_DONE) &&
           !(p->closed && p->released == p->submitted) && ci_pipeline_wait(p, &p->may_take, until)) {
    }
    const cinfer_answer *answer = p->first_is_taken && p->items ? &p->items->answer : NULL;
    if (p->released + 1 == p->submitted)
        pthread_cond_broadcast(&p->has_room);
    pthread_mutex_unlock(&p->lock);
    return answer;
}
