/* Devices, streams and events. */
#include "device/gpu.h"

#include "device/driver.h"
#include "device/launch.h"
#include "vendor/vendor.h"

#include <nvtx3/nvToolsExt.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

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

struct ci_driver_functions ci_driver;
static ci_load_failure driver_failure;

static void load_driver(void) {
#define SYMBOL(name) {#name, &ci_driver.name},
    static const ci_symbol symbols[] = {CI_DRIVER_FUNCTIONS(SYMBOL){0}};
    driver_failure = ci_vendor_open("the NVIDIA driver", "libcuda.so.1", symbols);
}

static int attribute(const ci_device *device, enum cudaDeviceAttr name) {
    int value = 0;
    cudaDeviceGetAttribute(&value, name, device->index);
    return value;
}

/* For blocks that each fill a multiprocessor. A part of a GPU may have room for fewer than the usual 8. */
static cinfer_status find_most_cluster(ci_device *device) {
    const cudaLaunchConfig_t config = {{8, 1, 1}, {128, 1, 1}, (size_t)device->shared_bytes};
    CI_TRY(ci_cuda_status(
        cudaFuncSetAttribute(ci_probe_kernel(), cudaFuncAttributeMaxDynamicSharedMemorySize, device->shared_bytes),
        "sizing clusters"));
    return ci_cuda_status(cudaOccupancyMaxPotentialClusterSize(&device->most_cluster, ci_probe_kernel(), &config),
                          "sizing clusters");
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
    const char *limit = getenv("CINFER_SHARED_KB"); /* for trying a smaller GPU's plans */
    if (limit)
        device->shared_bytes = (int)ci_min(device->shared_bytes, 1024 * ci_max(strtol(limit, NULL, 10) % 1024, 64));
    device->multiprocessor_shared_bytes = (int)properties.sharedMemPerMultiprocessor;
    device->memory_bytes = properties.totalGlobalMem;
    device->l2_bytes = (size_t)properties.l2CacheSize;
    /* Clocks are in kilohertz, and memory moves its bus's width twice in each. */
    ci_derive_rates(device, attribute(device, cudaDevAttrClockRate) / 1e3,
                    attribute(device, cudaDevAttrMemoryClockRate) / 1e3 * 2 * properties.memoryBusWidth / 8);
    return device->hopper ? find_most_cluster(device) : CINFER_OK;
}

cinfer_status ci_gpu_open(int index, ci_device *device) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    int count = 0, previous = 0;
    CI_TRY(ci_gpu_count(&count));
    if (index < 0 || index >= count)
        return ci_fail(CINFER_ERROR_DEVICE, "there is no GPU %d: this machine has %d", index, count);
    pthread_once(&once, load_driver);
    if (*driver_failure.text)
        return ci_fail(CINFER_ERROR_DEVICE, "no GPU: %s", driver_failure.text);
    CUcontext context;
    CI_TRY(ci_cuda_status((cudaError_t)ci_driver.cuDevicePrimaryCtxRetain(&context, index), "starting the GPU"));
    *device = (ci_device){.index = index, .most_cluster = 1, .context = context};
    CI_TRY(ci_gpu_enter(device, &previous));
    const cinfer_status status = describe(device);
    ci_gpu_leave(previous);
    return status;
}

/* cudaSetDevice would start the GPU that it goes back to, and lose a context that the caller made itself. In the
 * relaxed mode, allocating and waiting don't break a capture that another thread has begun. */
cinfer_status ci_gpu_enter(const ci_device *device, int *previous) {
    CI_TRY(check_process());
    CI_TRY(ci_cuda_status((cudaError_t)ci_driver.cuCtxPushCurrent_v2(device->context), "entering the GPU's context"));
    enum cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
    cudaThreadExchangeStreamCaptureMode(&mode);
    *previous = (int)mode;
    return CINFER_OK;
}

void ci_gpu_leave(int previous) {
    CUcontext ours;
    cudaThreadExchangeStreamCaptureMode(&(enum cudaStreamCaptureMode){previous});
    ci_driver.cuCtxPopCurrent_v2(&ours);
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

cinfer_status ci_gpu_mark(void **event, void *stream) {
    if (!*event)
        CI_TRY(
            ci_cuda_status(cudaEventCreateWithFlags((cudaEvent_t *)event, cudaEventDisableTiming), "making an event"));
    return ci_cuda_status(cudaEventRecord(*event, stream), "recording an event");
}

cinfer_status ci_gpu_wait_for_mark(void *event) {
    return event ? ci_cuda_status(cudaEventSynchronize(event), "running on the GPU") : CINFER_OK;
}

cinfer_status ci_gpu_follow(void *stream, void *event) {
    return event ? ci_cuda_status(cudaStreamWaitEvent(stream, event, 0), "ordering two streams") : CINFER_OK;
}

void ci_gpu_mark_free(void *event) {
    if (event)
        cudaEventDestroy(event);
}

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
    return ci_hash(CI_HASH_SEED, versions, sizeof versions);
}
