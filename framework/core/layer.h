/* The layer contract, first half: a layer type says what a layer means. step.h has the ways to run it. */
#pragma once

#include "core/model.h"

CI_C_BEGIN

/* ---------------------------------------------------------------- attributes */

#define CI_MAX_LIST (2 * CI_MAX_RANK)

typedef struct {
    int count;
    int64_t at[CI_MAX_LIST];
} ci_ints;

typedef struct {
    int count;
    float at[CI_MAX_LIST];
} ci_floats;

typedef enum {
    CI_ATTR_INT,    /* int */
    CI_ATTR_FLOAT,  /* float; "inf" and "-inf" are strings in JSON */
    CI_ATTR_BOOL,   /* bool */
    CI_ATTR_CHOICE, /* an enum: the index of a string among `choices` */
    CI_ATTR_PAIR,   /* int[2], from n or [height, width] */
    CI_ATTR_SIDES,  /* int[4], from n, [height, width] or [top, left, bottom, right] */
    CI_ATTR_INTS,   /* ci_ints, from a number or a list */
    CI_ATTR_FLOATS  /* ci_floats, from a number or a list */
} ci_attr_kind;

/* A table of attributes ends in a zeroed entry. */
typedef struct {
    const char *key;
    ci_attr_kind kind;
    size_t offset;
    const char *fallback; /* JSON text; NULL if the key is required; "" leaves the field zeroed */
    double min, max;      /* for each number that the user gives */
    const char *help;
    const char *const *choices; /* ends in NULL */
    bool formulas; /* its numbers may be formulas, so it may differ between plans: no packed weight may depend on it */
    bool sizes;    /* a formula must give at least 1, as smaller numbers have other meanings */
} ci_attr;

/* ---------------------------------------------------------------- nodes */

#define CI_MAX_WEIGHTS 4

/* A layer at one input shape, or a copy that the planner put between two layers. */
typedef struct ci_node {
    const cinfer_model *model;
    const ci_layer *layer; /* for a planner's copy, the layer whose result it copies */
    const struct ci_layer_type *type;
    const void *attrs;
    const ci_weight *weights[CI_MAX_WEIGHTS]; /* bound by the shape rule */
    struct ci_node **inputs, **readers;       /* a node that reads this one twice is listed twice */
    int input_count, reader_count;
    int index; /* in the plan, after its inputs */

    /* The shape rule sets the shape, layout the element type and strides, and `data` is valid from `prepare` on. */
    ci_tensor tensor;
    struct ci_node *owner; /* whose storage holds the tensor: itself, the source of a view, or a concat */
    int64_t offset;        /* within that storage, in elements; storage is aligned to 256 bytes */
    bool is_view;          /* it shares its first input's storage, so no step computes it */
    /* Where it computes only the slice that is read of its layer: the layer's size along that axis. Otherwise 0. */
    int64_t whole_size;
    int whole_axis;
    bool is_port;  /* it lies in the caller's memory: `data` changes between runs and has only its type's alignment */
    bool is_fixed; /* it doesn't depend on the inputs' values, so a plan computes it once */

    ci_precision precision; /* never one of 8 bits: that is CI_FP16, and sets the next */
    bool may_use_8_bits;
    ci_backend backend; /* the user's choice */
    bool backend_is_binding;
} ci_node;

/* For shape rules: finds "<prefix>.<suffix>", checks its shape, and stores it in node->weights[slot]. An optional
 * weight that is absent is NULL. */
cinfer_status ci_bind_weight(ci_node *node, int slot, const char *suffix, bool required, ci_shape shape);

/* ---------------------------------------------------------------- layer types */

/* How a type's tensors lie in memory. On a GPU, a new tensor's innermost axis is padded to 16 bytes, and "evenly
 * spaced" also means that each row starts on 16 bytes. The planner copies an input that doesn't meet the rule, and
 * any input of another element type. Concat may widen the spacing of a channels-last output. */
typedef enum {
    CI_LAYOUT_FOLLOW, /* inputs have any strides; the output takes the axis order of the largest one of its rank */
    CI_LAYOUT_IMAGE,  /* the first input and the output are channels-last, with evenly spaced pixels */
    CI_LAYOUT_ROWS,   /* the first input and the output are row-major, with evenly spaced rows */
    CI_LAYOUT_FRESH,  /* inputs have any strides; the output is row-major */
    CI_LAYOUT_HEADS,  /* inputs have any strides; the [batch, heads, tokens, size] output has heads inside tokens */
    CI_LAYOUT_PACKED, /* inputs and output are row-major, without padding */
    CI_LAYOUT_VIEW,   /* `view` gives strides over the first input; other inputs lend only their shapes */
    CI_LAYOUT_WEIGHT  /* the output is weights[0], row-major, and no step computes it */
} ci_layout;

enum { CI_RESULT = -1 };
struct ci_device;

/* A layer that keeps scores only moves or mixes those of its inputs. */
typedef enum { CI_CHANGES_SCORES, CI_KEEPS_SCORES, CI_MAKES_SOFTMAX, CI_MAKES_SIGMOID } ci_score_effect;

typedef struct ci_layer_type {
    const char *name, *help;
    int min_inputs, max_inputs;
    const ci_attr *attrs; /* or NULL */
    size_t attrs_size;
    /* Sets node->tensor.shape from the inputs' shapes and binds the weights. The planner names the layer in errors,
     * and refuses sizes below 1 and more than CI_MAX_ELEMENTS. */
    cinfer_status (*shape)(ci_node *node);
    /* Where it keeps the shape it changes nothing. The planner drops a layer whose formulas make it so. */
    bool only_changes_sizes;
    /* It is a view of some places along one axis. Given an input that holds only those, it takes them all. */
    bool is_slice;
    /* Optional: how many of its last axes it mixes. Along any other, a result comes only from the same place in the
     * broadcast inputs, and so the layer can be run on a slice. */
    int (*mixed_axes)(const ci_node *node);
    /* Optional: whether the planner drops it on this device, for its first input. */
    bool (*is_left_out)(const ci_node *node, const struct ci_device *device);
    /* Optional: the element type that it needs of an input, or gives its result for CI_RESULT. Without this rule all
     * have the type that the node's precision stores. It may go by its inputs' types, and by its result's for an input.
     * The planner never converts between floats and whole numbers: it refuses the layer.
     * A quantised result has the quantum that the shape rule set, or else that of the first input. */
    ci_dtype (*dtype)(const ci_node *node, int input);
    ci_layout layout;
    /* With CI_LAYOUT_WEIGHT: gives the output's elements in place of weights[0]. They may differ between plans. */
    float (*element)(const ci_node *node, int64_t index);
    /* Sets node->tensor.strides and adds to node->offset. It may return false unless the input is packed row-major. */
    bool (*view)(ci_node *node);
    /* Optional: the axis along which the inputs lie end to end in the output. Their producers may then write there. */
    int (*joined_axis)(const ci_node *node);
    /* Optional: what it does to scores, which tells whether an output needs a softmax. Views keep them. */
    ci_score_effect (*scores)(const void *attrs);
    /* If its kernels report faults: sets this thread's message for such a value. */
    void (*explain_fault)(const ci_node *node, int64_t value);
    /* Optional: multiplications and additions in one run. */
    double (*flops)(const ci_node *node);
    /* Ends in NULL. The first is the plain CPU one that defines the layer. */
    const struct ci_impl *const *impls;
} ci_layer_type;

/* The registry, which ends in NULL. */
extern const ci_layer_type *const ci_layer_types[];
const ci_layer_type *ci_find_layer_type(const char *name);
/* The types that the framework adds itself: one that changes strides or element type, one that does so for a quantised
 * tensor, and one for ci_custom. */
extern const ci_layer_type *const ci_adapter_layer, *const ci_quantized_adapter_layer, *const ci_callback_layer;

/* Wraps the entries of `impls` that a CPU-only build leaves out. */
#ifdef CI_WITH_CUDA
#define CI_IF_CUDA(...) __VA_ARGS__,
#else
#define CI_IF_CUDA(...)
#endif

CI_C_END
