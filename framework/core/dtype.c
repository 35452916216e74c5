#include "core/dtype.h"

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

const ci_dtype_facts ci_dtypes[CI_DTYPE_COUNT] = {
    [CI_F32] = {"F32", 4, floats_to_floats, floats_from_floats, 0x7f800000, .cuda = 0, .cudnn = 0, .tensor_map = 7},
    [CI_F16] = {"F16", 2, half_to_floats, half_from_floats, 0x7c00, .cuda = 2, .cudnn = 2, .tensor_map = 6},
    [CI_BF16] = {"BF16", 2, bfloat_to_floats, bfloat_from_floats, 0x7f80, .cuda = 14, .cudnn = 9, .tensor_map = 9},
    [CI_Q8] = {"I8", 1, q8_to_floats, q8_from_floats, .quantized = true},
    [CI_QU8] = {"U8", 1, qu8_to_floats, qu8_from_floats, .quantized = true},
    [CI_E4M3] = {"F8_E4M3", 1, e4m3_to_floats, e4m3_from_floats, 0x7f, .quantized = true},
};

const char *const ci_precision_names[] = {"", "fp32", "tf32", "fp16", "bf16", "int8", "fp8", NULL};
const ci_dtype ci_precision_dtypes[] = {[CI_FP32] = CI_F32,   [CI_TF32] = CI_F32, [CI_FP16] = CI_F16,
                                        [CI_BFP16] = CI_BF16, [CI_INT8] = CI_Q8,  [CI_FP8] = CI_E4M3};

bool ci_is_finite(const void *element, ci_dtype dtype) {
    uint32_t bits = 0;
    memcpy(&bits, element, ci_dtype_size(dtype));
    return !ci_dtypes[dtype].exponent_bits || ~bits & ci_dtypes[dtype].exponent_bits;
}
