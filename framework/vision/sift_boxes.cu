// A detector's threshold and suppression. The host suppresses again among what it gets, which changes nothing so long
// as every box that stays is there. So wherever its arithmetic might decide otherwise, it gets all of the candidates.
#include "vision/sift.cuh"

namespace {

// The two devices' exponentials may differ in their last bits, which are far below this.
constexpr double DOUBT = 1e-12;

CI_DEVICE ci_field in_this_image(const ci_boxes_params &p, ci_field field) {
    field.first += blockIdx.y * p.row_values;
    return field;
}

__global__ void __launch_bounds__(MARKERS) mark_candidates(const __grid_constant__ ci_boxes_params p) {
    wait_for_inputs();
    ci_sieve sieve = p.detector.sieve;
    sieve.field = in_this_image(p, sieve.field);
    const int candidate = this_item();
    const uint32_t bits = __ballot_sync(~0u, candidate < p.detector.candidates && ci_may_pass(&sieve, candidate));
    if (candidate % 32 == 0 && candidate < p.detector.candidates)
        marks_of(p.out)[candidate / 32] = bits;
}

// ---------------------------------------------------------------- scores

CI_DEVICE bool has_logits(const ci_boxes_params &p) { return p.detector.rules.scores == CI_SCORES_SIGMOID; }

CI_DEVICE bool is_close(const ci_boxes_params &p, double a, double b) { return has_logits(p) && fabs(a - b) < DOUBT; }

CI_DEVICE bool is_valid(const ci_boxes_params &p, float value) {
    return has_logits(p) ? value == value : value >= 0 && value <= 1;
}

CI_DEVICE float objectness_of(const ci_boxes_params &p, int candidate) {
    const ci_field field = in_this_image(p, p.detector.objectness);
    return p.detector.objectness.first ? ci_field_at(&field, candidate, 0) : has_logits(p) ? INFINITY : 1;
}

CI_DEVICE double score_of(const ci_boxes_params &p, float value, float objectness) {
    const auto sigmoid = [](double logit) { return 1 / (1 + exp(-logit)); };
    return has_logits(p) ? sigmoid(value) * sigmoid(objectness) : (double)value * objectness;
}

// The candidate's best class, with an `index` of -1 if that doesn't pass the threshold.
CI_DEVICE ci_hit hit_of(const ci_boxes_params &p, int candidate, bool &doubt) {
    const ci_detector &d = p.detector;
    const ci_field scores = in_this_image(p, d.scores), box = in_this_image(p, d.box);
    const float objectness = objectness_of(p, candidate);
    float best = -INFINITY, second = -INFINITY; // the next lower value
    ci_hit hit = {0, 0, candidate};
#pragma unroll 8
    for (int c = 0; c < d.classes; c++) {
        const float value = ci_field_at(&scores, candidate, c);
        doubt |= !is_valid(p, value);
        if (value > best)
            second = best, best = value, hit.index = c;
        else if (value < best)
            second = fmaxf(second, value);
    }
    hit.score = score_of(p, best, objectness);
    doubt |= !is_valid(p, objectness) || is_close(p, hit.score, d.rules.threshold);
    if (hit.score > d.rules.threshold)
        doubt |= !ci_read_box(&d, &box, &hit) || is_close(p, hit.score, score_of(p, second, objectness));
    else
        hit.index = -1;
    return hit;
}

// Scores that are made of the same values are equal on both devices.
CI_DEVICE bool are_made_alike(const ci_boxes_params &p, const ci_hit &a, const ci_hit &b) {
    const ci_field scores = in_this_image(p, p.detector.scores);
    return ci_field_at(&scores, a.candidate, a.index) == ci_field_at(&scores, b.candidate, b.index) &&
           objectness_of(p, a.candidate) == objectness_of(p, b.candidate);
}

// ---------------------------------------------------------------- suppression

// A thread has one of the `count` items. Leaves those that stay in their order, and gives how many they are.
CI_DEVICE int suppress(const ci_boxes_params &p, int32_t *items, int count) {
    __shared__ ci_hit hits[COLLECTORS];
    __shared__ int16_t by_rank[COLLECTORS];
    __shared__ bool hidden[COLLECTORS];
    __shared__ int most_reach; // a float's bits
    const int own = threadIdx.x;

    // Score.
    bool doubt = false;
    const ci_hit hit = own < count ? hit_of(p, items[own], doubt) : ci_hit{0, -1};
    const bool passes = hit.index >= 0;
    hits[own] = hit, hidden[own] = false;
    if (!own)
        most_reach = 0;
    const int passing = __syncthreads_count(passes);

    // Rank.
    int rank = 0;
    for (int other = 0; passes && other < count; other++) {
        if (hits[other].index < 0 || other == own)
            continue;
        rank += ci_is_better(&hits[other], &hit);
        doubt |= is_close(p, hits[other].score, hit.score) && !are_made_alike(p, hits[other], hit);
    }
    const int reach = __float_as_int(ci_reach_of(&hit));
    if (passes)
        by_rank[rank] = (int16_t)own, atomicMax(&most_reach, reach);
    if (__syncthreads_or(doubt))
        return count;

    // Each box that stays hides worse ones, all at once.
    int next = 0;
    for (int kept = 0; next < passing && kept < p.detector.rules.max_boxes; next++) {
        if (hidden[by_rank[next]])
            continue;
        const ci_hit &better = hits[by_rank[next]];
        if (passes && rank > next && better.index == hit.index &&
            ci_upright_overlap(better.box, hit.box) > p.detector.rules.iou)
            hidden[own] = true;
        kept++;
        __syncthreads();
    }

    // The host judges the boxes' units by the one that reaches furthest, hidden or not.
    const bool stays = passes && ((rank < next && !hidden[own]) || reach == most_reach);
    const Share share = share_of(stays);
    if (stays)
        items[share.before] = hit.candidate;
    __syncthreads();
    return share.total;
}

__global__ void __launch_bounds__(COLLECTORS, 1) collect_boxes(const __grid_constant__ ci_boxes_params p) {
    wait_for_inputs();
    int32_t *items = items_of(p.out);
    int count = list_marks(p.out, p.out.mark_words, p.value_count);
    if (count < 0)
        return;
    if (p.suppresses && count > 1 && count <= COLLECTORS)
        count = suppress(p, items, count);
    const ci_field values = in_this_image(p, p.detector.box);
    int32_t *list = open_list(p.out, count * p.value_count);
    for (int i = threadIdx.x; i < count * p.value_count; i += COLLECTORS)
        list[i] = __float_as_int(ci_field_at(&values, items[i / p.value_count], i % p.value_count));
}

} // namespace

cinfer_status ci_boxes_launch(ci_context *context, const ci_boxes_params *params) {
    return mark_and_collect(context, mark_candidates, params->detector.candidates, collect_boxes, *params);
}
