/* A batch's outputs, and the tasks that read them. */
#pragma once

#include "core/model.h"
#include "vision/decoding.h"
#include "vision/resample.h"

CI_C_BEGIN

/* A list that grows. A zeroed one is empty. */
typedef struct {
    cinfer_finding *at; /* from malloc */
    int count, room;
    ci_pool pool; /* of their masks, keypoints and angles */
} ci_findings;

cinfer_status ci_findings_add(ci_findings *findings, cinfer_finding finding);
/* The best first; of equals, the lower class. */
void ci_findings_sort(ci_findings *findings);
void ci_findings_free(ci_findings *findings);

/* What a GPU has kept of one image's output: see sift.h. */
typedef struct ci_sifted {
    const void *words;
    int count;
    const struct ci_sifted *masks; /* of each candidate that stays, in place of the second output's data; or NULL */
} ci_sifted;

struct cinfer_results {
    ci_pool pool;
    cinfer_model *model;
    int row_count, output_count;
    cinfer_tensor *tensors, *own;   /* as floats, and in their own types */
    const ci_output **outputs;      /* NULL for a layer that is not among the model's outputs */
    const ci_placement *placements; /* one a row */
    ci_sifted *sifted;              /* likewise, in place of the first output's data; or NULL */

    ci_findings *ahead; /* the first output's, for that many of the first rows: see ci_results_find_ahead */
    int rows_ahead;

    /* The latest list that was asked for. */
    ci_findings findings;
    const cinfer_finding **pointers;
};

/* With `findings_only`, a GPU may sift the first output, and the prototypes of its masks. */
cinfer_status ci_predict(cinfer_net *net, cinfer_image *const *images, int count, bool findings_only,
                         cinfer_results **results);
/* Drops the rows that only filled the batch up. */
void ci_results_keep(cinfer_results *results, int count);
/* Makes the lists that are likely to be asked for, to spare the thread that will ask. A failure waits until then. */
void ci_results_find_ahead(cinfer_results *results);

/* One image's part of one output. */
typedef struct {
    const cinfer_results *results;
    const ci_output *output;
    int index, row; /* of the output, and of the image */
    const int64_t *shape;
    int rank;            /* both without the batch */
    const float *values; /* NULL for prototypes that stayed on the GPU */
    int64_t count;
    const ci_placement *placement;
    const ci_sifted *sifted; /* unless NULL, `values` are its words */
} ci_row;

/* The output need have no task, and `output` is NULL if the model doesn't list it. */
cinfer_status ci_row_of(const cinfer_results *results, int output, int row, ci_row *found);
/* Puts the model's and the output's names before the message of a failure. */
cinfer_status ci_blame_output(const ci_row *row, cinfer_status status);

/* Turns `count` values, `step` apart, into scores. Fails on NaN. */
cinfer_status ci_score(ci_scores kind, const float *values, int64_t step, int64_t count, double *scores);
/* Fails unless the output has no labels or this many. */
cinfer_status ci_check_labels(const ci_row *row, int64_t classes);

/* The row's findings by its task, with their labels. The caller frees them whatever the result. */
cinfer_status ci_find(const ci_row *row, int limit, ci_findings *findings);

/* The tasks. They leave the best first, and may go past `limit`. */
cinfer_status ci_classify(const ci_row *row, int limit, ci_findings *findings);
cinfer_status ci_detect(const ci_row *row, int limit, ci_findings *findings);
cinfer_status ci_segment(const ci_row *row, ci_findings *findings);

CI_C_END
