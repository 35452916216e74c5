/* Tensors: a logical shape in PyTorch's order, with strides over a buffer. */
#pragma once

#include "core/dtype.h"

CI_C_BEGIN

#define CI_MAX_RANK CINFER_MAX_RANK
#define CI_MAX_ELEMENTS ((int64_t)1 << 40)

typedef struct {
    int rank;
    int64_t dims[CI_MAX_RANK];
} ci_shape;

/* Elements between those that the strides reach hold anything, NaN included, and may belong to another tensor. A
 * kernel may load them but never lets them into a result, and never writes them. */
typedef struct {
    ci_dtype dtype;
    ci_shape shape;
    int64_t strides[CI_MAX_RANK]; /* in elements, never negative; 0 repeats an element */
    void *data;
    float quantum; /* of a quantised type: the value of an element that is 1 */
} ci_tensor;

int64_t ci_shape_count(const ci_shape *shape);
bool ci_shape_equal(const ci_shape *a, const ci_shape *b);
/* Checks and copies the rank and shape that the caller wrote. */
cinfer_status ci_shape_from_user(const cinfer_tensor *tensor, ci_shape *shape);

/* "[2, 3, 4]", for messages: ci_shape_text(&shape).text lives to the end of the statement. */
typedef struct {
    char text[24 * CI_MAX_RANK];
} ci_text;
ci_text ci_shape_text(const ci_shape *shape);

/* An order lists the axes from the outermost in memory to the innermost. */
typedef struct {
    int axes[CI_MAX_RANK];
} ci_order;
ci_order ci_order_row_major(int rank);
ci_order ci_order_channels_last(int rank);
ci_order ci_order_of(const ci_tensor *tensor);

/* Sets dense strides in that order, with the innermost axis padded to a multiple of `multiple` elements. */
void ci_tensor_pack(ci_tensor *tensor, ci_order order, int multiple);
/* Elements from the first to just past the last. */
int64_t ci_tensor_span(const ci_tensor *tensor);
/* The offset of the element whose row-major number is `index`. */
int64_t ci_tensor_offset(const ci_tensor *tensor, int64_t index);
/* Walked in `order`, is the tensor evenly spaced rows of `columns` adjacent elements? Gives their spacing, or 0. */
int64_t ci_tensor_pitch(const ci_tensor *tensor, ci_order order, int64_t columns);

CI_C_END
