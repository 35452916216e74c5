/* A walk visits the same positions of several strided tensors, with as few axes as their strides allow. */
#pragma once

#include "common/common.h"

CI_C_BEGIN

#define CI_MAX_WALKED 4
#define CI_ALL_AXES (~0u)

/* Axis 0 is the one that lies innermost in the first tensor. There is always one, if only of size 1. */
typedef struct {
    int rank;
    int64_t count; /* of positions */
    int64_t dims[CI_MAX_RANK];
    int64_t strides[CI_MAX_RANK][CI_MAX_WALKED];
} ci_walk;

/* Walks a set of the first tensor's axes. The others broadcast to its shape; one that is NULL has strides of 0. */
ci_walk ci_walk_of(const ci_tensor *const tensors[CI_MAX_WALKED], unsigned axes);

/* Positions that follow each other along axis 0, and where the first lies in each tensor. */
typedef struct {
    int64_t count;
    int64_t offsets[CI_MAX_WALKED];
} ci_run;

/* The run that starts at a position and has at most `most` elements. */
ci_run ci_walk_run(const ci_walk *walk, int64_t position, int64_t most);

/* Splits the walk into runs of at most `most` positions and visits them on the net's threads. `work` is roughly how
 * many elements a position stands for. */
void ci_walk_in_parallel(const ci_step *step, const ci_walk *walk, int64_t most, int64_t work,
                         void (*visit)(const void *argument, const ci_run *run), const void *argument);

CI_C_END
