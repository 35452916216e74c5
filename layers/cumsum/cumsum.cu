#include "common/walk.cuh"
#include "cumsum/cumsum.h"

namespace {

constexpr int THREADS = 64;

struct Params {
    Walk<2> lines;
    ci_running_sum job;
};

__global__ void __launch_bounds__(THREADS) sum_lines(const __grid_constant__ Params p) {
    const Place<2> line = p.lines.locate((int64_t)blockIdx.x * THREADS + threadIdx.x);
    wait_for_inputs();
    release_next_kernel();
    if (line.count)
        ci_sum_line(&p.job, line.offsets[0], line.offsets[1]);
}

} // namespace

cinfer_status ci_cumsum_on_gpu(ci_step *step, const ci_running_sum *job, const ci_walk *lines) {
    return launch(step, sum_lines, grid_for(lines->count, THREADS, THREADS), Params{Walk<2>::of(*lines, 1), *job});
}
