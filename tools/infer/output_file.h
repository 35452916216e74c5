/* Files that take an earlier one's place only once they are whole. A failure ends the command. */
#pragma once

#include <stdio.h>

typedef struct {
    const char *name; /* as the user gave it */
    char *path;
    FILE *stream;
    int slot; /* among the unfinished files; -1 for a device, which is written directly */
} output_file;

output_file output_open(const char *name);
void output_write(const output_file *file, const void *bytes, size_t size);
void output_flush(const output_file *file);
void output_rewind(const output_file *file);
/* Two steps, so that several files can all be safe on the disk before any replaces another. */
void output_close(const output_file *file);
void output_commit(const output_file *file);

/* Safe in a signal handler. */
void remove_unfinished_files(void);
