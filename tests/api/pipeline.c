/* Pipelines. A build with CINFER_SANITIZE checks these for races and leaks. */
#include "support.h"

#include <glob.h>
#include <malloc.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

/* BREVITY shortens the long tests for sanitizers and the emulated GPU. */

static float patterns[PATTERNS][PIXELS];

static double seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

static void *tag_of(intptr_t number) { return (void *)number; }

/* It frees the model. */
static cinfer_pipeline *pipeline_of(cinfer_model *model, int nets, int batch, int64_t deadline) {
    cinfer_pipeline *pipeline;
    cinfer_options *options = device_options();
    assert_ok(cinfer_options_set_threads(options, 1));
    assert_ok(cinfer_pipeline_create(model, &pipeline));
    assert_ok(cinfer_pipeline_set(pipeline, CINFER_PIPELINE_BATCH, batch));
    assert_ok(cinfer_pipeline_set(pipeline, CINFER_PIPELINE_DEADLINE, deadline));
    assert_ok(cinfer_pipeline_set(pipeline, CINFER_PIPELINE_DECODERS, 3));
    for (cinfer_net *net; nets > 0; nets--) {
        assert_ok(cinfer_net_create(model, options, &net));
        assert_ok(cinfer_pipeline_add_net(pipeline, net));
    }
    cinfer_options_free(options);
    cinfer_model_free(model);
    return pipeline;
}

static cinfer_pipeline *tiny_pipeline(int nets, int batch, int64_t deadline) {
    cinfer_model *model;
    assert_ok(cinfer_model_load(TINY, &model));
    return pipeline_of(model, nets, batch, deadline);
}

/* Input number n is pattern n. */
static cinfer_status submit(cinfer_pipeline *pipeline, intptr_t number) {
    const cinfer_tensor row = tiny_input(patterns[number % PATTERNS], 1);
    return cinfer_pipeline_submit_tensor(pipeline, &row, tag_of(number));
}

static intptr_t check_answer(const cinfer_answer *answer) {
    assert_non_null(answer);
    assert_int_equal(answer->status, CINFER_OK);
    const cinfer_tensor *scores = cinfer_results_output(answer->results, 0);
    assert_int_equal(scores->shape[0], answer->row_count);
    assert_true(
        is_answer((const float *)scores->data + answer->row * CLASSES, (int)((intptr_t)answer->tag % PATTERNS)));
    return (intptr_t)answer->tag;
}

/* ---------------------------------------------------------------- order */

enum { SUBMITTERS = 4, EACH = 2000 / BREVITY };

typedef struct {
    cinfer_pipeline *pipeline;
    atomic_int started, finished;
} crowd;

static void *submit_own_share(void *argument) {
    crowd *all = argument;
    const int first = all->started++ * EACH;
    for (int i = 0; i < EACH && cinfer_pipeline_wait_for_room(all->pipeline, -1); i++)
        submit(all->pipeline, first + i);
    if (++all->finished == SUBMITTERS)
        cinfer_pipeline_close(all->pipeline);
    return NULL;
}

TEST(each_threads_inputs_are_answered_in_order_by_several_nets) {
    crowd all = {tiny_pipeline(2, 7, 200)};
    pthread_t threads[SUBMITTERS];
    for (int i = 0; i < SUBMITTERS; i++)
        assert_int_equal(pthread_create(&threads[i], NULL, submit_own_share, &all), 0);
    int answered[SUBMITTERS] = {0};
    for (const cinfer_answer *answer; (answer = cinfer_pipeline_take(all.pipeline, -1));) {
        const intptr_t number = check_answer(answer);
        assert_int_equal(number % EACH, answered[number / EACH]++);
    }
    for (int i = 0; i < SUBMITTERS; i++) {
        assert_int_equal(pthread_join(threads[i], NULL), 0);
        assert_int_equal(answered[i], EACH);
    }
    assert_refused(submit(all.pipeline, 0), CINFER_ERROR_ARGUMENT, "closed");
    cinfer_pipeline_free(all.pipeline);
}

TEST(a_bad_input_fails_alone_even_on_a_tight_budget) {
    static const char picture[] = "P5 2 1 255\n\x10\xf0";
    const char *const errors[] = {NULL, "No such file", "truncated", NULL, "no pixels", "[1, 3, 8, 9]", NULL};
    const cinfer_frame frame = {CINFER_PIXELS_GRAY, 2, 1, {"\x10\xf0"}}, empty = {CINFER_PIXELS_NV12, 0, 2, {picture}};
    const cinfer_tensor wide = {patterns, .rank = 4, .shape = {1, 3, 8, 9}};
    for (int64_t budget = 1; budget < 1 << 30; budget *= 40) {
        cinfer_pipeline *pipeline = tiny_pipeline(1, 4, -1);
        assert_ok(cinfer_pipeline_set(pipeline, CINFER_PIPELINE_MEMORY, budget));
        assert_ok(cinfer_pipeline_set(pipeline, CINFER_PIPELINE_KEEP_INPUT, 1));
        assert_ok(cinfer_pipeline_submit_bytes(pipeline, picture, sizeof picture - 1, tag_of(0)));
        assert_ok(cinfer_pipeline_submit_file(pipeline, "absent.png", tag_of(1)));
        assert_ok(cinfer_pipeline_submit_bytes(pipeline, picture, sizeof picture - 2, tag_of(2)));
        assert_ok(cinfer_pipeline_submit_frame(pipeline, &frame, tag_of(3)));
        assert_ok(cinfer_pipeline_submit_frame(pipeline, &empty, tag_of(4)));
        assert_ok(cinfer_pipeline_submit_tensor(pipeline, &wide, tag_of(5)));
        assert_ok(submit(pipeline, 6));
        cinfer_pipeline_flush(pipeline);
        float inputs[7][PIXELS];
        for (int i = 0; i < 7; i++) {
            const cinfer_answer *answer = cinfer_pipeline_take(pipeline, -1);
            assert_ptr_equal(answer->tag, tag_of(i));
            assert_true(errors[i] ? answer->status && !answer->fatal && strstr(answer->error, errors[i])
                                  : !answer->status);
            if (!errors[i])
                memcpy(inputs[i], (const float *)answer->input->data + answer->row * PIXELS, sizeof inputs[i]);
        }
        assert_memory_equal(inputs[0], inputs[3], sizeof inputs[0]);
        assert_memory_equal(inputs[6], patterns[6], sizeof inputs[6]);
        assert_null(cinfer_pipeline_take(pipeline, 0));
        cinfer_pipeline_free(pipeline);
    }
}

static const char *read_pattern(void *tag, float *elements) {
    fill_pattern(elements, (int)((intptr_t)tag % PATTERNS));
    return (intptr_t)tag % 7 == 3 ? "the disk is gone" : NULL;
}

TEST(readers_fill_their_tensors_or_fail_alone) {
    const cinfer_tensor row = tiny_input(NULL, 1);
    cinfer_pipeline *pipeline = tiny_pipeline(1, 16, -1);
    assert_ok(cinfer_pipeline_set(pipeline, CINFER_PIPELINE_MEMORY, 10 * sizeof *patterns));
    assert_refused(cinfer_pipeline_submit_reader(pipeline, &row, NULL, NULL), CINFER_ERROR_ARGUMENT, "null");
    for (int i = 0; i < 150; i++)
        assert_ok(cinfer_pipeline_submit_reader(pipeline, &row, read_pattern, tag_of(i)));
    for (int i = 0; i < 100; i++) {
        const cinfer_answer *answer = cinfer_pipeline_take(pipeline, 20000);
        if (i % 7 == 3)
            assert_string_equal(answer->error, "the disk is gone");
        else
            assert_int_equal(check_answer(answer), i);
    }
    cinfer_pipeline_free(pipeline);
}

TEST(wrong_calls_are_refused) {
    cinfer_pipeline *pipeline = tiny_pipeline(0, 0, 0), *none;
    assert_refused(cinfer_pipeline_create(NULL, &none), CINFER_ERROR_ARGUMENT, "null");
    assert_refused(cinfer_pipeline_add_net(pipeline, tiny_net()), CINFER_ERROR_ARGUMENT, "another model");
    assert_refused(cinfer_pipeline_set(pipeline, CINFER_PIPELINE_BATCH, -1), CINFER_ERROR_ARGUMENT, "batch size is -1");
    assert_refused(cinfer_pipeline_set(pipeline, (cinfer_pipeline_setting)99, 0), CINFER_ERROR_ARGUMENT, "99");
    assert_refused(cinfer_pipeline_submit_frame(pipeline, NULL, NULL), CINFER_ERROR_ARGUMENT, "null");
    assert_refused(submit(NULL, 0), CINFER_ERROR_ARGUMENT, "null");
    assert_null(cinfer_pipeline_take(NULL, -1));
    cinfer_pipeline_free(NULL);
    cinfer_pipeline_free(pipeline);
}

/* ---------------------------------------------------------------- batches */

TEST(a_partial_batch_leaves_at_its_deadline_and_a_full_one_at_once) {
    cinfer_pipeline *pipeline = tiny_pipeline(1, 4, 300000);
    const double start = seconds();
    for (int i = 0; i < 3; i++)
        assert_ok(submit(pipeline, i));
    assert_int_equal(cinfer_pipeline_take(pipeline, 20000)->row_count, 3);
    assert_true(seconds() - start >= 0.3);

    assert_ok(cinfer_pipeline_set(pipeline, CINFER_PIPELINE_DEADLINE, -1));
    for (int i = 3; i < 8; i++)
        assert_ok(submit(pipeline, i));
    for (int i = 1; i < 7; i++)
        assert_int_equal(check_answer(cinfer_pipeline_take(pipeline, 20000)), i);
    assert_null(cinfer_pipeline_take(pipeline, 100));
    cinfer_pipeline_flush(pipeline);
    assert_int_equal(check_answer(cinfer_pipeline_take(pipeline, 20000)), 7);
    cinfer_pipeline_free(pipeline);
}

typedef struct {
    atomic_int plans, latest_size;
} witness;

static int count_plan(void *user, const cinfer_tensor *inputs, int count, cinfer_tensor *output) {
    ((witness *)user)->plans++;
    return same_shape(NULL, inputs, count, output);
}

static int note_size(void *user, const cinfer_tensor *inputs, int count, const cinfer_tensor *output, void *stream) {
    (void)count, (void)stream;
    ((witness *)user)->latest_size = (int)inputs->shape[0];
    if (!on_gpu())
        memset(output->data, 0, (size_t)output->shape[0] * 6 * sizeof(float));
    return 0;
}

TEST(bursts_of_1_to_64_share_a_few_plans_and_a_lone_input_runs_alone) {
    witness seen = {0};
    cinfer_model *model;
    assert_ok(build_custom(count_plan, note_size, &seen, 0, &model));
    cinfer_pipeline *pipeline = pipeline_of(model, 1, 64, 60000000);
    const cinfer_tensor row = {patterns, .rank = 4, .shape = {1, 2, 1, 3}};
    for (int round = 0; round <= 3 * 64; round++) {
        for (int i = 0; i <= round % 64; i++)
            assert_ok(cinfer_pipeline_submit_tensor(pipeline, &row, NULL));
        cinfer_pipeline_flush(pipeline);
        for (int i = 0; i <= round % 64; i++)
            assert_int_equal(cinfer_pipeline_take(pipeline, -1)->status, CINFER_OK);
        assert_true(round % 64 || seen.latest_size == 1);
    }
    assert_in_range(seen.plans, 7, on_gpu() ? 5 * 7 : 11); /* a GPU has five nets */
    cinfer_pipeline_free(pipeline);
}

static int count_threads(void) {
    glob_t found;
    assert_int_equal(glob("/proc/self/task/*", 0, NULL, &found), 0);
    const int count = (int)found.gl_pathc;
    globfree(&found);
    return count;
}

/* Inputs of two kinds never share a batch, so the second is left waiting, and the other lanes start. */
static int threads_for(int batch) {
    const cinfer_frame frame = {CINFER_PIXELS_GRAY, 2, 1, {"\x10\xf0"}};
    cinfer_pipeline *pipeline = tiny_pipeline(1, batch, -1);
    assert_ok(cinfer_pipeline_set(pipeline, CINFER_PIPELINE_DECODERS, 1));
    assert_ok(cinfer_pipeline_submit_frame(pipeline, &frame, NULL));
    assert_ok(submit(pipeline, 1));
    assert_int_equal(cinfer_pipeline_take(pipeline, -1)->status, CINFER_OK);
    assert_null(cinfer_pipeline_take(pipeline, 1000));
    const int count = count_threads();
    cinfer_pipeline_free(pipeline);
    return count;
}

TEST(batches_that_could_fill_a_gpu_get_fewer_nets) {
    const int usual = threads_for(64);
    assert_int_equal(usual - threads_for(1 << 24), on_gpu() ? 2 : 0);
}

/* ---------------------------------------------------------------- long runs, and short ones */

/* CINFER_STREAM_INPUTS sets its length. */
TEST(an_endless_stream_of_bursts_keeps_its_memory_level) {
    const char *wanted = getenv("CINFER_STREAM_INPUTS");
    const intptr_t total = wanted ? strtol(wanted, NULL, 10) : 20000 / BREVITY;
    cinfer_pipeline *pipeline = tiny_pipeline(1, 64, 50);
    unsigned seed = 1;
    size_t early = 0;
    for (intptr_t submitted = 0, answered = 0; answered < total;) {
        for (int burst = 1 + rand_r(&seed) % 64; burst > 0 && cinfer_pipeline_wait_for_room(pipeline, 0); burst--)
            assert_ok(submit(pipeline, submitted++));
        for (const intptr_t end = submitted - rand_r(&seed) % 2 * 9; answered < end; answered++)
            assert_int_equal(check_answer(cinfer_pipeline_take(pipeline, 20000)), answered);
        early = answered < total / 2 ? mallinfo2().uordblks : early;
    }
    assert_true(mallinfo2().uordblks < early + (on_gpu() ? 8 << 20 : 256 << 10));
    cinfer_pipeline_free(pipeline);
}

TEST(a_pipeline_may_be_freed_at_any_point) {
    static const uint8_t pixels[96 * 96];
    const cinfer_frame frame = {CINFER_PIXELS_I420, 64, 64, {pixels}};
    size_t early = 0;
    for (int round = 0; round < 60; round += 1 + BREVITY / 6) {
        cinfer_pipeline *pipeline = tiny_pipeline(round % 5 ? 1 + round % 2 : 0, 8, round % 3 ? 100 : -1);
        assert_ok(cinfer_pipeline_set(pipeline, CINFER_PIPELINE_MEMORY, round % 4 ? 1 << 30 : 60000));
        for (int i = 0; i < 300; i++)
            assert_ok(cinfer_pipeline_submit_frame(pipeline, &frame, NULL));
        for (int i = 0; round % 5 && i < round; i++)
            assert_int_equal(cinfer_pipeline_take(pipeline, 20000)->status, CINFER_OK);
        cinfer_pipeline_free(pipeline);
        early = round == 20 ? mallinfo2().uordblks : early;
    }
    assert_true(on_gpu() || BREVITY > 1 || mallinfo2().uordblks < early + (64 << 10));
}

int main(int argc, char **argv) {
    take_device(argc, argv);
    for (int i = 0; i < PATTERNS; i++)
        fill_pattern(patterns[i], i);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_threads_inputs_are_answered_in_order_by_several_nets),
        cmocka_unit_test(a_bad_input_fails_alone_even_on_a_tight_budget),
        cmocka_unit_test(readers_fill_their_tensors_or_fail_alone),
        cmocka_unit_test(wrong_calls_are_refused),
        cmocka_unit_test(a_partial_batch_leaves_at_its_deadline_and_a_full_one_at_once),
        cmocka_unit_test(bursts_of_1_to_64_share_a_few_plans_and_a_lone_input_runs_alone),
        cmocka_unit_test(batches_that_could_fill_a_gpu_get_fewer_nets),
        cmocka_unit_test(an_endless_stream_of_bursts_keeps_its_memory_level),
        cmocka_unit_test(a_pipeline_may_be_freed_at_any_point),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
