/* The command line. */
#pragma once

#include "console.h"

#define usage_error(format, ...) die(EXIT_USAGE, format "; see infer --help", ##__VA_ARGS__)
#define NO_INPUTS "an image, a folder or a .npy file is needed after the model"

enum { MAX_LIST = 64 };

typedef enum { RUN, INFO, BENCH, PROFILE, EVAL, DEVICES } verb;

typedef struct {
    int count;
    int64_t at[MAX_LIST];
} numbers;

typedef struct {
    verb verb;
    const char *model;
    char **inputs;
    int input_count;

    cinfer_options *options; /* all but the device */
    const char *devices[MAX_LIST];
    int device_count;
    const char *precision; /* for the whole net, or NULL */
    numbers batches, shapes[MAX_LIST];
    int shape_count;
    int threads, top, runs; /* 0 where not given */
    int deadline;           /* in milliseconds, or -1 */
    const char *yuv;        /* or NULL */
    int decoder;            /* a cinfer_jpeg_decoder, or -1 */
    bool json;
    const char *save, *save_input, *draw;
    const char *picture;       /* in place of `save`, if that names a PNG file */
    const char *before_inputs; /* the word just before the first input, where a glob would put a file */
} arguments;

/* Exits after --help and --version, and on wrong usage. */
void parse_arguments(int argc, char **argv, arguments *args);

bool reads_standard_input(const arguments *args);

/* The net on one of the devices. It says why if "auto" chose the CPU. */
cinfer_net *create_net(const arguments *args, const cinfer_model *model, int device);

/* These return the exit status. */
int run_command(const arguments *args, const cinfer_model *model);
int eval_command(const arguments *args, const cinfer_model *model);
int info_command(const arguments *args, const cinfer_model *model);
int bench_command(const arguments *args, const cinfer_model *model);
int profile_command(const arguments *args, const cinfer_model *model);
int devices_command(const arguments *args);
