/* The attributes that reshape and expand share: a shape, some of whose sizes come from another tensor. */
#pragma once

#include "common/common.h"

typedef struct {
    ci_ints shape, copy_axes;
} ci_sizes;

#define CI_COPY_AXES_ATTR                                                                                              \
    {                                                                                                                  \
        "copy_axes", CI_ATTR_INTS, offsetof(ci_sizes, copy_axes), "", -CI_MAX_RANK, CI_MAX_RANK - 1,                   \
            "For each 0 in `shape`, the last input's axis whose size it takes; the 0's own axis if absent."            \
    }

/* The node's "shape", with each 0 filled in. */
cinfer_status ci_sizes_of(const ci_node *node, ci_shape *shape);
