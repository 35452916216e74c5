/* Null handles and wrong values give an error, never a crash; queries describe the model. */
#include "support.h"

#include <stdlib.h>
#include <string.h>

#define assert_invalid(call) assert_refused(call, CINFER_ERROR_ARGUMENT, "")

TEST(null_models) {
    cinfer_model *model = (cinfer_model *)1;
    int64_t shape[CINFER_MAX_RANK];
    assert_invalid(cinfer_model_load(NULL, &model));
    assert_null(model);
    assert_invalid(cinfer_model_load(TINY, NULL));
    assert_invalid(cinfer_model_load_memory(NULL, 0, NULL, 0, &model));
    assert_invalid(cinfer_model_load_memory("{}", 2, NULL, 0, NULL));
    assert_invalid(cinfer_model_image_shape(NULL, NULL, shape));
    assert_false(cinfer_model_input_count(NULL) || cinfer_model_input_name(NULL, 0) ||
                 cinfer_model_input_shape(NULL, 0, shape) || cinfer_model_output_count(NULL) ||
                 cinfer_model_output_name(NULL, 0) || cinfer_model_task(NULL, 0) || cinfer_model_label_count(NULL, 0) ||
                 cinfer_model_label(NULL, 0, 0) || cinfer_model_metadata(NULL));
    cinfer_model_free(NULL);
}

TEST(null_builders) {
    cinfer_builder *builder;
    cinfer_model *model;
    const cinfer_tensor no_data = {0};
    assert_invalid(cinfer_builder_create(NULL));
    assert_ok(cinfer_builder_create(&builder));
    for (int i = 0; i < 2; i++) { /* without the builder, then without the other argument */
        cinfer_builder *handle = i ? builder : NULL;
        const char *text = i ? NULL : "{}";
        assert_invalid(cinfer_builder_add_input(handle, text));
        assert_invalid(cinfer_builder_add_layer(handle, text));
        assert_invalid(cinfer_builder_add_output(handle, text));
        assert_invalid(cinfer_builder_add_weight(handle, text, &no_data));
        assert_invalid(cinfer_builder_load_weights(handle, text));
        assert_invalid(cinfer_builder_add_custom_layer(handle, "{}", same_shape, NULL, NULL, 0));
        assert_invalid(cinfer_builder_finish(handle, i ? NULL : &model));
    }
    assert_invalid(cinfer_builder_add_weight(builder, "w", NULL));
    assert_invalid(cinfer_builder_add_weight(builder, "w", &no_data));
    cinfer_builder_free(builder);
    cinfer_builder_free(NULL);
}

TEST(null_and_unknown_options) {
    cinfer_options *options = device_options();
    assert_invalid(cinfer_options_create(NULL));
    for (int i = 0; i < 2; i++) {
        cinfer_options *handle = i ? options : NULL;
        assert_invalid(cinfer_options_set_device(handle, i ? NULL : "cpu"));
        assert_invalid(cinfer_options_set_precision(handle, NULL, i ? NULL : "fp32"));
        assert_invalid(cinfer_options_set_backend(handle, NULL, i ? NULL : "cpu"));
        assert_invalid(cinfer_options_add_output(handle, i ? NULL : "fc"));
        assert_invalid(cinfer_options_set_threads(handle, i ? -1 : 1));
    }
    assert_invalid(cinfer_options_set_tune(NULL, 1));
    assert_refused(cinfer_options_set_device(options, "cuda:x"), CINFER_ERROR_ARGUMENT, "cuda:x");
    assert_refused(cinfer_options_set_precision(options, NULL, "fp4"), CINFER_ERROR_ARGUMENT, "fp4");
    assert_invalid(cinfer_options_set_precision(options, NULL, ""));
    assert_refused(cinfer_options_set_backend(options, "*", "metal"), CINFER_ERROR_ARGUMENT, "metal");
    assert_invalid(cinfer_device_count(NULL));
    assert_invalid(cinfer_device_describe(0, NULL));
    cinfer_options_free(options);
    cinfer_options_free(NULL);
}

TEST(null_nets) {
    cinfer_net *net = tiny_net(), *other;
    float x[PIXELS] = {0}, y[CLASSES], milliseconds;
    cinfer_tensor input = tiny_input(x, 1), output = tiny_output(y, 1);
    cinfer_results *results;
    const char *json;
    assert_invalid(cinfer_net_create(NULL, NULL, &other));
    assert_invalid(cinfer_net_clone(NULL, &other));
    assert_invalid(cinfer_net_clone(net, NULL));
    for (int i = 0; i < 3; i++) { /* without the net, the inputs, and the place for the result */
        cinfer_net *handle = i == 0 ? NULL : net;
        const cinfer_tensor *inputs = i == 1 ? NULL : &input;
        assert_invalid(cinfer_net_prepare(handle, inputs, 1, &output, i == 2 ? 0 : 1));
        assert_invalid(cinfer_net_run(handle, inputs, 1, i == 2 ? NULL : &output, 1));
        assert_int_not_equal(cinfer_net_run_async(handle, inputs, 1, i == 2 ? NULL : &output, 1, NULL), CINFER_OK);
        assert_invalid(cinfer_net_describe(handle, inputs, 1, i == 2 ? NULL : &json));
        assert_invalid(cinfer_net_profile(handle, inputs, 1, i == 2 ? NULL : &json));
        assert_invalid(cinfer_net_bench(handle, inputs, 1, 1, i == 2 ? NULL : &milliseconds));
        assert_invalid(cinfer_net_predict_tensors(handle, inputs, 1, i == 2 ? NULL : &results));
    }
    assert_null(cinfer_net_notice(NULL));
    assert_int_equal(cinfer_net_output_count(NULL), 0);
    assert_int_equal(cinfer_net_device(NULL), -1);
    assert_true(answers_rightly(net, 0, 1));
    cinfer_net_free(net);
    cinfer_net_free(NULL);
}

TEST(null_images_and_results) {
    cinfer_net *net = tiny_net();
    cinfer_image *image = NULL;
    cinfer_results *results;
    const cinfer_finding *const *findings;
    uint8_t pixel[3] = {0};
    int32_t class;
    int count;
    assert_invalid(cinfer_net_predict(net, &image, 1, &results));
    assert_invalid(cinfer_net_predict(net, NULL, 1, &results));
    assert_invalid(cinfer_net_predict(NULL, &image, 1, &results));
    assert_invalid(cinfer_net_preprocess(NULL, &image, 1, NULL));
    assert_invalid(cinfer_image_load(NULL, &image));
    assert_invalid(cinfer_image_decode(NULL, 1, &image));
    assert_invalid(cinfer_image_measure(NULL, 1, &count, &count));
    assert_invalid(cinfer_image_from_pixels(NULL, CINFER_PIXELS_RGB, 1, 1, 0, &image));
    assert_invalid(cinfer_image_from_pixels(pixel, CINFER_PIXELS_RGB, 1, 1, 0, NULL));
    assert_invalid(cinfer_results_find(NULL, 0, 0, 1, &findings, &count));
    assert_invalid(cinfer_results_size(NULL, 0, &count, &count));
    assert_invalid(cinfer_results_mask(NULL, 0, 0, &class));
    assert_invalid(cinfer_results_picture(NULL, 0, 0, &(cinfer_tensor){0}));
    cinfer_mask_paint(NULL, 1, pixel);
    assert_invalid(cinfer_results_draw(NULL, 0, 0, NULL, pixel));
    assert_false(cinfer_results_output(NULL, 0) || cinfer_results_task(NULL, 0) || cinfer_image_format(NULL, 32));
    cinfer_image_free(NULL);
    cinfer_results_free(NULL);
    cinfer_net_free(net);
}

TEST(queries) {
    cinfer_model *model;
    int64_t shape[CINFER_MAX_RANK];
    assert_ok(cinfer_model_load(TINY, &model));
    assert_int_equal(cinfer_model_input_count(model), 1);
    assert_string_equal(cinfer_model_input_name(model, 0), "image");
    assert_int_equal(cinfer_model_input_shape(model, 0, shape), 4);
    assert_true(shape[0] == -1 && shape[1] == CHANNELS && shape[2] == SIDE && shape[3] == SIDE);
    assert_int_equal(cinfer_model_output_count(model), 1);
    assert_string_equal(cinfer_model_output_name(model, 0), "scores");
    assert_int_equal(cinfer_model_task(model, 0), CINFER_TASK_CLASSIFY);
    assert_int_equal(cinfer_model_label_count(model, 0), CLASSES);
    assert_string_equal(cinfer_model_label(model, 0, 1), "east, by the sea");
    for (int outside = -1; outside <= 1; outside += 2)
        assert_false(cinfer_model_input_name(model, outside) || cinfer_model_input_shape(model, outside, shape) ||
                     cinfer_model_output_name(model, outside) || cinfer_model_label(model, outside, 0) ||
                     cinfer_model_label(model, 0, outside * CLASSES));
    assert_invalid(cinfer_net_create(model, NULL, NULL));
    cinfer_model_free(model);
}

TEST(a_model_in_memory_is_copied) {
    size_t json_size, weights_size;
    char *json = read_file(TINY, &json_size), *weights = read_file(FIXTURES "tiny.safetensors", &weights_size);
    cinfer_model *model;
    assert_refused(cinfer_model_load_memory(json, json_size, weights, weights_size, &model), CINFER_ERROR_FORMAT,
                   "must be a list of labels");
    const char file[] = "\"labels.txt\", ", list[] = "[\"\",\"\",\"\",\"\"],";
    char *labels = memmem(json, json_size, file, sizeof file - 1);
    memcpy(labels, list, sizeof list - 1);
    assert_refused(cinfer_model_load_memory(json, json_size, weights, weights_size - 1, &model), CINFER_ERROR_FORMAT,
                   "cut short");
    assert_ok(cinfer_model_load_memory(json, json_size, weights, weights_size, &model));
    free(json);
    explicit_bzero(weights, weights_size);
    free(weights);
    cinfer_net *net = net_of(model);
    assert_true(answers_rightly(net, 0, PATTERNS));
    cinfer_net_free(net);
}

int main(int argc, char **argv) {
    take_device(argc, argv);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(null_models),
        cmocka_unit_test(null_builders),
        cmocka_unit_test(null_and_unknown_options),
        cmocka_unit_test(null_nets),
        cmocka_unit_test(null_images_and_results),
        cmocka_unit_test(queries),
        cmocka_unit_test(a_model_in_memory_is_copied),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
