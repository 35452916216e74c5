/* IDX files of bytes, as MNIST comes in, gzipped or not. This depends on nothing else in the command. */
#pragma once

#include <stdint.h>

typedef struct {
    int rank; /* 1 for labels; 3, or 4 with colours last, for images */
    int64_t shape[4];
    uint8_t *data; /* from malloc; NULL after a failure */
} idx_array;

/* Gives NULL, or what is wrong with the file. */
const char *idx_load(const char *path, idx_array *array);
