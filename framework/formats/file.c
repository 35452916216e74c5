#include "formats/file.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static cinfer_status fail_to_read(void) { return ci_fail(CINFER_ERROR_FILE, "%s", strerror(errno)); }

static cinfer_status measure(ci_source *source) {
    struct stat facts;
    if (fstat(source->descriptor, &facts))
        return fail_to_read();
    if (!S_ISREG(facts.st_mode))
        return ci_fail(CINFER_ERROR_FILE, "it is %s, not a file",
                       S_ISDIR(facts.st_mode) ? "a folder" : "a pipe or a device");
    source->size = (size_t)facts.st_size;
    return CINFER_OK;
}

cinfer_status ci_source_open(const char *path, ci_source *source) {
    *source = (ci_source){.descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK)};
    if (source->descriptor < 0)
        return fail_to_read();
    const cinfer_status status = measure(source);
    if (status != CINFER_OK)
        ci_source_close(source);
    return status;
}

void ci_source_close(ci_source *source) { close(source->descriptor); }

cinfer_status ci_source_read(const ci_source *source, size_t offset, size_t size, void *to) {
    if (source->memory) {
        memcpy(to, source->memory + offset, size);
        return CINFER_OK;
    }
    for (size_t done = 0; done < size;) {
        const ssize_t got = pread(source->descriptor, (char *)to + done, size - done, (off_t)(offset + done));
        if (got > 0)
            done += (size_t)got;
        else if (got == 0)
            return ci_fail(CINFER_ERROR_FILE, "it shrank while it was read");
        else if (errno != EINTR)
            return fail_to_read();
    }
    return CINFER_OK;
}

static cinfer_status read_text(ci_pool *pool, const ci_source *source, size_t limit, char **text) {
    if (source->size > limit)
        return ci_fail(CINFER_ERROR_FORMAT, "it must be text of at most %zu MiB, but has %zu bytes", limit >> 20,
                       source->size);
    *text = ci_pool_alloc(pool, source->size + 1, 1);
    return *text ? ci_source_read(source, 0, source->size, *text) : ci_no_memory();
}

cinfer_status ci_text_read(ci_pool *pool, const char *path, size_t limit, char **text, size_t *size) {
    ci_source source;
    CI_TRY(ci_source_open(path, &source));
    *size = source.size;
    const cinfer_status status = read_text(pool, &source, limit, text);
    ci_source_close(&source);
    return status;
}

cinfer_status ci_text_trim(const char **text, size_t *size) {
    if (*size >= 3 && !memcmp(*text, "\xef\xbb\xbf", 3)) {
        *text += 3;
        *size -= 3;
    }
    if (*size && !(*text)[*size - 1])
        --*size;
    if (memchr(*text, 0, *size))
        return ci_fail(CINFER_ERROR_FORMAT, "it holds UTF-16 or binary data, but must be UTF-8 text");
    return CINFER_OK;
}

const char *ci_path_beside(ci_pool *pool, const char *neighbour, const char *name) {
    const char *slash = strrchr(neighbour, '/');
    const int folder = slash && *name != '/' ? (int)(slash + 1 - neighbour) : 0;
    const size_t size = (size_t)folder + strlen(name) + 1;
    char *path = ci_pool_alloc(pool, size, 1);
    if (path)
        snprintf(path, size, "%.*s%s", folder, neighbour, name);
    return path;
}
