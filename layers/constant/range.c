#include "common/common.h"

/* Floats count no further. */
enum { MAX_COUNT = 1 << 24 };

typedef struct {
    ci_ints shape;
    float start, step;
} range;

static const ci_attr attrs[] = {
    {"shape", CI_ATTR_INTS, offsetof(range, shape), NULL, 1, (double)CI_MAX_ELEMENTS,
     "The tensor's sizes; `[]` is a scalar.", .formulas = true},
    {"start", CI_ATTR_FLOAT, offsetof(range, start), "0", -FLT_MAX, FLT_MAX, "The first element.", .formulas = true},
    {"step", CI_ATTR_FLOAT, offsetof(range, step), "1", -FLT_MAX, FLT_MAX, "What each next element adds.",
     .formulas = true},
    {0}};

static cinfer_status shape(ci_node *node) {
    const ci_shape *out = &node->tensor.shape;
    CI_TRY(ci_shape_of_list(&((const range *)node->attrs)->shape, &node->tensor.shape));
    double count = 1;
    for (int axis = 0; axis < out->rank; axis++)
        count *= (double)out->dims[axis];
    if (count > MAX_COUNT)
        return ci_bad_shape("its shape would be %s, past the limit of %d elements", ci_shape_text(out).text, MAX_COUNT);
    return CINFER_OK;
}

static float element(const ci_node *node, int64_t index) {
    const range *r = node->attrs;
    return (float)(r->start + (double)index * r->step);
}

const ci_layer_type ci_range_type = {
    .name = "range",
    .help = "Evenly spaced numbers, in row-major order. With formulas it gives a grid's coordinates, or a size as a "
            "number.",
    .attrs = attrs,
    .attrs_size = sizeof(range),
    .shape = shape,
    .layout = CI_LAYOUT_WEIGHT,
    .element = element,
};
