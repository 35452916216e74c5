/* What the pipeline's threads do with an input: load it, and run it in a batch. */
#include "listing.h"

#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* Decoders hold up to two more copies while they work. */
enum { PIXEL_BYTES = 3, PIXEL_BYTES_WHILE_DECODING = 8, SIGNATURE_BYTES = 32 };

int64_t elements_of(const int64_t *shape, int rank) {
    int64_t count = 1;
    for (int axis = 0; axis < rank; axis++)
        count *= shape[axis];
    return count;
}

bool same_shape(const item *a, const item *b) {
    return !a->image == !b->image && a->rank == b->rank && memcmp(a->shape, b->shape, sizeof a->shape) == 0;
}

/* ---------------------------------------------------------------- loading */

/* These give NULL, or what went wrong. */

static const char *decode_bytes(pipeline *p, item *it, const char *bytes, size_t size) {
    int width, height;
    if (cinfer_image_measure(bytes, size, &width, &height) != CINFER_OK)
        return cinfer_last_error();
    const size_t pixels = (size_t)width * (size_t)height;
    pipeline_reserve(p, it, size + pixels * PIXEL_BYTES_WHILE_DECODING);
    const cinfer_status status = cinfer_image_decode(bytes, size, &it->image);
    pipeline_reserve(p, it, it->image ? pixels * PIXEL_BYTES : 0);
    return status == CINFER_OK ? NULL : cinfer_last_error();
}

static const char *read_image(pipeline *p, item *it, int file, size_t size) {
    /* A large file is not read unless it starts like an image. */
    char start[SIGNATURE_BYTES];
    if (size > INT32_MAX)
        return "it is past the limit of 2 GiB for an image file";
    if (size > 1 << 20 && !read_at(file, 0, sizeof start, start) && !cinfer_image_format(start, sizeof start))
        return decode_bytes(p, it, start, sizeof start);

    pipeline_reserve(p, it, size);
    char *bytes = malloc(size + 1);
    const char *problem = bytes ? read_at(file, 0, size, bytes) : "out of host memory";
    if (!problem)
        problem = decode_bytes(p, it, bytes, size);
    free(bytes);
    return problem;
}

static const char *load_image(pipeline *p, item *it) {
    const table *rows = it->source->table;
    if (rows) {
        const int64_t *shape = rows->images->shape;
        const uint8_t *pixels = rows->images->data + it->row * elements_of(shape + 1, rows->images->rank - 1);
        const cinfer_pixel_format format = shape[3] == 3 ? CINFER_PIXELS_RGB : CINFER_PIXELS_GRAY;
        const cinfer_status status =
            cinfer_image_from_pixels(pixels, format, (int)shape[2], (int)shape[1], 0, &it->image);
        return status == CINFER_OK ? NULL : cinfer_last_error();
    }
    int file;
    size_t size;
    const char *problem = open_regular(it->source->path, &file, &size);
    if (!problem) {
        problem = read_image(p, it, file, size);
        close(file);
    }
    return problem;
}

void load_item(pipeline *p, const cinfer_model *model, item *it) {
    const table *rows = it->source->table;
    const char *problem = it->source->error;
    if (rows && !rows->images) {
        it->rank = rows->tensor.array.rank;
        memcpy(it->shape, rows->tensor.array.shape, sizeof it->shape);
        it->shape[0] = 1;
        const int64_t count = elements_of(it->shape, it->rank);
        pipeline_reserve(p, it, (size_t)count * sizeof(float));
        it->values = allocated(malloc((size_t)count * sizeof(float)));
        problem = npy_load(&rows->tensor, it->row * count, count, it->values);
    } else if (!problem && !(problem = load_image(p, it))) {
        it->rank = 4;
        if (cinfer_model_image_shape(model, it->image, it->shape) != CINFER_OK) {
            it->fatal = cinfer_model_image_shape(model, NULL, it->shape) != CINFER_OK;
            problem = cinfer_last_error();
        }
    }
    if (problem)
        it->error = formatted("%s", problem);
}

/* ---------------------------------------------------------------- running */

/* The batch size that the model insists on, or 0. */
static int fixed_batch(const cinfer_model *model) {
    int64_t shape[CINFER_MAX_RANK];
    return cinfer_model_input_shape(model, 0, shape) && shape[0] > 0 && shape[0] <= 1 << 24 ? (int)shape[0] : 0;
}

/* Is this the one size that the model takes, or the one that its recipe aims at? If so, a failure is the model's. */
static bool has_usual_size(const cinfer_model *model, const item *it) {
    int64_t shape[CINFER_MAX_RANK];
    if (!it->image || cinfer_model_image_shape(model, NULL, shape) != CINFER_OK)
        cinfer_model_input_shape(model, 0, shape);
    return memcmp(shape + 1, it->shape + 1, (size_t)(it->rank - 1) * sizeof *shape) == 0;
}

int batch_limit(const arguments *args, const cinfer_model *model, const cinfer_net *net, const item *it) {
    if (fixed_batch(model) || args->batches.count)
        return fixed_batch(model) ? fixed_batch(model) : (int)args->batches.at[0];
    const int64_t usual_image = 3 * 224 * 224, images = cinfer_net_device(net) < 0 ? 8 : 64;
    const int64_t fitting = images * usual_image / elements_of(it->shape, it->rank);
    return fitting < 1 ? 1 : fitting > 256 ? 256 : (int)fitting;
}

/* On a GPU, repeating the last input costs less than planning for a smaller batch. */
static int padded_count(const cinfer_model *model, lane_net *on, const item *first, int count) {
    if (fixed_batch(model))
        return fixed_batch(model);
    if (cinfer_net_device(on->net) < 0 || !same_shape(&on->planned, first) || on->planned_count < count) {
        on->planned = (item){.image = first->image, .rank = first->rank};
        memcpy(on->planned.shape, first->shape, sizeof first->shape);
        on->planned_count = count;
    }
    return on->planned_count;
}

static cinfer_status predict(const arguments *args, cinfer_net *net, item **items, batch *b) {
    const int padded = b->input.shape[0] > 1 ? (int)b->input.shape[0] : 1;
    const int64_t row_count = elements_of(items[0]->shape, items[0]->rank);
    if (args->save_input || !items[0]->image)
        b->input.data = allocated(calloc((size_t)padded, (size_t)row_count * sizeof(float)));
    cinfer_image **images = allocated(calloc((size_t)padded, sizeof(cinfer_image *)));
    for (int i = 0; i < padded; i++) {
        const item *it = items[i < b->count ? i : b->count - 1];
        images[i] = it->image;
        if (!it->image && b->input.data)
            memcpy((float *)b->input.data + i * row_count, it->values, (size_t)row_count * sizeof(float));
    }
    cinfer_status status = images[0] ? cinfer_net_predict(net, images, padded, &b->results)
                                     : cinfer_net_predict_tensors(net, &b->input, 1, &b->results);
    if (status == CINFER_OK && images[0] && args->save_input)
        status = cinfer_net_preprocess(net, images, padded, &b->input);
    free((void *)images);
    return status;
}

void run_items(const arguments *args, const cinfer_model *model, lane_net *on, item **items, int count) {
    batch made = {.input.rank = items[0]->rank, .count = count};
    memcpy(made.input.shape, items[0]->shape, sizeof made.input.shape);
    made.input.shape[0] = padded_count(model, on, items[0], count);
    const cinfer_status status = predict(args, on->net, items, &made);
    if (status == CINFER_OK) {
        batch *kept = memcpy(allocated(malloc(sizeof made)), &made, sizeof made);
        for (int i = 0; i < count; i++)
            items[i]->batch = kept, items[i]->slot = i;
        return;
    }

    cinfer_results_free(made.results);
    free(made.input.data);
    const bool overflowed = status == CINFER_ERROR_OVERFLOW;
    for (int i = 0; i < count; i++)
        if (overflowed && count > 1) { /* find the inputs that are to blame */
            run_items(args, model, on, &items[i], 1);
        } else {
            items[i]->error = formatted("%s", cinfer_last_error());
            items[i]->fatal = status == CINFER_ERROR_DEVICE || (!overflowed && has_usual_size(model, items[i]));
        }
}
