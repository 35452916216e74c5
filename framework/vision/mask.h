/* Masks in run-length form. A pixel's place counts down the columns: x * height + y. */
#pragma once

#include "vision/results.h"

CI_C_BEGIN

/* A mask in the making. A zeroed one is empty. */
typedef struct {
    uint32_t *at; /* from malloc */
    int count, room;
    int64_t end, pixels;
} ci_runs;

/* Adds the pixels from `first` up to `end`, which come after all earlier ones. */
cinfer_status ci_runs_add(ci_runs *runs, int64_t first, int64_t end);
/* Makes a mask of them in `pool`, and leaves them empty. */
cinfer_status ci_runs_finish(ci_runs *runs, const ci_placement *placement, ci_pool *pool, const cinfer_mask **mask);

/* Calls `visit` for each piece of a column inside the mask: `count` pixels, from number `pixel` in row order down. */
void ci_mask_visit(const cinfer_mask *mask, void (*visit)(void *user, int64_t pixel, int count, int width), void *user);

/* Do the output's findings have masks? */
bool ci_has_masks(const ci_output *output);

CI_C_END
