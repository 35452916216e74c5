/* The structure of image files. Reading it first lets us refuse a cut or inflated file before any decoder, some of
 * which would report success, allocates for it. */
#include "vision/image.h"
#include "vision/jpeg_screen.h"

#include <stdlib.h>
#include <string.h>

uint32_t ci_bytes_number(ci_bytes bytes, size_t at, int count, bool big_endian) {
    uint32_t number = 0;
    for (int i = 0; i < count; i++) {
        const size_t from = at + (size_t)(big_endian ? i : count - 1 - i);
        number = number << 8 | (from < bytes.size ? bytes.data[from] : 0);
    }
    return number;
}

bool ci_bytes_have(ci_bytes bytes, size_t at, const char *text, size_t length) {
    return at <= bytes.size && length <= bytes.size - at && memcmp(bytes.data + at, text, length) == 0;
}

static uint32_t big(ci_bytes bytes, size_t at, int count) { return ci_bytes_number(bytes, at, count, true); }
static uint32_t little(ci_bytes bytes, size_t at, int count) { return ci_bytes_number(bytes, at, count, false); }
static double pixel_count(const ci_image_header *header) { return (double)header->width * (double)header->height; }
static cinfer_status truncated(void) { return ci_fail(CINFER_ERROR_FORMAT, "the file is truncated"); }

/* ---------------------------------------------------------------- EXIF */

int ci_exif_orientation(ci_bytes exif) {
    enum { ENTRY_BYTES = 12, TAG_ORIENTATION = 0x112, TYPE_SHORT = 3, TYPE_LONG = 4 };
    while (CI_BYTES_HAVE(exif, 0, "Exif\0\0"))
        exif = (ci_bytes){exif.data + 6, exif.size - 6};
    const bool big_endian = CI_BYTES_HAVE(exif, 0, "MM\0*");
    if (!big_endian && !CI_BYTES_HAVE(exif, 0, "II*\0"))
        return 1;

    const size_t directory = ci_bytes_number(exif, 4, 4, big_endian);
    uint32_t left = ci_bytes_number(exif, directory, 2, big_endian);
    for (size_t at = directory + 2; left > 0 && at + ENTRY_BYTES <= exif.size; left--, at += ENTRY_BYTES) {
        const uint32_t type = ci_bytes_number(exif, at + 2, 2, big_endian);
        if (ci_bytes_number(exif, at, 2, big_endian) == TAG_ORIENTATION && (type == TYPE_SHORT || type == TYPE_LONG)) {
            const uint32_t value = ci_bytes_number(exif, at + 8, type == TYPE_SHORT ? 2 : 4, big_endian);
            return value >= 1 && value <= 8 ? (int)value : 1;
        }
    }
    return 1;
}

/* ---------------------------------------------------------------- JPEG */

enum { JPEG_SOF0 = 0xC0, JPEG_RST0 = 0xD0, JPEG_EOI = 0xD9, JPEG_SOS = 0xDA, JPEG_APP1 = 0xE1, JPEG_MAX_SCANS = 500 };

/* The next marker that is more than stuffing or a restart, with `at` just past it; 0 at the file's end. */
static int next_marker(ci_bytes file, size_t *at) {
    while (*at + 1 < file.size) {
        const uint8_t *found = memchr(file.data + *at, 0xFF, file.size - *at - 1);
        if (!found)
            break;
        const int marker = found[1];
        *at = (size_t)(found - file.data) + (marker == 0xFF ? 1 : 2);
        if (marker >= JPEG_SOF0 && marker != 0xFF && (marker < JPEG_RST0 || marker >= JPEG_EOI))
            return marker;
    }
    return 0;
}

cinfer_status ci_jpeg_header(ci_bytes file, ci_image_header *header) {
    size_t at = 2;
    int scans = 0;
    ci_jpeg_screen screen = {0};
    for (int marker; (marker = next_marker(file, &at)) != JPEG_EOI;) {
        const size_t length = big(file, at, 2);
        if (!marker || at + length > file.size)
            return truncated();
        const ci_bytes segment = {file.data + at, length};
        ci_jpeg_screen_add(&screen, marker, segment);
        const bool is_frame = marker < JPEG_RST0 && (marker == JPEG_SOF0 || marker % 4 != 0);
        if (is_frame && !header->channels) {
            header->height = big(segment, 3, 2);
            header->width = big(segment, 5, 2);
            header->channels = big(segment, 7, 1) == 1 ? 1 : 3;
            header->cmyk = big(segment, 7, 1) == 4;
            /* Huffman codes spend at least a bit on each block of 64 pixels. Arithmetic codes have no such floor. */
            header->least_size = marker < JPEG_SOF0 + 8 ? pixel_count(header) / 64 / 8 : 0;
        } else if (marker == JPEG_APP1 && !header->exif.size && CI_BYTES_HAVE(segment, 2, "Exif\0\0")) {
            header->exif = (ci_bytes){segment.data + 2, length - 2};
        } else if (marker == JPEG_SOS && ++scans > JPEG_MAX_SCANS) {
            return ci_fail(CINFER_ERROR_FORMAT, "it has more than %d scans", JPEG_MAX_SCANS);
        }
        at += length;
    }
    header->plain = ci_jpeg_screen_end(&screen, (ci_bytes){file.data, at});
    return CINFER_OK;
}

/* ---------------------------------------------------------------- PNG */

cinfer_status ci_png_header(ci_bytes file, ci_image_header *header) {
    enum { FRAME_BYTES = 12, HAS_PALETTE = 1, HAS_COLOR = 2, HAS_ALPHA = 4, BEST_DEFLATE_RATIO = 1032 };
    for (size_t at = 8; !CI_BYTES_HAVE(file, at + 4, "IEND");) {
        const size_t length = big(file, at, 4);
        if (at + FRAME_BYTES + length > file.size)
            return truncated();
        const ci_bytes chunk = {file.data + at + 8, length};
        if (CI_BYTES_HAVE(file, at + 4, "IHDR") && !header->channels) {
            const uint32_t depth = big(chunk, 8, 1), color = big(chunk, 9, 1);
            header->width = big(chunk, 0, 4);
            header->height = big(chunk, 4, 4);
            header->channels = color & HAS_COLOR ? 3 : 1;
            const int samples = color & HAS_PALETTE ? 1 : header->channels + (color & HAS_ALPHA ? 1 : 0);
            header->least_size = pixel_count(header) * samples * depth / 8 / BEST_DEFLATE_RATIO;
        } else if (CI_BYTES_HAVE(file, at + 4, "eXIf")) {
            header->exif = chunk;
        }
        at += FRAME_BYTES + length;
    }
    return CINFER_OK;
}

/* ---------------------------------------------------------------- WebP */

cinfer_status ci_webp_header(ci_bytes file, ci_image_header *header) {
    enum { SIDE_MASK = 0x3FFF };
    const size_t end = (size_t)little(file, 4, 4) + 8;
    if (end > file.size)
        return truncated();
    header->channels = 3;
    for (size_t at = 12; at + 8 <= end;) {
        const size_t length = little(file, at + 4, 4);
        if (at + 8 + length > end)
            return truncated();
        const ci_bytes chunk = {file.data + at + 8, length};
        if (CI_BYTES_HAVE(file, at, "VP8 ") && !header->width) {
            header->width = little(chunk, 6, 2) & SIDE_MASK;
            header->height = little(chunk, 8, 2) & SIDE_MASK;
        } else if (CI_BYTES_HAVE(file, at, "VP8L") && !header->width) {
            header->width = (little(chunk, 1, 4) & SIDE_MASK) + 1;
            header->height = (little(chunk, 1, 4) >> 14 & SIDE_MASK) + 1;
        } else if (CI_BYTES_HAVE(file, at, "EXIF")) {
            header->exif = chunk;
        } else if (CI_BYTES_HAVE(file, at, "ANIM")) {
            return ci_fail(CINFER_ERROR_UNSUPPORTED, "animated WebP is not supported");
        }
        at += 8 + length + length % 2;
    }
    return CINFER_OK;
}

/* ---------------------------------------------------------------- BMP */

cinfer_status ci_bmp_header(ci_bytes file, ci_image_header *header) {
    const bool old = little(file, 14, 4) == 12;
    const uint32_t compression = old ? 0 : little(file, 30, 4);
    if (compression != 0 && compression != 3) /* 3 only rearranges the bits of a pixel */
        return ci_fail(CINFER_ERROR_UNSUPPORTED, "compressed BMP is not supported");
    header->width = little(file, 18, old ? 2 : 4);
    header->height = old ? little(file, 20, 2) : llabs((int32_t)little(file, 22, 4)); /* negative: top row first */
    header->channels = 3;
    header->bits = (int)little(file, old ? 24 : 28, 2);
    if (header->bits != 24 && (header->bits < 1 || header->bits > 32 || header->bits & (header->bits - 1)))
        return ci_fail(CINFER_ERROR_UNSUPPORTED, "pixels of %d bits are not supported", header->bits);
    header->pixels_at = little(file, 10, 4);
    const int64_t row_bits = header->width * header->bits;
    header->least_size = (double)header->pixels_at +
                         (double)ci_ceil_div(row_bits, 32) * 4 * (double)(header->height - 1) +
                         (double)ci_ceil_div(row_bits, 8);
    return CINFER_OK;
}

/* ---------------------------------------------------------------- GIF */

static size_t gif_palette_bytes(uint32_t flags) { return flags & 0x80 ? (size_t)6 << (flags & 7) : 0; }

static size_t skip_gif_blocks(ci_bytes file, size_t at) {
    while (at < file.size && file.data[at])
        at += 1 + (size_t)file.data[at];
    return at + 1;
}

cinfer_status ci_gif_header(ci_bytes file, ci_image_header *header) {
    enum { BEST_LZW_RATIO = 4096, FREE_BACKGROUND_PIXELS = 1 << 23 };
    header->width = little(file, 6, 2);
    header->height = little(file, 8, 2);
    header->channels = 3;
    header->least_size = (pixel_count(header) - FREE_BACKGROUND_PIXELS) / BEST_LZW_RATIO;

    size_t at = 13 + gif_palette_bytes(little(file, 10, 1));
    for (; CI_BYTES_HAVE(file, at, "!"); at = skip_gif_blocks(file, at + 2))
        if (CI_BYTES_HAVE(file, at, "!\xF9\x04"))
            header->transparency = at + 3;
    at = skip_gif_blocks(file, at + 11 + gif_palette_bytes(little(file, at + 9, 1))); /* the first frame */
    return at <= file.size ? CINFER_OK : truncated();
}

/* ---------------------------------------------------------------- PNM */

/* Leaves `at` on the byte after the number. */
static int64_t pnm_number(ci_bytes file, size_t *at) {
    for (bool comment = false; *at < file.size; ++*at) {
        const uint8_t c = file.data[*at];
        comment = c == '#' || (comment && c != '\n' && c != '\r');
        if (!comment && c > ' ')
            break;
    }
    int64_t number = 0;
    for (; *at < file.size && file.data[*at] >= '0' && file.data[*at] <= '9'; ++*at)
        number = ci_min(number * 10 + file.data[*at] - '0', INT32_MAX);
    return number;
}

cinfer_status ci_pnm_header(ci_bytes file, ci_image_header *header) {
    if (file.data[1] != '5' && file.data[1] != '6')
        return ci_fail(CINFER_ERROR_UNSUPPORTED, "only binary grey and colour PNM (P5, P6) is supported");
    size_t at = 2;
    header->channels = file.data[1] == '6' ? 3 : 1;
    header->width = pnm_number(file, &at);
    header->height = pnm_number(file, &at);
    header->max_value = (int)pnm_number(file, &at);
    if (header->max_value < 1 || header->max_value > UINT16_MAX)
        return ci_fail(CINFER_ERROR_FORMAT, "its largest value is %d, but must be from 1 to 65535", header->max_value);
    header->pixels_at = at + 1;
    header->least_size =
        (double)header->pixels_at + pixel_count(header) * header->channels * (header->max_value > UINT8_MAX ? 2 : 1);
    return CINFER_OK;
}
