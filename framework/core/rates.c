/* A GPU's rates, from NVIDIA's figures for each architecture. */
#include "core/context.h"

#include <math.h>
#include <string.h>

/* The shares of the peaks that an H100 sustains, where long runs are held back by power. */
#define MEMORY_SHARE 0.895
#define CLOCK_SHARE 0.74
#define H100_CLOCKS (1980 * CLOCK_SHARE)
#define MOST_MMA_FLOPS 3200 /* that mma.sync reaches in a clock at that share */

/* Operations a clock on one multiprocessor, with sums in fp32. A row holds up to the next. */
static const struct {
    int capability;
    double matrix, plain;
} architectures[] = {{75, 1024, 128}, {80, 2048, 128}, {86, 1024, 256},  {87, 2048, 256},
                     {89, 1024, 256}, {90, 4096, 256}, {100, 2048, 256}, {120, 1024, 256}};

void ci_derive_rates(ci_device *device, double megahertz, double bytes_a_microsecond) {
    int row = CI_COUNT(architectures) - 1;
    while (row && architectures[row].capability > device->capability)
        row--;
    const double clocks = megahertz * CLOCK_SHARE, all = clocks * device->multiprocessors;
    /* GeForce cards sum in fp32 at half the rate. */
    const double peak = architectures[row].matrix * (strstr(device->name, "GeForce") ? 0.5 : 1);
    const double mma = all * fmin(peak, MOST_MMA_FLOPS), matrix = device->hopper ? all * peak : mma;
    const double plain = all * architectures[row].plain;
    device->rates = (ci_rates){.clocks = clocks,
                               .bytes = bytes_a_microsecond * MEMORY_SHARE,
                               .flops = {[CI_PRECISION_UNSET] = plain,
                                         [CI_FP32] = plain,
                                         [CI_TF32] = device->arch >= 80 ? matrix / 2 : plain,
                                         [CI_FP16] = matrix,
                                         [CI_BFP16] = device->arch >= 80 ? matrix : plain,
                                         [CI_INT8] = 2 * matrix,
                                         [CI_FP8] = 2 * matrix},
                               .mma_flops = mma};
}

double ci_clock_slowness(const ci_device *device) { return H100_CLOCKS / device->rates.clocks; }

double ci_mma_slowness(const ci_device *device) {
    return H100_CLOCKS * MOST_MMA_FLOPS * device->multiprocessors / device->rates.mma_flops;
}
