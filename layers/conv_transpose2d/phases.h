/* An ungrouped transposed convolution as an ordinary one. Output pixels a whole number of strides apart form a phase,
 * and use the same taps. So it is a product of stride 1 that has a small filter for each phase and channel, in that
 * order, and each of whose pixels is a cell of stride x stride pixels of the output. */
#pragma once

#include "kernels/product/product.h"

CI_C_BEGIN

typedef struct {
    int cell_h, cell_w;
    int top, left;     /* the rows and columns of the first cells that lie outside the output */
    int height, width; /* of the output */
    int channels;      /* filters in a phase: the output's channels, padded to a multiple of 4 */
} ci_phases;

/* For a step on a GPU whose node is a conv_transpose2d: covers a batch norm and an activation after it, and describes
 * the product. False if it has groups or is too large. */
bool ci_phases_match(ci_step *step, ci_product *product, ci_phases *phases);

/* These stand in for ci_product_visit_filters and ci_product_shift. */
cinfer_status ci_phases_visit_filters(const ci_product *product, int multiple, ci_filter_visit visit, void *argument);
cinfer_status ci_phases_shift(ci_step *step, const ci_product *product, const float **shift);

CI_C_END
