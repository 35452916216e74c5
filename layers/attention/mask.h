/* The two forms of mask that kernels read faster than through strides: a constant, and a sum of two broadcasts. */
#pragma once

#include "attention/attention.h"

CI_C_BEGIN

/* Is the node's mask a constant that differs between queries and between keys? */
bool ci_mask_is_packable(const ci_node *node);

/* Packs such a mask as tiles of 16 queries by 16 keys, in which each lane's 8 elements are adjacent and in the order of
 * its scores. Keys are filled up to a multiple of 32 with -inf. `packed->row` leads to the next 16 queries. */
cinfer_status ci_pack_mask(ci_step *step, ci_heads *packed);

/* Keys that form a grid, as an image's pixels do, may have a mask of the form
 *
 *     reshape(by_row[..., height, 1] + by_column[..., 1, width]) */
typedef struct {
    const ci_node *sum, *by_row, *by_column;
    int height, width;
} ci_mask_terms;

/* Covers that sum, if the height and the width add up to at most `most`. Otherwise `sum` is NULL. */
ci_mask_terms ci_cover_mask_terms(ci_step *step, int most);

/* A term's stride along an axis of the sum. */
int64_t ci_term_stride(const ci_node *sum, const ci_node *term, int axis);

CI_C_END
