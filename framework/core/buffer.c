#include "core/buffer.h"

#include "device/gpu.h"

#include <stdlib.h>
#include <unistd.h>

void ci_buffer_free(const ci_device *device, ci_buffer *buffer) {
    (device->index < 0 ? free : ci_gpu_free)(buffer->data);
    *buffer = (ci_buffer){0};
}

cinfer_status ci_buffer_reserve(const ci_device *device, ci_buffer *buffer, size_t bytes) {
    if (bytes <= buffer->bytes)
        return CINFER_OK;
    ci_buffer_free(device, buffer);
    /* The system may promise more than it has, and kill the process that uses it. */
    const size_t installed = (size_t)sysconf(_SC_PHYS_PAGES) * (size_t)sysconf(_SC_PAGESIZE);
    if (device->index >= 0)
        CI_TRY(ci_gpu_alloc(bytes, &buffer->data));
    else if (bytes > installed || !(buffer->data = aligned_alloc(256, (bytes / 256 + 1) * 256)))
        return ci_fail(CINFER_ERROR_MEMORY, "out of host memory: %zu MB are needed", bytes / 1000000);
    buffer->bytes = bytes;
    return CINFER_OK;
}
