// One kernel's share of a reduction: all of it, the totals of each line's parts, or the result from those totals.
#pragma once

#include "common/walk.cuh"
#include "kernels/reduce/reduce.h"

struct ReductionPass {
    ci_reducer function;
    bool from_terms, to_result; // else from the totals of parts, or to them
    float count;                // of elements in a whole line
    int64_t parts, part_stride;
    const void *input;
    const float *centre;
    void *output;
    ci_dtype output_type;

    // Stores this block's part of a line.
    __device__ void store(int64_t offset, float value) const {
        store_as(output_type, output, offset + blockIdx.y * part_stride, value);
    }
};

// The fast path, for sums and maxima over the pixels of a channels-last tensor. False if it can't serve.
bool reduce_pixels(ci_step *step, const ReductionPass &pass, const ci_reduction &job, cinfer_status *status);
