// cuda/gpu.h over host memory. Work is done as soon as it is enqueued, unless its stream is being captured.
#include "device/gpu.h"
#include "machine.h"

#include <chrono>
#include <memory>
#include <mutex>
#include <sys/mman.h>
#include <utility>

using namespace emulator;

struct ci_gpu_graph {
    struct Node {
        const ci_step *step;
        std::function<void()> work;
    };
    mutable std::vector<Node> nodes;
};

namespace {

constexpr size_t PAGE = 4096, GUARD_BYTES = 1 << 20;

std::recursive_mutex device_lock;
std::map<const char *, size_t> allocations;
std::map<void *, ci_gpu_graph *> captures; // by stream

cinfer_status submit(void *stream, ci_step *step, std::function<void()> work) {
    const std::lock_guard lock(device_lock);
    if (step && step->graph_to_update) {
        for (auto &node : ((const ci_gpu_graph *)step->graph_to_update)->nodes)
            if (node.step == step && !std::exchange(step->updated, true)) // as on a GPU, only its first kernel
                node.work = work;
    } else if (captures.contains(stream)) {
        captures[stream]->nodes.push_back({step, work});
        if (step && ci_step_touches_port(step))
            step->graph_node = captures[stream];
    } else {
        work();
    }
    return CINFER_OK;
}

bool is_allocated(const void *memory, size_t bytes) {
    auto found = allocations.upper_bound((const char *)memory);
    return found != allocations.begin() && (--found, (const char *)memory + bytes <= found->first + found->second);
}

size_t mapped_bytes(size_t bytes) { return ci_round_up(bytes, PAGE) + 2 * GUARD_BYTES; }

} // namespace

void emulator::check_global(const void *memory, size_t bytes) {
    REQUIRE(is_allocated(memory, bytes), "%zu bytes at %p lie outside device memory", bytes, memory);
}

cinfer_status emulator::enqueue(ci_step *step, Call call, const void *kernel, ci_launch_shape shape, const void *params,
                                size_t bytes) {
    struct alignas(128) Params {
        char bytes[4096];
    };
    const ci_device &device = step->context->device;
    const char *name = step->impl ? step->impl->name : "a kernel";
    const dim3 grid = shape.grid;
    REQUIRE(bytes <= sizeof(Params), "%s has %zu bytes of parameters", name, bytes);
    REQUIRE(grid.x - 1 < INT32_MAX && grid.y - 1 < 65535 && grid.z - 1 < 65535, "%s has a grid of (%u, %u, %u)", name,
            grid.x, grid.y, grid.z);
    REQUIRE(shape.threads >= 1 && shape.threads <= 1024, "%s has %d threads a block", name, shape.threads);
    REQUIRE(shape.shared_bytes >= 0 && shape.shared_bytes <= device.shared_bytes, "%s wants %d bytes of shared memory",
            name, shape.shared_bytes);
    REQUIRE(shape.cluster <= 1 || (shape.cluster <= device.most_cluster && grid.x % shape.cluster == 0),
            "%s has clusters of %d in a grid of %u", name, shape.cluster, grid.x);
    const auto kept = std::make_shared<Params>();
    memcpy(kept->bytes, params, bytes);
    const Launch launch = {call, kernel, kept->bytes, shape, name, device.hopper};
    return submit(step->context->stream, step, [launch, kept] { run_grid(launch); });
}

cinfer_status ci_gpu_count(int *count) {
    *count = 1;
    return CINFER_OK;
}

cinfer_status ci_gpu_open(int index, ci_device *device) {
    if (index != 0)
        return ci_fail(CINFER_ERROR_DEVICE, "there is no GPU %d: the emulator has one", index);
    const int capability = setting("CINFER_EMULATOR_CAPABILITY", CI_ARCH);
    *device = {.capability = capability,
               .arch = capability,
               .hopper = capability == 90,
               .multiprocessors = setting("CINFER_EMULATOR_MULTIPROCESSORS", 4),
               .shared_bytes = (capability == 90   ? 227
                                : capability == 75 ? 64
                                                   : 99) *
                               1024,
               .multiprocessor_shared_bytes = (capability == 90   ? 228
                                               : capability == 75 ? 64
                                                                  : 100) *
                                              1024,
               .most_cluster = capability == 90 ? setting("CINFER_EMULATOR_CLUSTER", 8) : 1,
               .memory_bytes = (size_t)4 << 30,
               .l2_bytes = (size_t)50 << 20};
    strcpy(device->name, "emulated GPU");
    ci_derive_rates(device, 1980, 25400. * device->multiprocessors); // each like an H100's
    return CINFER_OK;
}

cinfer_status ci_gpu_enter(const ci_device *, int *previous) {
    *previous = 0;
    return CINFER_OK;
}

void ci_gpu_leave(int) {}

// Memory starts poisoned, between pages that fault, and ends as close to them as its alignment allows.
cinfer_status ci_gpu_alloc(size_t bytes, void **memory) {
    const std::lock_guard lock(device_lock);
    bytes = max(bytes, 1u);
    const size_t usable = ci_round_up(bytes, PAGE);
    char *mapped = (char *)mmap(nullptr, mapped_bytes(bytes), PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (bytes > (size_t)4 << 30 || mapped == MAP_FAILED ||
        mprotect(mapped + GUARD_BYTES, usable, PROT_READ | PROT_WRITE)) {
        munmap(mapped, mapped_bytes(bytes));
        return ci_fail(CINFER_ERROR_MEMORY, "out of GPU memory for %zu bytes", bytes);
    }
    memset(mapped + GUARD_BYTES, POISON, usable);
    *memory = mapped + GUARD_BYTES + usable - ci_round_up(bytes, 256);
    allocations[(char *)*memory] = bytes;
    return CINFER_OK;
}

void ci_gpu_free(void *memory) {
    const std::lock_guard lock(device_lock);
    if (!memory)
        return;
    const auto found = allocations.find((char *)memory);
    REQUIRE(found != allocations.end(), "%p is freed but not allocated", memory);
    munmap((char *)memory - (uintptr_t)memory % PAGE - GUARD_BYTES, mapped_bytes(found->second));
    allocations.erase(found);
}

cinfer_status ci_gpu_alloc_pinned(size_t bytes, void **memory) { return ci_gpu_alloc(bytes, memory); }

void ci_gpu_free_pinned(void *memory) { ci_gpu_free(memory); }

bool ci_gpu_reaches(const ci_device *, const void *memory) {
    const std::lock_guard lock(device_lock);
    return is_allocated(memory, 1);
}

cinfer_status ci_gpu_copy(void *to, const void *from, size_t bytes, void *stream) {
    return submit(stream, nullptr, [=] { memcpy(to, from, bytes); });
}

cinfer_status ci_gpu_fill(void *memory, int byte, size_t bytes, void *stream) {
    return submit(stream, nullptr, [=] { memset(memory, byte, bytes); });
}

cinfer_status ci_gpu_stream_create(bool, void **stream) {
    *stream = new char;
    return CINFER_OK;
}

void ci_gpu_stream_free(void *stream) { delete (char *)stream; }

cinfer_status ci_gpu_wait(void *stream) {
    REQUIRE(!ci_gpu_is_capturing(stream), "a wait on a stream that is being captured");
    return CINFER_OK;
}

cinfer_status ci_gpu_mark(void **, void *) { return CINFER_OK; }

cinfer_status ci_gpu_wait_for_mark(void *) { return CINFER_OK; }

cinfer_status ci_gpu_follow(void *, void *) { return CINFER_OK; }

void ci_gpu_mark_free(void *) {}

cinfer_status ci_gpu_capture(ci_context *context, ci_work enqueue, void *argument, ci_gpu_graph **graph) {
    const std::lock_guard lock(device_lock);
    auto made = std::make_unique<ci_gpu_graph>();
    void *usual = std::exchange(context->stream, made.get());
    captures[context->stream] = made.get();
    const cinfer_status status = enqueue(argument);
    captures.erase(std::exchange(context->stream, usual));
    *graph = status == CINFER_OK ? made.release() : nullptr;
    return status;
}

cinfer_status ci_gpu_replay(const ci_gpu_graph *graph, void *stream) {
    for (const auto &node : graph->nodes)
        submit(stream, nullptr, node.work);
    return CINFER_OK;
}

cinfer_status ci_gpu_update(const ci_gpu_graph *graph, ci_step *step) {
    step->updated = false;
    step->graph_to_update = (void *)graph;
    const cinfer_status status = step->impl->run(step);
    step->graph_to_update = nullptr;
    return status;
}

void ci_gpu_graph_free(ci_gpu_graph *graph) { delete graph; }

bool ci_gpu_is_capturing(void *stream) {
    const std::lock_guard lock(device_lock);
    return captures.contains(stream);
}

cinfer_status ci_gpu_time(void *, ci_work enqueue, void *argument, int runs, float *milliseconds) {
    for (int i = 0; i < runs; i++) {
        const auto start = std::chrono::steady_clock::now();
        CI_TRY(enqueue(argument));
        milliseconds[i] = std::chrono::duration<float, std::milli>(std::chrono::steady_clock::now() - start).count();
    }
    return CINFER_OK;
}

void ci_gpu_range_begin(const char *) {}

void ci_gpu_range_end() {}

uint64_t ci_gpu_versions() { return 0; }

uint64_t ci_vendor_versions() { return 0; }
