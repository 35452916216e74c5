// What a kernel needs to know of its element type. Elements travel in words of 32 bits: four of 8 bits, two of 16, or
// one float.
#pragma once

#include "kernels/parts/quantized.cuh"

template <class T>
struct Element {
    static constexpr bool QUANTIZED = sizeof(T) == 1;
    using Sum = std::conditional_t<std::is_same_v<T, q8> || std::is_same_v<T, qu8>, int, float>;
    using Result = std::conditional_t<QUANTIZED, half, T>; // of a product, unless that is quantised in its turn
    using Pair = std::conditional_t<std::is_same_v<T, half>, half2, __nv_bfloat162>; // of a type of 16 bits
    static constexpr bool PAIRED = sizeof(T) == 2;
    static constexpr int LANES = 16 / sizeof(T);          // in one access
    static constexpr int STEP_CHANNELS = 128 / sizeof(T); // in one step of a sum
    // Whether the architecture being compiled can multiply it. A kernel for a type that it can't has no body there.
    static constexpr bool MULTIPLIED =
        CI_ARCH >= 80 || QUANTIZED || std::is_same_v<T, half> || std::is_same_v<T, float>;
};

// The host's side of that: do tensor cores serve the step in 16 bits?
static inline bool multiplies_16_bits(const ci_step *step) {
    const ci_dtype dtype = step->node->tensor.dtype;
    return dtype == CI_F16 || (dtype == CI_BF16 && step->context->device.arch >= 80);
}

template <class T, int N>
using Words = uint32_t[N * sizeof(T) / 4];

// ---------------------------------------------------------------- pairs

template <class T>
CI_DEVICE uint32_t pack(float low, float high) {
    if constexpr (std::is_same_v<T, half>)
        return bits_as<uint32_t>(__floats2half2_rn(low, high));
    else
        return bits_as<uint32_t>(__floats2bfloat162_rn(low, high));
}
// The value of pack(x, x). ptxas converts that anew at each use, and this only once.
template <class T>
CI_DEVICE uint32_t pack_twice(float x) {
    if constexpr (std::is_same_v<T, half>)
        return bits_as<uint32_t>(__float2half2_rn(x));
    else
        return bits_as<uint32_t>(__float2bfloat162_rn(x));
}
template <class T>
CI_DEVICE float2 unpack(uint32_t pair) {
    if constexpr (std::is_same_v<T, half>)
        return __half22float2(bits_as<half2>(pair));
    else
        return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)};
}

#define CI_ON_PAIRS(name, intrinsic)                                                                                   \
    template <class T>                                                                                                 \
    CI_DEVICE uint32_t name(uint32_t a, uint32_t b) {                                                                  \
        using Pair = typename Element<T>::Pair;                                                                        \
        return bits_as<uint32_t>(intrinsic(bits_as<Pair>(a), bits_as<Pair>(b)));                                       \
    }
CI_ON_PAIRS(add_pairs, __hadd2)
CI_ON_PAIRS(multiply_pairs, __hmul2)
CI_ON_PAIRS(larger_pairs, __hmax2_nan)
CI_ON_PAIRS(smaller_pairs, __hmin2_nan)

// ---------------------------------------------------------------- words of any type

// Element i of some words.
template <class T>
CI_DEVICE float element_of(const uint32_t *words, int i) {
    if constexpr (Element<T>::PAIRED)
        return i % 2 ? unpack<T>(words[i / 2]).y : unpack<T>(words[i / 2]).x;
    else if constexpr (Element<T>::QUANTIZED)
        return T::unpack(words[i / 4], i % 4);
    else
        return __uint_as_float(words[i]);
}

// Fills `words` with value(0) to value(N - 1).
template <class T, int N, class Value>
CI_DEVICE void pack_words(uint32_t *words, Value value) {
#pragma unroll
    for (int i = 0; i < N * (int)sizeof(T) / 4; i++)
        if constexpr (Element<T>::PAIRED)
            words[i] = pack<T>(value(2 * i), value(2 * i + 1));
        else if constexpr (Element<T>::QUANTIZED)
            words[i] = T::pack(value(4 * i), value(4 * i + 1), value(4 * i + 2), value(4 * i + 3));
        else
            words[i] = __float_as_uint(value(i));
}

// ---------------------------------------------------------------- operands of mma

// N registers of an operand, made ready for tensor cores. A constant one in tf32 was rounded when it was packed.
template <class T, int N, bool CONSTANT = false>
struct Operand {
    uint32_t high[N], low[N]; // only a split float has the second

    __device__ __forceinline__ explicit Operand(const uint32_t *loaded) {
#pragma unroll
        for (int i = 0; i < N; i++)
            if constexpr (std::is_same_v<T, split_float>) {
                high[i] = loaded[i] & 0xffffe000;
                low[i] = __float_as_uint(__uint_as_float(loaded[i]) - __uint_as_float(high[i]));
            } else {
                high[i] = std::is_same_v<T, tfloat> && !CONSTANT ? round_to_tf32(loaded[i]) : loaded[i];
            }
    }
};

// Tensor cores round their sums towards zero, which over a long sum would cost a split float its accuracy. So its
// three products start from zero, and plain cores add them on.
template <class T, bool CONSTANT>
CI_DEVICE void multiply_add(typename Element<T>::Sum (&sums)[4], const Operand<T, 4> &a,
                            const Operand<T, 2, CONSTANT> &b) {
    if constexpr (std::is_same_v<T, split_float>) {
        float part[4] = {};
        mma<tfloat>(part, a.low, b.high[0], b.high[1]);
        mma<tfloat>(part, a.high, b.low[0], b.low[1]);
        mma<tfloat>(part, a.high, b.high[0], b.high[1]);
#pragma unroll
        for (int i = 0; i < 4; i++)
            sums[i] += part[i];
    } else {
        mma<T>(sums, a.high, b.high[0], b.high[1]);
    }
}
