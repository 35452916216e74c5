// Takes out of a program the work that its digits make needless.
#include "kernels/elementwise/program.cuh"

namespace program {
namespace {

// Do its digits and turns move it only by multiples of this? Only 0 is a multiple of 0.
bool moves_by(const Form &form, int multiple) {
    const auto fits = [&](int step) { return multiple ? step % multiple == 0 : !step; };
    bool all = fits(form.by_turn);
    for (int step : form.by_digit)
        all &= fits(step);
    return all;
}

bool splits_vectors(const Guard &guard) {
    const bool aligned = moves_by(guard.form, LANES) && guard.form.base % LANES == 0 && guard.size % LANES == 0;
    bool splits = false;
    for (int step : guard.form.by_lane)
        splits |= (uint32_t)step >= (aligned ? LANES : 1);
    return splits;
}

// A guard that stops the same lanes of every vector becomes part of the instructions.
void settle_guards(Params &p) {
    for (int g = p.guard_count - 1; g >= 0; g--) {
        Guard &guard = p.guards[g];
        guard.by_lane = splits_vectors(guard);
        if (!moves_by(guard.form, 0))
            continue;
        const uint64_t earlier = ((uint64_t)1 << LANES * g) - 1;
        for (Instruction *in = p.instructions; in < p.instructions + p.instruction_count; in++) {
            for (int i = 0; in->guards >> LANES * g & 1 && i < LANES; i++)
                in->lanes &= ~(((uint32_t)(guard.form.base + guard.form.by_lane[i]) >= guard.size) << i);
            in->guards = (in->guards & earlier) | (in->guards >> LANES & ~earlier);
        }
        memmove(&guard, &guard + 1, sizeof guard * (--p.guard_count - g));
    }
}

// Lanes that an access doesn't use may lie anywhere, so they go where that completes an aligned vector.
void complete_vector(Form &form, uint32_t lanes, int64_t offset) {
    for (int swap = 0; lanes && swap < 2; swap++) {
        const int first = __builtin_ctz(lanes), start = form.by_lane[first] - (first ^ swap);
        bool fits = (offset + form.base + start) % 4 == 0;
        for (int i = 0; i < LANES; i++)
            fits &= !(lanes >> i & 1) || form.by_lane[i] == start + (i ^ swap);
        if (!fits)
            continue;
        form.base += start;
        for (int i = 0; i < LANES; i++)
            form.by_lane[i] = i ^ swap;
        return;
    }
}

bool loads_same_vector(const Program &program, int a, int b) {
    Form forms[2];
    for (int i : {a, b}) {
        const Instruction &in = program.params.instructions[i];
        if (in.kind != MEMORY || in.operation != CI_FIRST || in.guards != program.params.instructions[a].guards)
            return false;
        forms[i == b] = in.access.form;
    }
    const ci_node *first = program.origins[a].source, *second = program.origins[b].source;
    const bool same_start = first->offset + forms[0].base == second->offset + forms[1].base;
    forms[0].base = forms[1].base;
    return first->owner == second->owner && same_start && !memcmp(&forms[0], &forms[1], sizeof(Form));
}

void remove(Program &program, int index) {
    Params &p = program.params;
    p.instruction_count--;
    for (int i = index; i < p.instruction_count; i++) {
        p.instructions[i] = p.instructions[i + 1], program.origins[i] = program.origins[i + 1];
        p.instructions[i].jump -= p.instructions[i].jump > index;
    }
}

// Loads of different lanes of one vector become one, as where a rotary embedding swaps the elements of pairs.
void merge_loads(Program &program) {
    Instruction *const all = program.params.instructions;
    for (int late = program.params.instruction_count - 1; late > 0; late--)
        for (int early = late - 1; early >= 0 && !(all[early].lanes & all[late].lanes); early--)
            if (loads_same_vector(program, early, late)) {
                all[early].lanes |= all[late].lanes;
                program.origins[early].share += program.origins[late].share;
                remove(program, late);
                break;
            }
}

} // namespace

void simplify(Program &program) {
    Params &p = program.params;
    settle_guards(p);
    for (int i = 0; i < p.instruction_count; i++)
        if (Instruction &in = p.instructions[i]; in.kind == MEMORY && in.lanes != ALL_LANES)
            complete_vector(in.access.form, in.lanes, program.origins[i].source->offset);
    merge_loads(program);
    for (int i = 0; i < p.instruction_count; i++) {
        Instruction &in = p.instructions[i];
        const auto is_stopped_too = [&](const Instruction &later) {
            return !(in.guards & ~later.guards) && !(later.lanes & ~in.lanes);
        };
        if (in.guards)
            for (in.jump = i + 1; in.jump < p.instruction_count && is_stopped_too(p.instructions[in.jump]);)
                in.jump++;
    }
}

} // namespace program
