// The host side of operands.cuh.
#include "kernels/product/sm90/operands.cuh"

namespace {

constexpr int WIDEST_TILE = 256; // a tile may read this many filters past the last

int steps_of(const ci_product &p) { return p.head ? (int)ci_ceil_div(p.in_channels, 64) * p.kernel_h * p.kernel_w : 0; }

// Where the last window starts, relative to the image's end.
int upper_corner(int in, int out, int stride, int pad) { return (out - 1) * stride - pad + 1 - in; }

bool axis_fits(int in, int out, int kernel, int stride, int dilation, int pad) {
    const int upper = upper_corner(in, out, stride, pad);
    return stride <= 8 && pad <= 128 && upper >= -128 && upper <= 127 && (kernel - 1) * dilation < 256;
}

// The limits are the copy engine's. A filter over very few channels would leave most of each step empty.
bool suits(const ci_product &p) {
    const int64_t taps = (int64_t)p.kernel_h * p.kernel_w;
    return p.groups == 1 && (taps == 1 || p.in_channels > 8) && taps * p.in_channels < 1 << 24 &&
           axis_fits(p.in_h, p.out_h, p.kernel_h, p.stride_h, p.dilation_h, p.pad_top) &&
           axis_fits(p.in_w, p.out_w, p.kernel_w, p.stride_w, p.dilation_w, p.pad_left);
}

cinfer_status make_source(Source &s, const ci_product &p, const void *data, int rows) {
    s = {{},           (int)ci_ceil_div(p.in_channels, 64),
         p.kernel_w,   p.stride_h,
         p.stride_w,   p.pad_top,
         p.pad_left,   p.dilation_h,
         p.dilation_w, ci_product_is_pointwise(&p)};
    if (s.pointwise)
        return map_pixels(&s.map, data, p.input.pitch, ci_product_pixels(&p), p.in_channels, rows);
    const ci_map_source image = image_source(data, p.input.pitch, p.in_channels, p.in_w, p.in_h, p.batch);
    const int lower[] = {-p.pad_left, -p.pad_top}, stride[] = {p.stride_w, p.stride_h};
    const int upper[] = {upper_corner(p.in_w, p.out_w, p.stride_w, p.pad_left),
                         upper_corner(p.in_h, p.out_h, p.stride_h, p.pad_top)};
    return ci_map_im2col(&s.map, &image, lower, upper, stride, rows);
}

int64_t step_bytes_of(const ci_product &p) { return ci_round_up(p.out_channels, 32) * ROW_BYTES; }

struct Packing {
    const Sum &sum;
    bool adjacent;
    char *first_step;
};

void pack_filter(void *argument, int channel, const float *filter, int64_t count) {
    const Packing &packing = *(Packing *)argument;
    channel = packing.adjacent ? adjacent_channel(channel) : channel;
    char *row = packing.first_step + (int64_t)channel * ROW_BYTES;
    for (int64_t at = 0; at < count; at += 64, row += step_bytes_of(packing.sum.main)) {
        uint4 pieces[8] = {};
        ci_from_floats(pieces, CI_F16, filter + at, ci_min(count - at, 64));
        for (int i = 0; i < 8; i++)
            ((uint4 *)row)[i ^ channel % 8] = pieces[i];
    }
}

cinfer_status pack(const void *argument, void *memory) {
    Packing packing = *(const Packing *)argument;
    const Sum &sum = packing.sum;
    packing.first_step = (char *)memory;
    CI_TRY(sum.patches.source ? ci_product_visit_filters(&sum.patches.p, 1, pack_filter, &packing)
                              : ci_product_visit_filters(&sum.main, 64, pack_filter, &packing));
    packing.first_step += steps_of(sum.main) * step_bytes_of(sum.main);
    return sum.shortcut.head ? ci_product_visit_filters(&sum.shortcut, 64, pack_filter, &packing) : CINFER_OK;
}

} // namespace

bool Sum::match(ci_step *step, ci_node *head) {
    *this = {};
    if (!step->context->device.hopper || step->node->tensor.dtype != CI_F16 ||
        !ci_product_match(step, head, CI_TAKE_ALL, &main))
        return false;
    if (head == step->node)
        patches.match(step, main);
    return suits(main);
}

bool Sum::match_shortcut(ci_step *step) {
    if (!ci_product_match_shortcut(step, &main, &shortcut) || !suits(shortcut))
        return false;
    main.residual = {};
    return true;
}

int Sum::steps() const { return steps_of(main) + steps_of(shortcut); }

cinfer_status map_pixels(CUtensorMap *map, const void *data, int64_t pitch, int64_t pixels, int channels, int rows) {
    const ci_map_source matrix = {data, 2, {channels, pixels}, {1, pitch}};
    const int box[4] = {64, rows};
    return data ? ci_map_boxes(map, &matrix, box, ROW_BYTES) : CINFER_OK;
}

cinfer_status Operands::prepare(ci_step *step, const Sum &sum, int rows, bool adjacent, const float **shift) {
    const bool folded = sum.shortcut.head;
    step_bytes = step_bytes_of(sum.main);
    main_steps = steps_of(sum.main);
    steps = sum.steps();
    out_w = Divisor::of(sum.main.out_w);
    out_h = Divisor::of(sum.main.out_h);
    CI_TRY(
        make_source(sources[0], sum.main, sum.patches.source ? step->scratch : ci_pixels_data(sum.main.input), rows));
    if (folded)
        CI_TRY(make_source(sources[1], sum.shortcut, ci_pixels_data(sum.shortcut.input), rows));
    const Packing packing = {sum, adjacent};
    CI_TRY(ci_product_constant(step, &sum.main, adjacent ? "adjacent steps" : "steps",
                               steps * step_bytes + WIDEST_TILE * ROW_BYTES, pack, &packing, (const void **)&weights));
    return ci_product_joint_shift(step, &sum.main, folded ? &sum.shortcut : nullptr, shift);
}
