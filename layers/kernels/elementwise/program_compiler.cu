// Turns the nodes that a step covers into a program, from the result back to the tensors that it reads.
#include "conv2d/conv2d.h"
#include "kernels/elementwise/digits.cuh"
#include "kernels/reduce/reduce.h"
#include "pad/pad.h"
#include "softmax/softmax.h"

namespace program {
namespace {

constexpr int64_t MOST_OFFSET = 1 << 30;

ci_operation operation_of(const ci_node *node) {
    static const char *const names[] = {"add", "sub", "mul", "div", "pow", "min", "max"};
    for (int i = 0; i < CI_COUNT(names); i++)
        if (ci_node_is(node, names[i]))
            return (ci_operation)(CI_ADD + i);
    return CI_FIRST;
}

// Are all of its elements one constant?
bool is_number(const ci_node *node, float &number) {
    if (!ci_is_float(node->tensor.dtype))
        return false;
    if (node->type->layout == CI_LAYOUT_WEIGHT && ci_shape_count(&node->tensor.shape) == 1)
        number = node->type->element ? node->type->element(node, 0) : ci_weight_at(node->weights[0], 0);
    else if (!(node->is_view || ci_node_is(node, "copy")) || !is_number(node->inputs[0], number))
        return false;
    float stored;
    ci_from_floats(&stored, node->tensor.dtype, &number, 1);
    ci_to_floats(&number, &stored, node->tensor.dtype, 1);
    return true;
}

// The short axis of its input that a node combines, and how. A convolution with one 1x1 filter is a weighted sum.
struct Line {
    int axis = -1;
    int64_t size = 0;
    ci_reducer function = CI_SUM;

    explicit Line(const ci_node *node) {
        if (ci_node_is(node, "reduce")) {
            unsigned axes;
            function = ci_reduce_function(node, &axes);
            if (function <= CI_LARGEST && __builtin_popcount(axes) == 1)
                take(node, __builtin_ctz(axes), MOST_TURNS);
        } else if (ci_node_is(node, "softmax")) {
            if (const ci_softmax &softmax = *(const ci_softmax *)node->attrs; !softmax.log)
                take(node, ci_axis_of(node, softmax.axis), VALUES);
        } else if (ci_node_is(node, "conv2d")) {
            const ci_conv2d &conv = *(const ci_conv2d *)node->attrs;
            bool sums = conv.out_channels == 1;
            for (int i = 0; i < 2; i++)
                sums &= conv.kernel[i] == 1 && conv.stride[i] == 1 &&
                        node->tensor.shape.dims[2 + i] == ci_input_of(node, 0)->shape.dims[2 + i];
            if (sums)
                take(node, 1, VALUES);
        }
    }

    void take(const ci_node *node, int candidate, int64_t most) {
        size = ci_input_of(node, 0)->shape.dims[candidate];
        axis = size > 1 && size <= most ? candidate : -1;
    }
};

// A node's element at a position.
struct Value {
    const ci_node *node;
    Position position;

    Value input(int index) const {
        const ci_node *input = node->inputs[index];
        return {input, position.within(input->tensor.shape, node->tensor.shape.rank)};
    }
};

// Where an instruction stands in the expression.
struct Scope {
    uint64_t guards;
    int depth;
    double share;
    int turns; // the size of the line that it is reduced over, or 1
};

struct Compiler {
    const ci_step *step;
    Digits &digits;
    Program &program;
    Params &p = program.params;
    Linear offsets[MOST_INSTRUCTIONS], conditions[MOST_GUARDS];
    const ci_node *obstacle = nullptr;
    int line = -1;    // its digit
    int closing = -1; // the instruction that reduces it

    Instruction *append(Scope scope, Kind kind, ci_operation operation = CI_FIRST, bool swapped = false) {
        if (p.instruction_count == MOST_INSTRUCTIONS)
            return nullptr;
        program.origins[p.instruction_count] = {nullptr, Origin::TENSOR, scope.share, scope.turns};
        offsets[p.instruction_count] = {};
        return &(p.instructions[p.instruction_count++] = {kind, (uint8_t)operation, swapped, (uint8_t)scope.depth,
                                                          ALL_LANES, 0, 0, scope.guards});
    }

    bool with_number(Scope scope, ci_operation operation, float number, bool swapped = false) {
        if (int exponent; operation == CI_DIV && !swapped && frexpf(number, &exponent) == 0.5f && isnormal(1 / number))
            operation = CI_MUL, number = 1 / number;
        Instruction *in = append(scope, NUMBER, operation, swapped);
        return in && (in->number = number, true);
    }

    bool with_memory(Scope scope, ci_operation operation, bool swapped, const ci_node *source, Origin::Part part,
                     const Linear &offset) {
        const int index = p.instruction_count;
        Instruction *in = append(scope, MEMORY, operation, swapped);
        if (!in)
            return false;
        in->access.dtype = part == Origin::TENSOR ? source->tensor.dtype : CI_F32;
        program.origins[index].source = source, program.origins[index].part = part, offsets[index] = offset;
        return true;
    }

    bool with_tensor(Scope scope, ci_operation operation, bool swapped, const Value &v) {
        if (float number; is_number(v.node, number))
            return with_number(scope, operation, number, swapped);
        return with_memory(scope, operation, swapped, v.node, Origin::TENSOR, v.position.offset_in(v.node->tensor));
    }

    // Follows the nodes that only move elements.
    bool resolve(Value &v) {
        while (ci_covers(step, v.node))
            if (v.node->is_view) {
                const ci_node *view = v.node;
                while (v.node->is_view)
                    v.node = v.node->inputs[0];
                if (!digits.look_through(view, v.node, v.position))
                    return obstacle = v.node, false;
            } else if (ci_node_is(v.node, "flip")) {
                const ci_ints &axes = *(const ci_ints *)v.node->attrs;
                for (int i = 0; i < axes.count; i++) {
                    const int axis = ci_axis_of(v.node, axes.at[i]);
                    Linear backwards = {v.node->tensor.shape.dims[axis] - 1};
                    backwards.add(v.position.on[axis], -1);
                    v.position.on[axis] = backwards;
                }
                v = v.input(0);
            } else if (ci_node_is(v.node, "copy")) {
                v = v.input(0);
            } else {
                break;
            }
        return true;
    }

    // Narrows the scope to where an index is from 0 to size - 1. Its share becomes 0 if that is nowhere.
    bool guard(Scope &scope, const Linear &index, int64_t size) {
        const int64_t low = digits.bound(index, false), high = digits.bound(index, true);
        scope.share *= (double)ci_max(ci_min(high + 1, size) - ci_max(low, 0), 0) / (double)(high - low + 1);
        if (scope.share == 0 || (low >= 0 && high < size))
            return true;
        int g = 0;
        while (g < p.guard_count && (p.guards[g].size != size || memcmp(&conditions[g], &index, sizeof index) != 0))
            g++;
        if (g == MOST_GUARDS)
            return false;
        conditions[g] = index, p.guards[g].size = (uint32_t)size;
        p.guard_count = (int)ci_max(p.guard_count, g + 1);
        scope.guards |= (uint64_t)0xff << LANES * g;
        return true;
    }

    // Evaluates an input of a concat or pad, which lies from `start` on.
    bool part(Scope scope, Value v, int input, const int64_t *start) {
        const ci_shape &shape = v.node->inputs[input]->tensor.shape;
        for (int axis = 0; axis < shape.rank; axis++) {
            v.position.on[axis].base -= start[axis];
            if (shape.dims[axis] < v.node->tensor.shape.dims[axis] &&
                !guard(scope, v.position.on[axis], shape.dims[axis]))
                return false;
        }
        return scope.share == 0 || evaluate(scope, v.input(input));
    }

    bool concat(Scope scope, const Value &v) {
        const int axis = v.node->type->joined_axis(v.node);
        int64_t start[CI_MAX_RANK] = {};
        for (int i = 0; i < v.node->input_count; start[axis] += ci_input_of(v.node, i++)->shape.dims[axis])
            if (!part(scope, v, i, start))
                return false;
        return true;
    }

    bool binary(Scope scope, const Value &v, ci_operation operation) {
        Value a = v.input(0), b = v.input(1);
        if (!resolve(a) || !resolve(b))
            return false;
        if (!ci_covers(step, b.node))
            return evaluate(scope, a) && with_tensor(scope, operation, false, b);
        if (!ci_covers(step, a.node))
            return evaluate(scope, b) && with_tensor(scope, operation, true, a);
        return evaluate(scope, a) && append(scope, PUSH) && evaluate_above(scope, b) &&
               append(scope, STACK, operation, true);
    }

    // Leaves the scope's place in the stack alone.
    bool evaluate_above(Scope scope, const Value &v) {
        program.depth = (int)ci_max(program.depth, ++scope.depth);
        return scope.depth <= MOST_DEPTH && evaluate(scope, v);
    }

    // A line is combined only if each of the node's elements is needed once. A copy of the node is refused with it, so
    // that another step can take both.
    bool needs_once(Scope scope, const ci_node *node) const {
        return !scope.guards &&
               ci_shape_count(&node->tensor.shape) == ci_shape_count(&step->node->tensor.shape) * scope.turns;
    }
    bool refuse(const ci_node *node) {
        const ci_node *reader = ci_sole_reader(node);
        obstacle = node != step->node && reader != step->node && ci_node_is(reader, "copy") ? reader : node;
        return false;
    }

    // One digit must run through the axis, and move along no other.
    bool softmax(Scope scope, const Value &v, const Line &own) {
        int digit = -1;
        for (int d = 0; d < digits.count; d++)
            digit = v.position.on[own.axis].by[d] == 1 && digits.at[d].size == own.size ? d : digit;
        bool fits = digit >= 0 && (line < 0 || line == digit) && needs_once(scope, v.node);
        for (int axis = 0; fits && axis < v.node->tensor.shape.rank; axis++)
            fits = axis == own.axis || !v.position.on[axis].by[digit];
        if (!fits)
            return refuse(v.node);
        line = digit, p.along = true;
        return evaluate(scope, v.input(0)) && append(scope, SOFTMAX);
    }

    bool reduce(Scope scope, const Value &v, const Line &own) {
        if (line >= 0 || !needs_once(scope, v.node) || (line = digits.reduced(own.size)) < 0)
            return refuse(v.node);
        Value term = {v.node->inputs[0], v.position};
        const int rank = term.node->tensor.shape.rank;
        for (int axis = rank - 1; axis > own.axis && rank > v.node->tensor.shape.rank; axis--)
            term.position.on[axis] = term.position.on[axis - 1];
        Linear &index = term.position.on[own.axis] = {};
        index.by[line] = 1;

        const int first = p.instruction_count;
        const Scope inside = {scope.guards, scope.depth, scope.share, (int)own.size};
        const bool weighted = v.node->weights[0];
        if (!evaluate_above(inside, term) ||
            (weighted && !with_memory(inside, CI_MUL, false, v.node, Origin::SCALES, index)) ||
            !append(inside, TURN, own.function == CI_LARGEST ? CI_MAX : CI_ADD))
            return false;
        p.instructions[closing = p.instruction_count - 1].jump = (uint8_t)first;
        if (own.function == CI_MEAN)
            return with_number(scope, CI_DIV, (float)own.size);
        return !v.node->weights[1] || with_memory(scope, CI_ADD, false, v.node, Origin::SHIFTS, {});
    }

    bool function(Scope scope, const ci_activation &activation) {
        if (activation.function == CI_NEG)
            return with_number(scope, CI_MUL, -1);
        Instruction *in = append(scope, FUNCTION);
        return in && (in->activation = activation, true);
    }

    // Leaves the value in the accumulator.
    bool evaluate(Scope scope, Value v) {
        if (!resolve(v))
            return false;
        const ci_node *node = v.node;
        if (!ci_covers(step, node))
            return with_tensor(scope, CI_FIRST, true, v);
        if (node->type->joined_axis)
            return concat(scope, v);
        if (const ci_operation operation = operation_of(node))
            return binary(scope, v, operation);
        if (const Line own(node); own.axis >= 0)
            return ci_node_is(node, "softmax") ? softmax(scope, v, own) : reduce(scope, v, own);
        if (ci_node_is(node, "pad")) {
            const ci_pad &pad = *(const ci_pad *)node->attrs;
            return with_number(scope, CI_FIRST, pad.value) && part(scope, v, 0, pad.before.at);
        }
        if (!evaluate(scope, v.input(0)))
            return false;
        if (ci_node_is(node, "activation"))
            return function(scope, ci_activation_of(node));
        if (ci_node_is(node, "prelu"))
            return with_memory(scope, CI_PRELU, false, node, Origin::SCALES,
                               node->weights[0]->shape.dims[0] > 1 ? v.position.on[1] : Linear{});
        return with_memory(scope, CI_MUL, false, node, Origin::SCALES, v.position.on[1]) &&
               with_memory(scope, CI_ADD, false, node, Origin::SHIFTS, v.position.on[1]);
    }

    // Chooses the vectors, and spells each offset and condition in their digits.
    bool finish() {
        const ci_tensor &result = step->node->tensor;
        const Linear written = digits.position().offset_in(result), *uses[1 + MOST_INSTRUCTIONS + MOST_GUARDS];
        int use_count = 0, largest = -1;
        uses[use_count++] = &written;
        for (int g = 0; g < p.guard_count; g++)
            uses[use_count++] = &conditions[g];
        for (int i = 0; i < p.instruction_count; i++)
            if (p.instructions[i].kind == MEMORY) {
                uses[use_count++] = &offsets[i];
                if (largest < 0 || digits.bound(offsets[i], true) > digits.bound(offsets[largest], true))
                    largest = i;
            }
        for (int i = 0; i < use_count; i++)
            if (ci_max(digits.bound(*uses[i], true), -digits.bound(*uses[i], false)) > MOST_OFFSET)
                return false;
        const Linear input = largest < 0 ? Linear{} : offsets[largest];
        p.along |= line >= 0 && input.by[line] == 1 && digits.at[line].size <= VALUES;
        Vectors vectors(digits, uses, use_count, line, p.along);
        if (vectors.count > MOST_DIGITS)
            return false;
        if (p.along)
            vectors.follow(input);
        else
            p.transposes = vectors.tile(input);
        if (p.along && closing >= 0)
            p.instructions[closing].kind = FOLD;

        program.digit_count = vectors.count;
        p.turns = vectors.turn < 0 ? 1 : (int)digits.at[line].size;
        p.row = (int)vectors.row, p.column = vectors.column, p.vectors = 1;
        for (int d = 0; d < MOST_DIGITS; d++)
            p.vectors *= (p.digits[d] = Divisor::of(d < vectors.count ? vectors.digits[d].size : 1)).value;
        p.output = {nullptr, (uint8_t)result.dtype, SCATTERED, vectors.form_of(written)};
        for (int i = 0; i < p.instruction_count; i++)
            if (p.instructions[i].kind == MEMORY)
                p.instructions[i].access.form = vectors.form_of(offsets[i]);
        for (int g = 0; g < p.guard_count; g++)
            p.guards[g].form = vectors.form_of(conditions[g]);
        return true;
    }
};

} // namespace

bool combines_line(const ci_node *node) { return Line(node).axis >= 0; }

bool can_compute(const ci_node *node) {
    if (!ci_has_only_floats(node))
        return false;
    if (node->type->joined_axis) { // a concat that has any input in place copies only the others
        for (int i = 0; i < node->input_count; i++)
            if (node->inputs[i]->owner == node->owner)
                return false;
        return true;
    }
    for (const char *type : {"activation", "batch_norm", "copy", "flip", "prelu"})
        if (ci_node_is(node, type))
            return true;
    return operation_of(node) || combines_line(node) ||
           (ci_node_is(node, "pad") && ((const ci_pad *)node->attrs)->mode == CI_PAD_CONSTANT);
}

const ci_node *compile(const ci_step *step, Program &program) {
    for (Digits digits(step->node->tensor);; digits.was_cut = false) {
        program = {};
        Compiler compiler = {step, digits, program};
        if (compiler.evaluate({0, 0, 1, 1}, {step->node, digits.position()}) && compiler.finish())
            return simplify(program), nullptr;
        if (digits.was_cut)
            continue;
        const ci_node *earliest = step->node;
        for (int i = 0; i < step->node_count; i++)
            earliest = step->nodes[i]->index < earliest->index ? step->nodes[i] : earliest;
        return compiler.obstacle ? compiler.obstacle : earliest;
    }
}

} // namespace program
