#include "kernels/elementwise/elementwise.h"
#include "kernels/parts/ptx.cuh"
#include "kernels/typed/typed.h"

namespace {

// Sizes and strides count in items of WIDTH elements.
struct Params {
    void *to;
    const void *from;
    int *overflow; // or null
    int rank;
    int64_t items, dims[CI_MAX_RANK], to_strides[CI_MAX_RANK], from_strides[CI_MAX_RANK];
    Divisor divisors[CI_MAX_RANK];
};

template <class To, class From, int WIDTH>
__global__ void copy(const __grid_constant__ Params p) {
    wait_for_inputs();
    release_next_kernel();
    CI_GRID_LOOP (item, p.items) {
        int64_t to = 0, from = 0, rest = item;
        for (int axis = 0; axis < p.rank; axis++) {
            const int64_t outer =
                p.items <= INT32_MAX ? p.divisors[axis].quotient((uint32_t)rest) : rest / p.dims[axis];
            const int64_t index = rest - outer * p.dims[axis];
            to += index * p.to_strides[axis];
            from += index * p.from_strides[axis];
            rest = outer;
        }
        const auto in = ((const Vector<From, WIDTH> *)p.from)[from];
        Vector<To, WIDTH> out;
#pragma unroll
        for (int i = 0; i < WIDTH; i++) {
            out.at[i] = (To)(float)in.at[i];
            if (p.overflow && !isfinite((float)out.at[i]))
                *p.overflow = 1;
        }
        ((Vector<To, WIDTH> *)p.to)[to] = out;
    }
}

// A port's alignment isn't known ahead, so it moves by single elements.
bool moves_in_fours(const ci_node *to, const ci_node *from, const ci_walk &walk) {
    bool fits = !to->is_port && !from->is_port && (to->offset | from->offset | walk.dims[0]) % 4 == 0 &&
                walk.strides[0][0] == 1 && walk.strides[0][1] == 1;
    for (int axis = 1; axis < walk.rank; axis++)
        fits &= (walk.strides[axis][0] | walk.strides[axis][1]) % 4 == 0;
    return fits;
}

void propose(ci_step *step) { ci_offer(step, ci_roofline(step, ci_elementwise_share(step, step->node) / 2, 1)); }

cinfer_status run(ci_step *step) {
    if (!ci_has_only_floats(step->node))
        return ci_compute_typed(step, CI_CONVERT);
    const ci_node *to = step->node, *from = to->inputs[0];
    const ci_tensor *const tensors[CI_MAX_WALKED] = {&to->tensor, &from->tensor};
    const ci_walk walk = ci_walk_of(tensors, CI_ALL_AXES);
    const int width = moves_in_fours(to, from, walk) ? 4 : 1;
    Params p = {to->tensor.data, from->tensor.data, to->is_port ? step->context->overflow : nullptr, walk.rank,
                walk.count / width};
    for (int axis = 0; axis < walk.rank; axis++) {
        p.dims[axis] = walk.dims[axis] / (axis ? 1 : width);
        p.to_strides[axis] = walk.strides[axis][0] / (axis ? width : 1);
        p.from_strides[axis] = walk.strides[axis][1] / (axis ? width : 1);
        p.divisors[axis] = Divisor::of(ci_min(p.dims[axis], INT32_MAX));
    }
    return with_any_type(to->tensor.dtype, [&]<class T>() {
        return with_any_type(from->tensor.dtype, [&]<class From>() {
            return launch(step, width == 4 ? copy<T, From, 4> : copy<T, From, 1>, strided_grid(step, p.items), p);
        });
    });
}

} // namespace

extern "C" const ci_impl ci_copy_cuda = {.name = "copy_cuda", .backend = CI_NATIVE, .propose = propose, .run = run};
