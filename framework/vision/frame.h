/* Reading a frame's pixels where they lie. The CPU and the GPU share this arithmetic. */
#pragma once

#include "core/base.h"

/* With CI_YUV_BITS bits of fraction. */
typedef struct {
    int black, y, v_red, u_green, v_green, u_blue;
} ci_yuv_weights;

#define CI_YUV_BITS 16

/* Where the red, green and blue samples are, or the Y, U and V. */
typedef struct {
    const uint8_t *first[3];
    int64_t strides[3]; /* bytes from row to row */
    int steps[3];       /* and from sample to sample */
    bool is_yuv;
    ci_yuv_weights weights;
} ci_frame;

CI_INLINE const uint8_t *ci_frame_sample(const ci_frame *frame, int channel, int y, int x) {
    const int halved = frame->is_yuv && channel;
    return frame->first[channel] + (y >> halved) * frame->strides[channel] + (x >> halved) * frame->steps[channel];
}

CI_INLINE uint8_t ci_yuv_level(int sum) {
    return (uint8_t)(sum < 0 ? 0 : sum >> CI_YUV_BITS > 255 ? 255 : sum >> CI_YUV_BITS);
}

/* As in OpenCV, four pixels take their U and V as they are. */
CI_INLINE void ci_frame_pixel(const ci_frame *frame, int y, int x, uint8_t rgb[3]) {
    const uint8_t a = *ci_frame_sample(frame, 0, y, x), b = *ci_frame_sample(frame, 1, y, x);
    const uint8_t c = *ci_frame_sample(frame, 2, y, x);
    if (!frame->is_yuv) {
        rgb[0] = a, rgb[1] = b, rgb[2] = c;
        return;
    }
    const ci_yuv_weights w = frame->weights;
    const int gray = (a > w.black ? a - w.black : 0) * w.y + (1 << (CI_YUV_BITS - 1)), u = b - 128, v = c - 128;
    rgb[0] = ci_yuv_level(gray + v * w.v_red);
    rgb[1] = ci_yuv_level(gray + u * w.u_green + v * w.v_green);
    rgb[2] = ci_yuv_level(gray + u * w.u_blue);
}
