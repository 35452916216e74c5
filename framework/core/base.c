#include "core/base.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MESSAGE_BYTES = 2048, POOL_ALIGNMENT = 128 };

static _Thread_local char message[MESSAGE_BYTES];

const char *cinfer_last_error(void) { return message; }

const char *cinfer_version(void) { return CI_VERSION; }

/* The text is made aside, so that an argument may be the current message. */
static void rewrite_message(bool keep, const char *format, va_list arguments) {
    char text[MESSAGE_BYTES];
    const int length = vsnprintf(text, sizeof text, format, arguments);
    if (keep && length >= 0 && length < MESSAGE_BYTES - 3)
        snprintf(text + length, sizeof text - (size_t)length, ": %.*s", MESSAGE_BYTES - 3 - length, message);
    memcpy(message, text, sizeof message);
}

void ci_error_set(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    rewrite_message(false, format, arguments);
    va_end(arguments);
}

void ci_error_prefix(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    rewrite_message(true, format, arguments);
    va_end(arguments);
}

struct ci_pool_block {
    struct ci_pool_block *previous;
};

void *ci_pool_alloc(ci_pool *pool, size_t count, size_t size) {
    size_t bytes;
    if (__builtin_mul_overflow(count, size, &bytes) || bytes > SIZE_MAX / 2)
        return NULL;
    struct ci_pool_block *block = calloc(1, sizeof *block + POOL_ALIGNMENT + bytes);
    if (!block)
        return NULL;
    block->previous = pool->last;
    pool->last = block;
    char *start = (char *)(block + 1);
    return start + -(uintptr_t)start % POOL_ALIGNMENT;
}

char *ci_pool_strdup(ci_pool *pool, const char *text) {
    const size_t size = strlen(text) + 1;
    char *copy = ci_pool_alloc(pool, size, 1);
    return copy ? memcpy(copy, text, size) : NULL;
}

void ci_pool_free(ci_pool *pool) {
    while (pool->last) {
        struct ci_pool_block *block = pool->last;
        pool->last = block->previous;
        free(block);
    }
}

/* FNV-1a. */
uint64_t ci_hash(uint64_t hash, const void *bytes, size_t size) {
    for (size_t i = 0; i < size; i++)
        hash = (hash ^ ((const unsigned char *)bytes)[i]) * 0x100000001b3u;
    return hash;
}
