/* Launching kernels, and capturing, replaying and updating CUDA graphs of them. */
#include "device/gpu.h"
#include "device/launch.h"

#include <stdlib.h>

/* The form that reports edges. */
#if CUDART_VERSION >= 13000
#define get_capture_info cudaStreamGetCaptureInfo
#else
#define get_capture_info cudaStreamGetCaptureInfo_v3
#endif

enum { DEFAULT_SHARED_LIMIT = 48 * 1024 };

struct ci_gpu_graph {
    cudaGraph_t recorded; /* owns the nodes that steps name in updates */
    cudaGraphExec_t executable;
};

static _Thread_local bool capturing;

static cinfer_status record(cudaStream_t stream, ci_work enqueue, void *argument, cudaGraph_t *graph) {
    CI_TRY(ci_cuda_status(cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed), "capturing a CUDA graph"));
    capturing = true;
    const cinfer_status status = enqueue(argument);
    capturing = false;
    const cudaError_t error = cudaStreamEndCapture(stream, graph);
    return status ? status : ci_cuda_status(error, "capturing a CUDA graph");
}

cinfer_status ci_gpu_capture(ci_context *context, ci_work enqueue, void *argument, ci_gpu_graph **graph) {
    ci_gpu_graph *made = calloc(1, sizeof *made);
    if (!made)
        return ci_no_memory();
    void *usual = context->stream;
    cinfer_status status = ci_gpu_stream_create(false, &context->stream);
    if (!status) {
        status = record(context->stream, enqueue, argument, &made->recorded);
        ci_gpu_stream_free(context->stream);
    }
    context->stream = usual;
    if (!status)
        status = ci_cuda_status(cudaGraphInstantiate(&made->executable, made->recorded, 0), "making a CUDA graph");
    if (!status)
        status = ci_cuda_status(cudaGraphUpload(made->executable, usual), "uploading a CUDA graph");
    if (status)
        ci_gpu_graph_free(made);
    *graph = status ? NULL : made;
    return status;
}

cinfer_status ci_gpu_replay(const ci_gpu_graph *graph, void *stream) {
    return ci_cuda_status(cudaGraphLaunch(graph->executable, stream), "launching a CUDA graph");
}

cinfer_status ci_gpu_update(const ci_gpu_graph *graph, ci_step *step) {
    step->graph_to_update = graph->executable;
    step->updated = false;
    const cinfer_status status = step->impl->run(step);
    step->graph_to_update = NULL;
    return status;
}

void ci_gpu_graph_free(ci_gpu_graph *graph) {
    if (graph && graph->executable)
        cudaGraphExecDestroy(graph->executable);
    if (graph && graph->recorded)
        cudaGraphDestroy(graph->recorded);
    free(graph);
}

bool ci_gpu_is_capturing(void *stream) {
    enum cudaStreamCaptureStatus state;
    return cudaStreamIsCapturing(stream, &state) == cudaSuccess && state != cudaStreamCaptureStatusNone;
}

/* Always to the most, since threads share the kernel's attribute. */
static cinfer_status allow_shared_memory(const ci_device *device, const void *kernel) {
    struct cudaFuncAttributes code;
    CI_TRY(ci_cuda_status(cudaFuncGetAttributes(&code, kernel), "loading a kernel"));
    return ci_cuda_status(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                               device->shared_bytes - (int)code.sharedSizeBytes),
                          "giving a kernel shared memory");
}

/* Asks for the most shared memory and the least cache, or for the driver's choice, and returns the number of attributes
 * written. Before CUDA 12.6, in the toolkit or the driver, this hint belongs to the kernel and not to one launch. */
static unsigned prefer_shared_memory(const void *kernel, bool most, cudaLaunchAttribute *attribute) {
#if CUDART_VERSION >= 12060
    int driver = 0;
    if (cudaDriverGetVersion(&driver) == cudaSuccess && driver >= 12060) {
        *attribute = (cudaLaunchAttribute){.id = cudaLaunchAttributePreferredSharedMemoryCarveout,
                                           .val.sharedMemCarveout = cudaSharedmemCarveoutMaxShared};
        return most;
    }
#endif
    (void)attribute;
    cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                         most ? cudaSharedmemCarveoutMaxShared : cudaSharedmemCarveoutDefault);
    return 0;
}

static cinfer_status note_graph_node(ci_step *step) {
    enum cudaStreamCaptureStatus state;
    const cudaGraphNode_t *nodes;
    const cudaGraphEdgeData *edges;
    size_t count;
    CI_TRY(ci_cuda_status(get_capture_info(step->context->stream, &state, NULL, NULL, &nodes, &edges, &count),
                          "capturing a CUDA graph"));
    step->graph_node = nodes[0];
    return CINFER_OK;
}

cinfer_status ci_launch(ci_step *step, const void *kernel, ci_launch_shape shape, const void *params) {
    const ci_device *device = &step->context->device;
    const dim3 block = {(unsigned)shape.threads, 1, 1};
    void *arguments[] = {(void *)params};
    if (step->graph_to_update && step->updated)
        return CINFER_OK;
    if (step->graph_to_update) {
        step->updated = true;
        const struct cudaKernelNodeParams node = {(void *)kernel, shape.grid, block, (unsigned)shape.shared_bytes,
                                                  arguments};
        return ci_cuda_status(cudaGraphExecKernelNodeSetParams(step->graph_to_update, step->graph_node, &node),
                              "updating a CUDA graph");
    }
    if (shape.shared_bytes > DEFAULT_SHARED_LIMIT / 2)
        CI_TRY(allow_shared_memory(device, kernel));

    cudaLaunchAttribute attributes[3];
    unsigned count = 0;
    if (device->arch >= 90)
        attributes[count++] = (cudaLaunchAttribute){.id = cudaLaunchAttributeProgrammaticStreamSerialization,
                                                    .val.programmaticStreamSerializationAllowed = 1};
    /* Short kernels overlap only if they split a multiprocessor's memory alike; long ones are better off with cache. */
    if (device->arch >= 90)
        count += prefer_shared_memory(kernel, step->variant.overlaps, &attributes[count]);
    if (shape.cluster > 1)
        attributes[count++] = (cudaLaunchAttribute){.id = cudaLaunchAttributeClusterDimension,
                                                    .val.clusterDim = {(unsigned)shape.cluster, 1, 1}};
    const cudaLaunchConfig_t config = {shape.grid, block, (size_t)shape.shared_bytes, step->context->stream,
                                       attributes, count};
    CI_TRY(ci_cuda_status(cudaLaunchKernelExC(&config, kernel, arguments), "launching a kernel"));
    return capturing && !step->graph_node && ci_step_touches_port(step) ? note_graph_node(step) : CINFER_OK;
}
