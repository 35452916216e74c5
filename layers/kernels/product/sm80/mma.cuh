// A product as an implicit GEMM with mma.sync, for every element type and GPU: rows are output pixels, columns are
// output channels, and the sum runs over taps and input channels, 128 bytes at a time. Narrow taps share a step, and a
// projection shortcut supplies further steps.
//
// A team of warps takes a tile through a ring of stages. Where tiles are few, a block has several teams, each with a
// part of the sum and a ring of its own; and several blocks can share a sum, whose parts a second kernel then adds.
// Where a pointwise product's tiles are many, a block is persistent: see mma_persistent.cuh.
#pragma once

#include "kernels/parts/schedule.cuh"
#include "kernels/product/moments.cuh"
#include "kernels/product/tiles.cuh"

namespace mma_product {

// An input, counted in pieces of 16 bytes.
struct Source {
    const uint4 *data;
    int in_h, in_w, pitch, group_pieces;
    int stride_h, stride_w, pad_top, pad_left, kernel_h;
    Divisor kernel_w, dilation_h, dilation_w, tap_pieces;
    int last_bytes; // in each tap's last piece
    bool padded;    // some window leaves the image; the filter's sides then add up to less than 32
};

struct Params {
    Source sources[2];
    Output output;
    const char *weights;
    int64_t step_bytes;
    float *partials;           // [block of a sum][pixel][channel, padded to 8], or null
    int group_out, group_rows; // a group's filters, and the room for them in the weights
    int shortcut_step;         // the first one, or beyond any
    int steps, part_steps, ring_bytes;
    Schedule schedule;
    Divisor out_w, out_h, columns, groups;
    bool ragged; // some source's taps end within a piece
    // Without dependent launch a kernel can't load its weights early, so the last blocks of the one before bring them
    // into L2.
    const char *next_weights;
    int next_bytes, prefetching_blocks;
    MomentTable input_moments, output_moments;
};

// Of 16 bits; floats on tensor cores; floats on plain cores; integers of 8 bits.
enum Types { PAIRS = 1, WORDS = 2, PLAIN = 4, BYTES = 8 };

struct Tile {
    int m, n, warps_down, warps_across, teams, stages;
    int types;
    int blocks; // that must fit in a multiprocessor's registers
    bool persistent;

    __host__ __device__ constexpr int team_threads() const { return 32 * warps_down * warps_across; }
    __host__ __device__ constexpr int stage_bytes() const { return (m + n) * CI_ROW_BYTES; }
    // Without asynchronous copies a step waits in registers, which one stage more would not help.
    __host__ __device__ constexpr int stages_on(int arch) const { return arch < 80 ? 2 : stages; }
    __host__ __device__ constexpr int blocks_on(int arch) const {
        return arch < 80 && blocks * team_threads() > 256 ? blocks - 1 : blocks;
    }
    // With this many warps on a multiprocessor, there are no registers to load a slice ahead, and no need. Nor are
    // there any for a norm's moments.
    __host__ __device__ constexpr bool is_crowded_on(int arch) const { return blocks_on(arch) * team_threads() >= 384; }
    __host__ __device__ constexpr bool runs_on(int arch) const {
        return arch >= 80 || (!persistent && m * n + 32 * (m + n) <= 152 * team_threads());
    }
};

// All fit in 99 KB of shared memory.
constexpr Tile TILES[] = {
    {128, 128, 2, 2, 1, 3, PAIRS | WORDS | BYTES, 2},
    {96, 128, 2, 2, 1, 3, PAIRS, 2},
    {96, 128, 2, 2, 1, 2, PAIRS, 3},
    {64, 96, 2, 1, 2, 2, PAIRS, 1},
    {64, 96, 4, 1, 1, 4, PAIRS, 2},
    {128, 128, 2, 4, 1, 2, PAIRS | BYTES, 2},
    {256, 64, 4, 2, 1, 2, PAIRS | BYTES, 2},
    {128, 64, 2, 2, 1, 3, PAIRS | WORDS | BYTES, 2},
    {128, 32, 4, 1, 1, 3, PAIRS | WORDS | PLAIN | BYTES, 2},
    {64, 64, 2, 2, 1, 4, PAIRS | WORDS | PLAIN | BYTES, 2},
    {64, 64, 2, 2, 2, 3, PAIRS | WORDS, 1},
    {64, 32, 2, 1, 4, 2, PAIRS | WORDS | BYTES, 1},
    {32, 32, 1, 1, 4, 3, PAIRS | WORDS | PLAIN | BYTES, 1},
    {16, 32, 1, 1, 4, 4, PAIRS | WORDS | PLAIN, 1},
    {128, 128, 2, 2, 1, 3, PAIRS | WORDS | BYTES, 2, true},
};

template <class T>
constexpr Types TYPE_OF = sizeof(T) == 1             ? BYTES
                          : sizeof(T) == 2           ? PAIRS
                          : std::is_same_v<T, float> ? PLAIN
                                                     : WORDS;

// Each type is compiled in a file of its own.
template <class T>
cinfer_status enqueue(ci_step *step, int tile, ci_launch_shape shape, const Params &params);

} // namespace mma_product
