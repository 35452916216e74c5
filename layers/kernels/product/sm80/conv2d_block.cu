// One kernel for a depthwise or grouped convolution and the pointwise ones around it: see block.h.
#include "kernels/product/sm80/block_stages.cuh"
#include "kernels/product/sm80/squeeze.h"

namespace {

// A block's share of the filter's groups, in chunks. A chunk is named by its first group, and the chunks take turns
// with two buffers.
struct Chunks {
    const BlockParams &p;
    const int begin, end;

    __device__ Chunks(const BlockParams &p, int rank)
        : p(p), begin(rank * p.tiling.share), end(min(begin + p.tiling.share, p.groups)) {}

    __device__ int groups(int first) const { return max(min(p.tiling.chunk, end - first), 0); }
    __device__ int wide_at(int buffer) const { return p.tiling.wide_at + buffer * p.tiling.wide_turn; }
    __device__ int expand_at(int buffer) const { return p.tiling.weights_at + buffer * p.tiling.weights_turn; }
    __device__ int filter_at(int buffer) const { return expand_at(buffer) + p.tiling.chunk * p.records.expand; }
    __device__ int project_at(int buffer) const { return filter_at(buffer) + p.tiling.chunk * p.records.filter; }

    // The weights that expand and filter the chunk at `front`, and those that project the one at `back`.
    __device__ void fetch_weights(const Loader &loader, int front, int front_buffer, int back, int back_buffer) const {
        const ci_block_records &r = p.records;
        loader.start([&](auto copy) {
            copy(expand_at(front_buffer), p.expand_weights + front * r.expand, groups(front) * r.expand);
            copy(filter_at(front_buffer), p.filter_weights + front * r.filter, groups(front) * r.filter);
            copy(project_at(back_buffer), p.project.weights + back * r.project, groups(back) * r.project);
        });
    }
    __device__ void fetch_wide(const Window &window, int first, int buffer) const {
        fetch_window(p, window, wide_at(buffer), p.tiling.wide_plane, first * CI_GROUP, 2 * groups(first));
    }
};

// The tail is what takes the filter's results: `start_tail` runs while the input travels, and `run_tail` once for each
// chunk, with its first group, its number of groups and the place of its projection's weights.
template <class T, int SUMS, class StartTail, class RunTail>
CI_DEVICE void run_phases(const BlockParams &p, int tile_number, int rank, StartTail start_tail, RunTail run_tail) {
    const ci_tiling &t = p.tiling;
    const Chunks chunks(p, rank);
    const int begin = chunks.begin, end = chunks.end;

    // Before the wait: the first chunk's weights, and the tables.
    Loader loader;
    chunks.fetch_weights(loader, begin, 0, begin, 0);
    const Tile tile = Tile::numbered(p, tile_number);
    map_outputs(p, tile);
    const Window window = map_inputs(p, tile);
    __syncthreads();
    wait_for_inputs();
    release_next_kernel();

    // Fetch all the input that is to be expanded, or else the first chunk of it.
    if (p.records.expand)
        fetch_window(p, window, t.in_at, t.in_plane, 0, 2 * ci_groups(p.in_channels));
    else
        chunks.fetch_wide(window, begin, 0);
    start_tail();
    loader.await();

    // The tail runs a chunk behind, so that it needs no barrier of its own. One more round ends it.
#pragma unroll 1
    for (int first = begin, buffer = 0;; first += t.chunk, buffer ^= 1) {
        // Start the next round's loads. The first chunk's projection came with the rest of its weights.
        const bool loads = first < end && end - begin > t.chunk;
        if (loads) {
            chunks.fetch_weights(loader, first + t.chunk, buffer ^ 1, first > begin ? first : end, buffer);
            if (!p.records.expand && first + t.chunk < end)
                chunks.fetch_wide(window, first + t.chunk, buffer ^ 1);
        }

        // Empty out_at of the chunk before, and fill wide_at with this one.
        if (first > begin)
            run_tail(first - t.chunk, chunks.groups(first - t.chunk), chunks.project_at(buffer ^ 1));
        if (first >= end)
            break;
        if (p.records.expand)
            expand<T, SUMS != 1>(p, window.patches, chunks.expand_at(buffer), chunks.groups(first));
        __syncthreads();

        // Filter it from wide_at into out_at.
        filter<T, SUMS != 0>(p, chunks.wide_at(buffer), chunks.filter_at(buffer), chunks.groups(first));
        if (loads)
            loader.await();
        else
            __syncthreads();
    }
}

// SUMS is the number of projected groups that a warp can hold, and 0 for a block that writes the filter's results.
template <class T, int SUMS>
__global__ __launch_bounds__(BLOCK_THREADS,
                             ci_block_residents(SUMS)) void block(const __grid_constant__ BlockParams p) {
    if (!Element<T>::MULTIPLIED)
        return;
    uint32_t tile = blockIdx.x;
    const int rank = p.project.split.take_remainder(tile);
    if constexpr (SUMS > 0) {
        Projection<T, SUMS, Tile> projection(p.project, Tile(), 0, ci_groups(p.project.channels), rank);
        run_phases<T, SUMS>(
            p, tile, rank, [&] { projection.add_residual(); },
            [&](int, int groups, int weights_at) {
                projection.accumulate(p.tiling.out_at, p.tiling.out_plane, weights_at, groups, [](auto &, int) {});
            });
        projection.finish();
    } else {
        run_phases<T, 0>(
            p, tile, rank, [] {},
            [&](int first, int groups, int) {
                if (p.partial_sums)
                    sum_channels<T>(p, p.partial_sums + ((int64_t)tile * p.groups + first) * CI_GROUP, groups);
                write_out(p, first, groups);
            });
    }
}

struct State {
    ci_block block;
    ci_tiling tiling;
    const char *expand_weights, *filter_weights, *project_weights;
    const float *project_shift;
    ci_squeeze_weights squeeze_weights;
};

int tiles_x(const State *s) { return (int)ci_ceil_div(s->block.filter.out_w, s->tiling.tile_w); }
int tiles_y(const State *s) { return (int)ci_ceil_div(s->block.filter.out_h, s->tiling.tile_h); }

void offer(ci_step *step) {
    State *s = (State *)step->state;
    const ci_product *filter = &s->block.filter;
    const bool squeezes = s->block.tail == CI_TAIL_SQUEEZE;
    if (squeezes && !ci_squeeze_fits(&step->context->device, &s->block.squeeze))
        return;
    ci_tilings best;
    ci_block_tilings(step, &s->block, &best);
    for (int i = 0; i < best.count; i++) {
        const ci_tiling *t = &(s->tiling = best.at[i]);
        const size_t sums = (size_t)filter->batch * tiles_x(s) * tiles_y(s) * ci_filter_groups(filter) * CI_GROUP;
        step->scratch_bytes = squeezes ? sums * sizeof(float) : 0;
        ci_offer_variant(step, t->cost, "%dx%d chunk %d split %d", t->tile_h, t->tile_w, t->chunk, t->split);
    }
}

void propose(ci_step *step) {
    if (multiplies_16_bits(step))
        ci_block_match(step, &((State *)step->state)->block, offer);
}

cinfer_status prepare(ci_step *step) {
    State *s = (State *)step->state;
    const ci_block *b = &s->block;
    if (b->expands)
        CI_TRY(ci_pack_by_output(step, &b->expand, ci_filter_groups(&b->filter), &s->expand_weights));
    if (b->tail == CI_TAIL_PROJECT) {
        CI_TRY(ci_pack_by_input(step, &b->project, &s->project_weights));
        CI_TRY(ci_product_shift(step, &b->project, &s->project_shift));
    }
    if (b->tail == CI_TAIL_SQUEEZE)
        CI_TRY(ci_squeeze_pack(step, &b->squeeze, &s->squeeze_weights));
    return ci_pack_filter(step, &b->filter, &s->filter_weights);
}

cinfer_status run(ci_step *step) {
    const State *s = (const State *)step->state;
    const ci_block *b = &s->block;
    const ci_tiling *t = &s->tiling;
    const ci_product *filter = &b->filter, *head = b->expands ? &b->expand : filter;
    const bool projects = b->tail == CI_TAIL_PROJECT, squeezes = b->tail == CI_TAIL_SQUEEZE;
    ProjectParams project = {.patches = Divisor::of(t->patches), .split = Divisor::of(t->split)};
    if (projects)
        project = project_params(&b->project, t, s->project_weights, s->project_shift);
    const BlockParams params = {
        .input = (const uint16_t *)head->input.node->tensor.data,
        .output = projects ? nullptr : (uint16_t *)filter->output.node->tensor.data,
        .partial_sums = squeezes ? (float *)step->scratch : nullptr,
        .expand_weights = s->expand_weights,
        .filter_weights = s->filter_weights,
        .in_pitch = (int)head->input.pitch,
        .out_pitch = (int)filter->output.pitch,
        .in_h = filter->in_h,
        .in_w = filter->in_w,
        .in_channels = head->in_channels,
        .out_h = filter->out_h,
        .out_w = filter->out_w,
        .channels = filter->out_channels,
        .groups = ci_filter_groups(filter),
        .kernel = filter->kernel_h,
        .stride = filter->stride_h,
        .pad_top = filter->pad_top,
        .pad_left = filter->pad_left,
        .filter = ci_product_is_depthwise(filter) ? depthwise(filter->kernel_h, filter->stride_h) : GROUPED,
        .span = Divisor::of(ci_filter_span(filter)),
        .tiles_x = Divisor::of(tiles_x(s)),
        .tiles_y = Divisor::of(tiles_y(s)),
        .tiling = *t,
        .records = ci_block_records_of(b),
        .expand_activation = b->expand.activation,
        .filter_activation = filter->activation,
        .project = project};
    const int tiles = tiles_x(s) * tiles_y(s);
    const ci_launch_shape shape = {dim3((unsigned)filter->batch * tiles * t->split), BLOCK_THREADS, t->shared_bytes,
                                   projects && t->split > 1 ? t->split : 0};
    CI_TRY(with_16_bits(step->node->tensor.dtype, [&]<class T>() {
        return launch(step,
                      !projects      ? block<T, 0>
                      : t->sums == 1 ? block<T, 1>
                                     : block<T, CI_MOST_SUMS>,
                      shape, params);
    }));
    if (squeezes)
        return ci_squeeze_run(step, &b->squeeze, &s->squeeze_weights, params.partial_sums, tiles, params.groups,
                              filter->out_h * filter->out_w);
    return CINFER_OK;
}

} // namespace

extern "C" const ci_impl ci_conv2d_block = {"conv2d_block", CI_NATIVE, sizeof(State), propose, prepare, run};
