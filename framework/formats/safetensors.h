/* Safetensors: an 8-byte length, a JSON header of that length, then the tensors' data. */
#pragma once

#include "core/model.h"
#include "formats/file.h"

/* Copies every tensor into the pool, once the whole header has been checked. If `export_id` is not NULL, it refuses a
 * file that the exporter marked with another. */
cinfer_status ci_safetensors_read(ci_pool *pool, const ci_source *source, const char *export_id, ci_weight **weights,
                                  int *count);
