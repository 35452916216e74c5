#include "common/walk.cuh"
#include "lrn/lrn.h"

namespace {

constexpr int THREADS = 256;

struct Params {
    ci_lrn lrn;
    Walk<2> pixels;
    WideDivisor channels;
    int64_t in_stride, out_stride;
    const void *input;
    void *output;
};

// A thread makes one element. Its neighbours share its window, so most loads hit the cache.
template <class T>
__global__ void __launch_bounds__(THREADS) lrn(const __grid_constant__ Params p) {
    int64_t item = (int64_t)blockIdx.x * THREADS + threadIdx.x;
    const int64_t c = p.channels.take_remainder(item);
    const Place<2> pixel = p.pixels.locate(item);
    wait_for_inputs();
    release_next_kernel();
    if (!pixel.count)
        return;
    const T *x = (const T *)p.input + pixel.offsets[0];
    float squares = 0;
    for (int64_t i = ci_lrn_first(&p.lrn, c); i < ci_lrn_end(&p.lrn, c, p.channels.value); i++)
        squares += (float)x[i * p.in_stride] * (float)x[i * p.in_stride];
    ((T *)p.output)[pixel.offsets[1] + c * p.out_stride] = (T)ci_lrn_result(&p.lrn, (float)x[c * p.in_stride], squares);
}

cinfer_status run(ci_step *step) {
    const ci_node *node = step->node;
    const ci_tensor *in = ci_input_of(node, 0), *out = &node->tensor;
    const Params p = {*(const ci_lrn *)node->attrs,
                      Walk<2>::of(ci_lrn_pixels(node), 1),
                      WideDivisor::of(in->shape.dims[1]),
                      in->strides[1],
                      out->strides[1],
                      in->data,
                      out->data};
    return with_any_type(out->dtype, [&]<class T>() {
        return launch(step, lrn<T>, grid_for(ci_shape_count(&out->shape), THREADS, THREADS), p);
    });
}

} // namespace

extern "C" const ci_impl ci_lrn_cuda = {.name = "lrn_cuda", .backend = CI_NATIVE, .run = run};
