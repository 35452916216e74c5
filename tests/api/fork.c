/* A forked child may use the CPU, even through its parent's net. The GPU gives it an error. Nothing hangs. */
#include "support.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

static bool refused_for_fork(cinfer_status status) {
    return status == CINFER_ERROR_DEVICE && strstr(cinfer_last_error(), "fork");
}

static bool child_is_served(cinfer_net *inherited, const cinfer_model *model, cinfer_options *options) {
    cinfer_net *net;
    bool right;
    const cinfer_status status = run_patterns(inherited, 1, PATTERNS, &right);
    if (on_gpu() ? !refused_for_fork(status) || !refused_for_fork(cinfer_net_create(model, options, &net)) : !right)
        return false;
    cinfer_net_free(inherited);
    if (cinfer_options_set_device(options, "cpu") || cinfer_net_create(model, options, &net))
        return false;
    right = answers_rightly(net, 2, PATTERNS);
    cinfer_net_free(net);
    return right;
}

TEST(use_after_fork) {
    cinfer_model *model;
    cinfer_options *options = device_options();
    cinfer_net *net = tiny_net();
    assert_ok(cinfer_model_load(TINY, &model));
    assert_true(answers_rightly(net, 0, PATTERNS));

    const pid_t child = fork();
    assert_true(child >= 0);
    if (!child) {
        alarm(30);
        if (child_is_served(net, model, options))
            _exit(0);
        fprintf(stderr, "the child's last error: %s\n", cinfer_last_error());
        _exit(1);
    }
    int outcome;
    assert_int_equal(waitpid(child, &outcome, 0), child);
    assert_int_equal(outcome, 0);
    assert_true(answers_rightly(net, 3, PATTERNS));
    cinfer_net_free(net);
    cinfer_options_free(options);
    cinfer_model_free(model);
}

static atomic_bool stopping;

/* New shapes keep it in the planner, where it shares locks with the net's clones. */
static void *keep_planning(void *net) {
    bool right = true;
    for (int round = 0; right && !stopping; round++)
        right = answers_rightly(net, round, 1 + round % 40);
    return right ? net : NULL;
}

TEST(fork_while_another_thread_runs) {
    cinfer_net *net = tiny_net(), *clone;
    pthread_t runner;
    void *right;
    assert_ok(cinfer_net_clone(net, &clone));
    assert_int_equal(pthread_create(&runner, NULL, keep_planning, clone), 0);
    int outcome = 0;
    for (int round = 0; round < (on_gpu() ? 10 : 200) && !outcome; round++) {
        const pid_t child = fork();
        if (!child) {
            bool served;
            alarm(20);
            const cinfer_status status = run_patterns(net, 1, 3, &served);
            cinfer_net_free(net);
            _exit(on_gpu() ? !refused_for_fork(status) : !served);
        }
        assert_int_equal(waitpid(child, &outcome, 0), child);
    }
    stopping = true;
    assert_int_equal(pthread_join(runner, &right), 0);
    assert_int_equal(outcome, 0);
    assert_non_null(right);
    cinfer_net_free(clone);
    cinfer_net_free(net);
}

int main(int argc, char **argv) {
    take_device(argc, argv);
    const struct CMUnitTest tests[] = {cmocka_unit_test(use_after_fork),
                                       cmocka_unit_test(fork_while_another_thread_runs)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
