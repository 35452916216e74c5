// The host side of operands.cuh.
#include "kernels/product/sm90/operands.cuh"

namespace {

int step_channels(const ci_product &p) { return ROW_BYTES / (int)ci_dtype_size(ci_product_weight_type(&p)); }

int steps_of(const ci_product &p) { return p.head ? ci_product_steps(&p, step_channels(p)) : 0; }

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
    s = {{},
         Divisor::of(ci_ceil_div(p.in_channels, step_channels(p))),
         Divisor::of(p.kernel_w),
         p.stride_h,
         p.stride_w,
         p.pad_top,
         p.pad_left,
         p.dilation_h,
         p.dilation_w,
         ci_product_is_pointwise(&p)};
    const ci_precision precision = ci_arithmetic_of(p.head);
    if (s.pointwise)
        return map_pixels(&s.map, data, precision, p.input.pitch, ci_product_pixels(&p), p.in_channels, rows,
                          ROW_BYTES);
    const ci_map_source image = image_source(data, precision, p.input.pitch, p.in_channels, p.in_w, p.in_h, p.batch);
    const int lower[] = {-p.pad_left, -p.pad_top}, stride[] = {p.stride_w, p.stride_h};
    const int upper[] = {upper_corner(p.in_w, p.out_w, p.stride_w, p.pad_left),
                         upper_corner(p.in_h, p.out_h, p.stride_h, p.pad_top)};
    return ci_map_im2col(&s.map, &image, lower, upper, stride, rows);
}

} // namespace

bool Sum::match(ci_step *step, ci_node *head) {
    *this = {};
    if (!step->context->device.hopper || step->node->precision == CI_FP32 ||
        !ci_product_match(step, head, CI_TAKE_ALL | CI_TAKE_8_BITS, &main))
        return false;
    ci_product_trim(&main);
    if (head == step->node)
        patches.match(step, main);
    return suits(main);
}

bool Sum::match_shortcut(ci_step *step) {
    return !patches.source && ci_product_match_shortcut(step, &main, &shortcut) && suits(shortcut);
}

int Sum::steps() const { return steps_of(main) + steps_of(shortcut); }

cinfer_status map_pixels(CUtensorMap *map, const void *data, ci_precision precision, int64_t pitch, int64_t pixels,
                         int channels, int rows, int row_bytes) {
    const ci_map_source matrix = {data, precision, 2, {channels, pixels}, {1, pitch}};
    const int box[4] = {row_bytes / (int)ci_dtype_size(ci_precision_dtypes[precision]), rows};
    return data ? ci_map_boxes(map, &matrix, box, row_bytes) : CINFER_OK;
}

cinfer_status Operands::prepare(ci_step *step, const Sum &sum, int rows, ci_filter_order order, const float **shift) {
    step_bytes = (int64_t)ci_padded_filters(&sum.main) * ROW_BYTES;
    main_steps = steps_of(sum.main);
    steps = sum.steps();
    out_w = Divisor::of(sum.main.out_w);
    out_h = Divisor::of(sum.main.out_h);
    in_h = sum.main.in_h, kernel_h = sum.main.kernel_h, dilation_h = Divisor::of(sum.main.dilation_h);
    skips = !sum.shortcut.head && (int64_t)sum.main.pad_top * sum.main.out_w >= 2 * rows * sum.main.stride_h;
    CI_TRY(
        make_source(sources[0], sum.main, sum.patches.source ? step->scratch : ci_pixels_data(sum.main.input), rows));
    if (sum.shortcut.head)
        CI_TRY(make_source(sources[1], sum.shortcut, ci_pixels_data(sum.shortcut.input), rows));
    const ci_step_packing packing = {sum.patches.source ? &sum.patches.p : &sum.main, &sum.shortcut,
                                     sum.patches.source ? 1 : step_channels(sum.main), order};
    CI_TRY(ci_pack_steps(step, &packing, &weights));
    return ci_product_joint_shift(step, &sum.main, &sum.shortcut, shift);
}
