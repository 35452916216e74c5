/* Sifting: of a large output, a GPU sends the host only what its findings are made of. For a detector, those are the
 * candidates that suppression leaves; for masks, the places where a column of pixels changes.
 *
 * One kernel marks items with a bit each. Another collects each row's marked items, in order, into a list of words. If
 * a list overflows, or the output is amiss, all of the output comes back instead. So the findings and the errors are
 * always those of the CPU's code. */
#pragma once

#include "vision/detector.h"
#include "vision/preprocess.h"

CI_C_BEGIN

/* A row is an image, or an object. */
typedef struct {
    int rows;
    int mark_words, room, near_room; /* of each row. The last two are even */
    uint32_t *marks;
    int32_t *items;   /* the numbers of the marked bits, with `room` for each row */
    int32_t *near;    /* on the host, where a short list goes straight away */
    int32_t *far;     /* on the GPU, for the others */
    int32_t *lengths; /* on the host. One that is above `room` spoils the sifting */
    int32_t *spoiled; /* on the host. So does this, once it is 1 */
} ci_lists;

/* Set `net` and `results`, whose first output is on the GPU, and zero the rest. */
typedef struct {
    cinfer_net *net;
    cinfer_results *results;
    ci_image_buffers *buffers;
    ci_lists lists; /* without rows, if nothing is launched */
} ci_sifter;

/* Is the first output, or the second, of a kind that may be worth sifting? */
bool ci_may_sift(const cinfer_results *results, int output);
/* Enqueues the kernels behind the net's run. */
cinfer_status ci_sift_start(void *sifter);
/* After a wait: sets the results' `sifted`, unless all of the first output is needed. */
cinfer_status ci_sift_finish(ci_sifter *sifter);
/* Then, if the second output is on the GPU too: sets each row's `masks`, unless all of that output is needed. */
cinfer_status ci_sift_objects(ci_sifter *sifter);

/* ---------------------------------------------------------------- what the tasks share */

cinfer_status ci_lists_start(ci_sifter *sifter, int rows, int mark_words, int room);
/* After a wait: copies each list to the results' pool, and says whether all are whole. */
cinfer_status ci_lists_fetch(ci_sifter *sifter, ci_sifted *sifted, bool *whole);

typedef struct {
    int size[2];
    int64_t first_blend; /* those of the rows, and then those of the columns */
} ci_image_blends;

/* How each image's pixels read a grid. */
typedef struct {
    const ci_image_blends *images;
    const ci_blend *blends;
} ci_enlarging;

/* Enqueues one copy of `more`, to the start of the sifting mirror, and of the blends. */
cinfer_status ci_send_blends(ci_sifter *sifter, const ci_grid *grid, ci_enlarge enlarge, const void *more,
                             size_t more_bytes, ci_enlarging *enlarging);

/* ---------------------------------------------------------------- the kernels' arguments */

/* Pointers into an output are the first image's, and the next one's lie `row_values` further on. */

/* An item is a candidate, and its words are its values. */
typedef struct {
    ci_lists out;
    int64_t row_values;
    ci_detector detector;
    int value_count;
    bool suppresses;
} ci_boxes_params;

/* An item is a pixel that starts a column, or differs from the one above. Its words are its place and its class. */
typedef struct {
    ci_lists out;
    int64_t row_values;
    ci_grid grid;
    ci_ranking ranking;
    ci_enlarging enlarging;
    int32_t *cell_classes;
} ci_classes_params;

typedef struct {
    int image, candidate;
    ci_cutout cutout;
} ci_object;

/* An item is a pixel where a column enters or leaves an object's mask. Its word is its place. */
typedef struct {
    ci_lists out;
    int64_t row_values;
    ci_grid prototypes;
    ci_enlarging enlarging;
    const ci_object *objects;
    const float *coefficients; /* of each object */
} ci_masks_params;

cinfer_status ci_boxes_launch(ci_context *context, const ci_boxes_params *params);
cinfer_status ci_classes_launch(ci_context *context, const ci_classes_params *params);
cinfer_status ci_masks_launch(ci_context *context, const ci_masks_params *params);
/* Spoils the lists unless the prototypes of that many images are finite. */
cinfer_status ci_prototypes_check_launch(ci_context *context, const ci_masks_params *params, int images);

CI_C_END

/* A word marks a strip of 32 pixels, and each column starts a new word. */
CI_INLINE int ci_strips_down(int height) { return (height + 31) / 32; }
/* A mask may end just below its cutout. */
CI_INLINE int ci_cutout_strips_down(const ci_cutout *cutout) {
    return ci_strips_down(cutout->rows.end - cutout->rows.first + 1);
}
CI_INLINE int ci_cutout_strips(const ci_cutout *cutout) {
    return ci_cutout_strips_down(cutout) * (cutout->columns.end - cutout->columns.first);
}
