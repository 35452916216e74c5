// Programmatic dependent launch, and the architecture that is being compiled.
#pragma once

#ifdef __CUDA_ARCH__
#define CI_ARCH __CUDA_ARCH__ / 10
#else
#define CI_ARCH 0
#endif

#define CI_DEVICE static __device__ __forceinline__
#define CI_PTX(...) asm volatile(__VA_ARGS__ : "memory")

// Every kernel calls this before it reads or writes anything but constants: the kernel ahead may still be running.
CI_DEVICE void wait_for_inputs() {
#if CI_ARCH >= 90
    CI_PTX("griddepcontrol.wait;" ::);
#endif
}
// Lets the next kernel start on its own constants once every block has called this or ended. Call it after the wait.
CI_DEVICE void release_next_kernel() {
#if CI_ARCH >= 90
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}
