// The phases of the block kernel. A thread block maps its tile once, and then takes one chunk of channels at a time
// through the rest. conv2d_block.cu has their order, and block.h the terms.
//
//     input --fetch--> in_at --expand--> wide_at --filter--> out_at --project, or write--> output
//
// Without an expansion, the input is fetched straight to wide_at. ci_tiling places the regions of shared memory:
//
//     CI_SHARED_HEAD   an OutputSlot for each slot of the tile
//     sources_at       an InputPixel for each pixel of the window
//     in_at            [input planes][window's pixels]
//     wide_at          [chunk's planes][lines][slots], with the filter's padding; two buffers if it is fetched
//     out_at           [chunk's planes][tile's slots]
//     weights_at       two buffers of a chunk's weights: to expand, to filter, to project
#pragma once

#include "kernels/product/sm80/block_filter.cuh"
#include "kernels/product/sm80/project.cuh"

// Values of BlockParams::filter.
constexpr int GROUPED = 0;
CI_INLINE int depthwise(int kernel, int stride) { return 10 * kernel + stride; }

struct BlockParams {
    const uint16_t *input; // [batch][in_h][in_w][in_pitch]
    uint16_t *output;      // [batch][out_h][out_w][out_pitch]: the filter's, unless it is projected
    float *partial_sums;   // [batch][tiles][groups * CI_GROUP], for a squeeze
    const char *expand_weights, *filter_weights;
    int in_pitch, out_pitch;
    int in_h, in_w, in_channels, out_h, out_w, channels, groups;
    int kernel, stride, pad_top, pad_left;
    int filter;
    Divisor span, tiles_x, tiles_y;
    ci_tiling tiling;
    ci_block_records records;
    ci_activation expand_activation, filter_activation;
    ProjectParams project; // its `patches` and `split` are always set
};

// Division of a number below 2^12 by one below 2^8 that differs between blocks.
struct SmallDivisor {
    uint32_t value, inverse;

    CI_DEVICE SmallDivisor of(int divisor) { return {(uint32_t)divisor, (1u << 20) / max(divisor, 1) + 1}; }
    __device__ int quotient(uint32_t x) const { return x * inverse >> 20; }
};

// ---------------------------------------------------------------- map: two tables, which the other phases look up

struct alignas(8) OutputSlot {
    int pixel;  // its number in the output, or -1
    int corner; // the offset of its top-left tap in a wide plane
};

struct alignas(8) InputPixel {
    int distance; // in elements, from the window's origin
    int slot;     // its offset in a wide plane
};

CI_DEVICE OutputSlot &output_slot(int slot) { return shared_at<OutputSlot>(CI_SHARED_HEAD + slot * 8); }
CI_DEVICE InputPixel &input_pixel(const ci_tiling &t, int number) {
    return shared_at<InputPixel>(t.sources_at + number * 8);
}

// A block's output pixels, cut off at the image's edges.
struct Tile {
    int image, y, x, height, width;

    CI_DEVICE Tile numbered(const BlockParams &p, uint32_t number) {
        const ci_tiling &t = p.tiling;
        const int x = p.tiles_x.take_remainder(number) * t.tile_w, y = p.tiles_y.take_remainder(number) * t.tile_h;
        return {(int)number, y, x, min(t.tile_h, p.out_h - y), min(t.tile_w, p.out_w - x)};
    }
    CI_DEVICE int pixel(int slot) { return output_slot(slot).pixel; }
};

// The input pixels that a tile reads, without the padding.
struct Window {
    const uint16_t *origin;
    int count;
    SmallDivisor patches;
};

// A thread for each slot. A patch's slots are the upper rows of its two strips, and then their lower rows.
CI_DEVICE void map_outputs(const BlockParams &p, const Tile &tile) {
    const ci_tiling &t = p.tiling;
    if ((int)threadIdx.x >= t.patches * CI_PATCH)
        return;
    const int strip = threadIdx.x / CI_PATCH * 2 + threadIdx.x / 8 % 2, row = strip >> t.log_columns;
    const int x = (strip - (row << t.log_columns)) * 8 + threadIdx.x % 8, y = row * 2 + threadIdx.x / 16 % 2;
    const bool exists = x < tile.width && y < tile.height;
    output_slot(threadIdx.x) = {.pixel = exists ? (tile.image * p.out_h + tile.y + y) * p.out_w + tile.x + x : -1,
                                .corner = y * p.stride * p.stride * t.line + x * CI_SLOT_BYTES};
}

CI_DEVICE Window map_inputs(const BlockParams &p, const Tile &tile) {
    const ci_tiling &t = p.tiling;

    // What the taps reach, and the part of that within the image.
    const int top = tile.y * p.stride - p.pad_top, left = tile.x * p.stride - p.pad_left;
    const int full_h = (tile.height - 1) * p.stride + p.kernel, full_w = (tile.width - 1) * p.stride + p.kernel;
    const int skip_y = max(-top, 0), skip_x = max(-left, 0), width = max(min(full_w, p.in_w - left) - skip_x, 0);
    const int count = width * max(min(full_h, p.in_h - top) - skip_y, 0), patches = (count + CI_PATCH - 1) / CI_PATCH;

    // Under a stride of 2, a row's even columns come before its odd ones, as they do in a wide plane. The pixels that
    // fill up the last patch go to the spare slots that end a plane.
    const SmallDivisor rows = SmallDivisor::of(width);
#pragma unroll 1
    for (int number = threadIdx.x; number < patches * CI_PATCH; number += BLOCK_THREADS) {
        const int y = rows.quotient(number), spread = (number - y * width) * p.stride, odd = p.stride - 1;
        const int x = spread < width ? spread : spread - ((width + 1) & ~1) + 1, column = x + skip_x;
        const int slot = ((y + skip_y) * p.stride + (column & odd)) * t.line + (column >> odd) * CI_SLOT_BYTES;
        const int spare = t.wide_plane - (CI_PATCH - lane_index()) * CI_SLOT_BYTES;
        input_pixel(t, number) =
            number < count ? InputPixel{(y * p.in_w + x) * p.in_pitch, slot} : InputPixel{0, spare};
    }

    // No later phase writes the padding, so its zeros last for every chunk.
    if (threadIdx.x == 0)
        shared_at<uint4>(ZEROS_AT) = {};
    if (count < full_h * full_w)
#pragma unroll 2
        for (int at = t.wide_at + threadIdx.x * 16; at < t.out_at; at += BLOCK_THREADS * 16)
            shared_at<uint4>(at) = {};

    const int64_t first = ((int64_t)tile.image * p.in_h + top + skip_y) * p.in_w + left + skip_x;
    return {p.input + first * p.in_pitch, count, SmallDivisor::of(patches)};
}

// ---------------------------------------------------------------- fetch: input -> in_at or wide_at

// Starts to load `planes` planes from channel `first` on: in order for an expansion, else into the filter's slots.
CI_DEVICE void fetch_window(const BlockParams &p, const Window &window, int to, int plane_bytes, int first,
                            int planes) {
    fetch_planes(p.tiling.log_lanes, window.count, planes, plane_bytes, p.in_channels - first, [&](int number) {
        const InputPixel pixel = input_pixel(p.tiling, number);
        return PixelCopy{to + (p.records.expand ? number * CI_SLOT_BYTES : pixel.slot),
                         window.origin + (pixel.distance + first)};
    });
}

// ---------------------------------------------------------------- expand: in_at -> wide_at

// GROUPS groups of one patch. A group's weights are a fragment for each input group, and then its shift.
template <class T, int GROUPS>
CI_DEVICE void expand_patch(const BlockParams &p, int patch, int weights_at, int slot_at) {
    const ci_tiling &t = p.tiling;
    const int shift_at = weights_at + p.records.expand - CI_SHIFT_BYTES;
    Sums sums[GROUPS];
    for (int j = 0; j < GROUPS; j++)
        start_sums(sums[j], shift_at + j * p.records.expand);
    uint32_t address = patch_address(t.in_at + patch * CI_PATCH * CI_SLOT_BYTES, t.in_plane);
    const auto add_group = [&] {
        uint32_t pixels[2][4];
        load_patch(pixels, address);
        for (int j = 0; j < GROUPS; j++)
            multiply<T>(sums[j], pixels, load_fragment(weights_at + j * p.records.expand));
        address += 2 * t.in_plane;
        weights_at += CI_FRAGMENT_BYTES;
    };
    add_group(); // apart from the loop, so that it reads the shifts where they are
#pragma unroll 1
    while (weights_at < shift_at)
        add_group();
#pragma unroll
    for (int j = 0; j < GROUPS; j++)
        store_patch<T>(sums[j], p.expand_activation, slot_at + 2 * j * t.wide_plane, t.wide_plane);
}

// The warps deal out patches by groups. With PAIRS, each takes two groups at a time if that leaves no warp idle.
template <class T, bool PAIRS>
CI_DEVICE void expand(const BlockParams &p, SmallDivisor patches, int weights_at, int groups) {
    const ci_tiling &t = p.tiling;
    const int paired = PAIRS && patches.value * groups > 3 * CI_BLOCK_WARPS / 2;
    const int items = patches.value * ((groups + paired) >> paired);
#pragma unroll 1
    for (int item = warp_index(); item < items; item += CI_BLOCK_WARPS) {
        const int column = patches.quotient(item), patch = item - column * patches.value, group = column << paired;
        const int slot = input_pixel(t, patch * CI_PATCH + lane_index()).slot;
        const int slot_at = t.wide_at + 2 * group * t.wide_plane + slot, at = weights_at + group * p.records.expand;
        if (paired && group + 1 < groups)
            expand_patch<T, 2>(p, patch, at, slot_at);
        else
            expand_patch<T, 1>(p, patch, at, slot_at);
    }
}

// ---------------------------------------------------------------- filter: wide_at -> out_at

// SMALL leaves out all but the depthwise filters of 3 and 5, which need the fewest registers. A grouped filter starts
// from the first group of its run.
template <class T, bool SMALL>
CI_DEVICE void filter_patch(const BlockParams &p, Sums &sums, int corner_at, int group, int weights_at) {
    const int line = p.tiling.line, plane = p.tiling.wide_plane, from = corner_at + 2 * group * plane;
    if (p.filter == depthwise(3, 1))
        filter_depthwise<T, 3, 1>(sums, from, line, plane, weights_at);
    else if (p.filter == depthwise(5, 1))
        filter_depthwise<T, 5, 1>(sums, from, line, plane, weights_at);
    else if (p.filter == depthwise(3, 2))
        filter_depthwise<T, 3, 2>(sums, from, line, plane, weights_at);
    else if (SMALL || p.filter == depthwise(5, 2))
        filter_depthwise<T, 5, 2>(sums, from, line, plane, weights_at);
    else if (p.filter == depthwise(7, 1))
        filter_depthwise<T, 7, 1>(sums, from, line, plane, weights_at);
    else if (p.filter == depthwise(7, 2))
        filter_depthwise<T, 7, 2>(sums, from, line, plane, weights_at);
    else if (const int run = corner_at + 2 * p.span.quotient(group) * p.span.value * plane; p.stride == 1)
        filter_grouped<T, 1>(sums, run, line, plane, weights_at, p.span.value);
    else
        filter_grouped<T, 2>(sums, run, line, plane, weights_at, p.span.value);
}

// The warps deal out patches by groups.
template <class T, bool SMALL>
CI_DEVICE void filter(const BlockParams &p, int wide_at, int weights_at, int groups) {
    const ci_tiling &t = p.tiling;
#pragma unroll 1
    for (int item = warp_index(); item < t.patches * groups; item += CI_BLOCK_WARPS) {
        uint32_t group = item;
        const int patch = p.project.patches.take_remainder(group), at = weights_at + group * p.records.filter;
        Sums sums;
        const int corner = output_slot(patch * CI_PATCH + lane_index() % 16).corner;
        filter_patch<T, SMALL>(p, sums, wide_at + corner, group, at);
        const int slot = (patch * CI_PATCH + lane_index()) * CI_SLOT_BYTES;
        store_patch<T>(sums, p.filter_activation, t.out_at + 2 * group * t.out_plane + slot, t.out_plane);
    }
}

// ---------------------------------------------------------------- write: out_at -> output and partial sums

// Writes the filter's results for `groups` groups from `first` on. A warp takes two groups of one patch.
CI_DEVICE void write_out(const BlockParams &p, int first, int groups) {
    const ci_tiling &t = p.tiling;
#pragma unroll 1
    for (int item = warp_index(); item < t.patches * ((groups + 1) / 2); item += CI_BLOCK_WARPS) {
        uint32_t pair = item;
        const int slot = p.project.patches.take_remainder(pair) * CI_PATCH + lane_index() / 4;
        const int plane = pair * 4 + lane_index() % 4, channel = first * CI_GROUP + plane * 8;
        if (plane >= 2 * groups || channel >= p.channels)
            continue;
#pragma unroll
        for (int octet = 0; octet < 4; octet++) {
            const uint4 values = shared_at<uint4>(t.out_at + plane * t.out_plane + (slot + octet * 8) * CI_SLOT_BYTES);
            const int pixel = Tile::pixel(slot + octet * 8);
            if (pixel >= 0)
                *(uint4 *)(p.output + (int64_t)pixel * p.out_pitch + channel) = values;
        }
    }
}

// Sums each channel of the filter's results over the tile, as a product with ones. A slot without a pixel is replaced
// by the one of zeros that starts shared memory. The last warps do this, since the first have the most other work.
template <class T>
CI_DEVICE void sum_channels(const BlockParams &p, float *to, int groups) {
    const ci_tiling &t = p.tiling;
    const uint32_t ones = pack<T>(1, 1);
#pragma unroll 1
    for (int group = CI_BLOCK_WARPS - 1 - warp_index(); group < groups; group += CI_BLOCK_WARPS) {
        const int plane_at = t.out_at + (2 * group + lane_index() / 8 % 2) * t.out_plane;
        float sums[2][4] = {};
#pragma unroll 1
        for (int patch = 0; patch < t.patches; patch++)
#pragma unroll
            for (int m = 0; m < 2; m++) {
                const int slot = patch * CI_PATCH + m * 16 + lane_index() / 16 * 8 + lane_index() % 8;
                uint32_t values[4];
                load_matrices_transposed(
                    values, address_of(Tile::pixel(slot) < 0 ? ZEROS_AT : plane_at + slot * CI_SLOT_BYTES));
                mma<T>(sums[m], values, ones, ones);
            }
        if (lane_index() % 4 == 0) {
            to[group * CI_GROUP + lane_index() / 4] = sums[0][0] + sums[1][0];
            to[group * CI_GROUP + lane_index() / 4 + 8] = sums[0][2] + sums[1][2];
        }
    }
}
