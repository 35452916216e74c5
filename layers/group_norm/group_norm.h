/* The step between a group norm's two reductions and its last pass: from the statistics of each channel of each image
 * to the scale and shift that normalise it. */
#pragma once

#include "common/common.h"

CI_C_BEGIN

/* Each array has a row of `pitch` floats for each image. */
typedef struct {
    int64_t batch, channels, group_size, pitch;
    float pixels, eps;
    const float *weight, *bias; /* either may be NULL */
    float *means, *squares;     /* the sum of squares is taken about the channel's own mean */
    float *scales, *shifts;
} ci_group_statistics;

cinfer_status ci_group_scales_on_gpu(ci_step *step, const ci_group_statistics *s);

CI_C_END

/* Sets the scale and shift of `count` channels of one group. */
CI_INLINE void ci_group_scales(const ci_group_statistics *s, int64_t image, int64_t channel, int64_t count) {
    const int64_t row = image * s->pitch, first = row + channel / s->group_size * s->group_size;
    float mean = 0, variance = 0;
    for (int64_t i = first; i < first + s->group_size; i++)
        mean += s->means[i] - s->means[first];
    mean = s->means[first] + mean / (float)s->group_size;
    for (int64_t i = first; i < first + s->group_size; i++)
        variance += s->squares[i] / s->pixels + (s->means[i] - mean) * (s->means[i] - mean);
    const float scale = 1 / sqrtf(variance / (float)s->group_size + s->eps);
    for (int64_t c = channel; c < channel + count; c++) {
        s->scales[row + c] = s->weight ? s->weight[c] * scale : scale;
        s->shifts[row + c] = (s->bias ? s->bias[c] : 0) - mean * s->scales[row + c];
    }
}
