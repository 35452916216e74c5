// The kernels of sift.h. blockIdx.y is the image.
#include "device/kernel.cuh"
#include "vision/sift.h"

constexpr int THREADS = 128;

CI_DEVICE int this_item() { return (int)(blockIdx.x * THREADS + threadIdx.x); }

CI_DEVICE void spoil(const ci_lists &out) { atomicMax(&out.lengths[blockIdx.y], out.room + 1); }

// Gives the place of a new record's words, or null if the list is full.
CI_DEVICE int32_t *append(const ci_lists &out, int item, int words) {
    const int at = atomicAdd(&out.lengths[blockIdx.y], CI_RECORD_HEADER + words);
    if (at + CI_RECORD_HEADER + words > out.room)
        return nullptr;
    int32_t *record = out.lists + (int64_t)blockIdx.y * out.room + at;
    record[0] = item, record[1] = words;
    return record + CI_RECORD_HEADER;
}

// ---------------------------------------------------------------- detectors

static __global__ void __launch_bounds__(THREADS) sift_candidates(ci_candidates_params p) {
    wait_for_inputs();
    const int candidate = this_item();
    ci_sieve sieve = p.sieve;
    ci_field values = p.values;
    sieve.field.first += blockIdx.y * p.out.row_values;
    values.first += blockIdx.y * p.out.row_values;
    if (candidate >= p.candidates || !ci_may_pass(&sieve, candidate))
        return;
    int32_t *words = append(p.out, candidate, p.value_count);
    for (int i = 0; words && i < p.value_count; i++)
        words[i] = bits_as<int32_t>(ci_field_at(&values, candidate, i));
}

cinfer_status ci_candidates_launch(ci_context *context, const ci_candidates_params *params) {
    ci_step step = {};
    step.context = context;
    const dim3 grid((unsigned)ci_ceil_div(params->candidates, THREADS), (unsigned)params->out.rows);
    return launch(&step, sift_candidates, {grid, THREADS, 0, 0}, *params);
}

// ---------------------------------------------------------------- segmenters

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

static __global__ void __launch_bounds__(THREADS) classify_cells(ci_classes_params p) {
    wait_for_inputs();
    const int cell = this_item(), cells = p.grid.size[0] * p.grid.size[1];
    if (cell >= cells)
        return;
    const float *values = p.grid.values + blockIdx.y * p.out.row_values + cell * p.grid.step[1];
    bool has_nan = false;
    p.cell_classes[(int64_t)blockIdx.y * cells + cell] = best_class(p, [&](int channel) {
        const float value = values[channel * p.grid.channel_step];
        has_nan |= value != value;
        return value;
    });
    if (has_nan)
        spoil(p.out);
}

static __global__ void __launch_bounds__(THREADS) trace_strips(ci_classes_params p) {
    wait_for_inputs();
    const ci_image_blends image = p.images[blockIdx.y];
    const int height = image.size[0], width = image.size[1];
    if (this_item() >= ci_strips_of(image.size))
        return;
    // Neighbouring threads take neighbouring columns, though items count down the columns.
    const int x = this_item() % width, strip = this_item() / width, top = strip * CI_STRIP_PIXELS;
    const ci_blend *downs = p.blends + image.first_blend, *across = downs + height + x;
    ci_grid grid = p.grid;
    grid.values += blockIdx.y * p.out.row_values;
    const int32_t *cell_classes = p.cell_classes + (int64_t)blockIdx.y * grid.size[0] * grid.size[1];

    // The pixel above the strip is looked at too. A column's first pixel always counts as a change.
    int32_t changes[2 * CI_STRIP_PIXELS], running = CI_MIXED_CLASSES;
    int words = 0;
    for (int y = top ? top - 1 : 0; y < height && y < top + CI_STRIP_PIXELS; y++) {
        int32_t here = ci_common_class(&grid, cell_classes, &downs[y], across);
        if (here == CI_MIXED_CLASSES)
            here = best_class(p, [&](int channel) { return ci_grid_at(&grid, channel, &downs[y], across); });
        if (here != running && y >= top) {
            changes[words++] = x * height + y;
            changes[words++] = here;
        }
        running = here;
    }
    int32_t *record = words ? append(p.out, x * (int)ci_ceil_div(height, CI_STRIP_PIXELS) + strip, words) : nullptr;
    for (int i = 0; record && i < words; i++)
        record[i] = changes[i];
}

cinfer_status ci_classes_launch(ci_context *context, const ci_classes_params *params) {
    ci_step step = {};
    step.context = context;
    const auto grid_for = [&](int64_t items) {
        return dim3((unsigned)ci_ceil_div(items, THREADS), (unsigned)params->out.rows);
    };
    const int64_t cells = (int64_t)params->grid.size[0] * params->grid.size[1];
    CI_TRY(launch(&step, classify_cells, {grid_for(cells), THREADS, 0, 0}, *params));
    return launch(&step, trace_strips, {grid_for(params->most_strips), THREADS, 0, 0}, *params);
}
