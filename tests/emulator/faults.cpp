// Small kernels with a choice of planted faults, each of which the emulator must expose.
#include "device/gpu.h"
#include "kernels/parts/hopper.cuh"
#include "kernels/parts/ptx.cuh"

#include <signal.h>
#include <stdio.h>
#include <unistd.h>

struct Params {
    float *data; // 64 values
    const char *fault;

    bool has(const char *name) const { return !strcmp(fault, name); }
};

// Moves data[4] to data[0] by way of the second warp, dynamic and static shared memory.
static __global__ void relay(Params p) {
    __shared__ float handed_over;
    const uint32_t staging = shared_address(shared_memory()), barrier = staging + 512;
    wait_for_inputs();
    if (threadIdx.x == 0)
        barrier_init(barrier, p.has("lost_arrival") ? 65 : 64);
    __syncthreads();
    if (threadIdx.x == 32) {
        copy_async(staging + (p.has("misaligned_copy") ? 8 : 0), p.data + 4);
        copy_commit();
        if (!p.has("unwaited_copy"))
            copy_wait<0>();
        handed_over = *(float *)shared_memory();
    }
    barrier_arrive(barrier);
    if (!p.has("unsynchronised_read"))
        barrier_wait(barrier, 0);
    shared_memory()[p.has("shared_overrun") ? 1024 : 1023] = 0;
    if (threadIdx.x == 0)
        p.data[p.has("global_overrun") ? 64 : 0] = handed_over;
}

// Each warp counts to 100 in data[0]. Where one runs to its end before the other starts, plain additions lose nothing.
static __global__ void count_up(Params p) {
    wait_for_inputs();
    for (int i = 0; i < 100; i++) {
        const float before = p.data[0];
        __syncwarp();
        if (threadIdx.x % 32 == 0)
            p.data[0] = before + 1;
        __syncwarp();
    }
}

int main(int count, char **arguments) {
    signal(SIGABRT, [](int) { _exit(1); }); // CTest reads no output from a test that a signal ended
    ci_context context = {};
    ci_step step = {.context = &context};
    Params p = {nullptr, arguments[count - 1]};
    if (ci_gpu_open(0, &context.device) || ci_gpu_alloc(64 * sizeof(float), (void **)&p.data))
        return 1;
    p.data[0] = 0;
    p.data[4] = 7;
    if (launch(&step, p.has("lost_update") ? count_up : relay, {dim3(1), 64, 1024, 0}, p))
        return 1;
    printf("result %g\n", p.data[0]);
}
