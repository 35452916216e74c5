/* Host memory: each allocation fails in turn, nothing leaks, and a prepared run allocates nothing. */
#include "heap.h"
#include "support.h"

static cinfer_options *options;

static cinfer_status predict(cinfer_net *net) {
    static const uint8_t pixels[12 * 12];
    cinfer_image *image = NULL;
    cinfer_results *results = NULL;
    const cinfer_finding *const *top;
    int count;
    cinfer_status status = cinfer_image_from_pixels(pixels, CINFER_PIXELS_GRAY, 12, 12, 0, &image);
    if (!status)
        status = cinfer_net_predict(net, &image, 1, &results);
    if (!status)
        status = cinfer_results_find(results, 0, 0, 2, &top, &count);
    cinfer_results_free(results);
    cinfer_image_free(image);
    return status;
}

static cinfer_status whole_life(void) {
    cinfer_model *model = NULL;
    cinfer_net *net = NULL, *clone = NULL;
    const cinfer_tensor input = tiny_input(NULL, 1);
    const char *report;
    bool right;
    cinfer_status status = cinfer_model_load(TINY, &model);
    if (!status)
        status = cinfer_net_create(model, options, &net);
    if (!status)
        status = cinfer_net_clone(net, &clone);
    if (!status) {
        status = run_patterns(clone, 0, 2, &right);
        assert_true(status ? answers_rightly(clone, 0, 2) : right); /* the net survives a failure */
    }
    if (!status)
        status = cinfer_net_describe(net, &input, 1, &report);
    if (!status)
        status = predict(net);
    cinfer_net_free(clone);
    cinfer_net_free(net);
    cinfer_model_free(model);
    return status;
}

static int do_nothing(void *user, const cinfer_tensor *inputs, int count, const cinfer_tensor *output, void *stream) {
    (void)user, (void)inputs, (void)count, (void)output, (void)stream;
    return 0;
}

static cinfer_status build(void) {
    cinfer_model *model = NULL;
    cinfer_builder *builder = NULL;
    cinfer_options *own = NULL;
    float value = 1;
    cinfer_status status = build_custom(same_shape, do_nothing, NULL, 0, &model);
    if (!status)
        status = cinfer_builder_create(&builder);
    if (!status)
        status = cinfer_builder_add_weight(builder, "w", &(cinfer_tensor){.data = &value});
    if (!status)
        status = cinfer_options_create(&own);
    if (!status)
        status = cinfer_options_set_backend(own, "conv*", "cpu");
    cinfer_options_free(own);
    cinfer_builder_free(builder);
    cinfer_model_free(model);
    return status;
}

/* The C library absorbs a few failures, as in qsort, so a turn may also succeed. */
static void fail_each_allocation(cinfer_status (*work)(void)) {
    if (on_gpu())
        skip(); /* the driver's own allocations are not ours to fail */
    assert_ok(work());
    const long blocks = heap_blocks, start = heap_requests;
    assert_ok(work());
    const long requests = heap_requests - start;
    long failures = 0;
    for (long turn = 1; turn <= requests; turn++) {
        heap_fail_at = heap_requests + turn;
        const cinfer_status status = work();
        heap_fail_at = 0;
        failures += status != CINFER_OK;
        if (status != CINFER_OK && status != CINFER_ERROR_MEMORY)
            fail_msg("allocation %ld gave status %d: %s", turn, status, cinfer_last_error());
        if (heap_blocks != blocks)
            fail_msg("allocation %ld leaked %ld blocks: %s", turn, heap_blocks - blocks, cinfer_last_error());
    }
    print_message("%ld allocations failed in turn, and %ld gave an error\n", requests, failures);
    assert_true(failures > requests * 9 / 10);
}

TEST(a_load_and_run_survive_each_failed_allocation) { fail_each_allocation(whole_life); }

TEST(a_build_survives_each_failed_allocation) { fail_each_allocation(build); }

TEST(a_hundred_rounds_leave_memory_level) {
    static const char unknown_layer[] = JSON({
        "format" : "cinfer",
        "version" : 1,
        "inputs" : [],
        "outputs" : [],
        "layers" : [ {"name" : "a", "type" : "b"} ]
    });
    long blocks = 0;
    for (int round = -10; round < 100; round++) {
        if (round == 0)
            blocks = heap_blocks;
        cinfer_model *model;
        assert_ok(whole_life());
        assert_int_not_equal(cinfer_model_load(FIXTURES "labels.txt", &model), CINFER_OK);
        assert_int_not_equal(cinfer_model_load_memory(unknown_layer, sizeof unknown_layer, NULL, 0, &model), CINFER_OK);
    }
    print_message("%ld more blocks are in use\n", heap_blocks - blocks);
    assert_true(heap_blocks - blocks <= (on_gpu() ? 50 : 0)); /* the driver keeps caches; a leak would be 100 */
}

TEST(prepared_runs_allocate_nothing) {
    cinfer_net *net = tiny_net();
    for (int batch = 1; batch <= 3; batch++) {
        const cinfer_tensor input = tiny_input(NULL, batch);
        cinfer_tensor output = {0};
        assert_ok(cinfer_net_prepare(net, &input, 1, &output, 1));
    }
    for (int run = 0; on_gpu() && run < 30; run++) /* the driver sets up its queues on first use */
        assert_true(answers_rightly(net, run, 1 + run % 3));
    const long requests = heap_requests;
    for (int run = 0; run < 300; run++)
        assert_true(answers_rightly(net, run, 1 + run % 3));
    assert_int_equal(heap_requests - requests, 0);
    cinfer_net_free(net);
}

int main(int argc, char **argv) {
    take_device(argc, argv);
    options = device_options();
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_load_and_run_survive_each_failed_allocation),
        cmocka_unit_test(a_build_survives_each_failed_allocation),
        cmocka_unit_test(a_hundred_rounds_leave_memory_level),
        cmocka_unit_test(prepared_runs_allocate_nothing),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
