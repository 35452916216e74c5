/* How operands lie in shared memory, and so how weights are packed. */
#pragma once

#include "core/base.h"

/* A row holds one step of a sum. Its eight pieces of 16 bytes change places with the row's number, so that a piece of
 * eight rows meets no bank conflict. The copy engine and wgmma know this as the swizzle of 128 bytes. */
#define CI_ROW_BYTES 128

CI_INLINE int ci_swizzled(int row, int piece) { return row * CI_ROW_BYTES + (piece ^ (row & 7)) * 16; }

/* mma leaves a lane two adjacent columns in each of four 8-column tiles. With column i holding channel
 * ci_adjacent_channel(i), they are eight adjacent channels of the 32. The function is its own inverse. */
CI_INLINE int ci_adjacent_channel(int column) {
    return column / 32 * 32 + column % 8 / 2 * 8 + column % 32 / 8 * 2 + column % 2;
}
