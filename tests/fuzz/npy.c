#include "npy.h"

#include <stdlib.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    npy_array array;
    if (npy_parse(data, size, &array))
        return 0;
    array.data = data + array.data_at;
    int64_t *values = malloc((size_t)array.count * sizeof *values);
    npy_read(&array, 0, array.count, values);
    array.read_as = CINFER_INT64;
    npy_read(&array, 0, array.count, values);
    free(values);
    return 0;
}
