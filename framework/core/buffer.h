/* Memory on a device that only grows. */
#pragma once

#include "core/context.h"

CI_C_BEGIN

typedef struct {
    void *data;
    size_t bytes;
} ci_buffer;

/* Makes room for `bytes`. Growing loses the contents, so no work may be using them; on failure the buffer is empty. */
cinfer_status ci_buffer_reserve(const ci_device *device, ci_buffer *buffer, size_t bytes);
void ci_buffer_free(const ci_device *device, ci_buffer *buffer);

CI_C_END
