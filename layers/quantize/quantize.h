/* Rounding to 8 bits, and the way back. */
#pragma once

#include "common/walk.h"

CI_C_BEGIN

typedef enum { CI_TO_INT8, CI_TO_UINT8, CI_TO_FP8 } ci_grid;

typedef struct {
    ci_grid to;
    float step;
    int zero_point;
} ci_quantize;

/* The numbers that a quantize layer can give, in steps: e4m3's, or the whole ones within these bounds. */
typedef struct {
    float step, low, high; /* a step of 0 rounds nothing */
    bool e4m3;
} ci_rounding;
ci_rounding ci_rounding_of(const ci_node *node);

/* The type rule of a layer that only moves values: 8 bits stay so, if all of its inputs have one type and quantum. */
ci_dtype ci_keeps_8_bits(const ci_node *node, int input);

cinfer_status ci_convert_on_gpu(ci_step *step, const ci_rounding *rounding);

CI_C_END

CI_INLINE float ci_rounded(const ci_rounding *r, float x) {
    return r->step * (r->e4m3 ? ci_round_to_e4m3(x / r->step) : ci_round_within(x / r->step, r->low, r->high));
}
