/* cinfer: neural-network inference on NVIDIA GPUs and CPUs. This is the only public header.
 *
 * A call that can fail returns a status; cinfer_last_error() then gives the cause. The library never prints, exits
 * or aborts. Unless a comment says otherwise, it keeps no pointer that you pass in, and a pointer that it returns
 * lives as long as the handle that you asked. Every *_free call accepts NULL. */
#ifndef CINFER_H
#define CINFER_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif
#pragma GCC visibility push(default)

/* ---------------------------------------------------------------- errors */

/* Later releases may add values: treat every one but CINFER_OK as a failure. */
typedef enum cinfer_status {
    CINFER_OK = 0,
    CINFER_ERROR_ARGUMENT = 1,    /* a null handle, a wrong shape, an unknown option value */
    CINFER_ERROR_FILE = 2,        /* a file can't be read or written */
    CINFER_ERROR_FORMAT = 3,      /* a model, weight file or image breaks its format's rules, or a limit */
    CINFER_ERROR_UNSUPPORTED = 4, /* a valid request that this build, device or backend can't meet */
    CINFER_ERROR_MEMORY = 5,      /* host or device memory ran out */
    CINFER_ERROR_DEVICE = 6,      /* the GPU is absent or has failed */
    CINFER_ERROR_OVERFLOW = 7,    /* finite input gave a non-finite result in fp16 */
    CINFER_ERROR_VALUE = 8        /* the input led to an index out of range, or to an integer division by zero */
} cinfer_status;

/* The message of this thread's latest failure. It lives until the thread's next failure. */
const char *cinfer_last_error(void);
const char *cinfer_version(void);

/* ---------------------------------------------------------------- tensors */

#define CINFER_MAX_RANK 8

typedef enum cinfer_dtype {
    CINFER_FLOAT32 = 0,
    CINFER_FLOAT16 = 1,
    CINFER_UINT8 = 2,
    CINFER_INT32 = 3,
    CINFER_INT64 = 4,
    CINFER_BOOL = 5,       /* one byte, 0 or 1 */
    CINFER_OWN_DTYPE = 255 /* for an output of cinfer_net_prepare, which puts in the result's own type */
} cinfer_dtype;
typedef enum cinfer_layout { CINFER_NCHW = 0 /* row-major, any rank */, CINFER_NHWC = 1 /* rank 4 */ } cinfer_layout;
typedef enum cinfer_memory { CINFER_HOST = 0, CINFER_DEVICE = 1 } cinfer_memory;

/* Densely packed elements that you own. A zeroed struct means float32, row-major, on the host. */
typedef struct cinfer_tensor {
    void *data;
    cinfer_dtype dtype;
    cinfer_layout layout;
    cinfer_memory memory;
    int rank;
    int64_t shape[CINFER_MAX_RANK]; /* PyTorch's logical order (N, C, H, W), whatever the layout */
} cinfer_tensor;

/* ---------------------------------------------------------------- models: immutable, shareable between threads */

typedef struct cinfer_model cinfer_model;

typedef enum cinfer_task {
    CINFER_TASK_NONE = 0,
    CINFER_TASK_CLASSIFY = 1,
    CINFER_TASK_DETECT = 2,
    CINFER_TASK_SEGMENT = 3,
    CINFER_TASK_IMAGE = 4 /* the output is a picture, and has no findings */
} cinfer_task;

cinfer_status cinfer_model_load(const char *path, cinfer_model **model);
/* `weights` holds a safetensors file, or is NULL. Labels must be listed in the JSON itself. Both are copied. */
cinfer_status cinfer_model_load_memory(const char *json, size_t json_size, const void *weights, size_t weights_size,
                                       cinfer_model **model);
/* Nets keep their model alive, so you may free it once they exist. */
void cinfer_model_free(cinfer_model *model);

/* Queries give 0 or NULL for a null model or an index out of range. */
int cinfer_model_input_count(const cinfer_model *model);
const char *cinfer_model_input_name(const cinfer_model *model, int input);
/* Returns the rank. A size that the caller chooses, such as the batch, is -1. */
int cinfer_model_input_shape(const cinfer_model *model, int input, int64_t shape[CINFER_MAX_RANK]);
/* CINFER_FLOAT32 for an input that takes floats. One of another type takes any, and rounds and saturates it. */
cinfer_dtype cinfer_model_input_dtype(const cinfer_model *model, int input);
int cinfer_model_output_count(const cinfer_model *model);
const char *cinfer_model_output_name(const cinfer_model *model, int output);
cinfer_task cinfer_model_task(const cinfer_model *model, int output);
int cinfer_model_label_count(const cinfer_model *model, int output);
const char *cinfer_model_label(const cinfer_model *model, int output, int index);
/* The file's "metadata" as JSON text, or NULL. */
const char *cinfer_model_metadata(const cinfer_model *model);

/* ---------------------------------------------------------------- building a model in C */

typedef struct cinfer_builder cinfer_builder;

cinfer_status cinfer_builder_create(cinfer_builder **builder);
/* Each `json` is one object, written as in the model file's "inputs", "layers" or "outputs". */
cinfer_status cinfer_builder_add_input(cinfer_builder *builder, const char *json);
cinfer_status cinfer_builder_add_layer(cinfer_builder *builder, const char *json);
cinfer_status cinfer_builder_add_output(cinfer_builder *builder, const char *json);
/* Copies one row-major host tensor, or every tensor of a safetensors file. */
cinfer_status cinfer_builder_add_weight(cinfer_builder *builder, const char *name, const cinfer_tensor *weight);
cinfer_status cinfer_builder_load_weights(cinfer_builder *builder, const char *path);

/* A custom layer's callbacks return 0 on success. `shape` fills in the output's rank and shape. `run` gets row-major
 * float32 tensors in the net's memory, and on a GPU enqueues its work on `stream`, a cudaStream_t. */
typedef int (*cinfer_shape_callback)(void *user, const cinfer_tensor *inputs, int input_count, cinfer_tensor *output);
typedef int (*cinfer_run_callback)(void *user, const cinfer_tensor *inputs, int input_count,
                                   const cinfer_tensor *output, void *stream);
/* `run` only enqueues the same work each time, so it may be recorded in a CUDA graph instead of being called. */
#define CINFER_CUSTOM_CAPTURABLE 1u
/* `json` has "name" and, if needed, "inputs". `user` must outlive the model and its nets. */
cinfer_status cinfer_builder_add_custom_layer(cinfer_builder *builder, const char *json, cinfer_shape_callback shape,
                                              cinfer_run_callback run, void *user, unsigned flags);

/* Checks the graph and makes a model of it. Free the builder afterwards, whatever the result. */
cinfer_status cinfer_builder_finish(cinfer_builder *builder, cinfer_model **model);
void cinfer_builder_free(cinfer_builder *builder);

/* ---------------------------------------------------------------- options */

typedef struct cinfer_options cinfer_options;

cinfer_status cinfer_options_create(cinfer_options **options);
void cinfer_options_free(cinfer_options *options);
/* "auto" (the default: the first GPU, else the CPU), "cpu", "cuda" or "cuda:N". */
cinfer_status cinfer_options_set_device(cinfer_options *options, const char *device);
/* "fp32", "tf32", "fp16" or "bf16", or in a quantised model "int8" or "fp8", for the layers that match the glob
 * `layers`, or for the net if that is NULL. The default is the model's. The CPU always computes in fp32. */
cinfer_status cinfer_options_set_precision(cinfer_options *options, const char *layers, const char *precision);
/* "auto", "native", "cudnn", "cublas" or "cpu". A choice for named layers must be met; with `layers` NULL it applies
 * wherever that backend can serve. Of two globs that match, the later wins. */
cinfer_status cinfer_options_set_backend(cinfer_options *options, const char *layers, const char *backend);
/* Non-zero: choose kernels by timing them, and keep the times in a cache. */
cinfer_status cinfer_options_set_tune(cinfer_options *options, int tune);
/* Threads for layers on the CPU, and for packing weights. 0, the default, is one for each core that the process may
 * use. */
cinfer_status cinfer_options_set_threads(cinfer_options *options, int threads);
/* Makes a layer's result an output of the net. The layers that you add replace the model's outputs. */
cinfer_status cinfer_options_add_output(cinfer_options *options, const char *layer);

/* ---------------------------------------------------------------- devices */

/* Fails, with the reason, when there is no usable GPU. */
cinfer_status cinfer_device_count(int *count);
/* Starts the GPU, which takes a quarter of a second once in a process, and describes it as a JSON object. The text
 * lives until this thread's next such call. */
cinfer_status cinfer_device_describe(int index, const char **json);

/* ---------------------------------------------------------------- nets: a model on one device, one thread at a time */

typedef struct cinfer_net cinfer_net;

/* `options` may be NULL. */
cinfer_status cinfer_net_create(const cinfer_model *model, const cinfer_options *options, cinfer_net **net);
/* A net for another thread, with the same options. The two share their packed weights. */
cinfer_status cinfer_net_clone(const cinfer_net *net, cinfer_net **clone);
/* Waits for the net's work. */
void cinfer_net_free(cinfer_net *net);

/* The CUDA device's index, or -1 on the CPU. */
int cinfer_net_device(const cinfer_net *net);
/* Why "auto" chose the CPU, or what its GPU lacks for the model; else NULL. */
const char *cinfer_net_notice(const cinfer_net *net);
int cinfer_net_output_count(const cinfer_net *net);

/* Does all the planning, tuning and allocation that a run with such tensors needs, and fills in the rank and shape of
 * each output. No `data` is read. A net keeps the 16 shapes that it used last. */
cinfer_status cinfer_net_prepare(cinfer_net *net, const cinfer_tensor *inputs, int input_count, cinfer_tensor *outputs,
                                 int output_count);
/* Runs and waits, after any work on CUDA's default stream. Outputs have the shapes that cinfer_net_prepare gives. */
cinfer_status cinfer_net_run(cinfer_net *net, const cinfer_tensor *inputs, int input_count,
                             const cinfer_tensor *outputs, int output_count);
/* Enqueues a run on `stream`, a cudaStream_t, and returns. All tensors are on the device and must live until the
 * work is done. Runs of one net share storage: keep them on one stream, or order the streams yourself. */
cinfer_status cinfer_net_run_async(cinfer_net *net, const cinfer_tensor *inputs, int input_count,
                                   const cinfer_tensor *outputs, int output_count, void *stream);

/* These three take the shapes and formats of `inputs`, and read no `data`. Reports are JSON objects, which may gain
 * keys; the text lives until the net's next report. */
cinfer_status cinfer_net_describe(cinfer_net *net, const cinfer_tensor *inputs, int input_count, const char **json);
/* As cinfer_net_describe, with the time of each step. */
cinfer_status cinfer_net_profile(cinfer_net *net, const cinfer_tensor *inputs, int input_count, const char **json);
/* Warms up, then times `runs` whole runs on random input in the net's own memory. */
cinfer_status cinfer_net_bench(cinfer_net *net, const cinfer_tensor *inputs, int input_count, int runs,
                               float *milliseconds);

/* ---------------------------------------------------------------- images: immutable, shareable between threads */

typedef struct cinfer_image cinfer_image;

/* Eight bits a channel. Alpha is ignored. The last two have one U and one V for each 2x2 pixels, rounding up. */
typedef enum cinfer_pixel_format {
    CINFER_PIXELS_RGB = 0,
    CINFER_PIXELS_BGR = 1,
    CINFER_PIXELS_RGBA = 2,
    CINFER_PIXELS_BGRA = 3,
    CINFER_PIXELS_GRAY = 4,
    CINFER_PIXELS_NV12 = 5, /* a plane of Y, and one of U and V in turn */
    CINFER_PIXELS_I420 = 6  /* planes of Y, U and V */
} cinfer_pixel_format;

/* How YUV becomes RGB. Y runs from 16 to 235, or at full range from 0 to 255. */
typedef enum cinfer_yuv { CINFER_BT601 = 0, CINFER_BT709 = 1, CINFER_BT601_FULL = 2, CINFER_BT709_FULL = 3 } cinfer_yuv;

/* Pixels as a camera, a video decoder or an image library holds them. Zero what you don't set. */
typedef struct cinfer_frame {
    cinfer_pixel_format format;
    int width, height;
    const void *planes[3]; /* a later one that is NULL follows the one before it */
    size_t strides[3];     /* bytes from row to row; 0 means no gap, or for U and V one in proportion to Y's */
    cinfer_yuv yuv;
    int orientation; /* EXIF's, from 1 to 8, or 0 */
    cinfer_memory memory;
    void *stream; /* on the device: a cudaStream_t. Each use of the pixels follows its work so far */
} cinfer_frame;

/* JPEG, PNG, WebP, TIFF, BMP, GIF and PNM are told apart by their content. */
cinfer_status cinfer_image_load(const char *path, cinfer_image **image);
cinfer_status cinfer_image_decode(const void *bytes, size_t size, cinfer_image **image);
/* Copies the pixels. Rows start `stride` bytes apart; 0 means no gap. */
cinfer_status cinfer_image_from_pixels(const void *pixels, cinfer_pixel_format format, int width, int height,
                                       size_t stride, cinfer_image **image);
/* Likewise. YUV is converted to RGB. A frame on the device is not copied: its pixels and stream must last while calls
 * use the image, which only a net on that GPU takes. */
cinfer_status cinfer_image_from_frame(const cinfer_frame *frame, cinfer_image **image);
void cinfer_image_free(cinfer_image *image);

/* The image format that a file's first 32 bytes announce, such as "JPEG" or "HEIC", readable or not; else NULL. */
const char *cinfer_image_format(const void *bytes, size_t size);
/* A file's stored size, from its header alone. */
cinfer_status cinfer_image_measure(const void *bytes, size_t size, int *width, int *height);

/* The shape that the model's recipe gives an image: [1, channels, height, width], or with the channels last if the
 * input has them there. With `image` NULL, the shape that it gives a square one. */
cinfer_status cinfer_model_image_shape(const cinfer_model *model, const cinfer_image *image, int64_t shape[4]);
/* Applies the recipe on the net's device, and waits. `tensor` has that shape, with `count` for its first size. */
cinfer_status cinfer_net_preprocess(cinfer_net *net, cinfer_image *const *images, int count,
                                    const cinfer_tensor *tensor);

/* ---------------------------------------------------------------- results: one batch's, one thread at a time */

typedef struct cinfer_results cinfer_results;

/* Runs images as one batch, and waits. The recipe must give them all one shape. They may be fewer than a fixed batch
 * size. Results may outlive the net. */
cinfer_status cinfer_net_predict(cinfer_net *net, cinfer_image *const *images, int count, cinfer_results **results);
/* The same, but a GPU may keep the outputs that the findings come from, whose raw `data` is then NULL. */
cinfer_status cinfer_net_predict_findings(cinfer_net *net, cinfer_image *const *images, int count,
                                          cinfer_results **results);
/* cinfer_net_predict for tensors, whose first input then stands for the images. */
cinfer_status cinfer_net_predict_tensors(cinfer_net *net, const cinfer_tensor *inputs, int input_count,
                                         cinfer_results **results);
void cinfer_results_free(cinfer_results *results);

/* A raw output, as row-major float32 on the host. Row i of its first axis belongs to image i. */
const cinfer_tensor *cinfer_results_output(const cinfer_results *results, int output);
/* The same, but one of integers or booleans has its own type. */
const cinfer_tensor *cinfer_results_own_output(const cinfer_results *results, int output);
cinfer_task cinfer_results_task(const cinfer_results *results, int output);

/* Some of an image's pixels, in COCO's run-length form: down each column from the left, the lengths of the runs that
 * are outside and inside by turns. The first may be 0. */
typedef struct cinfer_mask {
    int width, height;
    int run_count;
    const uint32_t *runs;
} cinfer_mask;

/* Of `pixels`, which has a byte for each of the image's, row by row, sets those inside the mask to `value`. */
void cinfer_mask_paint(const cinfer_mask *mask, uint8_t value, uint8_t *pixels);

/* Only the library makes these, so later releases may add members at the end. */
typedef struct cinfer_finding {
    int index;         /* of the class */
    const char *label; /* NULL if the output has no labels */
    double score;      /* for segment, the class's share of the pixels */
    float box[4];      /* detect: left, top, right and bottom, in the image's pixels */
    int64_t pixels;    /* how many of the image's pixels its mask has */

    /* Each is NULL unless the output gives it. Places are in the image's pixels. */
    const cinfer_mask *mask; /* of the object, or for segment of the class */
    const float *xywhr;      /* an oriented box's centre, width, height and clockwise angle; `box` encloses it */
    const float *keypoints;  /* x, y and score of each */
    int keypoint_count;
} cinfer_finding;

/* One image's top classes, its boxes, or the classes in its mask, by the output's task: the best first, and at most
 * `limit` unless that is 0. The list lives until the next such call on these results. */
cinfer_status cinfer_results_find(cinfer_results *results, int output, int row, int limit,
                                  const cinfer_finding *const **findings, int *count);
/* The size that boxes, masks and drawings refer to: the image's, once the recipe has turned it upright. */
cinfer_status cinfer_results_size(const cinfer_results *results, int row, int *width, int *height);
/* Fills in the class of each of those pixels, row by row: the segmenter's, or that of the best object whose mask has
 * it. It is -1 where there is no such object, or the recipe cropped it away. */
cinfer_status cinfer_results_mask(const cinfer_results *results, int output, int row, int32_t *classes);
/* Fills in that many RGB pixels with `image`, the one of this row, under its findings. */
cinfer_status cinfer_results_draw(const cinfer_results *results, int output, int row, const cinfer_image *image,
                                  uint8_t *rgb);
/* An output as a picture at the image's scale, without the recipe's padding. Describes it in `picture`, as [height,
 * width, channels] on the host, and then fills in `data` unless that is NULL. The task "image" gives uint8 grey, RGB or
 * RGBA; one with masks, int32 as cinfer_results_mask; and one plane without a task, such as a depth map, float32. */
cinfer_status cinfer_results_picture(const cinfer_results *results, int output, int row, cinfer_tensor *picture);

/* ---------------------------------------------------------------- pipelines: many inputs, answered in order */

/* Decodes inputs on threads of its own, and runs those of one shape in batches. Any threads may submit at once, and
 * one at a time may take. */
typedef struct cinfer_pipeline cinfer_pipeline;

typedef enum cinfer_pipeline_setting {
    CINFER_PIPELINE_BATCH = 0,    /* the most inputs in a run; 0, the default, goes by their size and the device */
    CINFER_PIPELINE_DEADLINE = 1, /* microseconds that a ready input waits for a fuller batch: 10000, or -1 for ever */
    CINFER_PIPELINE_DECODERS = 2, /* the most threads that decode; 0, the default, is one for each core */
    CINFER_PIPELINE_MEMORY = 3,   /* bytes of inputs in flight: 1 GiB. One that needs more goes through alone */
    CINFER_PIPELINE_KEEP_INPUT = 4,    /* 1: answers have the pre-processed input */
    CINFER_PIPELINE_FINDINGS_ONLY = 5, /* 1: as with cinfer_net_predict_findings */
    CINFER_PIPELINE_JPEG_DECODER = 6   /* a cinfer_jpeg_decoder */
} cinfer_pipeline_setting;

/* Each gives the same pixels for a sound file. A JPEG that the GPU's hardware can't decode exactly goes to the CPU. */
typedef enum cinfer_jpeg_decoder {
    CINFER_JPEG_AUTO = 0, /* the CPU, and in a long job the GPU too, if it can */
    CINFER_JPEG_CPU = 1,
    CINFER_JPEG_GPU = 2 /* from the first file on. Without nvJPEG or the hardware, that is a fatal error */
} cinfer_jpeg_decoder;

/* Only the library makes these, so later releases may add members at the end. */
typedef struct cinfer_answer {
    void *tag;                  /* as submitted */
    cinfer_status status;       /* unless it is CINFER_OK, only the next two members are set */
    const char *error;          /* which doesn't name the input */
    int fatal;                  /* the model or the device is at fault, so other inputs will fail too */
    cinfer_results *results;    /* of the input's batch */
    int row, row_count;         /* the input's place there, and the batch's size */
    const cinfer_image *image;  /* for cinfer_results_draw; NULL for a tensor */
    const cinfer_tensor *input; /* the batch's, if it is kept */
    int decoded_on_gpu;
} cinfer_answer;

/* The model has one input. Decoding starts with the first submission, and running with the first net. */
cinfer_status cinfer_pipeline_create(const cinfer_model *model, cinfer_pipeline **pipeline);
/* Takes over a net of that model, whatever the result. Each batch goes to the next free net. */
cinfer_status cinfer_pipeline_add_net(cinfer_pipeline *pipeline, cinfer_net *net);
cinfer_status cinfer_pipeline_set(cinfer_pipeline *pipeline, cinfer_pipeline_setting setting, int64_t value);
/* Drops whatever is unanswered, and waits only for the decoding and the runs that have begun. */
void cinfer_pipeline_free(cinfer_pipeline *pipeline);

/* These never wait, and copy only structs: a path, bytes, pixels or elements must stay as they are until their answer
 * is taken or the pipeline is freed. What is wrong with an input is told in its answer. */
cinfer_status cinfer_pipeline_submit_file(cinfer_pipeline *pipeline, const char *path, void *tag);
cinfer_status cinfer_pipeline_submit_bytes(cinfer_pipeline *pipeline, const void *bytes, size_t size, void *tag);
cinfer_status cinfer_pipeline_submit_frame(cinfer_pipeline *pipeline, const cinfer_frame *frame, void *tag);
/* A batch of one, row-major and on the host, as float32 or in the type of the model's input. No recipe is applied. */
cinfer_status cinfer_pipeline_submit_tensor(cinfer_pipeline *pipeline, const cinfer_tensor *tensor, void *tag);
/* Likewise, but `data` is not used: if the shape fits, a decoder thread has `read` write the elements, in the
 * tensor's type. That returns NULL, or the input's error. */
typedef const char *(*cinfer_read_callback)(void *tag, float *elements);
cinfer_status cinfer_pipeline_submit_reader(cinfer_pipeline *pipeline, const cinfer_tensor *tensor,
                                            cinfer_read_callback read, void *tag);
/* Waits up to that long, or with -1 for ever, until the pipeline is short of work and within its memory, or closed.
 * Returns whether it is. Submit only then, and an endless source is read no faster than its answers are taken. */
int cinfer_pipeline_wait_for_room(cinfer_pipeline *pipeline, int milliseconds);
/* What has been submitted no longer waits for later inputs to fill its batch. */
void cinfer_pipeline_flush(cinfer_pipeline *pipeline);
/* Likewise, and further submissions fail. */
void cinfer_pipeline_close(cinfer_pipeline *pipeline);

/* The next answer in the order of submission, which lives until the next such call. NULL once that many milliseconds
 * have passed (-1 is for ever), and at once if the pipeline is closed and has given every answer. */
const cinfer_answer *cinfer_pipeline_take(cinfer_pipeline *pipeline, int milliseconds);

#pragma GCC visibility pop
#ifdef __cplusplus
}
#endif
#endif
