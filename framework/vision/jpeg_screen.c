#include "vision/jpeg_screen.h"

enum {
    SOF0 = 0xC0,
    DHT = 0xC4,
    SOS = 0xDA,
    DQT = 0xDB,
    DRI = 0xDD,
    APP0 = 0xE0,
    APP14 = 0xEE,
    APP15 = 0xEF,
    COM = 0xFE
};

/* libjpeg upsamples the narrowest images by another rule, and a small one is not worth the trip. */
enum { LEAST_SIDE = 32, MOST_SIDE = 16384 };

static int byte_at(ci_bytes segment, int at) { return (int)ci_bytes_number(segment, (size_t)at, 1, true); }

static bool has_wide_steps(ci_bytes tables) {
    enum { TABLE_BYTES = 65 };
    for (int at = 2; (size_t)at < tables.size; at += TABLE_BYTES)
        if (byte_at(tables, at) >> 4)
            return true;
    return false;
}

void ci_jpeg_screen_add(ci_jpeg_screen *screen, int marker, ci_bytes segment) {
    enum { ADOBE_TRANSFORM = 13, YCBCR = 1 };
    screen->is_unusual |= screen->scan.data != NULL; /* only the end may follow the scan */
    if (marker == SOF0 && !screen->frame.data)
        screen->frame = segment;
    else if (marker == SOS && screen->frame.data)
        screen->scan = segment;
    else if (marker == DHT)
        screen->has_codes = true;
    else if (marker == DQT)
        screen->is_unusual |= has_wide_steps(segment);
    else if (marker == APP14 && CI_BYTES_HAVE(segment, 2, "Adobe"))
        screen->is_transformed_otherwise |= byte_at(segment, ADOBE_TRANSFORM) != YCBCR;
    else
        screen->is_unusual |= marker != DRI && marker != COM && (marker < APP0 || marker > APP15);
}

static bool has_usual_size(ci_bytes frame) {
    const int height = (int)ci_bytes_number(frame, 3, 2, true), width = (int)ci_bytes_number(frame, 5, 2, true);
    return ci_min(height, width) >= LEAST_SIDE && ci_max(height, width) <= MOST_SIDE;
}

/* Does the scan hold every coefficient of the frame's components, in their order? */
static bool is_whole(ci_bytes scan, ci_bytes frame, int components) {
    for (int c = 0; c < components; c++)
        if (byte_at(scan, 3 + 2 * c) != byte_at(frame, 8 + 3 * c))
            return false;
    return byte_at(scan, 2) == components && ci_bytes_have(scan, 3 + 2 * (size_t)components, "\0\x3F\0", 3);
}

ci_plain_jpeg ci_jpeg_screen_end(const ci_jpeg_screen *screen, ci_bytes file) {
    const ci_bytes frame = screen->frame;
    const int bits = byte_at(frame, 2), components = byte_at(frame, 7);
    const int luma = byte_at(frame, 9); /* its blocks across and down in a unit, a hexadecimal digit each */
    const bool is_gray = components == 1 && luma == 0x11;
    const bool is_ycbcr = components == 3 && !screen->is_transformed_otherwise && byte_at(frame, 8) != 'R' &&
                          (luma == 0x11 || luma == 0x21 || luma == 0x12 || luma == 0x22) &&
                          byte_at(frame, 12) == 0x11 && byte_at(frame, 15) == 0x11;
    if (screen->is_unusual || !screen->has_codes || bits != 8 || !(is_gray || is_ycbcr) || !has_usual_size(frame) ||
        !is_whole(screen->scan, frame, components))
        return (ci_plain_jpeg){0};
    return (ci_plain_jpeg){file, {luma % 16 - 1, luma / 16 - 1}};
}
