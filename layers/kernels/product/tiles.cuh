// What the kernels that cut a product into tiles share on the host.
#pragma once

#include "kernels/parts/swizzle.h"
#include "kernels/product/costs.h"
#include "kernels/product/impls.h"
#include "kernels/product/output.cuh"

#include <math.h>

// Microseconds that a step's memory traffic takes at this share of the peak, or less if it stays in L2.
static inline double memory_time(const ci_step *step, double share) {
    constexpr double USABLE_L2 = 0.38, L2_OVER_MEMORY = 1.6;
    const ci_device &device = step->context->device;
    const double bytes = ci_step_bytes(step);
    return bytes / (device.rates.bytes * (bytes < USABLE_L2 * device.l2_bytes ? L2_OVER_MEMORY : share));
}

// Microseconds that these bytes take at 64 a clock.
static inline double transfer_time(const ci_step *step, double bytes) {
    return bytes / 64 / step->context->device.rates.clocks;
}

// Fills in the parts of step->work that follow from a tile of m pixels by n channels, on units of this rate.
static inline double *describe_tile(ci_step *step, const ci_product &p, int m, int n, double flops) {
    const ci_device &device = step->context->device;
    double *work = (double *)memset(step->work, 0, sizeof step->work);
    work[CI_WORK_MATH] =
        2.0 * m * n * CI_ROW_BYTES / ci_dtype_size(ci_product_weight_type(&p)) / (flops / device.multiprocessors);
    work[CI_WORK_LOADS] = transfer_time(step, (m + n) * CI_ROW_BYTES);
    work[CI_WORK_RESULTS] = m * n / device.rates.clocks;
    work[CI_WORK_MEMORY] = memory_time(step, 1);
    work[CI_WORK_COSTLY] = p.activation.function > CI_CLIP;
    return work;
}
