/* Sifting: of a large output, a GPU sends the host only what its findings are made of. For a detector, those are the
 * candidates that may pass the threshold; for a segmenter, the places where a column of pixels changes its class.
 *
 * A thread looks at one item, and may append a record to its image's list: the item's number, the count of words that
 * follow, and those words. The host puts the words in the items' order. If a list overflows, or the output is amiss,
 * all of the output comes back instead. So the findings and the errors are always those of the CPU's code. */
#pragma once

#include "runtime/net.h"
#include "vision/detector.h"

CI_C_BEGIN

/* Is it of a kind that may be worth sifting? */
bool ci_may_sift(const ci_output *output);
/* For results whose first output is on the net's GPU: sets `sifted`, unless all of it is needed. Call it
 * between ci_net_enter and ci_net_leave. */
cinfer_status ci_sift(cinfer_net *net, cinfer_results *results);

/* ---------------------------------------------------------------- the kernels' arguments */

enum { CI_RECORD_HEADER = 2, CI_STRIP_PIXELS = 32 };

typedef struct {
    int rows;
    int64_t row_values; /* between the images' parts of the output */
    int room;           /* words of each image's list */
    int32_t *lists;
    int32_t *lengths; /* one that is above `room` spoils the sifting */
} ci_lists;

/* An item is a candidate, and its words are its values. The fields are the first image's. */
typedef struct {
    ci_lists out;
    ci_sieve sieve;
    ci_field values;
    int candidates, value_count;
} ci_candidates_params;

typedef struct {
    int size[2];
    int first_blend; /* those of the rows, and then those of the columns */
} ci_image_blends;

/* An item is a strip of a column, and its words are pairs of a pixel's place and the class that begins there. */
typedef struct {
    ci_lists out;
    ci_grid grid;
    ci_ranking ranking;
    int32_t *cell_classes;
    const ci_image_blends *images;
    const ci_blend *blends;
    int most_strips;
} ci_classes_params;

cinfer_status ci_candidates_launch(ci_context *context, const ci_candidates_params *params);
cinfer_status ci_classes_launch(ci_context *context, const ci_classes_params *params);

CI_C_END

CI_INLINE int ci_strips_of(const int size[2]) { return (int)ci_ceil_div(size[0], CI_STRIP_PIXELS) * size[1]; }
