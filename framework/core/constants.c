#include "core/constants.h"

#include "device/gpu.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

enum { ALIGNMENT = 256 };

typedef struct constant {
    struct constant *next, **link;
    const ci_layer *layer;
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
    pthread_mutex_t lock;
    int references;
    constant *first;
};

cinfer_status ci_constants_create(ci_constants **constants) {
    *constants = calloc(1, sizeof **constants);
    if (!*constants)
        return ci_no_memory();
    pthread_mutex_init(&(*constants)->lock, NULL);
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
    pthread_mutex_destroy(&constants->lock);
    free(constants);
}

size_t ci_constants_bytes(ci_constants *constants) {
    size_t bytes = 0;
    pthread_mutex_lock(&constants->lock);
    for (const constant *c = constants->first; c; c = c->next)
        bytes += c->bytes;
    pthread_mutex_unlock(&constants->lock);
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

static cinfer_status find_or_make(const ci_context *context, const ci_layer *layer, const char *tag, size_t bytes,
                                  ci_fill fill, const void *argument, constant **found) {
    ci_constants *all = context->constants;
    for (*found = all->first; *found; *found = (*found)->next)
        if ((*found)->layer == layer && (*found)->bytes == bytes && !strcmp((*found)->tag, tag))
            return CINFER_OK;
    constant *made = malloc(sizeof *made + strlen(tag) + 1);
    if (!made)
        return ci_no_memory();
    *made = (constant){.next = all->first, .link = &all->first, .layer = layer, .bytes = bytes};
    memcpy(made->tag, tag, strlen(tag) + 1);
    const cinfer_status status = make_memory(context, bytes, fill, argument, &made->memory);
    if (status) {
        free(made);
        return status;
    }
    if (made->next)
        made->next->link = &made->next;
    *found = all->first = made;
    return CINFER_OK;
}

cinfer_status ci_constant(ci_step *step, const ci_layer *layer, const char *tag, size_t bytes, ci_fill fill,
                          const void *argument, const void **memory) {
    struct ci_hold *hold = malloc(sizeof *hold);
    if (!hold)
        return ci_no_memory();
    pthread_mutex_lock(&step->context->constants->lock);
    const cinfer_status status = find_or_make(step->context, layer, tag, bytes, fill, argument, &hold->held);
    if (!status)
        hold->held->holders++;
    pthread_mutex_unlock(&step->context->constants->lock);
    if (status) {
        free(hold);
        return status;
    }
    hold->next = step->holds;
    step->holds = hold;
    *memory = hold->held->memory;
    return CINFER_OK;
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
        CI_TRY(ci_constant(step, node->layer, weight->name, (size_t)ci_shape_count(&weight->shape) * sizeof(float),
                           fill_floats, weight, &memory));
    *floats = memory;
    return CINFER_OK;
}

void ci_constants_drop(ci_step *step) {
    while (step->holds) {
        struct ci_hold *hold = step->holds;
        constant *held = hold->held;
        step->holds = hold->next;
        free(hold);
        pthread_mutex_lock(&step->context->constants->lock);
        const bool unused = --held->holders == 0;
        if (unused && (*held->link = held->next))
            held->next->link = held->link;
        pthread_mutex_unlock(&step->context->constants->lock);
        if (unused) {
            (step->context->device.index < 0 ? free : ci_gpu_free)(held->memory);
            free(held);
        }
    }
}
