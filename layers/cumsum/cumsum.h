#pragma once

#include "common/element.h"
#include "common/walk.h"

CI_C_BEGIN

typedef struct {
    ci_elements output, input;
    int64_t size, output_stride, input_stride;
} ci_running_sum;

cinfer_status ci_cumsum_on_gpu(ci_step *step, const ci_running_sum *job, const ci_walk *lines);

CI_C_END

/* `to` and `from` are where the line starts. */
CI_INLINE void ci_sum_line(const ci_running_sum *job, int64_t to, int64_t from) {
    uint64_t whole = 0;
    double real = 0;
    for (int64_t i = 0; i < job->size; i++, to += job->output_stride, from += job->input_stride)
        if (ci_is_whole(job->output.dtype))
            ci_store_whole(job->output, to, (int64_t)(whole += (uint64_t)ci_load_whole(job->input, from)));
        else
            ci_store_float(job->output, to, (float)(real += ci_load_float(job->input, from)));
}
