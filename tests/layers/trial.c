/* One run of a plan, watched for stray writes. The ports and the arena share one block, with gaps between them. */
#include "harness.h"

#include "common/walk.h"
#include "device/gpu.h"
#include "runtime/net.h"

#include <stdlib.h>
#include <string.h>

/* NaN in both types, and then a huge number, which shows where a maximum or a comparison would drop a NaN. */
static const int poisons[] = {0xff, 0x7b};

typedef struct {
    const layer_case *c;
    ci_plan *plan;
    char *memory;         /* on the device */
    char *before, *after; /* host copies of it */
    size_t bytes;
} trial;

static size_t port_bytes(const ci_node *port) {
    return (size_t)ci_tensor_span(&port->tensor) * ci_dtype_size(port->tensor.dtype);
}

static ci_node *port_of(const ci_plan *plan, int i) {
    return i < plan->input_count ? plan->inputs[i] : plan->outputs[i - plan->input_count];
}

/* Points the ports into `memory`, if there is any yet, and gives the arena's offset. */
static size_t place_ports(const trial *t) {
    const bool unaligned = list_has(ci_json_get(t->c->json, "ports"), "unaligned");
    const size_t guard = t->plan->options->guard_bytes;
    size_t at = guard;
    for (int i = 0; i < t->plan->input_count + t->plan->output_count; i++) {
        ci_tensor *tensor = &port_of(t->plan, i)->tensor;
        tensor->data = t->memory ? t->memory + at + (unaligned ? ci_dtype_size(tensor->dtype) : 0) : NULL;
        at += (size_t)ci_round_up((int64_t)port_bytes(port_of(t->plan, i)), 256) + guard;
    }
    return at;
}

static char *in_copy(const trial *t, char *copy, const void *address) {
    return copy + ((const char *)address - t->memory);
}

/* Moves a tensor's values between a host copy of the block and a row-major array. */
static void transfer(const trial *t, const ci_tensor *tensor, float *values, bool to_block) {
    ci_tensor rows = {CI_F32, tensor->shape};
    ci_tensor_pack(&rows, ci_order_row_major(rows.shape.rank), 1);
    const ci_walk walk = ci_walk_of((const ci_tensor *[CI_MAX_WALKED]){&rows, tensor}, CI_ALL_AXES);
    const int64_t stride = walk.strides[0][1];
    for (int64_t position = 0; position < walk.count;) {
        const ci_run run = ci_walk_run(&walk, position, stride == 1 ? walk.count : 1);
        const void *address = ci_element_at(tensor, run.offsets[1]);
        if (to_block)
            ci_from_floats(in_copy(t, t->before, address), tensor->dtype, values + position, run.count);
        else
            ci_to_floats(values + position, in_copy(t, t->after, address), tensor->dtype, run.count);
        position += run.count;
    }
}

static cinfer_status write_inputs(const trial *t) {
    for (int i = 0; i < t->plan->input_count; i++) {
        const ci_tensor *tensor = &t->plan->inputs[i]->tensor;
        const int64_t count = ci_shape_count(&tensor->shape);
        float *values = malloc((size_t)count * sizeof *values);
        if (!values)
            return ci_no_memory();
        invent_input(t->c, i, count, values);
        transfer(t, tensor, values, true);
        free(values);
    }
    return CINFER_OK;
}

/* A product on a GPU may fill the padding of its channels. */
static ci_tensor writable_part(const ci_step *step, const ci_node *node) {
    ci_tensor part = node->tensor;
    if (step->context->device.index >= 0 && step->node->type->flops && step->node->weights[0] && !node->is_port) {
        int64_t *channels = &part.shape.dims[ci_order_of(&part).axes[part.shape.rank - 1]];
        *channels = ci_round_up(*channels, ci_dtype_lanes(part.dtype));
    }
    return part;
}

static void undo_tensor(const trial *t, ci_tensor part, int poison) {
    const ci_tensor *tensor = &part;
    const ci_walk walk = ci_walk_of((const ci_tensor *[CI_MAX_WALKED]){tensor}, CI_ALL_AXES);
    for (int64_t position = 0; position < walk.count;) {
        const ci_run run = ci_walk_run(&walk, position, walk.strides[0][0] == 1 ? walk.count : 1);
        memset(in_copy(t, t->after, ci_element_at(tensor, run.offsets[0])), poison,
               (size_t)run.count * ci_dtype_size(tensor->dtype));
        position += run.count;
    }
}

static cinfer_status blame_write(const trial *t, const char *address) {
    const ci_node *nearest = NULL;
    for (int i = 0; i < t->plan->node_count; i++) {
        const ci_node *node = t->plan->nodes[i];
        const char *start = node->tensor.data;
        if (start >= t->memory && start <= address && (!nearest || start > (const char *)nearest->tensor.data))
            nearest = node;
    }
    if (!nearest)
        return test_fail("it wrote before the first tensor");
    return test_fail("it wrote outside its outputs and scratch, %td bytes from the start of %s \"%s\" %s",
                     address - (const char *)nearest->tensor.data, nearest->type->name, nearest->layer->name,
                     ci_shape_text(&nearest->tensor.shape).text);
}

/* With all that the steps may write undone, the block must be as it was. */
static cinfer_status check_writes(const trial *t, int poison) {
    for (int i = 0; i < t->plan->step_count; i++) {
        const ci_step *step = t->plan->steps[i];
        if (step->scratch)
            memset(in_copy(t, t->after, step->scratch), poison, step->scratch_bytes);
        for (int j = 0; j < step->node_count; j++)
            if (!step->nodes[j]->is_view && ci_step_writes(step, step->nodes[j]))
                undo_tensor(t, writable_part(step, step->nodes[j]), poison);
    }
    if (!memcmp(t->before, t->after, t->bytes))
        return CINFER_OK;
    size_t at = 0;
    while (t->before[at] == t->after[at])
        at++;
    return blame_write(t, t->memory + at);
}

static cinfer_status copy_block(const trial *t, void *to, const void *from) {
    const ci_context *context = t->plan->context;
    if (context->device.index < 0) {
        memcpy(to, from, t->bytes);
        return CINFER_OK;
    }
    CI_TRY(ci_gpu_copy(to, from, t->bytes, context->stream));
    return ci_gpu_wait(context->stream);
}

static cinfer_status run_amid(const trial *t, int poison, ci_pool *pool, float **outputs) {
    memset(t->before, poison, t->bytes);
    CI_TRY(write_inputs(t));
    CI_TRY(copy_block(t, t->memory, t->before));
    CI_TRY(ci_plan_run(t->plan));
    CI_TRY(copy_block(t, t->after, t->memory));
    for (int i = 0; i < t->plan->output_count; i++) {
        const ci_tensor *tensor = &t->plan->outputs[i]->tensor;
        if (!(outputs[i] = ci_pool_alloc(pool, (size_t)ci_shape_count(&tensor->shape), sizeof(float))))
            return ci_no_memory();
        transfer(t, tensor, outputs[i], false);
    }
    return check_writes(t, poison);
}

static cinfer_status run_again(const trial *t, results *got) {
    float *again[MAX_PORTS] = {0};
    CI_TRY(run_amid(t, poisons[1], &got->pool, again));
    for (int i = 0; i < MAX_PORTS && again[i]; i++)
        for (int64_t at = 0; at < ci_shape_count(&t->plan->outputs[i]->tensor.shape); at++)
            if (memcmp((char *)&got->values[i][at], (char *)&again[i][at], sizeof(float)) != 0)
                return test_fail("element %" PRId64 " of output %d was %g, but %g in a second run amid other poison",
                                 at, i, got->values[i][at], again[i][at]);
    return CINFER_OK;
}

cinfer_status run_trial(const layer_case *c, ci_plan *plan, bool twice, results *got) {
    trial t = {c, plan};
    const size_t arena_at = place_ports(&t);
    t.bytes = arena_at + plan->arena_bytes;
    t.before = ci_pool_alloc(&got->pool, t.bytes, 1);
    t.after = ci_pool_alloc(&got->pool, t.bytes, 1);
    if (!t.before || !t.after)
        return ci_no_memory();
    ci_buffer block = {0};
    CI_TRY(ci_buffer_reserve(&plan->context->device, &block, t.bytes));
    t.memory = block.data;
    place_ports(&t);
    cinfer_status status = ci_plan_prepare(plan, t.memory + arena_at);
    if (!status)
        status = run_amid(&t, poisons[0], &got->pool, got->values);
    if (!status && twice)
        status = run_again(&t, got);
    ci_buffer_free(&plan->context->device, &block);
    return status;
}
