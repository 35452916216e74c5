#include "core/layer.h"

#include <string.h>

/* In the order of the layer reference. */
#define LAYER_TYPES(X)                                                                                                 \
    X(activation)                                                                                                      \
    X(add)                                                                                                             \
    X(affine_grid)                                                                                                     \
    X(argmax)                                                                                                          \
    X(attention)                                                                                                       \
    X(batch_norm)                                                                                                      \
    X(cast)                                                                                                            \
    X(compare)                                                                                                         \
    X(concat)                                                                                                          \
    X(constant)                                                                                                        \
    X(conv2d)                                                                                                          \
    X(conv_transpose2d)                                                                                                \
    X(copy)                                                                                                            \
    X(cumsum)                                                                                                          \
    X(dense)                                                                                                           \
    X(div)                                                                                                             \
    X(expand)                                                                                                          \
    X(flatten)                                                                                                         \
    X(flip)                                                                                                            \
    X(gather)                                                                                                          \
    X(gather_elements)                                                                                                 \
    X(grid_sample)                                                                                                     \
    X(group_norm)                                                                                                      \
    X(instance_norm)                                                                                                   \
    X(integer)                                                                                                         \
    X(layer_norm)                                                                                                      \
    X(lrn)                                                                                                             \
    X(matmul)                                                                                                          \
    X(max)                                                                                                             \
    X(min)                                                                                                             \
    X(mul)                                                                                                             \
    X(pad)                                                                                                             \
    X(permute)                                                                                                         \
    X(pixel_shuffle)                                                                                                   \
    X(pool2d)                                                                                                          \
    X(pow)                                                                                                             \
    X(prelu)                                                                                                           \
    X(quantize)                                                                                                        \
    X(range)                                                                                                           \
    X(reduce)                                                                                                          \
    X(reshape)                                                                                                         \
    X(resize)                                                                                                          \
    X(slice)                                                                                                           \
    X(softmax)                                                                                                         \
    X(sub)                                                                                                             \
    X(top_k)                                                                                                           \
    X(unfold)                                                                                                          \
    X(where)

#define DECLARE(name) extern const ci_layer_type ci_##name##_type;
LAYER_TYPES(DECLARE)

#define ADDRESS(name) &ci_##name##_type,
const ci_layer_type *const ci_layer_types[] = {LAYER_TYPES(ADDRESS) NULL};

DECLARE(custom)
DECLARE(dequantize)
const ci_layer_type *const ci_adapter_layer = &ci_copy_type, *const ci_quantized_adapter_layer = &ci_dequantize_type,
                           *const ci_callback_layer = &ci_custom_type;

const ci_layer_type *ci_find_layer_type(const char *name) {
    for (const ci_layer_type *const *type = ci_layer_types; *type; type++)
        if (!strcmp((*type)->name, name))
            return *type;
    return NULL;
}
