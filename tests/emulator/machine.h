// The state of the emulated GPU while it runs one cluster of blocks.
#pragma once

#include "kernels/parts/hopper.cuh"

#include <functional>
#include <map>
#include <vector>

#define REQUIRE(condition, ...) ((condition) ? (void)0 : emulator::fail(__VA_ARGS__))

namespace emulator {

// As halves or floats, these bytes are NaN.
constexpr int POISON = 0xFF;

// Asynchronous operations in commit groups. They are carried out only when a wait demands it.
template <class Operation>
struct Groups {
    std::vector<Operation> started;
    std::vector<size_t> ends;

    void commit() { ends.push_back(started.size()); }
    // How many operations must end so that at most `pending` groups remain.
    size_t due(size_t pending) const { return ends.size() > pending ? ends[ends.size() - pending - 1] : 0; }
    void retire(size_t pending) {
        const size_t count = due(pending);
        started.erase(started.begin(), started.begin() + count);
        if (ends.size() > pending)
            ends.erase(ends.begin(), ends.end() - pending);
        for (size_t &end : ends)
            end -= count;
    }
};

struct Copy {
    uint32_t to;
    const void *from;
    int bytes, size; // those that are read, and those that are filled
};

struct Wgmma {
    Types types;
    void *d;
    int n;
    bool a_in_registers, b_transposed, add;
    uint32_t a_registers[4];
    uint64_t a, b;
    Site site;
};

// An instruction that a warp carries out as one. Lanes that take no part have null operands.
using Collective = void (*)(void *const operands[32]);

struct Thread {
    struct Block *block;
    int number;
    dim3 index;
    void *stack_pointer;
    bool ended;
    Site site{"the kernel's start", 0}; // of the latest emulated instruction

    // The thread sleeps while *watched == seen.
    const uint32_t *watched;
    uint32_t seen;
    int yields;

    Collective collective;
    uint32_t mask;
    void *operands;

    bool arrived_in_cluster, fenced_wgmma;
    uint32_t cluster_generation;
    Groups<Copy> copies;
    Groups<std::function<void()>> stores;
    Groups<Wgmma> products;
};

struct Warp {
    uint32_t alive, waiting;
};

// A barrier that counts threads.
struct Gate {
    int arrived, votes, result;
    uint32_t generation;

    void open_at(int count) {
        if (arrived && arrived >= count)
            *this = {0, 0, votes, generation + 1};
    }
};

// An mbarrier, with the transfers that will report to it. Each gives the bytes that it delivered.
struct Barrier {
    int arrivals, missing, bytes, phase;
    uint32_t changes;
    std::vector<std::function<int()>> transfers;
};

struct Block {
    dim3 index;
    int alive;
    Thread *threads;
    Warp warps[32];
    Gate gates[16];
    std::map<uint32_t, Barrier> barriers;
    char *dynamic;
    std::vector<char> statics; // while another block of the cluster runs
};

struct Launch {
    Call call;
    const void *kernel, *params;
    ci_launch_shape shape;
    const char *implementation;
    bool hopper;
};

extern Thread *self;

void run_grid(const Launch &launch);
int setting(const char *name, int fallback);
void require_hopper(Site site);

void sleep_while(const uint32_t *watched, uint32_t seen);
void together(uint32_t mask, Collective collective, void *operands, Site site);

// The block that a shared address lies in, the address within it, and checked access to its bytes.
Block &block_of(uint32_t address);
constexpr uint32_t local_part(uint32_t address) { return address & 0xFFFFFF; }
char *shared_bytes(uint32_t address, uint32_t bytes, uint32_t alignment);
// Requires that the bytes lie within one allocation.
void check_global(const void *memory, size_t bytes);

// Swizzling over rows of 32, 64 or 128 bytes flips an address's 16-byte units by its bits from 7 up. 0 is none.
constexpr uint32_t swizzled(uint32_t address, int row_bytes) {
    return row_bytes ? address ^ (address >> 3 & (row_bytes - 16)) : address;
}

} // namespace emulator
