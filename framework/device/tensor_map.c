#include "device/tensor_map.h"

#include "device/driver.h"

#include <cuda_runtime_api.h>

static size_t bytes_of(const ci_map_source *source) { return ci_dtype_size(ci_precision_dtypes[source->precision]); }

static CUtensorMapDataType type_of(const ci_map_source *source) {
    return source->precision == CI_TF32
               ? CU_TENSOR_MAP_DATA_TYPE_TFLOAT32
               : (CUtensorMapDataType)ci_dtypes[ci_precision_dtypes[source->precision]].tensor_map;
}

typedef struct {
    cuuint64_t sizes[4], stride_bytes[3];
} extents;

static extents extents_of(const ci_map_source *source) {
    extents e = {{0}};
    for (int i = 0; i < source->rank; i++) {
        e.sizes[i] = (cuuint64_t)source->sizes[i];
        if (i)
            e.stride_bytes[i - 1] = bytes_of(source) * (cuuint64_t)source->strides[i];
    }
    return e;
}

/* Drivers up to CUDA 13.1 set a bit that lets the engine read past the end of a tensor under 128 KiB. */
static cinfer_status finish(CUtensorMap *map, const ci_map_source *source, CUresult result) {
    if (result != CUDA_SUCCESS)
        return ci_fail(CINFER_ERROR_DEVICE, "the driver refused a tensor map, with error %d", (int)result);
    int driver = 0;
    cudaDriverGetVersion(&driver);
    int64_t span = source->sizes[0];
    for (int i = 1; i < source->rank; i++)
        span += (source->sizes[i] - 1) * source->strides[i];
    if (driver <= 13010 && (int64_t)bytes_of(source) * span < 128 << 10)
        map->opaque[1] &= ~((cuuint64_t)1 << 21);
    return CINFER_OK;
}

cinfer_status ci_map_boxes(CUtensorMap *map, const ci_map_source *source, const int box[4], int swizzle) {
    const extents e = extents_of(source);
    const cuuint32_t steps[] = {1, 1, 1, 1};
    const CUtensorMapSwizzle mode = swizzle == 128  ? CU_TENSOR_MAP_SWIZZLE_128B
                                    : swizzle == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                                    : swizzle == 32 ? CU_TENSOR_MAP_SWIZZLE_32B
                                                    : CU_TENSOR_MAP_SWIZZLE_NONE;
    return finish(
        map, source,
        ci_driver.cuTensorMapEncodeTiled(map, type_of(source), (cuuint32_t)source->rank, (void *)source->data, e.sizes,
                                         e.stride_bytes, (const cuuint32_t *)box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
                                         mode, CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE));
}

cinfer_status ci_map_im2col(CUtensorMap *map, const ci_map_source *source, const int lower[2], const int upper[2],
                            const int stride[2], int pixels) {
    const extents e = extents_of(source);
    const cuuint32_t steps[] = {1, (cuuint32_t)stride[0], (cuuint32_t)stride[1], 1};
    return finish(map, source,
                  ci_driver.cuTensorMapEncodeIm2col(map, type_of(source), 4, (void *)source->data, e.sizes,
                                                    e.stride_bytes, lower, upper, 128 / (cuuint32_t)bytes_of(source),
                                                    (cuuint32_t)pixels, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
                                                    CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                                                    CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE));
}
