/* Tensor maps, which tell Hopper's copy engine how a tensor lies in memory. */
#pragma once

#include "core/dtype.h"

#include <cuda.h>

CI_C_BEGIN

/* Arrays run from the innermost axis outwards. Addresses and strides are multiples of 16 bytes. */
typedef struct {
    const void *data;
    ci_precision precision; /* in tf32, a load rounds each element, which wgmma would only cut short */
    int rank;               /* up to 4 */
    int64_t sizes[4];
    int64_t strides[4]; /* in elements; the first is taken as 1 */
} ci_map_source;

/* Boxes of `box` elements. `swizzle` is the bytes in a box's row (32, 64 or 128), or 0 for none. */
cinfer_status ci_map_boxes(CUtensorMap *map, const ci_map_source *source, const int box[4], int swizzle);

/* For load_im2col: `pixels` window positions by 128 bytes of channels, swizzled. Along x and then y, windows start
 * from `lower` (minus the padding) and go on in steps of `stride` while they start before size + `upper`. */
cinfer_status ci_map_im2col(CUtensorMap *map, const ci_map_source *source, const int lower[2], const int upper[2],
                            const int stride[2], int pixels);

CI_C_END
