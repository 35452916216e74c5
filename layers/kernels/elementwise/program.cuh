// A chain of elementwise layers, views, copies, concats and pads as a short program for one kernel. A thread runs it on
// vectors of eight results, with an accumulator, and a small stack in shared memory.
//
// A vector's number is read as digits. Every address and every condition of a concat is then linear in those digits,
// plus a constant for each lane.
//
// One short axis may be a line, which a softmax or a reduction combines. Either a thread's two vectors lie along it, or
// the thread takes a turn through part of the program for each of its elements.
#pragma once

#include "device/kernel.cuh"
#include "kernels/elementwise/elementwise.h"

namespace program {

constexpr int LANES = 8, MOST_DIGITS = 8, MOST_GUARDS = 8, MOST_INSTRUCTIONS = 20, MOST_DEPTH = 3;
constexpr int ITEMS = 2, VALUES = ITEMS * LANES; // of a thread: two vectors in flight fill the memory bus
constexpr int MOST_TURNS = 32;
constexpr uint32_t ALL_LANES = (1 << LANES) - 1;

struct Form {
    int base, by_turn, by_digit[MOST_DIGITS], by_lane[LANES];
};

// It lets a lane pass where its form is from 0 to size - 1.
struct Guard {
    uint32_t size;
    bool by_lane; // the lanes differ
    Form form;
};

// Of the lanes. Adjacent ones are aligned too, and swapped ones are adjacent but for the order within each pair.
enum Spacing : uint8_t { SCATTERED, ADJACENT, SWAPPED, REPEATED };

struct Access {
    void *data;
    uint8_t dtype;
    Spacing spacing;
    Form form;
};

enum Kind : uint8_t {
    MEMORY, // these three combine the accumulator with an operand from that place
    NUMBER,
    STACK,
    PUSH,
    FUNCTION,
    SOFTMAX, // of a line that lies along the vectors
    FOLD,    // combines such a line into its first lane
    TURN     // combines the accumulator with that of the earlier turns, which is on the stack, and starts the next
};

struct Instruction {
    Kind kind;
    uint8_t operation; // a ci_operation of accumulator and operand
    bool swapped;      // the operand comes first, so CI_FIRST loads it
    uint8_t depth;     // the place in the stack
    uint8_t lanes;     // those that it may work on
    uint8_t jump;      // where a turn starts; or else, where a warp goes on if its guards stop all of that warp
    float number;
    uint64_t guards; // a byte of ones for each that a lane must pass. Other lanes keep their accumulator.
    union {
        Access access;
        ci_activation activation;
    };
};

struct Params {
    uint32_t vectors;
    int row; // the column plus the lane is less than this; or 0 if all vectors are whole
    int instruction_count, guard_count, turns;
    bool along;      // a thread's vectors make up a line
    bool transposes; // a warp's vectors lie in several rows of the output
    int *overflow;   // or null
    Divisor digits[MOST_DIGITS];
    Form column;
    Access output;
    Instruction instructions[MOST_INSTRUCTIONS];
    Guard guards[MOST_GUARDS];
};

// What the host knows of an instruction.
struct Origin {
    const ci_node *source; // of an access: its tensor, or the layer whose constants it reads
    enum Part : uint8_t { TENSOR, SCALES, SHIFTS } part;
    double share; // of the vectors that it works on
    int turns;
};

struct Program {
    Params params;
    int digit_count, depth;
    Origin origins[MOST_INSTRUCTIONS];
};

// Can a program compute this node?
bool can_compute(const ci_node *node);
// Is it a softmax, a reduction or a convolution that a program can compute?
bool combines_line(const ci_node *node);
// Makes the program for the step's nodes, whose last is step->node, except for pointers. Gives null, or a node that is
// in its way.
const ci_node *compile(const ci_step *step, Program &program);
// Makes a compiled program cheaper to run, and fills in its jumps.
void simplify(Program &program);
cinfer_status enqueue(ci_step *step, const Program &program);

} // namespace program
