// The 1x1 convolution that ends a block. Its sums stay in registers while its input passes by in chunks.
#pragma once

#include "kernels/product/sm80/planes.cuh"

struct ProjectParams {
    const uint16_t *residual;
    uint16_t *output;
    const float *shift;
    const char *weights; // packed by input
    uint32_t residual_pitch, out_pitch;
    int channels, sums, inbox_at;
    Divisor patches, split;
    float min, max;
};

static inline ProjectParams project_params(const ci_product *p, const ci_tiling *t, const char *weights,
                                           const float *shift) {
    return {.residual = (const uint16_t *)ci_pixels_data(p->residual),
            .output = (uint16_t *)p->output.node->tensor.data,
            .shift = shift,
            .weights = weights,
            .residual_pitch = (uint32_t)p->residual.pitch,
            .out_pitch = (uint32_t)p->output.pitch,
            .channels = p->out_channels,
            .sums = t->sums,
            .inbox_at = t->inbox_at,
            .patches = Divisor::of(t->patches),
            .split = Divisor::of(t->split),
            .min = p->activation.min,
            .max = p->activation.max};
}

// A block computes `groups` groups from `origin` on; each warp takes one patch and up to SUMS of them. A Tile's
// pixel(slot) gives the number of the output pixel in a slot, or -1.
template <class T, int SUMS, class Tile>
struct Projection {
    const ProjectParams &p;
    const Tile tile;
    const int origin, groups, rank;
    int patch, first, count;
    Sums sums[SUMS];

    // Before the wait for inputs.
    __device__ Projection(const ProjectParams &p, Tile tile, int origin, int groups, int rank)
        : p(p), tile(tile), origin(origin), groups(groups), rank(rank) {
        uint32_t column = warp_index();
        patch = p.patches.take_remainder(column);
        first = column * p.sums;
        count = min(p.sums, groups - first);
#pragma unroll
        for (int j = 0; j < SUMS; j++) {
            float4 shift = {};
            if (j < count && rank == 0)
                shift = *(const float4 *)(p.shift + channel(first + j));
            for (int octet = 0; octet < 4; octet++)
                set_quad(j, octet, shift);
        }
#if CI_HOPPER
        if (p.split.value > 1)
            Inbox{p.inbox_at}.open(owned_rows() * p.split.value * CI_INBOX_ROW);
#endif
    }

    // The sums start from the residual, so that it travels together with the input.
    __device__ void add_residual() {
        if (!p.residual || rank)
            return;
        uint2 residual[SUMS][4] = {};
#pragma unroll
        for (int octet = 0; octet < 4; octet++) {
            const int pixel = pixel_of(patch, octet);
            const uint16_t *from =
                p.residual + ((uint64_t)(uint32_t)pixel * p.residual_pitch + (uint32_t)channel(first));
#pragma unroll
            for (int j = 0; j < SUMS; j++)
                if (pixel >= 0 && j < own_groups())
                    residual[j][octet] = *(const uint2 *)(from + j * CI_GROUP);
        }
        for (int j = 0; j < SUMS; j++)
            for (int octet = 0; octet < 4; octet++) {
                const float2 low = unpack<T>(residual[j][octet].x), high = unpack<T>(residual[j][octet].y);
                const float4 q = quad(j, octet);
                set_quad(j, octet, {q.x + low.x, q.y + low.y, q.z + high.x, q.w + high.y});
            }
    }

    // Adds `depth` input groups. The weights have a row of `groups` fragments for each.
    template <class Adjust>
    __device__ void accumulate(int planes_at, int plane, int weights_at, int depth, Adjust adjust) {
        if (count <= 0)
            return;
        uint32_t address = patch_address(planes_at + patch * CI_PATCH * CI_SLOT_BYTES, plane);
        weights_at += first * CI_FRAGMENT_BYTES;
#pragma unroll 1
        for (int k = 0; k < depth; k++, address += 2 * plane, weights_at += groups * CI_FRAGMENT_BYTES) {
            uint32_t pixels[2][4];
            load_patch(pixels, address);
            adjust(pixels, k);
#pragma unroll
            for (int j = 0; j < SUMS; j++)
                if (j == 0 || j < count)
                    multiply<T>(sums[j], pixels, load_fragment(weights_at + j * CI_FRAGMENT_BYTES));
        }
    }

    __device__ void finish() {
#if CI_HOPPER
        if (p.split.value > 1)
            return finish_in_cluster();
#endif
#pragma unroll
        for (int octet = 0; octet < 4; octet++) {
            const int pixel = pixel_of(patch, octet);
            uint16_t *to = place(pixel, first);
#pragma unroll
            for (int j = 0; j < SUMS; j++)
                if (pixel >= 0 && j < own_groups())
                    *(uint2 *)(to + j * CI_GROUP) = clamp(quad(j, octet));
        }
    }

  private:
    // A thread holds a quad of adjacent channels for one pixel in each of the patch's four octets.
    __device__ int channel(int group) const { return (origin + group) * CI_GROUP + lane_index() % 4 * 4; }
    __device__ int pixel_of(int in_patch, int octet) const {
        return tile.pixel(in_patch * CI_PATCH + octet * 8 + lane_index() / 4);
    }
    __device__ float4 quad(int j, int octet) const {
        const int m = octet / 2, i = octet % 2 * 2;
        return {sums[j][0][m][i], sums[j][0][m][i + 1], sums[j][1][m][i], sums[j][1][m][i + 1]};
    }
    __device__ void set_quad(int j, int octet, float4 q) {
        const int m = octet / 2, i = octet % 2 * 2;
        sums[j][0][m][i] = q.x, sums[j][0][m][i + 1] = q.y, sums[j][1][m][i] = q.z, sums[j][1][m][i + 1] = q.w;
    }

    // The warp's groups in which this thread's channels exist.
    __device__ int own_groups() const { return min(count, (p.channels - channel(first) + CI_GROUP - 1) >> 4); }
    __device__ uint16_t *place(uint32_t pixel, int group) const {
        return p.output + ((uint64_t)pixel * p.out_pitch + (uint32_t)channel(group));
    }
    __device__ uint2 clamp(float4 q) const {
        uint32_t packed[2];
        activate_and_pack<T>({.function = CI_CLIP, .min = p.min, .max = p.max}, {q.x, q.y, q.z, q.w}, packed);
        return make_uint2(packed[0], packed[1]);
    }

#if CI_HOPPER
    // A row is one group of one octet. The rows are dealt out to the cluster's blocks, which add them up.
    __device__ int owned_rows() const {
        return p.split.quotient(groups * p.patches.value * 4 - rank + p.split.value - 1);
    }

    __device__ void finish_in_cluster() const {
        const Inbox inbox = {p.inbox_at};
        inbox.await_open();
#pragma unroll
        for (int j = 0; j < SUMS; j++)
            if (j < count)
#pragma unroll
                for (int octet = 0; octet < 4; octet++) {
                    uint32_t row = ((first + j) * p.patches.value + patch) * 4 + octet;
                    const int owner = p.split.take_remainder(row);
                    inbox.send(owner, row * p.split.value + rank, quad(j, octet));
                }
#pragma unroll 1
        for (int owned = warp_index(); owned < owned_rows(); owned += CI_BLOCK_WARPS) {
            const uint32_t row = owned * p.split.value + rank;
            uint32_t group = row / 4;
            const int pixel = pixel_of(p.patches.take_remainder(group), row % 4);
            inbox.await_rows();
            const uint2 result = clamp(inbox.sum(owned * p.split.value, p.split.value));
            if (pixel >= 0 && channel(group) < p.channels)
                *(uint2 *)place(pixel, group) = result;
        }
    }
#endif
};
