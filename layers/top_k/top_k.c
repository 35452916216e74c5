/* top_k and argmax give indices. A gather_elements layer then gives the values. */
#include "top_k/top_k.h"

#include "core/threads.h"

typedef struct {
    int axis, k;
    bool smallest, keep_dims;
} choice;

#define AXIS_ATTR                                                                                                      \
    { "axis", CI_ATTR_INT, offsetof(choice, axis), "-1", -CI_MAX_RANK, CI_MAX_RANK - 1, "The axis to search." }
#define SMALLEST_ATTR                                                                                                  \
    { "smallest", CI_ATTR_BOOL, offsetof(choice, smallest), "false", 0, 0, "Smaller elements are the better ones." }

static const ci_attr top_k_attrs[] = {{"k", CI_ATTR_INT, offsetof(choice, k), NULL, 1, INT_MAX,
                                       "How many to take. The axis's size sorts it.", .formulas = true},
                                      AXIS_ATTR,
                                      SMALLEST_ATTR,
                                      {0}};
static const ci_attr argmax_attrs[] = {
    AXIS_ATTR,
    SMALLEST_ATTR,
    {"keep_dims", CI_ATTR_BOOL, offsetof(choice, keep_dims), "false", 0, 0, "The axis stays, with a size of 1."},
    {0}};

/* Only top_k has a k. */
static bool drops_axis(const choice *c) { return !c->k && !c->keep_dims; }

static cinfer_status shape(ci_node *node) {
    const choice *c = node->attrs;
    CI_TRY(ci_need_axis(node, c->axis));
    const int axis = ci_axis_of(node, c->axis);
    ci_shape *out = &node->tensor.shape;
    *out = ci_input_of(node, 0)->shape;
    if (out->dims[axis] < c->k || out->dims[axis] > CI_MAX_SIDE)
        return ci_bad_shape("its input is %s, but axis %d must have from %d to %d elements", ci_shape_text(out).text,
                            axis, c->k ? c->k : 1, CI_MAX_SIDE);
    out->dims[axis] = c->k ? c->k : 1;
    if (drops_axis(c)) {
        memmove(out->dims + axis, out->dims + axis + 1, (size_t)(--out->rank - axis) * sizeof *out->dims);
        out->dims[out->rank] = 0;
    }
    return CINFER_OK;
}

static ci_dtype dtype(const ci_node *node, int input) {
    return input == CI_RESULT ? CI_I64 : ci_type_as_given(node, 0);
}

static ci_ranking ranking_of(const ci_node *node) {
    const choice *c = node->attrs;
    const ci_tensor *in = ci_input_of(node, 0);
    const int axis = ci_axis_of(node, c->axis);
    ci_tensor out = node->tensor;
    out.shape = in->shape;
    for (int i = axis; drops_axis(c) && i + 1 < out.shape.rank; i++)
        out.strides[i + 1] = node->tensor.strides[i];
    return (ci_ranking){ci_walk_of((const ci_tensor *[CI_MAX_WALKED]){&out, in}, ~(1u << axis)),
                        out.data,
                        ci_elements_of(in),
                        out.strides[axis],
                        in->strides[axis],
                        (int)in->shape.dims[axis],
                        c->k ? c->k : 1,
                        c->smallest,
                        c->smallest && !c->k ? INT32_MIN : INT32_MAX};
}

/* In a heap with the worst on top, puts a candidate at the top or below it. */
static void sift_down(ci_candidate *heap, int count, int top, ci_candidate candidate) {
    for (int child; (child = 2 * top + 1) < count; top = child) {
        child += child + 1 < count && ci_beats(heap[child], heap[child + 1]);
        if (ci_beats(heap[child], candidate))
            break;
        heap[top] = heap[child];
    }
    heap[top] = candidate;
}

static void rank_line(const ci_ranking *job, int64_t to, int64_t from, ci_candidate *heap) {
    const int k = job->k;
    for (int i = k - 1; i >= 0; i--)
        sift_down(heap, k, i, ci_candidate_at(job, from, i));
    for (int i = k; i < job->size; i++) {
        const ci_candidate candidate = ci_candidate_at(job, from, i);
        if (ci_beats(candidate, heap[0]))
            sift_down(heap, k, 0, candidate);
    }
    for (int i = k - 1; i >= 0; i--) {
        job->output[to + i * job->output_stride] = heap[0].index;
        sift_down(heap, i, 0, heap[i]);
    }
}

typedef struct {
    const ci_ranking *job;
    ci_candidate *heaps;
    int64_t share; /* lines in a task */
} shared_job;

/* Threads keep their heaps a cache line apart. */
static int64_t heap_room(const ci_ranking *job) { return job->k + 8; }

static void rank_share(void *argument, int64_t item, int thread) {
    const shared_job *s = argument;
    const ci_walk *lines = &s->job->lines;
    const int64_t end = ci_min((item + 1) * s->share, lines->count);
    for (int64_t line = item * s->share; line < end;) {
        const ci_run run = ci_walk_run(lines, line, end - line);
        for (int64_t i = 0; i < run.count; i++, line++)
            rank_line(s->job, run.offsets[0] + i * lines->strides[0][0], run.offsets[1] + i * lines->strides[0][1],
                      s->heaps + thread * heap_room(s->job));
    }
}

static cinfer_status ci_rank_on_cpu(ci_step *step, const ci_ranking *job) {
    shared_job s = {job, step->scratch, ci_ceil_div(16384, job->size)};
    ci_parallel(step->context->threads, ci_ceil_div(job->lines.count, s.share), rank_share, &s);
    return CINFER_OK;
}

static void propose(ci_step *step) {
    const ci_ranking job = ranking_of(step->node);
    int64_t candidates = ci_threads_count(step->context->threads) * heap_room(&job);
    if (step->impl->backend != CI_CPU) /* two rounds' worth */
        candidates = job.size > CI_SORTED_CHUNK && job.k <= CI_MOST_KEPT
                         ? 2 * job.lines.count * ci_ceil_div(job.size, CI_SORTED_CHUNK) * job.k
                         : 0;
    step->scratch_bytes = (size_t)candidates * sizeof(ci_candidate);
    ci_offer(step, ci_roofline(step, job.k > 1 ? 0.02 : 0.3, 1));
}

static cinfer_status run(ci_step *step) {
    const ci_ranking job = ranking_of(step->node);
    return CI_ON_DEVICE(ci_rank, step, &job);
}

static const ci_impl *const impls[] = {CI_CPU_AND_CUDA("top_k", .propose = propose, .run = run) NULL};

const ci_layer_type ci_top_k_type = {
    .name = "top_k",
    .help = "The int64 indices of the `k` largest elements along an axis, the best first. Of equal ones the earlier "
            "comes first, and a NaN is the largest. `gather_elements` gives their values.",
    .min_inputs = 1,
    .max_inputs = 1,
    .attrs = top_k_attrs,
    .attrs_size = sizeof(choice),
    .shape = shape,
    .dtype = dtype,
    .layout = CI_LAYOUT_FRESH,
    .impls = impls,
};

const ci_layer_type ci_argmax_type = {
    .name = "argmax",
    .help = "The int64 index of the first largest element along an axis, or of the first NaN.",
    .min_inputs = 1,
    .max_inputs = 1,
    .attrs = argmax_attrs,
    .attrs_size = sizeof(choice),
    .shape = shape,
    .dtype = dtype,
    .layout = CI_LAYOUT_FRESH,
    .impls = impls,
};
