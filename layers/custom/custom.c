/* A layer whose shape rule and work are the caller's callbacks. No file can name it. */
#include "core/custom.h"
#include "core/step.h"

#include <string.h>

enum { MAX_INPUTS = 16 };

static cinfer_tensor to_user(const ci_node *node, cinfer_memory memory) {
    cinfer_tensor tensor = {.data = node->tensor.data, .memory = memory, .rank = node->tensor.shape.rank};
    memcpy(tensor.shape, node->tensor.shape.dims, (size_t)tensor.rank * sizeof *tensor.shape);
    return tensor;
}

static cinfer_status shape(ci_node *node) {
    const ci_custom *custom = node->attrs;
    cinfer_tensor inputs[MAX_INPUTS], output = {0};
    for (int i = 0; i < node->input_count; i++)
        inputs[i] = to_user(node->inputs[i], CINFER_HOST);
    const int code = custom->shape(custom->user, inputs, node->input_count, &output);
    if (code)
        return ci_fail(CINFER_ERROR_ARGUMENT, "its shape callback returned %d for the input %s", code,
                       ci_shape_text(&node->inputs[0]->tensor.shape).text);
    return ci_shape_from_user(&output, &node->tensor.shape);
}

static ci_dtype dtype(const ci_node *node, int input) {
    (void)node, (void)input;
    return CI_F32;
}

static void propose(ci_step *step) {
    const ci_custom *custom = step->node->attrs;
    step->uncapturable = !(custom->flags & CINFER_CUSTOM_CAPTURABLE);
    ci_offer(step, ci_roofline(step, 1, 1));
}

static cinfer_status run(ci_step *step) {
    const ci_node *node = step->node;
    const ci_custom *custom = node->attrs;
    const cinfer_memory memory = step->context->device.index < 0 ? CINFER_HOST : CINFER_DEVICE;
    cinfer_tensor inputs[MAX_INPUTS];
    for (int i = 0; i < node->input_count; i++)
        inputs[i] = to_user(node->inputs[i], memory);
    const cinfer_tensor output = to_user(node, memory);
    const int code = custom->run(custom->user, inputs, node->input_count, &output, step->context->stream);
    return code ? ci_fail(CINFER_ERROR_ARGUMENT, "its run callback returned %d", code) : CINFER_OK;
}

static const ci_impl cpu = {"custom_cpu", CI_CPU, .propose = propose, .run = run};
static const ci_impl native = {"custom_native", CI_NATIVE, .propose = propose, .run = run};

const ci_layer_type ci_custom_type = {
    .name = "custom",
    .help = "the caller's own callbacks",
    .min_inputs = 1,
    .max_inputs = MAX_INPUTS,
    .attrs_size = sizeof(ci_custom),
    .shape = shape,
    .dtype = dtype,
    .layout = CI_LAYOUT_PACKED,
    .impls = (const ci_impl *const[]){&cpu, &native, NULL},
};
