#include "core/options.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_THREADS = 1024, MAX_DEVICE = 1023 };

static cinfer_status null_argument(void) { return ci_fail(CINFER_ERROR_ARGUMENT, "options: an argument is null"); }

cinfer_status cinfer_options_create(cinfer_options **options) {
    if (!options)
        return null_argument();
    *options = calloc(1, sizeof **options);
    if (!*options)
        return ci_no_memory();
    (*options)->device = CI_DEVICE_AUTO;
    return CINFER_OK;
}

void cinfer_options_free(cinfer_options *options) {
    if (options)
        ci_pool_free(&options->pool);
    free(options);
}

static cinfer_status append(ci_pool *pool, ci_choice **list, const char *layers, int value) {
    ci_choice *choice = ci_pool_alloc(pool, 1, sizeof *choice);
    if (!choice || !(choice->layers = ci_pool_strdup(pool, layers)))
        return ci_no_memory();
    choice->value = value;
    while (*list)
        list = &(*list)->next;
    *list = choice;
    return CINFER_OK;
}

static cinfer_status copy_list(ci_pool *pool, ci_choice **list) {
    const ci_choice *from = *list;
    for (*list = NULL; from; from = from->next)
        CI_TRY(append(pool, list, from->layers, from->value));
    return CINFER_OK;
}

cinfer_status ci_options_copy(const cinfer_options *from, cinfer_options **copy) {
    CI_TRY(cinfer_options_create(copy));
    if (!from)
        return CINFER_OK;
    cinfer_options *to = *copy;
    *to = *from;
    to->pool = (ci_pool){0};
    if (!copy_list(&to->pool, &to->precisions) && !copy_list(&to->pool, &to->backends) &&
        !copy_list(&to->pool, &to->outputs))
        return CINFER_OK;
    cinfer_options_free(to);
    *copy = NULL;
    return CINFER_ERROR_MEMORY;
}

int ci_output_count(const cinfer_model *model, const cinfer_options *options) {
    int count = 0;
    for (const ci_choice *choice = options->outputs; choice; choice = choice->next)
        count++;
    return count ? count : model->output_count;
}

cinfer_status cinfer_options_set_device(cinfer_options *options, const char *device) {
    if (!options || !device)
        return null_argument();
    char *end = NULL;
    const long index =
        !strncmp(device, "cuda:", 5) && isdigit((unsigned char)device[5]) ? strtol(device + 5, &end, 10) : 0;
    if (!strcmp(device, "auto"))
        options->device = CI_DEVICE_AUTO;
    else if (!strcmp(device, "cpu"))
        options->device = CI_DEVICE_CPU;
    else if (!strcmp(device, "cuda") || (end && !*end && index <= MAX_DEVICE))
        options->device = (int)index;
    else
        return ci_fail(CINFER_ERROR_ARGUMENT, "device \"%s\" is not auto, cpu, cuda or cuda:N", device);
    return CINFER_OK;
}

static int index_among(const char *const *names, int first, const char *name) {
    for (int i = first; names[i]; i++)
        if (!strcmp(names[i], name))
            return i;
    return -1;
}

cinfer_status cinfer_options_set_precision(cinfer_options *options, const char *layers, const char *precision) {
    if (!options || !precision)
        return null_argument();
    const int value = index_among(ci_precision_names, CI_FP32, precision);
    if (value < 0)
        return ci_fail(CINFER_ERROR_ARGUMENT, "precision \"%s\" is not fp32, tf32, fp16, bf16, int8 or fp8", precision);
    if (layers)
        return append(&options->pool, &options->precisions, layers, value);
    options->precision = (ci_precision)value;
    return CINFER_OK;
}

cinfer_status cinfer_options_set_backend(cinfer_options *options, const char *layers, const char *backend) {
    if (!options || !backend)
        return null_argument();
    const int value = index_among(ci_backend_names, CI_AUTO, backend);
    if (value < 0)
        return ci_fail(CINFER_ERROR_ARGUMENT, "backend \"%s\" is not auto, native, cudnn, cublas or cpu", backend);
    if (layers)
        return append(&options->pool, &options->backends, layers, value);
    options->backend = (ci_backend)value;
    return CINFER_OK;
}

cinfer_status cinfer_options_set_tune(cinfer_options *options, int tune) {
    if (!options)
        return null_argument();
    options->tune = tune != 0;
    return CINFER_OK;
}

cinfer_status cinfer_options_set_threads(cinfer_options *options, int threads) {
    if (!options)
        return null_argument();
    if (threads < 0 || threads > MAX_THREADS)
        return ci_fail(CINFER_ERROR_ARGUMENT, "threads is %d, but must be from 0 to %d", threads, MAX_THREADS);
    options->threads = threads;
    return CINFER_OK;
}

cinfer_status cinfer_options_add_output(cinfer_options *options, const char *layer) {
    if (!options || !layer)
        return null_argument();
    return append(&options->pool, &options->outputs, layer, 0);
}
