/* stream MODEL < PATHS: the best finding of each image that standard input names, at the speed of the command. */
#include "check.h"

#include <pthread.h>
#include <string.h>

/* The pipeline borrows each path, which comes back as its answer's tag. */
static void *submit_paths(void *pipeline) {
    char line[4096];
    while (cinfer_pipeline_wait_for_room(pipeline, -1) && fgets(line, sizeof line, stdin)) {
        char *path = strndup(line, strcspn(line, "\r\n"));
        check(cinfer_pipeline_submit_file(pipeline, path, path));
    }
    cinfer_pipeline_close(pipeline);
    return NULL;
}

static int print(const cinfer_answer *answer) {
    const char *path = answer->tag;
    const cinfer_finding *const *top;
    int count;
    if (answer->status || cinfer_results_find(answer->results, 0, answer->row, 1, &top, &count)) {
        fprintf(stderr, "%s: %s\n", path, answer->status ? answer->error : cinfer_last_error());
        return 1;
    }
    if (count)
        printf("%s: %d %s\n", path, top[0]->index, top[0]->label ? top[0]->label : "");
    return 0;
}

int main(int argc, char **argv) {
    if (argc != 2) {
        fprintf(stderr, "usage: %s MODEL.json < PATHS\n", argv[0]);
        return 2;
    }
    cinfer_model *model;
    cinfer_pipeline *pipeline;
    cinfer_net *net;
    pthread_t submitter;
    check(cinfer_model_load(argv[1], &model));
    check(cinfer_pipeline_create(model, &pipeline));
    check(cinfer_pipeline_set(pipeline, CINFER_PIPELINE_DEADLINE, 100000));
    check(cinfer_pipeline_set(pipeline, CINFER_PIPELINE_FINDINGS_ONLY, 1));
    if (pthread_create(&submitter, NULL, submit_paths, pipeline)) {
        fprintf(stderr, "can't start a thread\n");
        return 1;
    }
    check(cinfer_net_create(model, NULL, &net)); /* the first images are decoded while the GPU starts */
    check(cinfer_pipeline_add_net(pipeline, net));

    int failed = 0;
    for (const cinfer_answer *answer; (answer = cinfer_pipeline_take(pipeline, -1)); free(answer->tag))
        failed |= print(answer);
    pthread_join(submitter, NULL);
    cinfer_pipeline_free(pipeline);
    cinfer_model_free(model);
    return failed;
}
