/* The samples' error handling: print the library's message and stop. */
#pragma once

#include <cinfer.h>

#include <stdio.h>
#include <stdlib.h>

static inline void check(cinfer_status status) {
    if (status != CINFER_OK) {
        fprintf(stderr, "%s\n", cinfer_last_error());
        exit(1);
    }
}
