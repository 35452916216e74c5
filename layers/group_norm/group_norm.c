/* Group norm, and instance norm, whose groups are single channels. Statistics are taken by channel first, since that
 * reads a channels-last image in whole vectors whatever the group's size. */
#include "group_norm/group_norm.h"

#include "kernels/elementwise/elementwise.h"
#include "kernels/reduce/reduce.h"

extern const ci_impl ci_group_norm_blocks;

enum { MEANS, SQUARES, SCALES, SHIFTS, ARRAYS };
#define PIXEL_AXES (CI_ALL_AXES << 2)

/* An instance norm has all but the first. */
static const ci_attr attrs[] = {
    {"groups", CI_ATTR_INT, offsetof(ci_group_norm, groups), NULL, 1, CI_MAX_SIDE, "It must divide the channels."},
    {"eps", CI_ATTR_FLOAT, offsetof(ci_group_norm, eps), "1e-5", 0, FLT_MAX, "Added to the variance."},
    {0}};

static cinfer_status shape(ci_node *node) {
    CI_TRY(ci_need_rank(node, 2));
    const ci_group_norm *norm = node->attrs;
    const ci_shape channels = {1, {ci_input_of(node, 0)->shape.dims[1]}};
    if (norm->groups && channels.dims[0] % norm->groups)
        return ci_bad_shape("%d groups don't divide its %" PRId64 " channels", norm->groups, channels.dims[0]);
    CI_TRY(ci_bind_weight(node, 0, "weight", false, channels));
    CI_TRY(ci_bind_weight(node, 1, "bias", false, channels));
    return ci_same_shape(node);
}

/* One float for each channel of each image, broadcasting over the pixels. */
static ci_tensor channel_array(const ci_node *node) {
    ci_tensor array = {CI_F32, node->tensor.shape, {ci_round_up(node->tensor.shape.dims[1], 8), 1}};
    for (int axis = 2; axis < array.shape.rank; axis++)
        array.shape.dims[axis] = 1;
    return array;
}

/* The arrays follow the reductions' own scratch. */
static size_t array_offset(const ci_step *step, int index) {
    const ci_tensor array = channel_array(step->node);
    const ci_reduction job = {CI_MEAN, PIXEL_AXES, ci_input_of(step->node, 0), &array};
    return ci_reduction_scratch(step, &job) + (size_t)(index * array.shape.dims[0] * array.strides[0]) * sizeof(float);
}

/* It makes four passes or more, three of which read the input. */
static void propose(ci_step *step) {
    const double cost = 2 * ci_roofline(step, ci_elementwise_share(step, step->node), 1) + 2 * CI_LAUNCH_COST;
    step->scratch_bytes = array_offset(step, ARRAYS);
    ci_offer(step, cost);
    ci_node *next = ci_sole_reader(step->node);
    if (ci_node_is(next, "activation") && ci_cover(step, next))
        ci_offer(step, cost);
}

static cinfer_status prepare(ci_step *step) {
    ci_group_statistics *s = step->state;
    CI_TRY(ci_constant_floats(step, step->node, 0, &s->weight));
    return ci_constant_floats(step, step->node, 1, &s->bias);
}

/* Sets the scale and shift of the group that starts at this channel. */
static void scale_group(const ci_group_statistics *s, int64_t image, int64_t channel) {
    const int64_t row = image * s->pitch, first = row + channel;
    float mean = 0, variance = 0;
    for (int64_t i = first; i < first + s->group_size; i++)
        mean += s->means[i] - s->means[first];
    mean = s->means[first] + mean / (float)s->group_size;
    for (int64_t i = first; i < first + s->group_size; i++)
        variance += s->squares[i] / s->pixels + (s->means[i] - mean) * (s->means[i] - mean);
    const float scale = 1 / sqrtf(variance / (float)s->group_size + s->eps);
    for (int64_t c = channel; c < channel + s->group_size; c++) {
        s->scales[row + c] = s->weight ? s->weight[c] * scale : scale;
        s->shifts[row + c] = (s->bias ? s->bias[c] : 0) - mean * s->scales[row + c];
    }
}

static cinfer_status ci_group_scales_on_cpu(ci_step *step, const ci_group_statistics *s) {
    (void)step;
    for (int64_t image = 0; image < s->batch; image++)
        for (int64_t channel = 0; channel < s->channels; channel += s->group_size)
            scale_group(s, image, channel);
    return CINFER_OK;
}

static cinfer_status run(ci_step *step) {
    const ci_group_norm *norm = step->node->attrs;
    const ci_tensor *input = ci_input_of(step->node, 0);
    ci_tensor arrays[ARRAYS];
    for (int i = 0; i < ARRAYS; i++) {
        arrays[i] = channel_array(step->node);
        arrays[i].data = (char *)step->scratch + array_offset(step, i);
    }
    const ci_reduction means = {CI_MEAN, PIXEL_AXES, input, &arrays[MEANS]};
    const ci_reduction squares = {CI_SUM_SQUARE, PIXEL_AXES, input, &arrays[SQUARES], &arrays[MEANS]};
    CI_TRY(CI_ON_DEVICE(ci_reduction, step, &means));
    CI_TRY(CI_ON_DEVICE(ci_reduction, step, &squares));

    const ci_group_statistics *weights = step->state;
    const int64_t batch = input->shape.dims[0], channels = input->shape.dims[1];
    const int64_t pixels = ci_shape_count(&input->shape) / (batch * channels);
    const ci_group_statistics s = {batch,
                                   channels,
                                   norm->groups ? channels / norm->groups : 1,
                                   arrays[MEANS].strides[0],
                                   (float)pixels,
                                   norm->eps,
                                   weights->weight,
                                   weights->bias,
                                   arrays[MEANS].data,
                                   arrays[SQUARES].data,
                                   arrays[SCALES].data,
                                   arrays[SHIFTS].data};
    CI_TRY(CI_ON_DEVICE(ci_group_scales, step, &s));
    return ci_finish_elementwise(step, CI_MUL_ADD, &arrays[SCALES], &arrays[SHIFTS]);
}

static const ci_impl *const impls[] = {CI_CPU_AND_CUDA("group_norm", .state_size = sizeof(ci_group_statistics),
                                                       .propose = propose, .prepare = prepare, .run = run)
                                           CI_IF_CUDA(&ci_group_norm_blocks) NULL};

const ci_layer_type ci_group_norm_type = {
    .name = "group_norm",
    .help = "Gives each group of channels (axis 1) of each image a mean of 0 and a variance of 1. Optional weights: "
            "`weight` and `bias`, each [channels].",
    .min_inputs = 1,
    .max_inputs = 1,
    .attrs = attrs,
    .attrs_size = sizeof(ci_group_norm),
    .shape = shape,
    .impls = impls,
};

const ci_layer_type ci_instance_norm_type = {
    .name = "instance_norm",
    .help = "A `group_norm` with one channel in each group.",
    .min_inputs = 1,
    .max_inputs = 1,
    .attrs = attrs + 1,
    .attrs_size = sizeof(ci_group_norm),
    .shape = shape,
    .impls = impls,
};
