#include "core/tensor.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

int64_t ci_shape_count(const ci_shape *shape) {
    int64_t count = 1;
    for (int i = 0; i < shape->rank; i++)
        count *= shape->dims[i];
    return count;
}

bool ci_shape_equal(const ci_shape *a, const ci_shape *b) {
    return a->rank == b->rank && !memcmp(a->dims, b->dims, (size_t)a->rank * sizeof a->dims[0]);
}

ci_text ci_shape_text(const ci_shape *shape) {
    ci_text result = {"["};
    size_t at = 1;
    for (int i = 0; i < shape->rank; i++)
        at += (size_t)snprintf(result.text + at, sizeof result.text - at, "%s%" PRId64, i ? ", " : "", shape->dims[i]);
    result.text[at] = ']';
    return result;
}

cinfer_status ci_shape_from_user(const cinfer_tensor *tensor, ci_shape *shape) {
    if (tensor->rank < 0 || tensor->rank > CI_MAX_RANK)
        return ci_fail(CINFER_ERROR_ARGUMENT, "its rank is %d, but must be from 0 to %d", tensor->rank, CI_MAX_RANK);
    *shape = (ci_shape){.rank = tensor->rank};
    memcpy(shape->dims, tensor->shape, (size_t)shape->rank * sizeof *shape->dims);
    int64_t room = CI_MAX_ELEMENTS;
    for (int axis = 0; axis < shape->rank; room /= shape->dims[axis++])
        if (shape->dims[axis] < 1 || shape->dims[axis] > room)
            return ci_fail(CINFER_ERROR_ARGUMENT, "its shape is %s, but must have from 1 to 2^40 elements",
                           ci_shape_text(shape).text);
    return CINFER_OK;
}

ci_order ci_order_row_major(int rank) {
    ci_order order = {{0}};
    for (int i = 0; i < rank; i++)
        order.axes[i] = i;
    return order;
}

ci_order ci_order_channels_last(int rank) {
    ci_order order = ci_order_row_major(rank);
    for (int i = 1; i < rank; i++)
        order.axes[i] = i + 1 < rank ? i + 1 : 1;
    return order;
}

/* A repeated axis has no place in memory, so it goes outermost. Of equal strides, a size of 1 is the outer one. */
static bool lies_outside(const ci_tensor *tensor, int a, int b) {
    const int64_t stride_a = tensor->strides[a] ? tensor->strides[a] : INT64_MAX;
    const int64_t stride_b = tensor->strides[b] ? tensor->strides[b] : INT64_MAX;
    return stride_a != stride_b ? stride_a > stride_b : tensor->shape.dims[a] == 1 && tensor->shape.dims[b] > 1;
}

ci_order ci_order_of(const ci_tensor *tensor) {
    ci_order order = {{0}};
    for (int axis = 0; axis < tensor->shape.rank; axis++) {
        int at = axis;
        for (; at > 0 && lies_outside(tensor, axis, order.axes[at - 1]); at--)
            order.axes[at] = order.axes[at - 1];
        order.axes[at] = axis;
    }
    return order;
}

void ci_tensor_pack(ci_tensor *tensor, ci_order order, int multiple) {
    int64_t stride = 1;
    for (int i = tensor->shape.rank - 1; i >= 0; i--) {
        tensor->strides[order.axes[i]] = stride;
        stride = ci_round_up(stride * tensor->shape.dims[order.axes[i]], multiple);
    }
}

int64_t ci_tensor_span(const ci_tensor *tensor) {
    int64_t span = 1;
    for (int i = 0; i < tensor->shape.rank; i++)
        span += (tensor->shape.dims[i] - 1) * tensor->strides[i];
    return span;
}

int64_t ci_tensor_offset(const ci_tensor *tensor, int64_t index) {
    int64_t offset = 0;
    for (int i = tensor->shape.rank - 1; i >= 0; i--) {
        offset += index % tensor->shape.dims[i] * tensor->strides[i];
        index /= tensor->shape.dims[i];
    }
    return offset;
}

int64_t ci_tensor_pitch(const ci_tensor *tensor, ci_order order, int64_t columns) {
    int64_t walked = 1, pitch = 0;
    for (int i = tensor->shape.rank - 1; i >= 0; i--) {
        const int64_t size = tensor->shape.dims[order.axes[i]], stride = tensor->strides[order.axes[i]];
        if (size == 1)
            continue;
        if (walked == columns)
            pitch = stride;
        else if (walked < columns && walked * size > columns)
            pitch = columns; /* the axis runs on from one row into the next */
        if (stride != (walked < columns ? walked : walked / columns * pitch))
            return 0;
        walked *= size;
    }
    if (walked == columns)
        return ci_round_up(columns, 8); /* one row has no spacing, so give one that suits every kernel */
    return walked % columns == 0 && pitch >= columns ? pitch : 0;
}
