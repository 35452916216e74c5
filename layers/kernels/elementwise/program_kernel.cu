// The kernel of program.cuh.
#include "kernels/elementwise/program_arithmetic.cuh"

namespace program {
namespace {

constexpr int THREADS = 128, FOURS = VALUES / 4;

template <int DIGITS>
CI_DEVICE int evaluate(const Form &form, const int (&digits)[DIGITS], int turn = 0) {
    int value = form.base + turn * form.by_turn;
#pragma unroll
    for (int d = 0; d < DIGITS; d++)
        value += digits[d] * form.by_digit[d];
    return value;
}

// For each vector a byte for each guard, with a bit for each lane that it stops.
template <int DIGITS>
CI_DEVICE void find_stopped(const Params &p, const int (&digits)[ITEMS][DIGITS], int turn, uint64_t (&stopped)[ITEMS]) {
#pragma unroll 1
    for (int g = p.guard_count - 1; g >= 0; g--) {
        const Guard &guard = p.guards[g];
#pragma unroll
        for (int k = 0; k < ITEMS; k++) {
            const int value = evaluate(guard.form, digits[k], turn);
            uint32_t lanes = (uint32_t)value >= guard.size ? ALL_LANES : 0;
            if (guard.by_lane) {
                lanes &= 1;
#pragma unroll
                for (int i = 1; i < LANES; i++)
                    lanes |= ((uint32_t)(value + guard.form.by_lane[i]) >= guard.size) << i;
            }
            stopped[k] = stopped[k] << LANES | lanes;
        }
    }
}

CI_DEVICE uint32_t any_byte(uint64_t bytes) {
    const uint32_t four = (uint32_t)(bytes >> 32) | (uint32_t)bytes, two = four >> 16 | four;
    return two >> 8 | two;
}

// A place in the stack has a row of the block's threads for each four of their values.
CI_DEVICE Four *stack_at(int depth, int thread) { return (Four *)shared_memory() + depth * FOURS * THREADS + thread; }

CI_DEVICE void push(int depth, const Values &x) {
#pragma unroll
    for (int i = 0; i < VALUES; i += 4)
        stack_at(depth, threadIdx.x)[i / 4 * THREADS] = {x[i], x[i + 1], x[i + 2], x[i + 3]};
}

// Fills x with the four values at each of place(0), place(1) and so on.
template <class Place>
CI_DEVICE void take_fours(Values &x, Place place) {
    Four fours[FOURS];
#pragma unroll
    for (int i = 0; i < FOURS; i++)
        fours[i] = *place(i);
    fill(x, [&](int i) { return fours[i / 4].at[i % 4]; });
}

// An aligned piece that has one live lane lies within the tensor's storage.
template <class T>
CI_DEVICE void load(const Access &access, const int (&at)[ITEMS], const uint32_t (&live)[ITEMS], Values &x) {
    constexpr int N = Element<T>::LANES;
    const T *data = (const T *)access.data;
    if (access.spacing == ADJACENT || access.spacing == SWAPPED) {
        Vector<uint32_t, 4> pieces[VALUES / N] = {};
#pragma unroll
        for (int i = 0; i < VALUES; i += N)
            if (live[i / LANES] >> i % LANES & (1 << N) - 1)
                pieces[i / N] = *(const Vector<uint32_t, 4> *)(data + at[i / LANES] + i % LANES);
        if (access.spacing == ADJACENT)
            fill(x, [&](int i) { return element_of<T>(pieces[i / N].at, i % N); });
        else
            fill(x, [&](int i) { return element_of<T>(pieces[i / N].at, i % N ^ 1); });
    } else if (access.spacing == REPEATED) {
        T one[ITEMS];
#pragma unroll
        for (int k = 0; k < ITEMS; k++)
            one[k] = live[k] ? data[at[k]] : T{};
        fill(x, [&](int i) { return (float)one[i / LANES]; });
    } else {
        T each[VALUES];
#pragma unroll
        for (int i = 0; i < VALUES; i++)
            each[i] = live[i / LANES] >> i % LANES & 1 ? data[at[i / LANES] + access.form.by_lane[i % LANES]] : T{};
        fill(x, [&](int i) { return (float)each[i]; });
    }
}

// Stores the piece of 16 bytes from lane `first` on.
template <class T>
CI_DEVICE void store_piece(const Params &p, int at, int first, uint32_t live, const float *y) {
    constexpr int N = Element<T>::LANES;
    T *data = (T *)p.output.data + at;
    Vector<uint32_t, 4> piece;
    pack_words<T, N>(piece.at, [&](int i) { return y[i]; });
    if (p.output.spacing == ADJACENT && (live & (1 << N) - 1) == (1 << N) - 1) {
        *(Vector<uint32_t, 4> *)(data + first) = piece;
    } else if (live) {
#pragma unroll
        for (int i = 0; i < N; i++)
            if (live >> i & 1)
                data[p.output.form.by_lane[first + i]] = (T)y[i];
    }
    if (p.overflow) {
        float zero = 0; // or NaN, after a result that is not finite
#pragma unroll
        for (int i = 0; i < N; i++)
            zero = live >> i & 1 ? fmaf(element_of<T>(piece.at, i), 0, zero) : zero;
        if (zero != 0)
            *p.overflow = 1;
    }
}

// A vector of floats is two pieces. In a transposition they go to neighbouring threads, so that a store fills sectors.
template <class T>
CI_DEVICE void store(const Params &p, const int (&at)[ITEMS], const uint32_t (&live)[ITEMS], Values &y) {
    constexpr int N = Element<T>::LANES;
    const bool shares = N < LANES && p.transposes && p.output.spacing == ADJACENT;
    const int lane = threadIdx.x % 32, half = lane % 2;
    const auto owner = [&](int piece) { return piece % 2 * 16 + lane / 2; };
    if (shares) {
        push(0, y);
        __syncwarp();
        take_fours(y, [&](int i) { return stack_at(0, threadIdx.x - lane + owner(i)) + (i / 2 * 2 + half) * THREADS; });
    }
#pragma unroll
    for (int i = 0; i < VALUES; i += N) {
        int start = at[i / LANES];
        uint32_t lanes = live[i / LANES] >> i % LANES;
        if (shares) {
            start = __shfl_sync(~0u, start, owner(i / N)) + half * N - i % LANES;
            lanes = __shfl_sync(~0u, live[i / LANES], owner(i / N)) >> half * N;
        }
        store_piece<T>(p, start, i % LANES, lanes, y + i);
    }
}

template <int DIGITS>
__global__ void __launch_bounds__(THREADS, 6) interpret(const __grid_constant__ Params p) {
    // Before the wait: each vector's digits, and which of its lanes exist and pass each guard.
    int digits[ITEMS][DIGITS];
    uint32_t existing[ITEMS];
    uint64_t stopped[ITEMS] = {};
#pragma unroll
    for (int k = 0; k < ITEMS; k++) {
        uint32_t vector =
            blockIdx.x * ITEMS * THREADS + (p.along ? threadIdx.x * ITEMS + k : k * THREADS + threadIdx.x);
        existing[k] = vector < p.vectors ? ALL_LANES : 0;
        vector = min(vector, p.vectors - 1);
#pragma unroll
        for (int d = 0; d < DIGITS; d++)
            digits[k][d] = d + 1 < DIGITS ? p.digits[d].take_remainder(vector) : vector;
        if (p.row)
            existing[k] &= (1 << max(min(p.row - evaluate(p.column, digits[k]), LANES), 0)) - 1;
    }
    find_stopped(p, digits, 0, stopped);
    wait_for_inputs();
    release_next_kernel();

    Values held = {};
#pragma unroll 1
    for (int next = 0, turn = 0; next < p.instruction_count;) {
        const Instruction &in = p.instructions[next++];
        uint32_t live[ITEMS] = {existing[0] & in.lanes, existing[1] & in.lanes};
        if (in.guards) {
#pragma unroll
            for (int k = 0; k < ITEMS; k++)
                live[k] &= ~any_byte(stopped[k] & in.guards);
            if (!__any_sync(~0u, live[0] | live[1])) {
                next = in.jump;
                continue;
            }
        }

        // Fetch the operand.
        Values x;
        if (in.kind == MEMORY) {
            const int at[] = {evaluate(in.access.form, digits[0], turn), evaluate(in.access.form, digits[1], turn)};
            on_any_type((ci_dtype)in.access.dtype, [&]<class T>() { load<T>(in.access, at, live, x); });
        } else if (in.kind == NUMBER) {
            fill(x, [&](int) { return in.number; });
        } else if (in.kind == PUSH || (in.kind == TURN && !turn)) {
            fill(x, [&](int i) { return held[i]; });
        } else if (in.kind == STACK || in.kind == TURN) {
            take_fours(x, [&](int i) { return stack_at(in.depth, threadIdx.x) + i * THREADS; });
        } else if (in.kind == FUNCTION) {
            apply(in.activation, held, x);
        } else {
            combine_line(in, p.row, held);
            if (in.kind == FOLD)
                existing[0] &= 1, existing[1] = 0;
            continue;
        }

        // Combine it with the accumulator.
        if (in.kind != TURN || turn)
            operate(in, held, x);
        if (live[0] != existing[0] || live[1] != existing[1])
            fill(x, [&](int i) { return live[i / LANES] >> i % LANES & 1 ? x[i] : held[i]; });
        fill(held, [&](int i) { return x[i]; });

        if (in.kind == PUSH || in.kind == TURN)
            push(in.depth, held);
        if (in.kind == TURN && turn + 1 < p.turns) {
            find_stopped(p, digits, ++turn, stopped);
            next = in.jump;
        }
    }

    const int at[] = {evaluate(p.output.form, digits[0]), evaluate(p.output.form, digits[1])};
    on_any_type((ci_dtype)p.output.dtype, [&]<class T>() { store<T>(p, at, existing, held); });
}

} // namespace

cinfer_status enqueue(ci_step *step, const Program &program) {
    const Params &p = program.params;
    const int depth = (int)ci_max(program.depth, p.transposes && p.output.dtype == CI_F32), count = program.digit_count;
    const ci_launch_shape shape = {dim3((unsigned)ci_ceil_div(p.vectors, ITEMS * THREADS)), THREADS,
                                   depth * FOURS * THREADS * (int)sizeof(Four)};
    return launch(step, count <= 3 ? interpret<3> : count <= 5 ? interpret<5> : interpret<MOST_DIGITS>, shape, p);
}

} // namespace program
