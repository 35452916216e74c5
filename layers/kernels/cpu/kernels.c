#include "kernels/cpu/kernels.h"
#include "core/threads.h"

enum { CACHE_LINE = 64, WORTH_A_HAND_OFF = 200000 };

extern const ci_kernels ci_portable_kernels, ci_avx2_kernels, ci_avx512_kernels;

/* A step's variant is an index here. */
static const ci_kernels *const instruction_sets[] = {
    &ci_portable_kernels,
#ifdef __x86_64__
    &ci_avx2_kernels,
    &ci_avx512_kernels,
#endif
};

void ci_offer_kernels(ci_step *step, double memory_share, double arithmetic_share,
                      int64_t (*scratch_floats)(const ci_step *step)) {
    double slowdown = 1;
    for (step->variant = CI_COUNT(instruction_sets) - 1; step->variant >= 0; step->variant--) {
        if (!ci_kernels_of(step)->usable())
            continue;
        if (scratch_floats)
            step->scratch_bytes = (size_t)(ci_round_up(scratch_floats(step) * (int64_t)sizeof(float), CACHE_LINE) *
                                           ci_threads_count(step->context->threads));
        ci_offer(step, step->variant, slowdown * ci_roofline(step, memory_share, arithmetic_share));
        slowdown *= 1.5;
    }
}

const ci_kernels *ci_kernels_of(const ci_step *step) { return instruction_sets[step->variant]; }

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
