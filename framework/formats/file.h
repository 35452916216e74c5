/* Reading the files of a model. Messages don't name the file: the caller adds that. */
#pragma once

#include "core/base.h"

/* An open file, or memory that stands in for one. */
typedef struct {
    int descriptor; /* -1 for memory */
    const char *memory;
    size_t size;
} ci_source;

/* Refuses all but regular files, which could block or never end. */
cinfer_status ci_source_open(const char *path, ci_source *source);
void ci_source_close(ci_source *source);
/* The range lies within source->size. */
cinfer_status ci_source_read(const ci_source *source, size_t offset, size_t size, void *to);

/* Reads a whole file of at most `limit` bytes into the pool, and ends it with a zero byte. */
cinfer_status ci_text_read(ci_pool *pool, const char *path, size_t limit, char **text, size_t *size);
/* Drops a UTF-8 byte-order mark and a final zero byte. Other zero bytes, as in UTF-16 or binary data, are an error. */
cinfer_status ci_text_trim(const char **text, size_t *size);

/* `name`, taken relative to the folder of the file `neighbour` unless it is absolute. NULL when memory runs out. */
const char *ci_path_beside(ci_pool *pool, const char *neighbour, const char *name);
