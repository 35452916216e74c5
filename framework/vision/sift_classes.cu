// A segmenter's classes at the image's own size, and the places where they change.
#include "vision/sift.cuh"

namespace {

template <class Value>
CI_DEVICE int32_t best_class(const ci_classes_params &p, Value value_of) {
    int32_t winner = 0;
    float best = p.ranking.floor;
    for (int channel = 0; channel < p.grid.channels; channel++) {
        const float value = value_of(channel);
        if (value > best)
            best = value, winner = p.ranking.first_class + channel;
    }
    return winner;
}

__global__ void __launch_bounds__(MARKERS) classify_cells(const __grid_constant__ ci_classes_params p) {
    wait_for_inputs();
    const int cell = this_item(), cells = p.grid.size[0] * p.grid.size[1];
    if (cell >= cells)
        return;
    const float *values = p.grid.values + blockIdx.y * p.row_values + cell * p.grid.step[1];
    bool has_nan = false;
    p.cell_classes[(int64_t)blockIdx.y * cells + cell] = best_class(p, [&](int channel) {
        const float value = values[channel * p.grid.channel_step];
        has_nan |= value != value;
        return value;
    });
    if (has_nan)
        *p.out.spoiled = 1;
}

struct Image {
    const ci_classes_params &p;
    ci_grid grid;
    const int32_t *cell_classes;
    const ci_blend *blends;
    int height, width, strips_down;

    __device__ explicit Image(const ci_classes_params &params) : p(params), grid(p.grid) {
        const ci_image_blends image = p.enlarging.images[blockIdx.y];
        grid.values += blockIdx.y * p.row_values;
        cell_classes = p.cell_classes + (int64_t)blockIdx.y * grid.size[0] * grid.size[1];
        blends = p.enlarging.blends + image.first_blend;
        height = image.size[0], width = image.size[1], strips_down = ci_strips_down(height);
    }

    __device__ int32_t class_at(int y, int x) const {
        const ci_blend *down = blends + y, *across = blends + height + x;
        const int32_t common = ci_common_class(&grid, cell_classes, down, across);
        return common != CI_MIXED_CLASSES
                   ? common
                   : best_class(p, [&](int channel) { return ci_grid_at(&grid, channel, down, across); });
    }
};

// A thread takes a strip. Neighbouring threads take neighbouring columns, though words count down the columns.
__global__ void __launch_bounds__(MARKERS) mark_changes(const __grid_constant__ ci_classes_params p) {
    wait_for_inputs();
    const Image image(p);
    const int x = this_item() % image.width, strip = this_item() / image.width, top = 32 * strip;
    if (strip >= image.strips_down)
        return;
    uint32_t bits = 0;
    int32_t above = CI_MIXED_CLASSES;
    for (int y = max(top - 1, 0); y < min(top + 32, image.height); y++) {
        const int32_t here = image.class_at(y, x);
        bits |= here != above && y >= top ? 1u << (y - top) : 0;
        above = here;
    }
    marks_of(p.out)[x * image.strips_down + strip] = bits;
}

__global__ void __launch_bounds__(COLLECTORS) collect_changes(const __grid_constant__ ci_classes_params p) {
    wait_for_inputs();
    const Image image(p);
    const int count = list_marks(p.out, image.strips_down * image.width, 2);
    if (count < 0)
        return;
    int2 *list = (int2 *)open_list(p.out, 2 * count);
    for (int i = threadIdx.x; i < count; i += COLLECTORS) {
        const int item = items_of(p.out)[i], x = item / (32 * image.strips_down), y = item % (32 * image.strips_down);
        list[i] = make_int2(x * image.height + y, image.class_at(y, x));
    }
}

} // namespace

cinfer_status ci_classes_launch(ci_context *context, const ci_classes_params *params) {
    const int64_t cells = (int64_t)params->grid.size[0] * params->grid.size[1];
    CI_TRY(launch_on_rows(context, classify_cells, cells, MARKERS, params->out.rows, *params));
    return mark_and_collect(context, mark_changes, params->out.mark_words, collect_changes, *params);
}
