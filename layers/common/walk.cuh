// A walk for kernels. Its items are vectors of adjacent elements along axis 0, or single elements.
#pragma once

#include "common/walk.h"
#include "kernels/parts/element.cuh"

// The elements in 16 bytes.
template <class T>
constexpr int WIDE = 16 / sizeof(T);

// As Divisor, for a number below 2^63.
struct WideDivisor {
    uint64_t value, multiplier;
    int shift;

    static WideDivisor of(int64_t value) {
        int shift = 0;
        while (((int64_t)1 << shift) < value)
            shift++;
        const unsigned __int128 excess = ((uint64_t)1 << shift) - value;
        return {(uint64_t)value, (uint64_t)((excess << 64) / value + 1), shift};
    }
    // Leaves the quotient in x.
    __device__ int64_t take_remainder(int64_t &x) const {
        const int64_t whole = (__umul64hi(x, multiplier) + x) >> shift, rest = x - whole * value;
        x = whole;
        return rest;
    }
};

// Where an item lies in each tensor, and how many elements it has: fewer at the end of axis 0, and none past the walk.
template <int TENSORS>
struct Place {
    int64_t offsets[TENSORS];
    int count;
};

template <int TENSORS>
struct Walk {
    int rank, width;
    int64_t items, row;
    WideDivisor dims[CI_MAX_RANK];
    int64_t strides[CI_MAX_RANK][TENSORS];

    static Walk of(const ci_walk &from, int width) {
        const int64_t row_items = ci_ceil_div(from.dims[0], width);
        Walk walk = {from.rank, width, from.count / from.dims[0] * row_items, from.dims[0]};
        for (int axis = 0; axis < from.rank; axis++) {
            walk.dims[axis] = WideDivisor::of(axis ? from.dims[axis] : row_items);
            memcpy(walk.strides[axis], from.strides[axis], sizeof walk.strides[axis]);
        }
        return walk;
    }

    __device__ Place<TENSORS> locate(int64_t item) const {
        const bool exists = item < items;
        const int64_t first = (rank > 1 ? dims[0].take_remainder(item) : item) * width;
        Place<TENSORS> place;
        place.count = exists ? (int)ci_min(row - first, width) : 0;
#pragma unroll
        for (int t = 0; t < TENSORS; t++)
            place.offsets[t] = first * strides[0][t];
#pragma unroll 1
        for (int axis = 1; axis < rank; axis++) {
            const int64_t index = axis + 1 < rank ? dims[axis].take_remainder(item) : item;
#pragma unroll
            for (int t = 0; t < TENSORS; t++)
                place.offsets[t] += index * strides[axis][t];
        }
        return place;
    }
};

static inline bool starts_aligned(const ci_tensor *tensor, int width) {
    return (uintptr_t)tensor->data % (width * ci_dtype_size(tensor->dtype)) == 0;
}

// Do the walk's axes from `first` on move tensor `t` by whole vectors?
static inline bool moves_by_vectors(const ci_walk &walk, int t, int first, int width) {
    for (int axis = first; axis < walk.rank; axis++)
        if (walk.strides[axis][t] % width)
            return false;
    return true;
}

// Is each item of tensor `t` an aligned vector?
static inline bool has_vectors(const ci_walk &walk, int t, const ci_tensor *tensor, int width) {
    return walk.strides[0][t] == 1 && starts_aligned(tensor, width) && moves_by_vectors(walk, t, 1, width);
}

// These touch only the first `count` elements, in one access if that is all of them.
template <int N, class T>
CI_DEVICE Vector<T, N> load_first(const T *from, int count) {
    if (count == N)
        return *(const Vector<T, N> *)from;
    Vector<T, N> vector = {};
#pragma unroll
    for (int i = 0; i < N - 1; i++)
        if (i < count)
            vector.at[i] = from[i];
    return vector;
}

template <class T, int N>
CI_DEVICE void store_first(T *to, const Vector<T, N> &vector, int count) {
    if (count == N) {
        *(Vector<T, N> *)to = vector;
        return;
    }
#pragma unroll
    for (int i = 0; i < N - 1; i++)
        if (i < count)
            to[i] = vector.at[i];
}

template <class T, int N>
CI_DEVICE Vector<T, N> narrowed(const float (&values)[N]) {
    Vector<T, N> vector;
#pragma unroll
    for (int i = 0; i < N; i++)
        vector.at[i] = (T)values[i];
    return vector;
}

static inline ci_launch_shape grid_for(int64_t items, int items_in_block, int threads) {
    return {dim3((unsigned)ci_ceil_div(items, items_in_block)), threads, 0, 0};
}
