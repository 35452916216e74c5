// A group norm of channels-last images in one kernel. A block takes some whole groups of one image: it reads them for
// their statistics, and again, mostly from the caches, to normalise them.
#include "activation/activation.h"
#include "common/walk.cuh"
#include "group_norm/group_norm.h"
#include "group_norm/warp_statistics.cuh"
#include "kernels/parts/epilogue.cuh"

#include <numeric>

namespace {

constexpr int THREADS = 512, IN_FLIGHT = 8;

struct Params {
    const void *input;
    void *output;
    const float *weight, *bias; // either may be null
    int64_t in_pitch, out_pitch;
    int pixels, group_size, lanes; // a vector's pixels are dealt to `lanes` threads
    Divisor slabs, vectors;        // blocks in an image, and vectors of channels in a block
    float eps;
    ci_activation activation;
};

// Calls `use` with each of this thread's pixels, and its N elements there.
template <class T, class Use>
CI_DEVICE void for_pixels(const Params &p, const T *from, int first, Use use) {
#pragma unroll 1
    for (; first < p.pixels; first += IN_FLIGHT * p.lanes) {
        Vector<uint32_t, 4> loaded[IN_FLIGHT];
#pragma unroll
        for (int k = 0; k < IN_FLIGHT; k++)
            loaded[k] = *(const Vector<uint32_t, 4> *)(from + min(first + k * p.lanes, p.pixels - 1) * p.in_pitch);
#pragma unroll
        for (int k = 0; k < IN_FLIGHT; k++)
            if (first + k * p.lanes < p.pixels)
                use(first + k * p.lanes, loaded[k].at);
    }
}

template <class T>
__global__ void __launch_bounds__(THREADS) normalise(const __grid_constant__ Params p) {
    constexpr int N = WIDE<T>;
    // [lane][channel] at first. The first lane's row then holds each channel's, and at last its scale and shift.
    __shared__ float means[THREADS * N], squares[THREADS * N];
    uint32_t image = blockIdx.x, lane = threadIdx.x;
    const int channels = p.vectors.value * N, first_channel = p.slabs.take_remainder(image) * channels;
    const int own = p.vectors.take_remainder(lane) * N, first = (int)lane < p.lanes ? lane : p.pixels;
    const T *from = (const T *)p.input + image * p.in_pitch * p.pixels + first_channel + own;
    T *to = (T *)p.output + image * p.out_pitch * p.pixels + first_channel + own;
    const int least = p.pixels / p.lanes, spare = p.pixels % p.lanes;
    const auto pixels_of = [&](int which) { return (float)(least + (which < spare)); };
    wait_for_inputs();
    release_next_kernel();

    // Each thread's moments. It sums about its first pixel, so that a large mean costs no accuracy.
    const auto origin = *(const Vector<uint32_t, 4> *)(from + min(first, p.pixels - 1) * p.in_pitch);
    float sums[N] = {}, square_sums[N] = {};
    for_pixels(p, from, first, [&](int, const uint32_t *words) {
#pragma unroll
        for (int i = 0; i < N; i++) {
            const float x = element_of<T>(words, i) - element_of<T>(origin.at, i);
            sums[i] += x, square_sums[i] += x * x;
        }
    });
#pragma unroll
    for (int i = 0; i < N; i++) {
        const float mean = sums[i] / pixels_of(lane);
        means[threadIdx.x * N + i] = element_of<T>(origin.at, i) + mean;
        squares[threadIdx.x * N + i] = square_sums[i] - mean * sums[i];
    }
    __syncthreads();

    // Each channel's.
    for (int c = threadIdx.x; c < channels; c += THREADS) {
        float mean = 0, square = 0;
        for (int l = 0; l < p.lanes; l++)
            mean += pixels_of(l) * (means[l * channels + c] - means[c]);
        mean = means[c] + mean / (float)p.pixels;
        for (int l = 0; l < p.lanes; l++) {
            const float distance = means[l * channels + c] - mean;
            square += squares[l * channels + c] + pixels_of(l) * distance * distance;
        }
        means[c] = mean, squares[c] = square;
    }
    __syncthreads();

    // Each group's, by a warp.
    float *scales = squares, *shifts = means;
    for (int c = threadIdx.x / 32 * p.group_size; c < channels; c += THREADS / 32 * p.group_size) {
        const GroupMoments group = GroupMoments::of(means + c, squares + c, p.group_size, (float)p.pixels, p.eps);
        __syncwarp();
        for (int i = c + threadIdx.x % 32; i < c + p.group_size; i += 32)
            group.fold(p.weight, p.bias, first_channel + i, scales[i], shifts[i]);
    }
    __syncthreads();

    // Normalise.
    float scale[N], shift[N];
#pragma unroll
    for (int i = 0; i < N; i++)
        scale[i] = scales[own + i], shift[i] = shifts[own + i];
    const auto finish = [&](auto function) {
        for_pixels(p, from, first, [&](int pixel, const uint32_t *words) {
            Vector<uint32_t, 4> results;
            pack_words<T, N>(results.at,
                             [&](int i) { return function(fmaf(element_of<T>(words, i), scale[i], shift[i])); });
            *(Vector<uint32_t, 4> *)(to + pixel * p.out_pitch) = results;
        });
    };
    if (p.activation.function == CI_SILU)
        finish([](float x) { return fast_silu<T>(x); });
    else
        finish([&](float x) { return ci_clamp(x, p.activation.min, p.activation.max); });
}

struct State {
    Params params;
    const ci_node *last;
};

// The distance between a node's pixels, or 0 unless they are evenly spaced whole vectors.
int64_t pitch_of(const ci_node *node) {
    const ci_tensor *t = &node->tensor;
    const int lanes = ci_dtype_lanes(t->dtype);
    if (t->shape.rank != 4 || node->is_port || node->offset % lanes || t->shape.dims[1] % lanes)
        return 0;
    const int64_t pitch = ci_tensor_pitch(t, ci_order_channels_last(4), t->shape.dims[1]);
    return pitch % lanes ? 0 : pitch;
}

// A block's channels: whole groups and vectors. The fewest that fill 128 bytes, or 32 where that fills more of the GPU.
int64_t slab_of(const ci_step *step, int64_t group_size) {
    const int64_t *dims = step->node->tensor.shape.dims, lanes = ci_dtype_lanes(step->node->tensor.dtype);
    int64_t slab = std::lcm(group_size, lanes);
    while (dims[1] % (2 * slab) == 0 && slab < 8 * lanes &&
           (slab < 2 * lanes || dims[0] * dims[1] / (2 * slab) >= step->context->device.multiprocessors * 3 / 4))
        slab *= 2;
    return slab;
}

// A block waits for each round of its loads, in both passes. Part of the second comes from memory again.
void offer(const ci_step *step, const Params &p) {
    constexpr double MEMORY_SHARE = 0.65, ROUND_WAIT = 1, MERGE_WAIT = 1.5;
    const int64_t waves =
        ci_ceil_div(step->node->tensor.shape.dims[0] * p.slabs.value, step->context->device.multiprocessors);
    const double block = MERGE_WAIT + 2 * ROUND_WAIT * (double)ci_ceil_div(p.pixels, IN_FLIGHT * p.lanes);
    ci_offer(step, fmax(ci_roofline(step, MEMORY_SHARE, 1), CI_LAUNCH_COST + (double)waves * block));
}

void propose(ci_step *step) {
    State &s = *(State *)step->state;
    Params &p = s.params;
    const ci_node *node = step->node;
    const ci_group_norm *norm = (const ci_group_norm *)node->attrs;
    const int64_t *dims = node->tensor.shape.dims;
    if (!(p.in_pitch = pitch_of(node->inputs[0])) || !(p.out_pitch = pitch_of(node)))
        return;
    const int64_t group_size = norm->groups ? dims[1] / norm->groups : 1, slab = slab_of(step, group_size);
    const int64_t vectors = slab / ci_dtype_lanes(node->tensor.dtype);
    if (vectors > THREADS || dims[2] * dims[3] > 1 << 30 || dims[0] * dims[1] > INT32_MAX)
        return;
    p.pixels = (int)(dims[2] * dims[3]), p.group_size = (int)group_size;
    p.lanes = (int)ci_min(THREADS / vectors, p.pixels);
    p.slabs = Divisor::of(dims[1] / slab), p.vectors = Divisor::of(vectors);
    p.eps = norm->eps, p.activation = {.min = -INFINITY, .max = INFINITY};
    s.last = node;
    offer(step, p);

    ci_node *next = ci_sole_reader(node);
    if (!ci_node_is(next, "activation"))
        return;
    s.last = next, p.activation = ci_activation_of(next), p.out_pitch = pitch_of(next);
    if ((p.activation.function <= CI_CLIP || p.activation.function == CI_SILU) && p.out_pitch && ci_cover(step, next))
        offer(step, p);
}

cinfer_status prepare(ci_step *step) {
    State &s = *(State *)step->state;
    s.params.input = ci_input_of(step->node, 0)->data, s.params.output = s.last->tensor.data;
    CI_TRY(ci_constant_floats(step, step->node, 0, &s.params.weight));
    return ci_constant_floats(step, step->node, 1, &s.params.bias);
}

cinfer_status run(ci_step *step) {
    const Params &p = ((const State *)step->state)->params;
    const ci_tensor &tensor = step->node->tensor;
    return with_any_type(tensor.dtype, [&]<class T>() {
        return launch(step, normalise<T>, grid_for(tensor.shape.dims[0] * p.slabs.value, 1, THREADS), p);
    });
}

} // namespace

extern "C" const ci_impl ci_group_norm_blocks = {"group_norm_blocks", CI_NATIVE, sizeof(State), propose, prepare, run};
