/* The threads that turn submissions into items, as far ahead as the window and the memory budget allow. */
#include "pipeline/pipeline.h"
#include "vision/image.h"

#include <stdlib.h>
#include <string.h>

void ci_item_fail(ci_item *item, cinfer_status status, bool fatal) {
    item->error = strdup(cinfer_last_error());
    item->answer = (cinfer_answer){item->source->tag, status, item->error ? item->error : "out of host memory", fatal};
}

/* ---------------------------------------------------------------- loading */

/* Waits until the item may hold that many bytes beside the caller's. The oldest never waits, so the line moves. */
static void reserve(void *user, size_t own_bytes) {
    ci_item *item = user;
    cinfer_pipeline *p = item->pipeline;
    const size_t bytes = item->source->bytes + own_bytes;
    pthread_mutex_lock(&p->lock);
    while (bytes > item->bytes && p->bytes - item->bytes + bytes > (size_t)p->settings[CINFER_PIPELINE_MEMORY] &&
           item != p->items && !p->stopping) {
        item->state = CI_WAITING;
        ci_wake_a_lane(p);
        ci_pipeline_wait(p, &p->has_memory, CI_NEVER);
    }
    if (bytes < item->bytes) {
        pthread_cond_broadcast(&p->has_memory);
        pthread_cond_broadcast(&p->has_room);
    }
    item->state = CI_READING;
    p->bytes += bytes - item->bytes;
    item->bytes = bytes;
    pthread_mutex_unlock(&p->lock);
}

static bool is_on_gpu(const ci_submission *source) {
    return source->kind == CI_FROM_FRAME && ((const cinfer_frame *)source->data)->memory == CINFER_DEVICE;
}

static cinfer_status load_image(ci_item *item) {
    enum { PER_THREAD_STREAM = 2 };
    const ci_submission *source = item->source;
    const ci_budget budget = {reserve, ci_defer_jpeg, item};
    if (source->kind == CI_FROM_FILE)
        return ci_image_load(source->data, &budget, &item->image);
    if (source->kind == CI_FROM_BYTES)
        return ci_image_decode((ci_bytes){source->data, source->bytes}, &budget, &item->image);
    const cinfer_frame *frame = source->data;
    if (is_on_gpu(source) && (uintptr_t)frame->stream == PER_THREAD_STREAM)
        return ci_fail(CINFER_ERROR_ARGUMENT,
                       "a pipeline's threads can't follow cudaStreamPerThread: use another stream");
    if (!is_on_gpu(source))
        reserve(item, source->bytes);
    return cinfer_image_from_frame(frame, &item->image);
}

static cinfer_status check_tensor(const cinfer_model *model, const ci_submission *source, ci_shape *shape) {
    const cinfer_tensor *tensor = source->data;
    const ci_shape *wanted = &model->inputs[0].shape;
    const bool typed = tensor->dtype == CINFER_FLOAT32 || tensor->dtype == cinfer_model_input_dtype(model, 0);
    if (!(tensor->data || source->read) || !typed || tensor->layout != CINFER_NCHW || tensor->memory != CINFER_HOST ||
        tensor->rank < 1 || tensor->rank > CI_MAX_RANK || tensor->shape[0] != 1)
        return ci_fail(
            CINFER_ERROR_ARGUMENT,
            "a tensor must be a batch of one, row-major and on the host, of float32 or of the input's integers");
    shape->rank = tensor->rank;
    memcpy(shape->dims, tensor->shape, (size_t)tensor->rank * sizeof *shape->dims);
    bool fits = ci_submitted_bytes(tensor) && shape->rank == wanted->rank;
    for (int axis = 1; fits && axis < shape->rank; axis++)
        fits = shape->dims[axis] > 0 && (wanted->dims[axis] < 0 || wanted->dims[axis] == shape->dims[axis]);
    return fits ? CINFER_OK
                : ci_fail(CINFER_ERROR_ARGUMENT, "its shape is %s, but the model's input is %s",
                          ci_shape_text(shape).text, ci_shape_text(wanted).text);
}

static cinfer_status load_tensor(ci_item *item) {
    const ci_submission *source = item->source;
    const cinfer_tensor *tensor = source->data;
    CI_TRY(check_tensor(item->pipeline->model, source, &item->form.shape));
    item->form.dtype = tensor->dtype;
    if (!source->read) {
        item->elements = tensor->data;
        return CINFER_OK;
    }
    reserve(item, ci_submitted_bytes(tensor));
    if (!(item->elements = malloc(ci_submitted_bytes(tensor))))
        return ci_no_memory();
    const char *problem = source->read(source->tag, item->elements);
    return problem ? ci_fail(CINFER_ERROR_FILE, "%s", problem) : CINFER_OK;
}

static size_t held_bytes(const cinfer_image *image) {
    return !image ? 0 : image->jpeg.file.size ? image->jpeg.file.size : ci_image_bytes(image);
}

/* Gives the item its form and its image or elements, or an error. For a frame on a GPU it never takes the lock. */
static void load(ci_item *item) {
    const cinfer_model *model = item->pipeline->model;
    cinfer_status status;
    bool fatal = false;
    if (item->source->kind == CI_FROM_TENSOR) {
        status = load_tensor(item);
    } else {
        status = load_image(item);
        if (!is_on_gpu(item->source))
            reserve(item, held_bytes(item->image));
        item->form = (ci_form){true, {.rank = 4}};
        if (status == CINFER_OK) {
            status = cinfer_model_image_shape(model, item->image, item->form.shape.dims);
            fatal = !model->inputs[0].recipe;
        }
    }
    if (status != CINFER_OK)
        ci_item_fail(item, status, fatal);
}

/* ---------------------------------------------------------------- the threads */

int ci_pipeline_most_decoders(const cinfer_pipeline *p) {
    return p->settings[CINFER_PIPELINE_DECODERS] ? (int)p->settings[CINFER_PIPELINE_DECODERS] : p->cores;
}

static bool may_claim(const cinfer_pipeline *p) { return p->queue && p->claimed - p->released < p->window; }

static void claim(cinfer_pipeline *p, ci_item *item) {
    ci_submission *source = p->queue;
    *item = (ci_item){NULL, p, source, p->claimed++, .bytes = source->bytes, .answer.tag = source->tag};
    p->queue = source->next;
    p->queue_end = p->queue ? p->queue_end : &p->queue;
    p->queued_bytes -= source->bytes;
    p->bytes += source->bytes;
    *p->items_end = item;
    p->items_end = &item->next;
    p->unbatched = p->unbatched ? p->unbatched : item;
    p->front.end = p->front.end ? p->front.end : item;
}

static void make_ready(ci_item *item) {
    item->state = CI_READY;
    item->ready_at = ci_pipeline_now();
}

/* A frame on a GPU has nothing to decode, and waking a thread would take far longer than describing it. */
void ci_wake_a_decoder(cinfer_pipeline *p) {
    for (ci_item *item; may_claim(p) && is_on_gpu(p->queue) && (item = malloc(sizeof *item));) {
        claim(p, item);
        load(item);
        make_ready(item);
    }
    if (!may_claim(p) || p->stopping)
        return;
    if (p->idle_decoders)
        pthread_cond_signal(&p->may_decode);
    else if (p->decoders < ci_pipeline_most_decoders(p) &&
             ci_pipeline_start(p, ci_decoder, (ci_worker){0}) == CINFER_OK)
        p->decoders++, p->idle_decoders++;
}

void *ci_decoder(void *worker) {
    enum { RETRY_MICROSECONDS = 1000 };
    cinfer_pipeline *p = ((ci_worker *)worker)->pipeline;
    pthread_mutex_lock(&p->lock);
    while (!p->stopping) {
        ci_item *item = may_claim(p) ? malloc(sizeof *item) : NULL;
        if (!item) {
            ci_pipeline_wait(p, &p->may_decode, may_claim(p) ? ci_pipeline_now() + RETRY_MICROSECONDS : CI_NEVER);
            continue;
        }
        claim(p, item);
        p->idle_decoders--;
        ci_wake_a_decoder(p);
        pthread_mutex_unlock(&p->lock);
        load(item);
        pthread_mutex_lock(&p->lock);
        p->idle_decoders++;
        p->relieving -= item->relieves_gpu;
        make_ready(item);
        ci_wake_a_lane(p);
    }
    pthread_mutex_unlock(&p->lock);
    return NULL;
}
