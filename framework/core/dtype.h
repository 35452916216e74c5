/* Element types and precisions: one row of facts for each. */
#pragma once

#include "core/base.h"

#include <string.h>

CI_C_BEGIN

/* The last three are quantised: an element is a real number, counted in multiples of its tensor's `quantum`. */
typedef enum { CI_F32, CI_F16, CI_BF16, CI_Q8, CI_QU8, CI_E4M3, CI_DTYPE_COUNT } ci_dtype;

typedef struct {
    const char *name; /* as in a safetensors file */
    int bytes;
    /* Stored elements need not be aligned. Narrowing rounds to nearest even, and a quantised type saturates. */
    void (*to_floats)(float *to, const void *from, int64_t count);
    void (*from_floats)(void *to, const float *from, int64_t count);
    uint32_t exponent_bits;      /* all set in an infinity or a NaN; 0 if it has neither */
    int cuda, cudnn, tensor_map; /* cudaDataType_t, cudnnDataType_t and CUtensorMapDataType */
    bool quantized;
} ci_dtype_facts;

extern const ci_dtype_facts ci_dtypes[CI_DTYPE_COUNT];

bool ci_is_finite(const void *element, ci_dtype dtype);

/* How layers store and multiply. tf32 stores fp32, and keeps 10 bits of each factor's fraction. The last two are
 * fp16, but for what the model has quantised. */
typedef enum {
    CI_PRECISION_UNSET,
    CI_FP32,
    CI_TF32,
    CI_FP16,
    CI_BFP16,
    CI_INT8,
    CI_FP8,
    CI_PRECISION_COUNT
} ci_precision;

/* In the order of the values, ending in NULL. That of CI_PRECISION_UNSET is empty. */
extern const char *const ci_precision_names[];
extern const ci_dtype ci_precision_dtypes[CI_PRECISION_COUNT];

CI_C_END

static inline size_t ci_dtype_size(ci_dtype dtype) { return (size_t)ci_dtypes[dtype].bytes; }
static inline bool ci_is_quantized(ci_dtype dtype) { return ci_dtypes[dtype].quantized; }
/* Elements in the 16 bytes that a GPU moves at once. */
static inline int ci_dtype_lanes(ci_dtype dtype) { return 16 / ci_dtypes[dtype].bytes; }

static inline void ci_to_floats(float *to, const void *from, ci_dtype dtype, int64_t count) {
    ci_dtypes[dtype].to_floats(to, from, count);
}
static inline void ci_from_floats(void *to, ci_dtype dtype, const float *from, int64_t count) {
    ci_dtypes[dtype].from_floats(to, from, count);
}

/* The nearest whole number within the bounds, and the nearest e4m3 number. Halves go to even, and a NaN passes. Adding
 * a large power of two leaves a float just the bits that are wanted. */
CI_INLINE float ci_round_within(float x, float low, float high) {
    x = x < low ? low : x;
    return (x > high ? high : x) + 0x1.8p23f - 0x1.8p23f;
}
CI_INLINE float ci_round_to_e4m3(float x) {
    x = x < -448 ? -448 : x;
    x = x > 448 ? 448 : x;
    uint32_t bits;
    memcpy(&bits, &x, sizeof bits);
    bits &= 0x7f800000;
    float power;
    memcpy(&power, &bits, sizeof bits);
    const float large = (power < 0x1p-6f ? 0x1p-6f : power) * 0x1.8p20f;
    return x + large - large;
}
