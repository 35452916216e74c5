/* Tells plain JPEGs from the others by their segments. nvJPEG's own test is not enough: it passes files that are
 * stored as RGB, and then gives wrong colours. */
#pragma once

#include "vision/image.h"

/* It starts zeroed. */
typedef struct {
    ci_bytes frame, scan;
    bool has_codes, is_transformed_otherwise, is_unusual;
} ci_jpeg_screen;

/* A segment starts with its length. */
void ci_jpeg_screen_add(ci_jpeg_screen *screen, int marker, ci_bytes segment);
ci_plain_jpeg ci_jpeg_screen_end(const ci_jpeg_screen *screen, ci_bytes file);
