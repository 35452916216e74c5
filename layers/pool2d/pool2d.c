#include "pool2d/pool2d.h"

#include "core/threads.h"
#include "quantize/quantize.h"

extern const ci_impl ci_pool2d_vector, ci_pool2d_cuda, ci_pool2d_global, ci_pool2d_cudnn;

static const char *const modes[] = {"max", "average", NULL};
static const char *const sames[] = {"none", "upper", "lower", NULL};

static const ci_attr attrs[] = {
    {"mode", CI_ATTR_CHOICE, offsetof(ci_pool2d, mode), NULL, 0, 0, "A maximum passes a NaN on.", modes},
    {"kernel", CI_ATTR_PAIR, offsetof(ci_pool2d, kernel), "", 1, CI_MAX_SIDE, "The window's size.", .formulas = true},
    {"stride", CI_ATTR_PAIR, offsetof(ci_pool2d, stride), "", 1, CI_MAX_SIDE,
     "The step between windows; `kernel` if absent.", .formulas = true},
    {"padding", CI_ATTR_SIDES, offsetof(ci_pool2d, padding), "0", 0, CI_MAX_SIDE,
     "Positions around the image that hold no value; fewer than the window spans.", .formulas = true},
    {"dilation", CI_ATTR_PAIR, offsetof(ci_pool2d, dilation), "1", 1, CI_MAX_SIDE, "The step between a window's taps."},
    {"ceil_mode", CI_ATTR_BOOL, offsetof(ci_pool2d, ceil_mode), "false", 0, 0,
     "Keep a last window that passes the padding's end, unless it starts beyond the image."},
    {"count_padding", CI_ATTR_BOOL, offsetof(ci_pool2d, count_padding), "true", 0, 0,
     "Count the padding in an average's divisor."},
    {"same", CI_ATTR_CHOICE, offsetof(ci_pool2d, same), "\"none\"", 0, 0,
     "Instead of `padding`, pad so that the output's size is the input's over the stride, rounded up. `upper` puts an "
     "odd position at the end and `lower` at the start.",
     sames},
    {"output_size", CI_ATTR_PAIR, offsetof(ci_pool2d, output_size), "", 1, CI_MAX_SIDE,
     "Instead of a window, PyTorch's adaptive pooling to this size. 1 is global pooling.", .formulas = true},
    {0}};

static int64_t extent_of(const ci_pool2d *pool, int axis) {
    return (int64_t)(pool->kernel[axis] - 1) * pool->dilation[axis] + 1;
}

ci_window ci_pool2d_window(const ci_node *node, int axis) {
    const ci_pool2d *pool = node->attrs;
    ci_window w = {.in = (int)ci_input_of(node, 0)->shape.dims[2 + axis],
                   .dilation = pool->dilation[axis],
                   .count_padding = pool->count_padding};
    if (pool->output_size[axis]) {
        w.out = pool->output_size[axis];
        w.adaptive = w.in % w.out != 0;
        w.kernel = w.stride = (int)ci_ceil_div(w.in, w.out);
        return w;
    }
    const int extent = (int)extent_of(pool, axis);
    w.kernel = pool->kernel[axis];
    w.stride = pool->stride[axis] ? pool->stride[axis] : w.kernel;
    if (pool->same) {
        w.out = (int)ci_ceil_div(w.in, w.stride);
        const int padding = (int)ci_max((w.out - 1) * w.stride + extent - w.in, 0);
        w.before = (padding + (pool->same == CI_POOL_SAME_LOWER)) / 2;
        w.after = padding - w.before;
        return w;
    }
    w.before = pool->padding[axis];
    w.after = pool->padding[2 + axis];
    const int room = w.before + w.in + w.after - extent + (pool->ceil_mode ? w.stride - 1 : 0);
    w.out = room < 0 ? 0 : room / w.stride + 1;
    w.out -= pool->ceil_mode && (w.out - 1) * w.stride >= w.before + w.in;
    return w;
}

bool ci_pool2d_is_global(const ci_node *node) {
    for (int axis = 0; axis < 2; axis++) {
        const ci_window w = ci_pool2d_window(node, axis);
        const ci_taps taps = ci_window_taps(&w, 0);
        if (w.out != 1 || taps.count != w.in || taps.divisor != w.in)
            return false;
    }
    return true;
}

static cinfer_status check_window(const ci_pool2d *pool, int axis) {
    const int padding = (int)ci_max(pool->padding[axis], pool->padding[2 + axis]);
    if (pool->output_size[axis]) {
        if (pool->kernel[axis] || pool->stride[axis] || padding || pool->dilation[axis] > 1 || pool->same)
            return ci_bad_shape("\"output_size\" can't go with a kernel, stride, padding, dilation or \"same\"");
        return CINFER_OK;
    }
    if (!pool->kernel[axis])
        return ci_bad_shape("it needs \"kernel\" or \"output_size\"");
    const int64_t extent = extent_of(pool, axis);
    if (extent > CI_MAX_SIDE)
        return ci_bad_shape("its window spans %" PRId64 " positions, but the limit is %d", extent, CI_MAX_SIDE);
    if (padding && pool->same)
        return ci_bad_shape("\"padding\" can't go with \"same\"");
    if (padding >= extent)
        return ci_bad_shape("its padding is %d, but must be less than the window's span of %" PRId64, padding, extent);
    return CINFER_OK;
}

static cinfer_status shape(ci_node *node) {
    CI_TRY(ci_need_image(node));
    const ci_shape *in = &ci_input_of(node, 0)->shape;
    node->tensor.shape = *in;
    for (int axis = 0; axis < 2; axis++) {
        CI_TRY(check_window(node->attrs, axis));
        node->tensor.shape.dims[2 + axis] = ci_pool2d_window(node, axis).out;
        if (node->tensor.shape.dims[2 + axis] < 1)
            return ci_bad_shape("its input is %s, too small for a window that spans %" PRId64, ci_shape_text(in).text,
                                extent_of(node->attrs, axis));
    }
    return CINFER_OK;
}

/* ---------------------------------------------------------------- the definition */

typedef struct {
    const ci_tensor *input, *output;
    ci_pool_mode mode;
    ci_window rows, columns;
} pooling;

static float pool_window(const pooling *p, const float *channel, ci_taps rows, ci_taps columns) {
    const int64_t *strides = p->input->strides;
    float largest = -INFINITY;
    double sum = 0;
    for (int i = 0; i < rows.count; i++)
        for (int j = 0; j < columns.count; j++) {
            const float x = channel[(rows.first + i * p->rows.dilation) * strides[2] +
                                    (columns.first + j * p->columns.dilation) * strides[3]];
            largest = ci_larger(largest, x);
            sum += x;
        }
    return p->mode == CI_POOL_MAX ? largest : (float)(sum / ((double)rows.divisor * columns.divisor));
}

static void pool_row(void *argument, int64_t item, int thread) {
    (void)thread;
    const pooling *p = argument;
    const int64_t n = item / p->rows.out, y = item % p->rows.out, *strides = p->output->strides;
    const float *image = ci_element_at(p->input, n * p->input->strides[0]);
    float *row = ci_element_at(p->output, n * strides[0] + y * strides[2]);
    const ci_taps rows = ci_window_taps(&p->rows, (int)y);
    for (int x = 0; x < p->columns.out; x++) {
        const ci_taps columns = ci_window_taps(&p->columns, x);
        for (int64_t c = 0; c < p->output->shape.dims[1]; c++)
            row[x * strides[3] + c * strides[1]] = pool_window(p, image + c * p->input->strides[1], rows, columns);
    }
}

static void propose(ci_step *step) { ci_offer(step, ci_roofline(step, 0.05, 1)); }

static cinfer_status run(ci_step *step) {
    const ci_node *node = step->node;
    const ci_pool2d *pool = node->attrs;
    pooling p = {ci_input_of(node, 0), &node->tensor, pool->mode, ci_pool2d_window(node, 0), ci_pool2d_window(node, 1)};
    ci_parallel(step->context->threads, node->tensor.shape.dims[0] * p.rows.out, pool_row, &p);
    return CINFER_OK;
}

static ci_dtype dtype(const ci_node *node, int input) {
    const bool picks = ((const ci_pool2d *)node->attrs)->mode == CI_POOL_MAX && !ci_pool2d_is_global(node);
    return picks && node->backend != CI_CUDNN ? ci_keeps_8_bits(node, input) : ci_precision_dtypes[node->precision];
}

static const ci_impl plain = {.name = "pool2d_cpu", .backend = CI_CPU, .propose = propose, .run = run};
static const ci_impl *const impls[] = {&plain, &ci_pool2d_vector,
                                       CI_IF_CUDA(&ci_pool2d_cuda, &ci_pool2d_global, &ci_pool2d_cudnn) NULL};

const ci_layer_type ci_pool2d_type = {
    .name = "pool2d",
    .help = "The maximum or average of each window of an image. It needs `kernel` or `output_size`.",
    .min_inputs = 1,
    .max_inputs = 1,
    .attrs = attrs,
    .attrs_size = sizeof(ci_pool2d),
    .shape = shape,
    .dtype = dtype,
    .layout = CI_LAYOUT_IMAGE,
    .scores = ci_keeps_scores,
    .impls = impls,
};
