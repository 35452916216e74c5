/* Frames on the GPU, against the same frames on the host. It allocates as the library does, so that it runs on the
 * emulator too. */
#include "device/gpu.h"
#include "support.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { WIDTH = 37, HEIGHT = 23, GAP = 5, BYTES = (4 * WIDTH + GAP) * HEIGHT, MOST_VALUES = 2 * 3 * 40 * 40 };

static uint8_t on_host[BYTES], *on_device;

static int make_pixels(void **state) {
    (void)state;
    for (uint32_t i = 0, seed = 1; i < BYTES; i++)
        on_host[i] = (uint8_t)((seed = seed * 1664525 + 1013904223) >> 24);
    return ci_gpu_alloc(BYTES, (void **)&on_device) || ci_gpu_copy(on_device, on_host, BYTES, NULL) ||
           ci_gpu_wait(NULL);
}

static cinfer_model *model_with(const char *recipe) {
    char json[512];
    cinfer_model *model;
    snprintf(json, sizeof json,
             "{\"format\": \"cinfer\", \"version\": 1, \"layers\": [{\"name\": \"y\", \"type\": \"copy\"}],"
             "\"inputs\": [{\"name\": \"x\", \"shape\": [\"n\", \"c\", \"h\", \"w\"], \"image\": {%s}}],"
             "\"outputs\": [{\"layer\": \"y\"}]}",
             recipe);
    assert_ok(cinfer_model_load_memory(json, strlen(json), NULL, 0, &model));
    return model;
}

static cinfer_frame frame_of(cinfer_pixel_format format, cinfer_memory memory) {
    const size_t bytes = format <= CINFER_PIXELS_BGR ? 3 : format <= CINFER_PIXELS_BGRA ? 4 : 1;
    const void *pixels = memory == CINFER_HOST ? on_host : on_device;
    return (cinfer_frame){format, WIDTH, HEIGHT, {pixels}, {bytes * WIDTH + GAP}, .memory = memory};
}

/* One batch holds both. */
static void compare(const cinfer_model *model, cinfer_net *net, cinfer_pixel_format format, int turn) {
    static float values[MOST_VALUES];
    cinfer_image *images[2];
    for (int memory = CINFER_HOST; memory <= CINFER_DEVICE; memory++) {
        cinfer_frame frame = frame_of(format, (cinfer_memory)memory);
        frame.orientation = 1 + turn;
        frame.yuv = (cinfer_yuv)(turn % 4);
        assert_ok(cinfer_image_from_frame(&frame, &images[memory]));
    }
    cinfer_tensor tensor = {values, .rank = 4};
    assert_ok(cinfer_model_image_shape(model, images[1], tensor.shape));
    const size_t count = (size_t)(tensor.shape[1] * tensor.shape[2] * tensor.shape[3]);
    tensor.shape[0] = 2;
    assert_ok(cinfer_net_preprocess(net, images, 2, &tensor));
    assert_memory_equal(values, values + count, count * sizeof *values);
    assert_memory_not_equal(values, values + 1, (count - 1) * sizeof *values);
    cinfer_image_free(images[0]);
    cinfer_image_free(images[1]);
}

TEST(every_format_and_orientation_gives_the_hosts_bits) {
    static const char *const recipes[] = {
        "",
        JSON("resize" : 12, "crop" : 10, "filter"
             : "bicubic", "color"
             : "bgr"),
        JSON("letterbox"
             : {"size" : 40}, "antialias"
             : false),
        JSON("resize"
             : [ 5, 30 ], "color"
             : "gray", "pad"
             : {"size" : 32, "mode" : "mirror"}),
    };
    for (int i = 0; i < CI_COUNT(recipes); i++) {
        cinfer_model *model = model_with(recipes[i]);
        cinfer_net *net = net_of(model); /* which keeps the model alive */
        for (int format = CINFER_PIXELS_RGB; format <= CINFER_PIXELS_I420; format++)
            for (int turn = 0; turn < 8; turn++)
                compare(model, net, (cinfer_pixel_format)format, turn);
        cinfer_net_free(net);
    }
}

TEST(in_a_pipeline_a_frame_out_of_reach_fails_alone) {
    cinfer_model *model = model_with(JSON("resize" : [ 8, 8 ]));
    cinfer_pipeline *pipeline;
    assert_ok(cinfer_pipeline_create(model, &pipeline));
    cinfer_frame frames[] = {frame_of(CINFER_PIXELS_NV12, CINFER_HOST), frame_of(CINFER_PIXELS_NV12, CINFER_HOST),
                             frame_of(CINFER_PIXELS_NV12, CINFER_DEVICE), frame_of(CINFER_PIXELS_NV12, CINFER_DEVICE)};
    frames[1].memory = CINFER_DEVICE;
    frames[2].stream = (void *)2; /* NOLINT(performance-no-int-to-ptr): cudaStreamPerThread */
    const char *const errors[] = {NULL, "not in memory that cuda:0 can read", "cudaStreamPerThread", NULL};
    for (int i = 0; i < CI_COUNT(frames); i++)
        assert_ok(cinfer_pipeline_submit_frame(pipeline, &frames[i], NULL));
    cinfer_pipeline_close(pipeline);
    assert_ok(cinfer_pipeline_add_net(pipeline, net_of(model)));

    float rows[2][3 * 8 * 8];
    for (int i = 0; i < CI_COUNT(frames); i++) {
        const cinfer_answer *answer = cinfer_pipeline_take(pipeline, -1);
        assert_int_equal(answer->status, errors[i] ? CINFER_ERROR_ARGUMENT : CINFER_OK);
        if (errors[i]) {
            assert_true(strstr(answer->error, errors[i]) && !answer->fatal);
            continue;
        }
        const char *output = cinfer_results_output(answer->results, 0)->data;
        memcpy(rows[i > 0], output + (size_t)answer->row * sizeof rows[0], sizeof rows[0]);
        if (frames[i].memory == CINFER_DEVICE)
            assert_refused(cinfer_results_draw(answer->results, 0, answer->row, answer->image, on_host),
                           CINFER_ERROR_UNSUPPORTED, "can't be drawn");
    }
    assert_memory_equal(rows[0], rows[1], sizeof rows[0]);
    cinfer_pipeline_free(pipeline);
}

int main(int argc, char **argv) {
    take_device(argc, argv);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_format_and_orientation_gives_the_hosts_bits),
        cmocka_unit_test(in_a_pipeline_a_frame_out_of_reach_fails_alone),
    };
    return cmocka_run_group_tests(tests, make_pixels, NULL);
}
