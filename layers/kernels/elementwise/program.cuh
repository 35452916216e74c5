// A chain of elementwise layers, views, copies, concats and pads as a short program for one kernel. A thread runs it on
// vectors of eight results, with an accumulator, and a small stack in shared memory.
//
// A vector's number is read as digits. Every address and every condition of a concat is then linear in those digits,
// plus a constant for each lane.
#pragma once

#include "device/kernel.cuh"
#include "kernels/elementwise/elementwise.h"

namespace program {

constexpr int LANES = 8, MOST_DIGITS = 8, MOST_GUARDS = 8, MOST_INSTRUCTIONS = 20, MOST_DEPTH = 3;

struct Form {
    int base, by_digit[MOST_DIGITS], by_lane[LANES];
};

// It lets a lane pass where its form is from 0 to size - 1.
struct Guard {
    uint32_t size;
    bool by_lane; // the lanes differ
    Form form;
};

enum Spacing : uint8_t { SCATTERED, ADJACENT, REPEATED }; // of the lanes; adjacent ones are aligned too

struct Access {
    void *data;
    uint8_t dtype;
    Spacing spacing;
    Form form;
};

// The first three combine the accumulator with an operand from that place.
enum Kind : uint8_t { MEMORY, NUMBER, STACK, PUSH, FUNCTION };

struct Instruction {
    Kind kind;
    uint8_t operation; // a ci_operation of accumulator and operand
    bool swapped;      // the operand comes first, so CI_FIRST loads it
    uint8_t depth;     // the place in the stack
    float number;
    uint64_t guards; // a byte of ones for each that a lane must pass. Other lanes keep their accumulator.
    union {
        Access access;
        ci_activation activation;
    };
};

struct Params {
    uint32_t vectors;
    int row; // digit 0 times LANES, plus the lane, is less than this; or 0 if all vectors are whole
    int instruction_count, guard_count;
    int *overflow; // or null
    Divisor digits[MOST_DIGITS];
    Access output;
    Instruction instructions[MOST_INSTRUCTIONS];
    Guard guards[MOST_GUARDS];
};

struct Program {
    Params params;
    int digit_count, depth;
    const ci_node *sources[MOST_INSTRUCTIONS]; // for each access: its tensor, or the layer whose constants it reads
    enum Part : uint8_t { TENSOR, SCALES, SHIFTS } parts[MOST_INSTRUCTIONS];
    double shares[MOST_INSTRUCTIONS]; // of the vectors that each instruction works on
};

// Can a program compute this node?
bool can_compute(const ci_node *node);
// Makes the program for the step's nodes, whose last is step->node, except for pointers. Gives null, or a node that is
// in its way.
const ci_node *compile(const ci_step *step, Program &program);
cinfer_status enqueue(ci_step *step, const Program &program);

} // namespace program
