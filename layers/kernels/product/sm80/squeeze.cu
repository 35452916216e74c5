// The gate of squeeze-and-excite, for up to 8 images a thread block. The blocks of a cluster share out the channels:
// each takes their means, adds its part of the first product to everyone's, and computes their gates.
#include "kernels/product/sm80/planes.cuh"
#include "kernels/product/sm80/squeeze.h"

namespace {

constexpr int MOST_IMAGES = 8, LOADS = 8;

struct Layout {
    int groups, hidden_groups, share, split;
    int means_pitch, hidden_pitch; // bytes for one image
    int restore_at, means_at, hidden_at, inbox_at, shared_bytes;
};

struct Params {
    const float *sums;
    uint16_t *gate;
    ci_squeeze_weights weights;
    int64_t gate_pitch;
    int batch, images, parts, part_groups, log_lanes, channels;
    float scale;
    Divisor quads;
    Layout layout;
    ci_activation hidden_activation, gate_activation;
};

// 2^log_lanes neighbouring threads add up the parts for four channels of one image.
template <class T>
CI_DEVICE void take_means(const Params &p, int first_image, int images, int begin, int groups) {
    const int lanes = 1 << p.log_lanes, own = threadIdx.x & (lanes - 1), row = p.part_groups * 4;
#pragma unroll 1
    for (int base = 0; base < images * (int)p.quads.value; base += BLOCK_THREADS >> p.log_lanes) {
        uint32_t image = base + (threadIdx.x >> p.log_lanes);
        const int quad = p.quads.take_remainder(image);
        const bool wanted = (int)image < images && quad < groups * 4;
        const float4 *from =
            (const float4 *)p.sums + ((int64_t)(first_image + image) * p.parts + own) * row + begin * 4 + quad;
        float sum[4] = {};
#pragma unroll 1
        for (int part = own; wanted && part < p.parts; part += LOADS * lanes) {
            float4 loaded[LOADS] = {};
            for (int i = 0; i < LOADS; i++, from += row * lanes)
                if (part + i * lanes < p.parts)
                    loaded[i] = *from;
            for (const float4 &v : loaded)
                sum[0] += v.x, sum[1] += v.y, sum[2] += v.z, sum[3] += v.w;
        }
#pragma unroll 1
        for (int distance = 1; distance < lanes; distance *= 2)
            for (float &value : sum)
                value += __shfl_xor_sync(~0u, value, distance);
        if (wanted && own == 0)
            shared_at<uint2>(p.layout.means_at + image * p.layout.means_pitch + quad * 8) =
                make_uint2(pack<T>(sum[0] * p.scale, sum[1] * p.scale), pack<T>(sum[2] * p.scale, sum[3] * p.scale));
    }
}

// One group of a product with a row for each image: four sums for the image numbered lane / 4.
template <class T>
CI_DEVICE float4 multiply_rows(int rows_at, int pitch, int weights_at, int weights_step, int depth) {
    const uint32_t *row = &shared_at<uint32_t>(rows_at + lane_index() / 4 * pitch) + lane_index() % 4;
    float sums[2][4] = {};
#pragma unroll 1 // unrolled by 3, nvcc 13.0 drops the test for a remainder
    for (int k = 0; k < depth; k++) {
        const uint32_t in[4] = {row[k * 8], 0, row[k * 8 + 4], 0};
        const uint4 weights = load_fragment(weights_at + k * weights_step);
        mma<T>(sums[0], in, weights.x, weights.y);
        mma<T>(sums[1], in, weights.z, weights.w);
    }
    return {sums[0][0], sums[0][1], sums[1][0], sums[1][1]};
}

template <class T>
CI_DEVICE uint2 finish(const ci_activation &activation, float4 sums, float4 shift) {
    uint32_t packed[2];
    activate_and_pack<T>(activation, {sums.x + shift.x, sums.y + shift.y, sums.z + shift.z, sums.w + shift.w}, packed);
    return make_uint2(packed[0], packed[1]);
}

template <class T>
__global__ __launch_bounds__(BLOCK_THREADS) void squeeze(const __grid_constant__ Params p) {
    if (!Element<T>::MULTIPLIED)
        return;
    const Layout &l = p.layout;
    const int rank = blockIdx.x % l.split, first_image = blockIdx.x / l.split * p.images;
    const int images = min(p.images, p.batch - first_image), image = lane_index() / 4, quad = lane_index() % 4;
    const int begin = rank * l.share, groups = min(l.share, l.groups - begin);
    const int reduce_row = l.hidden_groups * CI_FRAGMENT_BYTES, restore_row = l.groups * CI_FRAGMENT_BYTES;
    const int shifts_at = l.restore_at + l.share * reduce_row, hidden_shifts_at = shifts_at + l.share * CI_SHIFT_BYTES;
    Loader loader;
    loader.start([&](auto copy) {
        copy(CI_SHARED_HEAD, p.weights.reduce + begin * reduce_row, groups * reduce_row);
#pragma unroll 1
        for (int k = 0; k < l.hidden_groups; k++)
            copy(l.restore_at + k * groups * CI_FRAGMENT_BYTES,
                 p.weights.restore + k * restore_row + begin * CI_FRAGMENT_BYTES, groups * CI_FRAGMENT_BYTES);
        copy(shifts_at, p.weights.restore_shift + begin * CI_GROUP, groups * CI_SHIFT_BYTES);
        copy(hidden_shifts_at, p.weights.reduce_shift, l.hidden_groups * CI_SHIFT_BYTES);
    });
#if CI_HOPPER
    const Inbox inbox = {l.inbox_at};
    if (l.split > 1)
        inbox.open(l.hidden_groups * l.split * images * CI_GROUP * sizeof(float));
#endif
    __syncthreads();
    wait_for_inputs();
    release_next_kernel();
    take_means<T>(p, first_image, images, begin, groups);
    loader.await();

    const auto reduce = [&](int group) {
        return multiply_rows<T>(l.means_at, l.means_pitch, CI_SHARED_HEAD + group * CI_FRAGMENT_BYTES, reduce_row,
                                groups);
    };
#if CI_HOPPER
    if (l.split > 1) {
        inbox.await_open();
#pragma unroll 1
        for (int group = warp_index(); group < l.hidden_groups; group += CI_BLOCK_WARPS) {
            const float4 sums = reduce(group);
            for (int to = 0; to < l.split && image < images; to++)
                inbox.send(to, group * l.split + rank, sums);
        }
        inbox.await_rows();
    }
#endif
#pragma unroll 1
    for (int group = warp_index(); group < l.hidden_groups; group += CI_BLOCK_WARPS) {
#if CI_HOPPER
        const float4 sums = l.split > 1 ? inbox.sum(group * l.split, l.split) : reduce(group);
#else
        const float4 sums = reduce(group);
#endif
        const float4 shift = shared_at<float4>(hidden_shifts_at + group * CI_SHIFT_BYTES + quad * 16);
        shared_at<uint2>(l.hidden_at + image * l.hidden_pitch + group * CI_GROUP * 2 + quad * 8) =
            finish<T>(p.hidden_activation, sums, shift);
    }
    __syncthreads();

#pragma unroll 1
    for (int group = warp_index(); group < groups; group += CI_BLOCK_WARPS) {
        const float4 sums = multiply_rows<T>(l.hidden_at, l.hidden_pitch, l.restore_at + group * CI_FRAGMENT_BYTES,
                                             groups * CI_FRAGMENT_BYTES, l.hidden_groups);
        const uint2 gate =
            finish<T>(p.gate_activation, sums, shared_at<float4>(shifts_at + group * CI_SHIFT_BYTES + quad * 16));
        const int channel = (begin + group) * CI_GROUP + quad * 4;
        if (image < images && channel < p.channels)
            *(uint2 *)(p.gate + (first_image + image) * p.gate_pitch + channel) = gate;
    }
}

// Splits the channels once a block would have many weights or partial sums to read.
Layout lay_out(const ci_device *device, const ci_squeeze *s, int parts) {
    Layout l = {.groups = ci_groups(s->reduce.in_channels), .hidden_groups = ci_groups(s->reduce.out_channels)};
    const bool large = l.groups * l.hidden_groups > 16 || (int64_t)l.groups * parts > 1024;
    l.share = (int)ci_ceil_div(l.groups, large ? ci_min(device->most_cluster, CI_MOST_SPLIT) : 1);
    l.split = (int)ci_ceil_div(l.groups, l.share);
    // The padding spreads the images over the banks.
    l.means_pitch = l.share * CI_GROUP * 2 + 16;
    l.hidden_pitch = l.hidden_groups * CI_GROUP * 2 + 16;
    const int weights = l.share * l.hidden_groups * CI_FRAGMENT_BYTES;
    l.restore_at = CI_SHARED_HEAD + weights;
    l.means_at = l.restore_at + weights + (l.share + l.hidden_groups) * CI_SHIFT_BYTES;
    l.hidden_at = l.means_at + MOST_IMAGES * l.means_pitch;
    l.inbox_at = (int)ci_round_up(l.hidden_at + MOST_IMAGES * l.hidden_pitch, 128);
    l.shared_bytes = l.inbox_at + (l.split > 1 ? CI_INBOX_HEAD + l.hidden_groups * l.split * CI_INBOX_ROW : 0);
    return l;
}

} // namespace

bool ci_squeeze_fits(const ci_device *device, const ci_squeeze *squeeze) {
    return lay_out(device, squeeze, 1).shared_bytes <= device->shared_bytes;
}

cinfer_status ci_squeeze_pack(ci_step *step, const ci_squeeze *squeeze, ci_squeeze_weights *weights) {
    CI_TRY(ci_pack_by_input(step, &squeeze->reduce, &weights->reduce));
    CI_TRY(ci_pack_by_input(step, &squeeze->restore, &weights->restore));
    CI_TRY(ci_product_shift(step, &squeeze->reduce, &weights->reduce_shift));
    return ci_product_shift(step, &squeeze->restore, &weights->restore_shift);
}

cinfer_status ci_squeeze_run(ci_step *step, const ci_squeeze *s, const ci_squeeze_weights *weights, const float *sums,
                             int parts, int part_groups, int pixels) {
    const ci_device *device = &step->context->device;
    const Layout layout = lay_out(device, s, parts);
    const int batch = (int)ci_product_pixels(&s->reduce), quads = layout.share * 4;
    const int images =
        (int)ci_min(ci_ceil_div((int64_t)batch * layout.split * 2, device->multiprocessors), MOST_IMAGES);
    int log_lanes = 0;
    while (log_lanes < 5 && LOADS << log_lanes < parts && images * quads << (log_lanes + 1) <= BLOCK_THREADS)
        log_lanes++;
    const Params params = {.sums = sums,
                           .gate = (uint16_t *)s->restore.output.node->tensor.data,
                           .weights = *weights,
                           .gate_pitch = s->restore.output.pitch,
                           .batch = batch,
                           .images = images,
                           .parts = parts,
                           .part_groups = part_groups,
                           .log_lanes = log_lanes,
                           .channels = s->restore.out_channels,
                           .scale = 1.f / pixels,
                           .quads = Divisor::of(quads),
                           .layout = layout,
                           .hidden_activation = s->reduce.activation,
                           .gate_activation = s->restore.activation};
    const dim3 grid((unsigned)ci_ceil_div(batch, images) * layout.split);
    return with_16_bits(step->node->tensor.dtype, [&]<class T>() {
        return launch(step, squeeze<T>, {grid, BLOCK_THREADS, layout.shared_bytes, layout.split}, params);
    });
}
