#pragma once

#include "kernels/parts/ptx.cuh"

// A wgmma operand whose rows hold 64 halves of the summed axis, swizzled by 128 bytes, with groups of 8 rows
// `group_bytes` apart. Adding 2 to a descriptor moves it on by 16 halves.
CI_DEVICE uint64_t swizzled_operand(uint32_t address, uint32_t group_bytes = 1024) {
    return (address & 0x3FFFF) >> 4 | (uint64_t)(group_bytes >> 4) << 32 | 1ull << 62;
}
