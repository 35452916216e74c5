/* Places tensors and scratch in one arena, the largest first, each in the lowest gap that is free for its lifetime. */
#include "plan/passes.h"

#include <stdlib.h>

enum { ALIGNMENT = 256 };

typedef struct block {
    size_t bytes, *place;
    int first, last;     /* the steps that use it */
    struct block *above; /* the next placed block by address */
} block;

typedef struct {
    block *blocks;
    int step;
} survey;

size_t ci_storage_bytes(const ci_node *owner) {
    return (size_t)ci_round_up(ci_tensor_span(&owner->tensor) * (int64_t)ci_dtype_size(owner->tensor.dtype), ALIGNMENT);
}

static void note_use(void *argument, ci_node *node) {
    const survey *s = argument;
    if (node->is_port || node->owner->type->layout == CI_LAYOUT_WEIGHT)
        return;
    block *used = &s->blocks[node->owner->index];
    if (!used->bytes)
        used->first = s->step;
    used->bytes = ci_storage_bytes(node->owner);
    used->last = s->step;
}

static int largest_first(const void *a, const void *b) {
    const block *x = a, *y = b;
    if (x->bytes != y->bytes)
        return x->bytes > y->bytes ? -1 : 1;
    return x->place < y->place ? -1 : 1;
}

static void place(block *new, block **lowest, bool reuse) {
    size_t at = 0;
    for (const block *other = *lowest; other && *other->place < at + new->bytes; other = other->above)
        if ((!reuse || (other->first <= new->last &&new->first <= other->last)) && *other->place + other->bytes > at)
            at = *other->place + other->bytes;
    *new->place = at;
    while (*lowest && *(*lowest)->place < at)
        lowest = &(*lowest)->above;
    new->above = *lowest;
    *lowest = new;
}

/* Takes what the setup leaves for the runs out of the arena. */
static void keep_fixed(ci_plan *plan, block *blocks) {
    plan->kept_bytes = 0;
    for (int i = 0; i < plan->node_count; i++) {
        plan->kept_places[i] = CI_NOWHERE;
        if (blocks[i].first < plan->setup_count && blocks[i].last >= plan->setup_count) {
            plan->kept_places[i] = plan->kept_bytes;
            plan->kept_bytes += blocks[i].bytes;
            blocks[i].bytes = 0;
        }
    }
}

cinfer_status ci_pass_memory(ci_plan *plan) {
    const int steps = plan->setup_count + plan->step_count, count = plan->node_count + steps;
    const size_t guard = (size_t)ci_round_up((int64_t)plan->options->guard_bytes, ALIGNMENT);
    block *blocks = calloc((size_t)count, sizeof *blocks), *lowest = NULL;
    if (!blocks)
        return ci_no_memory();
    for (int i = 0; i < steps; i++) {
        ci_step *step = plan->setup[i];
        ci_step_visit(step, note_use, &(survey){blocks, i});
        int first = i;
        if (step->giver) {
            step->scratch_bytes = step->giver->moment_bytes;
            first -= step->position - step->giver->position;
        }
        const size_t scratch = (size_t)ci_round_up((int64_t)step->scratch_bytes, ALIGNMENT);
        blocks[plan->node_count + i] = (block){.bytes = scratch, .first = first, .last = i};
    }
    keep_fixed(plan, blocks);
    for (int i = 0; i < count; i++) {
        blocks[i].place = &plan->places[i];
        plan->places[i] = CI_NOWHERE;
    }
    qsort(blocks, (size_t)count, sizeof *blocks, largest_first);
    plan->arena_bytes = 0;
    for (block *next = blocks; next < blocks + count && next->bytes; next++) {
        next->bytes += guard;
        place(next, &lowest, !guard);
        if (*next->place + next->bytes > plan->arena_bytes)
            plan->arena_bytes = *next->place + next->bytes;
    }
    free(blocks);
    return CINFER_OK;
}
