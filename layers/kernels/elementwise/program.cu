// The implementation that program.cuh is for. Asked about a node, it takes in all that leads only to that node.
#include "kernels/elementwise/program.cuh"

#include "batch_norm/batch_norm.h"

using namespace program;

namespace {

constexpr int64_t FEW_ELEMENTS = 1 << 16; // computing these again costs less than a launch

// Do only the step's nodes read it, directly or through views, and without repeating its elements?
bool leads_only_into(const ci_step *step, const ci_node *node) {
    for (int i = 0; i < node->reader_count; i++) {
        const ci_node *reader = node->readers[i];
        const int64_t count = ci_shape_count(&reader->tensor.shape);
        const bool repeats =
            count > ci_shape_count(&node->tensor.shape) && !reader->type->joined_axis && !ci_node_is(reader, "pad");
        if ((repeats && count > FEW_ELEMENTS) ||
            !(reader->is_view ? reader->inputs[0] == node && leads_only_into(step, reader) : ci_covers(step, reader)))
            return false;
    }
    return node->reader_count > 0;
}

// A small part of a large concat would cost every warp its instructions.
bool is_minor(const ci_step *step, const ci_node *node) {
    const int64_t results = ci_shape_count(&step->node->tensor.shape);
    return results > 16 * FEW_ELEMENTS && 16 * ci_shape_count(&node->tensor.shape) < results;
}

bool cover_with_views(ci_step *step, ci_node *node) {
    bool covered = ci_cover(step, node);
    for (int i = 0; covered && i < node->reader_count; i++)
        covered = !node->readers[i]->is_view || cover_with_views(step, node->readers[i]);
    return covered;
}

// From the latest node back, so that a node's readers are settled before it. `left_out` has a bit for each place before
// step->node.
void grow(ci_step *step, uint64_t left_out) {
    step->node_count = 1;
    for (int before = step->node->index;;) {
        ci_node *latest = nullptr;
        for (int i = 0; i < step->node_count; i++)
            for (int j = 0; !step->nodes[i]->is_view && j < step->nodes[i]->input_count; j++) {
                ci_node *input = step->nodes[i]->inputs[j];
                while (input->is_view)
                    input = input->inputs[0];
                if (input->index < before && (!latest || input->index > latest->index))
                    latest = input;
            }
        if (!latest || step->node->index - (before = latest->index) >= CI_FUSION_REACH)
            return;
        const int covered = step->node_count;
        if (!(left_out >> (step->node->index - before) & 1) && can_compute(latest) && !ci_is_absorbed(step, latest) &&
            !is_minor(step, latest) && leads_only_into(step, latest) && !cover_with_views(step, latest))
            step->node_count = covered;
    }
}

// `address` is that of the tensor, or any with its alignment. Nothing may be read around a port.
Spacing spacing_of(const Params &p, const Access &access, uintptr_t address, bool is_port, uint32_t used_lanes) {
    const int lanes = ci_dtype_lanes((ci_dtype)access.dtype);
    bool aligned = (address + (uintptr_t)access.form.base * (16 / lanes)) % 16 == 0 &&
                   access.form.by_turn % lanes == 0 && !(is_port && (p.row || used_lanes != ALL_LANES));
    for (int by : access.form.by_digit)
        aligned &= by % lanes == 0;
    for (int g = 0; is_port && g < p.guard_count; g++)
        aligned &= !p.guards[g].by_lane;
    bool adjacent = aligned, swapped = aligned, repeated = true;
    for (int i = 0; i < LANES; i++) {
        const int by = access.form.by_lane[i];
        adjacent &= by == i, swapped &= by == (i ^ 1), repeated &= by == 0;
    }
    return repeated ? REPEATED : adjacent ? ADJACENT : swapped ? SWAPPED : SCATTERED;
}

// Memory traffic, or the machine instructions that a vector takes.
double estimate(const ci_step *step, const Program &program) {
    constexpr double START = 40, DIGIT = 6, GUARD = 14, INSTRUCTION = 36, GUARDED = 16, LANE_BY_LANE = 50, CURVE = 40,
                     DIVISION = 90, CALLS = 200;
    constexpr double WAIT = 0.15; // microseconds for each instruction, where the GPU is not full
    const Params &p = program.params;
    const auto moving = [&](const Access &access, const ci_node *node, uint32_t lanes) {
        const uintptr_t address = (uintptr_t)node->offset * ci_dtype_size(node->tensor.dtype);
        return spacing_of(p, access, address, node->is_port, lanes) == SCATTERED ? LANE_BY_LANE : 0;
    };
    double work =
        START + DIGIT * program.digit_count + GUARD * p.guard_count * p.turns + moving(p.output, step->node, ALL_LANES);
    double waits = 0;
    for (int i = 0; i < p.instruction_count; i++) {
        const Instruction &in = p.instructions[i];
        const Origin &origin = program.origins[i];
        const double fetching = in.kind == MEMORY                        ? moving(in.access, origin.source, in.lanes)
                                : in.kind == SOFTMAX                     ? CURVE
                                : in.kind != FUNCTION                    ? 0
                                : in.activation.function > CI_LAST_FUSED ? CALLS
                                                                         : CURVE;
        const double operating = in.operation == CI_POW ? CALLS : in.operation == CI_DIV ? DIVISION : 0;
        const int turns = p.along ? 1 : origin.turns;
        work += turns * ((in.guards ? GUARDED : 0) + origin.share * (INSTRUCTION + fetching + operating));
        waits += turns * WAIT;
    }
    const double issuing = p.vectors * work / (step->context->device.rates.flops[CI_FP32] / 2);
    return fmax(ci_roofline(step, 0.78, 1), CI_LAUNCH_COST + issuing) + waits;
}

// Other kernels may be quicker at a line, so the step is offered without each such layer too.
const ci_node *first_line(const ci_step *step) {
    const ci_node *first = step->node;
    for (int i = 0; i < step->node_count; i++)
        first = step->nodes[i]->index < first->index && combines_line(step->nodes[i]) ? step->nodes[i] : first;
    return first;
}

void propose(ci_step *step) {
    Program &program = *(Program *)step->state;
    if (!can_compute(step->node) || ci_is_absorbed(step, step->node))
        return;
    for (uint64_t left_out = 0; !(left_out & 1);) {
        grow(step, left_out);
        const ci_node *obstacle = compile(step, program);
        if (!obstacle) {
            ci_offer(step, estimate(step, program));
            obstacle = first_line(step);
        }
        left_out |= (uint64_t)1 << (step->node->index - obstacle->index);
    }
}

cinfer_status prepare(ci_step *step) {
    Program &program = *(Program *)step->state;
    for (int i = 0; i < program.params.instruction_count; i++) {
        const Origin &origin = program.origins[i];
        if (origin.part == Origin::TENSOR)
            continue;
        const float *parts[2];
        const int slot = origin.part == Origin::SHIFTS;
        CI_TRY(ci_node_is(origin.source, "batch_norm")
                   ? ci_batch_norm_constants(step, origin.source, &parts[0], &parts[1])
                   : ci_constant_floats(step, origin.source, slot, &parts[slot]));
        program.params.instructions[i].access.data = (void *)parts[slot];
    }
    return CINFER_OK;
}

cinfer_status run(ci_step *step) {
    Program &program = *(Program *)step->state;
    Params &p = program.params;
    for (int i = 0; i < p.instruction_count; i++)
        if (Instruction &in = p.instructions[i]; in.kind == MEMORY) {
            const Origin &origin = program.origins[i];
            if (origin.part == Origin::TENSOR)
                in.access.data = origin.source->tensor.data;
            in.access.spacing = spacing_of(p, in.access, (uintptr_t)in.access.data, origin.source->is_port, in.lanes);
        }
    p.output.data = step->node->tensor.data;
    p.output.spacing = spacing_of(p, p.output, (uintptr_t)p.output.data, false, ALL_LANES);
    p.overflow = step->node->is_port ? step->context->overflow : nullptr;
    return enqueue(step, program);
}

} // namespace

extern "C" const ci_impl ci_elementwise_program = {
    "elementwise_program", CI_NATIVE, sizeof(Program), propose, prepare, run};
