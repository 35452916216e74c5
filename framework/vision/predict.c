/* Running a batch into results. */
#include "vision/preprocess.h"
#include "vision/results.h"

#include <stdlib.h>
#include <string.h>

/* The model's entry for the net's output number `index`, or NULL. */
static const ci_output *output_of(const cinfer_net *net, int index) {
    const cinfer_model *model = net->model;
    const ci_choice *wanted = net->options->outputs;
    if (!wanted)
        return &model->outputs[index];
    for (int i = 0; i < index; i++)
        wanted = wanted->next;
    const int layer = ci_model_find_layer(model, wanted->layers);
    for (int i = 0; i < model->output_count; i++)
        if (model->outputs[i].layer == layer)
            return &model->outputs[i];
    return NULL;
}

static int64_t count_of(const cinfer_tensor *tensor) {
    int64_t count = 1;
    for (int axis = 0; axis < tensor->rank; axis++)
        count *= tensor->shape[axis];
    return count;
}

static cinfer_status prepare(cinfer_net *net, const cinfer_tensor *inputs, int input_count, cinfer_results *results) {
    results->output_count = net->output_count;
    results->tensors = ci_pool_alloc(&results->pool, 2 * (size_t)net->output_count, sizeof *results->tensors);
    results->outputs = ci_pool_alloc(&results->pool, (size_t)net->output_count, sizeof(const ci_output *));
    if (!results->tensors || !results->outputs)
        return ci_no_memory();
    results->own = results->tensors + net->output_count;
    for (int i = 0; i < net->output_count; i++)
        results->own[i].dtype = CINFER_OWN_DTYPE;
    CI_TRY(cinfer_net_prepare(net, inputs, input_count, results->own, net->output_count));
    for (int i = 0; i < net->output_count; i++) {
        cinfer_tensor *own = &results->own[i], *floats = &results->tensors[i];
        own->data = ci_pool_alloc(&results->pool, (size_t)count_of(own), ci_dtype_size(ci_dtype_from_user(own->dtype)));
        *floats = *own;
        floats->dtype = CINFER_FLOAT32;
        if (own->dtype != CINFER_FLOAT32)
            floats->data = ci_pool_alloc(&results->pool, (size_t)count_of(own), sizeof(float));
        if (!own->data || !floats->data)
            return ci_no_memory();
        results->outputs[i] = output_of(net, i);
    }
    return CINFER_OK;
}

static cinfer_status run(cinfer_net *net, const cinfer_tensor *inputs, int input_count, const cinfer_results *results) {
    CI_TRY(cinfer_net_run(net, inputs, input_count, results->own, results->output_count));
    for (int i = 0; i < results->output_count; i++) {
        const cinfer_tensor *own = &results->own[i];
        if (own->dtype != CINFER_FLOAT32)
            ci_to_floats(results->tensors[i].data, own->data, ci_dtype_from_user(own->dtype), count_of(own));
    }
    return CINFER_OK;
}

static cinfer_status run_images(cinfer_net *net, cinfer_image *const *images, int count, cinfer_results *results) {
    ci_image_batch batch;
    CI_TRY(ci_image_batch_of(net->model, images, count, &results->pool, &batch));
    results->row_count = count;
    results->placements = batch.placements;
    cinfer_tensor input = {.memory = net->context.device.index < 0 ? CINFER_HOST : CINFER_DEVICE, .rank = 4};
    memcpy(input.shape, batch.tensor.shape.dims, sizeof input.shape);
    CI_TRY(prepare(net, &input, 1, results));

    ci_tensor_pack(&batch.tensor, ci_order_row_major(4), 1);
    int previous;
    CI_TRY(ci_net_enter(net, &previous));
    const cinfer_status status = ci_preprocess(net, &batch);
    ci_net_leave(net, previous);
    CI_TRY(status);
    input.data = batch.tensor.data;
    return run(net, &input, 1, results);
}

void ci_results_keep(cinfer_results *results, int count) {
    for (int i = 0; i < results->output_count; i++)
        if (results->tensors[i].rank && results->tensors[i].shape[0] == results->row_count)
            results->tensors[i].shape[0] = results->own[i].shape[0] = count;
    results->row_count = count;
}

/* A model with a fixed batch takes fewer images too: the last is repeated. */
static cinfer_status run_filled(cinfer_net *net, cinfer_image *const *images, int count, cinfer_results *results) {
    const int64_t size = net->model->inputs[0].shape.dims[0];
    if (!images || count < 1 || count >= size || size > INT32_MAX)
        return run_images(net, images, count, results);
    cinfer_image **filled = ci_pool_alloc(&results->pool, (size_t)size, sizeof(cinfer_image *));
    if (!filled)
        return ci_no_memory();
    for (int i = 0; i < size; i++)
        filled[i] = images[ci_min(i, count - 1)];
    CI_TRY(run_images(net, filled, (int)size, results));
    ci_results_keep(results, count);
    return CINFER_OK;
}

static cinfer_status run_tensors(cinfer_net *net, const cinfer_tensor *inputs, int count, cinfer_results *results) {
    CI_TRY(prepare(net, inputs, count, results));
    const cinfer_tensor *first = &inputs[0];
    results->row_count = first->rank ? (int)ci_min(first->shape[0], INT32_MAX) : 1;
    ci_placement *placements = ci_pool_alloc(&results->pool, (size_t)results->row_count, sizeof *placements);
    if (!placements)
        return ci_no_memory();
    const ci_recipe *recipe = net->model->inputs[0].recipe;
    const int down = recipe ? ci_recipe_axis(recipe, 2) : 2;
    for (int row = 0; row < results->row_count; row++)
        for (int axis = 0; axis < 2; axis++) {
            const int size = first->rank == 4 ? (int)ci_min(first->shape[down + axis], INT32_MAX) : 1;
            placements[row].axes[axis] = (ci_fit){size, size, 0, size};
        }
    results->placements = placements;
    return run(net, inputs, count, results);
}

static cinfer_status start(const cinfer_net *net, cinfer_results **results) {
    if (results)
        *results = NULL;
    if (!net || !results)
        return ci_fail(CINFER_ERROR_ARGUMENT, "the net or the results is null");
    *results = calloc(1, sizeof **results);
    if (!*results)
        return ci_no_memory();
    (*results)->model = ci_model_retain(net->model);
    return CINFER_OK;
}

static cinfer_status finish(cinfer_status status, cinfer_results **results) {
    if (status != CINFER_OK) {
        cinfer_results_free(*results);
        *results = NULL;
    }
    return status;
}

cinfer_status cinfer_net_predict(cinfer_net *net, cinfer_image *const *images, int count, cinfer_results **results) {
    CI_TRY(start(net, results));
    return finish(run_filled(net, images, count, *results), results);
}

cinfer_status cinfer_net_predict_tensors(cinfer_net *net, const cinfer_tensor *inputs, int input_count,
                                         cinfer_results **results) {
    CI_TRY(start(net, results));
    return finish(run_tensors(net, inputs, input_count, *results), results);
}
