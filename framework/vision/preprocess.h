/* Turning a batch of images into a model's input. */
#pragma once

#include "runtime/net.h"
#include "vision/tables.h"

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
    ci_mirror staged; /* images on their way to the GPU */
    ci_tables tables;
    void *mark;        /* set on the stream of a frame that is on the GPU */
    bool needs_floats; /* a plan has shown that halves would lose some of the input */

    /* See sift.h. */
    ci_mirror sifting;
    ci_buffer far, near, cell_classes;
    int longest_list;
} ci_image_buffers;

/* Makes them on first use. */
cinfer_status ci_image_buffers_of(cinfer_net *net, ci_image_buffers **buffers);

/* For these two the tensor is [images, channels, height, width]. */
cinfer_status ci_preprocess_cpu(ci_context *context, const ci_image_batch *batch);
cinfer_status ci_preprocess_gpu(ci_context *context, ci_image_buffers *buffers, const ci_image_batch *batch);

/* The kernel's arguments. A resampling's offsets count bytes from its frame's first samples, unless that is YUV. */
typedef struct {
    const ci_recipe *recipe;
    const ci_resampling *resamplings; /* one for each row of the tensor */
    const int32_t *entries;
    ci_tensor tensor;
    bool antialiased; /* as the recipe says */
} ci_preprocess_params;

cinfer_status ci_preprocess_launch(ci_context *context, const ci_preprocess_params *params);

CI_C_END
