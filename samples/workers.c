/* workers MODEL IMAGE...: classifies images on four threads, each with its own clone of one net. */
#include "check.h"

#include <pthread.h>
#include <stdatomic.h>

enum { WORKERS = 4 };

static char **paths;
static int path_count;
static atomic_int next_path, failures;

static void classify(cinfer_net *net, const char *path) {
    cinfer_image *image = NULL;
    cinfer_results *results = NULL;
    const cinfer_finding *const *top;
    int count;
    if (cinfer_image_load(path, &image) || cinfer_net_predict(net, &image, 1, &results) ||
        cinfer_results_find(results, 0, 0, 1, &top, &count)) {
        fprintf(stderr, "%s\n", cinfer_last_error()); /* each thread has its own message */
        failures++;
    } else if (count) {
        printf("%s: %d %s\n", path, top[0]->index, top[0]->label ? top[0]->label : "");
    }
    cinfer_results_free(results);
    cinfer_image_free(image);
}

static void *work(void *net) {
    for (int i = next_path++; i < path_count; i = next_path++)
        classify(net, paths[i]);
    return NULL;
}

int main(int argc, char **argv) {
    if (argc < 3) {
        fprintf(stderr, "usage: %s MODEL.json IMAGE...\n", argv[0]);
        return 2;
    }
    paths = argv + 2;
    path_count = argc - 2;

    cinfer_model *model;
    cinfer_options *options;
    cinfer_net *nets[WORKERS];
    check(cinfer_model_load(argv[1], &model));
    check(cinfer_options_create(&options));
    check(cinfer_options_set_threads(options, 1)); /* on the CPU, the workers are the parallelism */
    check(cinfer_net_create(model, options, &nets[0]));
    cinfer_options_free(options);
    cinfer_model_free(model);
    for (int i = 1; i < WORKERS; i++)
        check(cinfer_net_clone(nets[0], &nets[i]));

    pthread_t threads[WORKERS];
    for (int i = 0; i < WORKERS; i++)
        if (pthread_create(&threads[i], NULL, work, nets[i])) {
            fprintf(stderr, "can't start a thread\n");
            return 1;
        }
    for (int i = 0; i < WORKERS; i++) {
        pthread_join(threads[i], NULL);
        cinfer_net_free(nets[i]);
    }
    return failures != 0;
}
