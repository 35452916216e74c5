#include "formats/safetensors.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    ci_pool pool = {0};
    ci_weight *weights;
    int count;
    if (ci_safetensors_read(&pool, &(ci_source){-1, (const char *)data, size}, "1", &weights, &count) == CINFER_OK)
        for (int i = 0; i < count; i++)
            for (int64_t at = 0; weights[i].data && at < ci_shape_count(&weights[i].shape); at++)
                ci_weight_at(&weights[i], at);
    ci_pool_free(&pool);
    return 0;
}
