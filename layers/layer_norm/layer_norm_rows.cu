// Layer norm of the last axis in one pass over memory, alone or with the addition before it and the quantize layer
// after it.
#include "kernels/product/product.h"
#include "layer_norm/layer_norm.h"
#include "layer_norm/row.cuh"

namespace {

constexpr int MIN_THREADS = 128, MAX_LANES = 256;

// Rows that are `pitch` vectors apart. A vector is 16 bytes, or eight elements of 8 bits.
struct Rows {
    void *data;
    int64_t pitch;
};

struct Params {
    Rows input, addend, sum, output; // the middle two may be absent
    const float *weight, *bias;
    Divisor addend_rows; // the addend repeats after so many
    int rows, vectors, lanes_log2;
    float inverse_count, eps;
    Narrowing narrowing;
};

struct State {
    Params params;
    const ci_node *input, *addend, *sum, *quantize;
    int each; // vectors a thread
};

// A row of more than a warp has the block to itself.
CI_DEVICE float sum_over_row(float x, int lanes) {
    x = sum_within_warp(x, min(lanes, 32));
    if (lanes <= 32)
        return x;
    float *partial = (float *)shared_memory();
    __syncthreads();
    if (threadIdx.x % 32 == 0)
        partial[threadIdx.x / 32] = x;
    __syncthreads();
    return sum_within_warp(partial[threadIdx.x & (lanes / 32 - 1)], lanes / 32);
}

// Each thread keeps its weights in registers, and fetches its next row while it works on one.
template <class T, int VECTORS, bool ADD, bool NARROWED>
__global__ void __launch_bounds__(MAX_LANES, VECTORS + ADD > 4 ? 1 : 2) normalize(Params p) {
    constexpr int N = 16 / sizeof(T);
    const int lanes = 1 << p.lanes_log2, lane = threadIdx.x & (lanes - 1);
    const int held = (p.vectors - lane + lanes - 1) >> p.lanes_log2;
    const int block_rows = blockDim.x >> p.lanes_log2, own_row = threadIdx.x >> p.lanes_log2;
    Affine<T> affine[VECTORS];
#pragma unroll
    for (int v = 0; v < VECTORS; v++)
        affine[v].load(p.weight, p.bias, v < held ? v * lanes + lane : 0);

    uint4 input[VECTORS] = {}, addend[VECTORS] = {};
    const auto at = [&](const Rows &rows, int row) { return (uint4 *)rows.data + row * rows.pitch + lane; };
    const auto fetch = [&](int row) {
        uint32_t repeat = row;
#pragma unroll
        for (int v = 0; v < VECTORS; v++)
            if (v < held && row < p.rows) {
                input[v] = at(p.input, row)[v * lanes];
                if (ADD)
                    addend[v] = at(p.addend, p.addend_rows.take_remainder(repeat = row))[v * lanes];
            }
    };

    wait_for_inputs();
    release_next_kernel();
    fetch(blockIdx.x * block_rows + own_row);
    for (int first = blockIdx.x * block_rows; first < p.rows; first += gridDim.x * block_rows) {
        const int row = first + own_row, stored = row < p.rows ? held : 0;
        float x[VECTORS][N];
#pragma unroll
        for (int v = 0; v < VECTORS; v++) {
            widen<T>(x[v], input[v]);
            if (ADD) {
                float y[N];
                widen<T>(y, addend[v]);
#pragma unroll
                for (int i = 0; i < N; i++)
                    x[v][i] += y[i];
                if (p.sum.data && v < stored)
                    at(p.sum, row)[v * lanes] = narrow<T>(x[v]);
            }
        }
        fetch(row + gridDim.x * block_rows);
        const float scale =
            centre_row(x, held, p.inverse_count, p.eps, [&](float a) { return sum_over_row(a, lanes); });
#pragma unroll
        for (int v = 0; v < VECTORS; v++)
            if (v < stored && NARROWED)
                ((uint2 *)p.output.data)[row * p.output.pitch + v * lanes + lane] =
                    p.narrowing.apply(affine[v].apply(x[v], scale));
            else if (v < stored)
                at(p.output, row)[v * lanes] = affine[v].apply(x[v], scale);
    }
}

// The spacing of a tensor's rows in vectors, or 0 if they can't be read so.
int64_t vector_pitch(const ci_node *node) {
    const ci_tensor &t = node->tensor;
    const int64_t n = 16 / ci_dtype_size(t.dtype), columns = t.shape.rank ? t.shape.dims[t.shape.rank - 1] : 1;
    const int64_t pitch = ci_tensor_pitch(&t, ci_order_row_major(t.shape.rank), columns);
    return (node->offset | pitch | columns) % n ? 0 : pitch / n;
}

// Is `part` the last axes of `whole`, after any leading ones of size 1?
bool ends_with(const ci_shape &whole, const ci_shape &part) {
    int64_t count = 1;
    for (int i = 1; i <= part.rank && part.dims[part.rank - i] == whole.dims[whole.rank - i]; i++)
        count *= part.dims[part.rank - i];
    return count == ci_shape_count(&part) && count >= whole.dims[whole.rank - 1];
}

// Covers the addition that makes the input, if one operand is whole and the other repeats at most along leading axes.
bool cover_addition(ci_step *step, State &s) {
    ci_node *add = step->node->inputs[0];
    if (!ci_node_is(add, "add"))
        return false;
    const int whole = ci_shape_equal(&add->inputs[0]->tensor.shape, &add->tensor.shape) ? 0 : 1;
    s.input = add->inputs[whole];
    s.addend = add->inputs[1 - whole];
    s.sum = add;
    return ci_shape_equal(&s.input->tensor.shape, &add->tensor.shape) &&
           ends_with(add->tensor.shape, s.addend->tensor.shape) && vector_pitch(s.input) && vector_pitch(s.addend) &&
           ci_cover(step, add);
}

// It is leaner than the launch that the roofline allows for.
double estimate(const ci_step *step) { return ci_roofline(step, 0.92, 1) - 0.6; }

void propose(ci_step *step) {
    State &s = *(State *)step->state;
    const ci_layer_norm_task t = ci_layer_norm_task_of(step->node);
    const int64_t vectors = t.columns * ci_dtype_size(step->node->tensor.dtype) / 16;
    s.input = step->node->inputs[0];
    s.each = lanes_for(vectors, 3) == lanes_for(vectors, 4) ? 3 : 4;
    if (t.rows > 1 || t.groups >= 1 << 30 || lanes_for(vectors, s.each) > MAX_LANES || !vector_pitch(s.input) ||
        !vector_pitch(step->node))
        return ci_decline(step, "it needs one axis of up to 1024 whole vectors of 16 bytes");
    s.quantize = ci_cover_quantize(step, step->node);
    ci_offer(step, estimate(step));
    if (cover_addition(step, s))
        ci_offer(step, estimate(step));
}

cinfer_status prepare(ci_step *step) {
    State &s = *(State *)step->state;
    const ci_layer_norm_task t = ci_layer_norm_task_of(step->node);
    // Every other step goes last to first, and so starts on what is still in L2.
    const auto rows_of = [&](const ci_node *node) {
        if (!node)
            return Rows{};
        const int64_t pitch = vector_pitch(node), last = ci_shape_count(&node->tensor.shape) / t.columns - 1;
        const bool narrowed = node == step->node && s.quantize;
        char *data = (char *)(narrowed ? s.quantize : node)->tensor.data;
        return step->position % 2 ? Rows{data + last * pitch * (narrowed ? 8 : 16), -pitch} : Rows{data, pitch};
    };
    Params &p = s.params;
    p.input = rows_of(s.input);
    p.addend = rows_of(s.addend);
    p.sum = rows_of(s.sum && ci_step_writes(step, s.sum) ? s.sum : nullptr);
    p.output = rows_of(step->node);
    p.addend_rows = Divisor::of(s.addend ? ci_shape_count(&s.addend->tensor.shape) / t.columns : 1);
    p.rows = (int)t.groups;
    p.vectors = (int)(t.columns * ci_dtype_size(step->node->tensor.dtype) / 16);
    p.lanes_log2 = __builtin_ctz(lanes_for(p.vectors, s.each));
    p.inverse_count = 1.f / t.columns;
    p.eps = t.eps;
    p.narrowing = s.quantize ? Narrowing::to(s.quantize->tensor) : Narrowing{};
    return ci_layer_norm_affine(step, step->node, &p.weight, &p.bias);
}

template <class T, bool NARROWED>
auto kernel_for(const State &s) {
    if (s.addend)
        return s.each == 3 ? normalize<T, 3, true, NARROWED> : normalize<T, 4, true, NARROWED>;
    return s.each == 3 ? normalize<T, 3, false, NARROWED> : normalize<T, 4, false, NARROWED>;
}

cinfer_status run(ci_step *step) {
    const State &s = *(State *)step->state;
    const int lanes = 1 << s.params.lanes_log2, threads = lanes > 32 ? lanes : MIN_THREADS;
    const int64_t resident = (int64_t)step->context->device.multiprocessors * (2 * MAX_LANES / threads);
    const unsigned blocks = (unsigned)ci_min(ci_ceil_div(s.params.rows, threads / lanes), resident);
    return with_any_type(step->node->tensor.dtype, [&]<class T>() {
        return launch(step, s.quantize ? kernel_for<half, true>(s) : kernel_for<T, false>(s),
                      {dim3(blocks), threads, MAX_LANES / 32 * sizeof(float)}, s.params);
    });
}

} // namespace

extern "C" const ci_impl ci_layer_norm_rows = {"layer_norm_rows", CI_NATIVE, sizeof(State), propose, prepare, run};
