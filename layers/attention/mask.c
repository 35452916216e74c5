#include "attention/mask.h"

#include <math.h>
#include <stdlib.h>

enum { TILE = 16, TILE_ELEMENTS = TILE * TILE, LANE_ELEMENTS = 8 };

static int64_t padded_keys(const ci_attention_task *t) { return ci_round_up(t->keys, 32); }

bool ci_mask_is_packable(const ci_node *node) {
    const ci_attention_task t = ci_attention_task_of(node);
    return t.masked && ci_node_is(node->inputs[3], "constant") && t.mask.row && t.mask.column &&
           ci_round_up(t.queries, TILE) * padded_keys(&t) <= INT32_MAX;
}

static int64_t count_matrices(const ci_node *mask, const ci_attention_task *t) {
    return ci_shape_count(&mask->tensor.shape) / (t->queries * t->keys);
}

static void arrange_tile(float *tile, const float *rows, int64_t row_count, int64_t keys, int64_t first_key) {
    for (int at = 0; at < TILE_ELEMENTS; at++) {
        const int lane = at / LANE_ELEMENTS, i = at % LANE_ELEMENTS;
        const int row = lane / 4 + i / 2 % 2 * 8, column = i / 4 * 8 + lane % 4 * 2 + i % 2;
        const int64_t key = first_key + column;
        tile[at] = key >= keys ? -INFINITY : row < row_count ? rows[row * keys + key] : 0;
    }
}

static cinfer_status fill_tiles(const void *argument, void *memory) {
    const ci_node *node = argument, *mask = node->inputs[3];
    const ci_attention_task t = ci_attention_task_of(node);
    float *rows = malloc((size_t)t.keys * TILE * sizeof *rows), tile[TILE_ELEMENTS];
    if (!rows)
        return ci_no_memory();
    char *to = memory;
    for (int64_t matrix = 0; matrix < count_matrices(mask, &t); matrix++)
        for (int64_t query = 0; query < t.queries; query += TILE) {
            const int64_t row_count = ci_min(TILE, t.queries - query);
            ci_weight_read(mask->weights[0], (matrix * t.queries + query) * t.keys, row_count * t.keys, rows);
            for (int64_t key = 0; key < padded_keys(&t); key += TILE) {
                arrange_tile(tile, rows, row_count, t.keys, key);
                ci_from_floats(to, mask->tensor.dtype, tile, TILE_ELEMENTS);
                to += TILE_ELEMENTS * ci_dtype_size(mask->tensor.dtype);
            }
        }
    free(rows);
    return CINFER_OK;
}

cinfer_status ci_pack_mask(ci_step *step, ci_heads *packed) {
    const ci_node *mask = step->node->inputs[3];
    const ci_attention_task t = ci_attention_task_of(step->node);
    const int64_t plain = t.queries * t.keys, tiled = ci_round_up(t.queries, TILE) * padded_keys(&t);
    const size_t bytes = (size_t)(count_matrices(mask, &t) * tiled) * ci_dtype_size(mask->tensor.dtype);
    const void *memory = NULL;
    CI_TRY(ci_constant(step, mask, "mask tiles", bytes, fill_tiles, step->node, &memory));
    *packed = (ci_heads){(void *)memory, t.mask.batch / plain * tiled, t.mask.head / plain * tiled,
                         TILE * padded_keys(&t), 0};
    return CINFER_OK;
}

int64_t ci_term_stride(const ci_node *sum, const ci_node *term, int axis) {
    const int own = axis - sum->tensor.shape.rank + term->tensor.shape.rank;
    return own >= 0 && term->tensor.shape.dims[own] > 1 ? term->tensor.strides[own] : 0;
}

static bool only_regroups(const ci_node *node) {
    return ci_node_is(node, "reshape") || ci_node_is(node, "flatten") || node->type == ci_adapter_layer;
}

static ci_mask_terms terms_of(const ci_node *sum, const ci_shape *mask, int most) {
    const int last = sum->tensor.shape.rank - 1;
    if (last < 1 || !mask->rank || !ci_node_is(sum, "add") || ci_shape_count(mask) / mask->dims[mask->rank - 1] >> 31)
        return (ci_mask_terms){0};
    const int64_t height = sum->tensor.shape.dims[last - 1], width = sum->tensor.shape.dims[last];
    if (height < 2 || width < 2 || height + width > most || height * width != mask->dims[mask->rank - 1])
        return (ci_mask_terms){0};
    for (int side = 0; side < 2; side++) {
        const ci_node *by_row = sum->inputs[side], *by_column = sum->inputs[1 - side];
        if (!ci_term_stride(sum, by_row, last) && !ci_term_stride(sum, by_column, last - 1) &&
            ci_max(ci_tensor_span(&by_row->tensor), ci_tensor_span(&by_column->tensor)) <= INT32_MAX)
            return (ci_mask_terms){sum, by_row, by_column, (int)height, (int)width};
    }
    return (ci_mask_terms){0};
}

ci_mask_terms ci_cover_mask_terms(ci_step *step, int most) {
    const int covered = step->node_count;
    ci_mask_terms terms = {0};
    ci_node *mask = step->node->input_count > 3 ? step->node->inputs[3] : NULL;
    for (ci_node *node = mask; node && ci_sole_reader(node) && ci_cover(step, node); node = node->inputs[0])
        if (!only_regroups(node)) {
            terms = terms_of(node, &mask->tensor.shape, most);
            break;
        }
    if (!terms.sum)
        step->node_count = covered;
    return terms;
}
