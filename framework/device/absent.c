/* gpu.h for a build without CUDA. */
#include "device/gpu.h"

#pragma GCC diagnostic ignored "-Wunused-parameter"

static cinfer_status absent(void) { return ci_fail(CINFER_ERROR_DEVICE, "no GPU: this build has no CUDA support"); }

cinfer_status ci_gpu_count(int *count) { return absent(); }
cinfer_status ci_gpu_open(int index, ci_device *device) { return absent(); }
cinfer_status ci_gpu_enter(const ci_device *device, int *previous) { return absent(); }
void ci_gpu_leave(int previous) {}
cinfer_status ci_gpu_alloc(size_t bytes, void **memory) { return absent(); }
void ci_gpu_free(void *memory) {}
cinfer_status ci_gpu_alloc_pinned(size_t bytes, void **memory) { return absent(); }
void ci_gpu_free_pinned(void *memory) {}
bool ci_gpu_reaches(const ci_device *device, const void *memory) { return false; }
cinfer_status ci_gpu_copy(void *to, const void *from, size_t bytes, void *stream) { return absent(); }
cinfer_status ci_gpu_fill(void *memory, int byte, size_t bytes, void *stream) { return absent(); }
cinfer_status ci_gpu_stream_create(bool ordered, void **stream) { return absent(); }
void ci_gpu_stream_free(void *stream) {}
cinfer_status ci_gpu_wait(void *stream) { return absent(); }
cinfer_status ci_gpu_mark(void **event, void *stream) { return absent(); }
cinfer_status ci_gpu_wait_for_mark(void *event) { return absent(); }
cinfer_status ci_gpu_follow(void *stream, void *event) { return absent(); }
void ci_gpu_mark_free(void *event) {}
cinfer_status ci_gpu_capture(ci_context *context, ci_work enqueue, void *argument, ci_gpu_graph **graph) {
    return absent();
}
cinfer_status ci_gpu_replay(const ci_gpu_graph *graph, void *stream) { return absent(); }
cinfer_status ci_gpu_update(const ci_gpu_graph *graph, ci_step *step) { return absent(); }
void ci_gpu_graph_free(ci_gpu_graph *graph) {}
bool ci_gpu_is_capturing(void *stream) { return false; }
cinfer_status ci_gpu_time(void *stream, ci_work enqueue, void *argument, int runs, float *milliseconds) {
    return absent();
}
void ci_gpu_range_begin(const char *name) {}
void ci_gpu_range_end(void) {}
uint64_t ci_gpu_versions(void) { return 0; }
uint64_t ci_vendor_versions(void) { return 0; }
