// Arrays in registers.
#pragma once

#include "cuda/ptx.cuh"

// Pins every element. It keeps the uses of wgmma's operands on their side of a fence or a wait.
template <class T, int N>
CI_DEVICE void pin_all(T (&values)[N]) {
#pragma unroll
    for (int i = 0; i < N; i++)
        if constexpr (sizeof(T) > 4)
            pin_all(values[i]);
        else
            pin(values[i]);
}
