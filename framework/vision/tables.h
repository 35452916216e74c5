/* The filter tables of one recipe, kept on a GPU. A table depends only on how one axis is placed, so a video's frames,
 * and most photos, find theirs there. */
#pragma once

#include "runtime/net.h"
#include "vision/resample.h"

CI_C_BEGIN

enum { CI_TABLE_SET_BITS = 8, CI_TABLE_WAYS = 4 };

typedef struct {
    ci_fit fit;
    int64_t first; /* entry */
} ci_known_table;

/* Zeroed, it is empty. */
typedef struct {
    ci_mirror memory;
    int64_t written, sent;                                       /* entries */
    ci_known_table known[1 << CI_TABLE_SET_BITS][CI_TABLE_WAYS]; /* by hash, the latest used first */
} ci_tables;

/* Makes room for that many new entries, if need be by forgetting all tables. No work may be using them. */
cinfer_status ci_tables_make_room(const ci_device *device, ci_tables *tables, int64_t entries);
/* Points both passes at their tables, and writes those that are new. The two that it found last are never new. */
void ci_tables_find(ci_tables *tables, const ci_recipe *recipe, const ci_placement *placement,
                    ci_resampling *resampling);
/* Enqueues a copy of the new ones. */
cinfer_status ci_tables_send(ci_tables *tables, void *stream);

CI_C_END
