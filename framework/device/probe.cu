#include "device/launch.h"

static __global__ void probe() {}

const void *ci_probe_kernel(void) { return (const void *)probe; }
