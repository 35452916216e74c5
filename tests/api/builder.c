/* Graphs built in C, and custom layers on the CPU. */
#include "support.h"

static cinfer_builder *builder_with_input(void) {
    cinfer_builder *builder;
    assert_ok(cinfer_builder_create(&builder));
    assert_ok(cinfer_builder_add_input(builder, JSON({"name" : "x", "shape" : [ "batch", 2 ]})));
    return builder;
}

static void expect_pair(cinfer_builder *builder, float first, float second) {
    cinfer_model *model;
    assert_ok(cinfer_builder_finish(builder, &model));
    cinfer_builder_free(builder);
    cinfer_net *net = net_of(model);
    float x[2] = {1, -2}, y[2];
    const cinfer_tensor input = {.data = x, .rank = 2, .shape = {1, 2}},
                        output = {.data = y, .rank = 2, .shape = {1, 2}};
    assert_ok(cinfer_net_run(net, &input, 1, &output, 1));
    assert_true(y[0] == first && y[1] == second);
    cinfer_net_free(net);
}

TEST(weights_are_copied_and_layers_come_in_any_order) {
    cinfer_builder *builder = builder_with_input();
    float matrix[4] = {1, 10, 100, 1000};
    uint16_t halves[2] = {0x3c00, 0xc000}; /* 1 and -2 */
    const cinfer_tensor weight = {.data = matrix, .rank = 2, .shape = {2, 2}};
    const cinfer_tensor bias = {.data = halves, .dtype = CINFER_FLOAT16, .rank = 1, .shape = {2}};
    assert_ok(cinfer_builder_add_output(builder, JSON({"layer" : "sum"})));
    assert_ok(cinfer_builder_add_layer(builder, JSON({"name" : "sum", "type" : "add", "inputs" : [ "fc", "x" ]})));
    assert_ok(cinfer_builder_add_layer(builder,
                                       JSON({"name" : "fc", "type" : "dense", "inputs" : ["x"], "out_features" : 2})));
    assert_ok(cinfer_builder_add_weight(builder, "fc.weight", &weight));
    assert_ok(cinfer_builder_add_weight(builder, "fc.bias", &bias));
    matrix[0] = 0;
    expect_pair(builder, -17, -1904);
}

TEST(a_refused_addition_changes_nothing) {
    cinfer_builder *builder = builder_with_input();
    float value = 0;
    assert_refused(cinfer_builder_add_layer(builder, "{"), CINFER_ERROR_FORMAT, "broken");
    assert_refused(cinfer_builder_add_layer(builder, JSON({"name" : "y", "type" : "dense"})), CINFER_ERROR_FORMAT,
                   "layer \"y\": \"out_features\" is missing");
    assert_refused(cinfer_builder_load_weights(builder, "absent.safetensors"), CINFER_ERROR_FILE, "absent.safetensors");
    const cinfer_tensor wrong[] = {{.data = &value, .rank = 9},
                                   {.data = &value, .rank = 1, .shape = {-1}},
                                   {.data = &value, .rank = 2, .shape = {INT64_MAX, 2}},
                                   {.data = &value, .dtype = (cinfer_dtype)7},
                                   {.data = &value, .memory = CINFER_DEVICE}};
    for (size_t i = 0; i < sizeof wrong / sizeof *wrong; i++)
        assert_refused(cinfer_builder_add_weight(builder, "w", &wrong[i]), CINFER_ERROR_ARGUMENT, "weight \"w\"");
    assert_ok(cinfer_builder_add_layer(builder, JSON({"name" : "y", "type" : "activation", "function" : "relu"})));
    assert_ok(cinfer_builder_add_output(builder, JSON({"layer" : "y"})));
    expect_pair(builder, 1, 0);
}

TEST(finishing_checks_the_whole_and_ends_the_builder) {
    cinfer_builder *builder = builder_with_input();
    cinfer_model *model;
    assert_ok(cinfer_builder_add_output(builder, JSON({"layer" : "x"})));
    for (int i = 0; i < 2; i++)
        assert_ok(cinfer_builder_load_weights(builder, FIXTURES "tiny.safetensors"));
    assert_refused(cinfer_builder_finish(builder, &model), CINFER_ERROR_FORMAT, "two weights are named");
    assert_refused(cinfer_builder_finish(builder, &model), CINFER_ERROR_ARGUMENT, "already finished");
    assert_refused(cinfer_builder_add_layer(builder, "{}"), CINFER_ERROR_ARGUMENT, "already finished");
    cinfer_builder_free(builder);
}

/* Adds each element's row-major number, so the result shows the order in which the layer saw them. */
static int add_position(void *user, const cinfer_tensor *inputs, int input_count, const cinfer_tensor *output,
                        void *stream) {
    if (stream || input_count != 1 || inputs[0].memory != CINFER_HOST || inputs[0].dtype != CINFER_FLOAT32)
        return 1;
    for (int i = 0; i < 6 * inputs[0].shape[0]; i++)
        ((float *)output->data)[i] = ((const float *)inputs[0].data)[i] + (float)i;
    return ++*(int *)user == 3 ? 42 : 0;
}

static cinfer_status run_custom(cinfer_net *net, float y[12]) {
    float x[12];
    for (int i = 0; i < 12; i++)
        x[i] = 100 * (float)i;
    const cinfer_tensor input = {.data = x, .rank = 4, .shape = {2, 2, 1, 3}};
    cinfer_tensor output = input;
    output.data = y;
    return cinfer_net_run(net, &input, 1, &output, 1);
}

TEST(a_custom_layer_gets_logical_order_on_every_run) {
    cinfer_model *model;
    int calls = 0;
    assert_ok(build_custom(same_shape, add_position, &calls, 0, &model));
    cinfer_net *net = net_of(model);
    for (int run = 1; run <= 4; run++) {
        float y[12] = {0};
        if (run == 3) {
            assert_refused(run_custom(net, y), CINFER_ERROR_ARGUMENT, "mine");
            continue;
        }
        assert_ok(run_custom(net, y));
        assert_int_equal(calls, run);
        for (int i = 0; i < 12; i++)
            assert_true(y[i] == 101 * (float)i);
    }
    cinfer_net_free(net);
}

static int given_rank(void *user, const cinfer_tensor *inputs, int input_count, cinfer_tensor *output) {
    (void)inputs, (void)input_count;
    output->rank = *(int *)user;
    return output->rank < 0;
}

TEST(a_custom_shape_is_checked) {
    static const char *const problems[] = {"shape callback returned 1", "its shape is [0]", "its rank is 9"};
    int ranks[] = {-1, 1, 9};
    cinfer_model *model;
    for (int i = 0; i < 3; i++) {
        assert_ok(build_custom(given_rank, add_position, &ranks[i], 0, &model));
        cinfer_net *net = NULL;
        cinfer_options *options = device_options();
        float y[12];
        const cinfer_status status = cinfer_net_create(model, options, &net);
        assert_refused(status ? status : run_custom(net, y), CINFER_ERROR_ARGUMENT, problems[i]);
        cinfer_net_free(net);
        cinfer_options_free(options);
        cinfer_model_free(model);
    }
    assert_refused(build_custom(same_shape, add_position, NULL, 2, &model), CINFER_ERROR_ARGUMENT, "unknown flags");
}

int main(int argc, char **argv) {
    take_device(argc, argv);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(weights_are_copied_and_layers_come_in_any_order),
        cmocka_unit_test(a_refused_addition_changes_nothing),
        cmocka_unit_test(finishing_checks_the_whole_and_ends_the_builder),
        cmocka_unit_test(a_custom_layer_gets_logical_order_on_every_run),
        cmocka_unit_test(a_custom_shape_is_checked),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
