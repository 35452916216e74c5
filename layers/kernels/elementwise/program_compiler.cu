// Turns the nodes that a step covers into a program, from the result back to the tensors that it reads.
#include "kernels/elementwise/digits.cuh"
#include "pad/pad.h"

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
};

struct Compiler {
    const ci_step *step;
    Digits &digits;
    Program &program;
    Params &p = program.params;
    Linear offsets[MOST_INSTRUCTIONS], conditions[MOST_GUARDS];
    const ci_node *unreachable = nullptr; // through a view

    Instruction *append(Scope scope, Kind kind, ci_operation operation = CI_FIRST, bool swapped = false) {
        if (p.instruction_count == MOST_INSTRUCTIONS)
            return nullptr;
        program.shares[p.instruction_count] = scope.share;
        offsets[p.instruction_count] = {};
        return &(p.instructions[p.instruction_count++] = {kind, (uint8_t)operation, swapped, 0, 0, scope.guards});
    }

    bool with_number(Scope scope, ci_operation operation, float number) {
        Instruction *in = append(scope, NUMBER, operation);
        return in && (in->number = number, true);
    }

    bool with_memory(Scope scope, ci_operation operation, bool swapped, const ci_node *source, Program::Part part,
                     const Linear &offset) {
        const int index = p.instruction_count;
        Instruction *in = append(scope, MEMORY, operation, swapped);
        if (!in)
            return false;
        in->access.dtype = part == Program::TENSOR ? source->tensor.dtype : CI_F32;
        program.sources[index] = source, program.parts[index] = part, offsets[index] = offset;
        return true;
    }

    bool with_tensor(Scope scope, ci_operation operation, bool swapped, const Value &v) {
        return with_memory(scope, operation, swapped, v.node, Program::TENSOR, v.position.offset_in(v.node->tensor));
    }

    // Follows the nodes that only move elements.
    bool resolve(Value &v) {
        while (ci_covers(step, v.node))
            if (v.node->is_view) {
                const ci_node *view = v.node;
                while (v.node->is_view)
                    v.node = v.node->inputs[0];
                if (!digits.look_through(view, v.node, v.position))
                    return unreachable = v.node, false;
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
        Instruction *push, *pop;
        if (scope.depth == MOST_DEPTH || !evaluate(scope, a) || !(push = append(scope, PUSH)) ||
            !evaluate({scope.guards, scope.depth + 1, scope.share}, b) ||
            !(pop = append(scope, STACK, operation, true)))
            return false;
        push->depth = pop->depth = (uint8_t)scope.depth;
        program.depth = (int)ci_max(program.depth, scope.depth + 1);
        return true;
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
        if (ci_node_is(node, "pad")) {
            const ci_pad &pad = *(const ci_pad *)node->attrs;
            return with_number(scope, CI_FIRST, pad.value) && part(scope, v, 0, pad.before.at);
        }
        if (!evaluate(scope, v.input(0)))
            return false;
        if (ci_node_is(node, "activation"))
            return function(scope, ci_activation_of(node));
        if (ci_node_is(node, "prelu"))
            return with_memory(scope, CI_PRELU, false, node, Program::SCALES,
                               node->weights[0]->shape.dims[0] > 1 ? v.position.on[1] : Linear{});
        return with_memory(scope, CI_MUL, false, node, Program::SCALES, v.position.on[1]) &&
               with_memory(scope, CI_ADD, false, node, Program::SHIFTS, v.position.on[1]);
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
        Vectors vectors(digits, uses, use_count);
        if (vectors.count > MOST_DIGITS)
            return false;
        if (largest >= 0)
            vectors.follow(offsets[largest]);

        program.digit_count = vectors.count;
        p.row = (int)vectors.row, p.vectors = 1;
        for (int d = 0; d < MOST_DIGITS; d++)
            p.vectors *= (p.digits[d] = Divisor::of(d < vectors.count ? vectors.digits[d].size : 1)).value;
        p.output = {nullptr, (uint8_t)result.dtype, SCATTERED, vectors.form_of(written)};
        for (int i = 0; i < p.instruction_count; i++)
            if (p.instructions[i].kind == MEMORY)
                p.instructions[i].access.form = vectors.form_of(offsets[i]);
        for (int g = 0; g < p.guard_count; g++) {
            p.guards[g].form = vectors.form_of(conditions[g]);
            for (int step_of_lane : p.guards[g].form.by_lane)
                p.guards[g].by_lane |= step_of_lane != 0;
        }
        return true;
    }
};

} // namespace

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
    return operation_of(node) || (ci_node_is(node, "pad") && ((const ci_pad *)node->attrs)->mode == CI_PAD_CONSTANT);
}

const ci_node *compile(const ci_step *step, Program &program) {
    for (Digits digits(step->node->tensor);; digits.was_cut = false) {
        program = {};
        Compiler compiler = {step, digits, program};
        if (compiler.evaluate({0, 0, 1}, {step->node, digits.position()}) && compiler.finish())
            return nullptr;
        if (digits.was_cut)
            continue;
        const ci_node *earliest = step->node;
        for (int i = 0; i < step->node_count; i++)
            earliest = step->nodes[i]->index < earliest->index ? step->nodes[i] : earliest;
        return compiler.unreachable ? compiler.unreachable : earliest;
    }
}

} // namespace program
