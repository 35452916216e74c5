// One kernel for a depthwise or grouped convolution and the pointwise ones around it: see block.h.
#include "kernels/product/sm80/block_stages.cuh"
#include "kernels/product/sm80/squeeze.h"

namespace {

// Takes the block's share of the channels through the stages. While one chunk is expanded, `consume` uses the
// filter's results for the chunk before, and the weights for the next one arrive.
template <class T, int SUMS, class Start, class Consume>
CI_DEVICE void run_stages(const BlockParams &p, int tile, int rank, Start start, Consume consume) {
    const ci_tiling &t = p.tiling;
    const ci_block_records &r = p.records;
    const int begin = rank * t.share, end = min(begin + t.share, p.groups);
    const auto size = [&](int first) { return max(min(t.chunk, end - first), 0); };
    const auto expand_at = [&](int turn) { return t.weights_at + turn * t.weights_turn; };
    const auto filter_at = [&](int turn) { return expand_at(turn) + t.chunk * r.expand; };
    const auto project_at = [&](int turn) { return filter_at(turn) + t.chunk * r.filter; };

    // The weights that expand and filter the chunk at `front`, and those that project the one at `back`.
    Loader loader;
    const auto fetch_weights = [&](int front, int front_turn, int back, int back_turn) {
        loader.start([&](auto copy) {
            copy(expand_at(front_turn), p.expand_weights + front * r.expand, size(front) * r.expand);
            copy(filter_at(front_turn), p.filter_weights + front * r.filter, size(front) * r.filter);
            copy(project_at(back_turn), p.project.weights + back * r.project, size(back) * r.project);
        });
    };
    fetch_weights(begin, 0, begin, 0);
    const Window window = map_tile(p, tile);
    const auto fetch_wide = [&](int first, int turn) {
        window.fetch(p, t.wide_at + turn * t.wide_turn, t.wide_plane, first * CI_GROUP, 2 * size(first));
    };
    __syncthreads();

    wait_for_inputs();
    release_next_kernel();
    if (r.expand)
        window.fetch(p, t.in_at, t.in_plane, 0, 2 * ci_groups(p.in_channels));
    else
        fetch_wide(begin, 0);
    start();
    loader.await();
#pragma unroll 1
    for (int first = begin, turn = 0;; first += t.chunk, turn ^= 1) {
        const bool loads = first < end && end - begin > t.chunk;
        if (loads) {
            fetch_weights(first + t.chunk, turn ^ 1, first > begin ? first : end, turn);
            if (!r.expand && first + t.chunk < end)
                fetch_wide(first + t.chunk, turn ^ 1);
        }
        if (first > begin)
            consume(first - t.chunk, size(first - t.chunk), project_at(turn ^ 1));
        if (first >= end)
            break;
        if (r.expand)
            expand<T, SUMS != 1>(p, window.patches, expand_at(turn), size(first));
        __syncthreads();
        filter<T, SUMS != 0>(p, t.wide_at + turn * t.wide_turn, filter_at(turn), size(first));
        if (loads)
            loader.await();
        else
            __syncthreads();
    }
}

// SUMS is 0 for a block that doesn't project.
template <class T, int SUMS>
__global__ __launch_bounds__(BLOCK_THREADS,
                             ci_block_residents(SUMS)) void block(const __grid_constant__ BlockParams p) {
    if (!Element<T>::MULTIPLIED)
        return;
    uint32_t tile = blockIdx.x;
    const int rank = p.project.split.take_remainder(tile);
    if constexpr (SUMS > 0) {
        Projection<T, SUMS, Tile> projection(p.project, Tile(), 0, ci_groups(p.project.channels), rank);
        run_stages<T, SUMS>(
            p, tile, rank, [&] { projection.add_residual(); },
            [&](int, int groups, int weights_at) {
                projection.accumulate(p.tiling.out_at, p.tiling.out_plane, weights_at, groups, [](auto &, int) {});
            });
        projection.finish();
    } else {
        run_stages<T, 0>(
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
    const BlockParams params = {.input = (const uint16_t *)head->input.node->tensor.data,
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
                                .filter =
                                    ci_product_is_depthwise(filter) ? 10 * filter->kernel_h + filter->stride_h : 0,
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
