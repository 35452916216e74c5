#include "idx.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <zlib.h>

#define MAX_BYTES ((int64_t)1 << 33)
enum { UNSIGNED_BYTE = 8, BEST_DEFLATE_RATIO = 1032, CHUNK_BYTES = 1 << 20 };

static const char truncated[] = "the IDX file is truncated";

static const char *read_problem(gzFile file) {
    int code;
    gzerror(file, &code);
    if (code == Z_ERRNO)
        return strerror(errno);
    return code == Z_OK || code == Z_BUF_ERROR ? truncated : "its gzip data is damaged";
}

static const char *read_header(gzFile file, idx_array *array, int64_t *size) {
    uint8_t word[4];
    if (gzread(file, word, 4) != 4)
        return read_problem(file);
    if (word[0] || word[1] || word[2] < UNSIGNED_BYTE || word[2] > 14)
        return "not an IDX file";
    if (word[2] != UNSIGNED_BYTE)
        return "only IDX files of unsigned bytes are supported";
    array->rank = word[3];
    if (array->rank != 1 && array->rank != 3 && array->rank != 4)
        return "an IDX file must have rank 1 for labels, or 3 or 4 for images";
    *size = 1;
    for (int axis = 0; axis < array->rank; axis++) {
        if (gzread(file, word, 4) != 4)
            return read_problem(file);
        array->shape[axis] = (int64_t)word[0] << 24 | word[1] << 16 | word[2] << 8 | word[3];
        if (!array->shape[axis])
            return "it has no elements";
        if (array->shape[axis] > INT32_MAX || array->shape[axis] > MAX_BYTES / *size)
            return "its shape is past the limit of 8 GiB, or of 2^31 on an axis";
        *size *= array->shape[axis];
    }
    return NULL;
}

/* Memory grows with the data that arrives, and not with what the header claims. */
static const char *read_array(gzFile file, int64_t file_bytes, idx_array *array) {
    int64_t size = 0;
    const char *problem = read_header(file, array, &size);
    if (problem)
        return problem;
    if (size / (gzdirect(file) ? 1 : BEST_DEFLATE_RATIO) > file_bytes)
        return truncated;
    for (int64_t done = 0, room = 0; done < size;) {
        const int chunk = size - done < CHUNK_BYTES ? (int)(size - done) : CHUNK_BYTES;
        if (done + chunk > room) {
            room = 2 * (done + chunk) < size ? 2 * (done + chunk) : size;
            uint8_t *grown = realloc(array->data, (size_t)room);
            if (!grown)
                return "out of host memory";
            array->data = grown;
        }
        if (gzread(file, array->data + done, (unsigned)chunk) != chunk)
            return read_problem(file);
        done += chunk;
    }
    /* Reading on makes zlib check its sum. */
    int code;
    if (gzgetc(file) >= 0)
        return "it holds more data than its header says";
    gzerror(file, &code);
    return code == Z_OK ? NULL : read_problem(file);
}

const char *idx_load(const char *path, idx_array *array) {
    *array = (idx_array){0};
    struct stat facts;
    if (stat(path, &facts))
        return strerror(errno);
    if (!S_ISREG(facts.st_mode))
        return "not a regular file";
    gzFile file = gzopen(path, "rbe");
    if (!file)
        return strerror(errno);
    const char *problem = read_array(file, facts.st_size, array);
    gzclose(file);
    if (problem) {
        free(array->data);
        array->data = NULL;
    }
    return problem;
}
