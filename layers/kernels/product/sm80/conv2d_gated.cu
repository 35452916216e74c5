// A 1x1 convolution whose input is multiplied by a gate for each image and channel: the end of squeeze-and-excite.
// The multiplication happens in registers, on the way to the tensor cores.
#include "kernels/product/sm80/project.cuh"

namespace {

struct Params {
    const uint16_t *image, *gate;
    int image_pitch, gate_pitch, pixels, in_channels;
    Divisor slices, tiles;
    ci_tiling tiling;
    ProjectParams project;
};

// Consecutive pixels of one image.
struct Run {
    int origin, count;
    __device__ int pixel(int slot) const { return slot < count ? origin + slot : -1; }
};

template <class T, int SUMS>
__global__ __launch_bounds__(BLOCK_THREADS, ci_block_residents(SUMS)) void gated(const __grid_constant__ Params p) {
    if (!Element<T>::MULTIPLIED)
        return;
    const ci_tiling &t = p.tiling;
    uint32_t image = blockIdx.x;
    const int rank = p.project.split.take_remainder(image), origin = p.slices.take_remainder(image) * t.slice;
    const int first_pixel = p.tiles.take_remainder(image) * t.tile_w;
    const Run run = {(int)image * p.pixels + first_pixel, min(t.tile_w, p.pixels - first_pixel)};
    const int outs = ci_groups(p.project.channels), groups = min(t.slice, outs - origin);
    const int begin = rank * t.share, end = min(begin + t.share, ci_groups(p.in_channels));
    const auto size = [&](int first) { return min(t.chunk, end - first); };

    Loader loader;
    const auto fetch_weights = [&](int first, int turn) {
        // With all the output groups, a chunk's rows of weights are adjacent.
        const int pieces = groups == outs ? 1 : size(first), rows = groups == outs ? size(first) : 1;
        loader.start([&](auto copy) {
#pragma unroll 1
            for (int k = 0; k < pieces; k++)
                copy(t.weights_at + turn * t.weights_turn + k * groups * CI_FRAGMENT_BYTES,
                     p.project.weights + ((first + k) * outs + origin) * CI_FRAGMENT_BYTES,
                     rows * groups * CI_FRAGMENT_BYTES);
        });
    };
    const auto fetch_pixels = [&](int first, int turn) {
        fetch_planes(t.log_lanes, run.count, 2 * size(first), t.out_plane, p.in_channels - first * CI_GROUP,
                     [&](int i) {
                         return PixelCopy{t.out_at + turn * t.wide_turn + i * CI_SLOT_BYTES,
                                          p.image + (int64_t)(run.origin + i) * p.image_pitch + first * CI_GROUP};
                     });
    };

    fetch_weights(begin, 0);
    Projection<T, SUMS, Run> projection(p.project, run, origin, groups, rank);
    __syncthreads();
    wait_for_inputs();
    release_next_kernel();
    fetch_pixels(begin, 0);
#pragma unroll 1
    for (int channel = begin * CI_GROUP + threadIdx.x * 8; channel < end * CI_GROUP; channel += BLOCK_THREADS * 8)
        copy_async_if(address_of(t.in_at + (channel - begin * CI_GROUP) * 2),
                      p.gate + (int64_t)image * p.gate_pitch + channel, channel < p.in_channels);
    projection.add_residual();

#pragma unroll 1
    for (int first = begin, turn = 0; first < end; first += t.chunk, turn ^= 1) {
        loader.await();
        if (first + t.chunk < end) {
            fetch_pixels(first + t.chunk, turn ^ 1);
            fetch_weights(first + t.chunk, turn ^ 1);
        }
        const uint32_t *gate = &shared_at<uint32_t>(t.in_at + (first - begin) * CI_GROUP * 2) + lane_index() % 4;
        const auto apply_gate = [&](uint32_t(&pixels)[2][4], int k) {
            for (int i = 0; i < 8; i++) {
                uint32_t &pair = pixels[i / 4][i % 4];
                pair = multiply_pairs<T>(pair, gate[k * 8 + i / 2 % 2 * 4]);
            }
        };
        projection.accumulate(t.out_at + turn * t.wide_turn, t.out_plane, t.weights_at + turn * t.weights_turn,
                              size(first), apply_gate);
    }
    projection.finish();
}

struct State {
    ci_gated gated;
    ci_tiling tiling;
    const char *weights;
    const float *shift;
};

void propose(ci_step *step) {
    State *s = (State *)step->state;
    if (!multiplies_16_bits(step) || !ci_gated_match(step, &s->gated))
        return;
    ci_tilings best;
    ci_gated_tilings(step, &s->gated, &best);
    for (int i = 0; i < best.count; i++) {
        const ci_tiling *t = &(s->tiling = best.at[i]);
        ci_offer_variant(step, t->cost, "%dx%d chunk %d split %d", t->tile_w, t->slice * CI_GROUP, t->chunk, t->split);
    }
}

cinfer_status prepare(ci_step *step) {
    State *s = (State *)step->state;
    CI_TRY(ci_pack_by_input(step, &s->gated.project, &s->weights));
    return ci_product_shift(step, &s->gated.project, &s->shift);
}

cinfer_status run(ci_step *step) {
    const State *s = (const State *)step->state;
    const ci_product *p = &s->gated.project;
    const ci_tiling *t = &s->tiling;
    const Params params = {.image = (const uint16_t *)s->gated.image.node->tensor.data,
                           .gate = (const uint16_t *)s->gated.gate.node->tensor.data,
                           .image_pitch = (int)s->gated.image.pitch,
                           .gate_pitch = (int)s->gated.gate.pitch,
                           .pixels = p->out_h * p->out_w,
                           .in_channels = p->in_channels,
                           .slices = Divisor::of(ci_ceil_div(ci_groups(p->out_channels), t->slice)),
                           .tiles = Divisor::of(ci_ceil_div(p->out_h * p->out_w, t->tile_w)),
                           .tiling = *t,
                           .project = project_params(p, t, s->weights, s->shift)};
    const dim3 grid(p->batch * params.tiles.value * params.slices.value * t->split);
    return with_16_bits(step->node->tensor.dtype, [&]<class T>() {
        return launch(step, t->sums == 1 ? gated<T, 1> : gated<T, CI_MOST_SUMS>,
                      {grid, BLOCK_THREADS, t->shared_bytes, t->split}, params);
    });
}

} // namespace

extern "C" const ci_impl ci_conv2d_gated = {"conv2d_gated", CI_NATIVE, sizeof(State), propose, prepare, run};
