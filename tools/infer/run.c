/* infer MODEL.json INPUT... */
#include "guard.h"
#include "listing.h"
#include "npy_file.h"
#include "printing.h"
#include "saving.h"

#include <stdlib.h>
#include <string.h>

enum { OUTPUTS, INPUTS, DEFAULT_TOP = 5 };

typedef struct {
    const arguments *args;
    const cinfer_model *model;
    row_file files[2];
    drawings drawn;
    int64_t delivered;
    bool failed;
} session;

static void list(job *j, void *user) {
    const session *s = user;
    if (!s->args->input_count)
        list_argument(j, s->args, s->model, "-");
    for (int i = 0; i < s->args->input_count; i++)
        list_argument(j, s->args, s->model, s->args->inputs[i]);
}

/* Gives NULL, or the input's error. */
static const char *show(session *s, const item *it) {
    const arguments *args = s->args;
    const int output = shown_output(it->answer->results);
    const cinfer_task task = cinfer_results_task(it->answer->results, output);
    const bool has_findings = task != CINFER_TASK_NONE && task != CINFER_TASK_IMAGE;
    if (args->draw && !has_findings)
        die(EXIT_FAILED,
            "%s: --draw needs an output with a \"task\" that has findings; --save OUT.png writes a depth map or an "
            "image",
            args->model);
    const cinfer_finding *const *findings = NULL;
    int count = 0;
    const int top = args->top || task != CINFER_TASK_CLASSIFY ? args->top : DEFAULT_TOP;
    const char *error = has_findings ? find(it, top, &findings, &count) : NULL;
    if (!error && args->picture)
        error = save_picture(args->picture, s->delivered, s->model, it, output);
    if (!error && args->draw)
        error = drawings_add(&s->drawn, s->delivered, it, output);
    if (!error && has_findings)
        print_findings(args, it, findings, count);
    else if (!error)
        print_tensor(args, it);
    return error;
}

static void save(session *s, const item *it) {
    const cinfer_answer *a = it->answer;
    if (it->error) {
        rows_add_missing(&s->files[OUTPUTS]);
        rows_add_missing(&s->files[INPUTS]);
        return;
    }
    /* An output without a row for each input is saved whole, once for its batch. */
    const cinfer_tensor *output = cinfer_results_own_output(a->results, 0);
    if (output->rank && output->shape[0] == a->row_count)
        rows_add(&s->files[OUTPUTS], output, it->answer->row, 1);
    else if (it->answer->row == 0)
        rows_add(&s->files[OUTPUTS], output, 0, output->rank ? output->shape[0] : 1);
    rows_add(&s->files[INPUTS], a->input, it->answer->row, 1);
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
static void find_shapes(session *s) {
    cinfer_net *net;
    require(cinfer_net_create(s->model, s->args->options, &net));
    cinfer_tensor input = {0};
    int64_t by_recipe[4];
    input.rank = cinfer_model_input_shape(s->model, 0, input.shape);
    if (cinfer_model_image_shape(s->model, NULL, by_recipe) == CINFER_OK)
        memcpy(input.shape + 1, by_recipe + 1, 3 * sizeof *by_recipe);
    input.shape[0] = input.shape[0] < 0 ? 1 : input.shape[0];
    const int count = cinfer_net_output_count(net);
    cinfer_tensor *outputs = allocated(calloc((size_t)count, sizeof *outputs));
    outputs->dtype = CINFER_OWN_DTYPE;
    if (cinfer_net_prepare(net, &input, 1, outputs, count) == CINFER_OK) {
        rows_add(&s->files[OUTPUTS], outputs, 0, 0);
        rows_add(&s->files[INPUTS], &input, 0, 0);
    }
    free(outputs);
}

static cinfer_tensor read_tensor(const char *path, cinfer_dtype dtype) {
    npy_file file;
    const char *problem = npy_open(path, &file);
    file.array.read_as = dtype;
    cinfer_tensor tensor = {.dtype = dtype, .rank = file.array.rank};
    memcpy(tensor.shape, file.array.shape, sizeof tensor.shape);
    if (!problem) {
        tensor.data = allocated(calloc((size_t)file.array.count, element_bytes(dtype)));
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
        inputs[i] = read_tensor(args->inputs[i], cinfer_model_input_dtype(s->model, i));
    cinfer_answer whole = {.row_count = inputs->rank ? (int)inputs->shape[0] : 1, .input = inputs};
    require(cinfer_net_predict_tensors(create_net(args, s->model, 0), inputs, count, &whole.results));
    ticket *named = new_ticket(args->inputs[0], 0, 0);
    named->is_lone = whole.row_count == 1;
    for (; whole.row < whole.row_count; named->row = ++whole.row) {
        deliver(&(item){named, &whole}, s);
        stop_if_asked();
    }
    free(named);
    free(inputs);
}

int run_command(const arguments *args, const cinfer_model *model) {
    guard_outputs(args);
    catch_signals();
    session s = {args, model, {rows_open(args->save), rows_open(args->save_input)}, drawings_open(args->draw)};
    if (cinfer_model_input_count(model) > 1) {
        run_together(&s);
    } else {
        job_run(args, model, (job_steps){list, deliver, &s});
        if (!s.delivered && !args->input_count)
            usage_error(NO_INPUTS);
        if ((args->save || args->save_input) && !s.files[OUTPUTS].rank && !s.files[INPUTS].rank)
            find_shapes(&s);
    }
    fflush(stdout);
    stop_if_asked();
    drawings_commit(&s.drawn);
    rows_commit(s.files, 2);
    return s.failed ? EXIT_FAILED : 0;
}
