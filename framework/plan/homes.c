/* Finds where images could lie so that channel concats copy nothing. A concat's inputs lie end to end in it. So does an
 * image whose slices it joins again; and so does a smaller concat, whether it is an input or joins a run of the same
 * inputs, as in a dense block. Later concats are the wider ones, and choose first. */
#include "plan/passes.h"

static int64_t channels_of(const ci_node *node) { return node->tensor.shape.dims[1]; }

static bool joins_channels(const ci_node *node) {
    return node->tensor.shape.rank == 4 && node->type->joined_axis && node->type->joined_axis(node) == 1;
}

/* The image of which a view shows just a range of channels, and where that starts. Any other node shows itself. */
static const ci_node *image_shown(const ci_node *node, int64_t *start) {
    *start = 0;
    if (node->type->layout != CI_LAYOUT_VIEW || node->inputs[0]->tensor.shape.rank != 4)
        return node;
    ci_node source = *node->inputs[0], view = *node, *inputs[] = {&source, node->inputs[node->input_count - 1]};
    ci_tensor_pack(&source.tensor, ci_order_channels_last(4), 1);
    view.inputs = inputs, view.offset = 0;
    bool is_range = view.type->view(&view);
    for (int axis = 0; axis < 4; axis++)
        is_range &= (axis == 1 || view.tensor.shape.dims[axis] == source.tensor.shape.dims[axis]) &&
                    (view.tensor.shape.dims[axis] == 1 || view.tensor.strides[axis] == source.tensor.strides[axis]);
    if (!is_range)
        return node;
    const ci_node *image = image_shown(node->inputs[0], start);
    *start += view.offset;
    return image;
}

static ci_home home_of(const ci_home *homes, const ci_node *node) {
    int64_t start;
    const ci_home home = homes[image_shown(node, &start)->index];
    return (ci_home){home.concat, home.channel + start};
}

/* Where its inputs lie end to end already, if they do. */
static ci_home home_of_inputs(const ci_home *homes, const ci_node *concat) {
    const ci_home first = home_of(homes, concat->inputs[0]);
    int64_t channel = first.channel;
    for (int i = 0; i < concat->input_count; channel += channels_of(concat->inputs[i++])) {
        const ci_home home = home_of(homes, concat->inputs[i]);
        if (home.concat != first.concat || home.channel != channel)
            return (ci_home){0};
    }
    return first;
}

/* The image that the concat's inputs from `first` on make up, whole and in order; or NULL. */
static const ci_node *whole_image(const ci_node *concat, int first) {
    int64_t start, seen = 0;
    const ci_node *image = image_shown(concat->inputs[first], &start);
    for (int i = first; i < concat->input_count && image_shown(concat->inputs[i], &start) == image && start == seen;
         i++)
        if ((seen += channels_of(concat->inputs[i])) == channels_of(image))
            return image;
    return NULL;
}

void ci_find_homes(const ci_plan *plan, ci_home *homes, int (*alignment)(const ci_plan *, const ci_node *)) {
    for (int index = plan->node_count - 1; index >= 0; index--) {
        ci_node *concat = plan->nodes[index];
        if (!joins_channels(concat))
            continue;
        ci_home *own = &homes[index];
        if (!own->concat)
            *own = home_of_inputs(homes, concat);
        if (!own->concat || own->channel % alignment(plan, own->concat))
            *own = (ci_home){concat, 0};
        int64_t channel = own->channel;
        for (int i = 0; i < concat->input_count; channel += channels_of(concat->inputs[i++])) {
            const ci_node *image = whole_image(concat, i);
            if (image && !homes[image->index].concat && channel % alignment(plan, own->concat) == 0)
                homes[image->index] = (ci_home){own->concat, channel};
        }
    }
}
