#include "kernels/reduce/lines.cuh"
#include "kernels/reduce/pass.cuh"

namespace {

struct Params : ReductionPass {
    Lines lines;
    int skipped; // elements at the start of each line that are not part of it
};

// The rare cases are calls, which keeps the kernels short.
__device__ __noinline__ float any_combine(ci_reducer f, float a, float b) { return ci_reduce_combine(f, a, b); }
__device__ __noinline__ float any_finish(ci_reducer f, float total) { return ci_reduce_finish(f, total, 1); }

CI_DEVICE bool adds(ci_reducer f) { return ci_reduce_start(f) == 0; }

template <class T, int N, int M>
__global__ void __launch_bounds__(MOST_LINE_THREADS) reduction(const __grid_constant__ Params p) {
    const ci_reducer f = p.function;
    const Place<3> own = p.lines.own_lines();
    const int64_t *across = p.lines.kept.strides[0];
    wait_for_inputs();
    release_next_kernel();

    float totals[M], centres[M];
#pragma unroll
    for (int i = 0; i < M; i++) {
        totals[i] = ci_reduce_start(f);
        centres[i] = p.centre && i < own.count ? p.centre[own.offsets[2] + i * across[2]] : 0;
    }
    int skipped = M < N && !blockIdx.y && !p.lines.lane() ? p.skipped : 0;
    p.lines.for_items<N, M>((const T *)p.input, own, [&](const Vector<T, N> &x, int count, int64_t) {
        const auto take = [&](auto combine) {
#pragma unroll
            for (int i = 0; i < N; i++)
                if (M > 1 || (i >= skipped && i < count))
                    totals[i % M] = combine(totals[i % M], (float)x.at[i] - centres[i % M]);
        };
        if (f <= CI_MEAN)
            take([](float total, float v) { return total + v; });
        else if (f == CI_LARGEST)
            take([](float total, float v) { return ci_larger(total, v); });
        else if (adds(f))
            take([&](float total, float v) { return total + (p.from_terms ? ci_reduce_term(f, v) : v); });
        else
            take([&](float total, float v) { return any_combine(f, total, v); });
        skipped = 0;
    });
    if (adds(f))
        p.lines.merge(totals, false, [](float a, float b) { return a + b; });
    else
        p.lines.merge(totals, false,
                      [&](float a, float b) { return f == CI_LARGEST ? ci_larger(a, b) : any_combine(f, a, b); });

    if (p.lines.lane())
        return;
#pragma unroll
    for (int i = 0; i < M; i++)
        if (i < own.count)
            p.store(own.offsets[1] + i * across[1], !p.to_result                    ? totals[i]
                                                    : f == CI_MEAN                  ? totals[i] / p.count
                                                    : f == CI_L2 || f == CI_LOG_SUM ? any_finish(f, totals[i])
                                                                                    : totals[i]);
}

template <class T>
auto kernel_for(const Lines &lines) {
    return lines.choose(reduction<T, 1, 1>, reduction<T, WIDE<T>, 1>, reduction<T, WIDE<T>, WIDE<T>>);
}

// Lines that start within a vector, as those of a slice do, are read from that vector's start, which lies in the same
// storage. Gives the elements that this adds to each.
int widen_lines(ci_tensor &input, unsigned axes) {
    const int axis = __builtin_ctz(axes | 1u << 31), width = ci_dtype_lanes(input.dtype);
    bool fits = axes == 1u << axis && axis < input.shape.rank && input.strides[axis] == 1 && input.shape.dims[axis] > 1;
    for (int other = 0; other < input.shape.rank; other++)
        fits &= other == axis || input.shape.dims[other] == 1 ||
                (input.strides[other] && input.strides[other] % width == 0);
    if (!fits)
        return 0;
    const int added = (int)((uintptr_t)input.data % 16 / ci_dtype_size(input.dtype));
    input.data = ci_element_at(&input, -added);
    input.shape.dims[axis] += added;
    return added;
}

cinfer_status launch_pass(ci_step *step, ReductionPass pass, const ci_reduction &job) {
    pass.input = job.input->data;
    pass.centre = job.centre ? (const float *)job.centre->data : nullptr;
    pass.output = job.output->data;
    pass.output_type = job.output->dtype;
    cinfer_status status;
    if (reduce_pixels(step, pass, job, &status))
        return status;
    ci_tensor input = *job.input;
    const int skipped = widen_lines(input, job.axes);
    pass.input = input.data;
    const ci_tensor *const tensors[CI_MAX_WALKED] = {&input, job.output, job.centre};
    const Params p = {pass, Lines::of(step, tensors, 1, job.axes, pass.parts), skipped};
    return with_any_type(job.input->dtype,
                         [&]<class T>() { return launch(step, kernel_for<T>(p.lines), p.lines.grid(pass.parts), p); });
}

} // namespace

cinfer_status ci_reduction_on_gpu(ci_step *step, const ci_reduction *job) {
    const int64_t count = ci_shape_count(&job->input->shape) / ci_shape_count(&job->output->shape);
    ci_tensor parts;
    int axis;
    if (!ci_reduction_parts(step, job, &parts, &axis))
        return launch_pass(step, {job->function, true, true, (float)count, 1}, *job);

    ci_tensor first_part = parts;
    first_part.shape.dims[axis] = 1;
    CI_TRY(launch_pass(step, {job->function, true, false, (float)count, parts.shape.dims[axis], parts.strides[axis]},
                       {job->function, job->axes, job->input, &first_part, job->centre}));
    return launch_pass(step, {job->function, false, true, (float)count, 1},
                       {job->function, job->axes, &parts, job->output});
}
