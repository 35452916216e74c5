/* Devices, memory and streams. */
#include "device/gpu.h"

#include "device/launch.h"
#include "vendor/vendor.h"

#include <nvtx3/nvToolsExt.h>
#include <pthread.h>
#include <stdio.h>

static bool forked; /* from a process that had started CUDA, which no child can use */

static void note_fork(void) { forked = true; }

static void watch_for_fork(void) { pthread_atfork(NULL, NULL, note_fork); }

static cinfer_status check_process(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, watch_for_fork);
    return forked ? ci_fail(CINFER_ERROR_DEVICE, "no GPU: CUDA can't be used after fork; start a new process instead")
                  : CINFER_OK;
}

cinfer_status ci_cuda_status(cudaError_t error, const char *doing) {
    if (error == cudaSuccess)
        return CINFER_OK;
    cudaGetLastError(); /* so that a later call isn't blamed for it */
    return ci_fail(error == cudaErrorMemoryAllocation ? CINFER_ERROR_MEMORY : CINFER_ERROR_DEVICE, "%s: %s", doing,
                   cudaGetErrorString(error));
}

cinfer_status ci_gpu_count(int *count) {
    CI_TRY(check_process());
    int driver = 0;
    if (cudaDriverGetVersion(&driver) == cudaSuccess && !driver)
        return ci_fail(CINFER_ERROR_DEVICE, "no GPU: no NVIDIA driver is installed");
    return ci_cuda_status(cudaGetDeviceCount(count), "no GPU");
}

static cinfer_status describe(ci_device *device) {
    struct cudaDeviceProp properties;
    struct cudaFuncAttributes code;
    CI_TRY(ci_cuda_status(cudaGetDeviceProperties(&properties, device->index), "no GPU"));
    CI_TRY(ci_cuda_status(cudaFuncGetAttributes(&code, ci_probe_kernel()), "no GPU that this build can use"));
    snprintf(device->name, sizeof device->name, "%s", properties.name);
    device->capability = 10 * properties.major + properties.minor;
    device->arch = code.ptxVersion;
#ifdef CI_WITH_HOPPER
    device->hopper = device->capability == 90 && device->arch == 90;
#endif
    device->multiprocessors = properties.multiProcessorCount;
    device->shared_bytes = (int)properties.sharedMemPerBlockOptin;
    device->memory_bytes = properties.totalGlobalMem;
    return CINFER_OK;
}

cinfer_status ci_gpu_open(int index, ci_device *device) {
    int count = 0, previous = 0;
    CI_TRY(ci_gpu_count(&count));
    if (index < 0 || index >= count)
        return ci_fail(CINFER_ERROR_DEVICE, "there is no GPU %d: this machine has %d", index, count);
    *device = (ci_device){.index = index};
    CI_TRY(ci_gpu_enter(device, &previous));
    const cinfer_status status = describe(device);
    ci_gpu_leave(device, previous);
    return status;
}

cinfer_status ci_gpu_enter(const ci_device *device, int *previous) {
    CI_TRY(check_process());
    CI_TRY(ci_cuda_status(cudaGetDevice(previous), "finding the current GPU"));
    return ci_cuda_status(cudaSetDevice(device->index), "starting the GPU");
}

void ci_gpu_leave(const ci_device *device, int previous) {
    if (previous != device->index)
        cudaSetDevice(previous);
}

cinfer_status ci_gpu_alloc(size_t bytes, void **memory) {
    const cinfer_status status = ci_cuda_status(cudaMalloc(memory, bytes), "allocating GPU memory");
    if (status)
        *memory = NULL;
    if (status == CINFER_ERROR_MEMORY)
        ci_error_set("out of GPU memory: %zu MB more are needed", bytes / 1000000 + 1);
    return status;
}

void ci_gpu_free(void *memory) {
    if (memory)
        cudaFree(memory);
}

cinfer_status ci_gpu_alloc_pinned(size_t bytes, void **memory) {
    return ci_cuda_status(cudaHostAlloc(memory, bytes, cudaHostAllocMapped), "allocating page-locked memory");
}

void ci_gpu_free_pinned(void *memory) {
    if (memory)
        cudaFreeHost(memory);
}

bool ci_gpu_reaches(const ci_device *device, const void *memory) {
    struct cudaPointerAttributes where;
    return !ci_cuda_status(cudaPointerGetAttributes(&where, memory), "locating a pointer") &&
           where.type != cudaMemoryTypeUnregistered &&
           (where.type != cudaMemoryTypeDevice || where.device == device->index);
}

cinfer_status ci_gpu_copy(void *to, const void *from, size_t bytes, void *stream) {
    return ci_cuda_status(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream), "copying to or from the GPU");
}

cinfer_status ci_gpu_fill(void *memory, int byte, size_t bytes, void *stream) {
    return ci_cuda_status(cudaMemsetAsync(memory, byte, bytes, stream), "filling GPU memory");
}

cinfer_status ci_gpu_stream_create(bool ordered, void **stream) {
    cudaStream_t made = NULL;
    const cudaError_t error = cudaStreamCreateWithFlags(&made, ordered ? cudaStreamDefault : cudaStreamNonBlocking);
    *stream = made;
    return ci_cuda_status(error, "making a CUDA stream");
}

void ci_gpu_stream_free(void *stream) {
    if (stream)
        cudaStreamDestroy(stream);
}

cinfer_status ci_gpu_wait(void *stream) { return ci_cuda_status(cudaStreamSynchronize(stream), "running on the GPU"); }

static cinfer_status time_run(cudaEvent_t start, cudaEvent_t stop, void *stream, ci_work enqueue, void *argument,
                              float *milliseconds) {
    CI_TRY(ci_cuda_status(cudaEventRecord(start, stream), "timing"));
    CI_TRY(enqueue(argument));
    CI_TRY(ci_cuda_status(cudaEventRecord(stop, stream), "timing"));
    CI_TRY(ci_gpu_wait(stream));
    return ci_cuda_status(cudaEventElapsedTime(milliseconds, start, stop), "timing");
}

cinfer_status ci_gpu_time(void *stream, ci_work enqueue, void *argument, int runs, float *milliseconds) {
    cudaEvent_t events[2] = {NULL, NULL};
    cinfer_status status = CINFER_OK;
    for (int i = 0; !status && i < 2; i++)
        status = ci_cuda_status(cudaEventCreate(&events[i]), "timing");
    for (int i = 0; !status && i < runs; i++)
        status = time_run(events[0], events[1], stream, enqueue, argument, &milliseconds[i]);
    for (int i = 0; i < 2 && events[i]; i++)
        cudaEventDestroy(events[i]);
    return status;
}

void ci_gpu_range_begin(const char *name) { nvtxRangePushA(name); }

void ci_gpu_range_end(void) { nvtxRangePop(); }

uint64_t ci_gpu_versions(void) {
    int versions[2] = {0, CUDART_VERSION};
    cudaDriverGetVersion(&versions[0]);
    return ci_hash(ci_vendor_versions(), versions, sizeof versions);
}
