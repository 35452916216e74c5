/* Running a batch into results. */
#include "device/gpu.h"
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

/* Where a run on a GPU leaves an output, before any copy to the host. The plan must be the latest used. */
static void *staged_output(const cinfer_net *net, int output) {
    const ci_plan *plan = net->plans[0].plan;
    return (char *)net->staging.data + ci_staging_offset(plan, plan->input_count + output);
}

/* Makes the plan, and gives the outputs their types and shapes. */
static cinfer_status plan_for(cinfer_net *net, const cinfer_tensor *inputs, int input_count, cinfer_results *results) {
    results->output_count = net->output_count;
    results->tensors = ci_pool_alloc(&results->pool, 2 * (size_t)net->output_count, sizeof *results->tensors);
    results->outputs = ci_pool_alloc(&results->pool, (size_t)net->output_count, sizeof(const ci_output *));
    if (!results->tensors || !results->outputs)
        return ci_no_memory();
    results->own = results->tensors + net->output_count;
    for (int i = 0; i < net->output_count; i++) {
        results->own[i].dtype = CINFER_OWN_DTYPE;
        results->outputs[i] = output_of(net, i);
    }
    return cinfer_net_prepare(net, inputs, input_count, results->own, net->output_count);
}

/* With `findings_only`, outputs that are worth sifting stay on the GPU. */
static cinfer_status place_outputs(cinfer_net *net, bool findings_only, cinfer_results *results) {
    for (int i = 0; i < net->output_count; i++) {
        cinfer_tensor *own = &results->own[i], *floats = &results->tensors[i];
        const bool stays = findings_only && net->context.device.index >= 0 && ci_may_sift(results, i);
        const size_t element_bytes = ci_dtype_size(ci_dtype_from_user(own->dtype));
        own->memory = stays ? CINFER_DEVICE : CINFER_HOST;
        own->data = stays ? staged_output(net, i) : ci_pool_alloc(&results->pool, (size_t)count_of(own), element_bytes);
        *floats = *own;
        floats->dtype = CINFER_FLOAT32;
        if (own->dtype != CINFER_FLOAT32)
            floats->data = ci_pool_alloc(&results->pool, (size_t)count_of(own), sizeof(float));
        if (!own->data || !floats->data)
            return ci_no_memory();
    }
    return CINFER_OK;
}

static cinfer_status run(cinfer_net *net, const cinfer_tensor *inputs, int input_count, const cinfer_results *results,
                         ci_work follow, void *argument) {
    CI_TRY(ci_net_run_before(net, inputs, input_count, results->own, results->output_count, follow, argument));
    for (int i = 0; i < results->output_count; i++) {
        const cinfer_tensor *own = &results->own[i];
        if (own->dtype != CINFER_FLOAT32)
            ci_to_floats(results->tensors[i].data, own->data, ci_dtype_from_user(own->dtype), count_of(own));
    }
    return CINFER_OK;
}

#ifdef CI_WITH_CUDA
/* What can't be sifted comes back whole. */
static cinfer_status bring_back(cinfer_net *net, cinfer_results *results, int output, bool is_sifted) {
    cinfer_tensor *own = &results->own[output];
    const void *on_gpu = own->data;
    const size_t count = (size_t)count_of(own);
    own->memory = CINFER_HOST;
    own->data = is_sifted ? NULL : ci_pool_alloc(&results->pool, count, sizeof(float));
    results->tensors[output] = *own;
    if (is_sifted)
        return CINFER_OK;
    if (!own->data)
        return ci_no_memory();
    CI_TRY(ci_gpu_copy(own->data, on_gpu, count * sizeof(float), net->own_stream));
    return ci_gpu_wait(net->own_stream);
}

static cinfer_status run_and_sift(cinfer_net *net, const cinfer_tensor *input, cinfer_results *results) {
    ci_sifter sifter = {net, results};
    CI_TRY(run(net, input, 1, results, ci_sift_start, &sifter));
    CI_TRY(ci_sift_finish(&sifter));
    CI_TRY(bring_back(net, results, 0, results->sifted));
    if (results->output_count < 2 || results->own[1].memory == CINFER_HOST)
        return CINFER_OK;
    CI_TRY(ci_sift_objects(&sifter));
    return bring_back(net, results, 1, results->sifted && results->sifted->masks);
}
#endif

/* ---------------------------------------------------------------- images */

static bool may_take_halves(const cinfer_net *net) {
    const float most = 65504;
    const ci_input *input = &net->model->inputs[0];
    const ci_precision precision = net->options->precision ? net->options->precision : net->model->precision;
    bool fits =
        net->context.device.index >= 0 && (precision == CI_FP16 || precision >= CI_INT8) && !ci_is_whole(input->dtype);
    for (int c = 0; fits && c < input->recipe->channels; c++)
        fits = fabsf(input->recipe->levels[c][0]) <= most && fabsf(input->recipe->levels[c][255]) <= most &&
               fabsf(input->recipe->padding[c]) <= most;
    return fits;
}

static bool reads_only_halves(const ci_node *port) {
    for (int i = 0; i < port->reader_count; i++)
        if (port->readers[i]->type != ci_adapter_layer || port->readers[i]->tensor.dtype != CI_F16)
            return false;
    return true;
}

/* The recipe writes halves, channels last, for a net that would make those of its input anyway. Only a plan can tell
 * for sure. */
static cinfer_status plan_for_images(cinfer_net *net, cinfer_tensor *input, cinfer_results *results) {
    ci_image_buffers *buffers;
    CI_TRY(ci_image_buffers_of(net, &buffers));
    if (!buffers->needs_floats && may_take_halves(net)) {
        input->dtype = CINFER_FLOAT16;
        input->layout = net->model->inputs[0].recipe->layout == CI_CHANNELS_FIRST ? CINFER_NHWC : CINFER_NCHW;
        CI_TRY(plan_for(net, input, 1, results));
        buffers->needs_floats = !reads_only_halves(net->plans[0].plan->inputs[0]);
        if (!buffers->needs_floats)
            return CINFER_OK;
    }
    input->dtype = CINFER_FLOAT32;
    input->layout = CINFER_NCHW;
    return plan_for(net, input, 1, results);
}

static cinfer_status run_batch(cinfer_net *net, ci_image_batch *batch, bool findings_only, cinfer_results *results) {
    cinfer_tensor input = {.memory = net->context.device.index < 0 ? CINFER_HOST : CINFER_DEVICE, .rank = 4};
    memcpy(input.shape, batch->tensor.shape.dims, sizeof input.shape);
    CI_TRY(plan_for_images(net, &input, results));
    CI_TRY(place_outputs(net, findings_only, results));

    /* On a GPU the recipe writes where the plan's graph reads already. */
    batch->tensor.dtype = ci_dtype_from_user(input.dtype);
    batch->tensor.data = input.memory == CINFER_DEVICE ? net->staging.data : NULL;
    ci_tensor_pack(&batch->tensor, input.layout == CINFER_NHWC ? ci_order_channels_last(4) : ci_order_row_major(4), 1);
    CI_TRY(ci_preprocess(net, batch));
    input.data = batch->tensor.data;
#ifdef CI_WITH_CUDA
    if (results->own[0].memory == CINFER_DEVICE)
        return run_and_sift(net, &input, results);
#endif
    return run(net, &input, 1, results, NULL, NULL);
}

static cinfer_status run_images(cinfer_net *net, cinfer_image *const *images, int count, bool findings_only,
                                cinfer_results *results) {
    ci_image_batch batch;
    CI_TRY(ci_image_batch_of(net->model, images, count, &results->pool, &batch));
    results->row_count = count;
    results->placements = batch.placements;
    int previous;
    CI_TRY(ci_net_enter(net, &previous));
    const cinfer_status status = run_batch(net, &batch, findings_only, results);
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

/* ---------------------------------------------------------------- tensors, and the calls */

static cinfer_status run_tensors(cinfer_net *net, const cinfer_tensor *inputs, int count, cinfer_results *results) {
    CI_TRY(plan_for(net, inputs, count, results));
    CI_TRY(place_outputs(net, false, results));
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
    return run(net, inputs, count, results, NULL, NULL);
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

cinfer_status cinfer_net_predict_findings(cinfer_net *net, cinfer_image *const *images, int count,
                                          cinfer_results **results) {
    return ci_predict(net, images, count, true, results);
}

cinfer_status cinfer_net_predict_tensors(cinfer_net *net, const cinfer_tensor *inputs, int input_count,
                                         cinfer_results **results) {
    CI_TRY(start(net, results));
    return finish(run_tensors(net, inputs, input_count, *results), results);
}
