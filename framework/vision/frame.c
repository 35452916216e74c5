/* Images from pixels in memory. */
#include "vision/image.h"

#include <math.h>
#include <string.h>

static const struct {
    int bytes, red; /* of a pixel in the first plane, and where its red is */
    int planes;
} layouts[] = {[CINFER_PIXELS_RGB] = {3, 0, 1},  [CINFER_PIXELS_BGR] = {3, 2, 1},  [CINFER_PIXELS_RGBA] = {4, 0, 1},
               [CINFER_PIXELS_BGRA] = {4, 2, 1}, [CINFER_PIXELS_GRAY] = {1, 0, 1}, [CINFER_PIXELS_NV12] = {1, 0, 2},
               [CINFER_PIXELS_I420] = {1, 0, 3}};

/* Checks the frame, and fills in the planes and strides that it leaves out. */
static cinfer_status complete(cinfer_frame *frame) {
    if ((unsigned)frame->format >= (unsigned)CI_COUNT(layouts))
        return ci_fail(CINFER_ERROR_ARGUMENT, "%d is not a pixel format", (int)frame->format);
    if ((unsigned)frame->yuv > CINFER_BT709_FULL || frame->orientation < 0 || frame->orientation > 8)
        return ci_fail(CINFER_ERROR_ARGUMENT, "the frame has an unknown kind of YUV, or an orientation outside 0 to 8");
    if ((unsigned)frame->memory > CINFER_DEVICE)
        return ci_fail(CINFER_ERROR_ARGUMENT, "the frame's memory is neither the host's nor the device's");
    CI_TRY(ci_image_check_size(frame->width, frame->height, CINFER_ERROR_ARGUMENT));
    const int planes = layouts[frame->format].planes, paired = planes == 2 ? 2 : 1;
    for (int plane = 0; plane < planes; plane++) {
        const size_t row =
            (size_t)(plane ? (frame->width + 1) / 2 * paired : frame->width * layouts[frame->format].bytes);
        size_t *stride = &frame->strides[plane];
        *stride = *stride ? *stride : plane ? (frame->strides[0] + 1) / 2 * (size_t)paired : row;
        if (*stride < row)
            return ci_fail(CINFER_ERROR_ARGUMENT, "a stride of %zu bytes is shorter than a row of %zu", *stride, row);
        if (*stride > (size_t)1 << 40)
            return ci_fail(CINFER_ERROR_ARGUMENT, "a stride of %zu bytes is past the limit of 2^40", *stride);
        const size_t rows_before = (size_t)(plane == 1 ? frame->height : (frame->height + 1) / 2);
        if (plane && !frame->planes[plane])
            frame->planes[plane] = (const uint8_t *)frame->planes[plane - 1] + rows_before * frame->strides[plane - 1];
    }
    return CINFER_OK;
}

static int fixed(double weight) { return (int)lrint(weight * (1 << CI_YUV_BITS)); }

static ci_yuv_weights weights_of(cinfer_yuv yuv) {
    const bool hd = yuv == CINFER_BT709 || yuv == CINFER_BT709_FULL, full = yuv >= CINFER_BT601_FULL;
    const double red = hd ? 0.2126 : 0.299, blue = hd ? 0.0722 : 0.114, green = 1 - red - blue; /* their shares of Y */
    const double chroma = full ? 1 : 255.0 / 224, v = 2 * (1 - red) * chroma, u = 2 * (1 - blue) * chroma;
    return (ci_yuv_weights){
        full ? 0 : 16, fixed(full ? 1 : 255.0 / 219), fixed(v), fixed(-u * blue / green), fixed(-v * red / green),
        fixed(u)};
}

static ci_frame samples_of(const cinfer_frame *frame) {
    const int planes = layouts[frame->format].planes, bytes = layouts[frame->format].bytes;
    ci_frame found = {.is_yuv = planes > 1, .weights = weights_of(frame->yuv)};
    for (int c = 0; c < 3; c++) {
        const int plane = (int)ci_min(c, planes - 1);
        const int place = bytes == 1 ? plane && c > plane : layouts[frame->format].red ? 2 - c : c;
        found.first[c] = (const uint8_t *)frame->planes[plane] + place;
        found.strides[c] = (int64_t)frame->strides[plane];
        found.steps[c] = plane && planes == 2 ? 2 : bytes;
    }
    return found;
}

static void copy_pixels(const cinfer_frame *given, const cinfer_image *image) {
    const ci_frame frame = samples_of(given);
    const int width = image->width;
    const size_t row = (size_t)width * (size_t)image->channels;
    for (int y = 0; y < image->height; y++) {
        uint8_t *to = image->pixels + (size_t)y * row;
        if (given->format == CINFER_PIXELS_RGB || given->format == CINFER_PIXELS_GRAY)
            memcpy(to, ci_frame_sample(&frame, 0, y, 0), row);
        else
            for (int x = 0; x < width; x++, to += 3)
                ci_frame_pixel(&frame, y, x, to);
    }
}

/* ---------------------------------------------------------------- the calls */

cinfer_status cinfer_image_from_frame(const cinfer_frame *frame, cinfer_image **image) {
    if (image)
        *image = NULL;
    if (!frame || !frame->planes[0] || !image)
        return ci_fail(CINFER_ERROR_ARGUMENT, "the pixels or the image is null");
    cinfer_frame whole = *frame;
    CI_TRY(complete(&whole));
    cinfer_image made = {whole.width, whole.height, whole.format == CINFER_PIXELS_GRAY ? 1 : 3,
                         whole.orientation ? whole.orientation : 1};
    if (whole.memory == CINFER_DEVICE) {
        made.frame = samples_of(&whole);
        made.stream = whole.stream;
    } else {
        CI_TRY(ci_image_allocate(&made));
        copy_pixels(&whole, &made);
    }
    return ci_image_hand_over(CINFER_OK, made, image);
}

cinfer_status cinfer_image_from_pixels(const void *pixels, cinfer_pixel_format format, int width, int height,
                                       size_t stride, cinfer_image **image) {
    return cinfer_image_from_frame(&(cinfer_frame){format, width, height, {pixels}, {stride}}, image);
}
