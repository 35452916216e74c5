/* A detector's hits as findings in the image's pixels, with their masks, keypoints and angles. */
#include "vision/detector.h"
#include "vision/mask.h"

#include <stdlib.h>

typedef struct {
    const ci_row *row;
    const ci_detector *detector;
    ci_findings *findings;

    /* For masks. */
    ci_pool pool;
    const ci_blend *blends[2];
    float *logits; /* one object's, for each cell of the prototypes */
    float *column; /* those, blended across for one column of pixels */
    ci_runs runs;
} describer;

/* ---------------------------------------------------------------- places */

static double scale_of(const ci_fit *fit) { return (double)fit->source / fit->resized; }

static double in_image(const ci_fit *fit, double at) { return (at + fit->offset) * fit->source / fit->resized; }

static float clipped(const ci_fit *fit, double at) { return (float)fmin(fmax(at, 0), fit->source); }

static void place_box(const ci_placement *placement, const ci_hit *hit, float box[4]) {
    for (int i = 0; i < 4; i++) {
        const ci_fit *fit = &placement->axes[1 - i % 2];
        box[i] = clipped(fit, in_image(fit, hit->box[i]));
    }
}

/* A recipe that stretches the image turns the box's sides, but rounding to whole pixels is no reason to. */
static cinfer_status place_oriented(const describer *d, const float given[5], cinfer_finding *finding) {
    const ci_fit *y = &d->row->placement->axes[0], *x = &d->row->placement->axes[1];
    const double sx = scale_of(x), sy = scale_of(y), c = cos(given[4]), s = sin(given[4]);
    const bool stretched = fabs(sx / sy - 1) > 1.0 / x->resized + 1.0 / y->resized;
    const double width = given[2] * (stretched ? hypot(c * sx, s * sy) : sx);
    const double height = given[3] * (stretched ? hypot(s * sx, c * sy) : sy);
    const double angle = given[4] + (stretched ? atan2(s * c * (sy - sx), c * c * sx + s * s * sy) : 0);
    float *xywhr = ci_pool_alloc(&d->findings->pool, 5, sizeof *xywhr);
    if (!xywhr)
        return ci_no_memory();
    xywhr[0] = (float)in_image(x, given[0]), xywhr[1] = (float)in_image(y, given[1]);
    xywhr[2] = (float)width, xywhr[3] = (float)height, xywhr[4] = (float)angle;
    finding->xywhr = xywhr;

    const double reach[2] = {fabs(width * cos(angle)) + fabs(height * sin(angle)),
                             fabs(width * sin(angle)) + fabs(height * cos(angle))};
    for (int i = 0; i < 4; i++)
        finding->box[i] = clipped(i % 2 ? y : x, xywhr[i % 2] + (i < 2 ? -0.5 : 0.5) * reach[i % 2]);
    return CINFER_OK;
}

static cinfer_status place_keypoints(const describer *d, int candidate, cinfer_finding *finding) {
    const ci_detector *detector = d->detector;
    float *point = ci_pool_alloc(&d->findings->pool, (size_t)detector->rules.keypoints, 3 * sizeof *point);
    if (!point)
        return ci_no_memory();
    finding->keypoints = point;
    finding->keypoint_count = detector->rules.keypoints;
    for (int k = 0, at = detector->prototypes.channels; k < finding->keypoint_count; k++, point += 3) {
        for (int i = 0; i < 2; i++) {
            const ci_fit *fit = &d->row->placement->axes[1 - i];
            point[i] = clipped(fit, in_image(fit, ci_field_at(&detector->extras, candidate, at++) * detector->unit[i]));
        }
        point[2] = detector->rules.keypoint_scores ? ci_field_at(&detector->extras, candidate, at++) : 1;
    }
    return CINFER_OK;
}

/* ---------------------------------------------------------------- masks */

static ci_cutout cutout_of(const float box[4]) {
    return (ci_cutout){{(int)ceilf(box[1]), (int)ceilf(fmaxf(box[1], box[3]))},
                       {(int)ceilf(box[0]), (int)ceilf(fmaxf(box[0], box[2]))}};
}

ci_cutout ci_cutout_of(const ci_placement *placement, const ci_hit *hit) {
    float box[4];
    place_box(placement, hit, box);
    return cutout_of(box);
}

/* The cells that those pixels read. */
static ci_span cells_of(const ci_blend *blends, ci_span pixels) {
    ci_span cells = {INT32_MAX, 0};
    for (const ci_blend *blend = blends + pixels.first; blend < blends + pixels.end; blend++)
        if (blend->count)
            cells = (ci_span){(int)ci_min(cells.first, blend->cells[0]),
                              (int)ci_max(cells.end, blend->cells[blend->count - 1] + 1)};
    return cells;
}

static void mix_prototypes(const describer *d, int candidate, ci_span rows, ci_span columns) {
    const ci_grid *prototypes = &d->detector->prototypes;
    for (int y = rows.first; y < rows.end; y++) {
        float *line = d->logits + y * prototypes->step[0];
        for (int x = columns.first; x < columns.end; x++)
            line[x] = 0;
        for (int k = 0; k < prototypes->channels; k++) {
            const float coefficient = ci_field_at(&d->detector->extras, candidate, k);
            const float *values = prototypes->values + k * prototypes->channel_step + y * prototypes->step[0];
            for (int x = columns.first; x < columns.end; x++)
                line[x] += coefficient * values[x];
        }
    }
}

/* The pixels of the cutout where the mixed prototypes, once enlarged, are above 0. */
static cinfer_status trace_mask(describer *d, int candidate, ci_cutout cutout) {
    const ci_span rows = cutout.rows, columns = cutout.columns;
    const ci_span cell_rows = cells_of(d->blends[0], rows);
    mix_prototypes(d, candidate, cell_rows, cells_of(d->blends[1], columns));
    ci_grid logits = d->detector->prototypes;
    logits.values = d->logits;
    for (int x = columns.first; x < columns.end; x++) {
        const int64_t column = (int64_t)x * d->row->placement->axes[0].source;
        for (int y = cell_rows.first; y < cell_rows.end; y++)
            d->column[y] = ci_blend_across(&logits, 0, y, &d->blends[1][x]);
        for (int y = rows.first, since = y; y <= rows.end; y++) {
            if (y < rows.end && ci_blended(&d->blends[0][y], d->column, 1) > 0)
                continue;
            if (y > since)
                CI_TRY(ci_runs_add(&d->runs, column + since, column + y));
            since = y + 1;
        }
    }
    return CINFER_OK;
}

/* Those that a GPU has traced, or NULL. */
static const ci_sifted *sifted_masks(const ci_row *row) { return row->sifted ? row->sifted->masks : NULL; }

/* It stays NULL if it has no pixels. */
static cinfer_status make_mask(describer *d, int candidate, cinfer_finding *finding) {
    const ci_sifted *masks = sifted_masks(d->row);
    if (!masks)
        CI_TRY(trace_mask(d, candidate, cutout_of(finding->box)));
    for (int i = 0; masks && i < masks[candidate].count; i += 2) {
        const int32_t *edges = masks[candidate].words;
        CI_TRY(ci_runs_add(&d->runs, edges[i], edges[i + 1]));
    }
    finding->pixels = d->runs.pixels;
    return finding->pixels ? ci_runs_finish(&d->runs, d->row->placement, &d->findings->pool, &finding->mask)
                           : CINFER_OK;
}

static cinfer_status prepare_masks(describer *d) {
    const ci_grid *prototypes = &d->detector->prototypes;
    const ci_placement *placement = d->row->placement;
    bool finite = true;
    for (int64_t i = 0; i < prototypes->channels * prototypes->channel_step; i++)
        finite &= isfinite(prototypes->values[i]) != 0;
    if (!finite)
        return ci_fail(CINFER_ERROR_OVERFLOW, "the prototypes of its masks are not finite");
    d->logits = ci_pool_alloc(&d->pool, (size_t)prototypes->channel_step, sizeof *d->logits);
    d->column = ci_pool_alloc(&d->pool, (size_t)prototypes->size[0], sizeof *d->column);
    if (!d->logits || !d->column)
        return ci_no_memory();
    return ci_blends_of(placement, prototypes, CI_ENLARGE_IN_STEPS,
                        (int[]){placement->axes[0].source, placement->axes[1].source}, &d->pool, d->blends);
}

/* ---------------------------------------------------------------- findings */

/* An object whose mask is empty is none. */
static cinfer_status describe(describer *d, const ci_hit *hit) {
    const ci_decoding *rules = &d->detector->rules;
    for (int i = 0; i < d->detector->extra_count; i++)
        if (!isfinite(ci_field_at(&d->detector->extras, hit->candidate, i)))
            return ci_fail(CINFER_ERROR_OVERFLOW, "its masks or keypoints are not finite");
    cinfer_finding finding = {hit->index, .score = hit->score};
    place_box(d->row->placement, hit, finding.box);
    if (rules->angle)
        CI_TRY(place_oriented(d, hit->box, &finding));
    if (rules->keypoints)
        CI_TRY(place_keypoints(d, hit->candidate, &finding));
    if (rules->masks)
        CI_TRY(make_mask(d, hit->candidate, &finding));
    return rules->masks && !finding.mask ? CINFER_OK : ci_findings_add(d->findings, finding);
}

cinfer_status ci_describe_hits(const ci_row *row, const ci_detector *detector, const ci_hit *hits, int count, int limit,
                               ci_findings *findings) {
    describer d = {row, detector, findings};
    cinfer_status status = count && detector->rules.masks && !sifted_masks(row) ? prepare_masks(&d) : CINFER_OK;
    for (int i = 0; status == CINFER_OK && i < count && (!limit || findings->count < limit); i++)
        status = describe(&d, &hits[i]);
    free(d.runs.at);
    ci_pool_free(&d.pool);
    return status;
}
