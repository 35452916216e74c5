// A convolution with few filters, in 16 bits. There an implicit GEMM spends its time loading each pixel once for every
// tap, or on the zeros that fill a step. A block of this kernel loads its tile once, with its halo, a chunk of channels
// at a time; a tap is then only an offset in ldmatrix's address, and one mma takes any two pieces of 8 channels.
//
// It also absorbs a nearest upsampling in front, by reading each pixel from where that would have. And it runs two
// layers that become such a convolution: a transposed one (phases.h), and a large strided filter over an image
// (cells.cuh).
#include "conv_transpose2d/phases.h"
#include "kernels/parts/schedule.cuh"
#include "kernels/product/any/cells.cuh"
#include "kernels/product/tiles.cuh"
#include "resize/resize.h"

#include <stdio.h>

namespace {

constexpr int MI = 4, WARP_PIXELS = 16 * MI, MOST_WARPS = 8, MOST_SLICES = 64;
constexpr int FRAGMENT_BYTES = 512; // the weights of one slice for 16 filters, in the order of mma's registers

struct Params {
    const uint4 *input, *weights;
    Output output;
    Schedule schedule;
    int in_h, in_w, source_h, source_w, zoom_bits; // the source is the input before any upsampling
    int pitch, channel_bytes;                      // the first in pieces
    int out_h, out_w, stride_h, stride_w, pad_top, pad_left;
    int tile_h, box_pieces, slot_bytes, box_bytes; // a pixel's slot has an odd number of pieces, against bank conflicts
    int chunks, slices;
    Divisor columns, across, down, tile_w, box_w, chunk_pieces;
    alignas(4) uint16_t offsets[MOST_SLICES][2]; // of a slice's two pieces from the window's corner, in pieces
    ci_phases phases;                            // zeroed, unless the convolution is transposed
    Divisor phase_channels, cell_w;
};

struct Tile {
    int column, x, y, image;

    __device__ Tile(const Params &p, uint32_t number) {
        column = p.columns.take_remainder(number);
        x = p.across.take_remainder(number) * p.tile_w.value;
        y = p.down.take_remainder(number) * p.tile_h;
        image = number;
    }
};

// Shared memory has the box of pixels, and then the chunk's weights.
template <int PAIRS>
CI_DEVICE void fetch_weights(const Params &p, const Tile &tile, int chunk) {
    const int count = p.slices * PAIRS * FRAGMENT_BYTES / 16;
    const uint4 *from = p.weights + (tile.column * p.chunks + chunk) * count;
#pragma unroll 2
    for (int i = threadIdx.x; i < count; i += blockDim.x)
        copy_async(shared_address(shared_memory()) + p.box_bytes + 16 * i, from + i);
}

CI_DEVICE void fetch_box(const Params &p, const Tile &tile, int chunk) {
    const int top = tile.y * p.stride_h - p.pad_top, left = tile.x * p.stride_w - p.pad_left;
    const uint4 *image = p.input + (int64_t)tile.image * p.source_h * p.source_w * p.pitch;
#pragma unroll 2
    for (int i = threadIdx.x; i < p.box_pieces; i += blockDim.x) {
        uint32_t slot = i;
        const int within = p.chunk_pieces.take_remainder(slot), piece = chunk * p.chunk_pieces.value + within;
        uint32_t y = slot;
        const uint32_t x = p.box_w.take_remainder(y) + left;
        y += top;
        const int bytes =
            y < (uint32_t)p.in_h && x < (uint32_t)p.in_w ? max(min(p.channel_bytes - 16 * piece, 16), 0) : 0;
        copy_async(shared_address(shared_memory()) + slot * p.slot_bytes + 16 * within,
                   image + (((y >> p.zoom_bits) * p.source_w + (x >> p.zoom_bits)) * p.pitch + piece), bytes);
    }
}

// A lane's sums for 16 filters are four adjacent channels, in each of two rows of each 16 pixels.
template <class T, int PAIRS>
CI_DEVICE void multiply(float (&sums)[MI][2 * PAIRS][4], const Params &p, const uint32_t (&corners)[MI]) {
    const uint4 *weights = (const uint4 *)(shared_memory() + p.box_bytes) + threadIdx.x % 32;
#pragma unroll 2
    for (int slice = 0; slice < p.slices; slice++, weights += 32 * PAIRS) {
        const uint32_t both = *(const uint32_t *)p.offsets[slice],
                       offset = 16 * (threadIdx.x & 16 ? both >> 16 : both & 0xffff);
        uint32_t a[MI][4];
#pragma unroll
        for (int i = 0; i < MI; i++)
            load_matrices(a[i], corners[i] + offset);
#pragma unroll
        for (int j = 0; j < PAIRS; j++) {
            const uint4 b = weights[32 * j];
#pragma unroll
            for (int i = 0; i < MI; i++)
                mma<T>(sums[i][2 * j], a[i], b.x, b.y), mma<T>(sums[i][2 * j + 1], a[i], b.z, b.w);
        }
    }
}

// Where one of this lane's rows of sums lies in the image. False if it is outside the image or the tile.
CI_DEVICE bool locate(const Params &p, const Tile &tile, int row, int &y, int &x) {
    uint32_t line = threadIdx.x / 32 * WARP_PIXELS + 8 * row + threadIdx.x % 32 / 4;
    x = tile.x + p.tile_w.take_remainder(line), y = tile.y + line;
    return (int)line < p.tile_h && y < p.out_h && x < p.out_w;
}

// A transposed convolution's rows are cells, and each four of its filters belong to one pixel of those.
template <class T, int PAIRS>
CI_DEVICE void store_phases(const uint32_t *words, const Params &p, const Tile &tile, int filter) {
    const ci_phases &s = p.phases;
    int down[PAIRS], right[PAIRS];
    T *channels[PAIRS];
#pragma unroll
    for (int j = 0; j < PAIRS; j++) {
        uint32_t phase = filter + 16 * j;
        channels[j] = (T *)p.output.data + p.phase_channels.take_remainder(phase);
        right[j] = p.cell_w.take_remainder(phase) - s.left;
        down[j] = (int)phase < s.cell_h ? (int)phase - s.top : s.height; // past the last filter, no row exists
    }
#pragma unroll
    for (int row = 0; row < 2 * MI; row++) {
        int cell_y, cell_x;
        const bool exists = locate(p, tile, row, cell_y, cell_x);
#pragma unroll
        for (int j = 0; j < PAIRS; j++, words += 2) {
            const uint32_t y = cell_y * s.cell_h + down[j], x = cell_x * s.cell_w + right[j];
            if (exists && y < (uint32_t)s.height && x < (uint32_t)s.width)
                *(uint2 *)(channels[j] + ((tile.image * s.height + y) * s.width + x) * p.output.pitch) =
                    make_uint2(words[0], words[1]);
        }
    }
}

template <class T, int PAIRS>
CI_DEVICE void finish(const float (&sums)[MI][2 * PAIRS][4], const Params &p, const Tile &tile, int channel) {
    constexpr int QUADS = 2 * MI * PAIRS;
    const Output &o = p.output;
    // Visits the place of each four channels that this lane has, and says whether it exists.
    const auto for_quads = [&](const void *data, int64_t pitch, auto visit) {
#pragma unroll
        for (int row = 0; row < 2 * MI; row++) {
            int y, x;
            const bool exists = locate(p, tile, row, y, x);
            T *pixel = (T *)data + (((uint32_t)tile.image * p.out_h + y) * p.out_w + x) * pitch + channel;
#pragma unroll
            for (int j = 0; j < PAIRS; j++)
                visit(row * PAIRS + j, exists && channel + 16 * j < o.channels, (uint2 *)(pixel + 16 * j));
        }
    };
    float values[4 * QUADS];
    uint32_t words[2 * QUADS];
#pragma unroll
    for (int i = 0; i < 4 * QUADS; i++)
        values[i] = sums[i / 4 / PAIRS / 2][i / 4 % PAIRS * 2 + i / 2 % 2][i / 4 / PAIRS % 2 * 2 + i % 2];
    const auto residual = [&](uint32_t *to) {
        for_quads(o.residual, o.residual_pitch, [&](int quad, bool exists, const uint2 *from) {
            const uint2 pair = exists ? *from : uint2{};
            to[2 * quad] = pair.x, to[2 * quad + 1] = pair.y;
        });
    };
    finish_sums<T>(o.activation, o.residual_place, values, residual, words);
    if (p.phases.channels)
        return store_phases<T, PAIRS>(words, p, tile, channel);
    for_quads(o.data, o.pitch, [&](int quad, bool exists, uint2 *to) {
        if (exists)
            *to = make_uint2(words[2 * quad], words[2 * quad + 1]);
    });
}

// A block makes 16 * PAIRS channels of one tile. Other blocks on its multiprocessor work while it waits for a chunk.
template <class T, int PAIRS>
__global__ __launch_bounds__(32 * MOST_WARPS, PAIRS == 1   ? 3
                                              : PAIRS == 2 ? 2
                                                           : 1) void convolve(const __grid_constant__ Params p) {
    if (!Element<T>::MULTIPLIED)
        return;
    // Before the wait: the first weights, the shift, and the corner of each window that this lane names to ldmatrix.
    const Tile tile(p, p.schedule.tile(blockIdx.x));
    const int channel = tile.column * 16 * PAIRS + threadIdx.x % 4 * 4;
    fetch_weights<PAIRS>(p, tile, 0);
    float sums[MI][2 * PAIRS][4];
    uint32_t corners[MI];
#pragma unroll
    for (int i = 0; i < MI; i++) {
        uint32_t y = min(threadIdx.x / 32 * WARP_PIXELS + 16 * i + threadIdx.x % 16, p.tile_h * p.tile_w.value - 1);
        const int x = p.tile_w.take_remainder(y);
        corners[i] = shared_address(shared_memory()) + (y * p.stride_h * p.box_w.value + x * p.stride_w) * p.slot_bytes;
#pragma unroll
        for (int j = 0; j < 8 * PAIRS; j++)
            sums[i][j / 4][j % 4] =
                ((const Vector<float, 4> *)(p.output.shift + channel + j / 8 * 16))->at[j / 4 % 2 * 2 + j % 2];
    }
    wait_for_inputs();
    release_next_kernel();

    for (int chunk = 0; chunk < p.chunks; chunk++) {
        if (chunk) {
            __syncthreads();
            fetch_weights<PAIRS>(p, tile, chunk);
        }
        fetch_box(p, tile, chunk);
        copy_commit();
        copy_wait<0>();
        __syncthreads();
        multiply<T, PAIRS>(sums, p, corners);
    }
    finish<T, PAIRS>(sums, p, tile, channel);
}

// ---------------------------------------------------------------- the host

struct Variant {
    int tile_h, tile_w, pairs, chunk_pieces;
};

struct State {
    Params params;
    ci_product product;
    ci_pixels source;
    int zoom_bits;
    ci_phases phases;
    Cells cells;
    Variant variant;
};

struct Layout {
    int columns, chunks, slices, box_h, box_w, slot_bytes, box_bytes;
    int64_t across, down, blocks;
    ci_launch_shape shape;

    Layout(const ci_product &c, const Variant &v) {
        columns = (int)ci_ceil_div(c.out_channels, 16 * v.pairs);
        chunks = (int)ci_ceil_div(c.in_channels, 8 * v.chunk_pieces);
        slices = (c.kernel_h * c.kernel_w * v.chunk_pieces + 1) / 2;
        box_h = (v.tile_h - 1) * c.stride_h + (c.kernel_h - 1) * c.dilation_h + 1;
        box_w = (v.tile_w - 1) * c.stride_w + (c.kernel_w - 1) * c.dilation_w + 1;
        slot_bytes = 16 * (v.chunk_pieces | 1), box_bytes = box_h * box_w * slot_bytes;
        across = ci_ceil_div(c.out_w, v.tile_w), down = ci_ceil_div(c.out_h, v.tile_h),
        blocks = c.batch * across * down * columns;
        shape = {dim3((unsigned)blocks), 32 * (int)ci_ceil_div(v.tile_h * v.tile_w, WARP_PIXELS),
                 box_bytes + slices * v.pairs * FRAGMENT_BYTES};
    }
};

// Infinite for a variant that doesn't fit. A step of ci_narrow_cost is a chunk.
double estimate(ci_step *step, const State &s, const Variant &v) {
    const ci_product &c = s.product;
    const ci_device &device = step->context->device;
    const Layout l(c, v);
    if (l.slices > MOST_SLICES || l.shape.shared_bytes > ci_min(device.shared_bytes, 99 << 10) || l.blocks > INT32_MAX)
        return INFINITY;
    const int warps = l.shape.threads / 32, resident_warps = v.pairs == 1 ? 24 : v.pairs == 2 ? 16 : 12;
    double *work = describe_tile(step, c, warps * WARP_PIXELS, 16 * v.pairs, device.rates.mma_flops);
    work[CI_WORK_MATH] *= l.slices / 4.0;
    work[CI_WORK_LOADS] =
        transfer_time(step, l.box_h * l.box_w * v.chunk_pieces * 16 + l.slices * v.pairs * FRAGMENT_BYTES);
    work[CI_WORK_OWN] =
        transfer_time(step, warps * l.slices * (MI * (c.stride_w % 2 ? 1 : 2) + v.pairs) * FRAGMENT_BYTES) / 2;
    work[CI_WORK_BLOCKS] = (double)l.blocks / device.multiprocessors;
    work[CI_WORK_RESIDENT] = (double)ci_max(
        ci_min(device.multiprocessor_shared_bytes / (l.shape.shared_bytes + 1024), resident_warps / warps), 1);
    work[CI_WORK_STEPS] = l.chunks, work[CI_WORK_STAGES] = warps;
    work[CI_WORK_OTHER_TIME] = s.cells.patches.cost(step);
    return ci_estimate(&ci_narrow_cost, work);
}

// For each number of warps, the best tile and chunk.
void offer_tiles(ci_step *step, State &s) {
    const ci_product &c = s.product;
    const auto balanced = [](int total, int most) { return (int)ci_ceil_div(total, ci_ceil_div(total, most)); };
    const int pairs = balanced((int)ci_ceil_div(c.out_channels, 16), 3), pieces = (int)ci_ceil_div(c.in_channels, 8);
    Variant previous = {};
    for (int warps : {1, 2, 4, MOST_WARPS}) {
        double least = INFINITY;
        for (int width : {8, 16, 32})
            for (int chunk : {2, 4, 6, 9}) {
                const int tile_w = balanced(c.out_w, width);
                const Variant v = {balanced(c.out_h, warps * WARP_PIXELS / tile_w), tile_w, pairs,
                                   balanced(pieces, chunk)};
                if (const double cost = estimate(step, s, v); cost < least)
                    least = cost, s.variant = v;
            }
        const Variant &v = s.variant;
        if (least < INFINITY && memcmp(&v, &previous, sizeof v) != 0)
            ci_offer_variant(step, estimate(step, s, previous = v), "%dx%d by %d chunk %d", v.tile_h, v.tile_w,
                             16 * v.pairs, 8 * v.chunk_pieces);
    }
}

// Covers a resize before the product that repeats each pixel 2, 4 or 8 times along both axes.
bool absorb_upsampling(ci_step *step, State &s) {
    ci_node *resize = s.product.input.node;
    if (!ci_node_is(resize, "resize") || !ci_sole_reader(resize))
        return false;
    for (s.zoom_bits = 1; s.zoom_bits <= 3; s.zoom_bits++)
        if (ci_resize_repeats(resize, 1 << s.zoom_bits)) {
            s.source = {resize->inputs[0],
                        ci_tensor_pitch(&resize->inputs[0]->tensor, ci_order_channels_last(4), s.product.in_channels)};
            return (double)s.product.in_h * s.product.in_w * (double)s.source.pitch < INT32_MAX &&
                   ci_cover(step, resize);
        }
    return false;
}

bool fits(const ci_product &c) {
    return c.groups == 1 && (int64_t)c.kernel_h * c.kernel_w <= MOST_SLICES && c.in_channels <= 4096 &&
           ci_max(c.stride_h, c.stride_w) <= 4 && ci_max(c.dilation_h, c.dilation_w) <= 8 &&
           (double)c.in_h * c.in_w * (double)c.input.pitch <= INT32_MAX;
}

// Other kernels are better at a pointwise or wide convolution, but none of them takes a transposed one.
bool match(ci_step *step, State &s) {
    ci_product &c = s.product;
    if (ci_node_is(step->node, "conv_transpose2d"))
        return ci_phases_match(step, &c, &s.phases);
    if (!ci_product_match(step, step->node, CI_TAKE_ALL, &c) || (c.kernel_h == 1 && c.kernel_w == 1) ||
        c.out_channels > 96)
        return false;
    s.cells.match(step, c);
    return true;
}

void propose(ci_step *step) {
    State &s = *(State *)step->state;
    if (!multiplies_16_bits(step) || !match(step, s) || !fits(s.product))
        return;
    s.source = s.product.input;
    offer_tiles(step, s);
    if (absorb_upsampling(step, s))
        offer_tiles(step, s);
}

struct Packing {
    const State &state;
    char *memory;
};

// [column][chunk][slice][16 filters][lane]: a lane has two channels of both pieces for one mma, then for the other.
void pack_filter(void *argument, int k, const float *filter, int64_t count) {
    const auto &[s, memory] = *(const Packing *)argument;
    const ci_product &c = s.product;
    const Variant &v = s.variant;
    const Layout l(c, v);
    const int pieces = (int)(count / 8 / c.kernel_h / c.kernel_w), column = k % 16 / 4 * 2 + k % 2;
    for (int at = 0; at < count; at += 2) {
        const int piece = at / 8 % pieces, place = at / 8 / pieces * v.chunk_pieces + piece % v.chunk_pieces;
        const int fragment = ((k / 16 / v.pairs * l.chunks + piece / v.chunk_pieces) * l.slices + place / 2) * v.pairs +
                             k / 16 % v.pairs;
        char *word =
            memory + (size_t)fragment * FRAGMENT_BYTES + (4 * column + at / 2 % 4) * 16 + k / 2 % 2 * 8 + place % 2 * 4;
        ci_from_floats(word, c.head->tensor.dtype, filter + at, 2);
    }
}

cinfer_status pack_filters(const void *state, void *memory) {
    const State &s = *(const State *)state;
    Packing packing = {s, (char *)memory};
    if (s.cells.patches.source)
        return s.cells.visit_filters(8, pack_filter, &packing);
    return (s.phases.channels ? ci_phases_visit_filters : ci_product_visit_filters)(&s.product, 8, pack_filter,
                                                                                    &packing);
}

cinfer_status prepare(ci_step *step) {
    State &s = *(State *)step->state;
    const ci_product &c = s.product;
    const Variant &v = s.variant;
    const Layout l(c, v);
    Params &p = s.params;
    p = {(const uint4 *)(s.cells.patches.source ? step->scratch : ci_pixels_data(s.source)),
         nullptr,
         Output::of(c),
         Schedule::of(step, l.blocks),
         c.in_h,
         c.in_w,
         c.in_h >> s.zoom_bits,
         c.in_w >> s.zoom_bits,
         s.zoom_bits,
         (int)(s.source.pitch / 8),
         2 * c.in_channels,
         c.out_h,
         c.out_w,
         c.stride_h,
         c.stride_w,
         c.pad_top,
         c.pad_left,
         v.tile_h,
         l.box_h * l.box_w * v.chunk_pieces,
         l.slot_bytes,
         l.box_bytes,
         l.chunks,
         l.slices,
         Divisor::of(l.columns),
         Divisor::of(l.across),
         Divisor::of(l.down),
         Divisor::of(v.tile_w),
         Divisor::of(l.box_w),
         Divisor::of(v.chunk_pieces)};
    for (int i = 0; i < 2 * l.slices; i++) {
        const int place = (int)ci_min(i, c.kernel_h * c.kernel_w * v.chunk_pieces - 1); // an odd last piece meets zeros
        const int tap = place / v.chunk_pieces,
                  slot = tap / c.kernel_w * c.dilation_h * l.box_w + tap % c.kernel_w * c.dilation_w;
        p.offsets[i / 2][i % 2] = (uint16_t)(slot * l.slot_bytes / 16 + place % v.chunk_pieces);
    }
    if (s.phases.channels)
        p.phases = s.phases, p.phase_channels = Divisor::of(s.phases.channels), p.cell_w = Divisor::of(s.phases.cell_w);
    char tag[48];
    snprintf(tag, sizeof tag, "%d taps in chunks of %d by %d", c.kernel_h * c.kernel_w, v.chunk_pieces, v.pairs);
    CI_TRY(ci_product_constant(step, &c, tag, (size_t)l.columns * l.chunks * l.slices * v.pairs * FRAGMENT_BYTES,
                               pack_filters, &s, (const void **)&p.weights));
    return (s.phases.channels ? ci_phases_shift : ci_product_shift)(step, &c, &p.output.shift);
}

cinfer_status run(ci_step *step) {
    const State &s = *(State *)step->state;
    CI_TRY(s.cells.patches.gather(step));
    return with_16_bits(step->node->tensor.dtype, [&]<class T>() {
        return with_index<3>(s.variant.pairs - 1, [&]<int I>() {
            return launch(step, convolve<T, I + 1>, Layout(s.product, s.variant).shape, s.params);
        });
    });
}

} // namespace

extern "C" const ci_impl ci_product_narrow = {"product_narrow", CI_NATIVE, sizeof(State), propose, prepare, run};
