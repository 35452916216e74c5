/* The tuning cache: measured times by key, in a text file for each GPU, driver and build. A file that
 * can't be read or written only costs time. */
#pragma once

#include "plan/plan.h"

#include <stdio.h>

typedef struct {
    struct ci_timing *entries;
    size_t count, capacity;
    FILE *file;
} ci_timings;

cinfer_status ci_timings_open(ci_timings *timings, const ci_device *device, bool writes);
/* Finds the latest time for the key. */
bool ci_timings_find(const ci_timings *timings, uint64_t key, double *microseconds);
/* The step's name and estimate go on the line too, for people who read the file. */
cinfer_status ci_timings_add(ci_timings *timings, uint64_t key, double microseconds, const ci_step *step);
void ci_timings_close(ci_timings *timings);

/* Offers that are alike in all but their weights share a key. */
uint64_t ci_timing_key(const ci_step *step);

/* The second stage of tuning, once each offer has been timed alone. Without a timer it only recalls what it found. */
cinfer_status ci_refine_chain(ci_plan *plan, ci_timings *timings, ci_chain_timer time_chain, void *argument);
