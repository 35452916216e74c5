/* Errors, memory and small arithmetic that every part of the library uses. */
#pragma once

#include "cinfer.h"

#include <stdbool.h>

#ifdef __cplusplus
#define CI_C_BEGIN extern "C" {
#define CI_C_END }
#else
#define CI_C_BEGIN
#define CI_C_END
#endif

/* A function that both host code and kernels call. */
#ifdef __CUDACC__
#define CI_INLINE static inline __host__ __device__
#else
#define CI_INLINE static inline
#endif

#define CI_PRINTF(format_at) __attribute__((format(printf, format_at, format_at + 1)))
#define CI_COUNT(array) ((int)(sizeof(array) / sizeof((array)[0])))

#define CI_TRY(call)                                                                                                   \
    do {                                                                                                               \
        const cinfer_status tried = (call);                                                                            \
        if (tried != CINFER_OK)                                                                                        \
            return tried;                                                                                              \
    } while (0)

/* Sets this thread's message and gives `status`. */
#define ci_fail(status, ...) (ci_error_set(__VA_ARGS__), (status))
#define ci_no_memory() ci_fail(CINFER_ERROR_MEMORY, "out of host memory")

CI_C_BEGIN

void ci_error_set(const char *format, ...) CI_PRINTF(1);
/* Puts "<text>: " before this thread's message. */
void ci_error_prefix(const char *format, ...) CI_PRINTF(1);

/* Allocations that are freed together. A zeroed pool is empty. */
typedef struct ci_pool {
    struct ci_pool_block *last;
} ci_pool;

/* Zeroed and aligned to 128 bytes; NULL when memory runs out. */
void *ci_pool_alloc(ci_pool *pool, size_t count, size_t size);
char *ci_pool_strdup(ci_pool *pool, const char *text);
void ci_pool_free(ci_pool *pool);

#define CI_HASH_SEED 0xcbf29ce484222325u
uint64_t ci_hash(uint64_t hash, const void *bytes, size_t size);

CI_C_END

CI_INLINE int64_t ci_min(int64_t a, int64_t b) { return a < b ? a : b; }
CI_INLINE int64_t ci_max(int64_t a, int64_t b) { return a > b ? a : b; }
CI_INLINE int64_t ci_ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
CI_INLINE int64_t ci_round_up(int64_t a, int64_t multiple) { return ci_ceil_div(a, multiple) * multiple; }
