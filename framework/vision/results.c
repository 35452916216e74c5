#include "vision/results.h"

#include <math.h>
#include <stdlib.h>

void cinfer_results_free(cinfer_results *results) {
    if (!results)
        return;
    for (int row = 0; row < results->rows_ahead; row++)
        ci_findings_free(&results->ahead[row]);
    ci_findings_free(&results->findings);
    free((void *)results->pointers);
    cinfer_model_free(results->model);
    ci_pool_free(&results->pool);
    free(results);
}

const cinfer_tensor *cinfer_results_output(const cinfer_results *results, int output) {
    return results && output >= 0 && output < results->output_count ? &results->tensors[output] : NULL;
}

const cinfer_tensor *cinfer_results_own_output(const cinfer_results *results, int output) {
    return cinfer_results_output(results, output) ? &results->own[output] : NULL;
}

cinfer_task cinfer_results_task(const cinfer_results *results, int output) {
    const bool known = cinfer_results_output(results, output) && results->outputs[output];
    return known ? results->outputs[output]->task : CINFER_TASK_NONE;
}

static cinfer_status check_row(const cinfer_results *results, int row) {
    if (!results)
        return ci_fail(CINFER_ERROR_ARGUMENT, "the results are null");
    if (row < 0 || row >= results->row_count)
        return ci_fail(CINFER_ERROR_ARGUMENT, "there is no row %d in a batch of %d", row, results->row_count);
    return CINFER_OK;
}

cinfer_status cinfer_results_size(const cinfer_results *results, int row, int *width, int *height) {
    CI_TRY(check_row(results, row));
    if (!width || !height)
        return ci_fail(CINFER_ERROR_ARGUMENT, "the width or the height is null");
    *height = results->placements[row].axes[0].source;
    *width = results->placements[row].axes[1].source;
    return CINFER_OK;
}

cinfer_status ci_row_of(const cinfer_results *results, int output, int row, ci_row *found) {
    CI_TRY(check_row(results, row));
    const cinfer_tensor *tensor = cinfer_results_output(results, output);
    if (!tensor)
        return ci_fail(CINFER_ERROR_ARGUMENT, "there is no output %d", output);
    if (tensor->rank < 1 || tensor->shape[0] != results->row_count)
        return ci_fail(CINFER_ERROR_FORMAT, "output %d needs a first axis of %d, with a row for each image", output,
                       results->row_count);
    int64_t count = 1;
    for (int axis = 1; axis < tensor->rank; axis++)
        count *= tensor->shape[axis];
    if (count > INT32_MAX / 2)
        return ci_fail(CINFER_ERROR_UNSUPPORTED, "output %d has more than 2^30 values for one image", output);
    const ci_sifted *sifted = results->sifted && !output ? &results->sifted[row] : NULL;
    const float *values = tensor->data ? (const float *)tensor->data + row * count : NULL;
    *found = (ci_row){.results = results,
                      .output = results->outputs[output],
                      .index = output,
                      .row = row,
                      .shape = tensor->shape + 1,
                      .rank = tensor->rank - 1,
                      .values = sifted ? sifted->words : values,
                      .sifted = sifted,
                      .count = count,
                      .placement = &results->placements[row]};
    return CINFER_OK;
}

cinfer_status ci_blame_output(const ci_row *row, cinfer_status status) {
    const cinfer_model *model = row->results->model;
    if (status != CINFER_OK && row->output)
        ci_error_prefix("%s: output \"%s\"", model->source, model->layers[row->output->layer].name);
    else if (status != CINFER_OK)
        ci_error_prefix("%s: output %d", model->source, row->index);
    return status;
}

/* ---------------------------------------------------------------- findings */

void ci_findings_free(ci_findings *findings) {
    free(findings->at);
    ci_pool_free(&findings->pool);
    *findings = (ci_findings){0};
}

cinfer_status ci_findings_add(ci_findings *findings, cinfer_finding finding) {
    if (findings->count == findings->room) {
        const int room = (int)ci_min(2 * (int64_t)findings->room + 16, INT32_MAX);
        cinfer_finding *grown = realloc(findings->at, (size_t)room * sizeof *grown);
        if (!grown)
            return ci_no_memory();
        findings->at = grown;
        findings->room = room;
    }
    findings->at[findings->count++] = finding;
    return CINFER_OK;
}

static int better_first(const void *left, const void *right) {
    const cinfer_finding *a = left, *b = right;
    if (a->score != b->score)
        return a->score > b->score ? -1 : 1;
    return (a->index > b->index) - (a->index < b->index);
}

void ci_findings_sort(ci_findings *findings) {
    if (findings->count > 1)
        qsort(findings->at, (size_t)findings->count, sizeof *findings->at, better_first);
}

cinfer_status ci_score(ci_scores kind, const float *values, int64_t step, int64_t count, double *scores) {
    float most = -INFINITY;
    for (int64_t i = 0; i < count; i++)
        most = values[i * step] > most ? values[i * step] : most;
    double total = 0;
    for (int64_t i = 0; i < count; i++) {
        const double value = values[i * step];
        if (kind == CI_SCORES_SOFTMAX)
            scores[i] = exp(value - most);
        else
            scores[i] = kind == CI_SCORES_SIGMOID ? 1 / (1 + exp(-value)) : value;
        total += fabs(scores[i]);
    }
    if (isnan(total))
        return ci_fail(CINFER_ERROR_OVERFLOW, "its values are not finite");
    for (int64_t i = 0; kind == CI_SCORES_SOFTMAX && i < count; i++)
        scores[i] /= total;
    return CINFER_OK;
}

cinfer_status ci_check_labels(const ci_row *row, int64_t classes) {
    if (!row->output->label_count || row->output->label_count == classes)
        return CINFER_OK;
    return ci_fail(CINFER_ERROR_FORMAT, "it has %lld classes, but %d labels", (long long)classes,
                   row->output->label_count);
}

cinfer_status ci_find(const ci_row *row, int limit, ci_findings *findings) {
    const ci_output *output = row->output;
    if (!output || output->task == CINFER_TASK_NONE)
        return ci_fail(CINFER_ERROR_ARGUMENT, "output %d has no \"task\"", row->index);
    if (output->task == CINFER_TASK_IMAGE)
        return ci_fail(CINFER_ERROR_ARGUMENT, "output %d is a picture, and has no findings", row->index);
    CI_TRY(ci_blame_output(row, output->task == CINFER_TASK_CLASSIFY ? ci_classify(row, limit, findings)
                                : output->task == CINFER_TASK_DETECT ? ci_detect(row, limit, findings)
                                                                     : ci_segment(row, findings)));
    if (limit && findings->count > limit)
        findings->count = limit;
    /* A one-channel mask has two classes, and may name only the second. */
    const int unnamed = output->task == CINFER_TASK_SEGMENT && output->label_count == 1 ? 1 : 0;
    for (int i = 0; i < findings->count; i++) {
        const int label = findings->at[i].index - unnamed;
        findings->at[i].label = label >= 0 && label < output->label_count ? output->labels[label] : NULL;
    }
    return CINFER_OK;
}

static int limit_ahead(const cinfer_results *results) {
    enum { USUAL_CLASSES = 5 };
    return cinfer_results_task(results, 0) == CINFER_TASK_CLASSIFY ? USUAL_CLASSES : 0;
}

void ci_results_find_ahead(cinfer_results *results) {
    results->ahead = ci_pool_alloc(&results->pool, (size_t)results->row_count, sizeof *results->ahead);
    for (ci_row row; results->ahead && results->rows_ahead < results->row_count; results->rows_ahead++) {
        ci_findings *list = &results->ahead[results->rows_ahead];
        if (ci_row_of(results, 0, results->rows_ahead, &row) != CINFER_OK ||
            ci_find(&row, limit_ahead(results), list) != CINFER_OK) {
            ci_findings_free(list);
            return;
        }
    }
}

static bool was_found_ahead(const cinfer_results *results, int output, int row, int limit) {
    const int most = limit_ahead(results);
    return !output && row < results->rows_ahead && (!most || (limit && limit <= most));
}

cinfer_status cinfer_results_find(cinfer_results *results, int output, int row, int limit,
                                  const cinfer_finding *const **findings, int *count) {
    if (!findings || !count || limit < 0)
        return ci_fail(CINFER_ERROR_ARGUMENT, "the findings or the count is null, or the limit is negative");
    *findings = NULL;
    *count = 0;
    ci_row found;
    CI_TRY(ci_row_of(results, output, row, &found));
    ci_findings *list = &results->findings;
    ci_findings_free(list);
    if (was_found_ahead(results, output, row, limit))
        list = &results->ahead[row];
    else
        CI_TRY(ci_find(&found, limit, list));
    const int length = limit && list->count > limit ? limit : list->count;

    free((void *)results->pointers);
    results->pointers = (const cinfer_finding **)calloc((size_t)length + 1, sizeof(const cinfer_finding *));
    if (!results->pointers)
        return ci_no_memory();
    for (int i = 0; i < length; i++)
        results->pointers[i] = &list->at[i];
    *findings = results->pointers;
    *count = length;
    return CINFER_OK;
}
