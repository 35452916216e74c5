// What every kernel file starts from.
#pragma once

#include "device/dependent.cuh"
#include "device/launch.h"
#include "device/types.cuh"

#include <initializer_list>
#include <string.h>

static inline int64_t working_blocks(const ci_launch_shape &shape) {
    return (int64_t)shape.grid.x * shape.grid.y * shape.grid.z - shape.spacers;
}

template <class Params>
static cinfer_status launch(ci_step *step, void (*kernel)(Params), ci_launch_shape shape, const Params &params) {
    step->context->latest_kernel = {working_blocks(shape), shape.shared_bytes, shape.cluster};
    return ci_launch(step, (const void *)kernel, shape, &params);
}

// Blocks that start while the kernel ahead still runs go where there is most room. So a multiprocessor which that
// kernel left bare gets two of them, and they finish last. Spacers prevent this: they come first in a grid, take the
// places of the missing blocks, and end with the kernel ahead. `resident` blocks of this kernel fit on a bare
// multiprocessor.
static inline int count_spacers(const ci_step *step, const ci_launch_shape &shape, int resident) {
    constexpr int RESERVED = 1024; // bytes of shared memory for each block
    const ci_device &device = step->context->device;
    const auto &ahead = step->context->latest_kernel;
    const int64_t bare = device.multiprocessors - ahead.blocks, blocks = working_blocks(shape);
    const int beside =
        (device.multiprocessor_shared_bytes - ahead.shared_bytes - RESERVED) / (shape.shared_bytes + RESERVED);
    const bool crowds =
        beside > 0 && beside < resident && bare > 0 && blocks > bare && blocks <= device.multiprocessors;
    return crowds ? (int)bare : 0;
}

// A grid for a loop over `items` that strides by the grid's size.
static inline ci_launch_shape strided_grid(const ci_step *step, int64_t items, int threads = 256) {
    const int64_t most = (int64_t)step->context->device.multiprocessors * 32;
    return {dim3((unsigned)ci_min(ci_ceil_div(items, threads), most)), threads, 0, 0};
}

#define CI_GRID_LOOP(i, items)                                                                                         \
    for (int64_t i = (int64_t)blockIdx.x * blockDim.x + threadIdx.x; i < (items); i += (int64_t)gridDim.x * blockDim.x)

// Division of a number below 2^31 by a divisor that is fixed at launch.
struct Divisor {
    uint32_t value, multiplier, shift;

    static Divisor of(int64_t value) {
        uint32_t shift = 0;
        while (((int64_t)1 << shift) < value)
            shift++;
        return {(uint32_t)value, (uint32_t)(((((uint64_t)1 << shift) - value) << 32) / value + 1), shift};
    }
    __device__ uint32_t quotient(uint32_t x) const { return (__umulhi(x, multiplier) + x) >> shift; }
    // Leaves the quotient in x.
    __device__ uint32_t take_remainder(uint32_t &x) const {
        const uint32_t whole = quotient(x), rest = x - whole * value;
        x = whole;
        return rest;
    }
};

template <class To, class From>
CI_DEVICE To bits_as(From from) {
    static_assert(sizeof(To) == sizeof(From));
    To to;
    memcpy((void *)&to, &from, sizeof to);
    return to;
}

// N adjacent elements that move as one access.
template <class T, int N>
struct alignas(sizeof(T) * N) Vector {
    T at[N];
};

// A piece with zeros after its first `bytes`, an even number.
CI_DEVICE uint4 first_bytes(uint4 piece, int bytes) {
    const auto mask = [&](int word) { return bytes >= 4 * word + 4 ? ~0u : bytes > 4 * word ? 0xffff : 0; };
    return {piece.x & mask(0), piece.y & mask(1), piece.z & mask(2), piece.w & mask(3)};
}
