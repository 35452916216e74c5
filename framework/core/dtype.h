/* Element types and precisions: one row of facts for each. */
#pragma once

#include "core/base.h"

#include <string.h>

CI_C_BEGIN

typedef enum {
    CI_F32,
    CI_F16,
    CI_BF16,
    /* Quantised: an element is a real number, counted in multiples of its tensor's `quantum`. */
    CI_Q8,
    CI_QU8,
    CI_E4M3,
    /* Whole numbers, each type holding all those of the ones before it. */
    CI_BOOL,
    CI_U8,
    CI_I32,
    CI_I64,
    CI_DTYPE_COUNT
} ci_dtype;

typedef struct {
    const char *name; /* as in a safetensors file */
    int bytes;
    /* Stored elements need not be aligned. Narrowing rounds to nearest even, and all but floats saturate. */
    void (*to_floats)(float *to, const void *from, int64_t count);
    void (*from_floats)(void *to, const float *from, int64_t count);
    uint32_t exponent_bits;      /* all set in an infinity or a NaN; 0 if it has neither */
    int cuda, cudnn, tensor_map; /* cudaDataType_t, cudnnDataType_t and CUtensorMapDataType */
    bool quantized;
} ci_dtype_facts;

extern const ci_dtype_facts ci_dtypes[CI_DTYPE_COUNT];

/* What a model file calls the whole types, after "float" for all the others. It ends in NULL. */
extern const char *const ci_kind_names[];
/* CI_F32 for "float". */
static inline ci_dtype ci_dtype_of_kind(int kind) { return kind ? (ci_dtype)(CI_BOOL + kind - 1) : CI_F32; }
const char *ci_kind_name(ci_dtype dtype);

/* Between the public types and ours. To the caller, all but the whole ones are float32. */
ci_dtype ci_dtype_from_user(cinfer_dtype dtype);
cinfer_dtype ci_dtype_for_user(ci_dtype dtype);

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
CI_INLINE bool ci_is_whole(ci_dtype dtype) { return dtype >= CI_BOOL; }
static inline bool ci_is_float(ci_dtype dtype) { return dtype <= CI_BF16; }
/* Elements in the 16 bytes that a GPU moves at once. */
static inline int ci_dtype_lanes(ci_dtype dtype) { return 16 / ci_dtypes[dtype].bytes; }

static inline void ci_to_floats(float *to, const void *from, ci_dtype dtype, int64_t count) {
    ci_dtypes[dtype].to_floats(to, from, count);
}
static inline void ci_from_floats(void *to, ci_dtype dtype, const float *from, int64_t count) {
    ci_dtypes[dtype].from_floats(to, from, count);
}

/* The nearest number that a whole type holds. For a boolean that is 1, unless x is 0. */
CI_INLINE int64_t ci_saturate(int64_t x, ci_dtype dtype) {
    return dtype == CI_BOOL  ? x != 0
           : dtype == CI_U8  ? ci_min(ci_max(x, 0), UINT8_MAX)
           : dtype == CI_I32 ? ci_min(ci_max(x, INT32_MIN), INT32_MAX)
                             : x;
}
/* Towards zero. What int64 can't hold becomes its nearest end, and a NaN its lowest, which is no index. */
CI_INLINE int64_t ci_truncate(float x) { return x >= 0x1p63f ? INT64_MAX : x > -0x1p63f ? (int64_t)x : INT64_MIN; }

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
