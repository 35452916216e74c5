#include "core/dtype.h"

#include <string.h>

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

static void floats_to_floats(float *to, const void *from, int64_t count) {
    memcpy(to, from, (size_t)count * sizeof *to);
}
static void floats_from_floats(void *to, const float *from, int64_t count) {
    memcpy(to, from, (size_t)count * sizeof *from);
}

#define CONVERSIONS(type)                                                                                              \
    static void type##_to_floats(float *restrict to, const void *restrict from, int64_t count) {                       \
        for (int64_t i = 0; i < count; i++) {                                                                          \
            uint16_t stored;                                                                                           \
            memcpy(&stored, (const char *)from + 2 * i, sizeof stored);                                                \
            to[i] = widen_##type(stored);                                                                              \
        }                                                                                                              \
    }                                                                                                                  \
    static void type##_from_floats(void *restrict to, const float *restrict from, int64_t count) {                     \
        for (int64_t i = 0; i < count; i++) {                                                                          \
            const uint16_t stored = narrow_to_##type(from[i]);                                                         \
            memcpy((char *)to + 2 * i, &stored, sizeof stored);                                                        \
        }                                                                                                              \
    }
CONVERSIONS(half)
CONVERSIONS(bfloat)

const ci_dtype_facts ci_dtypes[CI_DTYPE_COUNT] = {
    [CI_F32] = {"F32", 4, floats_to_floats, floats_from_floats, 0x7f800000, .cuda = 0, .cudnn = 0, .tensor_map = 7},
    [CI_F16] = {"F16", 2, half_to_floats, half_from_floats, 0x7c00, .cuda = 2, .cudnn = 2, .tensor_map = 6},
    [CI_BF16] = {"BF16", 2, bfloat_to_floats, bfloat_from_floats, 0x7f80, .cuda = 14, .cudnn = 9, .tensor_map = 9},
};

const char *const ci_precision_names[] = {"", "fp32", "tf32", "fp16", "bf16", NULL};
const ci_dtype ci_precision_dtypes[] = {
    [CI_FP32] = CI_F32, [CI_TF32] = CI_F32, [CI_FP16] = CI_F16, [CI_BFP16] = CI_BF16};

bool ci_is_finite(const void *element, ci_dtype dtype) {
    uint32_t bits = 0;
    memcpy(&bits, element, ci_dtype_size(dtype));
    return ~bits & ci_dtypes[dtype].exponent_bits;
}
