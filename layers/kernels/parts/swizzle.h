/* How operands lie in shared memory, and so how weights are packed. */
#pragma once

#include "core/base.h"

/* A row holds one step of a sum. Its eight pieces of 16 bytes change places with the row's number, so that a piece of
 * eight rows meets no bank conflict. The copy engine and wgmma know this as the swizzle of 128 bytes. */
#define CI_ROW_BYTES 128

CI_INLINE int ci_swizzled(int row, int piece) { return row * CI_ROW_BYTES + (piece ^ (row & 7)) * 16; }

/* The same for rows of half that length, which lie two to a line of banks. */
CI_INLINE int ci_half_swizzled(int row, int piece) { return row * (CI_ROW_BYTES / 2) + (piece ^ (row / 2 & 3)) * 16; }

/* mma leaves a lane two adjacent columns of each eight, in two rows that are eight apart. The filters' order decides
 * how many adjacent channels that makes: 2, 4 or 8 along the columns, or 2 in those rows. */
typedef enum { CI_TWO_IN_ROWS, CI_TWO_ADJACENT = 2, CI_FOUR_ADJACENT = 4, CI_EIGHT_ADJACENT = 8 } ci_filter_order;

CI_INLINE int ci_filter_place(int channel, ci_filter_order order) {
    const int n = order;
    return order == CI_TWO_IN_ROWS
               ? channel / 16 * 16 + channel % 2 * 8 + channel % 16 / 2
               : channel / (4 * n) * 4 * n + channel % n / 2 * 8 + channel % (4 * n) / n * 2 + channel % 2;
}
