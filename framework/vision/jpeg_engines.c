#include "vision/jpeg_engines.h"

#include "device/gpu.h"
#include "runtime/net.h"
#include "vendor/nvjpeg.h"

#include <stdlib.h>
#include <string.h>

/* ---------------------------------------------------------------- sizes */

enum { ALIGNMENT = 256, PADDED_SIDE = 64 };

static size_t padded(int side, int halved) { return (size_t)ci_round_up((side + halved) >> halved, PADDED_SIDE); }

static size_t pitch_of(const cinfer_image *image, int plane) {
    return padded(image->width, plane && image->jpeg.halved[1]);
}

static size_t plane_bytes(const cinfer_image *image, int plane) {
    return pitch_of(image, plane) * padded(image->height, plane && image->jpeg.halved[0]);
}

/* A grey image's one plane is its frame too. */
size_t ci_jpeg_gpu_bytes(const cinfer_image *image) {
    return image->channels == 1 ? plane_bytes(image, 0) : (1 + 3) * plane_bytes(image, 0) + 2 * plane_bytes(image, 1);
}

#ifdef CI_WITH_CUDA

typedef struct {
    ci_context context;
    void *state, *parsed;
    int ready_for;    /* the batch size that the state is set to, or 0 */
    ci_buffer pinned; /* the kernel's table, then the files */
    ci_buffer memory; /* on the GPU: that table, then each image's planes and frame */

    cinfer_image *images[CI_MOST_JPEGS];
    const uint8_t *files[CI_MOST_JPEGS];
    size_t sizes[CI_MOST_JPEGS];
    ci_nvjpeg_image planes[CI_MOST_JPEGS];
} decoder;

struct ci_jpeg_engines {
    ci_device device;
    void *handle;
    int seats;
    decoder decoders[];
};

/* ---------------------------------------------------------------- life */

/* Preallocating makes nvJPEG keep its buffers. Without it, files of mixed sizes are several times slower. */
static cinfer_status open_decoder(const ci_jpeg_engines *engines, decoder *d) {
    enum { USUAL_BATCH = 64, USUAL_SIDE = 640 };
    void *handle = engines->handle;
    d->context.device = engines->device;
    CI_TRY(ci_gpu_stream_create(false, &d->context.stream));
    CI_TRY(CI_NVJPEG_CALL(nvjpegJpegStreamCreate, handle, &d->parsed));
    CI_TRY(CI_NVJPEG_CALL(nvjpegJpegStateCreate, handle, &d->state));
    CI_TRY(CI_NVJPEG_CALL(nvjpegDecodeBatchedInitialize, handle, d->state, USUAL_BATCH, 1, CI_NVJPEG_OUTPUT_YUV));
    d->ready_for = USUAL_BATCH;
    return CI_NVJPEG_CALL(nvjpegDecodeBatchedPreAllocate, handle, d->state, USUAL_BATCH, USUAL_SIDE, USUAL_SIDE,
                          CI_NVJPEG_CSS_444, CI_NVJPEG_OUTPUT_YUV);
}

static cinfer_status open_all(ci_jpeg_engines *engines, int ready) {
    int previous;
    CI_TRY(ci_gpu_enter(&engines->device, &previous));
    cinfer_status status = ci_nvjpeg_open(&engines->handle);
    for (int seat = 0; status == CINFER_OK && seat < ready; seat++)
        status = open_decoder(engines, &engines->decoders[seat]);
    ci_gpu_leave(previous);
    return status;
}

cinfer_status ci_jpeg_engines_open(const ci_device *device, int seats, int ready, ci_jpeg_engines **engines) {
    *engines = NULL;
    if (device->index < 0)
        return ci_fail(CINFER_ERROR_UNSUPPORTED, "the net is on the CPU");
    if (!ci_jpeg_is_turbo())
        return ci_fail(CINFER_ERROR_UNSUPPORTED, "this build has no libjpeg-turbo 2.1 or later to agree with");
    ci_jpeg_engines *made = calloc(1, sizeof *made + (size_t)seats * sizeof(decoder));
    if (!made)
        return ci_no_memory();
    made->device = *device;
    made->seats = seats;
    const cinfer_status status = open_all(made, ready);
    if (status == CINFER_OK)
        *engines = made;
    else
        ci_jpeg_engines_free(made);
    return status;
}

static void close_decoder(decoder *d) {
    if (!d->context.stream)
        return;
    ci_gpu_wait(d->context.stream);
    if (d->state)
        ci_nvjpeg.nvjpegJpegStateDestroy(d->state);
    if (d->parsed)
        ci_nvjpeg.nvjpegJpegStreamDestroy(d->parsed);
    ci_gpu_free_pinned(d->pinned.data);
    ci_buffer_free(&d->context.device, &d->memory);
    ci_gpu_stream_free(d->context.stream);
    memset(d, 0, sizeof *d);
}

void ci_jpeg_engines_free(ci_jpeg_engines *engines) {
    int previous;
    if (engines && engines->handle && ci_gpu_enter(&engines->device, &previous) == CINFER_OK) {
        for (int seat = 0; seat < engines->seats; seat++)
            close_decoder(&engines->decoders[seat]);
        ci_nvjpeg.nvjpegDestroy(engines->handle);
        ci_gpu_leave(previous);
    }
    free(engines);
}

/* ---------------------------------------------------------------- decoding */

static size_t aligned(size_t bytes) { return (size_t)ci_round_up((int64_t)bytes, ALIGNMENT); }

/* One refusal would fail the whole batch. */
static bool accepts(void *handle, const decoder *d, ci_bytes file) {
    int refused = 1;
    return !ci_nvjpeg.nvjpegJpegStreamParseHeader(handle, file.data, file.size, d->parsed) &&
           !ci_nvjpeg.nvjpegDecodeBatchedSupported(handle, d->parsed, &refused) && !refused;
}

/* Allocating is slow, so the buffers grow with room to spare. */
static cinfer_status reserve(decoder *d, int count, size_t table_bytes) {
    size_t on_host = table_bytes, on_gpu = table_bytes;
    for (int i = 0; i < count; i++) {
        on_host += aligned(d->images[i]->jpeg.file.size);
        on_gpu += ci_jpeg_gpu_bytes(d->images[i]);
    }
    if (on_host > d->pinned.bytes) {
        ci_gpu_free_pinned(d->pinned.data);
        d->pinned = (ci_buffer){0};
        CI_TRY(ci_gpu_alloc_pinned(on_host + on_host / 2, &d->pinned.data));
        d->pinned.bytes = on_host + on_host / 2;
    }
    return on_gpu > d->memory.bytes ? ci_buffer_reserve(&d->context.device, &d->memory, on_gpu + on_gpu / 8)
                                    : CINFER_OK;
}

/* Puts the image's planes at `memory`, and its frame after them. */
static ci_nvjpeg_image place(cinfer_image *image, uint8_t *memory) {
    ci_nvjpeg_image planes = {0};
    for (int c = 0; c < image->channels; memory += plane_bytes(image, c++)) {
        planes.channel[c] = memory;
        planes.pitch[c] = pitch_of(image, c);
    }
    for (int c = 0; c < 3; c++) {
        image->frame.first[c] = image->channels == 1 ? planes.channel[0] : memory + c;
        image->frame.strides[c] = image->channels * (int64_t)planes.pitch[0];
        image->frame.steps[c] = image->channels;
    }
    return planes;
}

static ci_jpeg_planes table_entry(const cinfer_image *image, const ci_nvjpeg_image *planes) {
    return (ci_jpeg_planes){.planes = {planes->channel[0], planes->channel[1], planes->channel[2]},
                            .rgb = (uint8_t *)image->frame.first[0],
                            .width = image->width,
                            .height = image->height,
                            .luma_pitch = (int)planes->pitch[0],
                            .chroma_pitch = (int)planes->pitch[1],
                            .halved = {image->jpeg.halved[0], image->jpeg.halved[1]}};
}

/* Initialising also resets a state whose batch failed. */
static cinfer_status make_planes(void *handle, decoder *d, int count) {
    const bool is_ready = d->ready_for == count;
    d->ready_for = 0;
    if (!is_ready)
        CI_TRY(CI_NVJPEG_CALL(nvjpegDecodeBatchedInitialize, handle, d->state, count, 1, CI_NVJPEG_OUTPUT_YUV));
    CI_TRY(CI_NVJPEG_CALL(nvjpegDecodeBatched, handle, d->state, d->files, d->sizes, d->planes, d->context.stream));
    d->ready_for = count;
    return CINFER_OK;
}

static cinfer_status decode(void *handle, decoder *d, int count) {
    const size_t table_bytes = aligned((size_t)count * sizeof(ci_jpeg_planes));
    CI_TRY(ci_gpu_wait(d->context.stream)); /* it is idle, unless the last batch was given up */
    CI_TRY(reserve(d, count, table_bytes));

    ci_jpeg_planes *table = d->pinned.data;
    uint8_t *file = (uint8_t *)d->pinned.data + table_bytes, *memory = (uint8_t *)d->memory.data + table_bytes;
    int colored = 0;
    int64_t pixels = 0;
    for (int i = 0; i < count; i++) {
        cinfer_image *image = d->images[i];
        d->sizes[i] = image->jpeg.file.size;
        d->files[i] = memcpy(file, image->jpeg.file.data, d->sizes[i]);
        d->planes[i] = place(image, memory);
        image->stream = d->context.stream;
        file += aligned(d->sizes[i]);
        memory += ci_jpeg_gpu_bytes(image);
        if (image->channels == 3) {
            table[colored++] = table_entry(image, &d->planes[i]);
            pixels += (int64_t)image->width * image->height;
        }
    }

    CI_TRY(ci_gpu_copy(d->memory.data, table, table_bytes, d->context.stream));
    CI_TRY(make_planes(handle, d, count));
    return colored ? ci_jpeg_color_launch(&d->context, d->memory.data, colored, pixels) : CINFER_OK;
}

void ci_jpeg_engines_decode(ci_jpeg_engines *engines, int seat, cinfer_image *const *images, int count) {
    decoder *d = &engines->decoders[seat];
    int previous, accepted = 0;
    if (ci_gpu_enter(&engines->device, &previous) != CINFER_OK)
        return;
    if (!d->context.stream && open_decoder(engines, d) != CINFER_OK)
        close_decoder(d);
    for (int i = 0; d->context.stream && i < count; i++)
        if (accepts(engines->handle, d, images[i]->jpeg.file))
            d->images[accepted++] = images[i];
    if (accepted && decode(engines->handle, d, accepted) != CINFER_OK)
        for (int i = 0; i < accepted; i++)
            d->images[i]->frame = (ci_frame){0};
    ci_gpu_leave(previous);
}

#else

#pragma GCC diagnostic ignored "-Wunused-parameter"

cinfer_status ci_jpeg_engines_open(const ci_device *device, int seats, int ready, ci_jpeg_engines **engines) {
    *engines = NULL;
    return ci_fail(CINFER_ERROR_UNSUPPORTED, "the net is on the CPU");
}
void ci_jpeg_engines_free(ci_jpeg_engines *engines) {}
void ci_jpeg_engines_decode(ci_jpeg_engines *engines, int seat, cinfer_image *const *images, int count) {}

#endif
