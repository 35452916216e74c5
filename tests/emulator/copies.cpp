// Asynchronous copies, tensor maps and mbarriers. A copy poisons its destination when it starts and fills it only
// when a thread waits for it, so that both reading too early and overwriting too early end in NaN.
#include "device/tensor_map.h"
#include "kernels/parts/word_copy.cuh"
#include "machine.h"

#include <array>

using namespace emulator;

namespace {

// ---------------------------------------------------------------- mbarriers

Barrier &barrier_at(uint32_t address, Site site) {
    require_hopper(site);
    Block &block = block_of(address);
    const auto found = block.barriers.find(local_part(address));
    REQUIRE(found != block.barriers.end(), "no barrier is initialised yet at %u in block %u", local_part(address),
            block.index.x);
    return found->second;
}

void end_phase_if_complete(Barrier &barrier) {
    if (barrier.missing || barrier.bytes)
        return;
    barrier.phase ^= 1;
    barrier.missing = barrier.arrivals;
    barrier.changes++;
}

void deliver(Barrier &barrier) {
    if (barrier.missing)
        return;
    for (const auto &transfer : barrier.transfers)
        barrier.bytes -= transfer();
    barrier.transfers.clear();
    REQUIRE(barrier.bytes >= 0, "a barrier got %d bytes more than it expected", -barrier.bytes);
    end_phase_if_complete(barrier);
}

bool has_passed(Barrier &barrier, int parity) {
    REQUIRE(parity == 0 || parity == 1, "parity %d", parity);
    if (barrier.phase == parity)
        deliver(barrier);
    return barrier.phase != parity;
}

void start_transfer(Barrier &barrier, std::function<int()> transfer) {
    barrier.transfers.push_back(std::move(transfer));
    barrier.changes++;
}

// ---------------------------------------------------------------- tensor maps

constexpr uint32_t MAP_MARK = 0x70616d74;
using Position = std::array<int, 4>;

// Along the innermost axis it counts in bytes, of which an element has `width`.
struct Map {
    uint32_t mark;
    int8_t rank, im2col, width, rounds;
    int16_t swizzle, box[4], lower[2], upper[2], step[2];
    char *data;
    int64_t sizes[4], strides[4];

    int rows() const { return box[1] * box[2] * box[3]; }
    int bytes() const { return box[0] * rows(); }
};
static_assert(sizeof(Map) <= sizeof(CUtensorMap));

void encode(CUtensorMap *encoded, Map map, const ci_map_source *source) {
    REQUIRE(source->rank >= 1 && source->rank <= 4, "a tensor map of rank %d", source->rank);
    REQUIRE((uintptr_t)source->data % 16 == 0, "a tensor map's data is not aligned to 16 bytes");
    REQUIRE((uintptr_t)encoded % 64 == 0, "a tensor map is not aligned to 64 bytes");
    map.mark = MAP_MARK;
    map.rank = source->rank;
    map.data = (char *)source->data;
    map.width = ci_dtype_size(ci_precision_dtypes[source->precision]);
    map.rounds = source->precision == CI_TF32;
    map.box[0] *= map.im2col ? 1 : map.width;
    REQUIRE(map.swizzle ? map.box[0] == map.swizzle : map.box[0] % 16 == 0,
            "a box has rows of %d bytes and a swizzle of %d", map.box[0], map.swizzle);
    for (int axis = 0; axis < 4; axis++) {
        const int64_t size = axis < map.rank ? source->sizes[axis] * (axis ? 1 : map.width) : 1;
        const int64_t stride = axis && axis < map.rank ? source->strides[axis] * map.width : 0;
        REQUIRE(size >= 1 && size <= (axis ? 1ll : map.width) << 32, "a tensor map's axis %d has size %ld", axis, size);
        REQUIRE(stride >= 0 && stride % 16 == 0 && stride < 1ll << 40, "a tensor map's axis %d has stride %ld", axis,
                stride);
        map.sizes[axis] = size;
        map.strides[axis] = stride;
    }
    memcpy(encoded, &map, sizeof map);
}

// One box or run of pixels, between a tensor and shared memory.
struct Transfer {
    Map map;
    uint32_t shared;
    Position start;
    int dx, dy;

    Transfer(const CUtensorMap &encoded, int rank, bool im2col, uint32_t shared, Position start, Site site)
        : shared(shared), start(start), dx(0), dy(0) {
        require_hopper(site);
        memcpy(&map, &encoded, sizeof map);
        REQUIRE(map.mark == MAP_MARK, "the tensor map was never made");
        REQUIRE(map.rank == rank && map.im2col == im2col, "the tensor map's rank or kind doesn't suit the instruction");
        this->start[0] *= map.width;
        REQUIRE(this->start[0] % 16 == 0, "a box starts at element %d of a row, which is not on 16 bytes", start[0]);
        shared_bytes(shared, map.bytes(), 128);
    }

    void next_row(Position &at) const {
        for (int axis = 1; axis < 3; axis++) {
            at[axis] += map.im2col ? map.step[axis - 1] : 1;
            if (at[axis] < (map.im2col ? map.sizes[axis] + map.upper[axis - 1] : start[axis] + map.box[axis]))
                return;
            at[axis] = map.im2col ? map.lower[axis - 1] : start[axis];
        }
        at[3]++;
    }

    // Calls move(unit, global, bytes) for each 16-byte unit of shared memory, with its part that lies in the tensor.
    template <class Move>
    void for_each_unit(Move move) const {
        Position at = start;
        uint32_t address = shared;
        for (int row = 0; row < map.rows(); row++, next_row(at)) {
            const int64_t place[4] = {0, at[1] + dx, at[2] + dy, at[3]};
            char *global = map.data;
            bool inside = true;
            for (int axis = 1; axis < 4; axis++) {
                inside &= place[axis] >= 0 && place[axis] < map.sizes[axis];
                global += place[axis] * map.strides[axis];
            }
            const int64_t first = max(start[0], 0), end = inside ? min(map.sizes[0], start[0] + map.box[0]) : 0;
            if (first < end)
                check_global(global + first, end - first);
            for (int64_t i = start[0]; i < start[0] + map.box[0]; i += 16, address += 16)
                move(shared_bytes(swizzled(address, map.swizzle), 16, 16), global + i,
                     i < first || i >= end ? 0 : min(end - i, 16));
        }
    }

    void load(uint32_t barrier, Site site) const {
        for_each_unit([](char *unit, char *, int) { memset(unit, POISON, 16); });
        start_transfer(barrier_at(barrier, site), [*this] {
            for_each_unit([&](char *unit, char *global, int bytes) {
                uint32_t *words = (uint32_t *)memcpy(memset(unit, 0, 16), global, bytes);
                for (int i = 0; map.rounds && i < 4; i++)
                    words[i] = round_to_tf32(words[i]);
            });
            return map.bytes();
        });
    }

    // Like an H100, this writes all of a 16-byte unit that a row ends in.
    void store() const {
        for (const int coordinate : start)
            REQUIRE(coordinate >= 0, "a stored box starts at the negative coordinate %d", coordinate);
        self->stores.started.push_back([*this] {
            for_each_unit([](char *unit, char *global, int bytes) { memcpy(global, unit, bytes ? 16 : 0); });
        });
    }
};

} // namespace

cinfer_status ci_map_boxes(CUtensorMap *encoded, const ci_map_source *source, const int box[4], int swizzle) {
    Map map = {.swizzle = (int16_t)swizzle, .box = {1, 1, 1, 1}};
    for (int axis = 0; axis < source->rank && axis < 4; axis++) {
        REQUIRE(box[axis] >= 1 && box[axis] <= 256, "a box's axis %d has size %d", axis, box[axis]);
        map.box[axis] = box[axis];
    }
    REQUIRE(!swizzle || swizzle == 32 || swizzle == 64 || swizzle == 128, "a swizzle of %d", swizzle);
    encode(encoded, map, source);
    return CINFER_OK;
}

cinfer_status ci_map_im2col(CUtensorMap *encoded, const ci_map_source *source, const int lower[2], const int upper[2],
                            const int stride[2], int pixels) {
    Map map = {.im2col = true, .swizzle = 128, .box = {128, (int16_t)pixels, 1, 1}};
    REQUIRE(source->rank == 4 && pixels >= 1 && pixels <= 1024, "im2col of rank %d, %d pixels", source->rank, pixels);
    for (int i = 0; i < 2; i++) {
        REQUIRE(lower[i] == (int8_t)lower[i] && upper[i] == (int8_t)upper[i] && stride[i] >= 1 && stride[i] <= 8 &&
                    lower[i] < source->sizes[i + 1] + upper[i],
                "im2col with corners %d and %d and stride %d", lower[i], upper[i], stride[i]);
        map.lower[i] = lower[i];
        map.upper[i] = upper[i];
        map.step[i] = stride[i];
    }
    encode(encoded, map, source);
    return CINFER_OK;
}

void barrier_init(uint32_t barrier, int arrivals, Site site) {
    require_hopper(site);
    REQUIRE(arrivals >= 1 && arrivals < 1 << 20, "a barrier for %d arrivals", arrivals);
    memset(shared_bytes(barrier, 8, 8), POISON, 8);
    self->block->barriers[barrier] = {arrivals, arrivals};
}

void barrier_expect(uint32_t address, int bytes, Site site) {
    Barrier &barrier = barrier_at(address, site);
    REQUIRE(*(uint64_t *)shared_bytes(address, 8, 8) == ~0ull, "the barrier at %u was overwritten", address);
    deliver(barrier);
    REQUIRE(barrier.missing, "one arrival too many, while the barrier still expects %d bytes", barrier.bytes);
    barrier.bytes += bytes;
    REQUIRE(bytes >= 0 && barrier.bytes < 1 << 20, "a barrier expects %d bytes", barrier.bytes);
    barrier.missing--;
    barrier.changes++;
    end_phase_if_complete(barrier);
}

bool barrier_passed(uint32_t address, int parity, Site site) {
    const bool passed = has_passed(barrier_at(address, site), parity);
    if (!passed)
        yield(site);
    return passed;
}

void barrier_wait(uint32_t address, int parity, Site site) {
    for (Barrier &barrier = barrier_at(address, site); !has_passed(barrier, parity);)
        sleep_while(&barrier.changes, barrier.changes);
}

void send_to_block(uint32_t to, float4 value, uint32_t barrier, Site site) {
    Barrier &counter = barrier_at(barrier, site);
    REQUIRE(&block_of(to) == &block_of(barrier), "the data and its barrier lie in different blocks");
    memset(shared_bytes(to, 16, 16), POISON, 16);
    start_transfer(counter, [=] {
        memcpy(shared_bytes(to, 16, 16), &value, 16);
        return 16;
    });
}

void load_bytes(uint32_t to, const void *from, int bytes, uint32_t barrier, Site site) {
    Barrier &counter = barrier_at(barrier, site);
    REQUIRE((uintptr_t)from % 16 == 0 && bytes > 0 && bytes % 16 == 0, "a bulk copy of %d bytes from %p", bytes, from);
    check_global(from, bytes);
    memset(shared_bytes(to, bytes, 16), POISON, bytes);
    start_transfer(counter, [=] {
        memcpy(shared_bytes(to, bytes, 16), from, bytes);
        return bytes;
    });
}

void load_box(uint32_t to, const CUtensorMap &map, uint32_t barrier, int x, int y, Site site) {
    Transfer(map, 2, false, to, {x, y}, site).load(barrier, site);
}

void load_box(uint32_t to, const CUtensorMap &map, uint32_t barrier, int c, int x, int y, int n, Site site) {
    Transfer(map, 4, false, to, {c, x, y, n}, site).load(barrier, site);
}

void load_im2col(uint32_t to, const CUtensorMap &map, uint32_t barrier, int c, int x, int y, int n, uint16_t dx,
                 uint16_t dy, Site site) {
    Transfer transfer(map, 4, true, to, {c, x, y, n}, site);
    const Map &m = transfer.map;
    REQUIRE(x >= m.lower[0] && x < m.sizes[1] + m.upper[0] && y >= m.lower[1] && y < m.sizes[2] + m.upper[1],
            "im2col starts at (%d, %d), outside its corners", x, y);
    REQUIRE(dx < 256 && dy < 256, "im2col offsets (%d, %d) don't fit 8 bits", dx, dy);
    transfer.dx = dx;
    transfer.dy = dy;
    transfer.load(barrier, site);
}

void store_box(uint32_t from, const CUtensorMap &map, int x, int y, Site site) {
    Transfer(map, 2, false, from, {x, y}, site).store();
}

void store_box(uint32_t from, const CUtensorMap &map, int c, int x, int y, int n, Site site) {
    Transfer(map, 4, false, from, {c, x, y, n}, site).store();
}

void store_commit() { self->stores.commit(); }

void emulator::wait_for_stores(int pending, Site site) {
    self->site = site;
    for (size_t i = 0; i < self->stores.due(pending); i++)
        self->stores.started[i]();
    self->stores.retire(pending);
}

// ---------------------------------------------------------------- cp.async

static void start_copy(const Copy &copy, Site site) {
    self->site = site;
    REQUIRE(copy.bytes >= 0 && copy.bytes <= copy.size && (!copy.bytes || (uintptr_t)copy.from % copy.size == 0),
            "a copy of %d bytes from %p", copy.bytes, copy.from);
    if (copy.bytes)
        check_global(copy.from, copy.bytes);
    memset(shared_bytes(copy.to, copy.size, copy.size), POISON, copy.size);
    self->copies.started.push_back(copy);
}

void copy_async(uint32_t to, const void *from, int bytes, Site site) { start_copy({to, from, bytes, 16}, site); }

void copy_word_async_if(uint32_t to, const void *from, bool wanted, Site site) {
    start_copy({to, from, wanted ? 4 : 0, 4}, site);
}

void copy_commit() { self->copies.commit(); }

void emulator::wait_for_copies(int pending, Site site) {
    self->site = site;
    for (size_t i = 0; i < self->copies.due(pending); i++) {
        const Copy &copy = self->copies.started[i];
        void *to = memset(shared_bytes(copy.to, copy.size, copy.size), 0, copy.size);
        if (copy.bytes)
            memcpy(to, copy.from, copy.bytes);
    }
    self->copies.retire(pending);
}
