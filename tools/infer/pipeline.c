#include "pipeline.h"

#include <errno.h>
#include <pthread.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

/* For files and pixels on their way to a net. One input that needs more goes through alone. */
#define MEMORY_BUDGET ((size_t)1 << 30)
enum { LANES_PER_GPU = 3, MAX_OPEN_TABLES = 256, PATIENCE_MS = 100 };

/* The unbatched items up to `end` that can run together, with the failed ones among them. */
typedef struct {
    const item *sample; /* a good one */
    item *end;
    int count;       /* of the good ones */
    bool may_grow;   /* it is worth waiting for more */
    bool needs_list; /* but they have yet to be listed */
} run;

struct pipeline {
    const arguments *args;
    const cinfer_model *model;
    job work;
    int decoder_count;

    pthread_mutex_t lock; /* guards the rest, and each item's `next`, `state` and `bytes` */
    pthread_cond_t may_decode, may_run, may_deliver, has_room;

    source *sources, **sources_end; /* not yet claimed */
    int64_t next_row;               /* of the first */
    int open_tables;
    int64_t listed, delivered;
    bool listing_is_over;

    item *items, **items_end; /* claimed and not yet delivered */
    item *unbatched;          /* the first of them that no lane has taken */
    run front;
    int64_t in_flight, window;
    int leaving; /* off the list, but not yet freed: they keep their places in the window */
    size_t bytes;
    int lane_count, batch_size;
};

static void start_thread(void *(*body)(void *), void *argument) {
    pthread_t thread;
    const int error = pthread_create(&thread, NULL, body, argument);
    if (error)
        die(EXIT_FAILED, "can't start a thread: %s", strerror(error));
    pthread_detach(thread);
}

/* False if nothing happened for PATIENCE_MS. */
static bool wait_a_while(pipeline *p, pthread_cond_t *condition) {
    struct timespec until;
    clock_gettime(CLOCK_MONOTONIC, &until);
    const long nanoseconds = until.tv_nsec + PATIENCE_MS * 1000000L;
    until = (struct timespec){until.tv_sec + nanoseconds / 1000000000, nanoseconds % 1000000000};
    return pthread_cond_clockwait(condition, &p->lock, CLOCK_MONOTONIC, &until) != ETIMEDOUT;
}

static int64_t rows_of(const source *s) { return s->table ? s->table->rows : 1; }

/* ---------------------------------------------------------------- listing */

void pipeline_add(pipeline *p, const char *path, int label, char *error, table *rows) {
    const size_t path_bytes = strlen(path) + 1;
    source *added = allocated(malloc(sizeof *added + path_bytes));
    *added = (source){.table = rows, .error = error, .label = label};
    memcpy(added->path, path, path_bytes);

    pthread_mutex_lock(&p->lock);
    while (rows && p->open_tables == MAX_OPEN_TABLES)
        pthread_cond_wait(&p->has_room, &p->lock);
    p->open_tables += rows != NULL;
    p->listed += rows_of(added);
    *p->sources_end = added;
    p->sources_end = &added->next;
    if (p->in_flight < p->window)
        (rows ? pthread_cond_broadcast : pthread_cond_signal)(&p->may_decode);
    pthread_mutex_unlock(&p->lock);
}

static void *list(void *argument) {
    pipeline *p = argument;
    p->work.list(p, p->work.user);
    pthread_mutex_lock(&p->lock);
    p->listing_is_over = true;
    pthread_cond_signal(&p->may_run);
    pthread_cond_signal(&p->may_deliver);
    pthread_mutex_unlock(&p->lock);
    return NULL;
}

/* ---------------------------------------------------------------- batching */

static void restart_front(pipeline *p) { p->front = (run){.end = p->unbatched}; }

/* Extends the run at the front over the items that have become ready. */
static run run_at_front(pipeline *p) {
    for (run *front = &p->front; front->end && front->end->state == READY; front->end = front->end->next) {
        if (front->end->error)
            continue;
        if (front->count == p->batch_size || (front->sample && !same_shape(front->sample, front->end)))
            return *front;
        front->sample = front->end;
        front->count++;
    }
    /* Once older items are delivered there is room for more, in the window and in memory. */
    const bool room_will_come = p->items != p->unbatched;
    run r = p->front;
    if (r.end)
        r.may_grow = r.end->state == READING || room_will_come;
    else if (p->sources)
        r.may_grow = p->in_flight < p->window || room_will_come;
    else
        r.may_grow = r.needs_list = !p->listing_is_over;
    r.may_grow = r.end == p->unbatched || (r.may_grow && r.count > 0 && r.count < p->batch_size);
    return r;
}

static void wake_a_lane(pipeline *p) {
    const run r = run_at_front(p);
    if (!r.may_grow || (r.needs_list && r.count))
        pthread_cond_signal(&p->may_run);
}

/* The window holds a batch for each lane, the next batch, and work for each decoder. */
static void fit_window(pipeline *p, const cinfer_net *net) {
    const item *sample = run_at_front(p).sample;
    const int size = sample ? batch_limit(p->args, p->model, net, sample) : p->batch_size;
    if (size != p->batch_size)
        restart_front(p);
    p->batch_size = size;
    const int64_t before = p->window;
    p->window = (p->lane_count + 1) * (int64_t)size + 2 * p->decoder_count;
    if (p->window > before)
        pthread_cond_broadcast(&p->may_decode);
}

/* Paths that trickle in on standard input are not held back for a full batch. */
static run wait_for_run(pipeline *p, const cinfer_net *net) {
    for (bool patient = true;;) {
        fit_window(p, net);
        const run r = run_at_front(p);
        const bool stalled = r.needs_list && r.count;
        if (!r.may_grow || (stalled && !patient))
            return r;
        patient = stalled ? wait_a_while(p, &p->may_run) : !pthread_cond_wait(&p->may_run, &p->lock);
    }
}

typedef struct {
    pipeline *p;
    lane_net on;
    int helpers; /* lanes that it will start on the same device */
} lane;

static void *serve(void *argument);

static void start_lane(pipeline *p, cinfer_net *net, int helpers) {
    lane *made = allocated(malloc(sizeof *made));
    *made = (lane){p, {net}, helpers};
    start_thread(serve, made);
}

/* They start after the first batch, which packs the weights and does any tuning, and only if work is left. */
static void start_helpers(lane *l) {
    for (cinfer_net *clone; l->helpers > 0; l->helpers--)
        if (cinfer_net_clone(l->on.net, &clone) == CINFER_OK)
            start_lane(l->p, clone, 0);
}

static void *serve(void *argument) {
    lane *l = argument;
    pipeline *p = l->p;
    pthread_mutex_lock(&p->lock);
    for (;;) {
        const run r = wait_for_run(p, l->on.net);
        item **items = allocated(calloc((size_t)r.count + 1, sizeof(item *)));
        int count = 0;
        for (item *it = p->unbatched; it != r.end; it = it->next)
            if (it->error)
                it->state = DONE;
            else
                items[count++] = it;
        p->unbatched = r.end;
        restart_front(p);
        const bool more_waits = r.end || p->sources;
        wake_a_lane(p);
        pthread_mutex_unlock(&p->lock);

        if (count)
            run_items(p->args, p->model, &l->on, items, count);
        if (count > 0 && more_waits)
            start_helpers(l);

        pthread_mutex_lock(&p->lock);
        for (int i = 0; i < count; i++)
            items[i]->state = DONE;
        free((void *)items);
        pthread_cond_signal(&p->may_deliver);
    }
    return NULL;
}

/* ---------------------------------------------------------------- decoding */

void pipeline_reserve(pipeline *p, item *it, size_t bytes) {
    pthread_mutex_lock(&p->lock);
    /* The oldest item never waits, so the line always moves. */
    while (bytes > it->bytes && p->bytes - it->bytes + bytes > MEMORY_BUDGET && it != p->items) {
        it->state = WAITING_FOR_MEMORY;
        wake_a_lane(p);
        pthread_cond_wait(&p->has_room, &p->lock);
    }
    if (bytes < it->bytes)
        pthread_cond_broadcast(&p->has_room);
    it->state = READING;
    p->bytes += bytes - it->bytes;
    it->bytes = bytes;
    pthread_mutex_unlock(&p->lock);
}

static item *claim(pipeline *p) {
    while (!p->sources || p->in_flight + p->leaving >= p->window)
        pthread_cond_wait(&p->may_decode, &p->lock);
    item *it = allocated(malloc(sizeof *it));
    *it = (item){.source = p->sources, .row = p->next_row++};
    if (p->next_row == rows_of(p->sources)) {
        p->next_row = 0;
        p->sources = p->sources->next;
        p->sources_end = p->sources ? p->sources_end : &p->sources;
    }
    *p->items_end = it;
    p->items_end = &it->next;
    p->unbatched = p->unbatched ? p->unbatched : it;
    p->front.end = p->front.end ? p->front.end : it;
    p->in_flight++;
    return it;
}

static void *decode(void *argument) {
    pipeline *p = argument;
    pthread_mutex_lock(&p->lock);
    for (;;) {
        item *it = claim(p);
        pthread_mutex_unlock(&p->lock);
        load_item(p, p->model, it);
        pthread_mutex_lock(&p->lock);
        it->state = READY;
        wake_a_lane(p);
    }
    return NULL;
}

/* ---------------------------------------------------------------- delivering */

static bool is_last_row(const item *it) { return it->row + 1 == rows_of(it->source); }

static void free_item(item *it) {
    if (it->batch && ++it->batch->delivered == it->batch->count) {
        cinfer_results_free(it->batch->results);
        free(it->batch->input.data);
        free(it->batch);
    }
    if (is_last_row(it)) {
        table *rows = it->source->table;
        if (rows && !rows->images)
            npy_close(&rows->tensor);
        free(it->source->table);
        free(it->source->error);
        free(it->source);
    }
    cinfer_image_free(it->image);
    free(it->values);
    free(it->error);
    free(it);
}

/* Takes the finished items off the front, and delivers them outside the lock. */
static void deliver_finished(pipeline *p) {
    item *first = p->items, *end = first;
    int count = 0, tables = 0;
    size_t bytes = 0;
    for (; end && end->state == DONE; end = end->next, count++) {
        bytes += end->bytes;
        tables += end->source->table && is_last_row(end);
    }
    p->items = end;
    p->items_end = end ? p->items_end : &p->items;
    p->delivered += count;
    p->in_flight -= count;
    p->leaving = count;
    pthread_mutex_unlock(&p->lock);

    for (item *it = first, *next; it != end; it = next) {
        next = it->next;
        if (it->fatal)
            die(EXIT_FAILED, "%s", it->error);
        p->work.deliver(it, p->work.user);
        stop_if_asked();
        free_item(it);
    }
    fflush(stdout);
    stop_if_asked();

    pthread_mutex_lock(&p->lock);
    p->leaving = 0;
    pthread_cond_broadcast(&p->may_decode);
    p->bytes -= bytes;
    p->open_tables -= tables;
    pthread_cond_broadcast(&p->has_room);
    wake_a_lane(p);
}

static int core_count(void) {
    cpu_set_t cores;
    return sched_getaffinity(0, sizeof cores, &cores) ? 1 : CPU_COUNT(&cores);
}

/* The threads are left asleep when the work is done: the process is about to end. */
cinfer_net *pipeline_run(const arguments *args, const cinfer_model *model, job work) {
    pipeline *p = allocated(malloc(sizeof *p));
    *p = (pipeline){args,
                    model,
                    work,
                    args->threads ? args->threads : core_count(),
                    PTHREAD_MUTEX_INITIALIZER,
                    PTHREAD_COND_INITIALIZER,
                    PTHREAD_COND_INITIALIZER,
                    PTHREAD_COND_INITIALIZER,
                    PTHREAD_COND_INITIALIZER,
                    .sources_end = &p->sources,
                    .items_end = &p->items,
                    .batch_size = 1};
    p->window = 2 * p->decoder_count;
    start_thread(list, p);
    for (int i = 0; i < p->decoder_count; i++)
        start_thread(decode, p);

    cinfer_net *nets[MAX_LIST] = {0};
    for (int i = 0; i < args->device_count; i++)
        nets[i] = create_net(args, model, i);
    pthread_mutex_lock(&p->lock);
    for (int i = 0; i < args->device_count; i++) {
        const int lanes = cinfer_net_device(nets[i]) < 0 ? 1 : LANES_PER_GPU;
        p->lane_count += lanes;
        start_lane(p, nets[i], lanes - 1);
    }

    while (!p->listing_is_over || p->delivered < p->listed) {
        if (p->items && p->items->state == DONE)
            deliver_finished(p);
        else
            wait_a_while(p, &p->may_deliver);
        stop_if_asked();
        show_progress(p->delivered, p->listed, p->listing_is_over);
    }
    pthread_mutex_unlock(&p->lock);
    hide_progress();
    return nets[0];
}
