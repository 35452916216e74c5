/* Many inputs through the library's pipeline. One thread lists them, and the caller's gets their answers in order. */
#pragma once

#include "arguments.h"
#include "npy_file.h"

/* What the command remembers of an input until its answer comes. */
typedef struct {
    int64_t row;  /* in a file of many: a tensor's rows, labelled images or a video's frames; else -1 */
    bool is_lone; /* it is the only row */
    int label;
    char *error;      /* if listing or reading it failed */
    void *held;       /* memory that the pipeline reads */
    shared_npy *rows; /* a hold on a tensor's file, until the row has been read */
    char path[];
} ticket;

typedef struct {
    const ticket *ticket;
    const cinfer_answer *answer;
    const char *error; /* the ticket's or the answer's */
} item;

typedef struct job job;

typedef struct {
    void (*list)(job *into, void *user); /* on its own thread */
    void (*deliver)(const item *done, void *user);
    void *user;
} job_steps;

/* Returns when every input has been delivered. A fatal error ends the command. */
void job_run(const arguments *args, const cinfer_model *model, job_steps steps);

/* ---------------------------------------------------------------- for `list` */

ticket *new_ticket(const char *path, int64_t row, int label);
/* Tells the progress bar of rows that are yet to be added. */
void job_expect(job *j, int64_t rows);
/* Call it before each row that takes memory. */
void job_wait_for_room(job *j);
/* These take over the ticket. */
void job_add_file(job *j, ticket *t);
void job_add_frame(job *j, ticket *t, const cinfer_frame *frame);
void job_add_row(job *j, ticket *t, shared_npy *rows);
void job_add_failure(job *j, ticket *t, const char *problem);
