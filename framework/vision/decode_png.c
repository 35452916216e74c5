/* PNG on top of zlib, a row at a time. stb_image checks no checksum, and reads past the end of a short palette. */
#include "vision/image.h"

#include <stdlib.h>
#include <string.h>

#define ZLIB_CONST
#include <zlib.h>

enum { FRAME_BYTES = 12, GRAY = 0, RGB = 2, PALETTE = 3, GRAY_ALPHA = 4, RGB_ALPHA = 6 };

typedef struct {
    ci_bytes file;
    size_t next; /* the offset of the first chunk that has not been read */
    z_stream zlib;
    bool data_is_over;
    int depth, color, samples;
    bool interlaced, has_palette;
    uint8_t palette[256][3];
} decoder;

static cinfer_status damaged(const char *how) { return ci_fail(CINFER_ERROR_FORMAT, "it is damaged (%s)", how); }

/* ---------------------------------------------------------------- chunks, which ci_png_header found to be whole */

static bool next_is(const decoder *d, const char name[4]) { return ci_bytes_have(d->file, d->next + 4, name, 4); }

static cinfer_status read_chunk(decoder *d, ci_bytes *body) {
    const uint8_t *name = d->file.data + d->next + 4;
    *body = (ci_bytes){name + 4, ci_bytes_number(d->file, d->next, 4, true)};
    d->next += FRAME_BYTES + body->size;
    const bool sound = crc32(0, name, (uInt)body->size + 4) == ci_bytes_number(d->file, d->next - 4, 4, true);
    return sound ? CINFER_OK : damaged("a chunk's checksum is wrong");
}

static cinfer_status read_format(decoder *d) {
    /* For each colour type, a pixel's samples and a mask of their possible depths. */
    static const int samples[] = {[GRAY] = 1, [RGB] = 3, [PALETTE] = 1, [GRAY_ALPHA] = 2, [RGB_ALPHA] = 4};
    static const int depths[] = {[GRAY] = 31, [RGB] = 24, [PALETTE] = 15, [GRAY_ALPHA] = 24, [RGB_ALPHA] = 24};
    ci_bytes body;
    if (next_is(d, "CgBI"))
        return ci_fail(CINFER_ERROR_UNSUPPORTED, "Apple's CgBI variant is not supported");
    if (!next_is(d, "IHDR"))
        return damaged("its header doesn't come first");
    CI_TRY(read_chunk(d, &body));
    d->depth = (int)ci_bytes_number(body, 8, 1, true);
    d->color = (int)ci_bytes_number(body, 9, 1, true);
    const uint32_t methods = ci_bytes_number(body, 10, 3, true); /* of compression, filtering and interlacing */
    if (body.size != 13 || d->color > RGB_ALPHA || !(depths[d->color] & d->depth) || d->depth & (d->depth - 1) ||
        methods > 1)
        return damaged("its header names no known kind of pixel");
    d->samples = samples[d->color];
    d->interlaced = methods == 1;
    return CINFER_OK;
}

/* Reads up to the next chunk of pixel data, which becomes zlib's input, or to the end. */
static cinfer_status read_on(decoder *d) {
    while (!d->zlib.avail_in && !next_is(d, "IEND")) {
        const bool is_data = next_is(d, "IDAT"), is_palette = next_is(d, "PLTE");
        ci_bytes body;
        CI_TRY(read_chunk(d, &body));
        if (is_data)
            d->zlib.next_in = body.data, d->zlib.avail_in = (uInt)body.size;
        if (is_palette)
            memcpy(d->palette, body.data, (size_t)ci_min((int64_t)body.size, sizeof d->palette));
        d->has_palette |= is_palette;
    }
    return CINFER_OK;
}

/* Gives fewer bytes only where the data is over. zlib checks its sum then. */
static cinfer_status inflate_some(decoder *d, uint8_t *to, size_t size) {
    d->zlib.next_out = to;
    d->zlib.avail_out = (uInt)size;
    while (d->zlib.avail_out && !d->data_is_over) {
        CI_TRY(read_on(d));
        const int result = inflate(&d->zlib, Z_NO_FLUSH);
        d->data_is_over = result == Z_STREAM_END || result == Z_BUF_ERROR;
        if (result == Z_MEM_ERROR)
            return ci_no_memory();
        if (result != Z_OK && !d->data_is_over)
            return damaged(d->zlib.msg ? d->zlib.msg : "its data can't be inflated");
    }
    return CINFER_OK;
}

/* ---------------------------------------------------------------- rows */

static int paeth(int left, int above, int corner) {
    const int to_left = abs(above - corner), to_above = abs(left - corner), to_corner = abs(left + above - 2 * corner);
    const int other = to_above <= to_corner ? above : corner;
    return to_left <= ci_min(to_above, to_corner) ? left : other;
}

/* Both rows have `step` zeros before them. */
static void unfilter(int filter, uint8_t *row, const uint8_t *above, int bytes, int step) {
    for (int i = 0; filter == 1 && i < bytes; i++)
        row[i] += row[i - step];
    for (int i = 0; filter == 2 && i < bytes; i++)
        row[i] += above[i];
    for (int i = 0; filter == 3 && i < bytes; i++)
        row[i] += (row[i - step] + above[i]) / 2;
    for (int i = 0; filter == 4 && i < bytes; i++)
        row[i] += paeth(row[i - step], above[i], above[i - step]);
}

/* Writes `count` pixels, `step` bytes apart. A 16-bit sample's high byte comes first. */
static void expand(const decoder *d, const uint8_t *row, int count, uint8_t *to, int step) {
    const int sample_bytes = d->depth / 8, pixel_bytes = sample_bytes * d->samples;
    const int white = d->depth < 8 ? (1 << d->depth) - 1 : 255;
    for (int x = 0; x < count; x++, to += step) {
        const int first = pixel_bytes ? row[x * pixel_bytes] : ci_packed_sample(row, x, d->depth);
        if (d->color == PALETTE)
            memcpy(to, d->palette[first], 3);
        else if (d->samples < 3)
            *to = (uint8_t)(first * (255 / white));
        else
            for (int c = 0; c < 3; c++)
                to[c] = row[x * pixel_bytes + c * sample_bytes];
    }
}

typedef struct {
    int x, y, x_step, y_step;
} pass;

enum { MARGIN = 8 }; /* the widest pixel */

/* `rows` has `room` bytes for each of two. */
static cinfer_status read_pass(decoder *d, pass p, uint8_t *rows, size_t room, cinfer_image *image) {
    const int count = (int)ci_ceil_div(image->width - p.x, p.x_step), bits = d->depth * d->samples;
    const int bytes = (int)ci_ceil_div(count * bits, 8);
    memset(rows, 0, 2 * room);
    for (int y = p.y, turn = 0; count > 0 && y < image->height; y += p.y_step, turn ^= 1) {
        uint8_t *row = rows + turn * room + MARGIN;
        CI_TRY(inflate_some(d, row - 1, (size_t)bytes + 1));
        const int filter = row[-1];
        row[-1] = 0;
        if (d->zlib.avail_out || filter > 4)
            return damaged(d->zlib.avail_out ? "it holds too few pixels" : "a row has no known filter");
        unfilter(filter, row, rows + !turn * room + MARGIN, bytes, (bits + 7) / 8);
        expand(d, row, count, image->pixels + ((size_t)y * (size_t)image->width + (size_t)p.x) * image->channels,
               p.x_step * image->channels);
    }
    return CINFER_OK;
}

/* Some writers leave spare data after the last row. */
static cinfer_status read_to_end(decoder *d, size_t most) {
    uint8_t spare[4096];
    for (size_t seen = 0; !d->data_is_over; seen += sizeof spare) {
        if (seen > most)
            return ci_fail(CINFER_ERROR_FORMAT, "it holds more pixels than its header says");
        CI_TRY(inflate_some(d, spare, sizeof spare));
    }
    return CINFER_OK;
}

static cinfer_status decode(decoder *d, cinfer_image *image) {
    static const pass whole = {0, 0, 1, 1};
    static const pass adam7[] = {{0, 0, 8, 8}, {4, 0, 8, 8}, {0, 4, 4, 8}, {2, 0, 4, 4},
                                 {0, 2, 2, 4}, {1, 0, 2, 2}, {0, 1, 1, 2}};
    CI_TRY(read_format(d));
    CI_TRY(read_on(d));
    if (d->color == PALETTE && !d->has_palette)
        return damaged("its palette is missing");
    CI_TRY(ci_image_allocate(image));
    const size_t room = MARGIN * ((size_t)image->width + 1);
    uint8_t *rows = malloc(2 * room);
    cinfer_status status = rows ? CINFER_OK : ci_no_memory();
    for (int i = 0; status == CINFER_OK && i < (d->interlaced ? CI_COUNT(adam7) : 1); i++)
        status = read_pass(d, d->interlaced ? adam7[i] : whole, rows, room, image);
    free(rows);
    CI_TRY(status);
    return read_to_end(d, room * (size_t)image->height + d->file.size);
}

cinfer_status ci_png_decode(ci_bytes file, const ci_image_header *header, cinfer_image *image) {
    (void)header;
    decoder d = {.file = file, .next = 8};
    if (inflateInit(&d.zlib) != Z_OK)
        return ci_no_memory();
    const cinfer_status status = decode(&d, image);
    inflateEnd(&d.zlib);
    return status;
}
