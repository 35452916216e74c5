/* A layer of your own between built-in ones: it gives each row's range, its largest value less its smallest.
 * This one runs on the CPU. On a GPU, `run` gets device pointers and launches a kernel on `stream`. */
#include "check.h"

static int range_shape(void *user, const cinfer_tensor *inputs, int input_count, cinfer_tensor *output) {
    (void)user;
    if (input_count != 1 || inputs[0].rank != 2)
        return 1;
    *output = (cinfer_tensor){.rank = 2, .shape = {inputs[0].shape[0], 1}};
    return 0;
}

static int range_run(void *user, const cinfer_tensor *inputs, int input_count, const cinfer_tensor *output,
                     void *stream) {
    (void)user, (void)input_count, (void)stream;
    const int64_t rows = inputs[0].shape[0], columns = inputs[0].shape[1];
    for (int64_t row = 0; row < rows; row++) {
        const float *values = (const float *)inputs[0].data + row * columns;
        float low = values[0], high = values[0];
        for (int64_t i = 1; i < columns; i++) {
            low = values[i] < low ? values[i] : low;
            high = values[i] > high ? values[i] : high;
        }
        ((float *)output->data)[row] = high - low;
    }
    return 0;
}

static cinfer_model *build(void) {
    float ten = 10;
    const cinfer_tensor weight = {.data = &ten, .rank = 2, .shape = {1, 1}};
    cinfer_builder *builder;
    cinfer_model *model;
    check(cinfer_builder_create(&builder));
    check(cinfer_builder_add_input(builder, "{\"name\": \"x\", \"shape\": [\"batch\", 3]}"));
    check(cinfer_builder_add_layer(builder, "{\"name\": \"relu\", \"type\": \"activation\", \"function\": \"relu\"}"));
    check(cinfer_builder_add_custom_layer(builder, "{\"name\": \"range\"}", range_shape, range_run, NULL, 0));
    check(cinfer_builder_add_layer(builder, "{\"name\": \"scale\", \"type\": \"dense\", \"out_features\": 1}"));
    check(cinfer_builder_add_weight(builder, "scale.weight", &weight));
    check(cinfer_builder_add_output(builder, "{\"layer\": \"scale\"}"));
    check(cinfer_builder_finish(builder, &model));
    cinfer_builder_free(builder);
    return model;
}

int main(void) {
    cinfer_model *model = build();
    cinfer_options *options;
    cinfer_net *net;
    check(cinfer_options_create(&options));
    check(cinfer_options_set_device(options, "cpu"));
    check(cinfer_net_create(model, options, &net));

    float x[2][3] = {{1, 5, 2}, {-4, 3, 1}}, y[2];
    const cinfer_tensor input = {.data = x, .rank = 2, .shape = {2, 3}};
    const cinfer_tensor output = {.data = y, .rank = 2, .shape = {2, 1}};
    check(cinfer_net_run(net, &input, 1, &output, 1));
    printf("%g %g\n", y[0], y[1]); /* 40 30 */

    cinfer_net_free(net);
    cinfer_options_free(options);
    cinfer_model_free(model);
    return 0;
}
