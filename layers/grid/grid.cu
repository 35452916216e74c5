#include "common/walk.cuh"
#include "grid/grid.h"

namespace {

constexpr int THREADS = 128;

struct Params {
    ci_grid_sample job;
    WideDivisor vectors, columns, rows; // of the output
};

// A thread has one vector of one point's channels.
template <class T, int TAPS>
__global__ void __launch_bounds__(THREADS) sample(const __grid_constant__ Params p) {
    constexpr int N = WIDE<T>;
    const ci_grid_sample &job = p.job;
    const int64_t *in = job.image.strides, *out = job.output.strides, *grid = job.grid.strides;
    int64_t n = (int64_t)blockIdx.x * THREADS + threadIdx.x;
    const int64_t channel = p.vectors.take_remainder(n) * N, column = p.columns.take_remainder(n),
                  row = p.rows.take_remainder(n);
    const int count = (int)ci_min(job.output.shape.dims[1] - channel, N);
    wait_for_inputs();
    release_next_kernel();
    if (n >= job.output.shape.dims[0])
        return;

    const float *point = (const float *)job.grid.data + n * grid[0] + row * grid[1] + column * grid[2];
    const ci_grid_taps x = ci_grid_taps_at(&job.how, TAPS, point[0], job.image.shape.dims[3]);
    const ci_grid_taps y = ci_grid_taps_at(&job.how, TAPS, point[grid[3]], job.image.shape.dims[2]);
    const T *image = (const T *)job.image.data + n * in[0] + channel;
    float sums[N] = {};
#pragma unroll
    for (int tap = 0; tap < TAPS * TAPS; tap++) {
        const int i = tap / TAPS, j = tap % TAPS;
        if (y.at[i] < 0 || x.at[j] < 0)
            continue;
        const Vector<T, N> pixel = load_first<N>(image + y.at[i] * in[2] + x.at[j] * in[3], count);
#pragma unroll
        for (int c = 0; c < N; c++)
            sums[c] += y.weights[i] * x.weights[j] * (float)pixel.at[c];
    }
    store_first((T *)job.output.data + n * out[0] + row * out[2] + column * out[3] + channel, narrowed<T>(sums), count);
}

__global__ void transform_points(const __grid_constant__ ci_affine_grid job) {
    const int64_t *sizes = job.output.shape.dims;
    wait_for_inputs();
    release_next_kernel();
    CI_GRID_LOOP (point, sizes[0] * sizes[1] * sizes[2])
        ci_transform_point(&job, point);
}

} // namespace

cinfer_status ci_grid_sample_on_gpu(ci_step *step, const ci_grid_sample *job) {
    const int64_t *sizes = job->output.shape.dims, vectors = ci_ceil_div(sizes[1], ci_dtype_lanes(job->output.dtype));
    const Params p = {*job, WideDivisor::of(vectors), WideDivisor::of(sizes[3]), WideDivisor::of(sizes[2])};
    const int taps = ci_grid_tap_count(job->how.mode);
    return with_any_type(job->output.dtype, [&]<class T>() {
        return launch(step,
                      taps == 2   ? sample<T, 2>
                      : taps == 1 ? sample<T, 1>
                                  : sample<T, 4>,
                      grid_for(sizes[0] * sizes[2] * sizes[3] * vectors, THREADS, THREADS), p);
    });
}

cinfer_status ci_affine_grid_on_gpu(ci_step *step, const ci_affine_grid *job) {
    return launch(step, transform_points, strided_grid(step, ci_shape_count(&job->output.shape) / 2), *job);
}
