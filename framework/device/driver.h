/* The driver's own functions. Its library is opened at run time, so that cinfer starts without one. */
#pragma once

#include "core/base.h"

#include <cuda.h>

#define CI_DRIVER_FUNCTIONS(X)                                                                                         \
    X(cuDevicePrimaryCtxRetain)                                                                                        \
    X(cuCtxPushCurrent_v2) X(cuCtxPopCurrent_v2) X(cuTensorMapEncodeTiled) X(cuTensorMapEncodeIm2col)

/* Valid once a GPU has been opened. */
#define CI_DRIVER_POINTER(name) __typeof__(name) *name;
extern struct ci_driver_functions { CI_DRIVER_FUNCTIONS(CI_DRIVER_POINTER) } ci_driver;
