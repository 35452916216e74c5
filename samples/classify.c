/* classify MODEL IMAGE: prints an image's five best classes. */
#include <cinfer.h>

#include <stdio.h>

int main(int argc, char **argv) {
    if (argc != 3) {
        fprintf(stderr, "usage: %s MODEL.json IMAGE\n", argv[0]);
        return 2;
    }
    cinfer_model *model = NULL;
    cinfer_net *net = NULL;
    cinfer_image *image = NULL;
    cinfer_results *results = NULL;
    const cinfer_finding *const *top = NULL;
    int count = 0;

    const int failed = cinfer_model_load(argv[1], &model) || cinfer_net_create(model, NULL, &net) ||
                       cinfer_image_load(argv[2], &image) || cinfer_net_predict(net, &image, 1, &results) ||
                       cinfer_results_find(results, 0, 0, 5, &top, &count);
    if (failed)
        fprintf(stderr, "%s\n", cinfer_last_error());
    for (int i = 0; i < count; i++)
        printf("%6.2f%%  %4d  %s\n", 100 * top[i]->score, top[i]->index, top[i]->label ? top[i]->label : "");

    cinfer_results_free(results);
    cinfer_image_free(image);
    cinfer_net_free(net);
    cinfer_model_free(model);
    return failed;
}
