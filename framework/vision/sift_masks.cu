// Objects' masks: their prototypes mixed, enlarged to the image, and cut at 0. The sums are in the CPU's order.
#include "vision/sift.cuh"

namespace {

constexpr int CHECKED = 16; // values for each thread

__global__ void __launch_bounds__(MARKERS) check_prototypes(const __grid_constant__ ci_masks_params p) {
    wait_for_inputs();
    const float *values = p.prototypes.values + blockIdx.y * p.row_values;
    bool finite = true;
    CI_GRID_LOOP (i, p.row_values)
        finite &= isfinite(values[i]);
    if (!finite)
        *p.out.spoiled = 1;
}

// One row of cells, mixed and blended across for one column of pixels.
CI_DEVICE float mix_across(const ci_masks_params &p, int image, int row, const ci_blend &across) {
    const ci_grid &grid = p.prototypes;
    const float *line = grid.values + image * p.row_values + row * grid.step[0];
    const float *coefficients = p.coefficients + (int64_t)blockIdx.y * grid.channels;
    float sum = 0;
    for (int i = 0; i < across.count; i++) {
        float logit = 0;
#pragma unroll 8
        for (int k = 0; k < grid.channels; k++)
            logit += coefficients[k] * line[k * grid.channel_step + across.cells[i]];
        sum += across.weights[i] * logit;
    }
    return sum;
}

// A thread takes a strip of the cutout, and keeps the last four rows of cells that it has mixed.
__global__ void __launch_bounds__(MARKERS) mark_edges(const __grid_constant__ ci_masks_params p) {
    __shared__ float mixed[4][MARKERS];
    __shared__ int mixed_rows[4][MARKERS];
    wait_for_inputs();
    const ci_object object = p.objects[blockIdx.y];
    const ci_span rows = object.cutout.rows, columns = object.cutout.columns;
    if (this_item() >= ci_cutout_strips(&object.cutout))
        return;
    const int column = this_item() % (columns.end - columns.first), strip = this_item() / (columns.end - columns.first);
    const ci_image_blends image = p.enlarging.images[object.image];
    const ci_blend *downs = p.enlarging.blends + image.first_blend;
    const ci_blend &across = downs[image.size[0] + columns.first + column];
    for (auto &slot : mixed_rows)
        slot[threadIdx.x] = -1;

    uint32_t bits = 0;
    bool above = false;
    const int top = rows.first + 32 * strip;
    for (int y = max(top - 1, rows.first); y < min(top + 32, rows.end + 1); y++) {
        float sum = 0;
        for (int i = 0; y < rows.end && i < downs[y].count; i++) {
            const int row = downs[y].cells[i], slot = row % 4;
            if (mixed_rows[slot][threadIdx.x] != row)
                mixed[slot][threadIdx.x] = mix_across(p, object.image, row, across);
            mixed_rows[slot][threadIdx.x] = row;
            sum += downs[y].weights[i] * mixed[slot][threadIdx.x];
        }
        bits |= (sum > 0) != above && y >= top ? 1u << (y - top) : 0;
        above = sum > 0;
    }
    marks_of(p.out)[column * ci_cutout_strips_down(&object.cutout) + strip] = bits;
}

__global__ void __launch_bounds__(COLLECTORS) collect_edges(const __grid_constant__ ci_masks_params p) {
    wait_for_inputs();
    const ci_object object = p.objects[blockIdx.y];
    const int count = list_marks(p.out, ci_cutout_strips(&object.cutout), 1);
    if (count < 0)
        return;
    const int height = p.enlarging.images[object.image].size[0], bits_down = 32 * ci_cutout_strips_down(&object.cutout);
    int32_t *list = open_list(p.out, count);
    for (int i = threadIdx.x; i < count; i += COLLECTORS) {
        const int item = items_of(p.out)[i];
        list[i] =
            (object.cutout.columns.first + item / bits_down) * height + object.cutout.rows.first + item % bits_down;
    }
}

} // namespace

cinfer_status ci_prototypes_check_launch(ci_context *context, const ci_masks_params *params, int images) {
    return launch_on_rows(context, check_prototypes, ci_ceil_div(params->row_values, CHECKED), MARKERS, images,
                          *params);
}

cinfer_status ci_masks_launch(ci_context *context, const ci_masks_params *params) {
    return mark_and_collect(context, mark_edges, params->out.mark_words, collect_edges, *params);
}
