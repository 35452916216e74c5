/* Nets and models across threads. A build with CINFER_SANITIZE=thread checks these for races. */
#include "support.h"

#include <pthread.h>
#include <stdio.h>
#include <string.h>

enum { THREADS = 8, RUNS = 1000 };

typedef struct {
    int index, right;
    cinfer_net *net;
    const cinfer_model *model;
    const cinfer_options *options;
} worker;

static void run_workers(worker *workers, void *(*work)(void *), int expected) {
    pthread_t threads[THREADS];
    for (int i = 0; i < THREADS; i++) {
        workers[i].index = i;
        assert_int_equal(pthread_create(&threads[i], NULL, work, &workers[i]), 0);
    }
    for (int i = 0; i < THREADS; i++)
        assert_int_equal(pthread_join(threads[i], NULL), 0);
    for (int i = 0; i < THREADS; i++)
        assert_int_equal(workers[i].right, expected);
}

/* Each net was made on the main thread, and meets its shapes while the others run. */
static void *run_clone(void *argument) {
    worker *self = argument;
    for (int run = 0; run < RUNS; run++)
        self->right += answers_rightly(self->net, self->index + run, 1 + (self->index + run / 400) % 3);
    cinfer_net_free(self->net);
    return NULL;
}

TEST(clones_get_their_own_answers_and_outlive_the_original) {
    worker workers[THREADS] = {0};
    cinfer_net *net = tiny_net();
    assert_true(answers_rightly(net, 0, 1));
    for (int i = 0; i < THREADS; i++)
        assert_ok(cinfer_net_clone(net, &workers[i].net));
    cinfer_net_free(net);
    run_workers(workers, run_clone, RUNS);
}

static void *load_and_run(void *argument) {
    worker *self = argument;
    char absent[32];
    cinfer_model *own;
    snprintf(absent, sizeof absent, "absent-%d.json", self->index);
    const bool refused = cinfer_model_load(absent, &own) == CINFER_ERROR_FILE;
    if (cinfer_model_load(TINY, &own) == CINFER_OK &&
        cinfer_net_create(self->index % 2 ? own : self->model, self->options, &self->net) == CINFER_OK)
        self->right = answers_rightly(self->net, self->index, 2) && refused && strstr(cinfer_last_error(), absent);
    cinfer_net_free(self->net);
    cinfer_model_free(own);
    return NULL;
}

TEST(threads_load_at_once_share_a_model_and_keep_their_own_errors) {
    worker workers[THREADS];
    cinfer_model *model;
    cinfer_options *options = device_options();
    assert_ok(cinfer_model_load(TINY, &model));
    for (int i = 0; i < THREADS; i++)
        workers[i] = (worker){.model = model, .options = options};
    run_workers(workers, load_and_run, 1);
    cinfer_options_free(options);
    cinfer_model_free(model);
}

int main(int argc, char **argv) {
    take_device(argc, argv);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(threads_load_at_once_share_a_model_and_keep_their_own_errors),
        cmocka_unit_test(clones_get_their_own_answers_and_outlive_the_original),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
