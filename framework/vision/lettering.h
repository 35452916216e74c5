/* A small font for captions: ASCII, and the Latin letters with their accents. */
#pragma once

#include "core/base.h"

enum { CI_LINE_HEIGHT = 11, CI_LINE_WIDTH = 512 };

/* A zeroed one is blank. */
typedef struct {
    bool ink[CI_LINE_HEIGHT][CI_LINE_WIDTH];
    int width;
} ci_line;

/* Appends at most that many characters of UTF-8 text, as far as they fit. One that the font lacks becomes "?". */
void ci_line_write(ci_line *line, const char *text, int most);
/* Does the font have most of the text? */
bool ci_is_legible(const char *text);
