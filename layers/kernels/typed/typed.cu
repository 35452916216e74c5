#include "common/walk.cuh"
#include "kernels/typed/typed.h"

namespace {

constexpr int THREADS = 256;

struct Params {
    Walk<CI_MAX_WALKED> walk;
    ci_typed job;
};

__global__ void __launch_bounds__(THREADS) compute_elements(const __grid_constant__ Params p) {
    const Place<CI_MAX_WALKED> place = p.walk.locate((int64_t)blockIdx.x * THREADS + threadIdx.x);
    wait_for_inputs();
    release_next_kernel();
    if (place.count)
        ci_compute_at(&p.job, place.offsets);
}

// Copies and gathers 16 bytes at a time.
__global__ void __launch_bounds__(THREADS) move_vectors(const __grid_constant__ Params p) {
    const Place<CI_MAX_WALKED> place = p.walk.locate((int64_t)blockIdx.x * THREADS + threadIdx.x);
    wait_for_inputs();
    release_next_kernel();
    if (!place.count)
        return;
    int64_t from = place.offsets[1];
    uint4 vector = {};
    if (p.job.operation != CI_GATHER || ci_follow_index(&p.job, place.offsets, &from))
        vector = *(const uint4 *)((const char *)p.job.tensors[1].data + from * p.job.bytes);
    *(uint4 *)((char *)p.job.tensors[0].data + place.offsets[0] * p.job.bytes) = vector;
}

// A step that touches a port must keep its kernel when the port moves.
bool can_move_vectors(const ci_step *step, const ci_typed &job, const ci_walk &walk, int lanes) {
    bool can = job.operation == CI_GATHER ? !walk.strides[0][2] && job.stride % lanes == 0
                                          : job.operation <= CI_CAST && job.tensors[0].dtype == job.tensors[1].dtype;
    for (int t = 0; t < 2; t++)
        can &=
            walk.strides[0][t] == 1 && (uintptr_t)job.tensors[t].data % 16 == 0 && moves_by_vectors(walk, t, 1, lanes);
    return can && walk.dims[0] % lanes == 0 && !ci_step_touches_port(step);
}

} // namespace

cinfer_status ci_typed_on_gpu(ci_step *step, const ci_typed *job, const ci_walk *walk) {
    const int lanes = 16 / job->bytes;
    const bool wide = can_move_vectors(step, *job, *walk, lanes);
    const Params p = {Walk<CI_MAX_WALKED>::of(*walk, wide ? lanes : 1), *job};
    return launch(step, wide ? move_vectors : compute_elements, grid_for(p.walk.items, THREADS, THREADS), p);
}
