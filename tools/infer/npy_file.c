#include "npy_file.h"

#include "listing.h"

#include <pthread.h>
#include <stdlib.h>
#include <unistd.h>

enum { PIECE_BYTES = 1 << 16, MOST_SHARED = 256 };

static const char *read_header(npy_file *file, size_t size) {
    npy_array *array = &file->array;
    char start[NPY_MOST_HEADER_BYTES];
    const char *problem =
        size ? read_at(file->descriptor, 0, size < sizeof start ? size : sizeof start, start) : "the file is empty";
    if (problem || (problem = npy_parse(start, size, array)) || !array->fortran_order)
        return problem;
    /* In Fortran's order, each row is strewn over the whole file. */
    const size_t bytes = (size_t)(array->count * array->item_bytes);
    array->data = malloc(bytes);
    return array->data ? read_at(file->descriptor, array->data_at, bytes, (void *)array->data) : "out of host memory";
}

const char *npy_open(const char *path, npy_file *file) {
    *file = (npy_file){0};
    size_t size;
    const char *problem = open_regular(path, &file->descriptor, &size);
    if (!problem && (problem = read_header(file, size)))
        npy_close(file);
    return problem;
}

const char *npy_load(const npy_file *file, int64_t first, int64_t count, void *to) {
    npy_array array = file->array;
    const size_t size = element_bytes(array.read_as);
    if (array.data)
        return npy_read(&array, first, count, to);
    if (npy_is_as_wanted(&array))
        return read_at(file->descriptor, array.data_at + (size_t)first * size, (size_t)count * size, to);
    unsigned char piece[PIECE_BYTES];
    array.data = piece;
    for (int64_t done = 0, most = PIECE_BYTES / array.item_bytes; done < count; done += most) {
        const int64_t some = count - done < most ? count - done : most;
        const char *problem = read_at(file->descriptor, array.data_at + (size_t)((first + done) * array.item_bytes),
                                      (size_t)(some * array.item_bytes), piece);
        if (problem || (problem = npy_read(&array, 0, some, (char *)to + (size_t)done * size)))
            return problem;
    }
    return NULL;
}

void npy_close(npy_file *file) {
    free((void *)file->array.data);
    close(file->descriptor);
}

static pthread_mutex_t shared_lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t one_closed = PTHREAD_COND_INITIALIZER;
static int shared_count;

shared_npy *npy_share(npy_file file) {
    pthread_mutex_lock(&shared_lock);
    while (shared_count == MOST_SHARED)
        pthread_cond_wait(&one_closed, &shared_lock);
    shared_count++;
    pthread_mutex_unlock(&shared_lock);
    shared_npy *shared = allocated(malloc(sizeof *shared));
    *shared = (shared_npy){file, 1};
    return shared;
}

void npy_release(shared_npy *shared) {
    if (!shared || --shared->holders)
        return;
    npy_close(&shared->file);
    free(shared);
    pthread_mutex_lock(&shared_lock);
    shared_count--;
    pthread_cond_signal(&one_closed);
    pthread_mutex_unlock(&shared_lock);
}
