/* Softmax's attributes. */
#pragma once

#include "common/walk.h"

CI_C_BEGIN

typedef struct {
    int axis; /* may be negative: see ci_axis_of */
    bool log;
} ci_softmax;

CI_C_END
