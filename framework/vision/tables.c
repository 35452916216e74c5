#include "vision/tables.h"

#include "device/gpu.h"

#include <string.h>

/* The memory doubles each time it fills up, as far as this. Only one batch's needs take it further. */
enum { MOST_KEPT_BYTES = 8 << 20 };

cinfer_status ci_tables_make_room(const ci_device *device, ci_tables *tables, int64_t entries) {
    const int64_t held = (int64_t)tables->memory.on_gpu.bytes, needed = entries * (int64_t)sizeof(int32_t);
    if (tables->written * (int64_t)sizeof(int32_t) + needed <= held)
        return CINFER_OK;
    tables->written = tables->sent = 0;
    memset(tables->known, 0, sizeof tables->known);
    const cinfer_status status =
        ci_mirror_reserve(device, &tables->memory, (size_t)ci_max(2 * needed, ci_min(2 * held, MOST_KEPT_BYTES)));
    if (status != CINFER_OK)
        ci_mirror_free(device, &tables->memory);
    return status;
}

static int64_t find(ci_tables *tables, const ci_recipe *recipe, const ci_fit *fit, const ci_pass *pass) {
    ci_known_table *set = tables->known[ci_hash(CI_HASH_SEED, fit, sizeof *fit) >> (64 - CI_TABLE_SET_BITS)];
    int way = 0;
    while (way < CI_TABLE_WAYS && memcmp(&set[way].fit, fit, sizeof *fit) != 0)
        way++;
    if (way == CI_TABLE_WAYS) {
        set[--way] = (ci_known_table){*fit, tables->written};
        ci_pass_tabulate(pass, recipe, fit, (int32_t *)tables->memory.pinned.data + tables->written);
        tables->written += ci_pass_entries(pass);
    }
    const ci_known_table found = set[way];
    memmove(set + 1, set, (size_t)way * sizeof *set);
    set[0] = found;
    return found.first;
}

void ci_tables_find(ci_tables *tables, const ci_recipe *recipe, const ci_placement *placement,
                    ci_resampling *resampling) {
    for (int i = 0; i < 2; i++) {
        ci_pass *pass = &resampling->passes[i];
        pass->table = find(tables, recipe, &placement->axes[i ^ resampling->first_axis], pass);
    }
}

cinfer_status ci_tables_send(ci_tables *tables, void *stream) {
    const int64_t first = tables->sent;
    if (first < tables->written)
        CI_TRY(ci_gpu_copy((int32_t *)tables->memory.on_gpu.data + first, (int32_t *)tables->memory.pinned.data + first,
                           (size_t)(tables->written - first) * sizeof(int32_t), stream));
    tables->sent = tables->written;
    return CINFER_OK;
}
