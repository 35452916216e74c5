#include "core/model.h"

#include <stdlib.h>
#include <string.h>

const char *const ci_backend_names[] = {"auto", "native", "cudnn", "cublas", "cpu", NULL};

cinfer_model *ci_model_retain(const cinfer_model *model) {
    cinfer_model *shared = (cinfer_model *)model;
    __atomic_add_fetch(&shared->references, 1, __ATOMIC_RELAXED);
    return shared;
}

void cinfer_model_free(cinfer_model *model) {
    if (!model || __atomic_sub_fetch(&model->references, 1, __ATOMIC_ACQ_REL))
        return;
    ci_pool_free(&model->pool);
    free(model);
}

int ci_model_find_layer(const cinfer_model *model, const char *name) {
    for (int i = 0; i < model->layer_count; i++)
        if (!strcmp(model->layers[i].name, name))
            return i;
    for (int i = 0; i < model->output_count; i++)
        if (!strcmp(model->outputs[i].name, name))
            return model->outputs[i].layer;
    return -1;
}

int ci_weight_compare(const void *a, const void *b) {
    return strcmp(((const ci_weight *)a)->name, ((const ci_weight *)b)->name);
}

const ci_weight *ci_model_find_weight(const cinfer_model *model, const char *name) {
    const ci_weight key = {.name = name};
    return bsearch(&key, model->weights, (size_t)model->weight_count, sizeof key, ci_weight_compare);
}

float ci_weight_scale(const ci_weight *weight, int64_t index) {
    const ci_weight *scales = weight->scales;
    return scales ? ci_weight_at(scales, ci_shape_count(&scales->shape) > 1 ? index : 0) : 1;
}

void ci_weight_read(const ci_weight *weight, int64_t first, int64_t count, float *to) {
    ci_to_floats(to, (const char *)weight->data + (size_t)first * ci_dtype_size(weight->dtype), weight->dtype, count);
    if (!weight->scales || !count)
        return;
    const int64_t row = ci_shape_count(&weight->shape) / (weight->shape.rank ? weight->shape.dims[0] : 1);
    for (int64_t at = 0; at < count;) {
        const int64_t index = (first + at) / row, end = ci_min((index + 1) * row - first, count);
        for (const float scale = ci_weight_scale(weight, index); at < end; at++)
            to[at] *= scale;
    }
}

/* ---------------------------------------------------------------- public queries */

int cinfer_model_input_count(const cinfer_model *model) { return model ? model->input_count : 0; }

int cinfer_model_output_count(const cinfer_model *model) { return model ? model->output_count : 0; }

static bool has_input(const cinfer_model *model, int input) {
    return model && input >= 0 && input < model->input_count;
}

/* One that is out of range has no name, task or labels. */
static const ci_output *output_at(const cinfer_model *model, int output) {
    static const ci_output none;
    return model && output >= 0 && output < model->output_count ? &model->outputs[output] : &none;
}

const char *cinfer_model_input_name(const cinfer_model *model, int input) {
    return has_input(model, input) ? model->layers[input].name : NULL;
}

int cinfer_model_input_shape(const cinfer_model *model, int input, int64_t shape[CINFER_MAX_RANK]) {
    if (!has_input(model, input))
        return 0;
    const ci_shape *declared = &model->inputs[input].shape;
    if (shape)
        memcpy(shape, declared->dims, (size_t)declared->rank * sizeof *shape);
    return declared->rank;
}

cinfer_dtype cinfer_model_input_dtype(const cinfer_model *model, int input) {
    return ci_dtype_for_user(has_input(model, input) ? model->inputs[input].dtype : CI_F32);
}

const char *cinfer_model_output_name(const cinfer_model *model, int output) { return output_at(model, output)->name; }

cinfer_task cinfer_model_task(const cinfer_model *model, int output) { return output_at(model, output)->task; }

int cinfer_model_label_count(const cinfer_model *model, int output) { return output_at(model, output)->label_count; }

const char *cinfer_model_label(const cinfer_model *model, int output, int index) {
    const ci_output *found = output_at(model, output);
    return index >= 0 && index < found->label_count ? found->labels[index] : NULL;
}

const char *cinfer_model_metadata(const cinfer_model *model) { return model ? model->metadata : NULL; }
