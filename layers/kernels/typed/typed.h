/* The engine behind the layers that work position by position on tensors of any type: whole numbers, masks, indices. */
#pragma once

#include "common/element.h"
#include "common/walk.h"

CI_C_BEGIN

typedef enum {
    CI_CONVERT, /* to the nearest value that the output holds; the same bits, if the types are one */
    CI_CAST,    /* as in C */
    CI_WHERE,
    CI_GATHER, /* the first input's element, moved along its axis by the second's */
    /* In the order of their layers' "function". */
    CI_EQUAL,
    CI_NOT_EQUAL,
    CI_LESS,
    CI_LESS_EQUAL,
    CI_GREATER,
    CI_GREATER_EQUAL,
    CI_WHOLE_ADD,
    CI_WHOLE_SUB,
    CI_WHOLE_MUL,
    CI_FLOOR_DIV,
    CI_TRUNC_DIV,
    CI_FLOOR_MOD,
    CI_TRUNC_MOD,
    CI_WHOLE_POW,
    CI_WHOLE_MIN,
    CI_WHOLE_MAX,
    CI_AND,
    CI_OR,
    CI_XOR,
    CI_SHIFT_LEFT,
    CI_SHIFT_RIGHT
} ci_typed_operation;

typedef struct {
    ci_typed_operation operation;
    int64_t lowest, size, stride; /* for CI_GATHER: the lowest valid index, and the axis */

    /* ci_run_typed sets the rest. */
    ci_elements tensors[CI_MAX_WALKED]; /* the output, and then the inputs */
    int bytes;                          /* of an output's element */
    const ci_node *node;
    ci_fault *fault;
} ci_typed;

/* The tensors after the first broadcast to it, and may have negative strides. */
cinfer_status ci_run_typed(ci_step *step, ci_typed job, const ci_tensor *const tensors[CI_MAX_WALKED]);
/* The same for the step's node and its inputs. */
cinfer_status ci_compute_typed(ci_step *step, ci_typed_operation operation);
cinfer_status ci_typed_on_gpu(ci_step *step, const ci_typed *job, const ci_walk *walk);

CI_C_END

/* Threads may race here, and any of their values will do. */
CI_INLINE void ci_report_fault(const ci_typed *job, int64_t value) {
#ifdef __CUDACC__
    volatile ci_fault *fault = job->fault;
    if (!fault->node) {
        fault->value = value;
        fault->node = job->node;
    }
#else
    const ci_node *none = NULL;
    if (__atomic_compare_exchange_n(&job->fault->node, &none, job->node, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED))
        job->fault->value = value;
#endif
}

/* Where CI_GATHER reads, or false after a fault. */
CI_INLINE bool ci_follow_index(const ci_typed *job, const int64_t at[CI_MAX_WALKED], int64_t *from) {
    const int64_t index = ci_load_whole(job->tensors[2], at[2]);
    if (index < job->lowest || index >= job->size)
        return ci_report_fault(job, index), false;
    *from = at[1] + (index < 0 ? index + job->size : index) * job->stride;
    return true;
}

CI_INLINE void ci_move_bits(const ci_typed *job, int64_t to, int input, int64_t from) {
    void *output = job->tensors[0].data;
    const void *source = job->tensors[input].data;
    if (job->bytes == 4)
        ((uint32_t *)output)[to] = ((const uint32_t *)source)[from];
    else if (job->bytes == 2)
        ((uint16_t *)output)[to] = ((const uint16_t *)source)[from];
    else if (job->bytes == 1)
        ((uint8_t *)output)[to] = ((const uint8_t *)source)[from];
    else
        ((uint64_t *)output)[to] = ((const uint64_t *)source)[from];
}

CI_INLINE int64_t ci_divide_whole(const ci_typed *job, int64_t a, int64_t b) {
    if (b == 0)
        return ci_report_fault(job, a), 0;
    const int64_t quotient = b == -1 ? (int64_t)(0 - (uint64_t)a) : a / b, rest = b == -1 ? 0 : a % b;
    const bool down = (job->operation == CI_FLOOR_DIV || job->operation == CI_FLOOR_MOD) && rest && (rest ^ b) < 0;
    return job->operation <= CI_TRUNC_DIV ? quotient - down : rest + (down ? b : 0);
}

CI_INLINE int64_t ci_raise_whole(int64_t base, int64_t exponent) {
    uint64_t result = exponent >= 0 || base == 1 || base == -1, power = (uint64_t)base;
    for (uint64_t bits = (uint64_t)exponent; bits; bits >>= 1, power *= power)
        result *= bits & 1 ? power : 1;
    return (int64_t)result;
}

/* Results wrap around. */
CI_INLINE int64_t ci_operate_whole(const ci_typed *job, int64_t a, int64_t b) {
    switch (job->operation) {
    case CI_WHOLE_ADD:
        return (int64_t)((uint64_t)a + (uint64_t)b);
    case CI_WHOLE_SUB:
        return (int64_t)((uint64_t)a - (uint64_t)b);
    case CI_WHOLE_MUL:
        return (int64_t)((uint64_t)a * (uint64_t)b);
    case CI_WHOLE_POW:
        return ci_raise_whole(a, b);
    case CI_WHOLE_MIN:
        return ci_min(a, b);
    case CI_WHOLE_MAX:
        return ci_max(a, b);
    case CI_AND:
        return a & b;
    case CI_OR:
        return a | b;
    case CI_XOR:
        return a ^ b;
    case CI_SHIFT_LEFT:
        return (uint64_t)b < 64 ? (int64_t)((uint64_t)a << b) : 0;
    case CI_SHIFT_RIGHT:
        return a >> ((uint64_t)b < 64 ? b : 63);
    default:
        return ci_divide_whole(job, a, b);
    }
}

CI_INLINE bool ci_compare_at(const ci_typed *job, const int64_t at[CI_MAX_WALKED]) {
    bool less, equal, greater;
    if (ci_is_whole(job->tensors[1].dtype) && ci_is_whole(job->tensors[2].dtype)) {
        const int64_t a = ci_load_whole(job->tensors[1], at[1]), b = ci_load_whole(job->tensors[2], at[2]);
        less = a < b, equal = a == b, greater = b < a;
    } else {
        const float a = ci_load_float(job->tensors[1], at[1]), b = ci_load_float(job->tensors[2], at[2]);
        less = a < b, equal = a == b, greater = b < a;
    }
    const ci_typed_operation operation = job->operation;
    if (operation <= CI_NOT_EQUAL)
        return equal == (operation == CI_EQUAL);
    return (operation <= CI_LESS_EQUAL ? less : greater) ||
           (equal && (operation == CI_LESS_EQUAL || operation == CI_GREATER_EQUAL));
}

CI_INLINE void ci_convert_at(const ci_typed *job, const int64_t at[CI_MAX_WALKED]) {
    const ci_elements to = job->tensors[0], from = job->tensors[1];
    const bool casts = job->operation == CI_CAST;
    if (to.dtype == from.dtype) {
        ci_move_bits(job, at[0], 1, at[1]);
    } else if (!ci_is_whole(to.dtype)) {
        ci_store_float(to, at[0], ci_load_float(from, at[1]));
    } else {
        const float x = ci_load_float(from, at[1]);
        const int64_t value = ci_is_whole(from.dtype) ? ci_load_whole(from, at[1])
                              : to.dtype == CI_BOOL   ? x != 0
                                                      : ci_truncate(casts ? x : rintf(x));
        ci_store_whole(to, at[0], casts ? value : ci_saturate(value, to.dtype));
    }
}

/* Computes the output's element from the offsets of one position. A bad index gives 0. */
CI_INLINE void ci_compute_at(const ci_typed *job, const int64_t at[CI_MAX_WALKED]) {
    const ci_elements *t = job->tensors;
    int64_t from;
    if (job->operation <= CI_CAST)
        ci_convert_at(job, at);
    else if (job->operation == CI_WHERE && ci_load_whole(t[1], at[1]))
        ci_move_bits(job, at[0], 2, at[2]);
    else if (job->operation == CI_WHERE)
        ci_move_bits(job, at[0], 3, at[3]);
    else if (job->operation == CI_GATHER && ci_follow_index(job, at, &from))
        ci_move_bits(job, at[0], 1, from);
    else if (job->operation == CI_GATHER)
        memset((char *)t[0].data + at[0] * job->bytes, 0, (size_t)job->bytes);
    else if (job->operation <= CI_GREATER_EQUAL)
        ci_store_whole(t[0], at[0], ci_compare_at(job, at));
    else
        ci_store_whole(t[0], at[0], ci_operate_whole(job, ci_load_whole(t[1], at[1]), ci_load_whole(t[2], at[2])));
}
