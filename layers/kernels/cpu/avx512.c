#include "kernels/cpu/kernels.h"

#ifdef __x86_64__
#include <immintrin.h>

#define KERNELS ci_avx512_kernels
#define TARGET __attribute__((target("avx512f,fma")))
#define LANES 16
/* More would fit the registers, but rows that lie a power of two apart must also fit one set of an 8-way cache. */
#define ROWS 7

#include "kernels/cpu/vector.h"

static bool usable(void) { return __builtin_cpu_supports("avx512f"); }

INLINE vector larger(vector a, vector b) { return _mm512_max_ps(a, b); }
INLINE vector smaller(vector a, vector b) { return _mm512_min_ps(a, b); }

INLINE vector load_part(const float *from, int count) { return _mm512_maskz_loadu_ps((1u << count) - 1, from); }
INLINE void store_part(float *to, vector value, int count) { _mm512_mask_storeu_ps(to, (1u << count) - 1, value); }

#include "kernels/cpu/kernel_source.h"
#endif
