#include "branchy.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
    unsigned state;
    int channels, count;
    char text[32768];
} graph;

static int pick(graph *g, int choices) { return rand_r(&g->state) / 7 % choices; }

/* Layers are named by their numbers, and the input is number 0. An absent input is -1. */
static CI_PRINTF(4) int add(graph *g, int first, int second, const char *format, ...) {
    char keys[256], inputs[32] = "";
    va_list values;
    va_start(values, format);
    vsnprintf(keys, sizeof keys, format, values);
    va_end(values);
    if (first >= 0)
        snprintf(inputs, sizeof inputs, second < 0 ? "\"%d\"" : "\"%d\", \"%d\"", first, second);
    const size_t used = strlen(g->text);
    snprintf(g->text + used, sizeof g->text - used, "%s{\"name\": \"%d\", \"inputs\": [%s], \"type\": %s}",
             used ? ", " : "", g->count + 1, inputs, keys);
    return ++g->count;
}

static int convolution(graph *g, int x, int kernel, int groups) {
    return add(g, x, -1, "\"conv2d\", \"out_channels\": %d, \"kernel\": %d, \"padding\": %d, \"groups\": %d",
               g->channels, kernel, kernel / 2, groups);
}

static int activation(graph *g, int x) {
    return add(g, x, -1, "\"activation\", \"function\": \"%s\"",
               (const char *[]){"relu", "silu", "gelu", "tanh"}[pick(g, 4)]);
}

static int binary(graph *g, const char *type, int a, int b) {
    return pick(g, 2) ? add(g, a, b, "\"%s\"", type) : add(g, b, a, "\"%s\"", type);
}

static int by_constant(graph *g, const char *type, int x) {
    return binary(g, type, x, add(g, -1, -1, "\"constant\", \"shape\": [%d, 1, 1]", g->channels));
}

static int token_mixer(graph *g, int x) {
    x = add(g, x, -1, "\"permute\", \"order\": [0, 2, 3, 1]");
    x = pick(g, 2) ? add(g, x, -1, "\"layer_norm\", \"eps\": 0.1") : x;
    x = pick(g, 2) ? activation(g, add(g, x, -1, "\"dense\", \"out_features\": %d", 2 * g->channels)) : x;
    return add(g, add(g, x, -1, "\"dense\", \"out_features\": %d", g->channels), -1,
               "\"permute\", \"order\": [0, 3, 1, 2]");
}

static int gate(graph *g, int x) {
    const int mean = add(g, x, -1, "\"pool2d\", \"mode\": \"average\", \"output_size\": [1, 1]");
    return binary(g, "mul", x, convolution(g, activation(g, convolution(g, mean, 1, 1)), 1, 1));
}

/* A product, and some of what it could absorb. */
static int branch(graph *g, int x) {
    const int kind = pick(g, 7);
    x = kind == 0   ? token_mixer(g, x)
        : kind == 1 ? convolution(g, x, 3 + 4 * pick(g, 2), g->channels)
        : kind == 2 ? convolution(g, gate(g, convolution(g, x, 3, g->channels)), 1, 1)
                    : convolution(g, x, kind == 3 ? 3 : 1, 1);
    for (int tail; (tail = pick(g, 7)) < 4;)
        x = tail == 0   ? add(g, x, -1, "\"batch_norm\"")
            : tail == 1 ? activation(g, x)
                        : by_constant(g, tail == 2 ? "mul" : "add", x);
    return x;
}

typedef struct made_up {
    ci_weight weight;
    struct made_up *previous;
} made_up;

static made_up *latest;

static const ci_weight *make_up(const cinfer_model *model, const char *name, const ci_shape *shape) {
    for (const made_up *old = latest; old; old = old->previous)
        if (!strcmp(old->weight.name, name))
            return &old->weight;
    ci_pool *pool = &((cinfer_model *)model)->pool;
    const int64_t count = ci_shape_count(shape);
    made_up *made = ci_pool_alloc(pool, 1, sizeof *made);
    float *values = ci_pool_alloc(pool, (size_t)count, sizeof *values);
    unsigned state = (unsigned)ci_hash(CI_HASH_SEED, name, strlen(name));
    const float size = strstr(name, ".weight") ? sqrtf((float)shape->dims[0] / (float)count) : 1;
    for (int64_t i = 0; i < count; i++)
        values[i] = size * ((float)(rand_r(&state) % 2001) / 1000 + (strstr(name, "running_var") ? 1.f : -1.f));
    *made = (made_up){{ci_pool_strdup(pool, name), CI_F32, *shape, values}, latest};
    return &(latest = made)->weight;
}

cinfer_model *model_of(const char *layers, const char *output, const cinfer_tensor *input) {
    char *json;
    cinfer_model *model;
    ci_shape shape;
    assert_ok(ci_shape_from_user(input, &shape));
    assert_true(asprintf(&json,
                         "{\"format\": \"cinfer\", \"version\": 1, \"inputs\": [{\"name\": \"0\", \"shape\": %s}], "
                         "\"layers\": [%s], \"outputs\": [{\"layer\": \"%s\"}]}",
                         ci_shape_text(&shape).text, layers, output) > 0);
    assert_ok(cinfer_model_load_memory(json, strlen(json), NULL, 0, &model));
    free(json);
    latest = NULL;
    model->invent_weight = make_up;
    return model;
}

cinfer_model *branchy_model(unsigned seed, int64_t batch, int64_t side, cinfer_tensor *input) {
    graph g = {.state = seed * 2654435761u};
    g.channels = (const int[]){8, 20, 32, 64}[pick(&g, 4)];
    int joints[8] = {0}, count = 1;
    for (const int length = 2 + pick(&g, 4); count < length; count++) {
        int x = branch(&g, joints[count - 1]);
        x = pick(&g, 3) ? x : branch(&g, x);
        for (int others = 1 + pick(&g, 2); others; others--) {
            const int earlier = joints[pick(&g, count)];
            x = binary(&g, pick(&g, 6) ? "add" : "mul", x, pick(&g, 4) ? branch(&g, earlier) : earlier);
        }
        joints[count] = pick(&g, 2) ? activation(&g, x) : x;
    }
    char output[16];
    snprintf(output, sizeof output, "%d", joints[count - 1]);
    *input = (cinfer_tensor){.rank = 4, .shape = {batch, g.channels, side, side}};
    return model_of(g.text, output, input);
}
