#include "costs.h"

#include <math.h>

#define RATE(name) rates[name].value
#define WORK(name) work[CI_WORK_##name]

/* Two times that mostly overlap. */
static double overlapped(double a, double b) { return sqrt(hypot(a * a, b * b)); }

/* ---------------------------------------------------------------- product_mma */

/* A multiprocessor is bound by its busiest unit, or by the waits of the blocks that it holds. Its own work is the
 * microseconds for which one step reads shared memory. */
static const ci_rate mma_rates[] = {
    {"start", 1.59},        {"math", 1.53},       {"loads", 1.16},
    {"shared", 0.342},      {"result", 0.135},    {"costly result", 0.00506},
    {"block wait", 0.0832}, {"step wait", 0.615}, {"alone", 0.512},
    {"memory", 1.15},       {"split", 3.65},      {0},
};

static double mma_estimate(const double *work, const ci_rate *rates) {
    enum { START, MATH, LOADS, SHARED, RESULT, COSTLY_RESULT, BLOCK_WAIT, STEP_WAIT, ALONE, MEMORY, SPLIT };
    const double blocks = ceil(WORK(BLOCKS)), rounds = ceil(blocks / WORK(RESIDENT));
    const double step = overlapped(WORK(MATH) * RATE(MATH), WORK(LOADS) * RATE(LOADS) + WORK(OWN) * RATE(SHARED) / 2);
    const double finish = WORK(RESULTS) * (RATE(RESULT) + WORK(COSTLY) * RATE(COSTLY_RESULT));
    const double busy = blocks * (WORK(STEPS) * step + finish);
    const double waits = rounds * (RATE(BLOCK_WAIT) + finish +
                                   WORK(STEPS) * (RATE(STEP_WAIT) / (WORK(STAGES) - 1) + step * RATE(ALONE)));
    return RATE(START) + overlapped(overlapped(busy, waits), WORK(MEMORY) * RATE(MEMORY)) +
           (WORK(SPLITS) > 1) * RATE(SPLIT);
}

const ci_cost_model ci_mma_cost = {"product_mma", mma_estimate, mma_rates};

/* ---------------------------------------------------------------- product_narrow */

/* As product_mma, but a block waits for each step. Its stages are the number of its warps, of which four can multiply
 * at once. */
static const ci_rate narrow_rates[] = {
    {"start", 2},
    {"math", 0.748},
    {"loads", 3.25},
    {"shared", 0.85},
    {"result", 0.12},
    {"costly result", 0.0263},
    {"block wait", 0.145},
    {"step wait", 0.311},
    {"alone", 0.886},
    {"memory", 1.6},
    {0},
};

static double narrow_estimate(const double *work, const ci_rate *rates) {
    enum { START, MATH, LOADS, SHARED, RESULT, COSTLY_RESULT, BLOCK_WAIT, STEP_WAIT, ALONE, MEMORY };
    const double blocks = ceil(WORK(BLOCKS)), rounds = ceil(blocks / WORK(RESIDENT));
    const double step = overlapped(WORK(MATH) * RATE(MATH), WORK(OWN) * RATE(SHARED)),
                 loads = WORK(LOADS) * RATE(LOADS);
    const double finish = WORK(RESULTS) * (RATE(RESULT) + WORK(COSTLY) * RATE(COSTLY_RESULT));
    const double busy = blocks * (WORK(STEPS) * (step + loads / 2) + finish);
    const double alone = (WORK(STEPS) * (step + loads) + finish) * fmax(4 / WORK(STAGES), 1) * RATE(ALONE);
    const double waits = rounds * (RATE(BLOCK_WAIT) + WORK(STEPS) * RATE(STEP_WAIT) + alone);
    return RATE(START) + overlapped(overlapped(busy, waits), WORK(MEMORY) * RATE(MEMORY));
}

const ci_cost_model ci_narrow_cost = {"product_narrow", narrow_estimate, narrow_rates};

/* ---------------------------------------------------------------- product_throughput */

/* A step takes as long as its wgmma or its loads from L2. The last epilogue has nothing to hide under. Its own work is
 * the number of slots. */
static const ci_rate throughput_rates[] = {
    {"start", 1.5},      {"math", 0.9},     {"loads", 0.916},          {"large tile", 1.04},
    {"few stages", 1.1}, {"result", 0.132}, {"costly result", 0.0465}, {"few slots", 1.25},
    {"tile", 0.45},      {"memory", 1.0},   {"one slot", 1.176},       {0},
};

static double throughput_estimate(const double *work, const ci_rate *rates) {
    enum { START, MATH, LOADS, LARGE_TILE, FEW_STAGES, RESULT, COSTLY_RESULT, FEW_SLOTS, TILE, MEMORY, ONE_SLOT };
    const double sum = WORK(STEPS) * fmax(WORK(MATH) * RATE(MATH), WORK(LOADS) * RATE(LOADS)) *
                       (WORK(MATH) > 1.05 * WORK(LOADS) ? RATE(LARGE_TILE) : 1) *
                       (WORK(STAGES) < 4 ? RATE(FEW_STAGES) : 1);
    const double finish =
        WORK(RESULTS) * (RATE(RESULT) + WORK(COSTLY) * RATE(COSTLY_RESULT)) * (WORK(OWN) < 4 ? RATE(FEW_SLOTS) : 1);
    const double busy = ceil(WORK(BLOCKS)) * fmax(sum + RATE(TILE), (sum + finish) / 2);
    const double memory =
        WORK(MEMORY) * RATE(MEMORY) * (WORK(OWN) < 2 ? RATE(ONE_SLOT) : 1) / fmin(2 * WORK(BLOCKS), 1);
    return RATE(START) + finish + overlapped(busy, memory);
}

const ci_cost_model ci_throughput_cost = {"product_throughput", throughput_estimate, throughput_rates};

/* ---------------------------------------------------------------- product_latency */

/* Its loads leave out the weights that come before the wait. Its own work is 1 if it finds a layer norm's moments. */
static const ci_rate latency_rates[] = {
    {"start", 1.55},
    {"math", 0.975},
    {"loads", 0.832},
    {"norm", 0.03},
    {"result", 0.0787},
    {"split result", 0.279},
    {"split", 0.2},
    {"alone", 0.45},
    {"round", 2.0},
    {"memory", 1.33},
    {0},
};

static double latency_estimate(const double *work, const ci_rate *rates) {
    enum { START, MATH, LOADS, NORM, RESULT, SPLIT_RESULT, SPLIT, ALONE, ROUND, MEMORY };
    const double waves = ceil(WORK(BLOCKS));
    const double step = fmax(WORK(MATH) * RATE(MATH), WORK(LOADS) * RATE(LOADS)) + WORK(OWN) * RATE(NORM);
    const double finish = WORK(RESULTS) * (WORK(SPLITS) > 1 ? RATE(SPLIT_RESULT) : RATE(RESULT));
    const double busy = waves * (WORK(STEPS) * step + finish) + (WORK(SPLITS) > 1) * RATE(SPLIT) +
                        (WORK(RESIDENT) < 2) * RATE(ALONE) + RATE(ROUND) * (ceil(waves / WORK(RESIDENT)) - 1);
    return RATE(START) + fmax(busy, WORK(MEMORY) * RATE(MEMORY));
}

const ci_cost_model ci_latency_cost = {"product_latency", latency_estimate, latency_rates};
