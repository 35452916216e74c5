/* Blocking runs on host tensors and pixels. */
#include "support.h"

#include <math.h>
#include <string.h>

TEST(more_batch_sizes_than_a_net_keeps_plans_for) {
    cinfer_net *net = tiny_net();
    for (int i = 0; i < 60; i++)
        assert_true(answers_rightly(net, i, 1 + i * 7 % 20));
    cinfer_net_free(net);
}

TEST(preparing_gives_the_output_shape) {
    cinfer_net *net = tiny_net();
    const cinfer_tensor input = tiny_input(NULL, 5);
    cinfer_tensor output = {0};
    assert_ok(cinfer_net_prepare(net, &input, 1, &output, 1));
    assert_true(output.rank == 2 && output.shape[0] == 5 && output.shape[1] == CLASSES);
    cinfer_net_free(net);
}

/* For zero and normal numbers that a half holds exactly. */
static uint16_t half_of(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return value == 0 ? 0 : (uint16_t)((bits >> 16 & 0x8000) | (((bits & 0x7fffffff) >> 13) - (112 << 10)));
}

TEST(every_layout_and_type_of_input) {
    cinfer_net *net = tiny_net();
    for (int kind = 0; kind < 4; kind++) {
        const bool nhwc = kind & 1, half = kind & 2;
        float planar[PIXELS], floats[2][PIXELS], y[2][CLASSES] = {0};
        uint16_t halves[2][PIXELS];
        for (int row = 0; row < 2; row++) {
            fill_pattern(planar, kind + row);
            for (int i = 0; i < PIXELS; i++) {
                floats[row][i] = planar[nhwc ? i % CHANNELS * SIDE * SIDE + i / CHANNELS : i];
                halves[row][i] = half_of(floats[row][i]);
            }
        }
        cinfer_tensor input = tiny_input(half ? (void *)halves : floats, 2), output = tiny_output(y, 2);
        input.layout = nhwc ? CINFER_NHWC : CINFER_NCHW;
        input.dtype = half ? CINFER_FLOAT16 : CINFER_FLOAT32;
        assert_ok(cinfer_net_run(net, &input, 1, &output, 1));
        assert_true(is_answer(y[0], kind) && is_answer(y[1], kind + 1));
    }
    cinfer_net_free(net);
}

TEST(integers_go_in_and_come_out_in_any_type) {
    static const char json[] = JSON({
        "format" : "cinfer",
        "version" : 1,
        "inputs" : [ {"name" : "x", "shape" : [3], "dtype" : "int32"} ],
        "layers" : [ {"name" : "y", "type" : "gather", "inputs" : [ "x", "x" ]} ],
        "outputs" : [ {"layer" : "y"} ]
    });
    cinfer_model *model;
    assert_ok(cinfer_model_load_memory(json, strlen(json), NULL, 0, &model));
    assert_int_equal(cinfer_model_input_dtype(model, 0), CINFER_INT32);
    cinfer_net *net = net_of(model);
    int64_t indices[] = {2, 0, 1};
    int32_t own[3];
    float floats[] = {2, 0, 0.9999f}, converted[3];
    cinfer_tensor input = {.data = indices, .dtype = CINFER_INT64, .rank = 1, .shape = {3}};
    cinfer_tensor output = {.data = own, .dtype = CINFER_OWN_DTYPE, .rank = 1, .shape = {3}};
    assert_refused(cinfer_net_run(net, &input, 1, &output, 1), CINFER_ERROR_ARGUMENT, "CINFER_OWN_DTYPE");
    assert_ok(cinfer_net_prepare(net, &input, 1, &output, 1));
    assert_ok(cinfer_net_run(net, &input, 1, &output, 1));
    assert_true(output.dtype == CINFER_INT32 && own[0] == 1 && own[1] == 2 && own[2] == 0);

    indices[1] = (int64_t)1 << 32;
    assert_refused(cinfer_net_run(net, &input, 1, &output, 1), CINFER_ERROR_VALUE, "index 2147483647 is out of range");
    input.data = floats, output.data = converted;
    input.dtype = output.dtype = CINFER_FLOAT32;
    assert_ok(cinfer_net_run(net, &input, 1, &output, 1));
    assert_true(converted[0] == 1 && converted[1] == 2 && converted[2] == 0);
    cinfer_net_free(net);

    net = tiny_net();
    input = tiny_input(NULL, 1), output.dtype = CINFER_INT32;
    assert_refused(cinfer_net_prepare(net, &input, 1, &output, 1), CINFER_ERROR_ARGUMENT, "it gives floats");
    input.dtype = CINFER_UINT8;
    assert_refused(cinfer_net_prepare(net, &input, 1, NULL, 0), CINFER_ERROR_ARGUMENT, "the model takes floats");
    cinfer_net_free(net);
}

TEST(wrong_tensors_are_refused_and_the_net_goes_on) {
    enum { CASES = 12 };
    cinfer_net *net = tiny_net();
    float x[2 * PIXELS] = {0}, y[2 * CLASSES];
    cinfer_tensor in[CASES], out[CASES];
    for (int i = 0; i < CASES; i++) {
        in[i] = tiny_input(x, 1);
        out[i] = tiny_output(y, 1);
    }
    assert_refused(cinfer_net_run(net, in, 2, out, 1), CINFER_ERROR_ARGUMENT, "input");
    assert_refused(cinfer_net_run(net, in, 1, out, 0), CINFER_ERROR_ARGUMENT, "output");
    in[0].shape[1] = 4;
    in[1].rank = 3;
    in[2].rank = 99;
    in[3].shape[0] = 0;
    in[4].shape[0] = -1;
    in[5].shape[0] = INT64_MAX;
    in[6].data = NULL;
    in[7].dtype = (cinfer_dtype)7;
    out[8].shape[0] = 2;
    out[9].data = NULL;
    out[10].layout = CINFER_NHWC;
    in[11].memory = CINFER_DEVICE;
    for (int i = 0; i < CASES; i++) {
        if (cinfer_net_run(net, &in[i], 1, &out[i], 1) == CINFER_OK)
            fail_msg("case %d was accepted", i);
        assert_true(answers_rightly(net, i, 1));
    }
    assert_refused(cinfer_net_run(net, in, 1, out, 1), CINFER_ERROR_ARGUMENT, "[1, 4, 8, 8]");
    cinfer_net_free(net);
}

TEST(pixel_formats_and_strides_give_one_answer) {
    enum { WIDTH = 13, HEIGHT = 11, STRIDE = 4 * WIDTH + 5 };
    cinfer_image *images[4];
    for (int format = CINFER_PIXELS_RGB; format <= CINFER_PIXELS_BGRA; format++) {
        uint8_t pixels[HEIGHT][STRIDE];
        memset(pixels, 9 * format, sizeof pixels);
        const int size = format < CINFER_PIXELS_RGBA ? 3 : 4;
        for (int i = 0; i < HEIGHT * WIDTH * 3; i++)
            pixels[i / 3 / WIDTH][i / 3 % WIDTH * size + (format % 2 ? 2 - i % 3 : i % 3)] =
                (uint8_t)(i % 3 * 60 + i / 4);
        assert_ok(
            cinfer_image_from_pixels(pixels, (cinfer_pixel_format)format, WIDTH, HEIGHT, STRIDE, &images[format]));
    }
    cinfer_net *net = tiny_net();
    cinfer_results *results;
    assert_ok(cinfer_net_predict(net, images, 4, &results));
    cinfer_net_free(net);
    const float *scores = cinfer_results_output(results, 0)->data;
    for (int i = 0; i < 4 * CLASSES; i++)
        assert_true(fabsf(scores[i] - scores[i % CLASSES]) < 1e-6f);
    for (int i = 0; i < 4; i++)
        cinfer_image_free(images[i]);
    cinfer_results_free(results);
}

int main(int argc, char **argv) {
    take_device(argc, argv);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(more_batch_sizes_than_a_net_keeps_plans_for),
        cmocka_unit_test(preparing_gives_the_output_shape),
        cmocka_unit_test(every_layout_and_type_of_input),
        cmocka_unit_test(integers_go_in_and_come_out_in_any_type),
        cmocka_unit_test(wrong_tensors_are_refused_and_the_net_goes_on),
        cmocka_unit_test(pixel_formats_and_strides_give_one_answer),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
