// The kernel of program.cuh.
#include "activation/functions.h"
#include "kernels/elementwise/program.cuh"
#include "kernels/parts/epilogue.cuh"

namespace program {
namespace {

constexpr int THREADS = 128, ITEMS = 2, VALUES = ITEMS * LANES; // two vectors in flight fill the memory bus
constexpr uint32_t ALL_LANES = (1 << LANES) - 1;

template <int DIGITS>
CI_DEVICE int evaluate(const Form &form, const int (&digits)[DIGITS]) {
    int value = form.base;
#pragma unroll
    for (int d = 0; d < DIGITS; d++)
        value += digits[d] * form.by_digit[d];
    return value;
}

// A byte for each guard, with a bit for each lane that it stops.
template <int DIGITS>
CI_DEVICE uint64_t stopped_lanes(const Params &p, const int (&digits)[DIGITS]) {
    uint64_t stopped = 0;
#pragma unroll 1
    for (int g = p.guard_count - 1; g >= 0; g--) {
        const Guard &guard = p.guards[g];
        const int value = evaluate(guard.form, digits);
        uint32_t lanes = !guard.by_lane && (uint32_t)value >= guard.size ? ALL_LANES : 0;
        if (guard.by_lane)
#pragma unroll
            for (int i = 0; i < LANES; i++)
                lanes |= ((uint32_t)(value + guard.form.by_lane[i]) >= guard.size) << i;
        stopped = stopped << LANES | lanes;
    }
    return stopped;
}

CI_DEVICE uint32_t any_byte(uint64_t bytes) {
    const uint32_t four = (uint32_t)(bytes >> 32) | (uint32_t)bytes, two = four >> 16 | four;
    return two >> 8 | two;
}

// An aligned piece that has one live lane lies within the tensor's storage.
template <class T>
CI_DEVICE void load(const Access &access, const int (&at)[ITEMS], const uint32_t (&live)[ITEMS], float (&x)[VALUES]) {
    constexpr int N = Element<T>::LANES;
    const T *data = (const T *)access.data;
    if (access.spacing == ADJACENT) {
        Vector<uint32_t, 4> pieces[VALUES / N] = {};
#pragma unroll
        for (int i = 0; i < VALUES; i += N)
            if (live[i / LANES] >> i % LANES & (1 << N) - 1)
                pieces[i / N] = *(const Vector<uint32_t, 4> *)(data + at[i / LANES] + i % LANES);
#pragma unroll
        for (int i = 0; i < VALUES; i++)
            x[i] = element_of<T>(pieces[i / N].at, i % N);
    } else if (access.spacing == REPEATED) {
        T one[ITEMS];
#pragma unroll
        for (int k = 0; k < ITEMS; k++)
            one[k] = live[k] ? data[at[k]] : T{};
#pragma unroll
        for (int i = 0; i < VALUES; i++)
            x[i] = (float)one[i / LANES];
    } else {
        T each[VALUES];
#pragma unroll
        for (int i = 0; i < VALUES; i++)
            each[i] = live[i / LANES] >> i % LANES & 1 ? data[at[i / LANES] + access.form.by_lane[i % LANES]] : T{};
#pragma unroll
        for (int i = 0; i < VALUES; i++)
            x[i] = (float)each[i];
    }
}

template <class T>
CI_DEVICE void store(const Params &p, int at, uint32_t live, const float *y) {
    constexpr int N = Element<T>::LANES;
    T *data = (T *)p.output.data + at;
    Vector<uint32_t, 4> pieces[LANES / N];
#pragma unroll
    for (int i = 0; i < LANES; i += N)
        pack_words<T, N>(pieces[i / N].at, [&](int j) { return y[i + j]; });
    if (p.output.spacing == ADJACENT && live == ALL_LANES) {
#pragma unroll
        for (int i = 0; i < LANES; i += N)
            *(Vector<uint32_t, 4> *)(data + i) = pieces[i / N];
    } else {
#pragma unroll
        for (int i = 0; i < LANES; i++)
            if (live >> i & 1)
                data[p.output.form.by_lane[i]] = (T)y[i];
    }
    if (p.overflow)
#pragma unroll
        for (int i = 0; i < LANES; i++)
            if (live >> i & 1 && !isfinite(element_of<T>(pieces[i / N].at, i % N)))
                *p.overflow = 1;
}

// The rare cases are calls, which keeps the kernel short.
__device__ __noinline__ float any_operation(ci_operation operation, float a, float b) {
    return ci_operate(operation, a, b, 0);
}
__device__ __noinline__ float any_function(ci_activation activation, float x) {
    return ci_apply_function(&activation, x);
}

// Leaves the result in x, which holds the operand.
CI_DEVICE void operate(const Instruction &in, const float (&held)[VALUES], float (&x)[VALUES]) {
    const auto each = [&](auto function) {
#pragma unroll
        for (int i = 0; i < VALUES; i++)
            x[i] = function(held[i], x[i]);
    };
    if (in.operation == CI_MUL) {
        each([](float a, float b) { return a * b; });
    } else if (in.operation == CI_ADD) {
        each([](float a, float b) { return a + b; });
    } else if (in.operation == CI_SUB) {
        each([&](float a, float b) { return in.swapped ? b - a : a - b; });
    } else if (in.operation != CI_FIRST) {
        each([&](float a, float b) {
            return any_operation((ci_operation)in.operation, in.swapped ? b : a, in.swapped ? a : b);
        });
    }
}

CI_DEVICE void apply(const ci_activation &activation, const float (&held)[VALUES], float (&x)[VALUES]) {
    if (activation.function > CI_LAST_FUSED) {
#pragma unroll
        for (int i = 0; i < VALUES; i++)
            x[i] = any_function(activation, held[i]);
        return;
    }
    uint32_t words[VALUES];
    activate_and_pack<float>(activation, held, words);
#pragma unroll
    for (int i = 0; i < VALUES; i++)
        x[i] = __uint_as_float(words[i]);
}

template <int DIGITS>
__global__ void __launch_bounds__(THREADS, 6) interpret(const __grid_constant__ Params p) {
    // Before the wait: each vector's digits, and which of its lanes exist and pass each guard.
    int digits[ITEMS][DIGITS];
    uint32_t existing[ITEMS];
    uint64_t stopped[ITEMS];
#pragma unroll
    for (int k = 0; k < ITEMS; k++) {
        uint32_t vector = (blockIdx.x * ITEMS + k) * THREADS + threadIdx.x;
        existing[k] = vector < p.vectors ? ALL_LANES : 0;
        vector = min(vector, p.vectors - 1);
#pragma unroll
        for (int d = 0; d < DIGITS; d++)
            digits[k][d] = d + 1 < DIGITS ? p.digits[d].take_remainder(vector) : vector;
        if (p.row)
            existing[k] &= (1 << min(p.row - digits[k][0] * LANES, LANES)) - 1;
        stopped[k] = stopped_lanes(p, digits[k]);
    }
    wait_for_inputs();
    release_next_kernel();

    float held[VALUES] = {};
#pragma unroll 1
    for (int next = 0; next < p.instruction_count; next++) {
        const Instruction &in = p.instructions[next];
        float *stack = (float *)shared_memory() + in.depth * VALUES * THREADS + threadIdx.x, x[VALUES];
        uint32_t live[ITEMS] = {existing[0], existing[1]};
        if (in.guards) {
#pragma unroll
            for (int k = 0; k < ITEMS; k++)
                live[k] &= ~any_byte(stopped[k] & in.guards);
            if (!(live[0] | live[1]))
                continue;
        }

        // Fetch the operand.
        if (in.kind == MEMORY) {
            const int at[] = {evaluate(in.access.form, digits[0]), evaluate(in.access.form, digits[1])};
            on_any_type((ci_dtype)in.access.dtype, [&]<class T>() { load<T>(in.access, at, live, x); });
        } else if (in.kind == PUSH) {
#pragma unroll
            for (int i = 0; i < VALUES; i++)
                stack[i * THREADS] = held[i];
            continue;
        } else if (in.kind == FUNCTION) {
            apply(in.activation, held, x);
        } else {
#pragma unroll
            for (int i = 0; i < VALUES; i++)
                x[i] = in.kind == STACK ? stack[i * THREADS] : in.number;
        }

        // Combine it with the accumulator.
        operate(in, held, x);
        if (in.guards) {
#pragma unroll
            for (int i = 0; i < VALUES; i++)
                x[i] = live[i / LANES] >> i % LANES & 1 ? x[i] : held[i];
        }
#pragma unroll
        for (int i = 0; i < VALUES; i++)
            held[i] = x[i];
    }

    on_any_type((ci_dtype)p.output.dtype, [&]<class T>() {
#pragma unroll
        for (int k = 0; k < ITEMS; k++)
            store<T>(p, evaluate(p.output.form, digits[k]), existing[k], held + k * LANES);
    });
}

} // namespace

cinfer_status enqueue(ci_step *step, const Program &program) {
    const ci_launch_shape shape = {dim3((unsigned)ci_ceil_div(program.params.vectors, ITEMS * THREADS)), THREADS,
                                   program.depth * VALUES * THREADS * (int)sizeof(float)};
    const int count = program.digit_count;
    return launch(step,
                  count <= 3   ? interpret<3>
                  : count <= 5 ? interpret<5>
                               : interpret<MOST_DIGITS>,
                  shape, program.params);
}

} // namespace program
