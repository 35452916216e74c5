/* Turning a batch of images into a model's input. */
#pragma once

#include "runtime/net.h"
#include "vision/resample.h"

CI_C_BEGIN

typedef struct {
    const ci_recipe *recipe;
    cinfer_image *const *images;
    const ci_placement *placements;
    ci_tensor tensor; /* in the order of the model's input */
} ci_image_batch;

/* Checks the images against the model, and sets all but the tensor's type, strides and data. */
cinfer_status ci_image_batch_of(const cinfer_model *model, cinfer_image *const *images, int count, ci_pool *pool,
                                ci_image_batch *batch);

/* Fills the tensor, in the memory of the net's device. If it has no `data`, it gets memory that lasts until the next
 * such call. Call it between ci_net_enter and ci_net_leave, and on a GPU wait for the net's stream before the latter.
 */
cinfer_status ci_preprocess(cinfer_net *net, ci_image_batch *batch);

/* What a net keeps in CI_SLOT_IMAGES. */
typedef struct {
    const ci_device *device;
    ci_buffer input;
    ci_buffer sifted; /* see sift.h */
    ci_buffer staged; /* images on their way to the GPU, there */
    ci_buffer pinned; /* and here */
    void *mark;       /* set on the stream of a frame that is on the GPU */
} ci_image_buffers;

/* For these two the tensor is [images, channels, height, width]. */
cinfer_status ci_preprocess_cpu(ci_context *context, const ci_image_batch *batch);
cinfer_status ci_preprocess_gpu(ci_context *context, ci_image_buffers *buffers, const ci_image_batch *batch);

/* The kernel's arguments. The offsets of each resampling count from `staged`. */
typedef struct {
    const ci_recipe *recipe;
    const ci_resampling *resamplings; /* one for each row of the tensor */
    const void *staged;
    ci_tensor tensor;
} ci_preprocess_params;

cinfer_status ci_preprocess_launch(ci_context *context, const ci_preprocess_params *params);

CI_C_END
