/* Pooling's attributes, and its windows at one input size. */
#pragma once

#include "common/common.h"

CI_C_BEGIN

typedef enum { CI_POOL_MAX, CI_POOL_AVERAGE } ci_pool_mode;
typedef enum { CI_POOL_SAME_NONE, CI_POOL_SAME_UPPER, CI_POOL_SAME_LOWER } ci_pool_same;

/* As the user wrote them: `kernel`, `stride` and `output_size` are 0 where absent. */
typedef struct {
    ci_pool_mode mode;
    int kernel[2], stride[2], padding[4], dilation[2], output_size[2];
    bool ceil_mode, count_padding;
    ci_pool_same same;
} ci_pool2d;

/* The windows along the height or the width. `after` is the stated padding, which the last window passes under
 * `ceil_mode`. An output size that divides the input's becomes a kernel and a stride; any other is `adaptive`. */
typedef struct {
    int in, out, kernel, stride, dilation, before, after;
    bool adaptive, count_padding;
} ci_window;

/* `axis` is 0 for the height and 1 for the width. */
ci_window ci_pool2d_window(const ci_node *node, int axis);
/* Is there one window, which holds just the whole image? */
bool ci_pool2d_is_global(const ci_node *node);

CI_C_END

/* A window's positions inside the image, `dilation` apart, and its factor of an average's divisor. */
typedef struct {
    int first, count, divisor;
} ci_taps;

/* How many taps lie in the first `length` positions of a window. */
CI_INLINE int ci_window_reach(const ci_window *w, int length) {
    const int taps = length <= 0 ? 0 : w->dilation == 1 ? length : (length + w->dilation - 1) / w->dilation;
    return taps < w->kernel ? taps : w->kernel;
}

CI_INLINE ci_taps ci_window_taps(const ci_window *w, int out) {
    ci_taps taps;
    if (w->adaptive) {
        taps.first = (int)((int64_t)out * w->in / w->out);
        taps.count = taps.divisor = (int)ci_ceil_div((int64_t)(out + 1) * w->in, w->out) - taps.first;
    } else {
        const int start = out * w->stride - w->before, skipped = ci_window_reach(w, -start);
        taps.first = start + skipped * w->dilation;
        taps.count = ci_window_reach(w, w->in - start) - skipped;
        taps.divisor = w->count_padding ? ci_window_reach(w, w->in + w->after - start) : taps.count;
    }
    return taps;
}
