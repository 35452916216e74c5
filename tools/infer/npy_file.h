/* Reading a .npy file piece by piece. It is not mapped, since a mapped file that shrinks kills the process. */
#pragma once

#include "npy.h"

typedef struct {
    npy_array array; /* its `data` is NULL unless it is held whole */
    int descriptor;
} npy_file;

/* These two give NULL, or what is wrong with the file. */
const char *npy_open(const char *path, npy_file *file);
/* As npy_read. Any thread may call it. */
const char *npy_load(const npy_file *file, int64_t first, int64_t count, void *to);
void npy_close(npy_file *file);

/* An open file whose rows several threads read. The last holder closes it. */
typedef struct {
    npy_file file;
    _Atomic int64_t holders;
} shared_npy;

/* Takes over the file, for one holder. It waits while too many are open. */
shared_npy *npy_share(npy_file file);
/* Accepts NULL. */
void npy_release(shared_npy *shared);
