/* --save, --save-input and --draw. */
#pragma once

#include "job.h"
#include "y4m.h"

/* A .npy file that grows by rows. With a NULL name, these do nothing. */
typedef struct {
    output_file file;
    cinfer_dtype dtype;
    int rank; /* 0 until a row has come */
    int64_t shape[CINFER_MAX_RANK];
    int64_t missing; /* rows that wait for the shape */
} row_file;

row_file rows_open(const char *name);
/* Appends rows of a tensor. With none, it only fixes the shape. */
void rows_add(row_file *rows, const cinfer_tensor *tensor, int64_t first, int64_t count);
void rows_add_missing(row_file *rows);
/* Finishes each file, and then puts them all in place. One without a shape is dropped. */
void rows_commit(row_file *files, int count);

/* OUT.png for input number 1, OUT-2.png for the next, and so on. */
char *numbered_name(const char *name, int64_t number);
/* Writes that input's class mask, depth map or image. Gives NULL, or the input's error. */
const char *save_picture(const char *name, int64_t number, const cinfer_model *model, const item *it, int output);

/* A PNG file for each input, or one video. */
typedef struct {
    const char *name;
    y4m_writer video;
} drawings;

drawings drawings_open(const char *name);
/* Writes the picture of input number `number`, from 1. Gives NULL, or why it can't be drawn. */
const char *drawings_add(drawings *to, int64_t number, const item *it, int output);
void drawings_commit(const drawings *made);

/* Is it an image, a video or a .npy file that the command didn't write? */
bool is_foreign(const char *path);
bool is_own_picture(const char *path);
