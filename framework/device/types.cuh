// The C++ types behind element types and precisions, and the one way from a value to a template argument.
#pragma once

#include "core/dtype.h"

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <type_traits>

using bfloat = __nv_bfloat16;

// Floats that tensor cores multiply: rounded to tf32, or each as the sum of two tf32 parts, which keeps fp32's
// accuracy.
struct tfloat {
    float value;
};
struct split_float {
    float value;
};

// See kernels/parts/quantized.cuh.
template <ci_dtype TYPE>
struct Quantized;
using q8 = Quantized<CI_Q8>;
using qu8 = Quantized<CI_QU8>;
using e4m3 = Quantized<CI_E4M3>;

template <class T>
constexpr ci_precision PRECISION_OF = std::is_same_v<T, half>     ? CI_FP16
                                      : std::is_same_v<T, bfloat> ? CI_BFP16
                                      : std::is_same_v<T, tfloat> ? CI_TF32
                                                                  : CI_FP32;

template <class T>
constexpr ci_dtype DTYPE_OF = std::is_same_v<T, half>     ? CI_F16
                              : std::is_same_v<T, bfloat> ? CI_BF16
                                                          : CI_F32;
template <ci_dtype TYPE>
constexpr ci_dtype DTYPE_OF<Quantized<TYPE>> = TYPE;

template <class T>
static bool names(ci_precision key) {
    return key == PRECISION_OF<T>;
}
template <class T>
static bool names(ci_dtype key) {
    return key == DTYPE_OF<T>;
}

// Calls `use`, a lambda of the form [&]<class T>() { ... }, with the first of the types that a dtype or a precision
// names. It fails if there is none.
template <class T, class... Others, class Key, class Use>
static cinfer_status with_type(Key key, Use use) {
    if (names<T>(key))
        return use.template operator()<T>();
    if constexpr (sizeof...(Others) > 0)
        return with_type<Others...>(key, use);
    else
        return ci_fail(CINFER_ERROR_UNSUPPORTED, "its kernel was not built for this element type");
}

template <class Use>
static cinfer_status with_any_type(ci_dtype dtype, Use use) {
    return with_type<float, half, bfloat>(dtype, use);
}
template <class Use>
static cinfer_status with_16_bits(ci_dtype dtype, Use use) {
    return with_type<half, bfloat>(dtype, use);
}

// The same for a row of a constant table: `use` has the form [&]<int I>() { ... }.
template <int COUNT, class Use>
static cinfer_status with_index(int index, Use use) {
    if constexpr (COUNT > 1)
        if (index < COUNT - 1)
            return with_index<COUNT - 1>(index, use);
    return use.template operator()<COUNT - 1>();
}

// with_any_type inside a kernel, for a tensor whose type is known only when it runs.
template <class Use>
static __device__ __forceinline__ void on_any_type(ci_dtype dtype, Use use) {
    if (dtype == CI_F16)
        use.template operator()<half>();
    else if (dtype == CI_F32)
        use.template operator()<float>();
    else if (dtype == CI_BF16)
        use.template operator()<bfloat>();
    else
        __trap();
}

static __device__ __forceinline__ void store_as(ci_dtype dtype, void *data, int64_t offset, float value) {
    on_any_type(dtype, [&]<class T>() { ((T *)data)[offset] = (T)value; });
}
