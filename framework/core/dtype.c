#include "core/dtype.h"

#include <math.h>

static float float_of_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static uint32_t bits_of_float(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

/* The conversions choose by masks, not branches, so that their loops vectorise. */
static uint32_t choose(bool condition, uint32_t yes, uint32_t no) { return no ^ ((yes ^ no) & -(uint32_t)condition); }

static float widen_half(uint32_t half) {
    const uint32_t shifted = (half & 0x7fff) << 13, exponent = half & 0x7c00;
    const uint32_t subnormal = bits_of_float(float_of_bits(shifted + 0x38800000) - 0x1p-14f);
    const uint32_t normal = shifted + choose(exponent == 0x7c00, 0x70000000, 0x38000000);
    return float_of_bits((half & 0x8000) << 16 | choose(exponent == 0, subnormal, normal));
}

static uint16_t narrow_to_half(float value) {
    const uint32_t bits = bits_of_float(value), size = bits & 0x7fffffff;
    const uint32_t subnormal = bits_of_float(float_of_bits(size) + 0.5f) - 0x3f000000;
    const uint32_t normal = (size - 0x38000000 + 0xfff + (size >> 13 & 1)) >> 13;
    const uint32_t beyond = choose(size > 0x7f800000, 0x7e00, 0x7c00);
    return (uint16_t)((bits >> 16 & 0x8000) |
                      choose(size >= 0x47800000, beyond, choose(size < 0x38800000, subnormal, normal)));
}

static float widen_bfloat(uint32_t stored) { return float_of_bits(stored << 16); }

static uint16_t narrow_to_bfloat(float value) {
    const uint32_t bits = bits_of_float(value);
    return (uint16_t)choose((bits & 0x7fffffff) > 0x7f800000, 0x7fc0, (bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

static float widen_q8(uint32_t stored) { return (float)(int8_t)stored; }
static uint8_t narrow_to_q8(float value) {
    return value == value ? (uint8_t)(int)ci_round_within(value, -128, 127) : 0;
}

static float widen_qu8(uint32_t stored) { return (float)stored; }
static uint8_t narrow_to_qu8(float value) { return value == value ? (uint8_t)ci_round_within(value, 0, 255) : 0; }

/* An e4m3 number's bits are the high ones of a half that is 256 times smaller. */
static float widen_e4m3(uint32_t stored) {
    return 256 * widen_half((stored & 0x80) << 8 | choose((stored & 0x7f) == 0x7f, 0x7e00, (stored & 0x7f) << 7));
}

static uint8_t narrow_to_e4m3(float value) {
    const uint32_t half = narrow_to_half(ci_round_to_e4m3(value) / 256);
    return (uint8_t)((half >> 8 & 0x80) | choose(value != value, 0x7f, half >> 7 & 0x7f));
}

#define WHOLE(type, bits, dtype)                                                                                       \
    static float widen_##type(bits stored) { return (float)stored; }                                                   \
    static bits narrow_to_##type(float value) { return (bits)ci_saturate(ci_truncate(rintf(value)), dtype); }
WHOLE(truth, uint8_t, CI_BOOL)
WHOLE(u8, uint8_t, CI_U8)
WHOLE(i32, int32_t, CI_I32)
WHOLE(i64, int64_t, CI_I64)

static void floats_to_floats(float *to, const void *from, int64_t count) {
    memcpy(to, from, (size_t)count * sizeof *to);
}
static void floats_from_floats(void *to, const float *from, int64_t count) {
    memcpy(to, from, (size_t)count * sizeof *from);
}

#define CONVERSIONS(type, bits)                                                                                        \
    static void type##_to_floats(float *restrict to, const void *restrict from, int64_t count) {                       \
        for (int64_t i = 0; i < count; i++) {                                                                          \
            bits stored;                                                                                               \
            memcpy(&stored, (const char *)from + i * sizeof stored, sizeof stored);                                    \
            to[i] = widen_##type(stored);                                                                              \
        }                                                                                                              \
    }                                                                                                                  \
    static void type##_from_floats(void *restrict to, const float *restrict from, int64_t count) {                     \
        for (int64_t i = 0; i < count; i++) {                                                                          \
            const bits stored = narrow_to_##type(from[i]);                                                             \
            memcpy((char *)to + i * sizeof stored, &stored, sizeof stored);                                            \
        }                                                                                                              \
    }
CONVERSIONS(half, uint16_t)
CONVERSIONS(bfloat, uint16_t)
CONVERSIONS(q8, uint8_t)
CONVERSIONS(qu8, uint8_t)
CONVERSIONS(e4m3, uint8_t)
CONVERSIONS(truth, uint8_t)
CONVERSIONS(u8, uint8_t)
CONVERSIONS(i32, int32_t)
CONVERSIONS(i64, int64_t)

const ci_dtype_facts ci_dtypes[CI_DTYPE_COUNT] = {
    [CI_F32] = {"F32", 4, floats_to_floats, floats_from_floats, 0x7f800000, .cuda = 0, .cudnn = 0, .tensor_map = 7},
    [CI_F16] = {"F16", 2, half_to_floats, half_from_floats, 0x7c00, .cuda = 2, .cudnn = 2, .tensor_map = 6},
    [CI_BF16] = {"BF16", 2, bfloat_to_floats, bfloat_from_floats, 0x7f80, .cuda = 14, .cudnn = 9, .tensor_map = 9},
    [CI_Q8] = {"I8", 1, q8_to_floats, q8_from_floats, .quantized = true},
    [CI_QU8] = {"U8", 1, qu8_to_floats, qu8_from_floats, .quantized = true},
    [CI_E4M3] = {"F8_E4M3", 1, e4m3_to_floats, e4m3_from_floats, 0x7f, .quantized = true},
    [CI_BOOL] = {"BOOL", 1, truth_to_floats, truth_from_floats},
    [CI_U8] = {"U8", 1, u8_to_floats, u8_from_floats},
    [CI_I32] = {"I32", 4, i32_to_floats, i32_from_floats},
    [CI_I64] = {"I64", 8, i64_to_floats, i64_from_floats},
};

const char *const ci_kind_names[] = {"float", "bool", "uint8", "int32", "int64", NULL};

const char *ci_kind_name(ci_dtype dtype) { return ci_kind_names[ci_is_whole(dtype) ? dtype - CI_BOOL + 1 : 0]; }

static const ci_dtype public_types[] = {[CINFER_FLOAT32] = CI_F32, [CINFER_FLOAT16] = CI_F16, [CINFER_UINT8] = CI_U8,
                                        [CINFER_INT32] = CI_I32,   [CINFER_INT64] = CI_I64,   [CINFER_BOOL] = CI_BOOL};

ci_dtype ci_dtype_from_user(cinfer_dtype dtype) { return public_types[dtype]; }

cinfer_dtype ci_dtype_for_user(ci_dtype dtype) {
    for (int i = 0; i < CI_COUNT(public_types); i++)
        if (public_types[i] == dtype && ci_is_whole(dtype))
            return (cinfer_dtype)i;
    return CINFER_FLOAT32;
}

const char *const ci_precision_names[] = {"", "fp32", "tf32", "fp16", "bf16", "int8", "fp8", NULL};
const ci_dtype ci_precision_dtypes[] = {[CI_FP32] = CI_F32,   [CI_TF32] = CI_F32, [CI_FP16] = CI_F16,
                                        [CI_BFP16] = CI_BF16, [CI_INT8] = CI_Q8,  [CI_FP8] = CI_E4M3};

bool ci_is_finite(const void *element, ci_dtype dtype) {
    uint64_t bits = 0;
    memcpy(&bits, element, ci_dtype_size(dtype));
    return !ci_dtypes[dtype].exponent_bits || ~bits & ci_dtypes[dtype].exponent_bits;
}
