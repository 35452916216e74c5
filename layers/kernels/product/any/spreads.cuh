// A large product absorbs the layer norm before it with the help of a kernel that only reads the norm's input, which
// halves the norm's traffic. That leaves each row's sqrt(variance + eps) in the step's scratch: see
// ci_product_match_norm.
#pragma once

#include "kernels/product/product.h"

// These give 0, null or nothing for a product without a norm.
size_t spread_bytes(const ci_product &p);
double spread_cost(const ci_step *step, const ci_product &p);
static inline const float *spreads_of(const ci_step *step, const ci_product &p) {
    return p.norm ? (const float *)step->scratch : nullptr;
}
cinfer_status measure_spreads(ci_step *step, const ci_product &p);
