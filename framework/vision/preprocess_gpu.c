/* Pre-processing on a GPU. The pixels that the recipe reads are packed into pinned memory; one copy and one launch then
 * serve as many images as fit, whatever their sizes. A frame that is on the GPU already is read where it lies. */
#include "device/gpu.h"
#include "vision/preprocess.h"

#include <string.h>

#ifdef CI_WITH_CUDA

/* One larger image goes alone. */
enum { MOST_STAGED_BYTES = 64 << 20, MOST_STAGED_IMAGES = 4096 };

static int64_t extent(const ci_pass *pass) { return pass->end - pass->begin; }

/* Padding a batch with its last image is then nearly free. */
static bool repeats(const ci_image_batch *batch, int first, int i) {
    return i > first && batch->images[i] == batch->images[i - 1];
}

static int64_t staged_bytes(const ci_resampling *resampling) {
    const int64_t pixels = extent(&resampling->passes[0]) * extent(&resampling->passes[1]);
    return resampling->frame.first[0] ? 0 : pixels * resampling->channels;
}

/* Copies the window that the passes read to staged[at], as it is stored, and points them there. */
static void stage_pixels(ci_resampling *resampling, const cinfer_image *image, bool transposed, const ci_mirror *staged,
                         int64_t at) {
    const int along_rows = (transposed ? 0 : 1) ^ resampling->first_axis;
    ci_pass *columns = &resampling->passes[along_rows], *rows = &resampling->passes[1 - along_rows];
    const int64_t row_bytes = extent(columns) * image->channels;
    const int64_t lowest_column = (columns->step < 0 ? columns->end - 1 : columns->begin) * columns->step;
    for (int64_t row = rows->begin; row < rows->end; row++)
        memcpy((uint8_t *)staged->pinned.data + at + (row - rows->begin) * row_bytes,
               image->pixels + resampling->origin + row * rows->step + lowest_column, (size_t)row_bytes);
    rows->step = row_bytes;
    resampling->origin = at - rows->begin * row_bytes - lowest_column;
    for (int c = 0; c < 3; c++)
        resampling->frame.first[c] = (const uint8_t *)staged->on_gpu.data + (image->channels == 3 ? c : 0);
}

/* An offset in a frame whose channels are all spaced alike. */
static int64_t in_bytes(const ci_frame *frame, int64_t offset) {
    return offset / CI_MAX_IMAGE_SIDE * frame->strides[0] + offset % CI_MAX_IMAGE_SIDE * frame->steps[0];
}

static void count_in_bytes(ci_resampling *resampling) {
    resampling->origin = in_bytes(&resampling->frame, resampling->origin);
    for (int i = 0; i < 2; i++)
        resampling->passes[i].step = in_bytes(&resampling->frame, resampling->passes[i].step);
}

/* The net's stream follows the default stream anyway. A mark there would make it wait for every other net too. */
static cinfer_status follow_streams(ci_context *context, ci_image_buffers *buffers, const ci_image_batch *batch) {
    enum { LEGACY_STREAM = 1 };
    const void *followed = NULL;
    for (int64_t i = 0; i < batch->tensor.shape.dims[0]; i++) {
        const cinfer_image *image = batch->images[i];
        if (!ci_image_on_gpu(image) || (uintptr_t)image->stream <= LEGACY_STREAM || image->stream == followed)
            continue;
        CI_TRY(ci_gpu_mark(&buffers->mark, image->stream));
        CI_TRY(ci_gpu_follow(context->stream, buffers->mark));
        followed = image->stream;
    }
    return CINFER_OK;
}

/* Images that share a launch. */
typedef struct {
    int first, end;
    int64_t pixel_bytes, entries;
} group;

static group group_from(const ci_image_batch *batch, int first) {
    group g = {first, first};
    for (; g.end < batch->tensor.shape.dims[0] && g.end - first < MOST_STAGED_IMAGES; g.end++) {
        if (repeats(batch, first, g.end))
            continue;
        const ci_placement *placement = &batch->placements[g.end];
        const ci_resampling next = ci_resampling_of(batch->recipe, batch->images[g.end], placement);
        const bool shares_tables = g.end > first && !memcmp(placement, placement - 1, sizeof *placement);
        const int64_t pixel_bytes = g.pixel_bytes + staged_bytes(&next);
        const int64_t entries = g.entries + (shares_tables ? 0 : ci_resampling_entries(&next));
        if (g.end > first && pixel_bytes + entries * (int64_t)sizeof(int32_t) > MOST_STAGED_BYTES)
            break;
        g.pixel_bytes = pixel_bytes, g.entries = entries;
    }
    return g;
}

/* The staged buffer holds the recipe, then the resamplings, then the pixels. */
static cinfer_status run_group(ci_context *context, ci_image_buffers *buffers, const ci_image_batch *batch, group g) {
    const int64_t resamplings_at = ci_round_up(sizeof(ci_recipe), _Alignof(ci_resampling)), count = g.end - g.first;
    int64_t at = resamplings_at + count * (int64_t)sizeof(ci_resampling);
    CI_TRY(ci_mirror_reserve(buffers->device, &buffers->staged, (size_t)(at + g.pixel_bytes)));
    CI_TRY(ci_tables_make_room(buffers->device, &buffers->tables, g.entries));

    uint8_t *pinned = buffers->staged.pinned.data, *on_gpu = buffers->staged.on_gpu.data;
    memcpy(pinned, batch->recipe, sizeof(ci_recipe));
    ci_resampling *resampling = (ci_resampling *)(pinned + resamplings_at);
    for (int i = g.first; i < g.end; i++, resampling++) {
        if (repeats(batch, g.first, i)) {
            *resampling = resampling[-1];
            continue;
        }
        const cinfer_image *image = batch->images[i];
        *resampling = ci_resampling_of(batch->recipe, image, &batch->placements[i]);
        ci_tables_find(&buffers->tables, batch->recipe, &batch->placements[i], resampling);
        const int64_t bytes = staged_bytes(resampling);
        if (!ci_image_on_gpu(image))
            stage_pixels(resampling, image, ci_image_view_of(image, batch->recipe->exif).transposed, &buffers->staged,
                         at);
        else if (!image->frame.is_yuv)
            count_in_bytes(resampling);
        at += bytes;
    }

    ci_preprocess_params params = {(const ci_recipe *)on_gpu, (const ci_resampling *)(on_gpu + resamplings_at),
                                   buffers->tables.memory.on_gpu.data, batch->tensor, batch->recipe->antialias};
    params.tensor.shape.dims[0] = count;
    params.tensor.data =
        (char *)batch->tensor.data + g.first * batch->tensor.strides[0] * (int64_t)ci_dtype_size(batch->tensor.dtype);
    CI_TRY(ci_tables_send(&buffers->tables, context->stream));
    CI_TRY(ci_gpu_copy(on_gpu, pinned, (size_t)at, context->stream));
    return ci_preprocess_launch(context, &params);
}

cinfer_status ci_preprocess_gpu(ci_context *context, ci_image_buffers *buffers, const ci_image_batch *batch) {
    CI_TRY(follow_streams(context, buffers, batch));
    for (group g = {0}; g.end < batch->tensor.shape.dims[0];) {
        g = group_from(batch, g.end);
        if (g.first)
            CI_TRY(ci_gpu_wait(context->stream)); /* for the group before, whose buffers this one takes */
        CI_TRY(run_group(context, buffers, batch, g));
    }
    return CINFER_OK;
}

#endif
