/* YUV4MPEG2, the raw video that FFmpeg and its like pass through pipes. */
#pragma once

#include "output_file.h"

#include <cinfer.h>
#include <stdbool.h>

#define Y4M_MAGIC "YUV4MPEG2 "
#define Y4M_SIGNATURE " XSOFTWARE=cinfer\n" /* ends the header of a drawn video */
enum { Y4M_LINE_BYTES = 1024 };

/* These two give NULL, or what is wrong with the stream. */

/* Reads its first line into all of `frame` but the pixels. */
const char *y4m_start(const char *header, bool bt709, cinfer_frame *frame);
/* The next frame's pixels, from malloc; NULL at the end and after a problem. */
const char *y4m_read(FILE *stream, const cinfer_frame *frame, void **pixels);

typedef struct {
    output_file file;
    int width, height; /* 0 until the first frame */
} y4m_writer;

/* Adds a frame of RGB rows, with the rate and colours of the first video that was read. False if its size is new. */
bool y4m_write(y4m_writer *writer, const uint8_t *rgb, int width, int height);
