/* Pre-processing on a GPU. The pixels that the recipe reads, and their tables, are packed into pinned memory; one copy
 * and one launch then serve as many images as fit, whatever their sizes. A frame that is on the GPU already is read
 * where it lies. */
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
    const int64_t pixels = extent(&resampling->passes[0]) * extent(&resampling->passes[1]) * resampling->channels;
    const int64_t tables = ci_resampling_entries(resampling) * (int64_t)sizeof(int32_t);
    return tables + (resampling->frame.first[0] ? 0 : ci_round_up(pixels, sizeof(int32_t)));
}

/* Copies the window that the passes read to staged[at], as it is stored, and points them there. */
static void stage_pixels(ci_resampling *resampling, const cinfer_image *image, bool transposed, uint8_t *staged,
                         int64_t at) {
    const int along_rows = (transposed ? 0 : 1) ^ resampling->first_axis;
    ci_pass *columns = &resampling->passes[along_rows], *rows = &resampling->passes[1 - along_rows];
    const int64_t row_bytes = extent(columns) * image->channels;
    const int64_t lowest_column = (columns->step < 0 ? columns->end - 1 : columns->begin) * columns->step;
    for (int64_t row = rows->begin; row < rows->end; row++)
        memcpy(staged + at + (row - rows->begin) * row_bytes,
               image->pixels + resampling->origin + row * rows->step + lowest_column, (size_t)row_bytes);
    rows->step = row_bytes;
    resampling->origin = at - rows->begin * row_bytes - lowest_column;
}

/* Pinning is slow, so the buffers grow with room to spare. */
static cinfer_status reserve(ci_image_buffers *buffers, size_t bytes) {
    if (bytes > buffers->pinned.bytes) {
        const size_t roomy = bytes + bytes / 4;
        if (buffers->pinned.data)
            ci_gpu_free_pinned(buffers->pinned.data);
        buffers->pinned = (ci_buffer){0};
        CI_TRY(ci_gpu_alloc_pinned(roomy, &buffers->pinned.data));
        buffers->pinned.bytes = roomy;
    }
    return ci_buffer_reserve(buffers->device, &buffers->staged, buffers->pinned.bytes);
}

/* The buffer holds the recipe, then the resamplings, then each image's tables and pixels. */
static cinfer_status run_group(ci_context *context, ci_image_buffers *buffers, const ci_image_batch *batch, int first,
                               int count, int64_t image_bytes) {
    const int64_t resamplings_at = ci_round_up(sizeof(ci_recipe), _Alignof(ci_resampling));
    int64_t at = resamplings_at + count * (int64_t)sizeof(ci_resampling);
    CI_TRY(reserve(buffers, (size_t)(at + image_bytes)));

    uint8_t *pinned = buffers->pinned.data;
    memcpy(pinned, batch->recipe, sizeof(ci_recipe));
    ci_resampling *resampling = (ci_resampling *)(pinned + resamplings_at);
    for (int i = first; i < first + count; i++, resampling++) {
        if (repeats(batch, first, i)) {
            *resampling = resampling[-1];
            continue;
        }
        const cinfer_image *image = batch->images[i];
        const int64_t entry = sizeof(int32_t);
        *resampling = ci_resampling_of(batch->recipe, image, &batch->placements[i]);
        ci_resampling_tabulate(resampling, batch->recipe, &batch->placements[i], buffers->pinned.data, at / entry);
        if (ci_image_on_gpu(image))
            CI_TRY(ci_gpu_follow(context->stream, image->stream, &buffers->mark));
        else
            stage_pixels(resampling, image, ci_image_view_of(image, batch->recipe->exif).transposed, pinned,
                         at + ci_resampling_entries(resampling) * entry);
        at += staged_bytes(resampling);
    }

    const uint8_t *staged = buffers->staged.data;
    ci_preprocess_params params = {buffers->staged.data, (const ci_resampling *)(staged + resamplings_at), staged,
                                   batch->tensor};
    params.tensor.shape.dims[0] = count;
    params.tensor.data =
        (char *)batch->tensor.data + first * batch->tensor.strides[0] * (int64_t)ci_dtype_size(batch->tensor.dtype);
    CI_TRY(ci_gpu_copy(buffers->staged.data, pinned, (size_t)at, context->stream));
    return ci_preprocess_launch(context, &params);
}

cinfer_status ci_preprocess_gpu(ci_context *context, ci_image_buffers *buffers, const ci_image_batch *batch) {
    const int total = (int)batch->tensor.shape.dims[0];
    for (int first = 0, end = 0; first < total; first = end) {
        int64_t bytes = 0;
        for (; end < total && end - first < MOST_STAGED_IMAGES; end++) {
            if (repeats(batch, first, end))
                continue;
            const ci_resampling next = ci_resampling_of(batch->recipe, batch->images[end], &batch->placements[end]);
            if (end > first && bytes + staged_bytes(&next) > MOST_STAGED_BYTES)
                break;
            bytes += staged_bytes(&next);
        }
        if (first)
            CI_TRY(ci_gpu_wait(context->stream)); /* for the group before, whose buffers this one takes */
        CI_TRY(run_group(context, buffers, batch, first, end - first, bytes));
    }
    return CINFER_OK;
}

#endif
