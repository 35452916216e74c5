#include "output_file.h"

#include "console.h"

#include <errno.h>
#include <fcntl.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

/* One each for --save, --save-input and --draw. */
static _Atomic(char *) unfinished[3];

static _Noreturn void fail(const output_file *file) { die(EXIT_FAILED, "%s: %s", file->name, strerror(errno)); }

/* Creates a hidden file beside the final one, with the permissions that that has or would get. */
static int create_beside(output_file *file, const struct stat *earlier) {
    const char *slash = strrchr(file->path, '/');
    char *temporary = formatted("%.*s.infer-XXXXXX", slash ? (int)(slash - file->path) + 1 : 0, file->path);
    const int descriptor = mkostemp(temporary, O_CLOEXEC);
    if (descriptor < 0)
        fail(file);
    for (file->slot = 0; unfinished[file->slot];)
        file->slot++;
    unfinished[file->slot] = temporary;
    const mode_t mask = umask(022);
    umask(mask);
    fchmod(descriptor, earlier ? earlier->st_mode & 0777 : 0666 & ~mask);
    return descriptor;
}

output_file output_open(const char *name) {
    output_file file = {name, realpath(name, NULL), .slot = -1};
    if (!file.path)
        file.path = formatted("%s", name);
    struct stat earlier;
    const bool exists = stat(name, &earlier) == 0;
    if (exists ? access(name, W_OK) != 0 : errno != ENOENT)
        fail(&file);
    if (exists && !S_ISREG(earlier.st_mode))
        file.stream = fopen(name, "wbe");
    else
        file.stream = fdopen(create_beside(&file, exists ? &earlier : NULL), "wb");
    if (!file.stream)
        fail(&file);
    return file;
}

void output_write(const output_file *file, const void *bytes, size_t size) {
    if (fwrite(bytes, 1, size, file->stream) != size)
        fail(file);
}

void output_flush(const output_file *file) {
    if (fflush(file->stream))
        fail(file);
}

void output_rewind(const output_file *file) {
    if (fseek(file->stream, 0, SEEK_SET))
        fail(file);
}

void output_close(const output_file *file) {
    if (fflush(file->stream) || (file->slot >= 0 && fsync(fileno(file->stream))) || fclose(file->stream))
        fail(file);
}

void output_commit(const output_file *file) {
    if (file->slot >= 0) {
        if (rename(unfinished[file->slot], file->path))
            fail(file);
        free(atomic_exchange(&unfinished[file->slot], NULL));
    }
    free(file->path);
}

void remove_unfinished_files(void) {
    for (size_t i = 0; i < sizeof unfinished / sizeof *unfinished; i++) {
        const char *path = unfinished[i];
        if (path)
            unlink(path);
    }
}
