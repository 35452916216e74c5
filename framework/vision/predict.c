/* Running a batch into results. */
#include "device/gpu.h"
#include "vision/preprocess.h"
#include "vision/sift.h"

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

/* Where a run on a GPU leaves its first output, before any copy to the host. The plan must be the latest used. */
static void *staged_output(const cinfer_net *net) {
    const ci_plan *plan = net->plans[0].plan;
    return (char *)net->staging.data + ci_staging_offset(plan, plan->input_count);
}

/* With `findings_only`, a first output that is worth sifting stays on the GPU. */
static cinfer_status prepare(cinfer_net *net, const cinfer_tensor *inputs, int input_count, bool findings_only,
                             cinfer_results *results) {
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
        results->outputs[i] = output_of(net, i);
        const bool stays = findings_only && !i && net->context.device.index >= 0 && own->dtype == CINFER_FLOAT32 &&
                           ci_may_sift(results->outputs[i]);
        const size_t element_bytes = ci_dtype_size(ci_dtype_from_user(own->dtype));
        own->memory = stays ? CINFER_DEVICE : CINFER_HOST;
        own->data = stays ? staged_output(net) : ci_pool_alloc(&results->pool, (size_t)count_of(own), element_bytes);
        *floats = *own;
        floats->dtype = CINFER_FLOAT32;
        if (own->dtype != CINFER_FLOAT32)
            floats->data = ci_pool_alloc(&results->pool, (size_t)count_of(own), sizeof(float));
        if (!own->data || !floats->data)
            return ci_no_memory();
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

#ifdef CI_WITH_CUDA
/* What can't be sifted comes back whole. */
static cinfer_status bring_back(cinfer_net *net, cinfer_results *results) {
    CI_TRY(ci_sift(net, results));
    cinfer_tensor *first = &results->own[0];
    const void *on_gpu = first->data;
    const size_t count = (size_t)count_of(first);
    first->memory = CINFER_HOST;
    first->data = results->sifted ? NULL : ci_pool_alloc(&results->pool, count, sizeof(float));
    results->tensors[0] = *first;
    if (results->sifted)
        return CINFER_OK;
    if (!first->data)
        return ci_no_memory();
    CI_TRY(ci_gpu_copy(first->data, on_gpu, count * sizeof(float), net->own_stream));
    return ci_gpu_wait(net->own_stream);
}
#endif

static cinfer_status run_batch(cinfer_net *net, ci_image_batch *batch, cinfer_tensor *input, cinfer_results *results) {
    CI_TRY(ci_preprocess(net, batch));
    input->data = batch->tensor.data;
    CI_TRY(run(net, input, 1, results));
#ifdef CI_WITH_CUDA
    if (results->own[0].memory == CINFER_DEVICE)
        return bring_back(net, results);
#endif
    return CINFER_OK;
}

static cinfer_status run_images(cinfer_net *net, cinfer_image *const *images, int count, bool findings_only,
                                cinfer_results *results) {
    ci_image_batch batch;
    CI_TRY(ci_image_batch_of(net->model, images, count, &results->pool, &batch));
    results->row_count = count;
    results->placements = batch.placements;
    cinfer_tensor input = {.memory = net->context.device.index < 0 ? CINFER_HOST : CINFER_DEVICE, .rank = 4};
    memcpy(input.shape, batch.tensor.shape.dims, sizeof input.shape);
    CI_TRY(prepare(net, &input, 1, findings_only, results));

    ci_tensor_pack(&batch.tensor, ci_order_row_major(4), 1);
    int previous;
    CI_TRY(ci_net_enter(net, &previous));
    const cinfer_status status = run_batch(net, &batch, &input, results);
    if (status != CINFER_OK && net->own_stream)
        ci_gpu_wait(net->own_stream); /* the images may still be read */
    ci_net_leave(net, previous);
    return status;
}

void ci_results_keep(cinfer_results *results, int count) {
    for (int i = 0; i < results->output_count; i++)
        if (results->tensors[i].rank && results->tensors[i].shape[0] == results->row_count)
            results->tensors[i].shape[0] = results->own[i].shape[0] = count;
    results->row_count = count;
}

/* A model with a fixed batch takes fewer images too: the last is repeated. */
static cinfer_status run_filled(cinfer_net *net, cinfer_image *const *images, int count, bool findings_only,
                                cinfer_results *results) {
    const int64_t size = net->model->inputs[0].shape.dims[0];
    if (!images || count < 1 || count >= size || size > INT32_MAX)
        return run_images(net, images, count, findings_only, results);
    cinfer_image **filled = ci_pool_alloc(&results->pool, (size_t)size, sizeof(cinfer_image *));
    if (!filled)
        return ci_no_memory();
    for (int i = 0; i < size; i++)
        filled[i] = images[ci_min(i, count - 1)];
    CI_TRY(run_images(net, filled, (int)size, findings_only, results));
    ci_results_keep(results, count);
    return CINFER_OK;
}

static cinfer_status run_tensors(cinfer_net *net, const cinfer_tensor *inputs, int count, cinfer_results *results) {
    CI_TRY(prepare(net, inputs, count, false, results));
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

cinfer_status ci_predict(cinfer_net *net, cinfer_image *const *images, int count, bool findings_only,
                         cinfer_results **results) {
    CI_TRY(start(net, results));
    return finish(run_filled(net, images, count, findings_only, *results), results);
}

cinfer_status cinfer_net_predict(cinfer_net *net, cinfer_image *const *images, int count, cinfer_results **results) {
    return ci_predict(net, images, count, false, results);
}

cinfer_status cinfer_net_predict_tensors(cinfer_net *net, const cinfer_tensor *inputs, int input_count,
                                         cinfer_results **results) {
    CI_TRY(start(net, results));
    return finish(run_tensors(net, inputs, input_count, *results), results);
}
