#include "kernels/cpu/kernels.h"

#ifdef __x86_64__
#include <immintrin.h>

#define KERNELS ci_avx2_kernels
#define TARGET __attribute__((target("avx2,fma")))
#define LANES 8
#define ROWS 6

#include "kernels/cpu/vector.h"

static bool usable(void) { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"); }

INLINE vector larger(vector a, vector b) { return _mm256_max_ps(a, b); }
INLINE vector smaller(vector a, vector b) { return _mm256_min_ps(a, b); }

INLINE vector load_part(const float *from, int count) { return _mm256_maskload_ps(from, (__m256i)first_lanes(count)); }
INLINE void store_part(float *to, vector value, int count) {
    _mm256_maskstore_ps(to, (__m256i)first_lanes(count), value);
}

#include "kernels/cpu/kernel_source.h"
#endif
