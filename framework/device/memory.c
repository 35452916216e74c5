/* Device memory and page-locked memory. cudaFree and cudaFreeHost wait for all of the device's work, other libraries'
 * streams included, so neither is used where there is another way. */
#include "device/gpu.h"
#include "device/launch.h"

#include <pthread.h>
#include <stdlib.h>

typedef struct pinned {
    struct pinned *next;
    void *memory;
    size_t bytes;
    bool used;
} pinned;

typedef struct pool {
    struct pool *next;
    int device;
    cudaMemPool_t memory; /* NULL on a GPU that has no pools */
    cudaStream_t stream;
} pool;

/* Both lists last as long as the process. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pinned *pinned_blocks;
static pool *pools;

static pool *make_pool(int device) {
    pool *made = calloc(1, sizeof *made);
    if (!made)
        return NULL;
    *made = (pool){pools, device};
    const struct cudaMemPoolProps properties = {.allocType = cudaMemAllocationTypePinned,
                                                .location = {cudaMemLocationTypeDevice, device}};
    if (cudaStreamCreateWithFlags(&made->stream, cudaStreamNonBlocking) ||
        cudaMemPoolCreate(&made->memory, &properties)) {
        cudaGetLastError();
        made->memory = NULL;
    }
    return pools = made;
}

static const pool *current_pool(void) {
    int device = 0;
    cudaGetDevice(&device);
    pthread_mutex_lock(&lock);
    const pool *found = pools;
    while (found && found->device != device)
        found = found->next;
    found = found ? found : make_pool(device);
    pthread_mutex_unlock(&lock);
    return found;
}

cinfer_status ci_gpu_alloc(size_t bytes, void **memory) {
    const pool *from = current_pool();
    *memory = NULL;
    if (!from)
        return ci_no_memory();
    cudaError_t error =
        from->memory ? cudaMallocFromPoolAsync(memory, bytes, from->memory, from->stream) : cudaMalloc(memory, bytes);
    if (error)
        *memory = NULL;
    else if (from->memory)
        error = cudaStreamSynchronize(from->stream);
    const cinfer_status status = ci_cuda_status(error, "allocating GPU memory");
    if (status == CINFER_ERROR_MEMORY)
        ci_error_set("out of GPU memory: %zu MB more are needed", bytes / 1000000 + 1);
    return status;
}

/* A pool gives unused memory back to the system when its stream is waited for. */
void ci_gpu_free(void *memory) {
    const pool *from = memory ? current_pool() : NULL;
    if (from && !from->memory)
        cudaFree(memory);
    else if (from && !cudaFreeAsync(memory, from->stream))
        cudaStreamSynchronize(from->stream);
}

cinfer_status ci_gpu_alloc_pinned(size_t bytes, void **memory) {
    pthread_mutex_lock(&lock);
    pinned *block = pinned_blocks;
    while (block && (block->used || block->bytes < bytes || block->bytes / 4 > bytes))
        block = block->next;
    if (block)
        block->used = true;
    pthread_mutex_unlock(&lock);
    if (!block) {
        CI_TRY(ci_cuda_status(cudaHostAlloc(memory, bytes, cudaHostAllocMapped | cudaHostAllocPortable),
                              "allocating page-locked memory"));
        if (!(block = malloc(sizeof *block))) {
            cudaFreeHost(*memory);
            *memory = NULL;
            return ci_no_memory();
        }
        pthread_mutex_lock(&lock);
        *block = (pinned){pinned_blocks, *memory, bytes, true};
        pinned_blocks = block;
        pthread_mutex_unlock(&lock);
    }
    *memory = block->memory;
    return CINFER_OK;
}

void ci_gpu_free_pinned(void *memory) {
    pthread_mutex_lock(&lock);
    for (pinned *block = pinned_blocks; block; block = block->next)
        block->used &= block->memory != memory;
    pthread_mutex_unlock(&lock);
}
