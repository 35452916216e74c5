/* The threads that gather ready items into batches: when a batch leaves, and at what size. */
#include "pipeline/pipeline.h"
#include "vision/jpeg_engines.h"

#include <stdlib.h>

/* ---------------------------------------------------------------- sizes */

/* The batch size that the model insists on, or 0. */
static int fixed_size(const cinfer_model *model) {
    const int64_t size = model->inputs[0].shape.dims[0];
    return size > 0 && size <= 1 << 24 ? (int)size : 0;
}

static int largest_size(const cinfer_pipeline *p, const cinfer_net *net, const ci_form *form) {
    if (fixed_size(p->model) || p->settings[CINFER_PIPELINE_BATCH])
        return fixed_size(p->model) ? fixed_size(p->model) : (int)p->settings[CINFER_PIPELINE_BATCH];
    const int64_t usual_image = 3 * 224 * 224, images = cinfer_net_device(net) < 0 ? 8 : 64;
    return (int)ci_min(ci_max(images * usual_image / ci_shape_count(&form->shape), 1), 256);
}

/* The size at which the lane runs up to `count` items. Sizes are few, so that their plans all stay prepared: powers of
 * two, and the largest. A GPU rounds up. The CPU would pay for the spare rows, so it rounds down, above 8.
 *
 * Once the pipeline is closed, no later batch would repay a new plan, so a GPU keeps to its size. Rows of tensors that
 * have no deadline run together, as their model may mix them. */
static int size_for(const cinfer_pipeline *p, ci_worker *lane, const ci_form *form, int count) {
    enum { MOST_EXACT_ON_CPU = 8 };
    const bool on_cpu = cinfer_net_device(lane->net) < 0;
    if (fixed_size(p->model))
        return fixed_size(p->model);
    if (!ci_same_form(&lane->planned, form))
        lane->planned = *form, lane->planned_count = 0;
    int size = 1;
    while (size < count)
        size *= 2;
    if (p->closed || (!form->is_image && p->settings[CINFER_PIPELINE_DEADLINE] < 0))
        size = on_cpu ? count : (int)ci_max(count, lane->planned_count);
    else if (on_cpu)
        size = count <= MOST_EXACT_ON_CPU || count == size || count == p->batch_size ? count : size / 2;
    else
        size = (int)ci_min(size, p->batch_size);
    lane->planned_count = (int)ci_max(lane->planned_count, size);
    return size;
}

/* ---------------------------------------------------------------- gathering */

/* The window holds a batch for each lane, the next batch, and work for each decoder. */
void ci_fit_window(cinfer_pipeline *p, int batch_size) {
    if (batch_size != p->batch_size)
        p->front = (ci_run){.end = p->unbatched};
    p->batch_size = batch_size;
    const int64_t before = p->window;
    p->window = (p->lanes + 1) * (int64_t)batch_size + 2 * ci_pipeline_most_decoders(p);
    if (p->window > p->widest)
        p->widest = p->window, p->widened_at = ci_pipeline_now();
    if (p->window > before) {
        pthread_cond_broadcast(&p->has_room);
        ci_wake_a_decoder(p);
    }
}

/* The pixels that a lane decodes on its GPU may take a third of the budget: 12 megapixels for each of seven engines. */
static bool is_full(const cinfer_pipeline *p, const ci_run *run) {
    return run->count == p->batch_size || run->jpegs == CI_MOST_JPEGS ||
           run->gpu_bytes > (size_t)p->settings[CINFER_PIPELINE_MEMORY] / 3;
}

/* Extends the run at the front over the items that have become ready. Returns whether more could join it. */
static bool extend_front(cinfer_pipeline *p) {
    ci_run *run = &p->front;
    for (; run->end && run->end->state == CI_READY; run->end = run->end->next) {
        if (run->end->answer.status != CINFER_OK)
            continue;
        if (is_full(p, run) || (run->first && !ci_same_form(&run->first->form, &run->end->form)))
            return false;
        run->first = run->first ? run->first : run->end;
        run->count++;
        if (ci_is_deferred(run->end))
            run->jpegs++, run->gpu_bytes += ci_jpeg_gpu_bytes(run->end->image);
    }
    if (!run->first || is_full(p, run))
        return false;
    /* Once older items are taken there is room for more, in the window and in memory. */
    const bool room_will_come = p->items != p->unbatched;
    if (run->end)
        return run->end->state == CI_READING || room_will_come;
    if (p->queue)
        return p->claimed - p->released < p->window || room_will_come;
    return run->first->number >= p->flushed && (ci_pipeline_has_room(p) || room_will_come);
}

/* When the run at the front is to leave. Until the window has widened, it had no chance to fill. */
static int64_t departure(cinfer_pipeline *p) {
    const bool may_grow = extend_front(p);
    const int64_t deadline = p->settings[CINFER_PIPELINE_DEADLINE];
    if (!may_grow)
        return p->front.end == p->unbatched ? CI_NEVER : 0;
    return deadline < 0 || p->closed ? CI_NEVER : ci_max(p->front.first->ready_at, p->widened_at) + deadline;
}

void ci_wake_a_lane(cinfer_pipeline *p) {
    const int64_t time = departure(p);
    if (!time || (time != CI_NEVER && !p->timing_lanes))
        pthread_cond_signal(&p->may_run);
}

/* False if the pipeline stops first. */
static bool wait_for_run(cinfer_pipeline *p, const ci_worker *lane) {
    while (!p->stopping) {
        extend_front(p);
        ci_fit_window(p, p->front.first ? largest_size(p, lane->net, &p->front.first->form) : p->batch_size);
        const int64_t time = departure(p);
        if (time <= ci_pipeline_now())
            return true;
        p->timing_lanes += time != CI_NEVER;
        ci_pipeline_wait(p, &p->may_run, time);
        p->timing_lanes -= time != CI_NEVER;
    }
    return false;
}

/* Takes up to `most` good items off the front, and passes the failed ones on. Returns how many. */
static int take_front(cinfer_pipeline *p, ci_item **items, int most) {
    int count = 0;
    for (ci_item *item; (item = p->unbatched) != p->front.end; p->unbatched = item->next)
        if (item->answer.status != CINFER_OK)
            item->state = CI_DONE;
        else if (count < most)
            items[count++] = item;
        else
            break;
    p->front = (ci_run){.end = p->unbatched};
    return count;
}

/* ---------------------------------------------------------------- the threads */

/* A few lanes keep a GPU busy with a large net, or its engines with large files. More would only cost memory. */
static void limit_helpers(cinfer_pipeline *p, ci_worker *lane, int size) {
    const cinfer_net *net = lane->net;
    const double full_bytes = (double)(net->arena.bytes + net->staging.bytes) * p->batch_size / size;
    const bool is_large_net = CI_LANES_PER_GPU * full_bytes > (double)net->context.device.memory_bytes / 4;
    if (lane->helpers >= CI_FEW_LANES && (is_large_net || ci_has_large_jpegs(p))) {
        p->lanes -= lane->helpers - (CI_FEW_LANES - 1);
        lane->helpers = CI_FEW_LANES - 1;
    }
}

/* They start after a first batch, which packs the weights and does any tuning, and only if work is left. */
static void start_helpers(cinfer_pipeline *p, ci_worker *lane) {
    for (; lane->helpers > 0 && (p->queue || p->unbatched) && !p->stopping; lane->helpers--) {
        cinfer_net *clone = NULL;
        pthread_mutex_unlock(&p->lock);
        const cinfer_status status = cinfer_net_clone(lane->net, &clone);
        pthread_mutex_lock(&p->lock);
        const ci_worker helper = {.hardware = lane->hardware, .seat = lane->helpers, .net = clone};
        if (status == CINFER_OK && (p->stopping || ci_pipeline_start(p, ci_lane, helper) != CINFER_OK))
            cinfer_net_free(clone);
    }
}

static void run_front(cinfer_pipeline *p, ci_worker *lane) {
    ci_item *alone, **list = malloc(((size_t)p->front.count + 1) * sizeof(ci_item *)), **items = list ? list : &alone;
    const ci_run_rules rules = {p->front.first ? size_for(p, lane, &p->front.first->form, list ? p->front.count : 1)
                                               : 0,
                                (int)ci_max(fixed_size(p->model), 1), p->settings[CINFER_PIPELINE_KEEP_INPUT],
                                p->settings[CINFER_PIPELINE_FINDINGS_ONLY]};
    const int count = take_front(p, items, list ? rules.size : 1);
    ci_wake_a_lane(p);
    if (count) {
        pthread_cond_signal(&p->may_take);
        pthread_mutex_unlock(&p->lock);
        ci_decode_and_run(lane, items, count, rules);
        pthread_mutex_lock(&p->lock);
    }
    for (int i = 0; i < count; i++)
        items[i]->state = CI_DONE;
    free((void *)list);
    pthread_cond_signal(&p->may_take);
    if (count) {
        limit_helpers(p, lane, rules.size);
        start_helpers(p, lane);
    }
}

void *ci_lane(void *worker) {
    ci_worker *lane = worker;
    cinfer_pipeline *p = lane->pipeline;
    lane->net->turns = &lane->hardware->turns;
    pthread_mutex_lock(&p->lock);
    while (wait_for_run(p, lane))
        run_front(p, lane);
    pthread_mutex_unlock(&p->lock);
    return NULL;
}
