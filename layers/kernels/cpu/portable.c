/* Vectors of four, which the compiler turns into SSE2, NEON or plain arithmetic. */
#include "kernels/cpu/kernels.h"

#include <string.h>

#define KERNELS ci_portable_kernels
#define TARGET
#define LANES 4
#define ROWS 6

#include "kernels/cpu/vector.h"

static bool usable(void) { return true; }

INLINE vector larger(vector a, vector b) { return choose(a > b, a, b); }
INLINE vector smaller(vector a, vector b) { return choose(a < b, a, b); }

INLINE vector load_part(const float *from, int count) {
    return (vector){from[0], count > 1 ? from[1] : 0, count > 2 ? from[2] : 0, 0};
}
INLINE void store_part(float *to, vector value, int count) { memcpy(to, &value, (size_t)count * sizeof(float)); }

#include "kernels/cpu/kernel_source.h"
