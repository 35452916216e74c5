/* Writing PNG files, each with a note that cinfer wrote it. */
#pragma once

#include "output_file.h"

#include <stdbool.h>
#include <stdint.h>

typedef struct {
    uint8_t *samples; /* rows without gaps; of two bytes, the high one is first */
    int width, height;
    int channels;   /* 1, 3 or 4 */
    int bits;       /* 8 or 16 */
    char range[48]; /* unless empty, the text of a "Range" note */
} png_image;

/* Keeps the value's low bits. */
void png_set_sample(const png_image *image, size_t index, unsigned value);
void png_write(const output_file *file, const png_image *image);
/* Are these the first bytes of a file from png_write? */
bool png_is_signed(const char *start, size_t size);
