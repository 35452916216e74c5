/* A convolution's attributes. weights[0] is its filter and weights[1] its bias, which may be NULL. */
#pragma once

#include "common/common.h"

CI_C_BEGIN

typedef enum { CI_SAME_NONE, CI_SAME_UPPER, CI_SAME_LOWER } ci_same;

typedef struct {
    int out_channels, groups;
    int kernel[2], stride[2], padding[4], dilation[2];
    ci_same same;
} ci_conv2d;

/* The padding above (axis 0) or to the left of (axis 1) the image, with `same` worked out. */
int ci_conv2d_padding(const ci_node *node, int axis);

CI_C_END
