#include "vision/preprocess.h"

#include "device/gpu.h"

#include <stdlib.h>
#include <string.h>

static cinfer_status recipe_of(const cinfer_model *model, const ci_recipe **recipe) {
    if (!model)
        return ci_fail(CINFER_ERROR_ARGUMENT, "the model is null");
    if (model->input_count != 1)
        return ci_fail(CINFER_ERROR_ARGUMENT, "%s: only a model with one input can take images, and this has %d",
                       model->source, model->input_count);
    *recipe = model->inputs[0].recipe;
    if (!*recipe)
        return ci_fail(CINFER_ERROR_ARGUMENT, "%s: input \"%s\" has no \"image\" recipe, so it takes only tensors",
                       model->source, model->layers[0].name);
    return CINFER_OK;
}

static cinfer_status place_image(const cinfer_model *model, const cinfer_image *image, ci_placement *placement) {
    const ci_input *input = &model->inputs[0];
    const ci_image_view view = ci_image_view_of(image, input->recipe->exif);
    CI_TRY(ci_place(input->recipe, view.size[0], view.size[1], placement));
    for (int axis = 0; axis < 2; axis++) {
        const int64_t wanted = input->shape.dims[ci_recipe_axis(input->recipe, 2 + axis)];
        if (wanted > 0 && wanted != placement->axes[axis].input)
            return ci_fail(CINFER_ERROR_ARGUMENT,
                           "this %dx%d image has a %s of %d after the model's recipe, but the model takes %lld",
                           view.size[1], view.size[0], axis ? "width" : "height", placement->axes[axis].input,
                           (long long)wanted);
    }
    return CINFER_OK;
}

static ci_shape batch_shape(const ci_recipe *recipe, int count, const ci_placement *placement) {
    const int64_t sizes[] = {count, recipe->channels, placement->axes[0].input, placement->axes[1].input};
    ci_shape shape = {.rank = 4};
    for (int axis = 0; axis < 4; axis++)
        shape.dims[ci_recipe_axis(recipe, axis)] = sizes[axis];
    return shape;
}

cinfer_status cinfer_model_image_shape(const cinfer_model *model, const cinfer_image *image, int64_t shape[4]) {
    const ci_recipe *recipe;
    CI_TRY(recipe_of(model, &recipe));
    if (!shape)
        return ci_fail(CINFER_ERROR_ARGUMENT, "the shape is null");
    ci_placement placement;
    enum { TYPICAL_SIDE = 512 };
    CI_TRY(image ? place_image(model, image, &placement) : ci_place(recipe, TYPICAL_SIDE, TYPICAL_SIDE, &placement));
    memcpy(shape, batch_shape(recipe, 1, &placement).dims, 4 * sizeof *shape);
    const bool keeps_size =
        !recipe->shorter && !recipe->crop[0] && !ci_sides_given(&recipe->resize) && !ci_sides_given(&recipe->pad);
    for (int axis = 2; axis < 4 && !image && keeps_size; axis++)
        shape[ci_recipe_axis(recipe, axis)] = model->inputs[0].shape.dims[ci_recipe_axis(recipe, axis)];
    return CINFER_OK;
}

cinfer_status ci_image_batch_of(const cinfer_model *model, cinfer_image *const *images, int count, ci_pool *pool,
                                ci_image_batch *batch) {
    *batch = (ci_image_batch){.images = images};
    CI_TRY(recipe_of(model, &batch->recipe));
    if (!images || count < 1)
        return ci_fail(CINFER_ERROR_ARGUMENT, "there are no images");
    ci_placement *placements = ci_pool_alloc(pool, (size_t)count, sizeof *placements);
    if (!placements)
        return ci_no_memory();
    const ci_fit *first = placements[0].axes;
    for (int i = 0; i < count; i++) {
        if (!images[i])
            return ci_fail(CINFER_ERROR_ARGUMENT, "image %d is null", i);
        CI_TRY(place_image(model, images[i], &placements[i]));
        const ci_fit *fit = placements[i].axes;
        if (fit[0].input != first[0].input || fit[1].input != first[1].input)
            return ci_fail(CINFER_ERROR_ARGUMENT,
                           "the recipe makes image 0 %dx%d and image %d %dx%d, so they can't share a batch",
                           first[1].input, first[0].input, i, fit[1].input, fit[0].input);
    }
    batch->placements = placements;
    batch->tensor.shape = batch_shape(batch->recipe, count, placements);
    return CINFER_OK;
}

static void release_buffers(void *state) {
    ci_image_buffers *buffers = state;
    ci_buffer_free(buffers->device, &buffers->input);
    ci_mirror_free(buffers->device, &buffers->staged);
    ci_mirror_free(buffers->device, &buffers->tables.memory);
    ci_gpu_mark_free(buffers->mark);
    ci_mirror_free(buffers->device, &buffers->sifting);
    ci_buffer_free(buffers->device, &buffers->far);
    ci_pinned_free(&buffers->near);
    ci_buffer_free(buffers->device, &buffers->cell_classes);
    free(buffers);
}

cinfer_status ci_image_buffers_of(cinfer_net *net, ci_image_buffers **buffers) {
    ci_context *context = &net->context;
    if ((*buffers = context->slots[CI_SLOT_IMAGES].state))
        return CINFER_OK;
    if (!(*buffers = calloc(1, sizeof **buffers)))
        return ci_no_memory();
    (*buffers)->device = &context->device;
    context->slots[CI_SLOT_IMAGES].state = *buffers;
    context->slots[CI_SLOT_IMAGES].release = release_buffers;
    return CINFER_OK;
}

static size_t bytes_of(const ci_tensor *tensor) {
    return (size_t)ci_shape_count(&tensor->shape) * ci_dtype_size(tensor->dtype);
}

static cinfer_status check_reach(const ci_device *device, const cinfer_image *image) {
    if (!ci_image_on_gpu(image))
        return CINFER_OK;
    if (device->index < 0)
        return ci_fail(CINFER_ERROR_ARGUMENT, "the frame is on a GPU, but the net is on the CPU");
    /* Each question costs a call to the driver, so channels that share a plane are asked about together. */
    const ci_frame *frame = &image->frame;
    for (int c = 0, end; c < image->channels; c = end) {
        end = frame->steps[c] == 1 ? c + 1 : image->channels;
        const bool backwards = frame->first[end - 1] < frame->first[c];
        if (!ci_gpu_reaches(device, frame->first[backwards ? end - 1 : c]) ||
            !ci_gpu_reaches(device,
                            ci_frame_sample(frame, backwards ? c : end - 1, image->height - 1, image->width - 1)))
            return ci_fail(CINFER_ERROR_ARGUMENT, "the frame is not in memory that cuda:%d can read", device->index);
    }
    return CINFER_OK;
}

cinfer_status ci_preprocess(cinfer_net *net, ci_image_batch *batch) {
    ci_context *context = &net->context;
    for (int64_t i = 0; i < batch->tensor.shape.dims[0]; i++)
        if (!i || batch->images[i] != batch->images[i - 1])
            CI_TRY(check_reach(&context->device, batch->images[i]));
    ci_image_buffers *buffers;
    CI_TRY(ci_image_buffers_of(net, &buffers));
    if (!batch->tensor.data) {
        CI_TRY(ci_buffer_reserve(buffers->device, &buffers->input, bytes_of(&batch->tensor)));
        batch->tensor.data = buffers->input.data;
    }
    ci_image_batch planar = *batch;
    for (int axis = 0; axis < 4; axis++) {
        planar.tensor.shape.dims[axis] = batch->tensor.shape.dims[ci_recipe_axis(batch->recipe, axis)];
        planar.tensor.strides[axis] = batch->tensor.strides[ci_recipe_axis(batch->recipe, axis)];
    }
#ifdef CI_WITH_CUDA
    if (context->device.index >= 0)
        return ci_preprocess_gpu(context, buffers, &planar);
#endif
    return ci_preprocess_cpu(context, &planar);
}

static cinfer_status check_tensor(const cinfer_net *net, const cinfer_tensor *tensor, const ci_shape *shape) {
    if (tensor->rank != 4 || memcmp(tensor->shape, shape->dims, 4 * sizeof shape->dims[0]) != 0)
        return ci_fail(CINFER_ERROR_ARGUMENT, "the tensor for these images must be %s", ci_shape_text(shape).text);
    if ((unsigned)tensor->dtype > CINFER_FLOAT16 || (unsigned)tensor->layout > CINFER_NHWC ||
        (unsigned)tensor->memory > CINFER_DEVICE)
        return ci_fail(CINFER_ERROR_ARGUMENT, "the tensor has an unknown element type, layout or memory");
    const ci_device *device = &net->context.device;
    if (tensor->memory == CINFER_DEVICE && (device->index < 0 || !ci_gpu_reaches(device, tensor->data)))
        return ci_fail(CINFER_ERROR_ARGUMENT, "the tensor is not on the net's device");
    return CINFER_OK;
}

static cinfer_status preprocess_into(cinfer_net *net, ci_image_batch *batch, const cinfer_tensor *tensor) {
    CI_TRY(check_tensor(net, tensor, &batch->tensor.shape));
    const bool comes_back = tensor->memory == CINFER_HOST && net->context.device.index >= 0;
    batch->tensor.dtype = tensor->dtype == CINFER_FLOAT16 ? CI_F16 : CI_F32;
    batch->tensor.data = comes_back ? NULL : tensor->data;
    ci_tensor_pack(&batch->tensor, tensor->layout == CINFER_NHWC ? ci_order_channels_last(4) : ci_order_row_major(4),
                   1);
    CI_TRY(ci_preprocess(net, batch));
    if (comes_back)
        CI_TRY(ci_gpu_copy(tensor->data, batch->tensor.data, bytes_of(&batch->tensor), net->own_stream));
    return net->own_stream ? ci_gpu_wait(net->own_stream) : CINFER_OK;
}

cinfer_status cinfer_net_preprocess(cinfer_net *net, cinfer_image *const *images, int count,
                                    const cinfer_tensor *tensor) {
    if (!net || !tensor || !tensor->data)
        return ci_fail(CINFER_ERROR_ARGUMENT, "the net, the tensor or its data is null");
    int previous;
    CI_TRY(ci_net_enter(net, &previous));
    ci_pool pool = {0};
    ci_image_batch batch;
    cinfer_status status = ci_image_batch_of(net->model, images, count, &pool, &batch);
    if (status == CINFER_OK)
        status = preprocess_into(net, &batch, tensor);
    if (status != CINFER_OK && net->own_stream)
        ci_gpu_wait(net->own_stream); /* the images may still be read */
    ci_pool_free(&pool);
    ci_net_leave(net, previous);
    return status;
}
