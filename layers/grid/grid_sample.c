#include "core/threads.h"
#include "grid/grid.h"

static const char *const modes[] = {"bilinear", "nearest", "bicubic", NULL};
static const char *const paddings[] = {"zeros", "border", "reflection", NULL};

static const ci_attr attrs[] = {
    {"mode", CI_ATTR_CHOICE, offsetof(ci_sampling, mode), "\"bilinear\"", 0, 0, "How to read between pixels.", modes},
    {"padding", CI_ATTR_CHOICE, offsetof(ci_sampling, padding), "\"zeros\"", 0, 0, "What lies outside the image.",
     paddings},
    {"align_corners", CI_ATTR_BOOL, offsetof(ci_sampling, align_corners), "false", 0, 0,
     "-1 and 1 are the centres of the outermost pixels, not their outer edges."},
    {0}};

static cinfer_status shape(ci_node *node) {
    CI_TRY(ci_need_image(node));
    const ci_shape *image = &ci_input_of(node, 0)->shape, *grid = &ci_input_of(node, 1)->shape;
    if (grid->rank != 4 || grid->dims[0] != image->dims[0] || grid->dims[3] != 2)
        return ci_bad_shape("its grid is %s, but must be [%" PRId64 ", height, width, 2]", ci_shape_text(grid).text,
                            image->dims[0]);
    if (ci_max(image->dims[2], image->dims[3]) > 1 << 24)
        return ci_bad_shape("its input is %s, but floats can count only %d pixels", ci_shape_text(image).text, 1 << 24);
    node->tensor.shape = (ci_shape){4, {image->dims[0], image->dims[1], grid->dims[1], grid->dims[2]}};
    return CINFER_OK;
}

static ci_dtype dtype(const ci_node *node, int input) {
    return input == 1 ? CI_F32 : ci_precision_dtypes[node->precision];
}

static void sample_row(void *argument, int64_t item, int thread) {
    (void)thread;
    const ci_grid_sample *job = argument;
    const int64_t *sizes = job->output.shape.dims, *in = job->image.strides, *out = job->output.strides,
                  *grid = job->grid.strides;
    const int64_t n = item / sizes[2], row = item % sizes[2];
    const int count = ci_grid_tap_count(job->how.mode);
    for (int64_t column = 0; column < sizes[3]; column++) {
        const float *point = ci_element_at(&job->grid, n * grid[0] + row * grid[1] + column * grid[2]);
        const ci_grid_taps x = ci_grid_taps_at(&job->how, count, point[0], job->image.shape.dims[3]);
        const ci_grid_taps y = ci_grid_taps_at(&job->how, count, point[grid[3]], job->image.shape.dims[2]);
        float *restrict sums = ci_element_at(&job->output, n * out[0] + row * out[2] + column * out[3]);
        memset(sums, 0, (size_t)sizes[1] * sizeof *sums);
        for (int i = 0; i < count; i++)
            for (int j = 0; j < count; j++) {
                if (y.at[i] < 0 || x.at[j] < 0)
                    continue;
                const float *pixel = ci_element_at(&job->image, n * in[0] + y.at[i] * in[2] + x.at[j] * in[3]);
                for (int64_t c = 0; c < sizes[1]; c++)
                    sums[c] += y.weights[i] * x.weights[j] * pixel[c * in[1]];
            }
    }
}

static cinfer_status ci_grid_sample_on_cpu(ci_step *step, ci_grid_sample *job) {
    ci_parallel(step->context->threads, job->output.shape.dims[0] * job->output.shape.dims[2], sample_row, job);
    return CINFER_OK;
}

static cinfer_status run(ci_step *step) {
    const ci_node *node = step->node;
    ci_grid_sample job = {*(const ci_sampling *)node->attrs, node->tensor, *ci_input_of(node, 0),
                          *ci_input_of(node, 1)};
    return CI_ON_DEVICE(ci_grid_sample, step, &job);
}

static const ci_impl *const impls[] = {CI_CPU_AND_CUDA("grid_sample", .run = run) NULL};

const ci_layer_type ci_grid_sample_type = {
    .name = "grid_sample",
    .help = "Reads an image at the points of a [batch, height, width, 2] grid, each (x, y) from -1 to 1, as in "
            "PyTorch. It reads the grid in fp32 in every precision.",
    .min_inputs = 2,
    .max_inputs = 2,
    .attrs = attrs,
    .attrs_size = sizeof(ci_sampling),
    .shape = shape,
    .dtype = dtype,
    .layout = CI_LAYOUT_IMAGE,
    .impls = impls,
};
