#include "job.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

enum { PATIENCE_MS = 100 };

struct job {
    cinfer_pipeline *pipeline;
    job_steps steps;
    _Atomic int64_t added, expected;
    atomic_bool listing_is_over;
};

/* ---------------------------------------------------------------- listing */

ticket *new_ticket(const char *path, int64_t row, int label) {
    const size_t path_bytes = strlen(path) + 1;
    ticket *t = allocated(malloc(sizeof *t + path_bytes));
    *t = (ticket){.row = row, .label = label};
    memcpy(t->path, path, path_bytes);
    return t;
}

void job_expect(job *j, int64_t rows) { j->expected = j->added + rows; }

void job_wait_for_room(job *j) { cinfer_pipeline_wait_for_room(j->pipeline, -1); }

static void count(job *j, cinfer_status status) {
    require(status);
    j->added++;
}

void job_add_file(job *j, ticket *t) { count(j, cinfer_pipeline_submit_file(j->pipeline, t->path, t)); }

void job_add_frame(job *j, ticket *t, const cinfer_frame *frame) {
    count(j, cinfer_pipeline_submit_frame(j->pipeline, frame, t));
}

static const char *read_row(void *tag, float *elements) {
    ticket *t = tag;
    const npy_file *file = &t->rows->file;
    const int64_t size = file->array.count / file->array.shape[0];
    const char *problem = npy_load(file, t->row * size, size, elements);
    npy_release(t->rows);
    t->rows = NULL;
    return problem;
}

void job_add_row(job *j, ticket *t, shared_npy *rows) {
    const npy_array *array = &rows->file.array;
    cinfer_tensor row = {.dtype = array->read_as, .rank = array->rank};
    memcpy(row.shape, array->shape, sizeof row.shape);
    row.shape[0] = 1;
    t->is_lone = array->shape[0] == 1;
    t->rows = rows;
    rows->holders++;
    count(j, cinfer_pipeline_submit_reader(j->pipeline, &row, read_row, t));
}

/* An empty file keeps the failure's place in the line. */
void job_add_failure(job *j, ticket *t, const char *problem) {
    t->error = formatted("%s", problem);
    count(j, cinfer_pipeline_submit_bytes(j->pipeline, "", 0, t));
}

static void *list(void *argument) {
    job *j = argument;
    j->steps.list(j, j->steps.user);
    cinfer_pipeline_close(j->pipeline);
    j->listing_is_over = true;
    return NULL;
}

/* ---------------------------------------------------------------- delivering */

static void deliver(const job *j, const cinfer_answer *answer) {
    ticket *t = answer->tag;
    if (answer->fatal)
        die(EXIT_FAILED, "%s", answer->error);
    j->steps.deliver(&(item){t, answer, t->error ? t->error : answer->error}, j->steps.user);
    free(t->error);
    free(t->held);
    npy_release(t->rows);
    free(t);
}

static void start(job *j, const arguments *args, const cinfer_model *model) {
    /* What trickles in on standard input is not held back for a full batch. */
    const int milliseconds = args->deadline >= 0 ? args->deadline : reads_standard_input(args) ? PATIENCE_MS : -1;
    require(cinfer_pipeline_create(model, &j->pipeline));
    require(cinfer_pipeline_set(j->pipeline, CINFER_PIPELINE_DEADLINE, milliseconds < 0 ? -1 : 1000LL * milliseconds));
    require(cinfer_pipeline_set(j->pipeline, CINFER_PIPELINE_BATCH, args->batches.at[0]));
    require(cinfer_pipeline_set(j->pipeline, CINFER_PIPELINE_DECODERS, args->threads));
    require(cinfer_pipeline_set(j->pipeline, CINFER_PIPELINE_KEEP_INPUT, args->save_input != NULL));
    require(cinfer_pipeline_set(j->pipeline, CINFER_PIPELINE_FINDINGS_ONLY, args->save == NULL));
    if (args->decoder >= 0)
        require(cinfer_pipeline_set(j->pipeline, CINFER_PIPELINE_JPEG_DECODER, args->decoder));
    pthread_t lister;
    const int error = pthread_create(&lister, NULL, list, j);
    if (error)
        die(EXIT_FAILED, "can't start a thread: %s", strerror(error));
    pthread_detach(lister);
    for (int i = 0; i < args->device_count; i++)
        require(cinfer_pipeline_add_net(j->pipeline, create_net(args, model, i)));
}

/* The pipeline is not freed: the process is about to end. */
void job_run(const arguments *args, const cinfer_model *model, job_steps steps) {
    static job j;
    j.steps = steps;
    start(&j, args, model);
    for (int64_t delivered = 0; !j.listing_is_over || delivered < j.added;) {
        const cinfer_answer *answer = cinfer_pipeline_take(j.pipeline, 0);
        if (!answer) {
            fflush(stdout);
            stop_if_asked();
            answer = cinfer_pipeline_take(j.pipeline, PATIENCE_MS);
        }
        if (answer)
            deliver(&j, answer);
        delivered += answer != NULL;
        stop_if_asked();
        show_progress(delivered, j.added > j.expected ? j.added : j.expected, j.listing_is_over);
    }
    hide_progress();
}
