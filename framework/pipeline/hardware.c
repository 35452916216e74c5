/* JPEGs on a GPU's own decoder: when it is opened, and which files it gets. A decoder thread only reads such a file.
 * The lane that takes its batch decodes it, so the pixels appear on the GPU that needs them. */
#include "pipeline/pipeline.h"
#include "vision/jpeg_engines.h"

#include <stdio.h>
#include <stdlib.h>

#define LONG_JOB_PIXELS 0x1p30
enum { MOST_MISSES = 8, MOST_PIXELS_TO_RELIEVE = 1 << 19 };

static cinfer_jpeg_decoder wish(const cinfer_pipeline *p) { return p->settings[CINFER_PIPELINE_JPEG_DECODER]; }

bool ci_has_large_jpegs(const cinfer_pipeline *p) {
    return p->jpeg_pixels > (double)p->claimed * MOST_PIXELS_TO_RELIEVE;
}

/* ---------------------------------------------------------------- opening */

static void end_opening(cinfer_pipeline *p, ci_hardware *hardware) {
    hardware->state = hardware->engines ? CI_OPEN : CI_UNUSABLE;
    if (!hardware->engines)
        snprintf(hardware->problem, sizeof hardware->problem, "%s", cinfer_last_error());
    pthread_cond_broadcast(&p->opened);
}

static void *opener(void *argument) {
    const ci_worker *worker = argument;
    ci_jpeg_engines *engines;
    ci_jpeg_engines_open(&worker->hardware->device, CI_LANES_PER_GPU, worker->hardware->ready_seats, &engines);
    pthread_mutex_lock(&worker->pipeline->lock);
    worker->hardware->engines = engines;
    end_opening(worker->pipeline, worker->hardware);
    pthread_mutex_unlock(&worker->pipeline->lock);
    return NULL;
}

void ci_open_hardware(cinfer_pipeline *p) {
    const bool wanted = wish(p) == CINFER_JPEG_GPU || (wish(p) == CINFER_JPEG_AUTO && p->is_long);
    for (ci_hardware *hardware = p->hardware; hardware && wanted && !p->stopping; hardware = hardware->next)
        if (hardware->state == CI_UNOPENED) {
            hardware->state = CI_OPENING;
            hardware->ready_seats = ci_has_large_jpegs(p) ? CI_FEW_LANES : CI_LANES_PER_GPU;
            if (ci_pipeline_start(p, opener, (ci_worker){.hardware = hardware}) != CINFER_OK)
                end_opening(p, hardware);
        }
}

/* ---------------------------------------------------------------- on a decoder thread */

/* Any lane may get the file, and one that falls back on libjpeg does so with a single thread. */
static bool all_hardware_works(const cinfer_pipeline *p) {
    for (const ci_hardware *hardware = p->hardware; hardware; hardware = hardware->next)
        if (hardware->state != CI_OPEN || hardware->misses >= MOST_MISSES)
            return false;
    return p->hardware != NULL;
}

/* While a whole batch waits ahead of a small file, the GPU is behind, and the CPU has the time to decode it. Half of
 * the threads are kept for reading. */
static bool may_relieve(const cinfer_pipeline *p, const ci_item *item, int64_t pixels) {
    return pixels <= MOST_PIXELS_TO_RELIEVE && item->number - p->unbatched->number >= p->batch_size &&
           p->relieving < ci_pipeline_most_decoders(p) / 2;
}

/* Of large files libjpeg would finish few in that time, and they would hold the memory and the line long after. */
static void wait_for_opening(cinfer_pipeline *p, ci_item *item) {
    for (const ci_hardware *hardware = p->hardware; hardware; hardware = hardware->next)
        while (hardware->state == CI_OPENING) {
            item->state = CI_WAITING;
            ci_wake_a_lane(p);
            ci_pipeline_wait(p, &p->opened, CI_NEVER);
        }
    item->state = CI_READING;
}

bool ci_defer_jpeg(void *user, int64_t pixels) {
    ci_item *item = user;
    cinfer_pipeline *p = item->pipeline;
    pthread_mutex_lock(&p->lock);
    p->jpeg_pixels += (double)pixels;
    const double mean_pixels = p->jpeg_pixels / (double)p->claimed;
    p->is_long |= mean_pixels * (double)p->submitted >= LONG_JOB_PIXELS;
    ci_open_hardware(p);
    if (wish(p) == CINFER_JPEG_AUTO && ci_has_large_jpegs(p))
        wait_for_opening(p, item);
    const bool is_free_to = wish(p) == CINFER_JPEG_AUTO && all_hardware_works(p);
    item->relieves_gpu = is_free_to && may_relieve(p, item, pixels);
    p->relieving += item->relieves_gpu;
    const bool defers = wish(p) == CINFER_JPEG_GPU || (is_free_to && !item->relieves_gpu);
    pthread_mutex_unlock(&p->lock);
    return defers;
}

bool ci_is_deferred(const ci_item *item) { return item->image && item->image->jpeg.file.size; }

/* ---------------------------------------------------------------- on a lane */

static bool has_frame(const cinfer_image *image) { return image->frame.first[0] != NULL; }

/* Gives a frame to each image that it can. It fails only if the user insists on hardware that can't be had. */
static cinfer_status decode_on_gpu(const ci_worker *lane, cinfer_image *const *images, int count) {
    cinfer_pipeline *p = lane->pipeline;
    ci_hardware *hardware = lane->hardware;
    pthread_mutex_lock(&p->lock);
    ci_open_hardware(p);
    while (hardware->state == CI_OPENING)
        ci_pipeline_wait(p, &p->opened, CI_NEVER);
    const bool is_missed = hardware->state == CI_UNUSABLE && wish(p) == CINFER_JPEG_GPU;
    ci_jpeg_engines *engines = hardware->engines;
    pthread_mutex_unlock(&p->lock);
    if (is_missed)
        return ci_fail(CINFER_ERROR_UNSUPPORTED, "JPEGs can't be decoded on a GPU: %s", hardware->problem);
    if (!engines)
        return CINFER_OK;

    ci_jpeg_engines_decode(engines, lane->seat, images, count);
    int decoded = 0;
    for (int i = 0; i < count; i++)
        decoded += has_frame(images[i]);
    pthread_mutex_lock(&p->lock);
    hardware->misses = 2 * decoded < count ? (int)ci_min(hardware->misses + 1, MOST_MISSES) : 0;
    pthread_mutex_unlock(&p->lock);
    return CINFER_OK;
}

/* The frame's memory goes to the lane's next batch, and pixels would be outside the budget. The file stays. */
static void drop_pixels(cinfer_image *image) {
    free(image->pixels);
    image->pixels = NULL;
    image->frame = (ci_frame){0};
}

static void decode_on_cpu(ci_item *item) {
    const cinfer_status status = ci_jpeg_decode(item->image->jpeg.file, &(ci_image_header){0}, item->image);
    if (status != CINFER_OK) {
        ci_error_prefix("JPEG");
        ci_item_fail(item, status, false);
    }
}

void ci_decode_and_run(const ci_worker *lane, ci_item **items, int count, ci_run_rules rules) {
    cinfer_image *jpegs[CI_MOST_JPEGS];
    int jpeg_count = 0, good = 0;
    for (int i = 0; i < count; i++)
        if (ci_is_deferred(items[i]))
            jpegs[jpeg_count++] = items[i]->image;
    const cinfer_status status = jpeg_count ? decode_on_gpu(lane, jpegs, jpeg_count) : CINFER_OK;

    for (int i = 0; i < count; i++) {
        ci_item *item = items[i];
        if (ci_is_deferred(item) && status != CINFER_OK)
            ci_item_fail(item, status, true);
        else if (ci_is_deferred(item) && !has_frame(item->image))
            decode_on_cpu(item);
        if (item->answer.status == CINFER_OK) { /* the good ones gather at the front, in order */
            items[i] = items[good];
            items[good++] = item;
        }
    }

    ci_run_items(lane->net, items, good, rules);
    for (int i = 0; i < good; i++)
        items[i]->answer.decoded_on_gpu = ci_is_deferred(items[i]) && has_frame(items[i]->image);
    for (int i = 0; i < jpeg_count; i++)
        drop_pixels(jpegs[i]);
}
