/* Running one batch of a pipeline's items. */
#include "pipeline/pipeline.h"
#include "vision/image.h"
#include "vision/results.h"

#include <stdlib.h>
#include <string.h>

bool ci_same_form(const ci_form *a, const ci_form *b) {
    return a->is_image == b->is_image && a->dtype == b->dtype && ci_shape_equal(&a->shape, &b->shape);
}

void ci_batch_free(ci_batch *batch) {
    cinfer_results_free(batch->results);
    free(batch->input.data);
    free(batch);
}

/* Is this the one size that the model takes, or the one that its recipe aims at? If so, a failure is the model's. */
static bool has_usual_size(const cinfer_model *model, const ci_form *form) {
    int64_t shape[CINFER_MAX_RANK];
    if (!form->is_image || cinfer_model_image_shape(model, NULL, shape) != CINFER_OK)
        cinfer_model_input_shape(model, 0, shape);
    return memcmp(shape + 1, form->shape.dims + 1, (size_t)(form->shape.rank - 1) * sizeof *shape) == 0;
}

static cinfer_status run_images(cinfer_net *net, ci_item **items, int count, ci_run_rules rules, ci_batch *batch) {
    const int size = rules.size;
    cinfer_image **images = calloc((size_t)size, sizeof(cinfer_image *));
    if (!images)
        return ci_no_memory();
    for (int i = 0; i < size; i++)
        images[i] = items[ci_min(i, count - 1)]->image;
    cinfer_status status = ci_predict(net, images, size, rules.findings_only, &batch->results);
    if (status == CINFER_OK && batch->input.data)
        status = cinfer_net_preprocess(net, images, size, &batch->input);
    free((void *)images);
    return status;
}

static cinfer_status run(cinfer_net *net, ci_item **items, int count, ci_run_rules rules, ci_batch *batch) {
    const ci_form *form = &items[0]->form;
    const size_t row_bytes = (size_t)ci_shape_count(&form->shape) * ci_dtype_size(ci_dtype_from_user(form->dtype));
    batch->input.dtype = form->dtype;
    batch->input.rank = form->shape.rank;
    memcpy(batch->input.shape, form->shape.dims, sizeof batch->input.shape);
    batch->input.shape[0] = rules.size;
    if (form->is_image && !rules.keep_input)
        return run_images(net, items, count, rules, batch);
    if (!(batch->input.data = reallocarray(NULL, (size_t)rules.size, row_bytes)))
        return ci_no_memory();
    if (form->is_image)
        return run_images(net, items, count, rules, batch);
    for (int i = 0; i < rules.size; i++)
        memcpy((char *)batch->input.data + (size_t)i * row_bytes, items[ci_min(i, count - 1)]->elements, row_bytes);
    return cinfer_net_predict_tensors(net, &batch->input, 1, &batch->results);
}

/* Only a net can tell whether such a frame is within its reach. */
static bool any_on_gpu(ci_item **items, int count) {
    for (int i = 0; i < count; i++)
        if (items[i]->image && ci_image_on_gpu(items[i]->image))
            return true;
    return false;
}

void ci_run_items(cinfer_net *net, ci_item **items, int count, ci_run_rules rules) {
    if (count < 1)
        return;
    ci_batch *batch = calloc(1, sizeof *batch);
    const cinfer_status status = batch ? run(net, items, count, rules, batch) : ci_no_memory();
    if (status == CINFER_OK) {
        ci_results_keep(batch->results, count);
        const bool is_worth_it = rules.findings_only || cinfer_results_task(batch->results, 0) == CINFER_TASK_CLASSIFY;
        if (is_worth_it && cinfer_net_device(net) >= 0) /* another lane has the GPU meanwhile */
            ci_results_find_ahead(batch->results);
        batch->input.shape[0] = batch->holders = count;
        if (!rules.keep_input)
            free(batch->input.data), batch->input.data = NULL;
        for (int i = 0; i < count; i++) {
            items[i]->batch = batch;
            items[i]->answer = (cinfer_answer){
                items[i]->source->tag, .results = batch->results, .row = i,
                .row_count = count,    .image = items[i]->image,  .input = rules.keep_input ? &batch->input : NULL};
        }
        return;
    }

    if (batch)
        ci_batch_free(batch);
    const bool by_an_input = status == CINFER_ERROR_OVERFLOW || status == CINFER_ERROR_VALUE ||
                             (status == CINFER_ERROR_ARGUMENT && any_on_gpu(items, count));
    rules.size = rules.lone_size;
    for (int i = 0; i < count; i++)
        if (by_an_input && count > 1) /* find the inputs that are to blame */
            ci_run_items(net, &items[i], 1, rules);
        else
            ci_item_fail(items[i], status,
                         status == CINFER_ERROR_DEVICE ||
                             (!by_an_input && has_usual_size(items[i]->pipeline->model, &items[i]->form)));
}
