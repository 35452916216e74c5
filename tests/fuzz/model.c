/* A model file, from its JSON through planning. One that is small enough also runs, on an image if it has a recipe. */
#include "runtime/net.h"

#include <string.h>

enum { OPEN_SIZE = 6, SMALL_ELEMENTS = 1 << 14, SMALL_FLOPS = 1 << 20, MAX_PORTS = 8 };

/* Zeros of any shape, since no mutation would keep a weight file in step with the graph. */
static const ci_weight *invent_weight(const cinfer_model *model, const char *name, const ci_shape *shape) {
    static const float zeros[SMALL_ELEMENTS];
    double count = 1;
    for (int axis = 0; axis < shape->rank; axis++)
        count *= (double)shape->dims[axis];
    ci_pool *pool = (ci_pool *)&model->pool;
    ci_weight *weight = count >= 1 && count <= SMALL_ELEMENTS ? ci_pool_alloc(pool, 1, sizeof *weight) : NULL;
    if (weight)
        *weight = (ci_weight){ci_pool_strdup(pool, name), CI_F32, *shape, zeros};
    return weight;
}

static bool is_small(const ci_plan *plan) {
    double elements = 0, flops = 0, scratch = 0;
    for (int i = 0; i < plan->node_count; i++)
        elements += (double)ci_shape_count(&plan->nodes[i]->tensor.shape);
    for (int i = 0; i < plan->step_count; i++) {
        flops += ci_step_flops(plan->steps[i]);
        scratch += (double)plan->steps[i]->scratch_bytes;
    }
    return elements <= SMALL_ELEMENTS && flops <= SMALL_FLOPS && scratch <= 1 << 24;
}

static void read_results(cinfer_results *results, const cinfer_image *image) {
    static uint8_t rgb[OPEN_SIZE * OPEN_SIZE * 3];
    for (int output = 0; cinfer_results_output(results, output); output++) {
        const cinfer_finding *const *findings;
        int count;
        cinfer_results_find(results, output, 0, 3, &findings, &count);
        cinfer_results_draw(results, output, 0, image, rgb);
        static float samples[SMALL_ELEMENTS];
        cinfer_tensor picture = {0};
        if (cinfer_results_picture(results, output, 0, &picture) == CINFER_OK &&
            picture.shape[0] * picture.shape[1] * picture.shape[2] <= SMALL_ELEMENTS)
            cinfer_results_picture(results, output, 0, &(cinfer_tensor){samples});
    }
    cinfer_results_free(results);
}

static void plan_and_run(cinfer_net *net, cinfer_image *image) {
    static float values[SMALL_ELEMENTS] = {1, -2, 3, 0.5f};
    cinfer_tensor inputs[MAX_PORTS] = {0}, outputs[MAX_PORTS] = {0};
    for (int i = 0; i < net->model->input_count; i++) {
        inputs[i].data = values;
        inputs[i].rank = cinfer_model_input_shape(net->model, i, inputs[i].shape);
        for (int axis = 0; axis < inputs[i].rank; axis++)
            if (inputs[i].shape[axis] < 0)
                inputs[i].shape[axis] = axis ? OPEN_SIZE : 2;
    }
    const bool takes_image = cinfer_model_image_shape(net->model, image, inputs[0].shape) == CINFER_OK;

    ci_plan *plan;
    if (ci_plan_create(net->model, net->options, &net->context, inputs, outputs, &plan) != CINFER_OK)
        return;
    const bool runs = ci_plan_choose(plan) == CINFER_OK && is_small(plan);
    ci_plan_free(plan);
    cinfer_results *results;
    if (runs && (takes_image ? cinfer_net_predict(net, &image, 1, &results)
                             : cinfer_net_predict_tensors(net, inputs, net->model->input_count, &results)) == CINFER_OK)
        read_results(results, image);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static const uint8_t pixels[OPEN_SIZE * OPEN_SIZE * 3] = {255, 0, 128, 7};
    static cinfer_options *options;
    static cinfer_image *image;
    if (!options) {
        cinfer_options_create(&options);
        cinfer_options_set_device(options, "cpu");
        cinfer_options_set_threads(options, 1);
        cinfer_image_from_pixels(pixels, CINFER_PIXELS_RGB, OPEN_SIZE, OPEN_SIZE - 1, 0, &image);
    }
    cinfer_model *model;
    if (cinfer_model_load_memory((const char *)data, size, NULL, 0, &model) != CINFER_OK)
        return 0;
    model->invent_weight = invent_weight;
    cinfer_net *net = NULL;
    if (model->input_count <= MAX_PORTS && model->output_count <= MAX_PORTS &&
        cinfer_net_create(model, options, &net) == CINFER_OK)
        plan_and_run(net, image);
    cinfer_net_free(net);
    cinfer_model_free(model);
    return 0;
}

/* ---------------------------------------------------------------- mutation */

size_t LLVMFuzzerMutate(uint8_t *data, size_t size, size_t most);

/* Most changes of bytes only break the JSON. Half the time, this swaps one number for an awkward one instead. */
size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t most, unsigned seed) {
    static const char *const numbers[] = {"0",  "1",  "2",   "3",     "4",       "5",          "7",
                                          "16", "33", "255", "65536", "1048576", "2147483647", "1099511627776",
                                          "-1", "-2", "0.5", "1e30"};
    size_t start = size ? ci_hash(CI_HASH_SEED, &seed, sizeof seed) % size : 0;
    while (start < size && (data[start] < '0' || data[start] > '9') && data[start] != '-')
        start++;
    size_t end = start;
    while (end < size && data[end] && strchr("0123456789.e-", data[end]))
        end++;
    const char *number = numbers[seed / 2 % CI_COUNT(numbers)];
    const size_t length = strlen(number), new_size = size - (end - start) + length;
    if (seed % 2 || start == size || new_size > most)
        return LLVMFuzzerMutate(data, size, most);
    memmove(data + start + length, data + end, size - end);
    for (size_t i = 0; i < length; i++)
        data[start + i] = (uint8_t)number[i];
    return new_size;
}
