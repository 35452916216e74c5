// What the instructions of program.cuh do to a thread's values.
#pragma once

#include "activation/functions.h"
#include "kernels/elementwise/program.cuh"
#include "kernels/parts/epilogue.cuh"

namespace program {

using Values = float[VALUES];
using Four = Vector<float, 4>;

// Sets each x[i] to value(i).
template <int N, class Value>
CI_DEVICE void fill(float (&x)[N], Value value) {
#pragma unroll
    for (int i = 0; i < N; i++)
        x[i] = value(i);
}

// As a / b, but without that operator's branch, so that a thread's divisions overlap. An exact quotient stays exact.
CI_DEVICE float divide(float a, float b) {
    const float scale = fabsf(b) > 0x1p126f ? 0.25f : fabsf(b) < 0x1p-126f ? 0x1p24f : 1;
    a *= scale, b *= scale;
    const float reciprocal = fast_reciprocal(b), rough = a * reciprocal;
    const float refined = fmaf(fmaf(-rough, b, a), reciprocal, rough);
    return fabsf(refined) > 0 && fabsf(refined) < INFINITY ? refined : rough;
}

// The rarer cases are calls, which keeps the kernel short. The commoner of those take four values at a time.
static __device__ __noinline__ float power(float a, float b) { return ci_operate(CI_POW, a, b, 0); }
static __device__ __noinline__ float any_function(ci_activation activation, float x) {
    return ci_apply_function(&activation, x);
}
static __device__ __noinline__ Four common_function(ci_function function, Four x) {
    if (function == CI_LOG)
        fill(x.at, [&](int i) { return logf(x.at[i]); });
    else if (function == CI_EXP)
        fill(x.at, [&](int i) { return expf(x.at[i]); });
    else if (function == CI_TANH)
        fill(x.at, [&](int i) { return tanhf(x.at[i]); });
    else if (function == CI_SQRT)
        fill(x.at, [&](int i) { return sqrtf(x.at[i]); });
    else
        fill(x.at, [&](int i) { return fabsf(x.at[i]); });
    return x;
}

// Leaves the result in x, which holds the operand.
CI_DEVICE void operate(const Instruction &in, const Values &held, Values &x) {
    const auto each = [&](auto function) { fill(x, [&](int i) { return function(held[i], x[i]); }); };
    const auto in_order = [&](auto function) {
        each([&](float a, float b) { return function(in.swapped ? b : a, in.swapped ? a : b); });
    };
    if (in.operation == CI_FIRST)
        return;
    if (in.operation == CI_MUL)
        each([](float a, float b) { return a * b; });
    else if (in.operation == CI_ADD)
        each([](float a, float b) { return a + b; });
    else if (const float sign = in.swapped ? -1 : 1; in.operation == CI_SUB)
        each([&](float a, float b) { return fmaf(a, sign, -sign * b); });
    else if (in.operation == CI_DIV)
        in_order([](float a, float b) { return divide(a, b); });
    else if (in.operation == CI_MAX)
        each([](float a, float b) { return ci_larger(a, b); });
    else if (in.operation == CI_MIN)
        each([](float a, float b) { return ci_smaller(a, b); });
    else if (in.operation == CI_PRELU)
        each([](float a, float b) { return ci_operate(CI_PRELU, a, b, 0); });
    else
        in_order([](float a, float b) { return power(a, b); });
}

CI_DEVICE void apply(const ci_activation &activation, const Values &held, Values &x) {
    const ci_function f = activation.function;
    if (f <= CI_LAST_FUSED) {
        uint32_t words[VALUES];
        activate_and_pack<float>(activation, held, words);
        fill(x, [&](int i) { return __uint_as_float(words[i]); });
    } else if (f == CI_LOG || f == CI_EXP || f == CI_TANH || f == CI_SQRT || f == CI_ABS) {
        Four fours[VALUES / 4];
#pragma unroll
        for (int i = 0; i < VALUES; i += 4)
            fours[i / 4] = common_function(f, {held[i], held[i + 1], held[i + 2], held[i + 3]});
        fill(x, [&](int i) { return fours[i / 4].at[i % 4]; });
    } else {
        fill(x, [&](int i) { return any_function(activation, held[i]); });
    }
}

template <int COUNT = VALUES, class Combine>
CI_DEVICE float folded(const float *x, Combine combine) {
    if constexpr (COUNT == 1)
        return *x;
    else
        return combine(folded<COUNT / 2>(x, combine), folded<COUNT / 2>(x + COUNT / 2, combine));
}

// A softmax or a fold of the first `size` values, or of all if that is 0. A NaN reaches a softmax through its sum.
CI_DEVICE void combine_line(const Instruction &in, int size, Values &x) {
    const auto add = [](float a, float b) { return a + b; };
    if (size)
        fill(x, [&](int i) { return i < size ? x[i] : in.operation == CI_ADD ? 0 : -INFINITY; });
    if (in.kind == FOLD) {
        x[0] = in.operation == CI_ADD ? folded(x, add) : folded(x, [](float a, float b) { return ci_larger(a, b); });
        return;
    }
    const float largest = folded(x, [](float a, float b) { return fmaxf(a, b); });
    fill(x, [&](int i) { return fast_exp2((x[i] - largest) * 1.44269504f); });
    const float factor = fast_reciprocal(folded(x, add));
    fill(x, [&](int i) { return x[i] * factor; });
}

} // namespace program
