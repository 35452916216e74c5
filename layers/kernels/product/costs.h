/* Estimates of the general product kernels' times, in microseconds. Each is a formula over an offer's work and some
 * fitted rates. tools/bench/fit.py compiles costs.c alone, and fits the rates to the times in a tuning cache. */
#pragma once

#ifdef __cplusplus
extern "C" {
#endif

/* The places in step->work. Times in it come from the device's own rates, so that one fit serves other GPUs. */
enum {
    CI_WORK_BLOCKS,    /* tiles, or blocks, over the number of multiprocessors */
    CI_WORK_RESIDENT,  /* blocks that a multiprocessor holds at once */
    CI_WORK_STEPS,     /* that a block takes one after the other */
    CI_WORK_STAGES,    /* of its ring */
    CI_WORK_MATH,      /* microseconds for one step's arithmetic, at the peak */
    CI_WORK_LOADS,     /* microseconds for one step's operands, at 64 bytes a clock */
    CI_WORK_RESULTS,   /* microseconds for a tile's results, at one a clock */
    CI_WORK_MEMORY,    /* microseconds for the whole step's traffic with memory or L2 */
    CI_WORK_COSTLY,    /* 1 if the activation is more than a clamp */
    CI_WORK_SPLITS,    /* blocks that share a sum */
    CI_WORK_OWN,       /* each formula says what this is */
    CI_WORK_OTHER_TIME /* microseconds in the step's other kernels */
};

typedef struct {
    const char *name;
    double value;
} ci_rate;

typedef struct {
    const char *implementation;
    double (*estimate)(const double *work, const ci_rate *rates);
    const ci_rate *rates; /* ends in a zeroed entry */
} ci_cost_model;

extern const ci_cost_model ci_mma_cost, ci_narrow_cost, ci_throughput_cost, ci_latency_cost;

static inline double ci_estimate(const ci_cost_model *model, const double *work) {
    return model->estimate(work, model->rates) + work[CI_WORK_OTHER_TIME];
}

#ifdef __cplusplus
}
#endif
