/* NumPy's .npy files. Parsing depends on nothing else in the command. */
#pragma once

#include <cinfer.h>
#include <stdbool.h>

#define NPY_MAGIC "\x93NUMPY"

typedef struct {
    size_t data_at;            /* in the file */
    const unsigned char *data; /* for the caller to set */
    char kind;                 /* 'f', 'i', 'u' or 'b' */
    int item_bytes;
    bool big_endian, fortran_order;
    cinfer_dtype read_as; /* for the caller to set: float32, or a type of integers */
    int rank;
    int64_t shape[CINFER_MAX_RANK], count;
} npy_array;

enum { NPY_MOST_HEADER_BYTES = 12 + 10000 }; /* NumPy's own limit */

/* Gives NULL, or what is wrong with a file of `size` bytes. It reads at most the first NPY_MOST_HEADER_BYTES. */
const char *npy_parse(const void *bytes, size_t size, npy_array *array);
int64_t elements_of(const int64_t *shape, int rank);
/* Converts `count` elements, in row-major order, from number `first` on. Gives NULL, or why one can't be. */
const char *npy_read(const npy_array *array, int64_t first, int64_t count, void *to);
/* Is that conversion a plain copy? */
bool npy_is_as_wanted(const npy_array *array);
size_t element_bytes(cinfer_dtype dtype);

/* Headers that we write have one size, so that the row count can be filled in last. */
enum { NPY_HEADER_BYTES = 256 };
void npy_header(cinfer_dtype dtype, const int64_t *shape, int rank, char header[NPY_HEADER_BYTES]);
