// The index arithmetic of program.cuh, on the host. A position in the result is a list of digits, at first one for each
// axis. A view that cuts an axis in two, as a reshape into windows does, needs a digit cut in the same place.
#pragma once

#include "kernels/elementwise/program.cuh"

namespace program {

constexpr int MOST_CUT_DIGITS = 12; // before those that need not be apart are joined again

struct Linear {
    int64_t base, by[MOST_CUT_DIGITS];

    void add(const Linear &other, int64_t times) {
        base += other.base * times;
        for (int d = 0; d < MOST_CUT_DIGITS; d++)
            by[d] += other.by[d] * times;
    }
};

// An index for each axis of some tensor.
struct Position {
    Linear on[CI_MAX_RANK];

    Linear offset_in(const ci_tensor &tensor) const {
        Linear offset = {};
        for (int axis = 0; axis < tensor.shape.rank; axis++)
            offset.add(on[axis], tensor.strides[axis]);
        return offset;
    }

    // The same element of an input that is broadcast to this rank.
    Position within(const ci_shape &input, int rank) const {
        Position narrower = {};
        for (int axis = 0; axis < input.rank; axis++)
            if (input.dims[axis] > 1)
                narrower.on[axis] = on[rank - input.rank + axis];
        return narrower;
    }
};

struct Digits {
    struct {
        int axis; // or -1 for a line that is reduced
        int64_t unit, size;
    } at[MOST_CUT_DIGITS]; // from the innermost in the result's memory
    int count = 0;
    bool was_cut = false; // so every Linear is out of date

    explicit Digits(const ci_tensor &result) {
        const ci_order order = ci_order_of(&result);
        for (int i = result.shape.rank - 1; i >= 0; i--)
            if (result.shape.dims[order.axes[i]] > 1)
                at[count++] = {order.axes[i], 1, result.shape.dims[order.axes[i]]};
    }

    Position position() const {
        Position position = {};
        for (int d = 0; d < count; d++)
            if (at[d].axis >= 0)
                position.on[at[d].axis].by[d] = at[d].unit;
        return position;
    }

    // The digit for a line that the result lacks, or -1 if there is no room. It is the last, and is never cut.
    int reduced(int64_t size) {
        if (!count || at[count - 1].axis >= 0) {
            if (count == MOST_CUT_DIGITS)
                return -1;
            at[count++] = {-1, 1, size};
        }
        return count - 1;
    }

    int64_t bound(const Linear &value, bool upper) const {
        int64_t bound = value.base;
        for (int d = 0; d < count; d++)
            bound += (value.by[d] > 0) == upper ? value.by[d] * (at[d].size - 1) : 0;
        return bound;
    }

    // Leaves the quotient in `value`. False if the two are not linear, or will be only now that a digit was cut.
    bool take_remainder(Linear &value, int64_t divisor, Linear &rest) {
        rest = {(value.base % divisor + divisor) % divisor};
        value.base = (value.base - rest.base) / divisor;
        for (int d = 0; d < count; d++) {
            const int64_t step = llabs(value.by[d]);
            if (step % divisor == 0) {
                value.by[d] /= divisor;
            } else if (step * (at[d].size - 1) < divisor) {
                rest.by[d] = value.by[d], value.by[d] = 0;
            } else {
                if (at[d].axis >= 0 && divisor % step == 0 && at[d].size % (divisor / step) == 0 &&
                    count < MOST_CUT_DIGITS)
                    cut(d, divisor / step);
                return false;
            }
        }
        return bound(rest, false) >= 0 && bound(rest, true) < divisor;
    }

    // From a position in a view to the same element of the computed tensor that it shows. The view's strides are
    // spelled in that tensor's axes, and must never carry from one into the next.
    bool look_through(const ci_node *view, const ci_node *shown, Position &position) {
        const ci_tensor &from = view->tensor, &to = shown->tensor;
        const auto axis_for = [&](int64_t stride) {
            int found = -1;
            for (int axis = 0; axis < to.shape.rank; axis++)
                if (to.shape.dims[axis] > 1 && to.strides[axis] <= stride &&
                    (found < 0 || to.strides[axis] > to.strides[found]))
                    found = axis;
            return found;
        };
        Position inner = {};
        int64_t reach[CI_MAX_RANK] = {};
        for (int64_t left = view->offset - shown->offset; left;) {
            const int axis = axis_for(left);
            if (axis < 0)
                return false;
            reach[axis] = inner.on[axis].base = left / to.strides[axis];
            left %= to.strides[axis];
        }
        for (int own = 0; own < from.shape.rank; own++) {
            Linear index = position.on[own], rest;
            for (int64_t size = from.shape.dims[own], stride = from.strides[own]; size > 1 && stride;) {
                const int axis = axis_for(stride);
                if (axis < 0 || stride % to.strides[axis])
                    return false;
                const int64_t step = stride / to.strides[axis], room = ci_ceil_div(to.shape.dims[axis], step);
                if (size <= room)
                    rest = index;
                else if (room < 2 || !take_remainder(index, room, rest))
                    return false;
                inner.on[axis].add(rest, step);
                if ((reach[axis] += (ci_min(size, room) - 1) * step) >= to.shape.dims[axis])
                    return false;
                size = ci_ceil_div(size, room), stride *= room;
            }
        }
        position = inner;
        return true;
    }

  private:
    void cut(int digit, int64_t inner_size) {
        for (int d = count++; d > digit; d--)
            at[d] = at[d - 1];
        at[digit].size = inner_size;
        at[digit + 1].unit *= inner_size, at[digit + 1].size /= inner_size;
        was_cut = true;
    }
};

// How the digits become the kernel's: the innermost make up a vector's lanes, and neighbours join where they can.
struct Vectors {
    struct Digit {
        int from; // the original digit, of which one step here is `unit` steps
        int64_t unit, size;
    } digits[MOST_CUT_DIGITS + 1] = {}, lanes[3] = {};
    int count = 0, lane_digits = 0;
    int64_t row = 0; // as in Params
    Form column = {0, 0, {LANES}};
    int turn = -1; // the original digit that the turns count

    // `line` is an original digit, or -1.
    Vectors(const Digits &cut, const Linear *const *uses, int use_count, int line, bool along) {
        if (along)
            digits[count++] = {line, LANES, ITEMS};
        for (int d = 0; d < cut.count; d++) {
            if (d == line)
                continue;
            bool joins = count > along;
            for (int i = 0; joins && i < use_count; i++)
                joins = uses[i]->by[d] == uses[i]->by[digits[count - 1].from] * digits[count - 1].size;
            if (joins)
                digits[count - 1].size *= cut.at[d].size;
            else
                digits[count++] = {d, 1, cut.at[d].size};
        }
        if (along) {
            lanes[lane_digits++] = {line, 1, LANES};
            row = cut.at[line].size % VALUES;
            return;
        }
        turn = line;
        if (!count)
            digits[count++] = {MOST_CUT_DIGITS - 1, 1, 1};
        int64_t wanted = LANES;
        for (; count > 1 && digits[0].size < wanted && wanted % digits[0].size == 0; count--) {
            wanted /= (lanes[lane_digits++] = digits[0]).size;
            memmove(digits, digits + 1, sizeof(Digit) * (count - 1));
        }
        lanes[lane_digits++] = {digits[0].from, 1, wanted};
        row = digits[0].size % wanted ? digits[0].size * (LANES / wanted) : 0;
        digits[0].unit = wanted, digits[0].size = ci_ceil_div(digits[0].size, wanted);
    }

    // Makes the digit by which the input moves least the second. Gives that step, or 0 if there is no such digit.
    int64_t follow(const Linear &input) {
        const auto step = [&](int d) { return (int64_t)llabs(input.by[digits[d].from]); };
        int least = 0;
        for (int d = 1; d < count; d++)
            least = step(d) && (!least || step(d) < step(least)) ? d : least;
        if (!least)
            return 0;
        const Digit nearest = digits[least];
        memmove(digits + 2, digits + 1, sizeof(Digit) * (least - 1));
        digits[1] = nearest;
        return step(1);
    }

    // In a transposition a warp takes a tile: a few vectors from each of the rows that are neighbours in the input.
    bool tile(const Linear &input) {
        constexpr int WIDTH = 4;
        Vectors tiled = *this;
        if (llabs(input.by[lanes[0].from]) < LANES || tiled.follow(input) != 1)
            return false;
        *this = tiled;
        if (const Digit whole = digits[0]; whole.size >= 2 * WIDTH && count < MOST_DIGITS) {
            memmove(digits + 3, digits + 2, sizeof(Digit) * (count++ - 2));
            digits[0].size = WIDTH;
            digits[2] = {whole.from, whole.unit * WIDTH, ci_ceil_div(whole.size, WIDTH)};
            column.by_digit[2] = WIDTH * LANES;
            row = row || whole.size % WIDTH == 0 ? row : whole.size * LANES;
        }
        return true;
    }

    Form form_of(const Linear &value) const {
        Form form = {(int)value.base, turn < 0 ? 0 : (int)value.by[turn]};
        for (int d = 0; d < count; d++)
            form.by_digit[d] = digits[d].size > 1 ? (int)(value.by[digits[d].from] * digits[d].unit) : 0;
        for (int lane = 0; lane < LANES; lane++)
            for (int64_t d = 0, rest = lane; d < lane_digits; rest /= lanes[d++].size)
                form.by_lane[lane] += (int)(rest % lanes[d].size * value.by[lanes[d].from]);
        return form;
    }
};

} // namespace program
