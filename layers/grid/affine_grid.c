#include "grid/grid.h"

typedef struct {
    int size[2];
    bool align_corners;
} affine;

static const ci_attr attrs[] = {
    {"size", CI_ATTR_PAIR, offsetof(affine, size), NULL, 1, CI_MAX_SIDE, "The grid's height and width.",
     .formulas = true},
    {"align_corners", CI_ATTR_BOOL, offsetof(affine, align_corners), "false", 0, 0, "As in `grid_sample`."},
    {0}};

static cinfer_status shape(ci_node *node) {
    const affine *a = node->attrs;
    const ci_shape *in = &ci_input_of(node, 0)->shape;
    if (in->rank != 3 || in->dims[1] != 2 || in->dims[2] != 3)
        return ci_bad_shape("its input is %s, but must be [batch, 2, 3]", ci_shape_text(in).text);
    node->tensor.shape = (ci_shape){4, {in->dims[0], a->size[0], a->size[1], 2}};
    return CINFER_OK;
}

static ci_dtype dtype(const ci_node *node, int input) {
    (void)node, (void)input;
    return CI_F32;
}

static cinfer_status ci_affine_grid_on_cpu(ci_step *step, const ci_affine_grid *job) {
    for (int64_t point = ci_shape_count(&step->node->tensor.shape) / 2; point--;)
        ci_transform_point(job, point);
    return CINFER_OK;
}

static cinfer_status run(ci_step *step) {
    const ci_node *node = step->node;
    const ci_affine_grid job = {node->tensor, *ci_input_of(node, 0), ((const affine *)node->attrs)->align_corners};
    return CI_ON_DEVICE(ci_affine_grid, step, &job);
}

static const ci_impl *const impls[] = {CI_CPU_AND_CUDA("affine_grid", .run = run) NULL};

const ci_layer_type ci_affine_grid_type = {
    .name = "affine_grid",
    .help = "The grid for `grid_sample` that [batch, 2, 3] matrices make of an image's pixel centres. It is fp32 in "
            "every precision.",
    .min_inputs = 1,
    .max_inputs = 1,
    .attrs = attrs,
    .attrs_size = sizeof(affine),
    .shape = shape,
    .dtype = dtype,
    .layout = CI_LAYOUT_PACKED,
    .impls = impls,
};
