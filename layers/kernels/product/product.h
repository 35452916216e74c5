/* A convolution or dense layer together with the neighbours that it absorbs:
 *
 *     output = activation(scale * convolve(input) + shift + residual)
 *
 * The residual may come after the activation instead, or multiply its result as a gate. Bias, batch norm and
 * per-channel constants fold into `scale` and `shift`. A dense layer is a 1x1 convolution over `batch` images of one
 * pixel. Every fast implementation of either layer, on any backend, starts from this.
 *
 * A quantised product reads 8 bits and keeps its weights' own, so its `scale` is applied to the sums. It has no gate,
 * and if its output has 8 bits, so has its residual. */
#pragma once

#include "activation/activation.h"
#include "kernels/parts/swizzle.h"

CI_C_BEGIN

#define CI_MAX_FOLDED 4

/* A node's tensor seen as pixels of adjacent channels, `pitch` elements apart. On a GPU each starts on 16 bytes. */
typedef struct {
    ci_node *node;
    int64_t pitch;
} ci_pixels;

typedef struct {
    ci_node *head;                     /* weights[0] is [out_channels, in_channels / groups, kernel_h, kernel_w] */
    ci_pixels input, residual, output; /* residual.node may be NULL */
    int batch, groups;                 /* batch times height times width is at most 2^30, in and out */
    int in_h, in_w, in_channels, out_h, out_w, out_channels;
    int kernel_h, kernel_w, stride_h, stride_w, dilation_h, dilation_w, pad_top, pad_left;
    int first_tap_h, first_tap_w; /* of the layer's filter; see ci_product_trim */
    const ci_node *folded[CI_MAX_FOLDED];
    int folded_count;
    const ci_node *norm;      /* see ci_product_match_norm; usually NULL */
    ci_activation activation; /* an identity has min and max at infinity */
    ci_residual_place residual_place;
} ci_product;

/* What a caller can absorb besides folded layers: CI_TAKE(function) for each activation, and a residual before or after
 * it, which includes a gate. */
#define CI_TAKE(function) (1u << (function))
#define CI_TAKE_CLAMPS (CI_TAKE(CI_RELU) | CI_TAKE(CI_RELU6) | CI_TAKE(CI_CLIP))
#define CI_TAKE_ACTIVATIONS (CI_TAKE(CI_LAST_FUSED + 1) - 1)
#define CI_TAKE_RESIDUAL (1u << 31)
#define CI_TAKE_LATE_RESIDUAL (1u << 30)
#define CI_TAKE_8_BITS (1u << 29) /* a quantised product, and a quantize layer after it */
#define CI_TAKE_ALL (CI_TAKE_ACTIVATIONS | CI_TAKE_RESIDUAL | CI_TAKE_LATE_RESIDUAL)

/* Covers `head` and as much of its tail as `takes` allows. False if `head` is NULL, is neither a conv2d nor a dense
 * layer, is quantised without CI_TAKE_8_BITS, or can't be covered. Where two products meet in one addition, the later
 * one takes it. */
bool ci_product_match(ci_step *step, ci_node *head, unsigned takes, ci_product *product);

/* For a kernel that gets its weights from ci_product_visit_filters: drops the rows and columns of the filter that meet
 * nothing but padding, as those of a large dilation do on a small image. */
void ci_product_trim(ci_product *product);

/* Covers the convolution that gives the product's residual, if nothing else reads it, and takes the residual away.
 * The two are then one longer sum. */
bool ci_product_match_shortcut(ci_step *step, ci_product *product, ci_product *shortcut);

/* Covers the layer norm that gives a dense layer's input in 16 bits, if nothing else reads it, and takes the norm's
 * input instead. Its weight, bias and centring fold into the filters and `shift`. What is left for the kernel is to
 * divide each pixel's sums by sqrt(variance + eps) of that pixel's input. */
bool ci_product_match_norm(ci_step *step, ci_product *product);

/* The layer norm that reads a product's 16-bit output pixel by pixel, if a dense layer could absorb it; or NULL. */
const ci_node *ci_product_next_norm(const ci_step *step, const ci_product *product);

/* For a kernel that reads any strides and element type: covers the copy that would convert the product's input, if
 * there is one, and gives the node to read. */
const ci_node *ci_product_source(ci_step *step, const ci_product *product);

/* Follows sole readers through views that keep each element in its place, covering them, and gives the first other
 * reader, not yet covered. NULL if a node on the way has several readers. */
ci_node *ci_reader_through_views(ci_step *step, ci_node *node);

/* Covers the quantize layer after a node in fp16, and any views between them, if it stores 8 bits in the same order and
 * at the same pitches. Gives that layer's node, or NULL. */
ci_node *ci_cover_quantize(ci_step *step, ci_node *node);

/* For a kernel that rounds its fp16 output once more: covers the quantize layer after it, if that stores 8 bits. */
bool ci_product_match_quantize(ci_step *step, ci_product *product);

/* Do the two multiply in one type, and if that has 8 bits, do their sums count in the same units? */
bool ci_product_can_share_sum(const ci_product *a, const ci_product *b);

/* Fills out_channels values each, for a product without a norm. */
void ci_product_fold(const ci_product *product, float *scale, float *shift);

/* ci_hash_node over all that a product's weights and shift come from. One without a head changes nothing. */
uint64_t ci_hash_product(uint64_t hash, const ci_product *product);
/* ci_constant for something made from this product's folded weights. `layout` names the packing. */
cinfer_status ci_product_constant(ci_step *step, const ci_product *product, const char *layout, size_t bytes,
                                  ci_fill fill, const void *argument, const void **memory);

/* Visits each output channel's scaled filter, as [kernel_h][kernel_w][in_channels / groups], with zeros that pad the
 * last axis to a multiple of `multiple`. */
typedef void (*ci_filter_visit)(void *argument, int out_channel, const float *filter, int64_t count);
cinfer_status ci_product_visit_filters(const ci_product *product, int multiple, ci_filter_visit visit, void *argument);

/* Those filters one after another, in the layer's element type. */
cinfer_status ci_product_weights(ci_step *step, const ci_product *product, int multiple, const void **weights);

/* The filters as tensor cores read them: [step][filter][128 bytes], swizzled as in shared memory. A tile may read 256
 * filters past the last. */
typedef struct {
    const ci_product *main, *shortcut; /* the shortcut's steps come last; it may have no head */
    int tap_multiple;                  /* each tap's channels are padded to a multiple of this */
    ci_filter_order order;
} ci_step_packing;
cinfer_status ci_pack_steps(ci_step *step, const ci_step_packing *packing, const char **weights);
/* The steps of one product's sum, and the filters that a step has room for in each group. */
int ci_product_steps(const ci_product *product, int tap_multiple);
static inline int ci_padded_filters(const ci_product *p) { return (int)ci_round_up(p->out_channels / p->groups, 32); }

/* `shift`, with 256 zeros after it. */
cinfer_status ci_product_shift(ci_step *step, const ci_product *product, const float **shift);
/* The same, plus that of `shortcut` if it has a head. */
cinfer_status ci_product_joint_shift(ci_step *step, const ci_product *product, const ci_product *shortcut,
                                     const float **shift);

/* What a quantised product does between its sums and its output. Where the activation is a clamp, `scales` and `shift`
 * already count in the output's quanta. */
typedef struct {
    const float *scales; /* with 256 zeros after them */
    ci_dtype output, residual;
    float residual_factor, late_factor; /* the latter follows any other activation */
    float min, max;
    bool clamps; /* the output's saturation doesn't do that already */
} ci_scaling;
/* It stays zeroed for another product. */
cinfer_status ci_product_scaling(ci_step *step, const ci_product *product, ci_scaling *scaling);

CI_C_END

static inline ci_dtype ci_product_input_type(const ci_product *p) { return p->head->inputs[0]->tensor.dtype; }
static inline bool ci_product_is_quantized(const ci_product *p) { return ci_is_quantized(ci_product_input_type(p)); }
static inline ci_dtype ci_product_weight_type(const ci_product *p) {
    return ci_precision_dtypes[ci_arithmetic_of(p->head)];
}

static inline bool ci_product_writes_8_bits(const ci_product *p) {
    return ci_is_quantized(p->output.node->tensor.dtype);
}

CI_INLINE int64_t ci_product_pixels(const ci_product *p) { return (int64_t)p->batch * p->out_h * p->out_w; }

/* Does each output pixel read just the input pixel of the same number? */
CI_INLINE bool ci_product_is_pointwise(const ci_product *p) {
    return p->kernel_h == 1 && p->kernel_w == 1 && p->stride_h == 1 && p->stride_w == 1 && !p->pad_top &&
           !p->pad_left && p->in_h == p->out_h && p->in_w == p->out_w;
}

CI_INLINE bool ci_product_is_depthwise(const ci_product *p) {
    return p->groups == p->in_channels && p->groups == p->out_channels;
}

CI_INLINE void *ci_pixels_data(ci_pixels pixels) { return pixels.node ? pixels.node->tensor.data : NULL; }
