#include "group_norm/group_norm.h"
#include "group_norm/warp_statistics.cuh"

// A warp for each group of each image.
static __global__ void group_scales(const __grid_constant__ ci_group_statistics s) {
    const int64_t groups = s.channels / s.group_size;
    wait_for_inputs();
    release_next_kernel();
    CI_GRID_LOOP (i, 32 * s.batch * groups) {
        const int64_t row = i / 32 / groups * s.pitch, first = i / 32 % groups * s.group_size;
        const GroupMoments group =
            GroupMoments::of(s.means + row + first, s.squares + row + first, s.group_size, s.pixels, s.eps);
        for (int64_t c = first + i % 32; c < first + s.group_size; c += 32)
            group.fold(s.weight, s.bias, c, s.scales[row + c], s.shifts[row + c]);
    }
}

cinfer_status ci_group_scales_on_gpu(ci_step *step, const ci_group_statistics *s) {
    return launch(step, group_scales, strided_grid(step, 32 * s->batch * s->channels / s->group_size), *s);
}
