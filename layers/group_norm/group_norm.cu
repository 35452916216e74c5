#include "group_norm/group_norm.h"
#include "kernels/parts/ptx.cuh"

static __global__ void group_scales(const __grid_constant__ ci_group_statistics s) {
    wait_for_inputs();
    release_next_kernel();
    CI_GRID_LOOP (i, s.batch * s.channels) {
        ci_group_scales(&s, i / s.channels, i % s.channels, 1);
    }
}

cinfer_status ci_group_scales_on_gpu(ci_step *step, const ci_group_statistics *s) {
    return launch(step, group_scales, strided_grid(step, s->batch * s->channels), *s);
}
