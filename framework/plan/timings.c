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

static unsigned check_of(struct ci_timing timing) { return ci_hash(CI_HASH_SEED, &timing, sizeof timing) >> 32; }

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

static FILE *open_file(const ci_device *device, bool writes) {
    uint64_t hash = ci_hash(ci_gpu_versions(), device->name, strlen(device->name));
    const int facts[] = {device->multiprocessors, device->arch, device->shared_bytes};
    hash = ci_hash(hash, facts, sizeof facts);
    dl_iterate_phdr(hash_build, &hash);
    const char *cache = getenv("XDG_CACHE_HOME"), *home = getenv("HOME");
    const bool has_cache = cache && *cache;
    char path[PATH_MAX];
    if ((!has_cache && !home) ||
        snprintf(path, sizeof path, "%s%s/cinfer/tuning/%016" PRIx64 ".txt", has_cache ? cache : home,
                 has_cache ? "" : "/.cache", hash) >= (int)sizeof path)
        return NULL;
    for (char *slash = strchr(path + 1, '/'); writes && slash; slash = strchr(slash + 1, '/')) {
        *slash = 0;
        mkdir(path, 0777);
        *slash = '/';
    }
    return fopen(path, writes ? "a+e" : "re");
}

/* The entries are a hash table, at most half full. No key is 0. */
static struct ci_timing *slot_for(const ci_timings *timings, uint64_t key) {
    size_t at = key % timings->capacity;
    while (timings->entries[at].key && timings->entries[at].key != key)
        at = (at + 1) % timings->capacity;
    return &timings->entries[at];
}

static cinfer_status remember(ci_timings *timings, struct ci_timing timing) {
    if (2 * timings->count >= timings->capacity) {
        const ci_timings old = *timings;
        if (!(timings->entries = calloc(timings->capacity = 4 * old.capacity + 1021, sizeof timing))) {
            *timings = old;
            return ci_no_memory();
        }
        for (size_t i = 0; i < old.capacity; i++)
            if (old.entries[i].key)
                *slot_for(timings, old.entries[i].key) = old.entries[i];
        free(old.entries);
    }
    *slot_for(timings, timing.key) = timing;
    timings->count++;
    return CINFER_OK;
}

/* A line counts only if it is whole, and its check agrees with its key and time. */
cinfer_status ci_timings_open(ci_timings *timings, const ci_device *device, bool writes) {
    *timings = (ci_timings){.file = open_file(device, writes)};
    char line[512] = "\n", *end;
    while (timings->file && fgets(line, sizeof line, timings->file)) {
        struct ci_timing timing = {strtoull(line, &end, 16)};
        const uint64_t check = strtoull(end, &end, 16);
        timing.nanoseconds = strtoull(end, &end, 10);
        if (timing.key && check == check_of(timing) && !strncmp(end, " ns", 3))
            CI_TRY(remember(timings, timing));
    }
    if (writes && timings->file && !strchr(line, '\n'))
        fputc('\n', timings->file);
    return CINFER_OK;
}

bool ci_timings_find(const ci_timings *timings, uint64_t key, double *microseconds) {
    const struct ci_timing *found = timings->count ? slot_for(timings, key) : NULL;
    if (found && found->key)
        *microseconds = (double)found->nanoseconds / 1000;
    return found && found->key;
}

cinfer_status ci_timings_add(ci_timings *timings, uint64_t key, double microseconds, const ci_step *step) {
    const struct ci_timing timing = {key, (uint64_t)(microseconds * 1000)};
    if (timings->file) {
        fprintf(timings->file,
                "%016" PRIx64 " %08x %" PRIu64 " ns, estimated %.0f: %s [%s] over %d nodes, %s to %s, work", key,
                check_of(timing), timing.nanoseconds, step->cost * 1000, step->impl->name, step->variant.name,
                step->node_count, ci_shape_text(&step->node->inputs[0]->tensor.shape).text,
                ci_shape_text(&step->node->tensor.shape).text);
        for (int i = 0; i < CI_MAX_WORK; i++)
            fprintf(timings->file, " %.0f", step->work[i] * 1000);
        fputc('\n', timings->file);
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
    const int64_t misalignment = node->offset % 16;
    HASH(*hash, tensor->dtype);
    HASH(*hash, misalignment);
    for (int i = 0; i < tensor->shape.rank; i++) {
        HASH(*hash, tensor->shape.dims[i]);
        HASH(*hash, tensor->strides[i]);
    }
}

uint64_t ci_timing_key(const ci_step *step) {
    uint64_t hash = ci_hash(CI_HASH_SEED, step->impl->name, strlen(step->impl->name));
    hash = ci_hash(hash, step->variant.name, strlen(step->variant.name));
    const uint64_t libraries = step->impl->backend == CI_NATIVE ? 0 : ci_vendor_versions();
    HASH(hash, libraries);
    for (int i = 0; i < step->node_count; i++) {
        const ci_node *node = step->nodes[i];
        hash = ci_hash(hash, node->type->name, strlen(node->type->name));
        hash = ci_hash(hash, node->attrs, node->type->attrs_size);
        const ci_precision precision = ci_arithmetic_of(node);
        HASH(hash, precision);
    }
    ci_step_visit(step, hash_tensor, &hash);
    return hash;
}
