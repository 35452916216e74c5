/* The caller's own CUDA buffers and streams, and the GPU's memory. */
#include "support.h"

#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#define assert_cuda(call) assert_int_equal(call, cudaSuccess)

/* Each pattern has its own input and output. They start 4 bytes off alignment, as a caller's may. */
static float *inputs, *outputs;
static cudaStream_t stream;

static int make_buffers(void **state) {
    (void)state;
    float x[PATTERNS][PIXELS];
    for (int i = 0; i < PATTERNS; i++)
        fill_pattern(x[i], i);
    if (cudaMalloc((void **)&inputs, 4 * sizeof x))
        return 1;
    outputs = ++inputs + 2 * (size_t)PATTERNS * PIXELS;
    return cudaMemcpy(inputs, x, sizeof x, cudaMemcpyHostToDevice) ||
           cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking);
}

static void clear_outputs(void) {
    assert_cuda(cudaMemset(outputs, 0, sizeof(float[PATTERNS][CLASSES])));
    assert_cuda(cudaDeviceSynchronize());
}

static cinfer_status run_on_device(cinfer_net *net, size_t pattern, bool blocking) {
    cinfer_tensor input = tiny_input(inputs + pattern * PIXELS, 1),
                  output = tiny_output(outputs + pattern * CLASSES, 1);
    input.memory = output.memory = CINFER_DEVICE;
    return blocking ? cinfer_net_run(net, &input, 1, &output, 1)
                    : cinfer_net_run_async(net, &input, 1, &output, 1, stream);
}

/* Reads through `reader`, and waits for no other stream. */
static int count_answers(cudaStream_t reader) {
    float y[PATTERNS][CLASSES];
    int right = 0;
    assert_cuda(cudaMemcpyAsync(y, outputs, sizeof y, cudaMemcpyDeviceToHost, reader));
    assert_cuda(cudaStreamSynchronize(reader));
    for (int i = 0; i < PATTERNS; i++)
        right += is_answer(y[i], i);
    return right;
}

static cinfer_net *warm_net(void) {
    cinfer_net *net = tiny_net();
    assert_ok(run_on_device(net, 0, true));
    clear_outputs();
    return net;
}

TEST(pointers_may_change_on_every_run) {
    cinfer_net *net = warm_net();
    for (int blocking = 0; blocking < 2; blocking++) {
        clear_outputs();
        for (size_t run = 0; run < PATTERNS; run++)
            assert_ok(run_on_device(net, run * 3 % PATTERNS, blocking));
        assert_int_equal(count_answers(stream), PATTERNS);
    }
    cinfer_net_free(net);
}

/* Holds a stream until the test opens the gate. If the library waits for that stream, the gate gives up. */
static atomic_bool gate_open, gate_gave_up;
static void CUDART_CB wait_at_gate(void *unused) {
    (void)unused;
    for (int milliseconds = 0; !gate_open && !gate_gave_up; milliseconds++) {
        gate_gave_up = milliseconds > 3000;
        usleep(1000);
    }
}

static void hold(cudaStream_t held) {
    gate_open = gate_gave_up = false;
    assert_cuda(cudaLaunchHostFunc(held, wait_at_gate, NULL));
}

TEST(all_work_is_on_the_callers_stream) {
    cinfer_net *net = warm_net();
    hold(stream); /* nothing may happen early, and the call must not wait */
    for (size_t i = 0; i < PATTERNS; i++)
        assert_ok(run_on_device(net, i, false));
    usleep(20000);
    assert_int_equal(count_answers(cudaStreamLegacy), 0);
    gate_open = true;
    assert_int_equal(count_answers(stream), PATTERNS);
    assert_false(gate_gave_up);

    clear_outputs();
    hold(cudaStreamLegacy); /* and nothing may depend on the default stream */
    for (size_t i = 0; i < PATTERNS; i++)
        assert_ok(run_on_device(net, i, false));
    assert_int_equal(count_answers(stream), PATTERNS);
    gate_open = true;
    assert_cuda(cudaDeviceSynchronize());
    assert_false(gate_gave_up);
    cinfer_net_free(net);
}

static void *open_gate_soon(void *unused) {
    usleep(50000);
    gate_open = true;
    return unused;
}

TEST(a_frame_is_read_after_the_work_on_its_stream) {
    static const char json[] = JSON({
        "format" : "cinfer",
        "version" : 1,
        "inputs" : [ {"name" : "x", "shape" : [ 1, 1, 1, 1 ], "image" : {}} ],
        "layers" : [ {"name" : "y", "type" : "copy"} ],
        "outputs" : [ {"layer" : "y"} ]
    });
    cinfer_model *model;
    cinfer_image *image;
    assert_ok(cinfer_model_load_memory(json, sizeof json - 1, NULL, 0, &model));
    cinfer_net *net = net_of(model);
    const cinfer_frame frame = {CINFER_PIXELS_GRAY, 1, 1, {outputs}, .memory = CINFER_DEVICE, .stream = stream};
    assert_ok(cinfer_image_from_frame(&frame, &image));
    float value = -1;
    const cinfer_tensor tensor = {&value, .rank = 4, .shape = {1, 1, 1, 1}};
    clear_outputs();
    assert_ok(cinfer_net_preprocess(net, &image, 1, &tensor));
    assert_true(value == 0);

    pthread_t opener;
    hold(stream);
    assert_cuda(cudaMemsetAsync(outputs, 255, 1, stream));
    assert_int_equal(pthread_create(&opener, NULL, open_gate_soon, NULL), 0);
    assert_ok(cinfer_net_preprocess(net, &image, 1, &tensor));
    pthread_join(opener, NULL);
    assert_true(value == 1);
    cinfer_image_free(image);
    cinfer_net_free(net);
}

TEST(a_prepared_run_can_join_the_callers_graph) {
    cinfer_net *net = warm_net();
    cudaGraph_t graph;
    cudaGraphExec_t launcher;
    assert_cuda(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal)); /* which forbids allocating and waiting */
    const cinfer_status status = run_on_device(net, 5, false);
    assert_cuda(cudaStreamEndCapture(stream, &graph));
    assert_ok(status);
    assert_int_equal(count_answers(stream), 0);
    assert_cuda(cudaGraphInstantiate(&launcher, graph, 0));
    assert_cuda(cudaGraphLaunch(launcher, stream));
    assert_int_equal(count_answers(stream), 1);
    assert_cuda(cudaGraphExecDestroy(launcher));
    assert_cuda(cudaGraphDestroy(graph));
    cinfer_net_free(net);
}

/* Makes a net, gives it two shapes and frees it. */
static void *live_briefly(void *succeeded) {
    cinfer_net *net = tiny_net();
    cinfer_tensor input = tiny_input(NULL, 1), output = {.memory = CINFER_DEVICE};
    input.memory = CINFER_DEVICE;
    *(bool *)succeeded = !cinfer_net_prepare(net, &input, 1, &output, 1);
    input.shape[0] = 64;
    *(bool *)succeeded &= !cinfer_net_prepare(net, &input, 1, &output, 1);
    cinfer_net_free(net);
    return NULL;
}

TEST(a_new_shape_or_a_freed_net_waits_for_no_other_work) {
    bool succeeded;
    live_briefly(&succeeded); /* the driver may wait while it loads kernels */
    for (int i = 0; i < 2; i++) {
        hold(i ? cudaStreamLegacy : stream);
        live_briefly(&succeeded);
        gate_open = true;
        assert_cuda(cudaDeviceSynchronize());
        assert_true(succeeded);
        assert_false(gate_gave_up);
    }
}

TEST(a_freed_net_waits_for_its_own_run) {
    cinfer_net *net = warm_net();
    hold(stream);
    assert_ok(run_on_device(net, 2, false));
    cinfer_net_free(net);
    assert_true(gate_gave_up);
    assert_int_equal(count_answers(cudaStreamLegacy), 1);
}

TEST(another_threads_capture_survives) {
    bool succeeded = false;
    pthread_t other;
    cudaGraph_t graph;
    assert_cuda(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    assert_cuda(cudaMemsetAsync(outputs, 0, 4, stream));
    assert_int_equal(pthread_create(&other, NULL, live_briefly, &succeeded), 0);
    assert_int_equal(pthread_join(other, NULL), 0);
    assert_cuda(cudaStreamEndCapture(stream, &graph));
    assert_cuda(cudaGraphDestroy(graph));
    assert_true(succeeded);
}

#define DRIVER(name) ((__typeof__(name) *)dlsym(dlopen("libcuda.so.1", RTLD_NOW), #name))

TEST(the_callers_context_is_left_as_it_was) {
    CUcontext usual, own, after;
    CUresult (*create)(CUcontext *, unsigned, CUdevice) = dlsym(dlopen("libcuda.so.1", RTLD_NOW), "cuCtxCreate_v2");
    assert_int_equal(DRIVER(cuCtxGetCurrent)(&usual), 0);
    assert_int_equal(create(&own, 0, 0), 0);
    for (int i = 0; i < 2; i++) {
        assert_int_equal(DRIVER(cuCtxSetCurrent)(i ? NULL : own), 0);
        while (i && !DRIVER(cuCtxPopCurrent_v2)(&after)) {
        }
        cinfer_net *net = tiny_net();
        assert_true(answers_rightly(net, 0, 2));
        cinfer_net_free(net);
        assert_int_equal(DRIVER(cuCtxGetCurrent)(&after), 0);
        assert_ptr_equal(after, i ? NULL : own);
    }
    assert_int_equal(DRIVER(cuCtxDestroy_v2)(own), 0);
    assert_int_equal(DRIVER(cuCtxSetCurrent)(usual), 0);
}

/* Moves each element one place towards the front, which shows the order in which they lie. */
static int rotate(void *calls, const cinfer_tensor *in, int count, const cinfer_tensor *out, void *given_stream) {
    ++*(int *)calls;
    float *from = in[0].data, *to = out->data;
    return count != 1 || in[0].memory != CINFER_DEVICE ||
           cudaMemcpyAsync(to, from + 1, 5 * sizeof *to, cudaMemcpyDeviceToDevice, given_stream) ||
           cudaMemcpyAsync(to + 5, from, sizeof *to, cudaMemcpyDeviceToDevice, given_stream);
}

TEST(a_custom_layer_is_called_on_every_run_unless_it_can_be_captured) {
    for (int kind = 0; kind < 4; kind++) {
        const unsigned flags = kind % 2 ? CINFER_CUSTOM_CAPTURABLE : 0;
        int calls = 0;
        cinfer_model *model;
        cinfer_net *net;
        cinfer_options *options = device_options();
        assert_ok(build_custom(same_shape, rotate, &calls, flags, &model));
        assert_ok(cinfer_options_set_precision(options, NULL, kind / 2 ? "fp16" : "fp32"));
        assert_ok(cinfer_net_create(model, options, &net));
        for (int run = 0; run < 5; run++) {
            float x[6] = {(float)run, 10, 20, 30, 40, 50}, y[6];
            const cinfer_tensor input = {.data = x, .rank = 4, .shape = {1, 2, 1, 3}};
            const cinfer_tensor output = {.data = y, .rank = 4, .shape = {1, 2, 1, 3}};
            calls = 0;
            assert_ok(cinfer_net_run(net, &input, 1, &output, 1));
            for (int i = 0; i < 6; i++)
                assert_true(y[i] == x[(i + 1) % 6]);
            if (run)
                assert_int_equal(calls, flags ? 0 : 1);
        }
        cinfer_net_free(net);
        cinfer_options_free(options);
        cinfer_model_free(model);
    }
}

static size_t free_bytes(void) {
    size_t available, total;
    assert_cuda(cudaMemGetInfo(&available, &total));
    return available;
}

TEST(a_hundred_rounds_leave_device_memory_level) {
    size_t before = 0;
    for (int round = -3; round < 100; round++) {
        if (round == 0)
            before = free_bytes();
        cinfer_net *net = warm_net();
        assert_true(answers_rightly(net, round + 3, 256));
        cinfer_net_free(net);
    }
    assert_true(free_bytes() >= before);
}

TEST(exhausted_memory_is_an_error_that_passes) {
    cinfer_tensor input = tiny_input(NULL, 1 << 19), output = {.memory = CINFER_DEVICE};
    input.memory = CINFER_DEVICE;
    cinfer_net *net = warm_net(); /* the driver keeps the kernels that it loads, so they are loaded before counting */
    assert_true(answers_rightly(net, 0, 2));
    assert_ok(cinfer_net_prepare(net, &input, 1, &output, 1));
    cinfer_net_free(net);

    const size_t before = free_bytes();
    net = warm_net();
    void *hog;
    assert_cuda(cudaMalloc(&hog, before - ((size_t)256 << 20)));
    assert_refused(cinfer_net_prepare(net, &input, 1, &output, 1), CINFER_ERROR_MEMORY, "memory");
    assert_true(answers_rightly(net, 0, 2));
    assert_cuda(cudaFree(hog));
    assert_ok(cinfer_net_prepare(net, &input, 1, &output, 1));
    cinfer_net_free(net);
    assert_true(free_bytes() >= before);
}

static int compare_floats(const void *a, const void *b) {
    return (*(const float *)a > *(const float *)b) - (*(const float *)a < *(const float *)b);
}

static float median(float *values, size_t count) {
    qsort(values, count, sizeof *values, compare_floats);
    return values[count / 2];
}

static double now_ms(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return 1e3 * (double)time.tv_sec + 1e-6 * (double)time.tv_nsec;
}

TEST(a_blocking_call_adds_at_most_15_microseconds) {
    enum { RUNS = 500 };
    cinfer_net *net = warm_net();
    float times[RUNS];
    cudaEvent_t start, stop;
    assert_cuda(cudaEventCreate(&start));
    assert_cuda(cudaEventCreate(&stop));
    for (int run = 0; run < 50; run++) { /* queued behind the gate, so that no launch cost counts as GPU time */
        hold(stream);
        assert_cuda(cudaEventRecord(start, stream));
        assert_ok(run_on_device(net, 0, false));
        assert_cuda(cudaEventRecord(stop, stream));
        gate_open = true;
        assert_cuda(cudaEventSynchronize(stop));
        assert_cuda(cudaEventElapsedTime(&times[run], start, stop));
    }
    const float gpu = 1e3f * median(times, 50);
    float added[2];
    const size_t before = free_bytes();
    for (size_t changing = 0; changing < 2; changing++) {
        for (size_t run = 0; run < RUNS; run++) {
            const double begun = now_ms();
            assert_ok(run_on_device(net, changing * run % PATTERNS, true));
            times[run] = (float)(now_ms() - begun);
        }
        added[changing] = 1e3f * median(times, RUNS) - gpu;
    }
    print_message("GPU time %.1f us; a blocking call adds %.1f us, or %.1f us with new pointers\n", gpu, added[0],
                  added[1]);
    assert_true(free_bytes() == before);
    assert_true(added[0] <= 15 && added[1] <= 15);
    assert_cuda(cudaEventDestroy(start));
    assert_cuda(cudaEventDestroy(stop));
    cinfer_net_free(net);
}

int main(int argc, char **argv) {
    take_device(argc, argv);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(pointers_may_change_on_every_run),
        cmocka_unit_test(a_blocking_call_adds_at_most_15_microseconds),
        cmocka_unit_test(all_work_is_on_the_callers_stream),
        cmocka_unit_test(a_frame_is_read_after_the_work_on_its_stream),
        cmocka_unit_test(a_prepared_run_can_join_the_callers_graph),
        cmocka_unit_test(a_new_shape_or_a_freed_net_waits_for_no_other_work),
        cmocka_unit_test(a_freed_net_waits_for_its_own_run),
        cmocka_unit_test(another_threads_capture_survives),
        cmocka_unit_test(the_callers_context_is_left_as_it_was),
        cmocka_unit_test(a_custom_layer_is_called_on_every_run_unless_it_can_be_captured),
        cmocka_unit_test(a_hundred_rounds_leave_device_memory_level),
        cmocka_unit_test(exhausted_memory_is_an_error_that_passes),
    };
    return cmocka_run_group_tests(tests, make_buffers, NULL);
}
