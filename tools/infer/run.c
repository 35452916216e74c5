/* infer MODEL.json INPUT... */
#include "guard.h"
#include "listing.h"
#include "printing.h"
#include "saving.h"

#include <stdlib.h>
#include <string.h>

enum { OUTPUTS, INPUTS, DEFAULT_TOP = 5 };

typedef struct {
    const arguments *args;
    const cinfer_model *model;
    row_file files[2];
    int64_t delivered;
    bool failed;
} session;

static void list(pipeline *p, void *user) {
    const session *s = user;
    if (!s->args->input_count)
        list_argument(p, s->model, "-");
    for (int i = 0; i < s->args->input_count; i++)
        list_argument(p, s->model, s->args->inputs[i]);
}

/* Gives NULL, or the input's error. */
static const char *show(const session *s, const item *it) {
    const arguments *args = s->args;
    const int output = shown_output(it->batch->results);
    const cinfer_task task = cinfer_results_task(it->batch->results, output);
    if (task == CINFER_TASK_NONE) {
        if (args->draw)
            die(EXIT_FAILED, "%s: --draw needs an output with a \"task\"", args->model);
        print_tensor(args, it);
        return NULL;
    }
    const cinfer_finding *const *findings;
    int count;
    const char *error =
        find(it, args->top || task != CINFER_TASK_CLASSIFY ? args->top : DEFAULT_TOP, &findings, &count);
    if (!error && args->draw)
        error = save_drawing(args->draw, s->delivered, it, output);
    if (!error)
        print_findings(args, it, findings, count);
    return error;
}

static void save(session *s, const item *it) {
    const batch *b = it->batch;
    if (!b) {
        rows_add_missing(&s->files[OUTPUTS]);
        rows_add_missing(&s->files[INPUTS]);
        return;
    }
    /* An output without a row for each input is saved whole, once for its batch. */
    const cinfer_tensor *output = cinfer_results_output(b->results, 0);
    if (output->rank && output->shape[0] == b->input.shape[0])
        rows_add(&s->files[OUTPUTS], output, it->slot, 1);
    else if (it->slot == 0)
        rows_add(&s->files[OUTPUTS], output, 0, output->rank ? output->shape[0] : 1);
    rows_add(&s->files[INPUTS], &b->input, it->slot, 1);
}

static void deliver(const item *it, void *user) {
    session *s = user;
    s->delivered++;
    const char *error = it->error ? it->error : show(s, it);
    if (error)
        print_failure(s->args, it, error);
    s->failed |= error != NULL;
    save(s, it);
}

/* When no input got through, the model alone may still tell the shape of the rows. */
static void find_shapes(session *s, cinfer_net *net) {
    cinfer_tensor input = {0};
    int64_t by_recipe[4];
    input.rank = cinfer_model_input_shape(s->model, 0, input.shape);
    if (cinfer_model_image_shape(s->model, NULL, by_recipe) == CINFER_OK)
        memcpy(input.shape + 1, by_recipe + 1, 3 * sizeof *by_recipe);
    input.shape[0] = input.shape[0] < 0 ? 1 : input.shape[0];
    const int count = cinfer_net_output_count(net);
    cinfer_tensor *outputs = allocated(calloc((size_t)count, sizeof *outputs));
    if (cinfer_net_prepare(net, &input, 1, outputs, count) == CINFER_OK) {
        rows_add(&s->files[OUTPUTS], outputs, 0, 0);
        rows_add(&s->files[INPUTS], &input, 0, 0);
    }
    free(outputs);
}

static cinfer_tensor read_tensor(const char *path) {
    npy_file file;
    const char *problem = npy_open(path, &file);
    cinfer_tensor tensor = {.rank = file.array.rank};
    memcpy(tensor.shape, file.array.shape, sizeof tensor.shape);
    if (!problem) {
        tensor.data = allocated(calloc((size_t)file.array.count, sizeof(float)));
        problem = npy_load(&file, 0, file.array.count, tensor.data);
    }
    if (problem)
        die(EXIT_FAILED, "%s: %s", path, problem);
    npy_close(&file);
    return tensor;
}

/* A model with several inputs takes a .npy file for each, and runs them as one batch. */
static void run_together(session *s) {
    const arguments *args = s->args;
    const int count = cinfer_model_input_count(s->model);
    if (args->input_count != count)
        usage_error("%s has %d inputs, so it needs as many .npy files, in their order", args->model, count);
    cinfer_tensor *inputs = allocated(calloc((size_t)count, sizeof *inputs));
    for (int i = 0; i < count; i++)
        inputs[i] = read_tensor(args->inputs[i]);
    batch whole = {.input = inputs[0]};
    require(cinfer_net_predict_tensors(create_net(args, s->model, 0), inputs, count, &whole.results));

    table rows = {.rows = whole.input.rank ? whole.input.shape[0] : 1};
    const size_t path_bytes = strlen(args->inputs[0]) + 1;
    source *named = allocated(calloc(1, sizeof *named + path_bytes));
    memcpy(named->path, args->inputs[0], path_bytes);
    named->table = &rows;
    for (int row = 0; row < rows.rows; row++) {
        deliver(&(item){.source = named, .row = row, .batch = &whole, .slot = row}, s);
        stop_if_asked();
    }
    free(named);
    free(inputs);
}

int run_command(const arguments *args, const cinfer_model *model) {
    guard_outputs(args);
    catch_signals();
    session s = {args, model, {rows_open(args->save), rows_open(args->save_input)}};
    if (cinfer_model_input_count(model) > 1) {
        run_together(&s);
    } else {
        cinfer_net *net = pipeline_run(args, model, (job){list, deliver, &s});
        if (!s.delivered && !args->input_count)
            usage_error(NO_INPUTS);
        if ((args->save || args->save_input) && !s.files[OUTPUTS].rank && !s.files[INPUTS].rank)
            find_shapes(&s, net);
    }
    fflush(stdout);
    stop_if_asked();
    rows_commit(s.files, 2);
    return s.failed ? EXIT_FAILED : 0;
}
