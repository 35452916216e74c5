#include "idx.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    const int file = memfd_create("idx", 0);
    if (file < 0 || write(file, data, size) != (ssize_t)size)
        abort();
    char path[64];
    snprintf(path, sizeof path, "/proc/self/fd/%d", file);
    idx_array array;
    if (!idx_load(path, &array)) {
        int64_t count = 1;
        for (int axis = 0; axis < array.rank; axis++)
            count *= array.shape[axis];
        volatile uint8_t last = array.data[count - 1];
        (void)last;
    }
    free(array.data);
    close(file);
    return 0;
}
