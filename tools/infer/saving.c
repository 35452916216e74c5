#include "saving.h"

#include "guard.h"
#include "listing.h"
#include "npy.h"
#include "png.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* ---------------------------------------------------------------- rows */

row_file rows_open(const char *name) { return name ? (row_file){output_open(name)} : (row_file){0}; }

static void write_header(const row_file *rows) {
    char header[NPY_HEADER_BYTES];
    npy_header(rows->dtype, rows->shape, rows->rank, header);
    output_write(&rows->file, header, sizeof header);
}

/* They hold NaN, false, or an integer with every bit set. */
static void write_missing(row_file *rows) {
    const float nan = NAN;
    const int64_t whole = rows->dtype == CINFER_BOOL ? 0 : -1;
    for (; rows->rank && rows->missing; rows->missing--, rows->shape[0]++)
        for (int64_t i = elements_of(rows->shape + 1, rows->rank - 1); i > 0; i--)
            output_write(&rows->file, rows->dtype == CINFER_FLOAT32 ? (const void *)&nan : &whole,
                         element_bytes(rows->dtype));
}

void rows_add(row_file *rows, const cinfer_tensor *tensor, int64_t first, int64_t count) {
    if (!rows->file.name)
        return;
    const int rank = tensor->rank ? tensor->rank : 1;
    const size_t shape_bytes = (size_t)(rank - 1) * sizeof *rows->shape;
    if (!rows->rank) {
        rows->rank = rank;
        rows->dtype = tensor->dtype;
        memcpy(rows->shape + 1, tensor->shape + 1, shape_bytes);
        write_header(rows);
        write_missing(rows);
    }
    if (rows->rank != rank || memcmp(rows->shape + 1, tensor->shape + 1, shape_bytes) != 0)
        die(EXIT_FAILED, "%s: row %lld has another shape than those before it; save inputs of different sizes apart",
            rows->file.name, (long long)rows->shape[0]);
    if (rows->dtype != tensor->dtype)
        die(EXIT_FAILED, "%s: row %lld has another type than those before it; save images and tensors apart",
            rows->file.name, (long long)rows->shape[0]);
    const size_t row_bytes = (size_t)elements_of(rows->shape + 1, rank - 1) * element_bytes(rows->dtype);
    if (count)
        output_write(&rows->file, (const char *)tensor->data + (size_t)first * row_bytes, (size_t)count * row_bytes);
    rows->shape[0] += count;
}

void rows_add_missing(row_file *rows) {
    rows->missing++;
    write_missing(rows);
}

void rows_commit(row_file *files, int count) {
    for (int i = 0; i < count; i++)
        if (files[i].rank) {
            output_rewind(&files[i].file);
            write_header(&files[i]);
            output_close(&files[i].file);
        }
    for (int i = 0; i < count; i++)
        if (files[i].rank)
            output_commit(&files[i].file);
}

/* ---------------------------------------------------------------- pictures */

char *numbered_name(const char *name, int64_t number) {
    const char *dot = strrchr(name, '.');
    if (!dot || strchr(dot, '/'))
        dot = name + strlen(name);
    return number < 2 ? formatted("%s", name)
                      : formatted("%.*s-%lld%s", (int)(dot - name), name, (long long)number, dot);
}

static void write_numbered(const char *name, int64_t number, void (*guard)(const char *), const png_image *image) {
    char *path = numbered_name(name, number);
    guard(path);
    output_file file = output_open(path);
    png_write(&file, image);
    output_close(&file);
    output_commit(&file);
    free(path);
}

/* These two turn 32-bit values into samples where they lie. A pixel without a class gets the highest level. */
static const char *pack_classes(png_image *image, bool needs_16_bits) {
    const size_t count = (size_t)image->width * (size_t)image->height;
    const int32_t *classes = (const int32_t *)image->samples;
    int32_t highest = 0;
    for (size_t i = 0; i < count; i++)
        highest = classes[i] > highest ? classes[i] : highest;
    if (highest >= UINT16_MAX)
        return "a PNG file can't hold a class above 65534";
    image->bits = needs_16_bits || highest >= UINT8_MAX ? 16 : 8;
    for (size_t i = 0; i < count; i++)
        png_set_sample(image, i, (unsigned)classes[i]);
    return NULL;
}

/* The lowest value becomes 0, and the highest 65535. A note in the file says what they were. */
static void pack_depths(png_image *image) {
    const size_t count = (size_t)image->width * (size_t)image->height;
    const float *depths = (const float *)image->samples;
    double lowest = INFINITY, highest = -INFINITY;
    for (size_t i = 0; i < count; i++)
        lowest = fmin(lowest, depths[i]), highest = fmax(highest, depths[i]);
    image->bits = 16;
    snprintf(image->range, sizeof image->range, "%.9g %.9g", lowest, highest);
    for (size_t i = 0; i < count; i++)
        png_set_sample(image, i,
                       depths[i] > lowest ? (unsigned)lround((depths[i] - lowest) / (highest - lowest) * UINT16_MAX)
                                          : 0);
}

const char *save_picture(const char *name, int64_t number, const cinfer_model *model, const item *it, int output) {
    const cinfer_answer *answer = it->answer;
    cinfer_tensor picture = {0};
    cinfer_status status = cinfer_results_picture(answer->results, output, answer->row, &picture);
    if (status == CINFER_OK) {
        const size_t count = (size_t)elements_of(picture.shape, picture.rank);
        picture.data = allocated(calloc(count, picture.dtype == CINFER_UINT8 ? 1 : 4));
        status = cinfer_results_picture(answer->results, output, answer->row, &picture);
    }
    if (status == CINFER_ERROR_ARGUMENT || status == CINFER_ERROR_FORMAT)
        die(EXIT_FAILED, "%s; --save OUT.npy writes its values", cinfer_last_error());

    const char *error = status == CINFER_OK ? NULL : cinfer_last_error();
    png_image image = {picture.data, (int)picture.shape[1], (int)picture.shape[0], (int)picture.shape[2], 8};
    if (!error && picture.dtype == CINFER_INT32)
        error = pack_classes(&image, cinfer_model_label_count(model, output) > UINT8_MAX);
    if (!error && picture.dtype == CINFER_FLOAT32)
        pack_depths(&image);
    if (!error)
        write_numbered(name, number, guard_picture, &image);
    free(picture.data);
    return error;
}

/* ---------------------------------------------------------------- drawings */

drawings drawings_open(const char *name) {
    return name && has_extension(name, "y4m") ? (drawings){name, {output_open(name)}} : (drawings){name};
}

const char *drawings_add(drawings *to, int64_t number, const item *it, int output) {
    const cinfer_answer *answer = it->answer;
    if (!answer->image)
        return "--draw needs an image, not a tensor";
    int width, height;
    require(cinfer_results_size(answer->results, answer->row, &width, &height));
    uint8_t *rgb = allocated(malloc(3 * (size_t)width * (size_t)height));
    const char *error = NULL;
    if (cinfer_results_draw(answer->results, output, answer->row, answer->image, rgb) != CINFER_OK)
        error = cinfer_last_error();
    else if (!to->video.file.name)
        write_numbered(to->name, number, guard_drawing, &(png_image){rgb, width, height, 3, 8});
    else if (!y4m_write(&to->video, rgb, width, height))
        error = "its size is not that of the drawn video's first frame";
    free(rgb);
    return error;
}

void drawings_commit(const drawings *made) {
    if (made->video.width) {
        output_close(&made->video.file);
        output_commit(&made->video.file);
    }
}

/* ---------------------------------------------------------------- earlier files */

/* Zeros stand for what can't be read. */
static void read_start(const char *path, char start[NPY_HEADER_BYTES]) {
    int file;
    size_t size;
    memset(start, 0, NPY_HEADER_BYTES);
    if (open_regular(path, &file, &size))
        return;
    read_at(file, 0, size < NPY_HEADER_BYTES ? size : NPY_HEADER_BYTES, start);
    close(file);
}

bool is_own_picture(const char *path) {
    char start[NPY_HEADER_BYTES];
    read_start(path, start);
    return png_is_signed(start, sizeof start);
}

bool is_foreign(const char *path) {
    char start[NPY_HEADER_BYTES], ours[NPY_HEADER_BYTES];
    read_start(path, start);
    for (cinfer_dtype dtype = CINFER_FLOAT32; dtype <= CINFER_BOOL; dtype++) {
        npy_header(dtype, NULL, 0, ours);
        if (!memcmp(start, ours, (size_t)((char *)memchr(ours, '(', sizeof ours) - ours)))
            return false;
    }
    if (!memcmp(start, NPY_MAGIC, strlen(NPY_MAGIC)))
        return true;
    if (!memcmp(start, Y4M_MAGIC, strlen(Y4M_MAGIC)))
        return !memmem(start, sizeof start, Y4M_SIGNATURE, strlen(Y4M_SIGNATURE));
    return cinfer_image_format(start, sizeof start) && !png_is_signed(start, sizeof start);
}
