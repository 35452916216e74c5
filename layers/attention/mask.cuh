// How the attention kernels on tensor cores mask a warp's scores for 16 queries. softmax.cuh has the scores' order.
#pragma once

#include "attention/mask.h"
#include "kernels/parts/element.cuh"

enum class MaskForm { NONE, STRIDED, PACKED, TERMS };

struct Mask {
    MaskForm form;
    Divisor period;
    ci_heads tensor; // for TERMS, the strides count the sum's grids
    float unscale;   // scores are scaled later

    static MaskForm form_of(const ci_node *node) {
        return node->input_count < 4       ? MaskForm::NONE
               : ci_mask_is_packable(node) ? MaskForm::PACKED
                                           : MaskForm::STRIDED;
    }

    cinfer_status prepare(ci_step *step) {
        const ci_attention_task t = ci_attention_task_of(step->node);
        period = Divisor::of(t.mask_period), tensor = t.mask, unscale = 1 / t.scale;
        if (form == MaskForm::TERMS) {
            ci_tensor grids = step->node->inputs[3]->tensor;
            grids.shape.dims[grids.shape.rank - 1] = 1;
            ci_tensor_pack(&grids, ci_order_row_major(grids.shape.rank), 1);
            tensor = ci_heads_of(&grids);
        }
        return form == MaskForm::PACKED ? ci_pack_mask(step, &tensor) : CINFER_OK;
    }

    __device__ int64_t offset(uint32_t batch, int head, int row) const {
        return ci_heads_offset(&tensor, period.take_remainder(batch), head, row);
    }

    // One head's part of a STRIDED or PACKED mask.
    template <class T>
    __device__ const T *matrix(int batch, int head) const {
        return (const T *)tensor.data + offset(batch, head, 0);
    }

    // Adds that to unscaled scores.
    template <class T, int N>
    __device__ __forceinline__ void add(float (&scores)[N], const T *matrix, const ci_attention_task &t,
                                        int first_query, int first_key) const {
        const int lane = threadIdx.x % 32, last_query = (int)t.queries - 1;
        if (form == MaskForm::PACKED) {
            using Piece = Vector<uint32_t, 2 * sizeof(T)>;
            const uint32_t tiles = (uint32_t)min(first_query, last_query) / 16;
            const Piece *pieces = (const Piece *)(matrix + (tiles * (uint32_t)tensor.row + 16 * first_key + 8 * lane));
#pragma unroll
            for (int tile = 0; tile < N / 8; tile++) {
                const Piece piece = pieces[32 * tile];
#pragma unroll
                for (int i = 0; i < 8; i++)
                    scores[8 * tile + i] += unscale * element_of<T>(piece.at, i);
            }
        } else if (form == MaskForm::STRIDED) {
            using Stored = std::conditional_t<Element<T>::PAIRED, T, float>;
            const auto row = [&](int i) {
                return (const Stored *)matrix + min(first_query + i, last_query) * tensor.row;
            };
            const Stored *first = row(lane / 4), *second = row(lane / 4 + 8);
#pragma unroll
            for (int i = 0; i < N / 2; i++) {
                const uint32_t key = min(first_key + lane % 4 * 2 + i / 2 * 8 + i % 2, (int)t.keys - 1);
                scores[i / 2 * 4 + i % 2] += unscale * (float)first[key * (uint32_t)tensor.column];
                scores[i / 2 * 4 + i % 2 + 2] += unscale * (float)second[key * (uint32_t)tensor.column];
            }
        }
    }
};

// Hides the keys that are in the future, and those that are absent unless the mask has `padding` that does so.
template <int N>
CI_DEVICE void hide_keys(float (&scores)[N], const ci_attention_task &t, int first_query, int first_key, bool padding) {
    const int lane = threadIdx.x % 32, keys = (int)t.keys;
    if (!t.causal && (padding || first_key + 2 * N <= keys))
        return;
#pragma unroll
    for (int h = 0; h < 2; h++) {
        const int query = first_query + lane / 4 + 8 * h;
        const int seen = (t.causal ? min(keys, query + 1) : keys) - first_key - lane % 4 * 2;
#pragma unroll
        for (int i = 0; i < N / 2; i++)
            if (i / 2 * 8 + i % 2 >= seen)
                scores[i / 2 * 4 + 2 * h + i % 2] = -INFINITY;
    }
}

// The TERMS of a mask of 16 bits. A warp keeps those of its queries in a table in shared memory, with a line for each
// lane / 4: a word for each column of the grid and then for each row, which holds the terms of both of a lane's
// queries.
struct MaskTerms {
    ci_mask_terms found;
    int pitch;           // of the table's lines, in words: an odd multiple of 4, against bank conflicts
    uint32_t reciprocal; // 2^32 / width, rounded up
    int rank;            // of the axes before the grid
    Divisor sizes[CI_MAX_RANK - 2];
    struct Term {
        const void *data;
        uint32_t strides[CI_MAX_RANK - 2], step;
    } by_row, by_column;

    // A line also has room for the rows of the absent keys in the last chunk.
    bool cover(ci_step *step) {
        found = ci_cover_mask_terms(step, 256);
        if (found.sum)
            pitch = (int)ci_round_up(found.width + found.height + ci_ceil_div(32, found.width) + 1, 4) | 4;
        return found.sum;
    }

    __host__ __device__ int table_bytes() const { return 8 * 4 * pitch; }

    void prepare() {
        const ci_shape &shape = found.sum->tensor.shape;
        reciprocal = (uint32_t)ci_ceil_div((int64_t)1 << 32, found.width);
        rank = shape.rank - 2;
        by_row = {found.by_row->tensor.data, {}, (uint32_t)ci_term_stride(found.sum, found.by_row, rank)};
        by_column = {found.by_column->tensor.data, {}, (uint32_t)ci_term_stride(found.sum, found.by_column, rank + 1)};
        for (int axis = 0; axis < rank; axis++) {
            sizes[axis] = Divisor::of(shape.dims[axis]);
            by_row.strides[axis] = (uint32_t)ci_term_stride(found.sum, found.by_row, axis);
            by_column.strides[axis] = (uint32_t)ci_term_stride(found.sum, found.by_column, axis);
        }
    }

    __device__ uint32_t line_in(uint32_t table) const {
        const int line = threadIdx.x % 32 / 4;
        return table + 4 * (line * pitch + line % 2);
    }

    __device__ __forceinline__ void copy_term(const Term &term, int count, uint32_t to, uint32_t first_grid,
                                              uint32_t second_grid) const {
        const uint16_t *first = (const uint16_t *)term.data, *second = first;
#pragma unroll 1
        for (int axis = rank - 1; axis >= 0; axis--) {
            first += sizes[axis].take_remainder(first_grid) * term.strides[axis];
            second += sizes[axis].take_remainder(second_grid) * term.strides[axis];
        }
        for (int start = threadIdx.x % 4; start < count; start += 16) {
            uint32_t words[4];
#pragma unroll
            for (int i = 0; i < 4; i++) {
                const uint32_t at = min(start + 4 * i, count - 1) * term.step;
                words[i] = first[at] | (uint32_t)second[at] << 16;
            }
#pragma unroll
            for (int i = 0; i < 4; i++)
                if (start + 4 * i < count)
                    at_address<uint32_t>(to + 4 * (start + 4 * i)) = words[i];
        }
    }

    __device__ __forceinline__ void fill(uint32_t line, const Mask &mask, const ci_attention_task &t, int batch,
                                         int head, int first_query) const {
        const auto grid = [&](int row) {
            return (uint32_t)mask.offset(batch, head, min(first_query + row, (int)t.queries - 1));
        };
        const uint32_t first = grid(threadIdx.x % 32 / 4), second = grid(threadIdx.x % 32 / 4 + 8);
        copy_term(by_column, found.width, line, first, second);
        copy_term(by_row, found.height, line + 4 * found.width, first, second);
        __syncwarp();
    }

    template <class T, int N>
    __device__ __forceinline__ void add(float (&scores)[N], uint32_t line, float unscale, int first_key) const {
        if (found.width % 32 == 0)
            add_runs<T, 32>(scores, line, unscale, first_key);
        else
            add_runs<T, 1>(scores, line, unscale, first_key);
    }

    // Each RUN of keys lies in one row of the grid, which is looked up once.
    template <class T, int RUN, int N>
    __device__ __forceinline__ void add_runs(float (&scores)[N], uint32_t line, float unscale, int first_key) const {
        uint32_t own_key = first_key + threadIdx.x % 4 * 2, columns = line + 4 * own_key, rows = line + 4 * found.width;
        uint32_t back = -4 * found.width;
        pin(own_key), pin(columns), pin(rows), pin(back);
#pragma unroll
        for (int i = 0; i < N / 2; i++) {
            const uint32_t further = i / 2 * 8 + i % 2, row = __umulhi(own_key + further / RUN * RUN, reciprocal);
            const float2 sums = unpack<T>(add_pairs<T>(at_address<uint32_t>(columns + row * back + 4 * further),
                                                       at_address<uint32_t>(rows + 4 * row)));
            scores[i / 2 * 4 + i % 2] += unscale * sums.x;
            scores[i / 2 * 4 + i % 2 + 2] += unscale * sums.y;
        }
    }
};
