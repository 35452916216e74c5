#include "common/common.h"

#include <string.h>

cinfer_status ci_same_shape(ci_node *node) {
    node->tensor.shape = ci_input_of(node, 0)->shape;
    return CINFER_OK;
}

cinfer_status ci_broadcast_shape(ci_node *node) {
    ci_shape *out = &node->tensor.shape;
    *out = ci_input_of(node, 0)->shape;
    for (int input = 1; input < node->input_count; input++) {
        const ci_shape a = *out, *b = &ci_input_of(node, input)->shape, *shorter = a.rank < b->rank ? &a : b;
        *out = shorter == b ? a : *b;
        for (int i = 0; i < shorter->rank; i++) {
            int64_t *size = &out->dims[out->rank - shorter->rank + i];
            if (*size != shorter->dims[i] && *size != 1 && shorter->dims[i] != 1)
                return ci_bad_shape("its inputs are %s and %s, which don't broadcast", ci_shape_text(&a).text,
                                    ci_shape_text(b).text);
            *size = ci_max(*size, shorter->dims[i]);
        }
    }
    return CINFER_OK;
}

ci_dtype ci_common_type(const ci_node *node, int first) {
    ci_dtype widest = CI_BOOL;
    for (int i = first; i < node->input_count; i++) {
        if (!ci_is_whole(ci_input_of(node, i)->dtype))
            return ci_precision_dtypes[node->precision];
        widest = (ci_dtype)ci_max(widest, ci_input_of(node, i)->dtype);
    }
    return widest;
}

ci_dtype ci_keeps_whole(const ci_node *node, int input) {
    return input == CI_RESULT ? ci_common_type(node, 0) : node->tensor.dtype;
}

ci_dtype ci_type_as_given(const ci_node *node, int input) {
    const ci_dtype given = ci_input_of(node, input)->dtype;
    return ci_is_quantized(given) ? ci_precision_dtypes[node->precision] : given;
}

bool ci_has_only_floats(const ci_node *node) {
    for (int i = 0; i < node->input_count; i++)
        if (!ci_is_float(ci_input_of(node, i)->dtype))
            return false;
    return ci_is_float(node->tensor.dtype);
}

int ci_mixes_none(const ci_node *node) {
    (void)node;
    return 0;
}

ci_score_effect ci_keeps_scores(const void *attrs) {
    (void)attrs;
    return CI_KEEPS_SCORES;
}

cinfer_status ci_need_rank(const ci_node *node, int least) {
    const ci_shape *in = &ci_input_of(node, 0)->shape;
    if (in->rank < least)
        return ci_bad_shape("its input is %s, but must have at least %d axes", ci_shape_text(in).text, least);
    return CINFER_OK;
}

cinfer_status ci_need_image(const ci_node *node) {
    const ci_shape *in = &ci_input_of(node, 0)->shape;
    if (in->rank != 4)
        return ci_bad_shape("its input is %s, but must be [batch, channels, height, width]", ci_shape_text(in).text);
    if (ci_max(in->dims[1], ci_max(in->dims[2], in->dims[3])) > CI_MAX_SIDE)
        return ci_bad_shape("its input is %s, but channels, height and width can be at most %d", ci_shape_text(in).text,
                            CI_MAX_SIDE);
    return CINFER_OK;
}

cinfer_status ci_need_axis(const ci_node *node, int64_t axis) {
    const ci_shape *in = &ci_input_of(node, 0)->shape;
    if (axis < -in->rank || axis >= in->rank)
        return ci_bad_shape("its input is %s, which has no axis %" PRId64, ci_shape_text(in).text, axis);
    return CINFER_OK;
}

cinfer_status ci_axis_set(const ci_node *node, const ci_ints *axes, unsigned *set) {
    *set = 0;
    for (int i = 0; i < axes->count; i++) {
        CI_TRY(ci_need_axis(node, axes->at[i]));
        const int axis = ci_axis_of(node, axes->at[i]);
        if (*set >> axis & 1)
            return ci_bad_shape("axis %d is listed twice", axis);
        *set |= 1u << axis;
    }
    return CINFER_OK;
}

cinfer_status ci_shape_of_list(const ci_ints *list, ci_shape *shape) {
    if (list->count > CI_MAX_RANK)
        return ci_bad_shape("\"shape\" has %d sizes, but a tensor can have at most %d axes", list->count, CI_MAX_RANK);
    *shape = (ci_shape){list->count};
    memcpy(shape->dims, list->at, (size_t)list->count * sizeof list->at[0]);
    return CINFER_OK;
}
