/* One input's result, as text or as a line of JSON. */
#pragma once

#include "job.h"

/* The output that is shown: the first with a task, else the first. */
int shown_output(const cinfer_results *results);
/* As cinfer_results_find. Gives NULL, or the input's error; an error that every input would get ends the command. */
const char *find(const item *it, int limit, const cinfer_finding *const **findings, int *count);

void print_findings(const arguments *args, const item *it, const cinfer_finding *const *findings, int count);
void print_tensor(const arguments *args, const item *it);
/* On standard error, and with --json in the input's place among the results. */
void print_failure(const arguments *args, const item *it, const char *error);
