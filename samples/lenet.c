/* lenet WEIGHTS IMAGE: builds LeNet layer by layer, with three backends in one net, and classifies an image.
 * Without a GPU, every layer runs on the CPU. */
#include "check.h"

#define JSON(...) #__VA_ARGS__

// clang-format off
static const char input[] = JSON({"name": "image", "shape": ["batch", 1, 28, 28],
                                  "image": {"color": "gray", "resize": [28, 28], "mean": [0.5], "std": [0.5]}});
static const char *const layers[] = {
    JSON({"name": "conv1", "type": "conv2d", "out_channels": 20, "kernel": 5, "backend": "cudnn"}),
    JSON({"name": "relu1", "type": "activation", "function": "relu"}),
    JSON({"name": "pool1", "type": "pool2d", "mode": "max", "kernel": 2}),
    JSON({"name": "conv2", "type": "conv2d", "out_channels": 50, "kernel": 5, "backend": "native"}),
    JSON({"name": "relu2", "type": "activation", "function": "relu"}),
    JSON({"name": "pool2", "type": "pool2d", "mode": "max", "kernel": 2}),
    JSON({"name": "flat", "type": "flatten"}),
    JSON({"name": "fc1", "type": "dense", "out_features": 500, "backend": "cublas"}),
    JSON({"name": "relu3", "type": "activation", "function": "relu"}),
    JSON({"name": "fc2", "type": "dense", "out_features": 10}),
};
static const char output[] = JSON({"layer": "fc2", "task": "classify",
                                   "labels": ["T-shirt/top", "Trouser", "Pullover", "Dress", "Coat",
                                              "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"]});
// clang-format on

static cinfer_model *build_lenet(const char *weights) {
    cinfer_builder *builder;
    cinfer_model *model;
    check(cinfer_builder_create(&builder));
    check(cinfer_builder_add_input(builder, input));
    for (size_t i = 0; i < sizeof layers / sizeof *layers; i++)
        check(cinfer_builder_add_layer(builder, layers[i]));
    check(cinfer_builder_add_output(builder, output));
    check(cinfer_builder_load_weights(builder, weights));
    check(cinfer_builder_finish(builder, &model));
    cinfer_builder_free(builder);
    return model;
}

int main(int argc, char **argv) {
    if (argc != 3) {
        fprintf(stderr, "usage: %s WEIGHTS.safetensors IMAGE\n", argv[0]);
        return 2;
    }
    cinfer_model *model = build_lenet(argv[1]);
    cinfer_net *net;
    cinfer_image *image;
    cinfer_results *results;
    const cinfer_finding *const *top;
    int count;
    check(cinfer_net_create(model, NULL, &net));
    check(cinfer_image_load(argv[2], &image));
    check(cinfer_net_predict(net, &image, 1, &results));
    check(cinfer_results_find(results, 0, 0, 1, &top, &count));
    printf("%s (%.1f%%) on the %s\n", top[0]->label, 100 * top[0]->score, cinfer_net_device(net) < 0 ? "CPU" : "GPU");

    cinfer_results_free(results);
    cinfer_image_free(image);
    cinfer_net_free(net);
    cinfer_model_free(model);
    return 0;
}
