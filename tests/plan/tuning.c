/* Whole nets on a GPU, real or emulated: random graphs against the CPU, and the tuning cache. */
#include "branchy.h"

#include "formats/file.h"

#include <glob.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { ELEMENTS = 2 * 64 * 5 * 5 };

static char folder[] = "/tmp/cinfer-tuning-XXXXXX", cache_file[256];

static cinfer_net *net_for(const cinfer_model *model, const char *device, const char *precision, bool tune) {
    cinfer_options *options;
    cinfer_net *net;
    assert_ok(cinfer_options_create(&options));
    assert_ok(cinfer_options_set_device(options, device));
    assert_ok(cinfer_options_set_precision(options, NULL, precision));
    assert_ok(cinfer_options_set_backend(options, NULL, strcmp(device, "cpu") ? "native" : "cpu"));
    assert_ok(cinfer_options_set_tune(options, tune));
    assert_ok(cinfer_net_create(model, options, &net));
    cinfer_options_free(options);
    return net;
}

/* Checks a run against the CPU's, and gives the plan's description. Free that. */
static char *run_rightly(const cinfer_model *model, cinfer_tensor input, const char *precision, bool tune) {
    static float x[ELEMENTS], y[2][ELEMENTS];
    const char *description = "";
    char *kept = NULL;
    for (int i = 0; i < ELEMENTS; i++)
        x[i] = sinf((float)(i * i % 1009));
    input.data = x;
    for (int gpu = 0; gpu < 2; gpu++) {
        cinfer_net *net = net_for(model, gpu ? "cuda" : "cpu", precision, tune);
        cinfer_tensor output = input;
        output.data = memset(y[gpu], 0, sizeof y[gpu]);
        assert_ok(cinfer_net_run(net, &input, 1, &output, 1));
        assert_ok(cinfer_net_describe(net, &input, 1, &description));
        free(kept);
        kept = strndup(description, (size_t)(strstr(description, "\"weight_bytes") - description));
        cinfer_net_free(net);
    }
    double error = 0, size = 0;
    for (int i = 0; i < ELEMENTS; i++)
        error += pow(y[1][i] - y[0][i], 2), size += pow(y[0][i], 2);
    if (!(size > 0 && sqrt(error / size) <= (strcmp(precision, "fp32") ? 1e-2 : 1e-5)))
        fail_msg("an error of %g in %s: %s", sqrt(error / size), precision, kept);
    return kept;
}

static void random_graphs_agree_with_the_cpu(void **state) {
    (void)state;
    for (unsigned seed = 0; seed < 60; seed++) {
        cinfer_tensor input;
        cinfer_model *model = branchy_model(seed, 2, 5, &input);
        free(run_rightly(model, input, (const char *[]){"fp16", "fp32", "tf32"}[seed % 3], seed < 2));
        cinfer_model_free(model);
    }
}

static void empty_cache(void) {
    glob_t files;
    snprintf(cache_file, sizeof cache_file, "%s/cinfer/tuning/*", folder);
    for (size_t i = 0; (i || !glob(cache_file, 0, NULL, &files)) && i < files.gl_pathc; i++)
        unlink(files.gl_pathv[i]);
    globfree(&files);
}

static char *read_cache(ci_pool *pool) {
    glob_t files;
    char *text;
    size_t size;
    snprintf(cache_file, sizeof cache_file, "%s/cinfer/tuning/*", folder);
    assert_int_equal(glob(cache_file, 0, NULL, &files), 0);
    assert_int_equal(files.gl_pathc, 1);
    snprintf(cache_file, sizeof cache_file, "%s", files.gl_pathv[0]);
    globfree(&files);
    assert_ok(ci_text_read(pool, cache_file, 1 << 24, &text, &size));
    return text;
}

static void write_cache(const char *text, size_t size) {
    FILE *file = fopen(cache_file, "w");
    assert_int_equal(fwrite(text, 1, size, file), size);
    fclose(file);
}

static void assert_plan(const cinfer_model *model, cinfer_tensor input, bool tune, const char *wanted) {
    char *got = run_rightly(model, input, "fp16", tune);
    assert_string_equal(got, wanted);
    free(got);
}

#define PRODUCTS(kernel)                                                                                               \
    "{\"name\": \"a\", \"type\": \"conv2d\", \"out_channels\": 64, " kernel                                            \
    "}, {\"name\": \"b\", \"type\": \"conv2d\", \"out_channels\": 64, \"kernel\": 1}"

static void the_cache_is_reused_unless_it_is_stale_or_damaged(void **state) {
    (void)state;
    ci_pool pool = {0};
    const cinfer_tensor input = {.rank = 4, .shape = {2, 64, 5, 5}};
    cinfer_model *model = model_of(PRODUCTS("\"kernel\": 3, \"padding\": 1"), "b", &input);
    empty_cache();
    char *estimated = run_rightly(model, input, "fp16", false), *tuned = run_rightly(model, input, "fp16", true);

    /* Reused: nothing is timed again, and a run without tuning gets the same plan. */
    const char *whole = read_cache(&pool);
    assert_plan(model, input, true, tuned);
    assert_plan(model, input, false, tuned);
    assert_string_equal(read_cache(&pool), whole);

    /* Damaged: a changed time doesn't count, nor does a line that was cut short. */
    char *changed = read_cache(&pool);
    for (char *at = changed; (at = strstr(at, " ns,")); at++)
        at[-1] = at[-1] == '1' ? '2' : '1';
    write_cache(changed, strlen(changed));
    assert_plan(model, input, false, estimated);
    write_cache(whole, 20);
    assert_plan(model, input, false, estimated);
    char *retuned = run_rightly(model, input, "fp16", true);
    const char *repaired = read_cache(&pool);
    assert_plan(model, input, true, retuned);
    assert_string_equal(read_cache(&pool), repaired);
    cinfer_model_free(model);

    /* Stale: the same names with another filter are timed afresh. */
    model = model_of(PRODUCTS("\"kernel\": 3, \"padding\": 2, \"dilation\": 2"), "b", &input);
    free(run_rightly(model, input, "fp16", true));
    assert_true(strlen(read_cache(&pool)) > strlen(repaired));
    cinfer_model_free(model);
    free(estimated), free(tuned), free(retuned);
    ci_pool_free(&pool);
}

static double weight_bytes(int layers, const char *device) {
    char text[8192] = "", last[8];
    for (int i = 1; i <= layers; i++)
        snprintf(text + strlen(text), sizeof text - strlen(text),
                 "%s{\"name\": \"%d\", \"type\": \"dense\", \"out_features\": 256, \"weights\": \"w\"}",
                 i > 1 ? "," : "", i);
    snprintf(last, sizeof last, "%d", layers);
    const cinfer_tensor input = {.rank = 2, .shape = {16, 256}};
    cinfer_model *model = model_of(text, last, &input);
    cinfer_net *net = net_for(model, device, "fp16", false);
    const char *description;
    assert_ok(cinfer_net_describe(net, &input, 1, &description));
    const double bytes = strtod(strchr(strstr(description, "\"weight_bytes"), ':') + 1, NULL);
    cinfer_net_free(net);
    cinfer_model_free(model);
    return bytes;
}

static void a_shared_weight_is_packed_once(void **state) {
    (void)state;
    assert_true(weight_bytes(100, "cuda") == weight_bytes(1, "cuda"));
    assert_true(weight_bytes(100, "cpu") == weight_bytes(1, "cpu"));
}

int main(void) {
    int count;
    if (cinfer_device_count(&count)) {
        puts(cinfer_last_error());
        return 77;
    }
    if (!mkdtemp(folder) || setenv("XDG_CACHE_HOME", folder, 1))
        return 1;
    const struct CMUnitTest tests[] = {cmocka_unit_test(random_graphs_agree_with_the_cpu),
                                       cmocka_unit_test(the_cache_is_reused_unless_it_is_stale_or_damaged),
                                       cmocka_unit_test(a_shared_weight_is_packed_once)};
    const int failures = cmocka_run_group_tests(tests, NULL, NULL);
    empty_cache();
    for (char *slash; (slash = strrchr(cache_file, '/')) >= cache_file + strlen(folder); rmdir(cache_file))
        *slash = 0;
    return failures;
}
