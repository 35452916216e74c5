#include "arguments.h"

#include "listing.h"

#include <ctype.h>
#include <getopt.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static const char help[] =
    "Runs a neural network on images or tensors, on an NVIDIA GPU or the CPU.\n"
    "\n"
    "Usage:\n"
    "  infer MODEL.json INPUT...     images, folders, .npy tensors or Y4M video; - reads paths or video\n"
    "  infer info MODEL.json         layers, shapes, parameters, fusions, backends and memory\n"
    "  infer bench MODEL.json        median and p99 latency, and images a second\n"
    "  infer profile MODEL.json      time, TFLOP/s and GB/s of each step\n"
    "  infer eval MODEL.json DATA    top-1, top-5 and loss on class folders, or on IDX images and labels\n"
    "  infer devices                 the GPUs that can be used\n"
    "\n"
    "How to run:\n"
    "  --device auto|cpu|cuda[:N]    cuda:0,cuda:1 spreads batches over both (default: auto)\n"
    "  --precision [LAYER=]NAME      fp32, tf32, fp16, bf16, int8 or fp8 (default: the model's)\n"
    "  --backend [LAYER=]NAME        auto, native, cudnn, cublas or cpu; repeatable, and LAYER may be a glob\n"
    "  --tune                        choose kernels by timing them; the times are cached\n"
    "  --batch N                     inputs in one run; bench takes a list, such as 1,32,256\n"
    "  --deadline MS                 how long an input waits for a fuller batch (default: 100 with -, else no limit)\n"
    "  --threads N                   for decoding, and for layers on the CPU (default: one a core)\n"
    "  --decoder auto|cpu|gpu        what decodes JPEGs; auto adds the GPU's hardware in a long job (default: auto)\n"
    "  --yuv bt601|bt709             the colours of a video, which Y4M doesn't state (default: bt601)\n"
    "  --output LAYER                take that layer as the output; repeatable\n"
    "  --shape C,H,W                 info, bench, profile: an input's sizes, where the model leaves them open\n"
    "  --runs N                      bench: timed runs for each batch size (default: about a second's worth)\n"
    "\n"
    "What to write:\n"
    "  --top K                       how many results to show (default: 5 classes; all boxes)\n"
    "  --json                        one JSON object a line\n"
    "  --save OUT.npy                the first output, raw, with a row for each input\n"
    "  --save-input IN.npy           the pre-processed input, likewise\n"
    "  --save OUT.png                a class mask, depth map or image; later inputs go to OUT-2.png and so on\n"
    "  --draw OUT.png                boxes, masks or keypoints over the image, numbered likewise\n"
    "  --draw OUT.y4m                the same, as the frames of a video\n"
    "  --help, --version\n"
    "\n"
    "Examples:\n"
    "  infer resnet50.json cat.jpg\n"
    "  find photos -name '*.jpg' | infer resnet50.json - --json\n"
    "  ffmpeg -i clip.mp4 -pix_fmt yuv420p -f yuv4mpegpipe - | infer detr.json - --json\n"
    "  infer bench resnet50.json --batch 1,32,256 --precision fp16\n"
    "\n"
    "The exit status is 0, 1 if anything failed, or 2 for wrong usage.\n";

static const char *const verb_names[] = {"MODEL.json", "info", "bench", "profile", "eval", "devices"};

enum {
    DEVICE = 256,
    PRECISION,
    BACKEND,
    TUNE,
    BATCH,
    DEADLINE,
    THREADS,
    DECODER,
    YUV,
    OUTPUT,
    SHAPE,
    RUNS,
    TOP,
    JSON,
    SAVE,
    SAVE_INPUT,
    DRAW,
    VERSION
};

/* In the order above. */
static const struct option flags[] = {
    {"device", required_argument, NULL, DEVICE},
    {"precision", required_argument, NULL, PRECISION},
    {"backend", required_argument, NULL, BACKEND},
    {"tune", no_argument, NULL, TUNE},
    {"batch", required_argument, NULL, BATCH},
    {"deadline", required_argument, NULL, DEADLINE},
    {"threads", required_argument, NULL, THREADS},
    {"decoder", required_argument, NULL, DECODER},
    {"yuv", required_argument, NULL, YUV},
    {"output", required_argument, NULL, OUTPUT},
    {"shape", required_argument, NULL, SHAPE},
    {"runs", required_argument, NULL, RUNS},
    {"top", required_argument, NULL, TOP},
    {"json", no_argument, NULL, JSON},
    {"save", required_argument, NULL, SAVE},
    {"save-input", required_argument, NULL, SAVE_INPUT},
    {"draw", required_argument, NULL, DRAW},
    {"version", no_argument, NULL, VERSION},
    {"help", no_argument, NULL, 'h'},
    {0},
};

static const char *name_of(int flag) { return flags[flag - DEVICE].name; }

static numbers parse_numbers(int flag, const char *text, int most_count, int64_t most) {
    numbers list = {0};
    for (const char *at = text;;) {
        char *end;
        const long long number = strtoll(at, &end, 10);
        if (!isdigit((unsigned char)*at) || number < 1 || number > most || list.count == most_count ||
            (*end && *end != ',' && (flag != SHAPE || *end != 'x')))
            usage_error("--%s takes %s from 1 to %lld, not \"%s\"", name_of(flag),
                        most_count > 1 ? "whole numbers" : "a whole number", (long long)most, text);
        list.at[list.count++] = number;
        if (!*end)
            return list;
        at = end + 1;
    }
}

static int parse_number(int flag, const char *text, int most) { return (int)parse_numbers(flag, text, 1, most).at[0]; }

static void check_option(int flag, cinfer_status status) {
    if (status == CINFER_ERROR_ARGUMENT)
        usage_error("--%s: %s", name_of(flag), cinfer_last_error());
    require(status);
}

/* NAME or LAYER=NAME. */
static void take_choice(arguments *args, int flag, char *value) {
    char *equals = strrchr(value, '=');
    if (equals)
        *equals = '\0';
    else if (flag == PRECISION)
        args->precision = value;
    check_option(flag, (flag == PRECISION ? cinfer_options_set_precision : cinfer_options_set_backend)(
                           args->options, equals ? value : NULL, equals ? equals + 1 : value));
}

static void take_devices(arguments *args, char *list) {
    args->device_count = 0;
    for (const char *device; (device = strsep(&list, ","));) {
        if (args->device_count == MAX_LIST)
            usage_error("--device takes at most %d devices", MAX_LIST);
        check_option(DEVICE, cinfer_options_set_device(args->options, device));
        args->devices[args->device_count++] = device;
    }
}

static int parse_decoder(const char *name) {
    static const char *const names[] = {
        [CINFER_JPEG_AUTO] = "auto", [CINFER_JPEG_CPU] = "cpu", [CINFER_JPEG_GPU] = "gpu"};
    for (int decoder = 0; decoder <= CINFER_JPEG_GPU; decoder++)
        if (strcmp(name, names[decoder]) == 0)
            return decoder;
    usage_error("--decoder takes auto, cpu or gpu, not \"%s\"", name);
}

static void take_flag(arguments *args, int flag, char *value) {
    switch (flag) {
    case DEVICE:
        take_devices(args, value);
        break;
    case PRECISION:
    case BACKEND:
        take_choice(args, flag, value);
        break;
    case TUNE:
        check_option(flag, cinfer_options_set_tune(args->options, 1));
        break;
    case BATCH:
        args->batches = parse_numbers(flag, value, MAX_LIST, 1 << 24);
        break;
    case DEADLINE:
        args->deadline = strcmp(value, "0") == 0 ? 0 : parse_number(flag, value, INT32_MAX);
        break;
    case DECODER:
        args->decoder = parse_decoder(value);
        break;
    case YUV:
        if (strcmp(value, "bt601") != 0 && strcmp(value, "bt709") != 0)
            usage_error("--yuv takes bt601 or bt709, not \"%s\"", value);
        args->yuv = value;
        break;
    case THREADS:
        args->threads = parse_number(flag, value, 1024);
        check_option(flag, cinfer_options_set_threads(args->options, args->threads));
        break;
    case OUTPUT:
        check_option(flag, cinfer_options_add_output(args->options, value));
        break;
    case SHAPE:
        if (args->shape_count == MAX_LIST)
            usage_error("--shape can be given at most %d times", MAX_LIST);
        args->shapes[args->shape_count++] = parse_numbers(flag, value, CINFER_MAX_RANK, INT32_MAX);
        break;
    case RUNS:
        args->runs = parse_number(flag, value, 1000000);
        break;
    case TOP:
        args->top = parse_number(flag, value, INT32_MAX);
        break;
    case JSON:
        args->json = true;
        break;
    case SAVE:
        args->picture = has_extension(value, "png") ? value : NULL;
        args->save = args->picture ? NULL : value;
        break;
    case SAVE_INPUT:
        args->save_input = value;
        break;
    case DRAW:
        args->draw = value;
        break;
    case VERSION:
        printf("infer %s\n", cinfer_version());
        leave(0);
    default:
        fputs(help, stdout);
        leave(0);
    }
}

static void take_operands(arguments *args, char **operands, int count) {
    for (verb v = INFO; count && v <= DEVICES; v++)
        if (strcmp(operands[0], verb_names[v]) == 0)
            args->verb = v;
    int at = args->verb == RUN ? 0 : 1;
    if (args->verb != DEVICES) {
        if (at == count)
            usage_error("a model file is needed");
        args->model = operands[at++];
    }
    args->inputs = operands + at;
    args->input_count = count - at;
    const int most = args->verb == RUN ? count : args->verb == EVAL ? 2 : 0;
    if (args->input_count > most)
        usage_error("\"%s\" is one argument too many for %s", args->inputs[most], verb_names[args->verb]);
    /* With none given, paths are read from standard input if that is a pipe or a file. */
    struct stat input;
    const bool fed = fstat(STDIN_FILENO, &input) == 0 && (S_ISFIFO(input.st_mode) || S_ISREG(input.st_mode));
    if (args->verb == RUN && !args->input_count && !fed)
        usage_error(NO_INPUTS);
    if (args->verb == EVAL && !args->input_count)
        usage_error("eval needs a folder of class folders, or IDX images and labels");
}

/* A flag that would do nothing is a mistake. */
static void check_flags(const arguments *args) {
    const bool takes_inputs = args->verb == RUN || args->verb == EVAL;
    const struct {
        bool misplaced;
        const char *what;
    } rules[] = {{(args->save || args->picture) && args->verb != RUN, "--save"},
                 {args->save_input && args->verb != RUN, "--save-input"},
                 {args->draw && args->verb != RUN, "--draw"},
                 {args->yuv && args->verb != RUN, "--yuv"},
                 {args->deadline >= 0 && !takes_inputs, "--deadline"},
                 {args->decoder >= 0 && !takes_inputs, "--decoder"},
                 {args->runs && args->verb != BENCH, "--runs"},
                 {args->shape_count && takes_inputs, "--shape"},
                 {args->batches.count > 1 && args->verb != BENCH, "a list of batch sizes"},
                 {args->device_count > 1 && !takes_inputs, "a list of devices"}};
    for (size_t i = 0; i < sizeof rules / sizeof *rules; i++)
        if (rules[i].misplaced)
            usage_error("infer %s does not take %s", verb_names[args->verb], rules[i].what);
}

bool reads_standard_input(const arguments *args) {
    bool reads = !args->input_count;
    for (int i = 0; i < args->input_count; i++)
        reads |= strcmp(args->inputs[i], "-") == 0;
    return reads;
}

void parse_arguments(int argc, char **argv, arguments *args) {
    if (argc < 2) {
        fputs(help, stderr);
        fflush(stderr);
        leave(EXIT_USAGE);
    }
    *args = (arguments){.devices = {"auto"}, .device_count = 1, .deadline = -1, .decoder = -1};
    require(cinfer_options_create(&args->options));
    char **words =
        memcpy(allocated(calloc((size_t)argc, sizeof *argv)), argv, (size_t)argc * sizeof *argv); /* in order */
    for (int flag; (flag = getopt_long(argc, argv, ":h", flags, NULL)) != -1;) {
        if (flag == ':')
            usage_error("%s needs a value", argv[optind - 1]);
        if (flag == '?' && optopt && optopt < DEVICE)
            usage_error("there is no option -%c", optopt);
        if (flag == '?')
            usage_error("there is no option %s", argv[optind - 1]);
        if (optarg && !*optarg)
            usage_error("--%s needs a value", name_of(flag));
        take_flag(args, flag, optarg ? optarg : "");
    }
    take_operands(args, argv + optind, argc - optind);
    for (int i = 1; args->input_count && i < argc; i++)
        if (words[i] == args->inputs[0])
            args->before_inputs = words[i - 1];
    free((void *)words);
    check_flags(args);
}
