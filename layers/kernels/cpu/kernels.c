#include "kernels/cpu/kernels.h"
#include "core/threads.h"

#include <stdio.h>
#include <string.h>

enum { CACHE_LINE = 64, WORTH_A_HAND_OFF = 200000 };

extern const ci_kernels ci_portable_kernels, ci_avx2_kernels, ci_avx512_kernels;

/* The fastest first. A step's variant is named after one. */
static const struct {
    const char *name;
    const ci_kernels *kernels;
} instruction_sets[] = {
#ifdef __x86_64__
    {"avx512", &ci_avx512_kernels},
    {"avx2", &ci_avx2_kernels},
#endif
    {"portable", &ci_portable_kernels},
};

void ci_offer_kernels(ci_step *step, double memory_share, double arithmetic_share,
                      int64_t (*scratch_floats)(const ci_step *step)) {
    double slowdown = 1;
    for (int i = 0; i < CI_COUNT(instruction_sets); i++) {
        snprintf(step->variant.name, sizeof step->variant.name, "%s", instruction_sets[i].name);
        if (!ci_kernels_of(step)->usable())
            continue;
        if (scratch_floats)
            step->scratch_bytes = (size_t)(ci_round_up(scratch_floats(step) * (int64_t)sizeof(float), CACHE_LINE) *
                                           ci_threads_count(step->context->threads));
        ci_offer_variant(step, slowdown * ci_roofline(step, memory_share, arithmetic_share), "%s",
                         instruction_sets[i].name);
        slowdown *= 1.5;
    }
}

const ci_kernels *ci_kernels_of(const ci_step *step) {
    int i = 0;
    while (i + 1 < CI_COUNT(instruction_sets) && strcmp(instruction_sets[i].name, step->variant.name) != 0)
        i++;
    return instruction_sets[i].kernels;
}

void *ci_thread_scratch(const ci_step *step, int thread) {
    return (char *)step->scratch + step->scratch_bytes / (size_t)ci_threads_count(step->context->threads) * thread;
}

void ci_spread(const ci_step *step, double work, int64_t items, void (*task)(void *argument, int64_t item, int thread),
               void *argument) {
    if (work >= WORTH_A_HAND_OFF)
        ci_parallel(step->context->threads, items, task, argument);
    else
        for (int64_t item = 0; item < items; item++)
            task(argument, item, 0);
}
