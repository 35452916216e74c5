/* What the API tests share: a tiny model, eight inputs for it, and PyTorch's answers to them. */
#pragma once

#include <cinfer.h>

#include <setjmp.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stddef.h>

#include <cmocka.h>

#define TINY FIXTURES "tiny.json"
#define JSON(...) #__VA_ARGS__
#define TEST(name) static void name(__attribute__((unused)) void **state)

enum { CHANNELS = 3, SIDE = 8, PIXELS = CHANNELS * SIDE * SIDE, CLASSES = 4, PATTERNS = 8, SKIPPED = 77 };

/* "cpu" or "cuda", from the command line. */
extern const char *device;
/* Ends the program as skipped if the device is absent. */
void take_device(int argc, char **argv);
bool on_gpu(void);

#define assert_ok(call)                                                                                                \
    do {                                                                                                               \
        if ((call) != CINFER_OK)                                                                                       \
            fail_msg("%s: %s", #call, cinfer_last_error());                                                            \
    } while (0)

/* The call must give this status, and a message that holds `words`. */
#define assert_refused(call, status, words) check_refusal(call, status, words, __FILE__, __LINE__)
void check_refusal(cinfer_status got, cinfer_status wanted, const char *words, const char *file, int line);

cinfer_options *device_options(void);
/* These free the model, which the net keeps alive. */
cinfer_net *net_of(cinfer_model *model);
cinfer_net *tiny_net(void);

cinfer_tensor tiny_input(void *data, int batch);
cinfer_tensor tiny_output(void *data, int batch);
/* One image. Any two patterns' answers differ by 0.019 or more. */
void fill_pattern(float *pixels, int pattern);
bool is_answer(const float *scores, int pattern);
/* Runs a batch of patterns from `first` on. It asserts nothing, so any thread may call it. */
cinfer_status run_patterns(cinfer_net *net, int first, int batch, bool *right);
bool answers_rightly(cinfer_net *net, int first, int batch);

/* A shape callback: the output has the first input's shape. */
int same_shape(void *user, const cinfer_tensor *inputs, int input_count, cinfer_tensor *output);
/* x [batch, 2, 1, 3] -> a 1x1 pool, whose result is channels-last -> the custom layer "mine" -> relu. */
cinfer_status build_custom(cinfer_shape_callback shape, cinfer_run_callback run, void *user, unsigned flags,
                           cinfer_model **model);

/* Free the result. */
char *read_file(const char *path, size_t *size);
