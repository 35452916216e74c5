/* The top classes. They are ranked by their raw values, which still differ where scores have rounded to 0 or 1. */
#include "vision/results.h"

#include <stdlib.h>

/* Whenever the list reaches twice the limit, its worse half goes, and later values must beat the rest. */
static cinfer_status rank(const ci_row *row, int limit, ci_findings *findings) {
    bool full = false;
    for (int i = 0; i < row->count; i++) {
        if (full && row->values[i] <= findings->at[limit - 1].score)
            continue;
        CI_TRY(ci_findings_add(findings, (cinfer_finding){.index = i, .score = row->values[i]}));
        if (findings->count == 2 * (int64_t)limit) {
            ci_findings_sort(findings);
            findings->count = limit;
            full = true;
        }
    }
    ci_findings_sort(findings);
    return CINFER_OK;
}

cinfer_status ci_classify(const ci_row *row, int limit, ci_findings *findings) {
    CI_TRY(ci_check_labels(row, row->count));
    const ci_scores given = row->output->decoding->scores,
                    kind = given == CI_SCORES_DEFAULT ? CI_SCORES_SOFTMAX : given;
    if (kind == CI_SCORES_SOFTMAX && row->count == 1)
        return ci_fail(CINFER_ERROR_FORMAT,
                       "it has one value, whose softmax is always 1: set \"scores\" to \"sigmoid\" "
                       "for a logit, or to \"none\" for a plain number");
    double *scores = malloc((size_t)row->count * sizeof *scores);
    if (!scores)
        return ci_no_memory();
    cinfer_status status = ci_score(kind, row->values, 1, row->count, scores);
    if (status == CINFER_OK)
        status = rank(row, limit, findings);
    for (int i = 0; i < findings->count; i++)
        findings->at[i].score = scores[findings->at[i].index];
    free(scores);
    return status;
}
