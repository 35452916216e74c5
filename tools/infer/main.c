/* infer: the command. */
#include "arguments.h"

#include <malloc.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

static void *start_gpu(void *device) {
    const char *colon = strchr(device, ':'), *description;
    /* If this fails, so does creating the net, which reports it. */
    cinfer_device_describe(colon ? (int)strtol(colon + 1, NULL, 10) : 0, &description);
    return NULL;
}

/* Starting a GPU takes longer than reading the model and the first images, so they go on meanwhile. */
static void start_gpus(const arguments *args) {
    for (int i = 0; i < args->device_count; i++) {
        pthread_t thread;
        if (strcmp(args->devices[i], "cpu") != 0 && !pthread_create(&thread, NULL, start_gpu, (void *)args->devices[i]))
            pthread_detach(thread);
    }
}

cinfer_net *create_net(const arguments *args, const cinfer_model *model, int device) {
    cinfer_net *net;
    require(cinfer_options_set_device(args->options, args->devices[device]));
    require(cinfer_net_create(model, args->options, &net));
    if (cinfer_net_notice(net))
        say("%s%s", cinfer_net_device(net) < 0 ? "running on the CPU: " : "", cinfer_net_notice(net));
    return net;
}

/* By default glibc hands each freed image back to the system, and the next one pays a fault for every page. With a heap
 * for each decoder, each would keep the most that it ever held. */
static void keep_freed_memory(void) {
#ifdef M_MMAP_THRESHOLD
    mallopt(M_MMAP_THRESHOLD, 4 << 20);
    mallopt(M_TRIM_THRESHOLD, 32 << 20);
    mallopt(M_ARENA_MAX, 1);
#endif
}

int main(int argc, char **argv) {
    static arguments args;
    setvbuf(stderr, NULL, _IOLBF, BUFSIZ);
    parse_arguments(argc, argv, &args);
    if (args.verb == DEVICES)
        leave(devices_command(&args));

    keep_freed_memory();
    start_gpus(&args);
    cinfer_model *model;
    require(cinfer_model_load(args.model, &model));
    int (*const commands[])(const arguments *, const cinfer_model *) = {[RUN] = run_command,
                                                                        [INFO] = info_command,
                                                                        [BENCH] = bench_command,
                                                                        [PROFILE] = profile_command,
                                                                        [EVAL] = eval_command};
    const int status = commands[args.verb](&args, model);
    if (args.verb == PROFILE && fflush(stdout) == 0)
        return status; /* a profiler that follows the NVTX ranges writes its report in an exit handler */
    leave(status);
}
