/* The layer harness: every implementation against the plain CPU one. docs/testing-layers.md has the case format. */
#pragma once

#include "formats/json.h"
#include "plan/plan.h"

enum { MAX_PORTS = 8 };

/* ---------------------------------------------------------------- case.c */

/* One row of a table, ready to be planned. */
typedef struct {
    char name[256];
    cJSON *json;
    cinfer_model *model;
    bool coarse;                                         /* its inputs are exact in bf16 too */
    cinfer_tensor inputs[MAX_PORTS], outputs[MAX_PORTS]; /* formats and the inputs' shapes; no data */
} layer_case;

/* The rows of a table's file, with each "each" written out, as an object by name. */
cinfer_status read_table(const char *table, cJSON **rows);
/* Weights are invented for the case that was opened last. Close it whatever the result. */
cinfer_status open_case(const char *table, cJSON *row, layer_case *c);
void close_case(layer_case *c);
/* The same values at each call, in row-major order. All are exact in fp16. */
void invent_input(const layer_case *c, int input, int64_t count, float *values);
bool has_8_bits(const layer_case *c);
bool case_says(const layer_case *c, const char *key);
bool list_has(const cJSON *list, const char *word);

/* ---------------------------------------------------------------- target.c */

/* A device and a precision. */
typedef struct {
    const char *name;
    cinfer_net *net; /* lends its context */
    cinfer_options options;
    int multiprocessors; /* that the device really has */
} target;

enum { MAX_TARGETS = CI_INT8 };

/* One for each precision on a GPU, where int8 stands for fp8 too, and one on the CPU. It fails without a GPU. */
cinfer_status open_targets(bool gpu, target targets[MAX_TARGETS], int *count);
void close_targets(target *targets);
const ci_device *device_of(const target *t);
bool runs_on(const layer_case *c, const target *t);
/* Do the environment's filters let it through, and can it exist on this device? */
bool is_wanted(const ci_impl *impl, const target *t);
cinfer_status plan_case(const layer_case *c, const target *t, ci_plan **plan);
/* Fails if an implementation that the case expects on this target was not offered. */
cinfer_status check_offers(const layer_case *c, const target *t, const ci_plan *plan);

/* ---------------------------------------------------------------- trial.c */

/* A plan's outputs, in row-major order. */
typedef struct {
    ci_pool pool;
    float *values[MAX_PORTS];
} results;

/* Prepares the chosen steps and runs them amid poisoned memory, which must stay as it was. A second run, amid other
 * poison, must give the same bits. */
cinfer_status run_trial(const layer_case *c, ci_plan *plan, bool twice, results *got);

/* ---------------------------------------------------------------- compare.c */

cinfer_status compare_results(const layer_case *c, const ci_plan *plan, const results *got, const results *wanted);

/* ---------------------------------------------------------------- coverage.c */

/* Prints each implementation that no case makes an offer to, and gives their number. */
int count_unexercised(const char *const *tables, int table_count, target *targets, int target_count);

#define test_fail(...) ci_fail(CINFER_ERROR_FORMAT, __VA_ARGS__)
