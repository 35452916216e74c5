#include "plan/timings.h"

#include "device/gpu.h"

#include <inttypes.h>
#include <limits.h>
#include <link.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

/* Whole nanoseconds, so that the file reads the same in every locale. */
struct ci_timing {
    uint64_t key, nanoseconds;
};

/* Hashes the notes, and so the linker's build ID, of the program or library that holds this code. */
static int hash_build(struct dl_phdr_info *object, size_t size, void *hash) {
    (void)size;
    const ElfW(Phdr) *end = object->dlpi_phdr + object->dlpi_phnum;
    bool ours = false;
    for (const ElfW(Phdr) *part = object->dlpi_phdr; part < end; part++)
        ours |= (uintptr_t)hash_build - object->dlpi_addr - part->p_vaddr < part->p_memsz;
    for (const ElfW(Phdr) *part = object->dlpi_phdr; ours && part < end; part++)
        if (part->p_type == PT_NOTE)
            *(uint64_t *)hash =
                ci_hash(*(uint64_t *)hash, (const void *)(object->dlpi_addr + part->p_vaddr), part->p_memsz);
    return ours;
}

static FILE *open_file(const ci_device *device) {
    uint64_t hash = ci_hash(ci_gpu_versions(), device->name, strlen(device->name));
    hash = ci_hash(hash, &device->multiprocessors, sizeof device->multiprocessors);
    dl_iterate_phdr(hash_build, &hash);
    const char *cache = getenv("XDG_CACHE_HOME"), *home = getenv("HOME");
    const bool has_cache = cache && *cache;
    char path[PATH_MAX];
    if ((!has_cache && !home) ||
        snprintf(path, sizeof path, "%s%s/cinfer/tuning/%016" PRIx64 ".txt", has_cache ? cache : home,
                 has_cache ? "" : "/.cache", hash) >= (int)sizeof path)
        return NULL;
    for (char *slash = strchr(path + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = 0;
        mkdir(path, 0777);
        *slash = '/';
    }
    return fopen(path, "a+e");
}

static cinfer_status remember(ci_timings *timings, struct ci_timing timing) {
    if (timings->count == timings->capacity) {
        struct ci_timing *larger = realloc(timings->entries, (2 * timings->capacity + 256) * sizeof *larger);
        if (!larger)
            return ci_no_memory();
        timings->entries = larger;
        timings->capacity = 2 * timings->capacity + 256;
    }
    timings->entries[timings->count++] = timing;
    return CINFER_OK;
}

cinfer_status ci_timings_open(ci_timings *timings, const ci_device *device) {
    *timings = (ci_timings){.file = open_file(device)};
    char line[512], *end;
    while (timings->file && fgets(line, sizeof line, timings->file)) {
        const uint64_t key = strtoull(line, &end, 16), nanoseconds = strtoull(end, &end, 10);
        if (!strncmp(end, " ns", 3))
            CI_TRY(remember(timings, (struct ci_timing){key, nanoseconds}));
    }
    return CINFER_OK;
}

bool ci_timings_find(const ci_timings *timings, uint64_t key, double *microseconds) {
    for (size_t i = timings->count; i--;)
        if (timings->entries[i].key == key) {
            *microseconds = (double)timings->entries[i].nanoseconds / 1000;
            return true;
        }
    return false;
}

cinfer_status ci_timings_add(ci_timings *timings, uint64_t key, double microseconds, const ci_step *step) {
    const struct ci_timing timing = {key, (uint64_t)(microseconds * 1000)};
    if (timings->file) {
        fprintf(timings->file,
                "%016" PRIx64 " %" PRIu64 " ns, estimated %.0f: %s %d over %d nodes, %s to %s, %.0f flops\n", key,
                timing.nanoseconds, step->cost * 1000, step->impl->name, step->variant, step->node_count,
                ci_shape_text(&step->node->inputs[0]->tensor.shape).text, ci_shape_text(&step->node->tensor.shape).text,
                ci_step_flops(step));
        fflush(timings->file);
    }
    return remember(timings, timing);
}

void ci_timings_close(ci_timings *timings) {
    if (timings->file)
        fclose(timings->file);
    free(timings->entries);
}

#define HASH(hash, value) ((hash) = ci_hash(hash, &(value), sizeof(value)))

static void hash_tensor(void *argument, ci_node *node) {
    uint64_t *hash = argument;
    const ci_tensor *tensor = &node->tensor;
    const int64_t misalignment = node->offset % 8;
    HASH(*hash, tensor->dtype);
    HASH(*hash, misalignment);
    for (int i = 0; i < tensor->shape.rank; i++) {
        HASH(*hash, tensor->shape.dims[i]);
        HASH(*hash, tensor->strides[i]);
    }
}

uint64_t ci_timing_key(const ci_step *step) {
    uint64_t hash = ci_hash(CI_HASH_SEED, step->impl->name, strlen(step->impl->name));
    HASH(hash, step->variant);
    for (int i = 0; i < step->node_count; i++) {
        const ci_node *node = step->nodes[i];
        hash = ci_hash(hash, node->type->name, strlen(node->type->name));
        hash = ci_hash(hash, node->attrs, node->type->attrs_size);
        HASH(hash, node->precision);
    }
    ci_step_visit(step, hash_tensor, &hash);
    return hash;
}
