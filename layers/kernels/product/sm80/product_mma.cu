// A product as an implicit GEMM on the tensor cores of sm_80 and later: rows are output pixels, columns are output
// channels, and the sum runs over taps and input channels, 64 at a time, through a ring of cp.async stages.
#include "kernels/parts/epilogue.cuh"
#include "kernels/product/impls.h"

#include <math.h>

namespace {

constexpr int THREADS = 128, STAGES = 3, DEPTH = 64, ROW_BYTES = 2 * DEPTH;

struct Params {
    ci_product p;
    Outlet outlet;
    const half *input, *weights;
    float *partials;           // [split][pixel][padded channel], or null if the sum isn't split
    int group_in, group_out;   // channels of a group
    int pieces, steps, splits; // the sum's length in pieces of 8 channels and in stages, and its parts
    Divisor tap_pieces, kernel_w, out_w, out_h, columns, groups;
};

__host__ __device__ int64_t partial_at(const Params &q, int split, int pixel, int channel) {
    return ((int64_t)split * q.outlet.pixels + pixel) * ((q.outlet.channels + 7) & ~7) + channel;
}

// Four warps, WM by WN of them, share a BM by BN tile. blockIdx.y is the part of a split sum.
template <int BM, int BN, int WM>
__global__ __launch_bounds__(THREADS) void multiply(const __grid_constant__ Params q) {
#if CI_ARCH >= 80
    constexpr int WN = 4 / WM, MI = BM / WM / 16, NI = BN / WN / 8, STAGE_BYTES = (BM + BN) * ROW_BYTES;
    constexpr int ROWS_AT_ONCE = THREADS / 8;
    const ci_product &p = q.p;
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, line = threadIdx.x / 8;
    uint32_t tile = blockIdx.x;
    const int first_column = q.columns.take_remainder(tile) * BN, group = q.groups.take_remainder(tile),
              first_pixel = tile * BM;
    const int first_step = (int)((int64_t)blockIdx.y * q.steps / q.splits);
    const int steps = (int)((int64_t)(blockIdx.y + 1) * q.steps / q.splits) - first_step;

    // A thread copies the same 16 bytes of every 16th row. Rows are swizzled, so that ldmatrix meets no conflicts.
    struct {
        int image, top, left; // `image` is the number of its first pixel
    } windows[BM / ROWS_AT_ONCE];
#pragma unroll
    for (int i = 0; i < BM / ROWS_AT_ONCE; i++) {
        uint32_t rest = min(first_pixel + i * ROWS_AT_ONCE + line, q.outlet.pixels - 1);
        windows[i].left = q.out_w.take_remainder(rest) * p.stride_w - p.pad_left;
        windows[i].top = q.out_h.take_remainder(rest) * p.stride_h - p.pad_top;
        windows[i].image = rest * p.in_h * p.in_w;
    }
    const uint32_t ring = shared_address(shared_memory());
    const auto fetch = [&](int step) {
        const uint32_t to = ring + step % STAGES * STAGE_BYTES + line * ROW_BYTES + (threadIdx.x % 8 ^ line % 8) * 16;
        const int piece = (first_step + step) * 8 + threadIdx.x % 8;
        uint32_t tap = piece;
        const int channel = q.tap_pieces.take_remainder(tap) * 8;
        const int dx = q.kernel_w.take_remainder(tap) * p.dilation_w, dy = tap * p.dilation_h;
        const int bytes = piece < q.pieces ? min(16, 2 * (q.group_in - channel)) : 0;
        const half *from = q.input + group * q.group_in + channel;
#pragma unroll
        for (int i = 0; i < BM / ROWS_AT_ONCE; i++) {
            const uint32_t y = windows[i].top + dy, x = windows[i].left + dx;
            const bool inside = y < (uint32_t)p.in_h && x < (uint32_t)p.in_w;
            copy_async(to + i * ROWS_AT_ONCE * ROW_BYTES,
                       from + (inside ? windows[i].image + y * p.in_w + x : 0) * p.input.pitch, inside ? bytes : 0);
        }
#pragma unroll
        for (int i = 0; i < BN / ROWS_AT_ONCE; i++) {
            const int filter =
                group * q.group_out + min(first_column + adjacent_channel(i * ROWS_AT_ONCE + line), q.group_out - 1);
            copy_async_if(to + (BM + i * ROWS_AT_ONCE) * ROW_BYTES,
                          q.weights + ((int64_t)filter * q.pieces + min(piece, q.pieces - 1)) * 8, bytes > 0);
        }
    };
    wait_for_inputs();
    release_next_kernel();

    const int warp_row = warp % WM * MI * 16, warp_column = warp / WM * NI * 8;
    float sums[MI][NI][4] = {};
    for (int step = 1 - STAGES; step < steps; step++) {
        if (step >= 0) {
            copy_wait<STAGES - 2>();
            __syncthreads();
        }
        if (step + STAGES - 1 < steps)
            fetch(step + STAGES - 1);
        copy_commit();
        if (step < 0)
            continue;
        const uint32_t stage = ring + step % STAGES * STAGE_BYTES;
#pragma unroll
        for (int k = 0; k < DEPTH / 16; k++) {
            uint32_t a[MI][4], b[4];
#pragma unroll
            for (int i = 0; i < MI; i++)
                load_matrices(a[i], stage + (warp_row + 16 * i + lane % 16) * ROW_BYTES +
                                        ((2 * k + lane / 16) ^ lane % 8) * 16);
#pragma unroll
            for (int j = 0; j < NI; j += 2) {
                load_matrices(b, stage + (BM + warp_column + 8 * j + lane % 8 + lane / 16 * 8) * ROW_BYTES +
                                     ((2 * k + lane / 8 % 2) ^ lane % 8) * 16);
#pragma unroll
                for (int i = 0; i < MI; i++) {
                    mma(sums[i][j], a[i], b[0], b[1]);
                    mma(sums[i][j + 1], a[i], b[2], b[3]);
                }
            }
        }
    }

#pragma unroll
    for (int part = 0; part < MI * 2 * NI / 4; part++) {
        const int row = part / (NI / 4), j = part % (NI / 4) * 4;
        const int pixel = first_pixel + warp_row + 8 * row + lane / 4,
                  column = first_column + warp_column + 8 * j + lane % 4 * 8;
        float eight[8];
#pragma unroll
        for (int i = 0; i < 8; i++)
            eight[i] = sums[row / 2][j + i / 2][row % 2 * 2 + i % 2];
        if (column >= q.group_out || pixel >= q.outlet.pixels)
            continue;
        if (q.partials) {
            float4 *to = (float4 *)(q.partials + partial_at(q, blockIdx.y, pixel, group * q.group_out + column));
            to[0] = make_float4(eight[0], eight[1], eight[2], eight[3]);
            to[1] = make_float4(eight[4], eight[5], eight[6], eight[7]);
        } else {
            q.outlet.finish_eight(pixel, group * q.group_out + column, eight);
        }
    }
#endif
}

// Adds the parts of a split sum in a fixed order.
__global__ void gather(const __grid_constant__ Params q) {
    const int eights = (q.outlet.channels + 7) / 8;
    wait_for_inputs();
    release_next_kernel();
    CI_GRID_LOOP (item, (int64_t)q.outlet.pixels * eights) {
        const int pixel = (int)item / eights, first = (int)item % eights * 8;
        float sums[8] = {};
#pragma unroll 4
        for (int split = 0; split < q.splits; split++)
            for (int i = 0; i < 8; i++)
                sums[i] +=
                    ((const Vector<float, 4> *)(q.partials + partial_at(q, split, pixel, first)))[i / 4].at[i % 4];
        q.outlet.finish_eight(pixel, first, sums);
    }
}

struct Tile {
    int m, n;
    void (*kernel)(Params);
    int shared_bytes() const { return STAGES * (m + n) * ROW_BYTES; }
};
const Tile TILES[] = {{128, 128, multiply<128, 128, 2>},
                      {128, 64, multiply<128, 64, 2>},
                      {64, 64, multiply<64, 64, 2>},
                      {64, 32, multiply<64, 32, 4>}};

int64_t tile_count(const Params &q, const Tile &tile) {
    return ci_ceil_div(ci_product_pixels(&q.p), tile.m) * q.p.groups * ci_ceil_div(q.group_out, tile.n);
}

double estimate(const ci_step *step, const Params &q, const Tile &tile) {
    const ci_device &device = step->context->device;
    const double blocks = ceil((double)tile_count(q, tile) * q.splits / device.multiprocessors);
    const double rounds = ceil(blocks / (device.shared_bytes / tile.shared_bytes())),
                 steps = (double)ci_ceil_div(q.steps, q.splits);
    const double busy = blocks * (steps + 1) * (tile.m * tile.n / 36000.0 + (tile.m + tile.n) / 1800.0);
    return fmax(ci_roofline(step, q.p.groups > 1 && q.group_in < 32 ? 0.3 : 0.7, 1),
                2 + fmax(busy, rounds * (1 + 0.35 * steps))) +
           (q.splits > 1 ? 2 + step->scratch_bytes / 1.5e6 : 0);
}

void propose(ci_step *step) {
    Params &q = *(Params *)step->state;
    const ci_device &device = step->context->device;
    if (step->node->tensor.dtype != CI_F16 || device.arch < 80)
        return;
    ci_product_match(step, step->node, CI_TAKE_ALL, &q.p);
    q.group_in = q.p.in_channels / q.p.groups;
    q.group_out = q.p.out_channels / q.p.groups;
    const int64_t pieces = ci_ceil_div(q.group_in, 8) * q.p.kernel_h * q.p.kernel_w;
    if ((q.p.groups > 1 && (q.group_in | q.group_out) % 8) || pieces > CI_MAX_PIXELS)
        return;
    q.pieces = (int)pieces;
    q.steps = (int)ci_ceil_div(pieces, 8);
    for (int t = 0; t < CI_COUNT(TILES); t++) {
        const int64_t tiles = tile_count(q, TILES[t]);
        if (TILES[t].shared_bytes() > device.shared_bytes || tiles > INT32_MAX ||
            (TILES[t].n > 32 && TILES[t].n >= 2 * q.group_out))
            continue;
        // Whole, and split far enough to fill the GPU.
        const int most = (int)ci_min(ci_min(2 * device.multiprocessors / tiles, q.steps / 3), 32);
        for (q.splits = 1; q.splits; q.splits = q.splits < most ? most : 0) {
            step->scratch_bytes =
                q.splits > 1 ? q.splits * ci_product_pixels(&q.p) * ci_round_up(q.p.out_channels, 8) * sizeof(float)
                             : 0;
            ci_offer(step, t + 10 * q.splits, estimate(step, q, TILES[t]));
        }
    }
}

cinfer_status prepare(ci_step *step) {
    Params &q = *(Params *)step->state;
    q.outlet = Outlet::of(q.p);
    q.input = (const half *)ci_pixels_data(q.p.input);
    q.partials = (float *)step->scratch;
    q.tap_pieces = Divisor::of(ci_ceil_div(q.group_in, 8));
    q.kernel_w = Divisor::of(q.p.kernel_w);
    q.out_w = Divisor::of(q.p.out_w);
    q.out_h = Divisor::of(q.p.out_h);
    q.columns = Divisor::of(ci_ceil_div(q.group_out, TILES[step->variant % 10].n));
    q.groups = Divisor::of(q.p.groups);
    CI_TRY(ci_product_weights(step, &q.p, 8, (const void **)&q.weights));
    return ci_product_shift(step, &q.p, &q.outlet.shift);
}

cinfer_status run(ci_step *step) {
    const Params &q = *(Params *)step->state;
    const Tile &tile = TILES[step->variant % 10];
    CI_TRY(launch(step, tile.kernel, {dim3((unsigned)tile_count(q, tile), q.splits), THREADS, tile.shared_bytes()}, q));
    const int64_t items = q.outlet.pixels * ci_ceil_div(q.outlet.channels, 8);
    return q.partials ? launch(step, gather, strided_grid(step, items, 64), q) : CINFER_OK;
}

} // namespace

extern "C" const ci_impl ci_product_mma = {.name = "product_mma",
                                           .backend = CI_NATIVE,
                                           .state_size = sizeof(Params),
                                           .propose = propose,
                                           .prepare = prepare,
                                           .run = run};
