/* The CUDA runtime, without its types. In a CPU-only build ci_gpu_count and ci_gpu_open fail, so no other call is
 * reached. */
#pragma once

#include "core/step.h"

CI_C_BEGIN

cinfer_status ci_gpu_count(int *count);
cinfer_status ci_gpu_open(int index, ci_device *device);
/* Makes the device's context current on this thread; ci_gpu_leave restores the caller's state. Fails in a forked child.
 */
cinfer_status ci_gpu_enter(const ci_device *device, int *previous);
void ci_gpu_leave(int previous);

cinfer_status ci_gpu_alloc(size_t bytes, void **memory);
/* Freeing waits for nothing, so all work that uses the memory must have ended. */
void ci_gpu_free(void *memory);
/* Page-locked host memory that kernels can reach at the same address. Freed blocks are kept for reuse. */
cinfer_status ci_gpu_alloc_pinned(size_t bytes, void **memory);
void ci_gpu_free_pinned(void *memory);
/* Does the pointer lead to memory that this device's kernels can use? */
bool ci_gpu_reaches(const ci_device *device, const void *memory);

/* These enqueue. A copy goes in any direction. */
cinfer_status ci_gpu_copy(void *to, const void *from, size_t bytes, void *stream);
cinfer_status ci_gpu_fill(void *memory, int byte, size_t bytes, void *stream);

/* An ordered stream waits for the default stream. */
cinfer_status ci_gpu_stream_create(bool ordered, void **stream);
void ci_gpu_stream_free(void *stream);
cinfer_status ci_gpu_wait(void *stream);
/* A mark is an event, NULL until it is first set, that stands after a stream's work so far. */
cinfer_status ci_gpu_mark(void **event, void *stream);
cinfer_status ci_gpu_wait_for_mark(void *event);
/* Makes later work on `stream` wait for the mark, as it stands now. The host doesn't wait. */
cinfer_status ci_gpu_follow(void *stream, void *event);
void ci_gpu_mark_free(void *event);

typedef cinfer_status (*ci_work)(void *argument);

/* Records the work that `enqueue` puts on context->stream, which is another stream meanwhile. */
typedef struct ci_gpu_graph ci_gpu_graph;
cinfer_status ci_gpu_capture(ci_context *context, ci_work enqueue, void *argument, ci_gpu_graph **graph);
cinfer_status ci_gpu_replay(const ci_gpu_graph *graph, void *stream);
/* Calls the `run` of a captured step that touches a port again, to give its kernel in the graph new arguments. */
cinfer_status ci_gpu_update(const ci_gpu_graph *graph, ci_step *step);
void ci_gpu_graph_free(ci_gpu_graph *graph);
bool ci_gpu_is_capturing(void *stream);

/* Times `runs` calls of `enqueue` with events, each from an idle stream. */
cinfer_status ci_gpu_time(void *stream, ci_work enqueue, void *argument, int runs, float *milliseconds);

/* An NVTX range. */
void ci_gpu_range_begin(const char *name);
void ci_gpu_range_end(void);

/* The driver's and runtime's versions, hashed. */
uint64_t ci_gpu_versions(void);
/* Those of cuDNN and cuBLASLt, which this opens. */
uint64_t ci_vendor_versions(void);

CI_C_END
