/* What the conv2d and dense layer types share, their implementations above all. */
#pragma once

#include "core/step.h"

#define CI_MAX_PIXELS (1 << 30)

CI_C_BEGIN

double ci_product_flops(const ci_node *node);
ci_dtype ci_product_dtype(const ci_node *node, int input);

extern const ci_impl ci_product_packed, ci_product_plain, ci_product_rows, ci_product_mma, ci_product_stem,
    ci_product_narrow, ci_product_latency, ci_product_throughput, ci_product_pair, ci_product_halo, ci_dense_cublas;

CI_C_END

#define CI_PRODUCT_IMPLS                                                                                               \
    &ci_product_packed,                                                                                                \
        CI_IF_CUDA(&ci_product_plain, &ci_product_rows, &ci_product_mma, &ci_product_stem, &ci_product_narrow,         \
                   &ci_product_latency, &ci_product_throughput, &ci_product_pair, &ci_product_halo, &ci_dense_cublas)
