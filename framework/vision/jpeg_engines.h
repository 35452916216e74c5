/* Decoding batches of plain JPEGs on a GPU. Its hardware makes libjpeg's planes, and a kernel libjpeg's pixels of them.
 */
#pragma once

#include "core/context.h"
#include "vision/image.h"

CI_C_BEGIN

enum { CI_MOST_JPEGS = 1024 }; /* in one call */

typedef struct ci_jpeg_engines ci_jpeg_engines;

/* As many threads as it has seats can decode at once. Opening is slow, and so is each seat: the first `ready` open
 * now, and the others when they are first used. */
cinfer_status ci_jpeg_engines_open(const ci_device *device, int seats, int ready, ci_jpeg_engines **engines);
void ci_jpeg_engines_free(ci_jpeg_engines *engines);

/* Gives each deferred image a frame, which lasts until the seat's next call, and a stream that is writing it. One that
 * the hardware refuses gets none, and if the batch fails neither do the others. */
void ci_jpeg_engines_decode(ci_jpeg_engines *engines, int seat, cinfer_image *const *images, int count);
/* The GPU memory that this takes for one of them. */
size_t ci_jpeg_gpu_bytes(const cinfer_image *image);

/* An image for the kernel. Every row is padded to a multiple of four pixels, and aligned likewise. */
typedef struct {
    const uint8_t *planes[3];
    uint8_t *rgb;
    int width, height;
    int luma_pitch, chroma_pitch; /* that of `rgb` is three times the first */
    int halved[2];
} ci_jpeg_planes;

/* `images` is on the GPU, and `pixels` counts those of them all. */
cinfer_status ci_jpeg_color_launch(ci_context *context, const ci_jpeg_planes *images, int count, int64_t pixels);

CI_C_END
