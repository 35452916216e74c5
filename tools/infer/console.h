/* What the command prints, and how it ends. Users' text goes out only through the two `put` functions. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>

#include <cinfer.h>

#define PRINTF(format_at) __attribute__((format(printf, format_at, format_at + 1)))

enum { EXIT_FAILED = 1, EXIT_USAGE = 2 };

/* Shows control characters and invalid UTF-8 as \xNN, and fills up to `columns` with spaces. */
void put_text(FILE *stream, const char *text, int columns);
/* These two write one JSON value to standard output: null for NULL, and for a number that is not finite. */
void put_json_string(const char *text);
void put_json_number(double number, int digits);
/* "[2, 3]" */
void put_shape(FILE *stream, const int64_t *shape, int rank);

/* One line on standard error. */
void say(const char *format, ...) PRINTF(1);
/* Says why, and ends the process with that status. */
_Noreturn void die(int status, const char *format, ...) PRINTF(2);
/* Dies with the library's message unless the call succeeded. */
void require(cinfer_status status);
/* Dies if memory has run out. */
void *allocated(void *memory);
char *formatted(const char *format, ...) PRINTF(1);

/* Draws the bar if standard error is a terminal and the run is not a short one. `total` may still grow. */
void show_progress(int64_t done, int64_t total, bool total_is_final);
void hide_progress(void);
/* Hides it only if standard output is a terminal too. */
void make_way_for_results(void);

/* From now on Ctrl-C and its kin only set a flag, which stop_if_asked reads. */
void catch_signals(void);
/* Ends the process if a signal has asked for that, or standard output has failed. */
void stop_if_asked(void);
/* Removes unfinished files and exits at once. Freeing a GPU would take longer than a short run does. */
_Noreturn void leave(int status);
