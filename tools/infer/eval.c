/* infer eval */
#include "classes.h"
#include "idx.h"
#include "listing.h"
#include "npy.h"
#include "printing.h"

#include <errno.h>
#include <float.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { TOP = 5 };

typedef struct {
    const arguments *args;
    const char *path;
    /* Either class folders below `path`, or IDX images in it. */
    struct dirent **folders;
    int *classes;
    int folder_count;
    bool by_order; /* and not yet compared with the output's size */
    idx_array images, labels;

    int64_t count, failed, top1, top5;
    double loss;
} evaluation;

/* ---------------------------------------------------------------- the data */

static idx_array read_idx(const char *path) {
    idx_array array;
    const char *problem = idx_load(path, &array);
    if (problem)
        die(EXIT_FAILED, "%s: %s", path, problem);
    return array;
}

/* MNIST's naming: t10k-images-idx3-ubyte goes with t10k-labels-idx1-ubyte. */
static char *labels_beside(const char *images) {
    char *path = formatted("%s", images), *slash = strrchr(path, '/'), *word = strstr(slash ? slash : path, "images");
    char *rank = word ? strstr(word, "idx3") : NULL;
    for (int i = 0; word && i < 6; i++)
        word[i] = "labels"[i];
    if (rank)
        rank[3] = '1';
    if (!word || access(path, F_OK))
        die(EXIT_FAILED, "%s: its IDX labels are needed too, as the next argument", images);
    return path;
}

static void open_idx(evaluation *e, const char *first, const char *second) {
    const idx_array one = read_idx(first);
    const idx_array other = read_idx(second ? second : (second = labels_beside(first)));
    if ((one.rank == 1) == (other.rank == 1))
        die(EXIT_FAILED, "of %s and %s, one must hold images and the other labels", first, second);
    e->path = one.rank == 1 ? second : first;
    e->images = one.rank == 1 ? other : one;
    e->labels = one.rank == 1 ? one : other;
    if (e->images.shape[0] != e->labels.shape[0])
        die(EXIT_FAILED, "%s: it has %lld images, but there are %lld labels", e->path, (long long)e->images.shape[0],
            (long long)e->labels.shape[0]);
    if (e->images.rank == 4 && e->images.shape[3] != 1 && e->images.shape[3] != 3)
        die(EXIT_FAILED, "%s: its last axis must hold 1 or 3 channels, not %lld", e->path,
            (long long)e->images.shape[3]);
}

static void open_folder(evaluation *e, const cinfer_model *model) {
    const int count = read_folder(e->path, &e->folders);
    if (count < 0)
        die(EXIT_FAILED, "%s: %s", e->path, strerror(errno));
    char *test_images = NULL;
    for (int i = 0; i < count; i++) {
        char *child = join_path(e->path, e->folders[i]->d_name);
        if (!test_images && strstr(e->folders[i]->d_name, "t10k-images"))
            test_images = formatted("%s", child);
        if (is_folder(child))
            e->folders[e->folder_count++] = e->folders[i];
        free(child);
    }
    if (!e->folder_count && !test_images)
        die(EXIT_FAILED, "%s: it holds neither a folder for each class nor an IDX test set (t10k-images...)", e->path);
    if (!e->folder_count) {
        open_idx(e, test_images, NULL);
        return;
    }
    free(test_images);
    int output = 0;
    while (output < cinfer_model_output_count(model) && cinfer_model_task(model, output) != CINFER_TASK_CLASSIFY)
        output++;
    e->classes = allocated(calloc((size_t)e->folder_count, sizeof *e->classes));
    e->by_order = !match_folders(model, output, e->folders, e->folder_count, e->classes);
}

static void list(job *j, void *user) {
    const evaluation *e = user;
    for (int i = 0; i < e->folder_count; i++) {
        char *folder = join_path(e->path, e->folders[i]->d_name);
        list_folder(j, folder, e->classes[i]);
        free(folder);
    }
    const int64_t *shape = e->images.shape;
    cinfer_frame frame = {shape[3] == 3 ? CINFER_PIXELS_RGB : CINFER_PIXELS_GRAY, (int)shape[2], (int)shape[1]};
    job_expect(j, shape[0]);
    for (int64_t row = 0; row < shape[0]; row++) {
        frame.planes[0] = e->images.data + row * elements_of(shape + 1, e->images.rank - 1);
        job_wait_for_room(j);
        job_add_frame(j, new_ticket(e->path, row, e->labels.data[row]), &frame);
    }
}

/* ---------------------------------------------------------------- scoring */

/* With a class missing, each folder after it stands for the wrong one. */
static void compare_counts(evaluation *e, const cinfer_tensor *output) {
    const int64_t classes = elements_of(output->shape + 1, output->rank - 1);
    if (e->folder_count < classes)
        say("the model has %lld classes but there are %d folders, whose names match no labels: they count as the first "
            "classes, in sorted order",
            (long long)classes, e->folder_count);
    e->by_order = false;
}

/* Gives NULL, or the input's error. Most inputs are settled by their top five; only the rest rank every class. */
static const char *score(evaluation *e, const item *it, int limit) {
    const cinfer_results *results = it->answer->results;
    if (cinfer_results_task(results, shown_output(results)) != CINFER_TASK_CLASSIFY)
        die(EXIT_FAILED, "%s: eval needs an output whose \"task\" is \"classify\"", e->args->model);
    if (e->by_order)
        compare_counts(e, cinfer_results_output(results, shown_output(results)));
    const int label = it->ticket->label;
    const cinfer_finding *const *findings;
    int count;
    const char *error = find(it, limit, &findings, &count);
    if (error)
        return error;
    for (int rank = 0; rank < count; rank++)
        if (findings[rank]->index == label) {
            const double chance = findings[rank]->score;
            e->count++;
            e->top1 += rank == 0;
            e->top5 += rank < TOP;
            e->loss -= log(chance == 0 ? FLT_TRUE_MIN : chance);
            return NULL;
        }
    if (!limit)
        die(EXIT_FAILED, "%s: it is of class %d, but the model has %d classes", it->ticket->path, label, count);
    return score(e, it, 0);
}

static void deliver(const item *it, void *user) {
    evaluation *e = user;
    const char *error = it->error ? it->error : score(e, it, TOP);
    if (error) {
        print_failure(e->args, it, error);
        e->failed++;
    }
}

int eval_command(const arguments *args, const cinfer_model *model) {
    static evaluation e;
    e = (evaluation){args, args->inputs[0]};
    if (args->input_count == 1 && is_folder(e.path))
        open_folder(&e, model);
    else
        open_idx(&e, e.path, args->input_count > 1 ? args->inputs[1] : NULL);
    catch_signals();
    job_run(args, model, (job_steps){list, deliver, &e});
    if (!e.count)
        die(EXIT_FAILED, "%s: it holds no image that could be run", e.path);

    const double count = (double)e.count, top1 = (double)e.top1 / count, top5 = (double)e.top5 / count;
    if (args->json) {
        printf("{\"count\": %lld, \"top1\": %.15g, \"top5\": %.15g, \"loss\": ", (long long)e.count, top1, top5);
        put_json_number(e.loss / count, 8);
        printf(", \"failed\": %lld}\n", (long long)e.failed);
    } else {
        printf("images  %lld\ntop-1   %.2f%%\ntop-5   %.2f%%\nloss    %.4f\n", (long long)e.count, 100 * top1,
               100 * top5, e.loss / count);
        if (e.failed)
            printf("failed  %lld, which are not counted\n", (long long)e.failed);
    }
    return e.failed ? EXIT_FAILED : 0;
}
