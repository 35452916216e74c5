#include "y4m.h"

#include "console.h"

#include <errno.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

/* What a drawn video copies. */
typedef struct {
    char rate[32], aspect[32];
    cinfer_yuv yuv;
} style;

static _Atomic(const style *) first_style;

static size_t chroma_bytes(int width, int height) { return (size_t)((width + 1) / 2) * (size_t)((height + 1) / 2); }

static size_t frame_bytes(int width, int height) {
    return (size_t)width * (size_t)height + 2 * chroma_bytes(width, height);
}

/* ---------------------------------------------------------------- reading */

/* Copies the rest of the word that starts so, if the header has one. */
static void find_word(const char *header, const char *start, char value[32]) {
    const char *found = strstr(header, start);
    if (found)
        snprintf(value, 32, "%.*s", (int)strcspn(found + strlen(start), " \n"), found + strlen(start));
}

static int64_t side_of(const char *header, const char *start) {
    char digits[32] = "", *end;
    find_word(header, start, digits);
    const long long side = strtoll(digits, &end, 10);
    return *end ? 0 : side;
}

const char *y4m_start(const char *header, bool bt709, cinfer_frame *frame) {
    if (strncmp(header, Y4M_MAGIC, strlen(Y4M_MAGIC)) != 0)
        return "not a Y4M video";
    const int64_t width = side_of(header, " W"), height = side_of(header, " H");
    if (width < 1 || height < 1 || !strchr(header, '\n'))
        return "its Y4M header is damaged";
    if (width > 1 << 20 || height > 1 << 20 || width * height > 1 << 28)
        return "its frames are past the limit of 2^28 pixels, or 2^20 on a side";
    char sampling[32] = "420";
    find_word(header, " C", sampling);
    if (strcmp(sampling, "420") != 0 && strcmp(sampling, "420jpeg") != 0 && strcmp(sampling, "420mpeg2") != 0 &&
        strcmp(sampling, "420paldv") != 0)
        return "its frames are not 8-bit 4:2:0: give FFmpeg -pix_fmt yuv420p";

    const bool full = strstr(header, " XCOLORRANGE=FULL");
    const cinfer_yuv yuv = bt709 ? full ? CINFER_BT709_FULL : CINFER_BT709 : full ? CINFER_BT601_FULL : CINFER_BT601;
    *frame = (cinfer_frame){CINFER_PIXELS_I420, (int)width, (int)height, .yuv = yuv};
    static style kept = {"25:1", "0:0"};
    if (!first_style) {
        find_word(header, " F", kept.rate);
        find_word(header, " A", kept.aspect);
        kept.yuv = yuv;
        first_style = &kept;
    }
    return NULL;
}

const char *y4m_read(FILE *stream, const cinfer_frame *frame, void **pixels) {
    char line[Y4M_LINE_BYTES];
    *pixels = NULL;
    if (!fgets(line, sizeof line, stream))
        return ferror(stream) ? strerror(errno) : NULL;
    if (!feof(stream) && (strncmp(line, "FRAME", strlen("FRAME")) != 0 || !strchr(line, '\n')))
        return "the video is damaged: no frame starts where one should";
    const size_t bytes = frame_bytes(frame->width, frame->height);
    *pixels = allocated(malloc(bytes));
    if (fread(*pixels, 1, bytes, stream) == bytes)
        return NULL;
    free(*pixels);
    *pixels = NULL;
    return ferror(stream) ? strerror(errno) : "the video is truncated";
}

/* ---------------------------------------------------------------- writing */

static uint8_t level_of(float value) { return (uint8_t)(value < 0 ? 0 : value > 255 ? 255 : value + 0.5f); }

/* Each U and V is that of its four pixels' mean. */
static void convert(const uint8_t *rgb, int width, int height, cinfer_yuv yuv, uint8_t *planes) {
    const bool hd = yuv == CINFER_BT709 || yuv == CINFER_BT709_FULL, full = yuv >= CINFER_BT601_FULL;
    const float red = hd ? 0.2126f : 0.299f, blue = hd ? 0.0722f : 0.114f, chroma = full ? 1 : 224.f / 255;
    uint8_t *u = planes + (size_t)width * (size_t)height, *v = u + chroma_bytes(width, height);
    for (int top = 0; top < height; top += 2)
        for (int left = 0; left < width; left += 2) {
            float bluer = 0, redder = 0;
            for (int i = 0; i < 4; i++) {
                const size_t at = (size_t)(top + (i / 2 && top + 1 < height)) * (size_t)width +
                                  (size_t)(left + (i % 2 && left + 1 < width));
                const uint8_t *pixel = rgb + 3 * at;
                const float luma = red * pixel[0] + (1 - red - blue) * pixel[1] + blue * pixel[2];
                planes[at] = level_of(full ? luma : 16 + luma * (219.f / 255));
                bluer += pixel[2] - luma;
                redder += pixel[0] - luma;
            }
            *u++ = level_of(128 + bluer * chroma / (8 * (1 - blue)));
            *v++ = level_of(128 + redder * chroma / (8 * (1 - red)));
        }
}

bool y4m_write(y4m_writer *writer, const uint8_t *rgb, int width, int height) {
    static style used = {"25:1", "0:0"};
    if (!writer->width) {
        used = first_style ? *first_style : used;
        char *header = formatted(Y4M_MAGIC "W%d H%d F%s Ip A%s C420jpeg XCOLORRANGE=%s" Y4M_SIGNATURE, width, height,
                                 used.rate, used.aspect, used.yuv >= CINFER_BT601_FULL ? "FULL" : "LIMITED");
        output_write(&writer->file, header, strlen(header));
        free(header);
        writer->width = width, writer->height = height;
    }
    if (writer->width != width || writer->height != height)
        return false;
    uint8_t *planes = allocated(malloc(frame_bytes(width, height)));
    convert(rgb, width, height, used.yuv, planes);
    output_write(&writer->file, "FRAME\n", strlen("FRAME\n"));
    output_write(&writer->file, planes, frame_bytes(width, height));
    output_flush(&writer->file);
    free(planes);
    return true;
}
