/* info, bench, profile and devices. */
#include "arguments.h"

#include <cJSON.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

/* A net, and made-up inputs for it. */
typedef struct {
    cinfer_net *net;
    cinfer_tensor *inputs;
    int input_count;
} subject;

/* ---------------------------------------------------------------- inputs */

static void choose_shape(const arguments *args, const cinfer_model *model, int index, int64_t batch,
                         cinfer_tensor *input) {
    int64_t *shape = input->shape, by_recipe[4];
    input->rank = cinfer_model_input_shape(model, index, shape);
    const char *name = cinfer_model_input_name(model, index);
    const bool batched = input->rank && (shape[0] < 0 || index == 0);
    if (index < args->shape_count) {
        const numbers *given = &args->shapes[index];
        if (given->count != input->rank && given->count != input->rank - 1)
            usage_error("--shape has %d sizes, but input \"%s\" has rank %d", given->count, name, input->rank);
        memcpy(shape + input->rank - given->count, given->at, (size_t)given->count * sizeof *shape);
    } else if (cinfer_model_image_shape(model, NULL, by_recipe) == CINFER_OK) {
        for (int axis = 1; axis < 4; axis++)
            shape[axis] = shape[axis] < 0 ? by_recipe[axis] : shape[axis];
    }
    if (batched && (batch || shape[0] < 0))
        shape[0] = batch ? batch : 1;
    for (int axis = 0; axis < input->rank; axis++)
        if (shape[axis] < 0)
            usage_error("input \"%s\" leaves the size of axis %d open: give its sizes with --shape", name, axis);
}

static void choose_format(const subject *s, bool half) {
    for (int i = 0; i < s->input_count; i++) {
        const bool image = half && s->inputs[i].rank == 4;
        s->inputs[i].dtype = image ? CINFER_FLOAT16 : CINFER_FLOAT32;
        s->inputs[i].layout = image ? CINFER_NHWC : CINFER_NCHW;
        s->inputs[i].memory = cinfer_net_device(s->net) < 0 ? CINFER_HOST : CINFER_DEVICE;
    }
}

static const cJSON *member(const cJSON *object, const char *key) {
    return cJSON_GetObjectItemCaseSensitive(object, key);
}
static double number(const cJSON *object, const char *key) { return cJSON_GetNumberValue(member(object, key)); }
static const char *text(const cJSON *object, const char *key) {
    const char *value = cJSON_GetStringValue(member(object, key));
    return value ? value : "";
}

static cJSON *report(const subject *s, bool timed) {
    const char *json;
    require((timed ? cinfer_net_profile : cinfer_net_describe)(s->net, s->inputs, s->input_count, &json));
    return allocated(cJSON_Parse(json));
}

static subject subject_of(const arguments *args, const cinfer_model *model) {
    subject s = {.input_count = cinfer_model_input_count(model)};
    if (args->shape_count > s.input_count)
        usage_error("--shape is given %d times, but the model has %d inputs", args->shape_count, s.input_count);
    s.inputs = allocated(calloc((size_t)s.input_count, sizeof *s.inputs));
    s.net = create_net(args, model, 0);
    return s;
}

static bool has_16_bits(const char *precision) { return !strstr(precision, "32"); }

/* Plans for a batch size, or 0 for the model's own, and gives the description. A 16-bit net on a GPU gets images as it
 * would from a decoder there, in fp16 and channels-last. Only the description tells a model's own precision. */
static cJSON *plan(const arguments *args, const cinfer_model *model, const subject *s, int64_t batch) {
    for (int i = 0; i < s->input_count; i++)
        choose_shape(args, model, i, batch, &s->inputs[i]);
    const bool half = cinfer_net_device(s->net) >= 0 && (!args->precision || has_16_bits(args->precision));
    choose_format(s, half);
    cJSON *description = report(s, false);
    if (!half || has_16_bits(text(description, "precision")))
        return description;
    cJSON_Delete(description);
    choose_format(s, false);
    return report(s, false);
}

/* ---------------------------------------------------------------- printing */

/* Through put_json_string, since names may hold any bytes. */
static void put_json(const cJSON *value) {
    if (cJSON_IsString(value)) {
        put_json_string(value->valuestring);
    } else if (cJSON_IsNumber(value)) {
        put_json_number(value->valuedouble, 15);
    } else if (cJSON_IsArray(value) || cJSON_IsObject(value)) {
        const bool keyed = cJSON_IsObject(value);
        putchar(keyed ? '{' : '[');
        for (const cJSON *part = value->child; part; part = part->next) {
            if (keyed)
                printf("\"%s\": ", part->string);
            put_json(part);
            fputs(part->next ? ", " : "", stdout);
        }
        putchar(keyed ? '}' : ']');
    } else {
        fputs(cJSON_IsBool(value) ? (cJSON_IsTrue(value) ? "true" : "false") : "null", stdout);
    }
}

static int put_json_line(const cJSON *value) {
    put_json(value);
    putchar('\n');
    return 0;
}

static void put_shape_column(const cJSON *object) {
    int columns = 0;
    const cJSON *size;
    cJSON_ArrayForEach(size, member(object, "shape")) columns +=
        printf("%s%.0f", columns ? "x" : "", size->valuedouble);
    printf("%*s", columns < 18 ? 18 - columns : 1, "");
}

static int widest(const cJSON *list, const char *key, int least) {
    const cJSON *entry;
    cJSON_ArrayForEach(entry, list) least = (int)fmax(least, fmin((double)strlen(text(entry, key)), 60));
    return least;
}

static void put_column(const char *value, int width) {
    put_text(stdout, value, width);
    fputs("  ", stdout);
}

static void put_heading(const arguments *args, const subject *s, const cJSON *description) {
    put_text(stdout, args->model, 0);
    printf(" on %s in %s, with input ", text(description, "device"), text(description, "precision"));
    put_shape(stdout, s->inputs[0].shape, s->inputs[0].rank);
    fputs("\n\n", stdout);
}

/* ---------------------------------------------------------------- commands */

int info_command(const arguments *args, const cinfer_model *model) {
    const subject s = subject_of(args, model);
    const cJSON *description = plan(args, model, &s, args->batches.at[0]);
    if (args->json)
        return put_json_line(description);

    const cJSON *layers = member(description, "layers"), *steps = member(description, "steps"), *entry;
    const int step_count = cJSON_GetArraySize(steps);
    const cJSON **by_index = allocated(calloc((size_t)step_count + 1, sizeof(const cJSON *)));
    double flops = 0;
    int index = 0;
    cJSON_ArrayForEach(entry, steps) {
        by_index[index++] = entry;
        flops += number(entry, "flops");
    }

    put_heading(args, &s, description);
    const int name_width = widest(layers, "name", 5), type_width = widest(layers, "type", 4);
    printf("%-*s  %-*s  %-18s%10s  %-7s  %4s  %s\n", name_width, "layer", type_width, "type", "shape", "parameters",
           "backend", "step", "implementation");
    cJSON_ArrayForEach(entry, layers) {
        put_column(text(entry, "name"), name_width);
        put_column(text(entry, "type"), type_width);
        put_shape_column(entry);
        printf("%10.0f", number(entry, "parameters"));
        const int step = (int)number(entry, "step");
        if (step >= 0 && step < step_count)
            printf("  %-7s  %4d  %s%s", text(entry, "backend"), step, text(by_index[step], "implementation"),
                   cJSON_GetArraySize(member(by_index[step], "layers")) > 1 ? " (fused)" : "");
        putchar('\n');
    }
    printf("\n%d layers in %d steps, %.0f parameters, %.4g GFLOP\n", cJSON_GetArraySize(layers), step_count,
           number(description, "parameters"), flops / 1e9);
    printf("memory: %.2f MB of weights, %.2f MB of activations and scratch\n",
           number(description, "weight_bytes") / 1e6, number(description, "arena_bytes") / 1e6);
    free((void *)by_index);
    return 0;
}

static void put_step_layers(const cJSON *step) {
    const cJSON *names = member(step, "layers");
    const int count = cJSON_GetArraySize(names);
    if (count)
        put_text(stdout, names->child->valuestring, 0);
    if (count > 1) {
        fputs(count > 2 ? " ... " : ", ", stdout);
        put_text(stdout, cJSON_GetArrayItem(names, count - 1)->valuestring, 0);
    }
    if (count > 2)
        printf(" (%d)", count);
}

int profile_command(const arguments *args, const cinfer_model *model) {
    const subject s = subject_of(args, model);
    cJSON_Delete(plan(args, model, &s, args->batches.at[0]));
    cJSON *profile = report(&s, true);
    const cJSON *steps = member(profile, "steps"), *step;
    if (args->json) {
        put_json_line(profile);
    } else {
        double total = 0;
        cJSON_ArrayForEach(step, steps) total += number(step, "microseconds");
        put_heading(args, &s, profile);
        const int width = widest(steps, "implementation", 14), variants = widest(steps, "variant_name", 7);
        printf("step         us   share  TFLOP/s     GB/s  x floor  %-*s  %-*s  %-18slayers\n", width, "implementation",
               variants, "variant", "shape");
        int index = 0;
        cJSON_ArrayForEach(step, steps) {
            const double time = fmax(number(step, "microseconds"), 1e-3);
            printf("%4d %10.1f %6.1f%% %8.2f %8.0f %8.1f  %-*s  %-*s  ", index++, time, 100 * time / total,
                   number(step, "flops") / time / 1e6, number(step, "bytes") / time / 1e3,
                   time / number(step, "roofline_microseconds"), width, text(step, "implementation"), variants,
                   text(step, "variant_name"));
            put_shape_column(step);
            put_step_layers(step);
            putchar('\n');
        }
        printf("\n%d steps, %.1f us in all\n", index, total);
    }
    cJSON_Delete(profile);
    cinfer_net_free(s.net);
    free(s.inputs);
    return 0;
}

static int ascending(const void *a, const void *b) {
    return (*(const float *)a > *(const float *)b) - (*(const float *)a < *(const float *)b);
}

static void bench_one(const arguments *args, const subject *s) {
    int runs = args->runs;
    if (!runs) {
        float once;
        require(cinfer_net_bench(s->net, s->inputs, s->input_count, 1, &once));
        runs = (int)fmin(fmax(1000 / once, 5), 1000);
    }
    float *times = allocated(malloc((size_t)runs * sizeof *times));
    require(cinfer_net_bench(s->net, s->inputs, s->input_count, runs, times));
    qsort(times, (size_t)runs, sizeof *times, ascending);
    const double median = ((double)times[(runs - 1) / 2] + times[runs / 2]) / 2, p99 = times[(99 * runs - 1) / 100];
    free(times);

    const long long batch = s->inputs[0].rank ? s->inputs[0].shape[0] : 1;
    printf(args->json
               ? "{\"batch\": %lld, \"median_ms\": %.6g, \"p99_ms\": %.6g, \"images_per_s\": %.6g, \"runs\": %d}\n"
               : "%5lld %11.4f %11.4f %11.1f %7d\n",
           batch, median, p99, 1000 * (double)batch / fmax(median, 1e-6), runs);
    fflush(stdout);
}

int bench_command(const arguments *args, const cinfer_model *model) {
    const subject s = subject_of(args, model);
    for (int i = 0; i == 0 || i < args->batches.count; i++) {
        cJSON *description = plan(args, model, &s, args->batches.at[i]);
        if (i == 0 && !args->json) {
            put_heading(args, &s, description);
            puts("batch   median ms      p99 ms    images/s    runs");
        }
        cJSON_Delete(description);
        bench_one(args, &s);
    }
    return 0;
}

int devices_command(const arguments *args) {
    int count = 0, status = 0;
    if (cinfer_device_count(&count) != CINFER_OK) {
        say("%s", cinfer_last_error());
        count = 0;
    }
    for (int i = 0; i < count; i++) {
        const char *json;
        if (cinfer_device_describe(i, &json) != CINFER_OK) {
            say("cuda:%d: %s", i, cinfer_last_error());
            status = EXIT_FAILED;
            continue;
        }
        cJSON *gpu = allocated(cJSON_Parse(json));
        char name[32];
        snprintf(name, sizeof name, "cuda:%d", i);
        allocated(cJSON_AddStringToObject(gpu, "device", name));
        if (args->json)
            put_json_line(gpu);
        else
            printf("%-7s %s, sm_%.0f, %.0f multiprocessors, %.1f GiB\n", name, text(gpu, "name"),
                   number(gpu, "capability"), number(gpu, "multiprocessors"), number(gpu, "memory_bytes") / (1 << 30));
        cJSON_Delete(gpu);
    }
    puts(args->json ? "{\"device\": \"cpu\"}" : "cpu");
    return status;
}
