// Global pooling and its kin. A warp reads up to 32 vectors of channels from each of a few pixels, and the block's
// warps take the pixels in turn. An image of 7x7 costs one round of loads, one barrier and one coalesced store.
#include "kernels/reduce/pass.cuh"

namespace {

constexpr int WARPS = 8, THREADS = WARPS * 32, IN_FLIGHT = 8;

struct Params : ReductionPass {
    Divisor chunks;  // blocks in an image
    int column_bits; // a block has 2^column_bits vectors of channels
    int channels, pixels, part_pixels;
    int64_t pixel_stride, channel_strides[3], image_strides[3]; // of the input, the output and the centre
    float factor;
    bool takes_root;
};

template <ci_reducer F>
CI_DEVICE float combine(float a, float b) {
    return F == CI_LARGEST ? ci_larger(a, b) : a + b;
}

template <class T, ci_reducer F>
__global__ void __launch_bounds__(THREADS) pixel_reduction(const __grid_constant__ Params p) {
    constexpr int N = WIDE<T>;
    __shared__ Vector<float, N> of_warps[WARPS][32];
    uint32_t image = blockIdx.x;
    const int columns = 1 << p.column_bits, lanes = THREADS >> p.column_bits, column = threadIdx.x & (columns - 1);
    const int first_channel = p.chunks.take_remainder(image) * columns * N, channel = first_channel + column * N;
    const int start = blockIdx.y * p.part_pixels, first = start + (threadIdx.x >> p.column_bits);
    const int end = channel < p.channels ? min(start + p.part_pixels, p.pixels) : 0;
    const T *from = (const T *)p.input + image * p.image_strides[0] + first * p.pixel_stride + channel;
    const int64_t jump = lanes * p.pixel_stride;
    wait_for_inputs();
    release_next_kernel();

    float totals[N], centres[N] = {};
#pragma unroll
    for (int i = 0; i < N; i++) {
        totals[i] = ci_reduce_start(F);
        if (F == CI_SUM_SQUARE && p.centre && channel + i < p.channels)
            centres[i] = p.centre[image * p.image_strides[2] + (channel + i) * p.channel_strides[2]];
    }
#pragma unroll 1
    for (int pixel = first; pixel < end; pixel += IN_FLIGHT * lanes, from += IN_FLIGHT * jump) {
        // Past the end a thread loads its first pixel again, so that no branch comes between the loads.
        uint4 loaded[IN_FLIGHT];
#pragma unroll
        for (int k = 0; k < IN_FLIGHT; k++)
            loaded[k] = *(const uint4 *)(pixel + k * lanes < end ? from + k * jump : from);
#pragma unroll
        for (int k = 0; k < IN_FLIGHT; k++) {
            const auto x = bits_as<Vector<T, N>>(loaded[k]);
#pragma unroll
            for (int i = 0; i < N; i++) {
                const float total = combine<F>(totals[i], ci_reduce_term(F, (float)x.at[i] - centres[i]));
                totals[i] = F == CI_LARGEST || pixel + k * lanes < end ? total : totals[i];
            }
        }
    }

#pragma unroll 1
    for (int partner = columns; partner < 32; partner *= 2)
#pragma unroll
        for (int i = 0; i < N; i++)
            totals[i] = combine<F>(totals[i], __shfl_xor_sync(~0u, totals[i], partner));
    of_warps[threadIdx.x / 32][threadIdx.x % 32] = narrowed<float>(totals);
    __syncthreads();
    const int own = threadIdx.x;
    if (own >= columns * N || first_channel + own >= p.channels)
        return;
    float total = of_warps[0][own / N].at[own % N];
#pragma unroll
    for (int warp = 1; warp < WARPS; warp++)
        total = combine<F>(total, of_warps[warp][own / N].at[own % N]);
    p.store(image * p.image_strides[1] + (first_channel + own) * p.channel_strides[1],
            F != CI_LARGEST && p.takes_root ? sqrtf(total) : total * p.factor);
}

bool sums_squares(ci_reducer f) { return f == CI_SUM_SQUARE || f == CI_L2; }

template <class T>
auto kernel_for(const ReductionPass &pass) {
    if (sums_squares(pass.function) && pass.from_terms)
        return pixel_reduction<T, CI_SUM_SQUARE>;
    return pass.function == CI_LARGEST ? pixel_reduction<T, CI_LARGEST> : pixel_reduction<T, CI_SUM>;
}

} // namespace

bool reduce_pixels(ci_step *step, const ReductionPass &pass, const ci_reduction &job, cinfer_status *status) {
    const ci_tensor *const tensors[CI_MAX_WALKED] = {job.input, job.output, job.centre};
    const ci_walk kept = ci_walk_of(tensors, ~job.axes), reduced = ci_walk_of(tensors, job.axes);
    const int width = 16 / (int)ci_dtype_size(job.input->dtype);
    if (!(sums_squares(job.function) || (job.function <= CI_LARGEST && !job.centre)) || kept.rank > 2 ||
        reduced.rank > 1 || reduced.count < WARPS || ci_max(kept.count, reduced.count) > 1 << 30 ||
        !has_vectors(kept, 0, job.input, width) || !moves_by_vectors(reduced, 0, 0, width))
        return false;

    Params p = {pass};
    p.channels = (int)kept.dims[0];
    p.pixels = (int)reduced.count;
    p.part_pixels = (int)ci_ceil_div(p.pixels, pass.parts);
    p.pixel_stride = reduced.strides[0][0];
    memcpy(p.channel_strides, kept.strides[0], sizeof p.channel_strides);
    memcpy(p.image_strides, kept.strides[1], sizeof p.image_strides);
    p.takes_root = pass.to_result && pass.function == CI_L2;
    p.factor = pass.to_result && pass.function == CI_MEAN ? 1 / pass.count : 1;

    // Narrower blocks, while the channels leave half of one idle, or while that fills more of the GPU with work.
    const int64_t vectors = ci_ceil_div(p.channels, width), images = kept.count / p.channels;
    for (p.column_bits = 5; p.column_bits > 1; p.column_bits--) {
        const int columns = 1 << p.column_bits;
        const bool few = ci_ceil_div(vectors, columns) * images * pass.parts < step->context->device.multiprocessors;
        if (vectors > columns / 2 && !(few && p.part_pixels > 2 * THREADS / columns))
            break;
    }
    p.chunks = Divisor::of(ci_ceil_div(vectors, 1 << p.column_bits));
    const dim3 grid((unsigned)(p.chunks.value * images), (unsigned)pass.parts);
    *status = with_any_type(job.input->dtype, [&]<class T>() {
        return launch(step, kernel_for<T>(pass), {grid, THREADS}, p);
    });
    return true;
}
