/* cuda_frames MODEL: runs frames that are already on the GPU, on the program's own stream. It waits only at the end.
 * A memset stands in for the decoder or camera that would fill the frames. */
#include "check.h"

#include <cuda_runtime_api.h>

enum { FRAMES = 8, RING = 3 };

static void check_cuda(cudaError_t error) {
    if (error != cudaSuccess) {
        fprintf(stderr, "%s\n", cudaGetErrorString(error));
        exit(1);
    }
}

static size_t element_count(const cinfer_tensor *tensor) {
    size_t count = 1;
    for (int axis = 0; axis < tensor->rank; axis++)
        count *= (size_t)tensor->shape[axis];
    return count;
}

int main(int argc, char **argv) {
    if (argc != 2) {
        fprintf(stderr, "usage: %s MODEL.json\n", argv[0]);
        return 2;
    }
    cinfer_model *model;
    cinfer_options *options;
    cinfer_net *net;
    check(cinfer_model_load(argv[1], &model));
    check(cinfer_options_create(&options));
    check(cinfer_options_set_device(options, "cuda"));
    check(cinfer_net_create(model, options, &net));

    /* Interleaved half-precision pixels in, floats out. Preparing does all allocation and gives the output's shape. */
    cinfer_tensor input = {.dtype = CINFER_FLOAT16, .layout = CINFER_NHWC, .memory = CINFER_DEVICE, .rank = 4};
    cinfer_tensor output = {.memory = CINFER_DEVICE};
    check(cinfer_model_image_shape(model, NULL, input.shape));
    check(cinfer_net_prepare(net, &input, 1, &output, 1));
    const size_t frame_bytes = element_count(&input) * 2, scores = element_count(&output);

    cudaStream_t stream;
    char *ring;
    float *results;
    check_cuda(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    check_cuda(cudaMalloc((void **)&ring, RING * frame_bytes));
    check_cuda(cudaMalloc((void **)&results, FRAMES * scores * sizeof *results));
    for (size_t frame = 0; frame < FRAMES; frame++) {
        input.data = ring + frame % RING * frame_bytes; /* the pointers may change on every run */
        output.data = results + frame * scores;
        check_cuda(cudaMemsetAsync(input.data, 0x30 + (int)frame, frame_bytes, stream));
        check(cinfer_net_run_async(net, &input, 1, &output, 1, stream));
    }
    check_cuda(cudaStreamSynchronize(stream));

    for (size_t frame = 0; frame < FRAMES; frame++) {
        float first;
        check_cuda(cudaMemcpy(&first, results + frame * scores, sizeof first, cudaMemcpyDeviceToHost));
        printf("frame %zu: the first output is %g\n", frame, first);
    }
    cinfer_net_free(net);
    cinfer_options_free(options);
    cinfer_model_free(model);
    check_cuda(cudaFree(results));
    check_cuda(cudaFree(ring));
    check_cuda(cudaStreamDestroy(stream));
    return 0;
}
