/* Stands in for nvJPEG's hardware backend on the emulated GPU, with libjpeg's raw planes. Like the real one it passes
 * files that are stored as RGB, and one bad file fails its batch and leaves the state in need of a reset.
 *
 * It refuses a file whose comment is "refuse", and fails on one whose comment is "fail". With STAND_IN_NO_HARDWARE in
 * the environment, the GPU has no decoder, and with STAND_IN_SLOW it takes three seconds to open. */
#include "vendor/nvjpeg.h"

#include <setjmp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <jpeglib.h>

#define DECLARE(name, ...) int name(__VA_ARGS__);
CI_NVJPEG_FUNCTIONS(DECLARE)

enum { INVALID_PARAMETER = 2, BAD_JPEG = 3 };

/* Each object is one number: a state's batch size, or whether a parsed file is refused. */
static int create(void **object) { return (*object = calloc(1, sizeof(int))) ? 0 : INVALID_PARAMETER; }
static int destroy(void *object) { return free(object), 0; }

/* ---------------------------------------------------------------- libjpeg */

static void on_error(j_common_ptr jpeg) { longjmp(*(jmp_buf *)jpeg->client_data, 1); }

static void on_message(j_common_ptr jpeg, int level) {
    if (level < 0)
        on_error(jpeg);
}

static bool says(j_decompress_ptr jpeg, const char *text) {
    const jpeg_saved_marker_ptr comment = jpeg->marker_list;
    return comment && comment->data_length == strlen(text) && memcmp(comment->data, text, strlen(text)) == 0;
}

/* It writes nothing beyond a plane's own size. */
static void read_planes(j_decompress_ptr jpeg, const ci_nvjpeg_image *image) {
    jpeg->raw_data_out = TRUE;
    jpeg_start_decompress(jpeg);
    JSAMPARRAY bands[3];
    for (int c = 0; c < jpeg->num_components; c++)
        bands[c] = jpeg->mem->alloc_sarray((j_common_ptr)jpeg, JPOOL_IMAGE, jpeg->image_width + 32, 2 * DCTSIZE);
    for (size_t band = 0; jpeg->output_scanline < jpeg->output_height; band++) {
        jpeg_read_raw_data(jpeg, bands, jpeg->max_v_samp_factor * DCTSIZE);
        for (int c = 0; c < jpeg->num_components; c++) {
            const jpeg_component_info *plane = &jpeg->comp_info[c];
            const size_t rows = (size_t)plane->v_samp_factor * DCTSIZE;
            for (size_t y = band * rows; y < (band + 1) * rows && y < plane->downsampled_height; y++)
                memcpy(image->channel[c] + y * image->pitch[c], bands[c][y % rows], plane->downsampled_width);
        }
    }
}

static bool read_or_escape(j_decompress_ptr jpeg, const uint8_t *file, size_t size, const ci_nvjpeg_image *image) {
    if (setjmp(*(jmp_buf *)jpeg->client_data))
        return false;
    jpeg_create_decompress(jpeg);
    jpeg_mem_src(jpeg, file, size);
    jpeg_save_markers(jpeg, JPEG_COM, 16);
    jpeg_read_header(jpeg, TRUE);
    if (jpeg->progressive_mode || jpeg->num_components > 3 || jpeg->max_h_samp_factor > 2 ||
        jpeg->max_v_samp_factor > 2 || says(jpeg, "refuse") || (image && says(jpeg, "fail")))
        return false;
    if (image)
        read_planes(jpeg, image);
    return true;
}

/* Without an image, it reads only the header. */
static bool read_file(const uint8_t *file, size_t size, const ci_nvjpeg_image *image) {
    jmp_buf escape;
    struct jpeg_error_mgr errors;
    struct jpeg_decompress_struct jpeg = {.err = jpeg_std_error(&errors), .client_data = &escape};
    errors.error_exit = on_error;
    errors.emit_message = on_message;
    const bool succeeded = read_or_escape(&jpeg, file, size, image);
    jpeg_destroy_decompress(&jpeg);
    return succeeded;
}

/* ---------------------------------------------------------------- the calls */

#pragma GCC diagnostic ignored "-Wunused-parameter"

int nvjpegCreateEx(int backend, void *device_allocator, void *pinned_allocator, unsigned flags, void **handle) {
    sleep(getenv("STAND_IN_SLOW") ? 3 : 0);
    return getenv("STAND_IN_NO_HARDWARE") ? CI_NVJPEG_STATUS_ARCH_MISMATCH : create(handle);
}
int nvjpegDestroy(void *handle) { return destroy(handle); }
int nvjpegJpegStateCreate(void *handle, void **state) { return create(state); }
int nvjpegJpegStateDestroy(void *state) { return destroy(state); }
int nvjpegJpegStreamCreate(void *handle, void **parsed) { return create(parsed); }
int nvjpegJpegStreamDestroy(void *parsed) { return destroy(parsed); }

int nvjpegJpegStreamParseHeader(void *handle, const uint8_t *file, size_t size, void *parsed) {
    *(int *)parsed = !read_file(file, size, NULL);
    return 0;
}

int nvjpegDecodeBatchedSupported(void *handle, void *parsed, int *refused) {
    *refused = *(int *)parsed;
    return 0;
}

int nvjpegDecodeBatchedInitialize(void *handle, void *state, int count, int threads, int format) {
    *(int *)state = count;
    return count > 0 && format == CI_NVJPEG_OUTPUT_YUV ? 0 : INVALID_PARAMETER;
}

int nvjpegDecodeBatchedPreAllocate(void *handle, void *state, int count, int width, int height, int sampling,
                                   int format) {
    return 0;
}

int nvjpegDecodeBatched(void *handle, void *state, const uint8_t *const *files, const size_t *sizes,
                        ci_nvjpeg_image *images, void *stream) {
    int *count = state;
    for (int i = 0; i < *count; i++)
        if (!read_file(files[i], sizes[i], &images[i]))
            *count = 0;
    return *count ? 0 : BAD_JPEG;
}
