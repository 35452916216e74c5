// Instructions that a warp carries out as one: votes, shuffles, matrix moves and products.
#include "machine.h"

#include <immintrin.h>

using namespace emulator;

namespace {

struct Exchange {
    uint64_t value, result;
    int source;
};

// ---------------------------------------------------------------- ldmatrix and stmatrix

struct Matrices {
    uint32_t *registers;
    uint16_t *row;
};

enum Move { LOAD, LOAD_TRANSPOSED, STORE, STORE_TRANSPOSED };

template <class Operands>
Operands &of_lane(void *const operands[32], int lane) {
    REQUIRE(operands[lane], "the instruction needs all 32 lanes, but lane %d is missing", lane);
    return *(Operands *)operands[lane];
}

template <Move MOVE>
void move_matrices(const uint32_t *registers, uint32_t address, Site site) {
    self->site = site;
    Matrices own = {(uint32_t *)registers, (uint16_t *)shared_bytes(address, 16, 16)};
    const auto move = [](void *const operands[32]) {
        uint16_t *rows[32];
        for (int lane = 0; lane < 32; lane++)
            rows[lane] = of_lane<Matrices>(operands, lane).row;
        for (int lane = 0; lane < 32; lane++) {
            uint32_t *held = of_lane<Matrices>(operands, lane).registers;
            const int row = lane / 4, column = lane % 4 * 2;
            for (int i = 0; i < 4; i++) {
                uint16_t *const *matrix = rows + 8 * i;
                if (MOVE == LOAD)
                    memcpy(held + i, matrix[row] + column, 4);
                else if (MOVE == STORE)
                    memcpy(matrix[row] + column, held + i, 4);
                else if (MOVE == STORE_TRANSPOSED)
                    matrix[column][row] = (uint16_t)held[i], matrix[column + 1][row] = held[i] >> 16;
                else
                    held[i] = matrix[column][row] | (uint32_t)matrix[column + 1][row] << 16;
            }
        }
    };
    together(~0u, move, &own, site);
}

// ---------------------------------------------------------------- products

// Eight values from 16 bytes. A float counts as two, so that all types fill 16 places along k: itself, cut to tf32,
// and a zero. Types of 8 bits take two passes, over the even bytes and the odd ones.
__m256 widen(ci_dtype type, int pass, const void *stored) {
    const __m128i bits = _mm_loadu_si128((const __m128i *)stored);
    if (type == CI_F16)
        return _mm256_cvtph_ps(bits);
    if (ci_is_quantized(type)) {
        const __m128i high = pass ? bits : _mm_slli_epi16(bits, 8),
                      bytes = _mm_packus_epi16(_mm_srli_epi16(high, 8), bits);
        __m256 values;
        ci_to_floats((float *)&values, &bytes, type, 8);
        return values;
    }
    return _mm256_castsi256_ps(type == CI_BF16 ? _mm256_slli_epi32(_mm256_cvtepu16_epi32(bits), 16)
                                               : _mm256_cvtepu32_epi64(_mm_and_si128(bits, _mm_set1_epi32(~0x1fff))));
}

// A warp's share of a product: 16 rows of a, and 8 columns of b at a time.
struct Operands {
    alignas(32) float a[16][16]; // [row][k]
    alignas(32) float b[16][8];  // [k][column]

    Types types;
    int pass;

    void take_a(int lane, const uint32_t registers[4]) {
        const __m256 values = widen(types.a, pass, registers);
        for (int i = 0; i < 4; i++)
            *(float2 *)&a[lane / 4 + i % 2 * 8][lane % 4 * 2 + i / 2 * 8] = {values[2 * i], values[2 * i + 1]};
    }

    // Each lane holds two adjacent columns of rows lane / 4 and lane / 4 + 8, from sums[lane][first] on.
    void multiply(void *const sums[32], int first, bool add) const {
        const bool whole = types.a == CI_Q8 || types.a == CI_QU8;
        add |= pass;
        for (int top = 0; top < 16; top += 8) {
            __m256 rows[8] = {};
            for (int k = 0; k < 16; k++)
#pragma GCC unroll 8
                for (int row = 0; row < 8; row++)
                    rows[row] = _mm256_fmadd_ps(_mm256_set1_ps(a[top + row][k]), _mm256_load_ps(b[k]), rows[row]);
            const float *results = (const float *)rows;
            for (int lane = 0; lane < 32; lane++) {
                const auto add_to = [&]<class Sum>(Sum *pair) {
                    for (int i = 0; i < 2; i++)
                        pair[i] = (Sum)results[2 * lane + i] + (add ? pair[i] : 0);
                };
                whole ? add_to((int *)sums[lane] + first + top / 4) : add_to((float *)sums[lane] + first + top / 4);
            }
        }
    }
};

struct Mma {
    Types types;
    void *c;
    uint32_t a[4], b[4]; // b has two
};

int passes_of(Types types) { return ci_is_quantized(types.a) ? 2 : 1; }

void multiply_registers(void *const operands[32], Types types, int pass) {
    Operands product;
    product.types = types, product.pass = pass;
    void *sums[32];
    for (int lane = 0; lane < 32; lane++) {
        const Mma &own = of_lane<Mma>(operands, lane);
        sums[lane] = own.c;
        product.take_a(lane, own.a);
        const __m256 b = widen(types.b, pass, own.b);
        for (int i = 0; i < 4; i++)
            product.b[lane % 4 * 2 + i % 2 + i / 2 * 8][lane / 4] = b[i];
    }
    product.multiply(sums, 0, true);
}

// A wgmma operand in shared memory. An "index" is a row of a, or a column of b.
struct Descriptor {
    uint32_t start, leading, stride;
    int swizzle;
    ci_dtype type;
    int pass;

    Descriptor(uint64_t bits, ci_dtype type, int pass)
        : start((bits & 0x3FFF) << 4), leading((bits >> 16 & 0x3FFF) << 4), stride((bits >> 32 & 0x3FFF) << 4),
          swizzle(bits >> 62 ? 256 >> (bits >> 62) : 0), type(type), pass(pass) {
        REQUIRE(!(bits & 0x3FFFC000C000C000), "descriptor %#lx has a base offset or a reserved bit", bits);
    }
    __m256 load(uint32_t offset) const {
        return widen(type, pass, shared_bytes(swizzled(start + offset, swizzle), 16, 16));
    }
    // Eight values from k on.
    __m256 along_k(int index, int k) const {
        return load(index / 8 * stride + (swizzle ? index % 8 * swizzle + 2 * k : index % 8 * 16 + k / 8 * leading));
    }
    // Eight values from `index` on, of a transposed operand.
    __m256 along_index(int index, int k) const {
        if (!swizzle)
            return load(index / 8 * stride + k % 8 * 16 + k / 8 * leading);
        return load(2 * index / swizzle * leading + 2 * index % swizzle + k % 8 * swizzle + k / 8 * stride);
    }
};

void finish_wgmma(const Wgmma *const lanes[32], int pass) {
    const Wgmma &first = *lanes[0];
    self->site = first.site;
    Operands product;
    product.types = first.types, product.pass = pass;
    void *sums[32];
    for (int lane = 0; lane < 32; lane++) {
        const Wgmma &own = *lanes[lane];
        REQUIRE(own.a == first.a && own.b == first.b && own.n == first.n && own.add == first.add,
                "lanes 0 and %d disagree on a wgmma's operands", lane);
        sums[lane] = own.d;
        if (own.a_in_registers)
            product.take_a(lane, own.a_registers);
        else
            _mm256_store_ps(
                &product.a[lane / 2][lane % 2 * 8],
                Descriptor(own.a, own.types.a, pass).along_k(self->number / 32 % 4 * 16 + lane / 2, lane % 2 * 8));
    }
    const Descriptor b(first.b, first.types.b, pass);
    for (int column = 0; column < first.n; column += 8) {
        for (int i = 0; i < 16; i++) {
            if (first.b_transposed) {
                _mm256_store_ps(product.b[i], b.along_index(column, i));
                continue;
            }
            const __m256 values = b.along_k(column + i / 2, i % 2 * 8);
#pragma GCC unroll 8
            for (int k = 0; k < 8; k++)
                product.b[i % 2 * 8 + k][i / 2] = values[k];
        }
        product.multiply(sums, column / 2, first.add);
    }
}

struct WgmmaWait {
    const Wgmma *started;
    size_t due;
};

} // namespace

uint32_t __ballot_sync(uint32_t mask, int predicate, Site site) {
    Exchange own = {predicate != 0};
    const auto vote = [](void *const operands[32]) {
        uint32_t votes = 0;
        for (int lane = 0; lane < 32; lane++)
            votes |= operands[lane] ? of_lane<Exchange>(operands, lane).value << lane : 0;
        for (int lane = 0; lane < 32; lane++)
            if (operands[lane])
                of_lane<Exchange>(operands, lane).result = votes;
    };
    together(mask, vote, &own, site);
    return own.result;
}

// A lane that takes no part gives poison.
uint64_t emulator::shuffle(uint32_t mask, uint64_t value, int source, Site site) {
    Exchange own = {value, ~0ull, source};
    const auto exchange = [](void *const operands[32]) {
        for (int lane = 0; lane < 32; lane++)
            if (auto *to = (Exchange *)operands[lane]; to && operands[to->source])
                to->result = of_lane<Exchange>(operands, to->source).value;
    };
    together(mask, exchange, &own, site);
    return own.result;
}

void load_matrices(uint32_t (&r)[4], uint32_t address, Site site) { move_matrices<LOAD>(r, address, site); }

void load_matrices_transposed(uint32_t (&r)[4], uint32_t address, Site site) {
    move_matrices<LOAD_TRANSPOSED>(r, address, site);
}

void store_matrices_transposed(uint32_t address, const uint32_t (&r)[4], Site site) {
    require_hopper(site);
    move_matrices<STORE_TRANSPOSED>(r, address, site);
}

void store_matrices(uint32_t address, const uint32_t (&r)[4], Site site) {
    require_hopper(site);
    move_matrices<STORE>(r, address, site);
}

void emulator::mma(Types types, void *c, const uint32_t (&a)[4], uint32_t b0, uint32_t b1, Site site) {
    REQUIRE(types.a != CI_E4M3 && (CI_ARCH >= 80 || types.b == CI_F16 || types.b == CI_Q8), "mma lacks this type here");
    Mma own = {types, c, {a[0], a[1], a[2], a[3]}, {b0, b1}};
    const auto multiply = [](void *const operands[32]) {
        const Types first = of_lane<Mma>(operands, 0).types;
        for (int pass = 0; pass < passes_of(first); pass++)
            multiply_registers(operands, first, pass);
    };
    together(~0u, multiply, &own, site);
}

void wgmma_fence(Site site) {
    require_hopper(site);
    self->fenced_wgmma = true;
}

void emulator::start_wgmma(Types types, void *d, int n, const uint32_t *a_registers, uint64_t a, uint64_t b,
                           bool b_transposed, bool add, Site site) {
    require_hopper(site);
    REQUIRE(self->fenced_wgmma, "wgmma before the first wgmma_fence");
    REQUIRE((self->number | 127) < (int)blockDim.x, "wgmma needs four aligned warps");
    Wgmma started = {types, d, n, a_registers != nullptr, b_transposed, add, {}, a, b, site};
    if (a_registers)
        memcpy(started.a_registers, a_registers, sizeof started.a_registers);
    self->products.started.push_back(started);
}

void wgmma_commit() { self->products.commit(); }

void emulator::wait_for_wgmma(int pending, Site site) {
    WgmmaWait own = {self->products.started.data(), self->products.due(pending)};
    const auto finish = [](void *const operands[32]) {
        const size_t due = of_lane<WgmmaWait>(operands, 0).due;
        const Wgmma *lanes[32];
        for (int lane = 0; lane < 32; lane++) {
            REQUIRE(of_lane<WgmmaWait>(operands, lane).due == due, "lanes 0 and %d began unequal numbers of wgmma",
                    lane);
            lanes[lane] = of_lane<WgmmaWait>(operands, lane).started;
        }
        for (size_t i = 0; i < due; i++) {
            for (int pass = 0; pass < passes_of(lanes[0]->types); pass++)
                finish_wgmma(lanes, pass);
            for (const Wgmma *&next : lanes)
                next++;
        }
    };
    together(~0u, finish, &own, site);
    self->products.retire(pending);
}
