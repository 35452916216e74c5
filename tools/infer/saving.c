#include "saving.h"

#include "guard.h"
#include "listing.h"
#include "npy.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <zlib.h>

static unsigned char *deflate_for_png(const unsigned char *bytes, int size, int *packed_size, int quality) {
    (void)quality;
    uLongf room = compressBound((uLong)size);
    unsigned char *packed = allocated(malloc(room));
    if (compress2(packed, &room, bytes, (uLong)size, Z_BEST_SPEED) != Z_OK)
        allocated(NULL);
    *packed_size = (int)room;
    return packed;
}

#define STBIW_ZLIB_COMPRESS deflate_for_png
#define STB_IMAGE_WRITE_STATIC
#ifndef __clang_analyzer__
#define STB_IMAGE_WRITE_IMPLEMENTATION
#endif
#include <stb_image_write.h>

/* ---------------------------------------------------------------- rows */

row_file rows_open(const char *name) { return name ? (row_file){output_open(name)} : (row_file){0}; }

static void write_header(const row_file *rows) {
    char header[NPY_HEADER_BYTES];
    npy_header(rows->shape, rows->rank, header);
    output_write(&rows->file, header, sizeof header);
}

static void write_missing(row_file *rows) {
    const float nan = NAN;
    for (; rows->rank && rows->missing; rows->missing--, rows->shape[0]++)
        for (int64_t i = elements_of(rows->shape + 1, rows->rank - 1); i > 0; i--)
            output_write(&rows->file, &nan, sizeof nan);
}

void rows_add(row_file *rows, const cinfer_tensor *tensor, int64_t first, int64_t count) {
    if (!rows->file.name)
        return;
    const int rank = tensor->rank ? tensor->rank : 1;
    const size_t shape_bytes = (size_t)(rank - 1) * sizeof *rows->shape;
    if (!rows->rank) {
        rows->rank = rank;
        memcpy(rows->shape + 1, tensor->shape + 1, shape_bytes);
        write_header(rows);
        write_missing(rows);
    }
    if (rows->rank != rank || memcmp(rows->shape + 1, tensor->shape + 1, shape_bytes) != 0)
        die(EXIT_FAILED, "%s: row %lld has another shape than those before it; save inputs of different sizes apart",
            rows->file.name, (long long)rows->shape[0]);
    const int64_t row_count = elements_of(rows->shape + 1, rank - 1);
    if (count)
        output_write(&rows->file, (const float *)tensor->data + first * row_count,
                     (size_t)(count * row_count) * sizeof(float));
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

/* ---------------------------------------------------------------- drawings */

/* A text chunk, with its checksum, that follows the header of each drawing. */
enum { PNG_HEADER_BYTES = 33 };
static const char signature[] = "\0\0\0\x0FtEXtSoftware\0cinfer"
                                "\xFA\x7C\x8F\x03";

static void write_signed(void *file, void *png, int size) {
    output_write(file, png, PNG_HEADER_BYTES);
    output_write(file, signature, sizeof signature - 1);
    output_write(file, (const char *)png + PNG_HEADER_BYTES, (size_t)size - PNG_HEADER_BYTES);
}

char *drawing_name(const char *name, int64_t number) {
    const char *dot = strrchr(name, '.');
    if (!dot || strchr(dot, '/'))
        dot = name + strlen(name);
    return number < 2 ? formatted("%s", name)
                      : formatted("%.*s-%lld%s", (int)(dot - name), name, (long long)number, dot);
}

static void write_png(const char *name, int64_t number, const uint8_t *rgb, int width, int height) {
    char *path = drawing_name(name, number);
    guard_drawing(path);
    output_file file = output_open(path);
    if (!stbi_write_png_to_func(write_signed, &file, width, height, 3, rgb, 0))
        allocated(NULL);
    output_close(&file);
    output_commit(&file);
    free(path);
}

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
        write_png(to->name, number, rgb, width, height);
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

bool is_foreign(const char *path) {
    int file;
    size_t size;
    if (open_regular(path, &file, &size))
        return false;
    char start[NPY_HEADER_BYTES] = {0}, ours[NPY_HEADER_BYTES];
    read_at(file, 0, size < sizeof start ? size : sizeof start, start);
    close(file);
    npy_header(NULL, 0, ours);
    if (!memcmp(start, NPY_MAGIC, strlen(NPY_MAGIC)))
        return memcmp(start, ours, (size_t)((char *)memchr(ours, '(', sizeof ours) - ours)) != 0;
    if (!memcmp(start, Y4M_MAGIC, strlen(Y4M_MAGIC)))
        return !memmem(start, sizeof start, Y4M_SIGNATURE, strlen(Y4M_SIGNATURE));
    return cinfer_image_format(start, sizeof start) &&
           memcmp(start + PNG_HEADER_BYTES, signature, sizeof signature - 1) != 0;
}
