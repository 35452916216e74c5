#include "png.h"

#include "console.h"

#include <arpa/inet.h>
#include <stdlib.h>
#include <string.h>
#include <zlib.h>

static const char magic[] = "\x89PNG\r\n\x1A\n", signature[] = "Software\0cinfer";

enum { HEADER_BYTES = 13, SIGNATURE_AT = 41, FILTER_UP = 2 };

void png_set_sample(const png_image *image, size_t index, unsigned value) {
    if (image->bits == 16)
        image->samples[2 * index] = (uint8_t)(value >> 8);
    image->samples[image->bits == 16 ? 2 * index + 1 : index] = (uint8_t)value;
}

static void write_chunk(const output_file *file, const char type[4], const void *bytes, size_t size) {
    const uint32_t length = htonl((uint32_t)size);
    const uint32_t checksum = htonl((uint32_t)crc32(crc32(0, (const Bytef *)type, 4), bytes, (uInt)size));
    output_write(file, &length, 4);
    output_write(file, type, 4);
    output_write(file, bytes, size);
    output_write(file, &checksum, 4);
}

/* Each row is stored as its difference from the one above. */
static void write_rows(const output_file *file, const png_image *image) {
    const size_t row_bytes = (size_t)image->width * (size_t)(image->channels * image->bits / 8);
    uint8_t *filtered = allocated(malloc(1 + row_bytes)), packed[1 << 16];
    z_stream stream = {.next_out = packed, .avail_out = sizeof packed};
    if (deflateInit(&stream, Z_BEST_SPEED) != Z_OK)
        allocated(NULL);
    filtered[0] = FILTER_UP;
    for (int y = 0; y < image->height; y++) {
        const uint8_t *row = image->samples + (size_t)y * row_bytes, *above = y ? row - row_bytes : NULL;
        for (size_t i = 0; i < row_bytes; i++)
            filtered[1 + i] = (uint8_t)(row[i] - (above ? above[i] : 0));
        stream.next_in = filtered, stream.avail_in = (uInt)(1 + row_bytes);
        const bool is_last = y == image->height - 1;
        for (bool ended = false; is_last ? !ended : stream.avail_in > 0;) {
            ended = deflate(&stream, is_last ? Z_FINISH : Z_NO_FLUSH) == Z_STREAM_END;
            if (ended || !stream.avail_out) {
                write_chunk(file, "IDAT", packed, sizeof packed - stream.avail_out);
                stream.next_out = packed, stream.avail_out = sizeof packed;
            }
        }
    }
    deflateEnd(&stream);
    free(filtered);
}

void png_write(const output_file *file, const png_image *image) {
    static const uint8_t color_types[] = {[1] = 0, [3] = 2, [4] = 6};
    const struct {
        uint32_t width, height;
        uint8_t bits, color_type, methods[3];
    } header = {htonl((uint32_t)image->width), htonl((uint32_t)image->height), (uint8_t)image->bits,
                color_types[image->channels]};
    output_write(file, magic, sizeof magic - 1);
    write_chunk(file, "IHDR", &header, HEADER_BYTES);
    write_chunk(file, "tEXt", signature, sizeof signature - 1);
    if (*image->range) {
        char note[sizeof "Range" + sizeof image->range];
        write_chunk(file, "tEXt", note, (size_t)snprintf(note, sizeof note, "Range%c%s", 0, image->range));
    }
    write_rows(file, image);
    write_chunk(file, "IEND", "", 0);
}

bool png_is_signed(const char *start, size_t size) {
    return size >= SIGNATURE_AT + sizeof signature && !memcmp(start, magic, sizeof magic - 1) &&
           !memcmp(start + SIGNATURE_AT, signature, sizeof signature - 1);
}
