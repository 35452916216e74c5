#include "core/constants.h"

#include "device/gpu.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

enum { ALIGNMENT = 256 };

typedef struct constant {
    struct constant *next, **link;
    uint64_t sources;
    void *memory;
    size_t bytes;
    int holders;
    char tag[];
} constant;

struct ci_hold {
    struct ci_hold *next;
    constant *held;
};

struct ci_constants {
    int references;
    constant *first;
};

/* One lock guards every net's list. It is held only briefly, and across a fork, so that no child finds it taken. */
static pthread_mutex_t lists_lock = PTHREAD_MUTEX_INITIALIZER;
static void lock(void) { pthread_mutex_lock(&lists_lock); }
static void unlock(void) { pthread_mutex_unlock(&lists_lock); }
static void guard_forks(void) { pthread_atfork(lock, unlock, unlock); }

cinfer_status ci_constants_create(ci_constants **constants) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, guard_forks);
    *constants = calloc(1, sizeof **constants);
    if (!*constants)
        return ci_no_memory();
    (*constants)->references = 1;
    return CINFER_OK;
}

ci_constants *ci_constants_retain(ci_constants *constants) {
    __atomic_add_fetch(&constants->references, 1, __ATOMIC_RELAXED);
    return constants;
}

void ci_constants_release(ci_constants *constants) {
    if (!constants || __atomic_sub_fetch(&constants->references, 1, __ATOMIC_ACQ_REL))
        return;
    free(constants);
}

size_t ci_constants_bytes(ci_constants *constants) {
    size_t bytes = 0;
    lock();
    for (const constant *c = constants->first; c; c = c->next)
        bytes += c->bytes;
    unlock();
    return bytes;
}

static cinfer_status upload(const ci_context *context, const void *host, size_t bytes, void **memory) {
    CI_TRY(ci_gpu_alloc(bytes, memory));
    cinfer_status status = ci_gpu_copy(*memory, host, bytes, context->stream);
    if (!status)
        status = ci_gpu_wait(context->stream);
    if (status)
        ci_gpu_free(*memory);
    return status;
}

static cinfer_status make_memory(const ci_context *context, size_t bytes, ci_fill fill, const void *argument,
                                 void **memory) {
    const size_t padded = (bytes / ALIGNMENT + 1) * ALIGNMENT;
    void *host = aligned_alloc(ALIGNMENT, padded);
    if (!host)
        return ci_no_memory();
    cinfer_status status = fill(argument, memset(host, 0, padded));
    if (!status && context->device.index < 0) {
        *memory = host;
        return CINFER_OK;
    }
    if (!status)
        status = upload(context, host, padded, memory);
    free(host);
    return status;
}

static void discard(const ci_context *context, constant *unused) {
    (context->device.index < 0 ? free : ci_gpu_free)(unused->memory);
    free(unused);
}

/* Takes a hold on the listed constant that is like `wanted`. If there is none it lists `wanted`, once that is made. */
static constant *take(ci_constants *all, constant *wanted) {
    lock();
    constant *found = all->first;
    while (found &&
           (found->sources != wanted->sources || found->bytes != wanted->bytes || strcmp(found->tag, wanted->tag) != 0))
        found = found->next;
    if (!found && wanted->memory) {
        if ((wanted->next = all->first))
            wanted->next->link = &wanted->next;
        wanted->link = &all->first;
        found = all->first = wanted;
    }
    if (found)
        found->holders++;
    unlock();
    return found;
}

cinfer_status ci_constant_from(ci_step *step, uint64_t sources, const char *tag, size_t bytes, ci_fill fill,
                               const void *argument, const void **memory) {
    const ci_context *context = step->context;
    struct ci_hold *hold = malloc(sizeof *hold);
    constant *wanted = malloc(sizeof *wanted + strlen(tag) + 1);
    if (!hold || !wanted) {
        free(hold), free(wanted);
        return ci_no_memory();
    }
    *wanted = (constant){.sources = sources, .bytes = bytes};
    memcpy(wanted->tag, tag, strlen(tag) + 1);
    if (!(hold->held = take(context->constants, wanted))) {
        const cinfer_status status = make_memory(context, bytes, fill, argument, &wanted->memory);
        if (status) {
            free(hold), free(wanted);
            return status;
        }
        hold->held = take(context->constants, wanted); /* a clone may have been quicker */
    }
    *memory = hold->held->memory;
    if (hold->held != wanted)
        discard(context, wanted);
    hold->next = step->holds;
    step->holds = hold;
    return CINFER_OK;
}

size_t ci_upcoming_constant(const ci_step *step, const void **memory) {
    enum { STEPS_AHEAD = 3, LARGE = 64 << 10 };
    for (int i = 0; i < STEPS_AHEAD && (step = step->next); i++)
        for (const struct ci_hold *hold = step->holds; hold; hold = hold->next)
            if (hold->held->bytes >= LARGE) {
                *memory = hold->held->memory;
                return hold->held->bytes;
            }
    return 0;
}

uint64_t ci_hash_node(uint64_t hash, const ci_node *node) {
    if (!node)
        return hash;
    const uintptr_t kind[] = {(uintptr_t)node->type, node->tensor.dtype, node->precision};
    hash = ci_hash(ci_hash(hash, kind, sizeof kind), node->attrs, node->type->attrs_size);
    for (int i = 0; i < node->input_count; i++)
        if (node->inputs[i]->type->layout == CI_LAYOUT_WEIGHT)
            hash = ci_hash_node(hash, node->inputs[i]);
    return ci_hash(hash, node->weights, sizeof node->weights);
}

cinfer_status ci_constant(ci_step *step, const ci_node *node, const char *tag, size_t bytes, ci_fill fill,
                          const void *argument, const void **memory) {
    return ci_constant_from(step, ci_hash_node(CI_HASH_SEED, node), tag, bytes, fill, argument, memory);
}

static cinfer_status fill_floats(const void *argument, void *memory) {
    const ci_weight *weight = argument;
    ci_weight_read(weight, 0, ci_shape_count(&weight->shape), memory);
    return CINFER_OK;
}

cinfer_status ci_constant_floats(ci_step *step, const ci_node *node, int slot, const float **floats) {
    const ci_weight *weight = node->weights[slot];
    const void *memory = NULL;
    if (weight)
        CI_TRY(ci_constant_from(step, (uintptr_t)weight, "floats",
                                (size_t)ci_shape_count(&weight->shape) * sizeof(float), fill_floats, weight, &memory));
    *floats = memory;
    return CINFER_OK;
}

void ci_constants_drop(ci_step *step) {
    while (step->holds) {
        struct ci_hold *hold = step->holds;
        constant *held = hold->held;
        step->holds = hold->next;
        free(hold);
        lock();
        const bool unused = --held->holders == 0;
        if (unused && (*held->link = held->next))
            held->next->link = held->link;
        unlock();
        if (unused)
            discard(step->context, held);
    }
}
