/* Defines the table KERNELS, for a file that has completed vector.h and defined ROWS and usable(). */
#pragma once

#include "kernels/cpu/kernels.h"
#include "kernels/cpu/vector.h"

/* ---------------------------------------------------------------- products */

/* The sums of one panel, which stay in registers: the shape is constant wherever this is used. */
typedef struct {
    int rows, vectors;
    int64_t column, width;
} tile;

INLINE void add_products(const ci_strip *s, tile t, vector sums[ROWS][2]) {
    const vector *right = (const vector *)(s->right + t.column * s->segments * s->length);
    const int64_t rows_before = t.column / 2 / LANES * s->segments * s->length;
    const char *ahead = s->ahead ? s->ahead + rows_before * s->ahead_step : (const char *)s;
    for (int64_t segment = 0; segment < s->segments; segment++) {
        const float *const *left = s->left + segment * CI_MAX_STRIP_ROWS;
        int64_t k = 0;
#pragma GCC unroll 2
        do {
            UNROLLED (row, t.rows)
                UNROLLED (v, t.vectors)
                    sums[row][v] += left[row][k] * right[v];
            right += t.vectors;
            __builtin_prefetch(ahead, 0, 2);
            ahead += s->ahead_step;
        } while (++k < s->length);
    }
}

INLINE void add_columnwise(const ci_strip *s, tile t, vector sums[ROWS][2]) {
    const vector *right = (const vector *)(s->right + t.column * s->segments);
    for (int64_t segment = 0; segment < s->segments; segment++, right += t.vectors) {
        const float *const *left = s->left + segment * CI_MAX_STRIP_ROWS;
        UNROLLED (row, t.rows)
            UNROLLED (v, t.vectors)
                sums[row][v] += load(left[row] + t.column + v * LANES, t.width - v * LANES) * right[v];
    }
}

INLINE void compute_tile(const ci_strip *s, tile t, bool columnwise) {
    vector sums[ROWS][2];
    UNROLLED (v, t.vectors) {
        const vector shift = s->shift ? load(s->shift + t.column + v * LANES, t.width - v * LANES) : all(0);
        UNROLLED (row, t.rows)
            sums[row][v] = shift;
    }
    if (columnwise)
        add_columnwise(s, t, sums);
    else
        add_products(s, t, sums);

    const bool clamps = s->activation && s->activation->function <= CI_CLIP;
    const float low = clamps ? s->activation->min : -INFINITY, high = clamps ? s->activation->max : INFINITY;
    const float *residual = s->residual;
    float *output = s->output;
    const int64_t residual_pitch = s->residual_pitch, output_pitch = s->output_pitch;
    UNROLLED (row, t.rows)
        UNROLLED (v, t.vectors) {
            const int64_t column = t.column + v * LANES, count = t.width - v * LANES;
            if (residual)
                sums[row][v] += load(residual + row * residual_pitch + column, count);
            store(output + row * output_pitch + column, clamp(sums[row][v], low, high), count);
        }
}

INLINE void compute_rows(const ci_strip *s, int rows, bool columnwise) {
    const int64_t panel = (int64_t)2 * LANES;
    int64_t column = 0;
    for (; column + panel <= s->columns; column += panel)
        compute_tile(s, (tile){rows, 2, column, panel}, columnwise);
    if (s->columns - column > LANES)
        compute_tile(s, (tile){rows, 2, column, s->columns - column}, columnwise);
    else if (s->columns > column)
        compute_tile(s, (tile){rows, 1, column, s->columns - column}, columnwise);
}

/* Functions that need registers of their own take a second pass, while the strip is in the first-level cache. */
static TARGET void activate_strip(const ci_strip *s) {
    const ci_activation activation = *s->activation;
    for (int row = 0; row < s->rows; row++) {
        float *values = s->output + row * s->output_pitch;
        for (int64_t i = 0, count = s->columns; i < count; i += LANES)
            store(values + i, activate(&activation, load(values + i, count - i)), count - i);
    }
}

INLINE void compute_strip(const ci_strip *s, bool columnwise) {
    _Static_assert(ROWS == 6 || ROWS == 7, "each number of rows has a branch");
    if (s->rows == ROWS)
        compute_rows(s, ROWS, columnwise);
#if ROWS > 6
    else if (s->rows == 6)
        compute_rows(s, 6, columnwise);
#endif
    else if (s->rows == 5)
        compute_rows(s, 5, columnwise);
    else if (s->rows == 4)
        compute_rows(s, 4, columnwise);
    else if (s->rows == 3)
        compute_rows(s, 3, columnwise);
    else if (s->rows == 2)
        compute_rows(s, 2, columnwise);
    else
        compute_rows(s, 1, columnwise);
    if (s->activation && s->activation->function > CI_CLIP)
        activate_strip(s);
}

static TARGET void multiply(const ci_strip *strip) { compute_strip(strip, false); }

static TARGET void multiply_columnwise(const ci_strip *strip) { compute_strip(strip, true); }

/* ---------------------------------------------------------------- reductions */

/* The larger one passes a NaN on from either side. */
INLINE vector combine(vector a, vector b, bool largest) {
    return largest ? choose(a >= -INFINITY, larger(a, b), a) : a + b;
}

/* Each row is reduced by itself first, which keeps long sums accurate and memory accesses in order. */
INLINE void pool_rows(float *output, ci_patch p, bool largest, float scale) {
    for (int64_t row = 0; row < p.rows; row++)
        for (int64_t channel = 0; channel < p.channels; channel += LANES) {
            const float *first = p.first + row * p.row_step + channel;
            const int64_t count = p.channels - channel;
            vector result = load(first, count);
            for (int64_t column = 1; column < p.columns; column++)
                result = combine(result, load(first + column * p.column_step, count), largest);
            if (row)
                result = combine(result, load(output + channel, count), largest);
            store(output + channel, !largest && row == p.rows - 1 ? result * scale : result, count);
        }
}

static TARGET void pool(float *output, const ci_patch *patch, bool largest, float scale) {
    if (largest)
        pool_rows(output, *patch, true, scale);
    else
        pool_rows(output, *patch, false, scale);
}

/* Sums the deviations from `centre`, and their squares, in stretches short enough for floats. */
INLINE void sum_deviations(const float *input, int64_t count, float centre, double *sum, double *squares) {
    const int64_t stretch = (int64_t)256 * LANES;
    *sum = *squares = 0;
    for (int64_t start = 0; start < count; start += stretch) {
        vector plain = all(0), squared = all(0);
        for (int64_t i = start, end = ci_min(count, start + stretch); i < end; i += LANES) {
            const vector deviation = padded(load(input + i, end - i) - centre, end - i, 0);
            plain += deviation;
            squared += deviation * deviation;
        }
        *sum += sum_of_lanes(plain);
        *squares += sum_of_lanes(squared);
    }
}

/* The second pass also finds the first one's rounding error, which matters where the mean dwarfs the spread. */
static TARGET void normalize(float *output, const float *input, int64_t count, const float *weight, const float *bias,
                             float eps) {
    double sum, squares;
    sum_deviations(input, count, 0, &sum, &squares);
    const float centre = (float)(sum / (double)count);
    sum_deviations(input, count, centre, &sum, &squares);
    const double error = sum / (double)count, variance = squares / (double)count - error * error;
    const float scale = (float)(1 / sqrt((variance < 0 ? 0 : variance) + eps));
    for (int64_t i = 0; i < count; i += LANES) {
        const vector normal = (load(input + i, count - i) - centre - (float)error) * scale;
        store(output + i, normal * load(weight + i, count - i) + load(bias + i, count - i), count - i);
    }
}

static TARGET void softmax(float *output, const float *input, int64_t count, float if_empty) {
    vector tops = all(-0x1.fffffep127f), sums = all(0); /* finite, so that minus infinity less it is no NaN */
    for (int64_t i = 0; i < count; i += LANES)
        tops = larger(padded(load(input + i, count - i), count - i, -INFINITY), tops);
    float top = tops[0];
    UNROLLED (i, LANES)
        top = tops[i] > top ? tops[i] : top;
    for (int64_t i = 0; i < count; i += LANES) {
        const vector weight = padded(exponential(load(input + i, count - i) - top), count - i, 0);
        store(output + i, weight, count - i);
        sums += weight;
    }
    const float total = sum_of_lanes(sums), scale = total == 0 ? if_empty : 1 / total;
    for (int64_t i = 0; i < count; i += LANES)
        store(output + i, load(output + i, count - i) * scale, count - i);
}

const ci_kernels KERNELS = {LANES, ROWS, usable, multiply, multiply_columnwise, pool, normalize, softmax};
