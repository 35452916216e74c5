#include "resize/resize.h"

#include "core/threads.h"
#include "quantize/quantize.h"

#include <stdio.h>

/* Coordinates are floats, which tell no more pixels apart. */
enum { MAX_SIZE = 1 << 23 };

typedef enum { NEAREST, BILINEAR, BICUBIC } resize_mode;
typedef enum {
    HALF_PIXEL,
    PYTORCH_HALF_PIXEL,
    HALF_PIXEL_SYMMETRIC,
    ALIGN_CORNERS,
    ASYMMETRIC,
    TF_NEAREST
} coordinate_mode;
typedef enum { FLOOR, CEIL, HALF_DOWN, HALF_UP } rounding_mode;

typedef struct {
    int size[2];
    ci_floats scale, step;
    resize_mode mode;
    coordinate_mode coordinates;
    rounding_mode rounding;
    float cubic_a;
    bool exclude_outside, onnx_rounding;
} resize;

static const char *const modes[] = {"nearest", "bilinear", "bicubic", NULL};
static const char *const coordinates[] = {
    "half_pixel", "pytorch_half_pixel", "half_pixel_symmetric", "align_corners", "asymmetric", "tf_half_pixel_for_nn",
    NULL};
static const char *const roundings[] = {"floor", "ceil", "half_down", "half_up", NULL};

static const ci_attr attrs[] = {
    {"size", CI_ATTR_PAIR, offsetof(resize, size), "", 1, CI_MAX_SIDE, "The output's height and width.",
     .formulas = true},
    {"scale", CI_ATTR_FLOATS, offsetof(resize, scale), "", 0, CI_MAX_SIDE,
     "One factor, or one for the height and one for the width. Sizes are rounded down, but the samples stay 1 / "
     "`scale` apart."},
    {"step", CI_ATTR_FLOATS, offsetof(resize, step), "", 0, CI_MAX_SIDE,
     "How far apart the samples lie, for both axes or for each, if not as `scale` or the two sizes imply.",
     .formulas = true},
    {"onnx_rounding", CI_ATTR_BOOL, offsetof(resize, onnx_rounding), "false", 0, 0,
     "Round coordinates as ONNX Runtime does and not as PyTorch does, which can decide the nearest pixel: divide by "
     "the scale, leave an axis of scale 1 alone, and take a near tie for a tie."},
    {"mode", CI_ATTR_CHOICE, offsetof(resize, mode), "\"nearest\"", 0, 0, "The filter, which never antialiases.",
     modes},
    {"coordinates", CI_ATTR_CHOICE, offsetof(resize, coordinates), "\"half_pixel\"", 0, 0,
     "Where an output pixel lies in the input, as in ONNX.", coordinates},
    {"rounding", CI_ATTR_CHOICE, offsetof(resize, rounding), "\"half_down\"", 0, 0,
     "For `nearest`. PyTorch's `nearest` is `floor` with `asymmetric`, and its `nearest-exact` is `half_up` with "
     "`half_pixel`.",
     roundings},
    {"cubic_a", CI_ATTR_FLOAT, offsetof(resize, cubic_a), "-0.75", -FLT_MAX, FLT_MAX,
     "The cubic filter's coefficient."},
    {"exclude_outside", CI_ATTR_BOOL, offsetof(resize, exclude_outside), "false", 0, 0,
     "Drop taps outside the image and scale the rest to sum to 1, instead of repeating the edge."},
    {0}};

static float for_axis(const ci_floats *list, int axis) { return list->at[list->count > 1 ? axis : 0]; }

static cinfer_status shape(ci_node *node) {
    CI_TRY(ci_need_image(node));
    const resize *r = node->attrs;
    const ci_shape *in = &ci_input_of(node, 0)->shape, *like = &ci_input_of(node, node->input_count - 1)->shape;
    if ((r->size[0] > 0) + (r->scale.count > 0) + (node->input_count > 1) != 1)
        return ci_bad_shape("it needs exactly one of \"size\", \"scale\" and a second input");
    if (r->scale.count > 2)
        return ci_bad_shape("\"scale\" has %d numbers, but must have one or two", r->scale.count);
    if (r->step.count > 2 || (r->step.count && r->onnx_rounding))
        return ci_bad_shape("\"step\" must have one or two numbers, and can't go with \"onnx_rounding\"");
    if (like->rank < 2)
        return ci_bad_shape("its second input is %s, which has no height and width", ci_shape_text(like).text);
    node->tensor.shape = *in;
    for (int axis = 0; axis < 2; axis++) {
        const int64_t size = r->scale.count  ? (int64_t)((float)in->dims[2 + axis] * for_axis(&r->scale, axis))
                             : r->size[axis] ? r->size[axis]
                                             : like->dims[like->rank - 2 + axis];
        if (size > MAX_SIZE)
            return ci_bad_shape("a side of its output would be %" PRId64 ", but the limit is %d", size, MAX_SIZE);
        node->tensor.shape.dims[2 + axis] = size;
    }
    return CINFER_OK;
}

/* ---------------------------------------------------------------- the tables */

/* PyTorch inverts the scale as a double. A float such as 0.3f stands for the short decimal that its author wrote. */
static float inverse_of(float scale) {
    const double decimal = round(scale * 1e4) / 1e4;
    return (float)(1 / ((float)decimal == scale ? decimal : scale));
}

/* A distance in the output, as one in the input. */
static float scaled_back(const resize *r, int axis, float in, float out, float distance) {
    if (r->onnx_rounding)
        return distance / (r->scale.count ? for_axis(&r->scale, axis) : out / in);
    if (r->step.count)
        return distance * for_axis(&r->step, axis);
    return distance * (r->scale.count ? inverse_of(for_axis(&r->scale, axis)) : in / out);
}

/* The arithmetic is the source framework's, in floats, since its rounding decides which pixel is nearest. */
static float source_of(const resize *r, int axis, float in, float out, float index) {
    if (r->onnx_rounding && (r->scale.count ? for_axis(&r->scale, axis) == 1 : in == out))
        return index;
    const float centre = scaled_back(r, axis, in, out, index + 0.5f);
    switch (r->coordinates) {
    case PYTORCH_HALF_PIXEL:
        return out > 1 ? centre - 0.5f : 0;
    case HALF_PIXEL_SYMMETRIC:
        return centre - 0.5f + (in - scaled_back(r, axis, in, out, out)) / 2;
    case ALIGN_CORNERS:
        return out <= 1 ? 0 : r->onnx_rounding ? index * (in - 1) / (out - 1) : (in - 1) / (out - 1) * index;
    case ASYMMETRIC:
        return scaled_back(r, axis, in, out, index);
    case TF_NEAREST:
        return centre;
    default:
        return centre - 0.5f;
    }
}

static double filter(const resize *r, double distance) {
    const double x = fabs(distance), a = r->cubic_a;
    if (r->mode != BICUBIC)
        return r->mode == BILINEAR ? 1 - x : 1;
    return x <= 1 ? ((a + 2) * x - (a + 3)) * x * x + 1 : ((a * x - 5 * a) * x + 8 * a) * x - 4 * a;
}

static double first_tap(const resize *r, double source) {
    if (r->mode != NEAREST)
        return floor(source) - (r->mode == BICUBIC);
    const double half = r->onnx_rounding ? 0.5 + 1e-6 : 0.5;
    const double rounded[] = {floor(source), ceil(source), ceil(source - half), floor(source + half)};
    return rounded[r->rounding];
}

static int tap_count(const resize *r) { return 1 << r->mode; }

static ci_resize_taps taps_at(const resize *r, int64_t in, double source) {
    ci_resize_taps taps = {0};
    float sum = 0;
    for (int k = 0; k < tap_count(r); k++) {
        const int64_t at = (int64_t)first_tap(r, source) + k;
        taps.index[k] = (int)ci_min(ci_max(at, 0), in - 1);
        const bool dropped = r->exclude_outside && r->mode != NEAREST && taps.index[k] != at;
        sum += taps.weight[k] = dropped ? 0 : (float)filter(r, (double)at - source);
    }
    for (int k = 0; r->exclude_outside && k < tap_count(r); k++)
        taps.weight[k] /= sum;
    return taps;
}

bool ci_resize_repeats(const ci_node *node, int times) {
    bool repeats = tap_count(node->attrs) == 1;
    for (int axis = 0; repeats && axis < 2; axis++) {
        const int64_t in = ci_input_of(node, 0)->shape.dims[2 + axis], out = node->tensor.shape.dims[2 + axis];
        repeats = out == in * times;
        for (int64_t i = 0; repeats && i < out; i++)
            repeats =
                taps_at(node->attrs, in, source_of(node->attrs, axis, (float)in, (float)out, (float)i)).index[0] ==
                i / times;
    }
    return repeats;
}

/* The rows' taps, and then the columns'. */
static cinfer_status fill_tables(const void *argument, void *memory) {
    const ci_node *node = argument;
    ci_resize_taps *taps = memory;
    for (int axis = 0; axis < 2; axis++) {
        const int64_t in = ci_input_of(node, 0)->shape.dims[2 + axis], out = node->tensor.shape.dims[2 + axis];
        for (int64_t i = 0; i < out; i++)
            *taps++ = taps_at(node->attrs, in, source_of(node->attrs, axis, (float)in, (float)out, (float)i));
    }
    return CINFER_OK;
}

static cinfer_status prepare(ci_step *step) {
    const ci_node *node = step->node;
    const int64_t *in = ci_input_of(node, 0)->shape.dims, *out = node->tensor.shape.dims;
    char tag[96];
    snprintf(tag, sizeof tag, "taps %dx%d to %dx%d", (int)in[2], (int)in[3], (int)out[2], (int)out[3]);
    const void *tables;
    CI_TRY(
        ci_constant(step, node, tag, (size_t)(out[2] + out[3]) * sizeof(ci_resize_taps), fill_tables, node, &tables));
    *(ci_resizing *)step->state =
        (ci_resizing){tap_count(node->attrs), tables, (const ci_resize_taps *)tables + out[2]};
    return CINFER_OK;
}

/* ---------------------------------------------------------------- running */

static void resize_row(void *argument, int64_t item, int thread) {
    (void)thread;
    const ci_step *step = argument;
    const ci_resizing *r = step->state;
    const ci_tensor *in = ci_input_of(step->node, 0), *out = &step->node->tensor;
    const int64_t n = item / out->shape.dims[2], y = item % out->shape.dims[2], channels = out->shape.dims[1];
    for (int64_t x = 0; x < out->shape.dims[3]; x++) {
        float *restrict pixel = ci_element_at(out, n * out->strides[0] + y * out->strides[2] + x * out->strides[3]);
        for (int i = 0; i < r->taps; i++)
            for (int j = 0; j < r->taps; j++) {
                const float weight = r->rows[y].weight[i] * r->columns[x].weight[j];
                const float *tap = ci_element_at(in, n * in->strides[0] + r->rows[y].index[i] * in->strides[2] +
                                                         r->columns[x].index[j] * in->strides[3]);
                for (int64_t c = 0; c < channels; c++)
                    pixel[c] = i || j ? pixel[c] + weight * tap[c] : weight * tap[c];
            }
    }
}

static cinfer_status ci_resize_on_cpu(ci_step *step, const ci_resizing *resizing) {
    (void)resizing;
    const int64_t *dims = step->node->tensor.shape.dims;
    ci_parallel(step->context->threads, dims[0] * dims[2], resize_row, step);
    return CINFER_OK;
}

static ci_dtype dtype(const ci_node *node, int input) {
    return tap_count(node->attrs) == 1 ? ci_keeps_8_bits(node, input) : ci_precision_dtypes[node->precision];
}

static cinfer_status run(ci_step *step) { return CI_ON_DEVICE(ci_resize, step, step->state); }

static const ci_impl *const impls[] = {
    CI_CPU_AND_CUDA("resize", .state_size = sizeof(ci_resizing), .prepare = prepare, .run = run) NULL};

const ci_layer_type ci_resize_type = {
    .name = "resize",
    .help = "Resamples an image to `size`, by `scale`, or to the last two sizes of a second input.",
    .min_inputs = 1,
    .max_inputs = 2,
    .attrs = attrs,
    .attrs_size = sizeof(resize),
    .shape = shape,
    .dtype = dtype,
    .layout = CI_LAYOUT_IMAGE,
    .scores = ci_keeps_scores,
    .impls = impls,
};
