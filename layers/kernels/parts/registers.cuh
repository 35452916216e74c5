// Arrays in registers.
#pragma once

#include "kernels/parts/ptx.cuh"

#include <string.h>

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

// Reads a value that the whole warp shares into registers, here and now. ptxas reads a kernel's parameter again
// wherever it is used, pinned or not, and the first read of each 64 bytes misses the cache.
template <class T>
CI_DEVICE T in_registers(T value) {
    uint32_t words[sizeof value / 4];
    memcpy(words, &value, sizeof value);
#pragma unroll
    for (uint32_t &word : words)
        word = __shfl_sync(~0u, threadIdx.x % 32 ? 0 : word, 0);
    memcpy(&value, words, sizeof value);
    return value;
}

// Gives wgmma's sums a value ahead of a loop. If they have none, ptxas before 12.9 runs one wgmma at a time.
template <class T, int N>
CI_DEVICE void clear_sums(T (&sums)[N]) {
#pragma unroll
    for (int i = 0; i < N; i++)
        if constexpr (sizeof(T) > 4)
            clear_sums(sums[i]);
        else
            pin(sums[i] = 0);
}

// Calls `use` with the index as a template argument, so that a rolled loop can read a part of such an array.
template <int FIRST, int END, class Use>
CI_DEVICE void on_index(int index, Use use) {
    if constexpr (FIRST + 1 == END)
        use.template operator()<FIRST>();
    else if (index < (FIRST + END) / 2)
        on_index<FIRST, (FIRST + END) / 2>(index, use);
    else
        on_index<(FIRST + END) / 2, END>(index, use);
}
