/* Single elements of a tensor whose type is known only when a kernel runs. Both devices share this code. */
#pragma once

#include "common/common.h"

#ifdef __cplusplus
#include "device/types.cuh"
#endif

typedef struct {
    void *data;
    ci_dtype dtype;
} ci_elements;

static inline ci_elements ci_elements_of(const ci_tensor *tensor) {
    const ci_elements elements = {tensor->data, tensor->dtype};
    return elements;
}

/* For whole types only. Storing keeps the low bits, as a cast in C does. */
CI_INLINE int64_t ci_load_whole(ci_elements from, int64_t at) {
    if (from.dtype == CI_I64)
        return ((const int64_t *)from.data)[at];
    if (from.dtype == CI_I32)
        return ((const int32_t *)from.data)[at];
    const uint8_t byte = ((const uint8_t *)from.data)[at];
    return from.dtype == CI_BOOL ? byte != 0 : byte;
}

CI_INLINE void ci_store_whole(ci_elements to, int64_t at, int64_t value) {
    if (to.dtype == CI_I64)
        ((int64_t *)to.data)[at] = value;
    else if (to.dtype == CI_I32)
        ((int32_t *)to.data)[at] = (int32_t)value;
    else
        ((uint8_t *)to.data)[at] = to.dtype == CI_BOOL ? value != 0 : (uint8_t)value;
}

/* For any type that isn't quantised. */
CI_INLINE float ci_load_float(ci_elements from, int64_t at) {
    if (from.dtype == CI_F32)
        return ((const float *)from.data)[at];
    if (ci_is_whole(from.dtype))
        return (float)ci_load_whole(from, at);
#ifdef __cplusplus
    return from.dtype == CI_F16 ? (float)((const half *)from.data)[at] : (float)((const bfloat *)from.data)[at];
#else
    float value;
    ci_to_floats(&value, (const uint16_t *)from.data + at, from.dtype, 1);
    return value;
#endif
}

/* For floats only. */
CI_INLINE void ci_store_float(ci_elements to, int64_t at, float value) {
    if (to.dtype == CI_F32)
        ((float *)to.data)[at] = value;
#ifdef __cplusplus
    else if (to.dtype == CI_F16)
        ((half *)to.data)[at] = (half)value;
    else
        ((bfloat *)to.data)[at] = (bfloat)value;
#else
    else
        ci_from_floats((uint16_t *)to.data + at, to.dtype, &value, 1);
#endif
}
