/* A net's worker threads, for layers on the CPU and for packing weights. */
#pragma once

#include "core/base.h"

CI_C_BEGIN

typedef struct ci_threads ci_threads;

/* `count` includes the caller; 0 is one for each core that the process may use. */
cinfer_status ci_threads_create(int count, ci_threads **threads);
void ci_threads_free(ci_threads *threads);
int ci_threads_count(const ci_threads *threads);

/* Calls task(argument, item, thread) for each item below `items`, and waits. `thread` is below ci_threads_count. */
void ci_parallel(ci_threads *threads, int64_t items, void (*task)(void *argument, int64_t item, int thread),
                 void *argument);

CI_C_END
