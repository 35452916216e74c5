#include "kernels/product/sm80/mma_kernel.cuh"

template cinfer_status mma_product::enqueue<q8>(ci_step *, int, ci_launch_shape, const Params &);
template cinfer_status mma_product::enqueue<qu8>(ci_step *, int, ci_launch_shape, const Params &);
