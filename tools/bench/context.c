/* The least that any CUDA program does: it creates a context. */
#include <cuda_runtime_api.h>

int main(void) { return cudaSetDevice(0) != cudaSuccess; }
