/* What a GPU does around a net, against the CPU's code. A grey image's rows stand for a model's values. */
#include "runtime/net.h"
#include "support.h"
#include "vision/results.h"

#include <stdio.h>
#include <string.h>

static uint8_t random_byte(void) {
    static uint32_t seed = 1;
    return (uint8_t)((seed = seed * 1664525 + 1013904223) >> 24);
}

static cinfer_model *model_with(const char *recipe, const char *layers, const char *output) {
    char json[1024];
    cinfer_model *model;
    snprintf(
        json, sizeof json,
        "{\"format\": \"cinfer\", \"version\": 1, \"layers\": [%s], \"outputs\": [{\"layer\": \"y\"%s}], \"inputs\":"
        "[{\"name\": \"x\", \"shape\": [\"n\", 1, \"h\", \"w\"], \"image\": {\"color\": \"gray\"%s}}]}",
        layers, output, recipe);
    assert_ok(cinfer_model_load_memory(json, strlen(json), NULL, 0, &model));
    return model;
}

static cinfer_net *net_on(const cinfer_model *model, const char *where, const char *precision) {
    cinfer_options *options;
    cinfer_net *net;
    assert_ok(cinfer_options_create(&options));
    assert_ok(cinfer_options_set_device(options, where));
    assert_ok(cinfer_options_set_precision(options, NULL, precision));
    assert_ok(cinfer_net_create(model, options, &net));
    cinfer_options_free(options);
    return net;
}

static cinfer_image *image_of(const uint8_t *pixels, int width, int height) {
    cinfer_image *image;
    assert_ok(cinfer_image_from_pixels(pixels, CINFER_PIXELS_GRAY, width, height, 0, &image));
    return image;
}

static cinfer_image *noise(int width, int height) {
    static uint8_t pixels[1 << 16];
    for (int i = 0; i < width * height; i++)
        pixels[i] = random_byte();
    return image_of(pixels, width, height);
}

/* ---------------------------------------------------------------- boxes */

enum { VALUES = 8, CANDIDATES = 4001 };

/* Boxes that overlap much, of which `share` in 256 have scores above 0. Many of those are equal. */
static cinfer_image *candidates(int share) {
    static uint8_t pixels[VALUES][CANDIDATES];
    for (int i = 0; i < CANDIDATES; i++) {
        const bool scores = random_byte() < share;
        for (int k = 0; k < VALUES; k++)
            pixels[k][i] = k < 4 ? 160 + random_byte() / 4 : scores ? random_byte() | 7 : 0;
    }
    return image_of(pixels[0], CANDIDATES, VALUES);
}

/* Gives how many more candidates came back than there are boxes. */
static int compare_boxes(cinfer_net *net, int share) {
    cinfer_image *images[] = {candidates(2), candidates(share)};
    cinfer_results *sifted, *whole;
    assert_ok(cinfer_net_predict_findings(net, images, 2, &sifted));
    assert_ok(cinfer_net_predict(net, images, 2, &whole));
    assert_null(cinfer_results_output(sifted, 0)->data);
    int count = 0, wanted;
    for (int row = 0; row < 2; row++) {
        const cinfer_finding *const *got, *const *want;
        assert_ok(cinfer_results_find(sifted, 0, row, 0, &got, &count));
        assert_ok(cinfer_results_find(whole, 0, row, 0, &want, &wanted));
        assert_true(count == wanted && count > 1);
        for (int i = 0; i < count; i++) {
            assert_true(got[i]->index == want[i]->index && got[i]->score == want[i]->score);
            assert_memory_equal(got[i]->box, want[i]->box, sizeof got[i]->box);
        }
        cinfer_image_free(images[row]);
    }
    const int spare = sifted->sifted[1].count / VALUES - count;
    cinfer_results_free(sifted);
    cinfer_results_free(whole);
    return spare;
}

static cinfer_net *detector(double std, const char *keys) {
    char recipe[64], output[256];
    snprintf(recipe, sizeof recipe, ", \"mean\": [%g], \"std\": [%g]", std < 1 ? 0.5 : 0, std);
    snprintf(output, sizeof output, ", \"task\": \"detect\", \"units\": \"pixels\", %s", keys);
    cinfer_model *model = model_with(recipe, "{\"name\": \"y\", \"type\": \"reshape\", \"shape\": [0, 8, -1]}", output);
    cinfer_net *net = net_on(model, "cuda", "fp32");
    cinfer_model_free(model);
    return net;
}

TEST(only_the_boxes_that_stay_come_back) {
    static const struct {
        double std;
        const char *keys;
    } cases[] = {
        {1, "\"head\": \"yolo\""},
        {1, "\"head\": \"yolo\", \"iou\": 0.8, \"max_boxes\": 9"},
        {1, "\"head\": \"yolo_objectness\", \"iou\": 0.6"},
        {0.1, "\"head\": \"yolo\", \"scores\": \"sigmoid\""},
    };
    for (int i = 0; i < CI_COUNT(cases); i++) {
        cinfer_net *net = detector(cases[i].std, cases[i].keys);
        for (int share = 10; share <= 60; share += 25)
            assert_in_range(compare_boxes(net, share), 0, 3); /* those that reach furthest come too */
        cinfer_net_free(net);
    }
}

TEST(the_host_suppresses_a_crowd) {
    cinfer_net *net = detector(1, "\"head\": \"yolo\"");
    for (int i = 0; i < 2; i++) /* the first list is too long to go straight to the host, which then makes room */
        assert_true(compare_boxes(net, 100) > 1024);
    cinfer_net_free(net);
}

TEST(the_host_decides_between_scores_that_round_alike) {
    cinfer_net *net = detector(0.005, "\"head\": \"yolo\", \"scores\": \"sigmoid\"");
    assert_true(compare_boxes(net, 20) > 100);
    cinfer_net_free(net);
}

/* ---------------------------------------------------------------- the recipe */

#define COPY "{\"name\": \"y\", \"type\": \"copy\"}"

TEST(kept_tables_give_the_hosts_bits_as_sizes_come_and_go) {
    enum { BATCH = 8 };
    cinfer_model *model = model_with(", \"resize\": [8, 8]", COPY, "");
    cinfer_net *nets[] = {net_on(model, "cuda", "fp32"), net_on(model, "cpu", "fp32")};
    for (int round = 0; round < 200; round++) {
        cinfer_image *images[BATCH];
        for (int i = 0; i < BATCH; i++)
            images[i] = i % 3 == 1 ? noise(20, 9) : noise(1 + random_byte() * (1 + round % 8), 1 + random_byte() / 16);
        float values[2][BATCH * SIDE * SIDE];
        for (int n = 0; n < 2; n++)
            assert_ok(cinfer_net_preprocess(nets[n], images, BATCH,
                                            &(cinfer_tensor){values[n], .rank = 4, .shape = {BATCH, 1, SIDE, SIDE}}));
        assert_memory_equal(values[0], values[1], sizeof values[0]);
        for (int i = 0; i < BATCH; i++)
            cinfer_image_free(images[i]);
    }
    cinfer_net_free(nets[0]);
    cinfer_net_free(nets[1]);
    cinfer_model_free(model);
}

#define POOL(keys) "{\"name\": \"y\", \"type\": \"pool2d\", \"mode\": \"max\", \"kernel\": 1" keys "}"

TEST(the_recipe_writes_halves_only_where_nothing_is_lost) {
    static const struct {
        const char *layers, *precision;
        cinfer_dtype written;
    } cases[] = {
        {POOL(""), "fp16", CINFER_FLOAT16},
        {POOL(""), "bf16", CINFER_FLOAT32},
        {POOL(", \"precision\": \"fp32\""), "fp16", CINFER_FLOAT32},
    };
    cinfer_image *image = noise(9, 7);
    for (int i = 0; i < CI_COUNT(cases); i++) {
        cinfer_model *model = model_with("", cases[i].layers, "");
        cinfer_net *net = net_on(model, "cuda", cases[i].precision);
        float values[7 * 9];
        const cinfer_tensor tensor = {values, .rank = 4, .shape = {1, 1, 7, 9}};
        cinfer_results *got, *want;
        assert_ok(cinfer_net_preprocess(net, &image, 1, &tensor));
        assert_ok(cinfer_net_predict_tensors(net, &tensor, 1, &want));
        assert_ok(cinfer_net_predict(net, &image, 1, &got));
        assert_int_equal(net->plans[0].ports[0].dtype, cases[i].written);
        assert_memory_equal(cinfer_results_output(got, 0)->data, cinfer_results_output(want, 0)->data, sizeof values);
        cinfer_results_free(got);
        cinfer_results_free(want);
        cinfer_net_free(net);
        cinfer_model_free(model);
    }
    cinfer_image_free(image);
}

int main(int argc, char **argv) {
    take_device(argc, argv);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(only_the_boxes_that_stay_come_back),
        cmocka_unit_test(the_host_suppresses_a_crowd),
        cmocka_unit_test(the_host_decides_between_scores_that_round_alike),
        cmocka_unit_test(kept_tables_give_the_hosts_bits_as_sizes_come_and_go),
        cmocka_unit_test(the_recipe_writes_halves_only_where_nothing_is_lost),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
