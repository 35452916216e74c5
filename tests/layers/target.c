/* Where cases run, and which implementations take part. */
#include "harness.h"

#include "runtime/net.h"
#include "vendor/vendor.h"

#include <fnmatch.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static bool passes_filter(const char *variable, const char *name) {
    const char *glob = getenv(variable);
    return !glob || !fnmatch(glob, name, FNM_EXTMATCH);
}

const ci_device *device_of(const target *t) { return &t->net->context.device; }

static bool is_emulated(const target *t) { return !strcmp(device_of(t)->name, "emulated GPU"); }

static bool is_installed(ci_backend backend) {
#ifdef WITH_VENDORS
    return backend == CI_NATIVE || (backend == CI_CUDNN ? ci_cudnn_version() : ci_cublas_version());
#else
    return backend == CI_NATIVE;
#endif
}

static bool has_backend(const target *t, ci_backend backend) {
    if (device_of(t)->index < 0 || backend == CI_CPU)
        return device_of(t)->index < 0 && backend == CI_CPU;
    return passes_filter("CINFER_TEST_BACKEND", ci_backend_names[backend]) && is_installed(backend);
}

bool is_wanted(const ci_impl *impl, const target *t) {
    return has_backend(t, impl->backend) && passes_filter("CINFER_TEST_IMPL", impl->name);
}

cinfer_status open_targets(bool gpu, target targets[MAX_TARGETS], int *count) {
    static const char any_model[] =
        "{\"format\": \"cinfer\", \"version\": 1, \"inputs\": [{\"name\": \"x\", \"shape\": [1]}],"
        "\"layers\": [{\"name\": \"y\", \"type\": \"copy\"}], \"outputs\": [{\"layer\": \"y\"}]}";
    const cinfer_options options = {.device = gpu ? 0 : CI_DEVICE_CPU, .threads = 2, .guard_bytes = 1024};
    cinfer_model *model;
    cinfer_net *net;
    CI_TRY(cinfer_model_load_memory(any_model, strlen(any_model), NULL, 0, &model));
    const cinfer_status status = cinfer_net_create(model, &options, &net);
    cinfer_model_free(model);
    CI_TRY(status);
    *count = gpu ? MAX_TARGETS : 1;
    for (int i = 0; i < *count; i++) {
        target *t = &targets[i];
        *t = (target){!gpu ? "cpu" : CI_FP32 + i == CI_INT8 ? "8bit" : ci_precision_names[CI_FP32 + i], net, options};
        t->multiprocessors = device_of(t)->multiprocessors;
        t->options.precision = (ci_precision)(CI_FP32 + i);
        t->options.every_backend = has_backend(t, CI_CUDNN) || has_backend(t, CI_CUBLAS);
        t->options.backend = gpu && !t->options.every_backend ? CI_NATIVE : CI_AUTO;
    }
    return CINFER_OK;
}

void close_targets(target *targets) { cinfer_net_free(targets->net); }

/* Does a word of a case, such as "gpu" or "hopper", take in this target? */
static bool is_named(const target *t, const char *word) {
    const ci_device *device = device_of(t);
    const ci_precision precision = t->options.precision;
    const bool gpu = device->index >= 0, half = precision == CI_FP16 || (precision == CI_BFP16 && device->arch >= 80);
    if (!strcmp(word, "cudnn"))
        return has_backend(t, CI_CUDNN);
    if (precision == CI_INT8)
        return !strcmp(word, t->name) || (!strcmp(word, "hopper8") && device->hopper);
    return !strcmp(word, t->name) || (!strcmp(word, "gpu") && gpu) || (!strcmp(word, "16bit") && half) ||
           (!strcmp(word, "hopper") && half && device->hopper) ||
           (!strcmp(word, "wgmma") && precision != CI_FP32 && device->hopper);
}

bool runs_on(const layer_case *c, const target *t) {
    if (!passes_filter("CINFER_TEST_TARGET", t->name) || (t->options.precision == CI_INT8 && !has_8_bits(c)) ||
        (case_says(c, "large") && (is_emulated(t) || getenv("CINFER_TEST_SMALL"))))
        return false;
    for (int i = 0; c->model && device_of(t)->index >= 0 && i < c->model->layer_count; i++)
        if (c->model->layers[i].backend != CI_AUTO && !has_backend(t, c->model->layers[i].backend))
            return false;
    const cJSON *on = ci_json_get(c->json, "on"), *word;
    cJSON_ArrayForEach(word, on) {
        if (cJSON_IsString(word) && is_named(t, word->valuestring))
            return true;
    }
    return !on;
}

cinfer_status plan_case(const layer_case *c, const target *t, ci_plan **plan) {
    const cJSON *most = ci_json_get(c->json, "multiprocessors");
    t->net->context.device.multiprocessors = (int)ci_min(t->multiprocessors, most ? most->valueint : INT32_MAX);
    return ci_plan_create(c->model, &t->options, &t->net->context, c->inputs, c->outputs, plan);
}

/* The model's layers that a step computes, which leaves out views and the planner's copies. */
static int layers_in(const ci_step *step) {
    int count = 0;
    for (int i = 0; i < step->node_count; i++)
        count += !step->nodes[i]->is_view && step->nodes[i]->type == step->nodes[i]->layer->type;
    return count;
}

static bool is_called(const ci_impl *impl, const char *name, size_t length) {
    return strlen(impl->name) == length && !strncmp(impl->name, name, length);
}

/* `entry` is "name", then maybe "/GLOB" for the variant, and ":N" for an offer that covers at least N layers. */
static cinfer_status check_entry(const target *t, const ci_plan *plan, const char *entry) {
    const size_t length = strcspn(entry, "/:"), end = strcspn(entry, ":");
    const long layers = entry[end] ? strtol(entry + end + 1, NULL, 10) : 0;
    char variant[64] = "*";
    if (length < end)
        snprintf(variant, sizeof variant, "%.*s", (int)(end - length - 1), entry + length + 1);
    for (int i = 0; i < plan->offer_count; i++)
        if (is_called(plan->offers[i]->impl, entry, length) && layers_in(plan->offers[i]) >= layers &&
            !fnmatch(variant, plan->offers[i]->variant.name, 0))
            return CINFER_OK;
    for (const ci_layer_type *const *type = ci_layer_types; *type; type++)
        for (const ci_impl *const *impl = (*type)->impls; impl && *impl; impl++)
            if (is_called(*impl, entry, length) && !is_wanted(*impl, t))
                return CINFER_OK;
    return test_fail("\"%s\" is expected, but was not offered", entry);
}

cinfer_status check_offers(const layer_case *c, const target *t, const ci_plan *plan) {
    static const char *const words[] = {"cpu",    "gpu",   "fp32",  "tf32", "fp16",    "bf16", "16bit",
                                        "hopper", "wgmma", "cudnn", "8bit", "hopper8", NULL};
    const cJSON *expect = ci_json_get(c->json, "expect"), *list, *entry;
    if (expect && !cJSON_IsObject(expect))
        return ci_json_fail("expect", "an object of lists", expect);
    if (expect)
        CI_TRY(ci_attrs_parse(expect, NULL, words, NULL));
    cJSON_ArrayForEach(list, expect) {
        if (!cJSON_IsArray(list))
            return ci_json_fail(list->string, "a list of implementations", list);
        cJSON_ArrayForEach(entry, list) {
            if (is_named(t, list->string))
                CI_TRY(check_entry(t, plan, entry->valuestring));
        }
    }
    return CINFER_OK;
}
