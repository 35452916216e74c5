#include "kernels/elementwise/elementwise.h"

extern const ci_impl ci_activation_cudnn;

/* In the order of ci_function. */
static const char *const functions[] = {
    "identity", "relu",     "relu6",       "clip",      "leaky_relu", "hard_sigmoid", "hard_swish", "sigmoid",
    "silu",     "gelu",     "gelu_tanh",   "elu",       "selu",       "celu",         "tanh",       "mish",
    "softplus", "softsign", "log_sigmoid", "threshold", "shrink",     "exp",          "expm1",      "log",
    "log1p",    "sqrt",     "rsqrt",       "abs",       "neg",        "reciprocal",   "erf",        "floor",
    "ceil",     "round",    "trunc",       "sign",      "sin",        "cos",          "tan",        "asin",
    "acos",     "atan",     "sinh",        "cosh",      "asinh",      "acosh",        "atanh",      NULL};
_Static_assert(CI_COUNT(functions) == CI_ATANH + 2, "each function has a name");

/* A user's alpha and beta are finite, so infinity stands for the function's own default. */
static const ci_attr attrs[] = {
    {"function", CI_ATTR_CHOICE, offsetof(ci_activation, function), NULL, 0, 0,
     "As in PyTorch. `round` takes halves to even. `threshold` gives `beta` where x <= `alpha`. `shrink` gives 0 "
     "where abs(x) <= `alpha`, and elsewhere moves x by `beta` towards 0.",
     functions},
    {"alpha", CI_ATTR_FLOAT, offsetof(ci_activation, alpha), "\"inf\"", -FLT_MAX, FLT_MAX,
     "The slope of `leaky_relu` (0.01) and `hard_sigmoid` (1/6), the alpha of `elu` and `celu` (1) and `selu` "
     "(1.6733), or the limit of `threshold` (1) and `shrink` (0.5)."},
    {"beta", CI_ATTR_FLOAT, offsetof(ci_activation, beta), "\"inf\"", -FLT_MAX, FLT_MAX,
     "The offset of `hard_sigmoid` (0.5), the scale of `selu` (1.0507), the sharpness of `softplus` (1), or the "
     "second parameter of `threshold` and `shrink` (0)."},
    {"min", CI_ATTR_FLOAT, offsetof(ci_activation, min), "\"-inf\"", -INFINITY, INFINITY, "The lower limit of `clip`."},
    {"max", CI_ATTR_FLOAT, offsetof(ci_activation, max), "\"inf\"", -INFINITY, INFINITY, "The upper limit of `clip`."},
    {0}};

typedef struct {
    bool has_alpha, has_beta;
    float alpha, beta;
} parameters;

static const parameters defaults[CI_COUNT(functions)] = {
    [CI_LEAKY_RELU] = {true, false, 0.01f},
    [CI_HARD_SIGMOID] = {true, true, 1.f / 6, 0.5f},
    [CI_ELU] = {true, false, 1},
    [CI_SELU] = {true, true, 1.67326324f, 1.05070099f},
    [CI_CELU] = {true, false, 1},
    [CI_SOFTPLUS] = {false, true, 0, 1},
    [CI_THRESHOLD] = {true, true, 1, 0},
    [CI_SHRINK] = {true, true, 0.5f, 0},
};

#define SMALLEST_HALF 0x1p-24f

ci_activation ci_activation_of(const ci_node *node) {
    ci_activation a = *(const ci_activation *)node->attrs;
    a.alpha = isinf(a.alpha) ? defaults[a.function].alpha : a.alpha;
    a.beta = isinf(a.beta) ? defaults[a.function].beta : a.beta;
    a.min = a.function == CI_RELU || a.function == CI_RELU6 ? 0 : a.min;
    a.max = a.function == CI_RELU6 ? 6 : a.max;
    /* A tiny lower bound guards a division, as in normalising a vector. It must not round to zero. */
    if (a.min > 0 && node->tensor.dtype == CI_F16)
        a.min = fminf(fmaxf(a.min, SMALLEST_HALF), a.max);
    return a;
}

/* A parameter that would be ignored is refused: its author meant another function. */
static cinfer_status shape(ci_node *node) {
    const ci_activation *a = node->attrs;
    const char *name = functions[a->function];
    if (!isinf(a->alpha) && !defaults[a->function].has_alpha)
        return ci_bad_shape("the function \"%s\" has no \"alpha\"", name);
    if (!isinf(a->beta) && !defaults[a->function].has_beta)
        return ci_bad_shape("the function \"%s\" has no \"beta\"", name);
    if ((a->min != -INFINITY || a->max != INFINITY) && a->function != CI_CLIP)
        return ci_bad_shape("the function \"%s\" has no \"min\" or \"max\"; \"clip\" has", name);
    return ci_same_shape(node);
}

static cinfer_status run(ci_step *step) {
    const ci_node *node = step->node;
    const ci_elementwise job = {CI_FIRST, ci_activation_of(node), &node->tensor, {ci_input_of(node, 0)}};
    return CI_ON_DEVICE(ci_elementwise, step, &job);
}

static ci_score_effect scores(const void *activation) {
    const ci_function function = ((const ci_activation *)activation)->function;
    return function == CI_SIGMOID || function == CI_HARD_SIGMOID ? CI_MAKES_SIGMOID : CI_CHANGES_SCORES;
}

static const ci_impl *const impls[] = {CI_ELEMENTWISE_IMPLS("activation", .run = run) CI_IF_CUDA(&ci_activation_cudnn)
                                           NULL};

const ci_layer_type ci_activation_type = {
    .name = "activation",
    .help = "Applies a function to each element.",
    .min_inputs = 1,
    .max_inputs = 1,
    .attrs = attrs,
    .attrs_size = sizeof(ci_activation),
    .shape = shape,
    .mixed_axes = ci_mixes_none,
    .scores = scores,
    .impls = impls,
};
