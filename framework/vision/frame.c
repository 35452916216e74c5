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

static const uint8_t *row_of(const cinfer_frame *frame, int plane, int y) {
    return (const uint8_t *)frame->planes[plane] + (size_t)y * frame->strides[plane];
}

/* Checks the frame, and fills in the planes and strides that it leaves out. */
static cinfer_status complete(cinfer_frame *frame) {
    if ((unsigned)frame->format >= (unsigned)CI_COUNT(layouts))
        return ci_fail(CINFER_ERROR_ARGUMENT, "%d is not a pixel format", (int)frame->format);
    if ((unsigned)frame->yuv > CINFER_BT709_FULL || frame->orientation < 0 || frame->orientation > 8)
        return ci_fail(CINFER_ERROR_ARGUMENT, "the frame has an unknown kind of YUV, or an orientation outside 0 to 8");
    CI_TRY(ci_image_check_size(frame->width, frame->height, CINFER_ERROR_ARGUMENT));
    const int planes = layouts[frame->format].planes, paired = planes == 2 ? 2 : 1;
    for (int plane = 0; plane < planes; plane++) {
        const size_t row =
            (size_t)(plane ? (frame->width + 1) / 2 * paired : frame->width * layouts[frame->format].bytes);
        size_t *stride = &frame->strides[plane];
        *stride = *stride ? *stride : plane ? (frame->strides[0] + 1) / 2 * (size_t)paired : row;
        if (*stride < row)
            return ci_fail(CINFER_ERROR_ARGUMENT, "a stride of %zu bytes is shorter than a row of %zu", *stride, row);
        if (plane && !frame->planes[plane])
            frame->planes[plane] = row_of(frame, plane - 1, plane == 1 ? frame->height : (frame->height + 1) / 2);
    }
    return CINFER_OK;
}

static void copy_row(const cinfer_frame *frame, int y, uint8_t *to) {
    const int bytes = layouts[frame->format].bytes, red = layouts[frame->format].red, width = frame->width;
    const uint8_t *from = row_of(frame, 0, y);
    if (bytes != 4 && !red)
        memcpy(to, from, (size_t)width * (size_t)bytes);
    else
        for (int x = 0; x < width; x++, from += bytes, to += 3)
            to[0] = from[red], to[1] = from[1], to[2] = from[2 - red];
}

/* ---------------------------------------------------------------- YUV */

enum { FRACTION_BITS = 16 };

typedef struct {
    int black, y, v_red, u_green, v_green, u_blue;
} yuv_weights;

static int fixed(double weight) { return (int)lrint(weight * (1 << FRACTION_BITS)); }

static yuv_weights weights_of(cinfer_yuv yuv) {
    const bool hd = yuv == CINFER_BT709 || yuv == CINFER_BT709_FULL, full = yuv >= CINFER_BT601_FULL;
    const double red = hd ? 0.2126 : 0.299, blue = hd ? 0.0722 : 0.114, green = 1 - red - blue; /* their shares of Y */
    const double chroma = full ? 1 : 255.0 / 224, v = 2 * (1 - red) * chroma, u = 2 * (1 - blue) * chroma;
    return (yuv_weights){
        full ? 0 : 16, fixed(full ? 1 : 255.0 / 219), fixed(v), fixed(-u * blue / green), fixed(-v * red / green),
        fixed(u)};
}

static uint8_t level_of(int sum) { return (uint8_t)ci_min(ci_max(sum, 0) >> FRACTION_BITS, 255); }

/* As in OpenCV, four pixels take their U and V as they are. */
static void convert_row(const cinfer_frame *frame, yuv_weights w, int y, uint8_t *to) {
    const int step = frame->format == CINFER_PIXELS_NV12 ? 2 : 1, width = frame->width;
    const uint8_t *luma = row_of(frame, 0, y), *us = row_of(frame, 1, y / 2);
    const uint8_t *vs = step == 2 ? us + 1 : row_of(frame, 2, y / 2);
    for (int x = 0; x < width; x++, to += 3) {
        const int u = us[x / 2 * step] - 128, v = vs[x / 2 * step] - 128;
        const int gray = (int)ci_max(luma[x] - w.black, 0) * w.y + (1 << (FRACTION_BITS - 1));
        to[0] = level_of(gray + v * w.v_red);
        to[1] = level_of(gray + u * w.u_green + v * w.v_green);
        to[2] = level_of(gray + u * w.u_blue);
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
    CI_TRY(ci_image_allocate(&made));
    const yuv_weights weights = weights_of(whole.yuv);
    for (int y = 0; y < whole.height; y++) {
        uint8_t *to = made.pixels + (size_t)y * (size_t)whole.width * (size_t)made.channels;
        if (layouts[whole.format].planes > 1)
            convert_row(&whole, weights, y, to);
        else
            copy_row(&whole, y, to);
    }
    return ci_image_hand_over(CINFER_OK, made, image);
}

cinfer_status cinfer_image_from_pixels(const void *pixels, cinfer_pixel_format format, int width, int height,
                                       size_t stride, cinfer_image **image) {
    return cinfer_image_from_frame(&(cinfer_frame){format, width, height, {pixels}, {stride}}, image);
}
