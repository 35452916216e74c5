/* The attributes of a layer whose shape rule and work are the caller's callbacks. */
#pragma once

#include "cinfer.h"

typedef struct {
    cinfer_shape_callback shape;
    cinfer_run_callback run;
    void *user;
    unsigned flags;
} ci_custom;
