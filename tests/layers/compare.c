/* How close a result must be to the oracle's. */
#include "harness.h"

#include "quantize/quantize.h"

#include <inttypes.h>
#include <math.h>

/* The relative L2 error of one image. A single element may be off by ELEMENT_SLACK times as much. */
#define FP32_TOLERANCE 1e-5
#define FP16_TOLERANCE 2e-3
#define BF16_TOLERANCE (8 * FP16_TOLERANCE) /* it has three bits fewer */
#define ELEMENT_SLACK 10
/* The share of a quantised output that may round the other way. */
#define MOST_FLIPS 0.15

static double tolerance_of(const ci_plan *plan) {
    double tolerance = FP32_TOLERANCE;
    for (int i = 0; i < plan->node_count; i++)
        if (plan->nodes[i]->tensor.dtype == CI_BF16)
            return BF16_TOLERANCE;
        else if ((plan->nodes[i]->tensor.dtype != CI_F32 && !ci_is_whole(plan->nodes[i]->tensor.dtype)) ||
                 plan->nodes[i]->precision != CI_FP32)
            tolerance = FP16_TOLERANCE;
    return tolerance;
}

static double root_mean_square(const float *values, int64_t count) {
    double sum = 0;
    for (int64_t i = 0; i < count; i++)
        sum += isfinite(values[i]) ? (double)values[i] * values[i] : 0;
    return sqrt(sum / (double)count);
}

/* Compares the elements from `first` on. A NaN matches only in a case that puts one in. */
static cinfer_status compare_image(const float *got, const float *wanted, int64_t first, int64_t count,
                                   double tolerance, bool has_nan) {
    const double scale = root_mean_square(wanted + first, count);
    double squares = 0;
    int64_t wrong = 0, first_wrong = 0;
    for (int64_t i = first; i < first + count; i++) {
        if (got[i] == wanted[i] || (has_nan && isnan(got[i]) && isnan(wanted[i])))
            continue;
        const double error = fabs((double)got[i] - wanted[i]);
        squares += error * error;
        if (!(isfinite(error) && error <= ELEMENT_SLACK * tolerance * fmax(scale, fabsf(wanted[i]))) && !wrong++)
            first_wrong = i;
    }
    const double error = sqrt(squares / (double)count);
    if (wrong)
        return test_fail("%" PRId64 " of its %" PRId64 " elements are wrong, first number %" PRId64
                         " of the output: %g, not %g (relative error %.2g)",
                         wrong, count, first_wrong, got[first_wrong], wanted[first_wrong], error / scale);
    if (!(error <= tolerance * scale))
        return test_fail("the relative error is %.2g, above %g", error / scale, tolerance);
    return CINFER_OK;
}

/* That of the quantize layer whose values an output holds. Its step is 0 if there is none. */
static ci_rounding rounding_of(const ci_node *node) {
    while (node->input_count && !node->type->flops && !ci_node_is(node, "quantize"))
        node = node->inputs[0];
    return ci_node_is(node, "quantize") ? ci_rounding_of(node) : (ci_rounding){0};
}

/* Integers may be one step off, and no more. Near 0, e4m3's steps are finer than a sum's own error. */
static cinfer_status compare_rounded(const float *got, const float *wanted, int64_t count, ci_rounding rounding) {
    const double slack = ELEMENT_SLACK * FP16_TOLERANCE * root_mean_square(wanted, count);
    int64_t flips = 0;
    for (int64_t i = 0; i < count; i++) {
        const double error = fabs((double)got[i] - wanted[i]);
        if (!(error <= (rounding.e4m3 ? fabsf(wanted[i]) / 8 + slack : rounding.step)))
            return test_fail("element %" PRId64 " is %g, not %g", i, got[i], wanted[i]);
        flips += error > 0;
    }
    if ((double)flips > MOST_FLIPS * (double)count)
        return test_fail("%" PRId64 " of its %" PRId64 " elements were rounded the other way", flips, count);
    return CINFER_OK;
}

cinfer_status compare_results(const layer_case *c, const ci_plan *plan, const results *got, const results *wanted) {
    for (int i = 0; i < plan->output_count; i++) {
        const ci_shape *shape = &plan->outputs[i]->tensor.shape;
        const int64_t count = ci_shape_count(shape);
        if (root_mean_square(wanted->values[i], count) == 0)
            return test_fail("the oracle's output %d has no finite value but 0, so it checks nothing", i);
        const bool exact = ci_is_whole(plan->outputs[i]->inputs[0]->tensor.dtype);
        /* A few values can all be near 0 by chance, so tiny images are judged together. */
        const int64_t size = shape->rank && count / shape->dims[0] >= 16 ? count / shape->dims[0] : count;
        const ci_rounding rounding = rounding_of(plan->outputs[i]);
        if (rounding.step)
            CI_TRY(compare_rounded(got->values[i], wanted->values[i], count, rounding));
        for (int64_t image = 0; !rounding.step && image < count / size; image++)
            if (compare_image(got->values[i], wanted->values[i], image * size, size, exact ? 0 : tolerance_of(plan),
                              case_says(c, "nan"))) {
                ci_error_prefix("output %d %s, image %" PRId64, i, ci_shape_text(shape).text, image);
                return CINFER_ERROR_FORMAT;
            }
    }
    return CINFER_OK;
}
