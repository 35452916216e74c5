// Runs a grid one cluster at a time, with a fiber for each thread. A warp runs until all its lanes wait, so that it
// gets as far ahead of the others as the kernel's barriers allow. With a seed, the warps interleave at random instead.
#include "machine.h"

#include <algorithm>
#include <link.h>
#include <random>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

dim3 threadIdx, blockIdx, blockDim, gridDim;

extern "C" void switch_stack(void **from, void *to);
asm(R"(.pushsection .text
switch_stack:
    push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
    mov %rsp, (%rdi); mov %rsi, %rsp
    pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
    ret
.popsection)");

namespace emulator {

Thread *self;

namespace {

// The odd size spreads the stacks' tops over the cache.
constexpr size_t STACK_BYTES = 128 * 1024 + 320, MOST_THREADS = 8 * 1024;
// Dynamic shared memory starts where it does on an H100, and static arrays lie beyond what a descriptor can reach.
constexpr uint32_t DYNAMIC_START = 1024, STATIC_START = 1 << 18;
#ifdef __SANITIZE_ADDRESS__
constexpr size_t GUARD_BYTES = 0;
#else
constexpr size_t GUARD_BYTES = 8192;
#endif

const Launch *launch;
std::vector<Block> blocks;
std::vector<Thread> threads;
Gate cluster_gate;
int cluster_alive;
uint32_t round_number;
bool waited_for_inputs;
void *scheduler_stack;

// This module's thread-local storage, where `__shared__` puts its arrays, and the block whose values it holds.
struct {
    char *start;
    size_t bytes;
    Block *holder;
} statics;

void find_statics() {
    __shared__ char marker;
    const auto visit = [](dl_phdr_info *module, size_t, void *inside) {
        char *start = (char *)module->dlpi_tls_data;
        for (const auto *part = module->dlpi_phdr; part < module->dlpi_phdr + module->dlpi_phnum; part++)
            if (part->p_type == PT_TLS && start && (size_t)((char *)inside - start) < part->p_memsz)
                statics = {start, part->p_memsz, nullptr};
        return 0;
    };
    dl_iterate_phdr(visit, &marker);
}

void load_statics(Block &block) {
    if (statics.holder == &block)
        return;
    if (statics.holder)
        statics.holder->statics.assign(statics.start, statics.start + statics.bytes);
    if (block.statics.empty())
        memset(statics.start, POISON, statics.bytes);
    else
        memcpy(statics.start, block.statics.data(), statics.bytes);
    statics.holder = &block;
}

// Carries out the instruction that this thread waits at, if all its partners wait at the same one.
void try_collective(const Thread &thread) {
    Warp &warp = thread.block->warps[thread.number / 32];
    const uint32_t needed = thread.mask & warp.alive;
    if ((warp.waiting & needed) != needed)
        return;
    Thread *lanes = thread.block->threads + thread.number / 32 * 32;
    void *operands[32] = {};
    for (int i = 0; i < 32; i++) {
        if (!(needed >> i & 1))
            continue;
        if (lanes[i].collective != thread.collective || lanes[i].mask != thread.mask)
            return;
        operands[i] = lanes[i].operands;
    }
    thread.collective(operands);
    warp.waiting &= ~needed;
    for (int i = 0; i < 32; i++)
        if (needed >> i & 1)
            lanes[i].watched = nullptr;
}

void check_ended_block(const Block &block) {
    for (const auto &[address, barrier] : block.barriers)
        REQUIRE(barrier.transfers.empty(), "the block ended with a transfer to barrier %u under way", address);
    const char *guard = block.dynamic + launch->shape.shared_bytes;
    REQUIRE(std::all_of(guard, guard + GUARD_BYTES, [](char byte) { return byte == (char)POISON; }),
            "the block wrote past its %d bytes of shared memory", launch->shape.shared_bytes);
}

// Threads that have ended count as present at every barrier.
void thread_main() {
    launch->call(launch->kernel, launch->params);
    REQUIRE(self->stores.started.empty(), "the thread ended without waiting for its store_box");
    REQUIRE(self->products.started.empty(), "the thread ended without waiting for its wgmma");
    Block &block = *self->block;
    Warp &warp = block.warps[self->number / 32];
    self->ended = true;
    warp.alive &= ~(1u << lane());
    for (int i = 0; warp.waiting && i < 32; i++)
        if (warp.waiting >> i & 1)
            try_collective(self[i - lane()]);
    block.gates[0].open_at(--block.alive);
    cluster_gate.arrived -= self->arrived_in_cluster && self->cluster_generation == cluster_gate.generation;
    cluster_gate.open_at(--cluster_alive);
    if (!block.alive)
        check_ended_block(block);
    switch_stack(&self->stack_pointer, scheduler_stack);
}

void start_block(Block &block, dim3 index, Thread *own) {
    static char *const stacks = (char *)mmap(nullptr, MOST_THREADS * STACK_BYTES, PROT_READ | PROT_WRITE,
                                             MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    const size_t bytes = launch->shape.shared_bytes + GUARD_BYTES;
    block = {index, launch->shape.threads, own};
    REQUIRE(stacks != MAP_FAILED && !posix_memalign((void **)&block.dynamic, 1024, bytes), "out of memory");
    memset(block.dynamic, POISON, bytes);
    for (int i = 0; i < block.alive; i++) {
        // Six registers, the address that switch_stack returns to, and a null one that ends backtraces.
        void **frame = (void **)(stacks + (own + i - threads.data() + 1) * STACK_BYTES) - 8;
        frame[6] = (void *)thread_main;
        frame[7] = nullptr;
        own[i] = {&block, i, dim3(i, 0, 0), frame};
        block.warps[i / 32].alive |= 1u << i % 32;
    }
}

bool resume(Thread &thread) {
    if (thread.ended || (thread.watched && *thread.watched == thread.seen))
        return false;
    load_statics(*thread.block);
    self = &thread;
    threadIdx = thread.index;
    blockIdx = thread.block->index;
    thread.watched = nullptr;
    switch_stack(&scheduler_stack, thread.stack_pointer);
    return true;
}

[[noreturn]] void report_deadlock() {
    for (size_t first = 0, next; first < threads.size(); first = next) {
        const Thread &a = threads[first];
        for (next = first + 1; next < threads.size(); next++) {
            const Thread &b = threads[next];
            if (a.block != b.block || a.ended != b.ended || a.site.line != b.site.line || a.site.file != b.site.file)
                break;
        }
        fprintf(stderr, "block %u, threads %d to %d: %s %s:%d\n", a.block->index.x, a.number, threads[next - 1].number,
                a.ended ? "ended after" : "waiting at", a.site.file, a.site.line);
    }
    self = nullptr;
    fail("deadlock");
}

// Runs each lane up to its next instruction that involves others. Gives whether any could run.
bool step_warp(int number, bool reversed) {
    const int size = launch->shape.threads, warps = (size + 31) / 32, lanes = min(32, size - number % warps * 32);
    Thread *own = blocks[number / warps].threads + number % warps * 32;
    bool moved = false;
    for (int i = 0; i < lanes; i++)
        moved |= resume(own[reversed ? lanes - 1 - i : i]);
    return moved;
}

bool run_warps_in_order(int count, bool reversed) {
    bool moved = false;
    for (int turn = 0; turn < count; turn++)
        while (step_warp(reversed ? count - 1 - turn : turn, reversed))
            moved = true;
    return moved;
}

// A warp takes a step in one round out of its `slowness`, on average. Where none did, all get their chance.
bool run_warps_at_random(const std::vector<int> &slowness, bool reversed, std::mt19937 &random) {
    bool moved = false;
    for (const bool all : {false, true})
        for (size_t turn = 0, first = random(), count = moved ? 0 : slowness.size(); turn < count; turn++)
            if (const int number = (first + turn) % count; all || random() % slowness[number] == 0)
                moved |= step_warp(number, reversed);
    return moved;
}

void run_cluster(dim3 first, bool reversed, std::mt19937 *random) {
    const int size = launch->shape.threads, warps = (size + 31) / 32 * blocks.size();
    std::vector<int> slowness(random ? warps : 0);
    for (int &own : slowness)
        own = 1 << (*random)() % 7;
    for (size_t rank = 0; rank < blocks.size(); rank++)
        start_block(blocks[rank], dim3(first.x + rank, first.y, first.z), &threads[rank * size]);
    cluster_gate = {};
    statics.holder = nullptr;
    for (cluster_alive = threads.size(); cluster_alive; round_number++)
        if (!(random ? run_warps_at_random(slowness, reversed, *random) : run_warps_in_order(warps, reversed)))
            report_deadlock();
    for (Block &block : blocks)
        free(block.dynamic);
    self = nullptr;
}

int pass_gate(int number, int count, int vote, Site site) {
    Gate &gate = self->block->gates[number];
    const uint32_t generation = gate.generation;
    self->site = site;
    gate.arrived++;
    gate.votes += vote;
    gate.open_at(count);
    sleep_while(&gate.generation, generation);
    return gate.result;
}

// Names the thread at fault when a kernel touches a guard page.
struct FaultReport {
    struct sigaction before;
    FaultReport() {
        struct sigaction action = {};
        action.sa_flags = SA_SIGINFO;
        action.sa_sigaction = [](int, siginfo_t *fault, void *) { fail("bad access to %p", fault->si_addr); };
        sigaction(SIGSEGV, GUARD_BYTES ? &action : nullptr, &before);
    }
    ~FaultReport() { sigaction(SIGSEGV, &before, nullptr); }
};

} // namespace

void fail(const char *format, ...) {
    fprintf(stderr, "emulator: %s: ", launch ? launch->implementation : "host");
    if (self)
        fprintf(stderr, "block (%u, %u, %u), thread %d, at or after %s:%d: ", blockIdx.x, blockIdx.y, blockIdx.z,
                self->number, self->site.file, self->site.line);
    va_list arguments;
    va_start(arguments, format);
    vfprintf(stderr, format, arguments);
    va_end(arguments);
    fputc('\n', stderr);
    fflush(stdout);
    abort();
}

int setting(const char *name, int fallback) {
    const char *text = getenv(name);
    return text ? atoi(text) : fallback;
}

void run_grid(const Launch &wanted) {
    const FaultReport report;
    const bool reversed = setting("CINFER_EMULATOR_REVERSE", 0);
    static const int seed = setting("CINFER_EMULATOR_SEED", 0);
    static std::mt19937 random(seed);
    launch = &wanted;
    gridDim = wanted.shape.grid;
    blockDim = dim3(wanted.shape.threads);
    blocks.resize(max(wanted.shape.cluster, 1));
    threads.resize(blocks.size() * blockDim.x);
    waited_for_inputs = false;
    find_statics();
    const std::vector<char> host_values(statics.start, statics.start + statics.bytes);
    const size_t count = (size_t)gridDim.x * gridDim.y * gridDim.z;
    for (size_t done = 0; done < count; done += blocks.size()) {
        const size_t i = reversed ? count - blocks.size() - done : done;
        run_cluster(dim3(i % gridDim.x, i / gridDim.x % gridDim.y, i / gridDim.x / gridDim.y), reversed,
                    seed ? &random : nullptr);
    }
    memcpy(statics.start, host_values.data(), statics.bytes);
    REQUIRE(waited_for_inputs, "the kernel never calls wait_for_inputs");
    launch = nullptr;
}

void require_hopper(Site site) {
    self->site = site;
    REQUIRE(launch->hopper, "this instruction needs Hopper");
}

int lane() { return self->number % 32; }

void sleep_while(const uint32_t *watched, uint32_t seen) {
    self->watched = watched;
    self->seen = seen;
    switch_stack(&self->stack_pointer, scheduler_stack);
}

void yield(Site site) {
    self->site = site;
    if (++self->yields > 100000)
        report_deadlock();
    sleep_while(&round_number, round_number);
}

void together(uint32_t mask, Collective collective, void *operands, Site site) {
    static const uint32_t never_changes = 0;
    self->site = site;
    REQUIRE(mask >> lane() & 1, "the lane is not in its own mask %#x", mask);
    self->collective = collective;
    self->mask = mask;
    self->operands = operands;
    self->watched = &never_changes;
    self->block->warps[self->number / 32].waiting |= 1u << lane();
    try_collective(*self);
    sleep_while(self->watched, never_changes);
}

Block &block_of(uint32_t address) {
    const uint32_t tag = address >> 24;
    REQUIRE(tag <= blocks.size(), "%#x is not a shared address", address);
    Block &block = tag ? blocks[tag - 1] : *self->block;
    REQUIRE(block.alive, "block %u has ended, and its shared memory is gone", block.index.x);
    return block;
}

char *shared_bytes(uint32_t address, uint32_t bytes, uint32_t alignment) {
    Block &block = block_of(address);
    const uint32_t at = local_part(address), size = launch->shape.shared_bytes;
    REQUIRE(at % alignment == 0, "shared address %u is not a multiple of %u", at, alignment);
    if (at >= STATIC_START && at - STATIC_START + bytes <= statics.bytes)
        return (statics.holder == &block ? statics.start : block.statics.data()) + (at - STATIC_START);
    REQUIRE(at >= DYNAMIC_START && at - DYNAMIC_START + bytes <= size,
            "%u bytes at offset %d lie outside the %u of shared memory", bytes, (int)(at - DYNAMIC_START), size);
    return block.dynamic + (at - DYNAMIC_START);
}

} // namespace emulator

using namespace emulator;

char *shared_memory() { return self->block->dynamic; }

uint32_t shared_address(const void *pointer, Site site) {
    const size_t in_statics = (const char *)pointer - statics.start;
    const ptrdiff_t in_dynamic = (const char *)pointer - self->block->dynamic;
    self->site = site;
    if (in_statics < statics.bytes)
        return STATIC_START + in_statics;
    REQUIRE(llabs(in_dynamic) < STATIC_START, "%p is not in shared memory", pointer);
    return DYNAMIC_START + in_dynamic;
}

void wait_for_inputs() { waited_for_inputs = true; }

int __syncthreads_count(int predicate, Site site) { return pass_gate(0, self->block->alive, !!predicate, site); }

bool all_threads(int number, int count, bool holds, Site site) {
    self->site = site;
    REQUIRE(number >= 0 && number < 16 && count > 0 && count % 32 == 0, "barrier %d for %d threads", number, count);
    return !pass_gate(number, count, !holds, site);
}

void cluster_arrive(Site site) {
    require_hopper(site);
    REQUIRE(!self->arrived_in_cluster, "a second cluster_arrive without a cluster_wait");
    self->arrived_in_cluster = true;
    self->cluster_generation = cluster_gate.generation;
    cluster_gate.arrived++;
    cluster_gate.open_at(cluster_alive);
}

void cluster_wait(Site site) {
    require_hopper(site);
    REQUIRE(self->arrived_in_cluster, "cluster_wait without cluster_arrive");
    sleep_while(&cluster_gate.generation, self->cluster_generation);
    self->arrived_in_cluster = false;
}

uint32_t in_block(uint32_t address, int rank, Site site) {
    require_hopper(site);
    REQUIRE((size_t)rank < blocks.size(), "rank %d in a cluster of %zu", rank, blocks.size());
    return local_part(address) | (rank + 1) << 24;
}
