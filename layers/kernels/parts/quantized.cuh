// The C++ types of quantised elements. They convert as a half does, in units of their tensor's quantum.
#pragma once

#include "kernels/parts/ptx.cuh"

template <ci_dtype TYPE>
struct Quantized {
    uint8_t bits;

    // Four values as one word, the first in its lowest byte.
    static __device__ __forceinline__ uint32_t pack(float a, float b, float c, float d) {
        if constexpr (TYPE == CI_E4M3)
            return pack_e4m3(a, b) | pack_e4m3(c, d) << 16;
        else
            return pack_bytes<TYPE == CI_Q8>(__float2int_rn(a), __float2int_rn(b), __float2int_rn(c),
                                             __float2int_rn(d));
    }
    // Element i of a word. An integer's byte becomes the end of a float's fraction, which is quicker than converting
    // it.
    static __device__ __forceinline__ float unpack(uint32_t word, int i) {
        if constexpr (TYPE == CI_E4M3)
            return (float)bits_as<Vector<half, 2>>(unpack_e4m3(word >> i / 2 * 16)).at[i % 2];
        else if constexpr (TYPE == CI_Q8)
            return __uint_as_float(__byte_perm(word ^ 0x80808080, 0x4b000000, 0x7440 + i)) - (0x1p23f + 128);
        else
            return __uint_as_float(__byte_perm(word, 0x4b000000, 0x7440 + i)) - 0x1p23f;
    }

    Quantized() = default;
    __device__ __forceinline__ explicit Quantized(float x) : bits((uint8_t)pack(x, 0, 0, 0)) {}
    __device__ __forceinline__ explicit operator float() const { return unpack(bits, 0); }
    // A whole number that grows with the value.
    __device__ __forceinline__ int rank() const {
        return TYPE == CI_QU8 || bits < 128 ? bits : TYPE == CI_Q8 ? bits - 256 : 128 - bits;
    }
};

static inline float quantum_of(const ci_tensor &tensor) { return ci_is_quantized(tensor.dtype) ? tensor.quantum : 1; }

// with_any_type, for a tensor that may be quantised.
template <class Use>
static cinfer_status with_stored_type(ci_dtype dtype, Use use) {
    return ci_is_quantized(dtype) ? with_type<q8, qu8, e4m3>(dtype, use) : with_any_type(dtype, use);
}

// on_any_type, for a tensor that is quantised, and for one that may be.
template <class Use>
CI_DEVICE void on_quantized_type(ci_dtype dtype, Use use) {
    if (dtype == CI_QU8)
        use.template operator()<qu8>();
    else if (CI_ARCH < 90 || dtype == CI_Q8)
        use.template operator()<q8>();
    else
        use.template operator()<e4m3>();
}
template <class Use>
CI_DEVICE void on_stored_type(ci_dtype dtype, Use use) {
    if (dtype == CI_Q8 || dtype == CI_QU8 || dtype == CI_E4M3)
        on_quantized_type(dtype, use);
    else
        on_any_type(dtype, use);
}

// A quantize layer that a kernel of halves has absorbed.
struct Narrowing {
    ci_dtype type;
    float factor;

    static Narrowing to(const ci_tensor &tensor) { return {tensor.dtype, 1 / quantum_of(tensor)}; }

    __device__ __forceinline__ uint2 apply(uint4 halves) const {
        const auto x = [&](int i) { return (float)bits_as<Vector<half, 8>>(halves).at[i] * factor; };
        uint2 bytes;
        on_quantized_type(type, [&]<class T>() {
            bytes = {T::pack(x(0), x(1), x(2), x(3)), T::pack(x(4), x(5), x(6), x(7))};
        });
        return bytes;
    }
};
