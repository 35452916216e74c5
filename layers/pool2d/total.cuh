// The maximum or the sum of some vectors of channels, in the form that is quickest to add to.
#pragma once

#include "common/walk.cuh"
#include "pool2d/pool2d.h"

template <class T, ci_pool_mode MODE>
struct Total {
    static constexpr int N = WIDE<T>;
    static constexpr bool SUMS = MODE == CI_POOL_AVERAGE, BYTES = sizeof(T) == 1;
    // Sums are floats. A byte is compared as the half 1024 + its rank: a word's low pair, and four words on its high
    // one.
    static constexpr int WORDS = SUMS ? N : BYTES ? 8 : 4;
    uint32_t words[WORDS];

    // Four bytes as numbers that grow with their values, and back.
    static __device__ __forceinline__ uint32_t ranks_of(uint32_t bytes) { return bytes ^ flips(bytes); }
    static __device__ __forceinline__ uint32_t bytes_of(uint32_t ranks) { return ranks ^ flips(~ranks); }
    static __device__ __forceinline__ uint32_t flips(uint32_t signs) {
        if constexpr (std::is_same_v<T, e4m3>)
            return 0x80808080 | (signs >> 7 & 0x01010101) * 0x7f;
        else
            return std::is_same_v<T, q8> ? 0x80808080 : 0;
    }

    static __device__ __forceinline__ Total of(uint4 vector) {
        const auto loaded = bits_as<Vector<uint32_t, 4>>(vector);
        Total total;
#pragma unroll
        for (int i = 0; i < WORDS; i++)
            total.words[i] = SUMS    ? __float_as_uint(element_of<T>(loaded.at, i))
                             : BYTES ? __byte_perm(ranks_of(loaded.at[i % 4]), 0x64, i < 4 ? 0x4140 : 0x4342)
                                     : loaded.at[i % 4];
        return total;
    }

    // The vector that changes no total.
    static __device__ __forceinline__ uint4 neutral() {
        const uint32_t word = SUMS                        ? 0
                              : BYTES                     ? bytes_of(0)
                              : std::is_same_v<T, half>   ? 0xfc00fc00
                              : std::is_same_v<T, bfloat> ? 0xff80ff80
                                                          : 0xff800000;
        return {word, word, word, word};
    }

    __device__ __forceinline__ void add(const Total &other) {
#pragma unroll
        for (int i = 0; i < WORDS; i++) {
            const float a = __uint_as_float(words[i]), b = __uint_as_float(other.words[i]);
            if constexpr (SUMS || sizeof(T) == 4)
                words[i] = __float_as_uint(SUMS ? a + b : ci_larger(a, b));
            else
                words[i] = larger_pairs<typename Element<T>::Result>(words[i], other.words[i]);
        }
    }

    __device__ __forceinline__ Vector<T, N> result(const ci_taps &rows, const ci_taps &columns) const {
        Vector<uint32_t, 4> packed;
        if constexpr (SUMS) {
            const float share = 1 / ((float)rows.divisor * (float)columns.divisor);
            pack_words<T, N>(packed.at, [&](int i) { return __uint_as_float(words[i]) * share; });
        } else {
#pragma unroll
            for (int i = 0; i < 4; i++)
                packed.at[i] = BYTES ? bytes_of(__byte_perm(words[i], words[(i + 4) % WORDS], 0x6420)) : words[i];
        }
        return bits_as<Vector<T, N>>(packed);
    }
};
