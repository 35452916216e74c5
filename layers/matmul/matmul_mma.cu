// Batched matrix products on tensor cores, for any strides. Each warp takes a tile of its own and loads the operands
// straight into registers, so small and thin matrices leave no threads idle.
#include "kernels/parts/element.cuh"
#include "matmul/matmul.h"

namespace {

constexpr int TILE = 32, WARPS = 4;

// The rows of the left operand or the columns of the right one. Each line runs along the summed axis.
struct Lines {
    ci_matrices matrices;
    uint32_t line_stride, depth_stride;
    int count;
    bool whole_pieces; // of 16 bytes
};

struct Params {
    Lines left, right;
    ci_matrices output;
    Divisor across, down, leading[CI_MAX_RANK - 2];
    int leading_rank, depth;
    uint32_t tiles;
};

// A lane's part of one step: a piece of 16 bytes from every eighth line. That is not mma's order along the depth, but
// any order will do that both operands share.
template <class T>
struct Pieces {
    static constexpr int N = Element<T>::LANES;
    using Bits = std::conditional_t<Element<T>::PAIRED, uint16_t, uint32_t>;
    uint32_t at[TILE / 8][N];

    __device__ __forceinline__ void load(const Lines &lines, int64_t matrix, int line, int k, int depth) {
        const Bits *starts[TILE / 8];
#pragma unroll
        for (int j = 0; j < TILE / 8; j++) {
            starts[j] =
                (const Bits *)lines.matrices.data + matrix + min(line + 8 * j, lines.count - 1) * lines.line_stride;
            pin(starts[j]);
        }
        if (lines.whole_pieces) {
#pragma unroll
            for (int j = 0; j < TILE / 8; j++) {
                const uint4 piece = *(const uint4 *)(starts[j] + min(k, depth - N));
                at[j][0] = piece.x, at[j][1] = piece.y, at[j][2] = piece.z, at[j][3] = piece.w;
            }
        } else {
#pragma unroll
            for (int i = 0; i < N; i++)
#pragma unroll
                for (int j = 0; j < TILE / 8; j++)
                    at[j][i] = line + 8 * j < lines.count ? starts[j][min(k + i, depth - 1) * lines.depth_stride] : 0;
        }
    }

    // Pairs the elements that came one by one, and clears all but the first `count`. It is apart from `load` so that
    // both operands travel together.
    __device__ __forceinline__ void finish(const Lines &lines, int count) {
        if constexpr (Element<T>::PAIRED) {
            if (!lines.whole_pieces) {
#pragma unroll
                for (int i = 0; i < TILE / 2; i++)
                    at[i / 4][i % 4] = __byte_perm(at[i / 4][i % 4 * 2], at[i / 4][i % 4 * 2 + 1], 0x5410);
            }
        }
#pragma unroll
        for (int j = 0; j < TILE / 8; j++) {
            uint32_t *words = at[j];
            const uint4 kept = first_bytes({words[0], words[1], words[2], words[3]}, min(count, N) * (int)sizeof(T));
            words[0] = kept.x, words[1] = kept.y, words[2] = kept.z, words[3] = kept.w;
        }
    }
};

template <class T>
CI_DEVICE void store(const Params &p, const float (&sums)[2][4][4], T *output, int row, int column) {
#pragma unroll
    for (int j = 0; j < TILE / 8; j++) {
        T *to = output + (row + 8 * j) * p.output.row + column;
        const int room = row + 8 * j < p.left.count ? p.right.count - column : 0;
        pin(to);
#pragma unroll
        for (int n = 0; n < TILE / 8; n++) {
            Vector<uint32_t, sizeof(T) / 2> pair;
            pack_words<T, 2>(pair.at, [&](int i) { return sums[j / 2][n][j % 2 * 2 + i]; });
            if (room > 8 * n + 1)
                *(decltype(pair) *)(to + 8 * n) = pair;
            if (room == 8 * n + 1)
                *(typename Pieces<T>::Bits *)(to + 8 * n) = (typename Pieces<T>::Bits)pair.at[0];
        }
    }
}

template <class T>
__global__ void __launch_bounds__(32 * WARPS, 4) matmul(const __grid_constant__ Params p) {
    if (!Element<T>::MULTIPLIED)
        return;
    // Which tile, of which matrices.
    const int lane = threadIdx.x % 32;
    const uint32_t tile = blockIdx.x * WARPS + __shfl_sync(~0u, threadIdx.x / 32, 0);
    uint32_t index = tile;
    const int column = p.across.take_remainder(index) * TILE, row = p.down.take_remainder(index) * TILE;
    int64_t left = 0, right = 0, output = 0;
#pragma unroll 1
    for (int axis = p.leading_rank - 1; axis >= 0; axis--) {
        const uint32_t at = p.leading[axis].take_remainder(index);
        left += at * p.left.matrices.leading[axis], right += at * p.right.matrices.leading[axis];
        output += at * p.output.leading[axis];
    }
    wait_for_inputs();
    if (tile >= p.tiles)
        return;

    // The sum, in steps of 64 bytes.
    float sums[2][4][4] = {};
#pragma unroll 1
    for (int first = 0; first < p.depth; first += 4 * Pieces<T>::N) {
        Pieces<T> a, b;
        const int own = first + lane % 4 * a.N;
        a.load(p.left, left, row + lane / 4, own, p.depth);
        b.load(p.right, right, column + lane / 4, own, p.depth);
        a.finish(p.left, p.depth - own), b.finish(p.right, p.depth - own);
#pragma unroll
        for (int m = 0; m < 2; m++)
            if (row + 16 * m < p.left.count)
#pragma unroll
                for (int k = 0; k < 4; k += 2) {
                    const uint32_t *top = a.at[2 * m] + k, *bottom = a.at[2 * m + 1] + k;
                    const uint32_t words[] = {top[0], bottom[0], top[1], bottom[1]};
#pragma unroll
                    for (int n = 0; n < 4; n++)
                        multiply_add(sums[m][n], Operand<T, 4>(words), Operand<T, 2>(b.at[n] + k));
                }
    }
    store(p, sums, (T *)p.output.data + output, row + lane / 4, column + lane % 4 * 2);
}

int64_t count_tiles(const ci_matmul_task &t) {
    return t.count * ci_ceil_div(t.rows, TILE) * ci_ceil_div(t.columns, TILE);
}

// Does each of its lines start on a multiple of this many elements?
bool starts_on(const ci_node *node, const ci_matrices &matrices, int64_t line_stride, int elements) {
    int64_t all = node->offset | line_stride;
    for (int64_t stride : matrices.leading)
        all |= stride;
    return all % elements == 0;
}

Lines lines_of(const ci_node *node, const ci_matrices &matrices, int64_t line_stride, int64_t depth_stride,
               int64_t count, int64_t depth) {
    const int lanes = ci_dtype_lanes(node->tensor.dtype);
    return {matrices, (uint32_t)line_stride, (uint32_t)depth_stride, (int)count,
            depth_stride == 1 && depth % lanes == 0 && starts_on(node, matrices, line_stride, lanes)};
}

void propose(ci_step *step) {
    constexpr int64_t MOST = 1 << 30;
    const ci_matmul_task t = ci_matmul_task_of(step->node);
    const auto is_small = [](const ci_matrices &m, int64_t rows, int64_t columns) {
        return ci_max(rows, columns) < MOST && (rows - 1) * m.row + (columns - 1) * m.column < MOST;
    };
    if ((step->context->device.arch < 80 && !multiplies_16_bits(step)) || count_tiles(t) >= MOST ||
        !is_small(t.left, t.rows, t.depth) || !is_small(t.right, t.depth, t.columns) || t.output.column != 1 ||
        !starts_on(step->node, t.output, t.output.row, 2))
        return ci_decline(step, "it needs tensor cores for the type, and matrices that span under 2^30 elements");
    ci_offer(step, 1 + ci_plain_roofline(step, 0.5, multiplies_16_bits(step) ? 0.8 : 0.25));
}

cinfer_status run(ci_step *step) {
    const ci_node *node = step->node;
    const ci_matmul_task t = ci_matmul_task_of(node);
    Params p = {lines_of(node->inputs[0], t.left, t.left.row, t.left.column, t.rows, t.depth),
                lines_of(node->inputs[1], t.right, t.right.column, t.right.row, t.columns, t.depth), t.output,
                Divisor::of(ci_ceil_div(t.columns, TILE)), Divisor::of(ci_ceil_div(t.rows, TILE))};
    for (int axis = 0; axis < t.leading_rank; axis++)
        p.leading[axis] = Divisor::of(t.leading[axis]);
    p.leading_rank = t.leading_rank, p.depth = (int)t.depth, p.tiles = (uint32_t)count_tiles(t);
    const ci_launch_shape shape = {dim3((unsigned)ci_ceil_div(p.tiles, WARPS)), 32 * WARPS};
    return with_type<half, bfloat, split_float>(node->tensor.dtype,
                                                [&]<class T>() { return launch(step, matmul<T>, shape, p); });
}

} // namespace

extern "C" const ci_impl ci_matmul_mma = {"matmul_mma", CI_NATIVE, 0, propose, nullptr, run};
