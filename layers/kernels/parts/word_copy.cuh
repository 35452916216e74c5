// The asynchronous copy for rows that don't lie on 16 bytes. It joins the groups of ptx.cuh's copies.
#pragma once

#include "kernels/parts/ptx.cuh"

// Four aligned bytes, or zeros.
CI_DEVICE void copy_word_async_if(uint32_t to, const void *from, bool wanted) {
#if CI_ARCH >= 80
    CI_PTX("{.reg .pred skip; setp.eq.u32 skip, %2, 0; cp.async.ca.shared.global [%0], [%1], 4, skip;}" ::"r"(to),
           "l"(from), "r"((int)wanted));
#else
    at_address<uint32_t>(to) = wanted ? __ldg((const uint32_t *)from) : 0;
#endif
}
