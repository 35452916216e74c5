/* Runs the tables. Each test works in a child process, and starts another where a crash or a GPU fault ended one. */
#include "harness.h"

#include "device/gpu.h"
#include "runtime/net.h"

#include <fnmatch.h>
#include <glob.h>
#include <limits.h>
#include <setjmp.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cmocka.h>

enum { MAX_TABLES = 128, MAX_RESTARTS = 12, SECONDS_FOR_A_PLAN = 300, EXIT_SKIPPED = 77, EXIT_GPU_FAULT = 78 };

/* Outweighs any real cost. */
#define DECISIVE_COST 1e7

typedef struct {
    const char *table; /* NULL for the check of coverage */
    bool gpu;
    char name[128];
} test;

/* Shared with the child, so that it outlives a crash. */
static struct {
    int row, target, offer; /* the run in hand; offer -1 is the planner's own choice */
    const ci_impl *forced;
    char doing[1024];
    int runs, failures, crashes;
    const ci_impl *crashed[MAX_RESTARTS]; /* these are avoided from then on */
    bool finished;
} * progress;

static const char *tables[MAX_TABLES];
static int table_count, filter_count, skipped_tests;
static char **filters;

/* Filters are globs for TABLE, TABLE/DEVICE or TABLE/DEVICE/CASE. `row` NULL asks for any of the test's cases. */
static bool is_selected(const test *t, const char *row) {
    char path[512], pattern[512];
    snprintf(path, sizeof path, "%s/%s", t->name, row ? row : "");
    for (int i = 0; i < filter_count; i++) {
        snprintf(pattern, sizeof pattern, "%s", filters[i]);
        char *slash = strchr(pattern, '/');
        if (!row && slash && (slash = strchr(slash + 1, '/')))
            *slash = 0;
        if (!fnmatch(pattern, path, FNM_PATHNAME | FNM_LEADING_DIR))
            return true;
    }
    return !filter_count;
}

/* ---------------------------------------------------------------- in the child */

static CI_PRINTF(1) void begin(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(progress->doing, sizeof progress->doing, format, arguments);
    va_end(arguments);
    if (getenv("CINFER_TEST_VERBOSE"))
        puts(progress->doing);
    alarm(SECONDS_FOR_A_PLAN);
}

static bool succeeded(cinfer_status status) {
    if (status) {
        printf("FAIL %s: %s\n", progress->doing, cinfer_last_error());
        progress->failures++;
    }
    return !status;
}

static bool has_crashed(const ci_impl *impl) {
    for (int i = 0; i < progress->crashes; i++)
        if (progress->crashed[i] == impl)
            return true;
    return false;
}

/* A case with what its plans are judged by. */
typedef struct {
    layer_case c;
    const target *oracle;
    results wanted;
} examination;

static cinfer_status consult_oracle(examination *e) {
    if (e->wanted.values[0])
        return CINFER_OK;
    ci_plan *plan;
    CI_TRY(plan_case(&e->c, e->oracle, &plan));
    cinfer_status status = ci_plan_choose(plan);
    if (!status)
        status = run_trial(&e->c, plan, false, &e->wanted);
    ci_plan_free(plan);
    if (status)
        ci_error_prefix("the oracle");
    return status;
}

/* Runs the plan that has `forced` in it, if that is given, and marks its steps as tried. */
static cinfer_status try_plan(examination *e, const target *t, ci_plan *plan, ci_step *forced, bool *has_run) {
    if (forced)
        forced->cost -= DECISIVE_COST;
    const cinfer_status chosen = ci_plan_choose(plan);
    if (forced)
        forced->cost += DECISIVE_COST;
    CI_TRY(chosen);
    const int count = plan->setup_count + plan->step_count;
    int forced_at = -1;
    for (int i = 0; forced && i < count; i++)
        forced_at = plan->setup[i] == forced ? i : forced_at;
    if (forced && forced_at < 0) /* every offer for a neighbour absorbs this layer, so no net can run it alone either */
        return CINFER_OK;

    ci_words steps = {0};
    for (int i = 0; i < count; i++) {
        const ci_step *step = plan->setup[i];
        char word[128];
        snprintf(word, sizeof word, "%s%s/%s", i == forced_at ? "*" : "", step->impl->name, step->variant.name);
        ci_words_add(&steps, word);
        for (int j = 0; j < plan->offer_count; j++)
            has_run[j] |= plan->offers[j] == step;
    }
    begin("%s, %s [%s]", e->c.name, t->name, steps.text);
    progress->runs++;
    CI_TRY(consult_oracle(e));
    results got = {0};
    cinfer_status status = run_trial(&e->c, plan, !getenv("CINFER_TEST_ONCE"), &got);
    if (!status)
        status = compare_results(&e->c, plan, &got, &e->wanted);
    ci_pool_free(&got.pool);
    return status;
}

static void try_offers(examination *e, const target *t, ci_plan *plan) {
    bool *has_run = ci_pool_alloc(&plan->pool, (size_t)plan->offer_count, sizeof *has_run);
    const bool all_wanted = !getenv("CINFER_TEST_IMPL");
    for (int i = 0; i < plan->offer_count; i++)
        if (has_crashed(plan->offers[i]->impl))
            plan->offers[i]->cost += DECISIVE_COST / 100;
    for (; has_run && progress->offer < plan->offer_count; progress->offer++) {
        ci_step *forced = progress->offer < 0 ? NULL : plan->offers[progress->offer];
        if (forced ? has_run[progress->offer] || !is_wanted(forced->impl, t) || has_crashed(forced->impl) : !all_wanted)
            continue;
        progress->forced = forced ? forced->impl : NULL;
        if (!succeeded(try_plan(e, t, plan, forced, has_run)) && device_of(t)->index >= 0 &&
            ci_gpu_wait(t->net->context.stream))
            _exit(EXIT_GPU_FAULT);
    }
    progress->forced = NULL;
}

static cinfer_status check_refusal(cinfer_status status, const char *words) {
    progress->runs++;
    if (!status)
        return test_fail("it should be refused with \"%s\"", words);
    return strstr(cinfer_last_error(), words) ? CINFER_OK
                                              : test_fail("\"%s\" lacks \"%s\"", cinfer_last_error(), words);
}

static void run_row(const char *table, cJSON *row, const target *targets, int target_count, const target *oracle) {
    examination e = {.oracle = oracle};
    const char *error = cJSON_GetStringValue(ci_json_get(row, "error"));
    for (cinfer_status opened = open_case(table, row, &e.c); progress->target < target_count;
         progress->target++, progress->offer = -1) {
        const target *t = &targets[progress->target];
        if (!runs_on(&e.c, t))
            continue;
        if (e.c.coarse != (t->options.precision == CI_BFP16)) {
            e.c.coarse = !e.c.coarse;
            e.wanted.values[0] = NULL;
        }
        begin("%s, %s", e.c.name, t->name);
        const int first_offer = progress->offer;
        progress->offer = INT_MAX - 1; /* a crash in planning moves on to the next target */
        ci_plan *plan = NULL;
        const cinfer_status planned = opened ? opened : plan_case(&e.c, t, &plan);
        progress->offer = first_offer;
        if (error) {
            succeeded(check_refusal(planned, error));
        } else if (succeeded(planned)) {
            succeeded(check_offers(&e.c, t, plan));
            try_offers(&e, t, plan);
        }
        ci_plan_free(plan);
    }
    ci_pool_free(&e.wanted.pool);
    close_case(&e.c);
}

static void run_table(const test *t, const target *targets, int target_count) {
    target oracle[MAX_TARGETS];
    int count;
    cJSON *rows = NULL;
    if (!succeeded(open_targets(false, oracle, &count)))
        return;
    oracle->options.reference = oracle->options.unfused = true;
    if (succeeded(read_table(t->table, &rows)))
        for (cJSON *row = cJSON_GetArrayItem(rows, progress->row); row; row = row->next) {
            if (is_selected(t, row->string))
                run_row(t->table, row, targets, target_count, oracle);
            progress->row++;
            progress->target = 0;
        }
    cJSON_Delete(rows);
    close_targets(oracle);
}

static int run_child(const test *t) {
    static const int caught_by_cmocka[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGSYS};
    for (int i = 0; i < CI_COUNT(caught_by_cmocka); i++)
        signal(caught_by_cmocka[i], SIG_DFL);
    int count;
    if (t->gpu && !progress->crashes && cinfer_device_count(&count)) {
        printf("%s\n", cinfer_last_error());
        return EXIT_SKIPPED;
    }
    target targets[MAX_TARGETS];
    begin("%s", t->name);
    if (succeeded(open_targets(t->gpu, targets, &count))) {
        if (t->table)
            run_table(t, targets, count);
        else
            progress->failures += count_unexercised(tables, table_count, targets, count);
        close_targets(targets);
    }
    progress->finished = true;
    return EXIT_SUCCESS;
}

/* ---------------------------------------------------------------- in the parent */

/* The exit status, or 128 plus the signal. */
static int supervise(const test *t) {
    const pid_t child = fork();
    if (!child)
        exit(run_child(t));
    int status = 0;
    assert_true(child > 0 && waitpid(child, &status, 0) == child);
    return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
}

static void examine(void **state) {
    const test *t = *state;
    memset(progress, 0, sizeof *progress);
    progress->offer = -1;
    int status;
    while ((status = supervise(t)) && status != EXIT_SKIPPED) {
        if (status != EXIT_GPU_FAULT) {
            printf("FAIL %s: %s\n", progress->finished ? t->name : progress->doing,
                   status > 128 ? strsignal(status - 128) : "the process failed");
            progress->failures++;
        }
        if (progress->finished || !t->table || progress->crashes == MAX_RESTARTS)
            break;
        progress->crashed[progress->crashes++] = progress->forced;
        progress->forced = NULL;
        if (++progress->offer == INT_MAX) {
            progress->target++;
            progress->offer = -1;
        }
    }
    if (t->table && status != EXIT_SKIPPED)
        printf("%s: %d runs, %d failures%s\n", t->name, progress->runs, progress->failures,
               progress->finished ? "" : ", and the rest was given up");
    assert_int_equal(progress->failures, 0);
    if (status == EXIT_SKIPPED || (t->table && !progress->runs)) {
        skipped_tests++;
        skip();
    }
}

int main(int argc, char **argv) {
    static test tests[2 * (MAX_TABLES + 1)];
    static struct CMUnitTest units[CI_COUNT(tests)];
    static glob_t files;
    filters = argv + 1;
    filter_count = argc - 1;
    setvbuf(stdout, NULL, _IOLBF, 0);
    progress = mmap(NULL, sizeof *progress, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (progress == MAP_FAILED || glob(CASES_FOLDER "/*.json", 0, NULL, &files) || files.gl_pathc > MAX_TABLES) {
        fprintf(stderr, "can't list the tables in %s\n", CASES_FOLDER);
        return EXIT_FAILURE;
    }
    for (; table_count < (int)files.gl_pathc; table_count++) {
        *strrchr(files.gl_pathv[table_count], '.') = 0;
        tables[table_count] = strrchr(files.gl_pathv[table_count], '/') + 1;
    }

    int count = 0;
    for (int i = 0; i < 2 * (table_count + 1); i++) {
        test *t = &tests[count];
        *t = (test){i / 2 < table_count ? tables[i / 2] : NULL, i % 2};
        snprintf(t->name, sizeof t->name, "%s/%s", t->table ? t->table : "coverage", t->gpu ? "gpu" : "cpu");
        if (is_selected(t, NULL))
            units[count++] = (struct CMUnitTest){.name = t->name, .test_func = examine, .initial_state = t};
    }
    if (!count) {
        fprintf(stderr, "usage: test_layers [TABLE[/cpu|gpu[/CASE]]]...; no table matches\n");
        return 2;
    }
    if (_cmocka_run_group_tests("layers", units, (size_t)count, NULL, NULL))
        return EXIT_FAILURE;
    return skipped_tests == count ? EXIT_SKIPPED : EXIT_SUCCESS;
}
