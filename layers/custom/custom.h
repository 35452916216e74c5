/* A layer whose shape rule and work are the caller's callbacks. No file can name it, so it is not in the registry. */
#pragma once

#include "core/step.h"

typedef struct {
    cinfer_shape_callback shape;
    cinfer_run_callback run;
    void *user;
    unsigned flags;
} ci_custom;

extern const ci_layer_type ci_custom_type;

/* Checks and copies the rank and shape that the caller wrote. */
cinfer_status ci_shape_from_user(const cinfer_tensor *tensor, ci_shape *shape);
