#include "support.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

const char *device;

bool on_gpu(void) { return strcmp(device, "cpu") != 0; }

void take_device(int argc, char **argv) {
    device = argc > 1 ? argv[1] : "cpu";
    int count;
    if (on_gpu() && cinfer_device_count(&count) != CINFER_OK) {
        printf("skipped: %s\n", cinfer_last_error());
        exit(SKIPPED);
    }
}

void check_refusal(cinfer_status got, cinfer_status wanted, const char *words, const char *file, int line) {
    if (got == wanted && strstr(cinfer_last_error(), words))
        return;
    print_error("wanted status %d and \"%s\", got %d and: %s\n", wanted, words, got, cinfer_last_error());
    _fail(file, line);
}

cinfer_options *device_options(void) {
    cinfer_options *options;
    assert_ok(cinfer_options_create(&options));
    assert_ok(cinfer_options_set_device(options, device));
    assert_ok(cinfer_options_set_threads(options, 2));
    return options;
}

cinfer_net *net_of(cinfer_model *model) {
    cinfer_options *options = device_options();
    cinfer_net *net;
    assert_ok(cinfer_net_create(model, options, &net));
    cinfer_options_free(options);
    cinfer_model_free(model);
    return net;
}

cinfer_net *tiny_net(void) {
    cinfer_model *model;
    assert_ok(cinfer_model_load(TINY, &model));
    return net_of(model);
}

cinfer_tensor tiny_input(void *data, int batch) {
    return (cinfer_tensor){.data = data, .rank = 4, .shape = {batch, CHANNELS, SIDE, SIDE}};
}

cinfer_tensor tiny_output(void *data, int batch) {
    return (cinfer_tensor){.data = data, .rank = 2, .shape = {batch, CLASSES}};
}

void fill_pattern(float *pixels, int pattern) {
    pattern %= PATTERNS;
    for (int i = 0; i < PIXELS; i++) {
        const int level = (i * (pattern + 1) + i * i * pattern / 7) % 17 - 8;
        pixels[i] = (float)level / 8;
    }
}

bool is_answer(const float *scores, int pattern) {
    static const float answers[PATTERNS][CLASSES] = {
        {0.1209283f, 0.6553193f, 0.0987652f, 0.1249872f}, {0.1385338f, 0.6588766f, 0.0780177f, 0.1245719f},
        {0.0652278f, 0.8142759f, 0.0581892f, 0.0623070f}, {0.1121720f, 0.6729137f, 0.0762064f, 0.1387079f},
        {0.0974797f, 0.7707841f, 0.0617647f, 0.0699715f}, {0.0764361f, 0.7541715f, 0.0483462f, 0.1210462f},
        {0.0558297f, 0.8091506f, 0.0535870f, 0.0814328f}, {0.1659026f, 0.5975027f, 0.1099091f, 0.1266856f}};
    bool right = true;
    for (int i = 0; i < CLASSES; i++)
        right &= fabsf(scores[i] - answers[pattern % PATTERNS][i]) < 1e-5f;
    return right;
}

cinfer_status run_patterns(cinfer_net *net, int first, int batch, bool *right) {
    float x[batch][PIXELS], y[batch][CLASSES];
    memset(y, 0, sizeof y);
    for (int i = 0; i < batch; i++)
        fill_pattern(x[i], first + i);
    const cinfer_tensor input = tiny_input(x, batch), output = tiny_output(y, batch);
    const cinfer_status status = cinfer_net_run(net, &input, 1, &output, 1);
    *right = status == CINFER_OK;
    for (int i = 0; i < batch; i++)
        *right &= is_answer(y[i], first + i);
    return status;
}

bool answers_rightly(cinfer_net *net, int first, int batch) {
    bool right;
    if (run_patterns(net, first, batch, &right) != CINFER_OK)
        fprintf(stderr, "%s\n", cinfer_last_error());
    return right;
}

int same_shape(void *user, const cinfer_tensor *inputs, int input_count, cinfer_tensor *output) {
    (void)user, (void)input_count;
    output->rank = inputs[0].rank;
    memcpy(output->shape, inputs[0].shape, sizeof output->shape);
    return 0;
}

cinfer_status build_custom(cinfer_shape_callback shape, cinfer_run_callback run, void *user, unsigned flags,
                           cinfer_model **model) {
    cinfer_builder *builder;
    cinfer_status status = cinfer_builder_create(&builder);
    if (!status)
        status = cinfer_builder_add_input(builder, JSON({"name" : "x", "shape" : [ "batch", 2, 1, 3 ]}));
    if (!status)
        status =
            cinfer_builder_add_layer(builder, JSON({"name" : "a", "type" : "pool2d", "mode" : "max", "kernel" : 1}));
    if (!status)
        status = cinfer_builder_add_custom_layer(builder, JSON({"name" : "mine"}), shape, run, user, flags);
    if (!status)
        status = cinfer_builder_add_layer(builder, JSON({"name" : "y", "type" : "activation", "function" : "relu"}));
    if (!status)
        status = cinfer_builder_add_output(builder, JSON({"layer" : "y"}));
    if (!status)
        status = cinfer_builder_finish(builder, model);
    cinfer_builder_free(builder);
    return status;
}

char *read_file(const char *path, size_t *size) {
    enum { MOST = 1 << 16 };
    char *bytes = malloc(MOST);
    FILE *file = fopen(path, "rb");
    assert_true(bytes && file);
    *size = fread(bytes, 1, MOST, file);
    assert_true(feof(file));
    fclose(file);
    return bytes;
}
