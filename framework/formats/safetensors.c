#include "formats/safetensors.h"

#include "formats/json.h"

#include <stdlib.h>
#include <string.h>

enum { LENGTH_BYTES = 8 };

/* Where a tensor lies, counted from the start of the data. */
typedef struct {
    size_t begin, end;
    ci_weight *weight;
} extent;

static cinfer_status read_header_size(const ci_source *source, size_t *size) {
    unsigned char start[LENGTH_BYTES + 1];
    if (source->size < sizeof start)
        return ci_fail(CINFER_ERROR_FORMAT, "%zu bytes are too few for a safetensors file", source->size);
    CI_TRY(ci_source_read(source, 0, sizeof start, start));
    *size = 0;
    for (int i = LENGTH_BYTES - 1; i >= 0; i--)
        *size = *size << 8 | start[i];

    if (!memcmp(start, "version h", sizeof start))
        return ci_fail(CINFER_ERROR_FORMAT, "it is a Git LFS pointer, not the weights: run `git lfs pull`");
    if (*size > CI_MAX_JSON_BYTES && (!memcmp(start, "PK\3\4", 4) || !memcmp(start, "\x80\2", 2)))
        return ci_fail(CINFER_ERROR_FORMAT, "it is a zip or pickle, as from torch.save, not a safetensors file");
    if (start[LENGTH_BYTES] != '{')
        return ci_fail(CINFER_ERROR_FORMAT, "it is not a safetensors file");
    if (*size > CI_MAX_JSON_BYTES)
        return ci_fail(CINFER_ERROR_FORMAT, "its header of %zu bytes is past the limit of %zu MiB", *size,
                       CI_MAX_JSON_BYTES >> 20);
    if (*size > source->size - LENGTH_BYTES)
        return ci_fail(CINFER_ERROR_FORMAT, "it is cut short: its header needs %zu bytes, but %zu follow", *size,
                       source->size - LENGTH_BYTES);
    return CINFER_OK;
}

static cinfer_status read_header(const ci_source *source, size_t size, cJSON **header) {
    char *text = malloc(size + 1);
    if (!text)
        return ci_no_memory();
    cinfer_status status = ci_source_read(source, LENGTH_BYTES, size, text);
    if (status == CINFER_OK)
        status = ci_json_parse(text, size, header);
    if (status != CINFER_OK)
        ci_error_prefix("header");
    free(text);
    return status;
}

static bool is_size(const cJSON *value) { return ci_json_is_integer(value) && value->valuedouble >= 0; }

static cinfer_status parse_shape(const cJSON *list, ci_shape *shape) {
    if (!cJSON_IsArray(list) || cJSON_GetArraySize(list) > CI_MAX_RANK)
        return ci_json_fail("shape", "a list of up to 8 sizes", list);
    double elements = 1;
    for (const cJSON *size = list->child; size; size = size->next) {
        if (!is_size(size))
            return ci_json_fail("shape", "a list of sizes", list);
        shape->dims[shape->rank++] = (int64_t)size->valuedouble;
        elements *= size->valuedouble ? size->valuedouble : 1;
    }
    return elements > (double)CI_MAX_ELEMENTS ? ci_json_fail("shape", "within 2^40 elements", list) : CINFER_OK;
}

static cinfer_status parse_tensor(ci_pool *pool, const cJSON *entry, extent *place) {
    static const ci_dtype readable[] = {CI_F32, CI_F16, CI_BF16, CI_Q8, CI_E4M3, CI_BOOL, CI_U8, CI_I32, CI_I64};
    const char *type;
    CI_TRY(ci_json_string(entry, "dtype", true, &type));
    const cJSON *offsets = ci_json_get(entry, "data_offsets");
    if (!cJSON_IsArray(offsets) || cJSON_GetArraySize(offsets) != 2 || !is_size(offsets->child) ||
        !is_size(offsets->child->next) || offsets->child->valuedouble > offsets->child->next->valuedouble)
        return ci_json_fail("data_offsets", "[begin, end]", offsets);
    place->begin = (size_t)offsets->child->valuedouble;
    place->end = (size_t)offsets->child->next->valuedouble;

    ci_weight *weight = place->weight;
    weight->name = ci_pool_strdup(pool, entry->string);
    if (!weight->name)
        return ci_no_memory();
    int row = 0;
    while (row < CI_COUNT(readable) && strcmp(type, ci_dtypes[readable[row]].name) != 0)
        row++;
    if (row == CI_COUNT(readable)) {
        weight->shape.rank = 1;
        weight->foreign_type = ci_pool_strdup(pool, type);
        return weight->foreign_type ? CINFER_OK : ci_no_memory();
    }
    weight->dtype = readable[row];
    CI_TRY(parse_shape(ci_json_get(entry, "shape"), &weight->shape));
    const size_t bytes = (size_t)ci_shape_count(&weight->shape) * ci_dtype_size(weight->dtype);
    if (bytes != place->end - place->begin)
        return ci_fail(CINFER_ERROR_FORMAT, "%s %s needs %zu bytes, but its offsets span %zu", type,
                       ci_shape_text(&weight->shape).text, bytes, place->end - place->begin);
    return CINFER_OK;
}

static int compare_extents(const void *first, const void *second) {
    const extent *a = first, *b = second;
    return a->begin != b->begin ? (a->begin > b->begin) - (a->begin < b->begin) : (a->end > b->end) - (a->end < b->end);
}

static cinfer_status check_cover(extent *places, int count, size_t size) {
    qsort(places, (size_t)count, sizeof *places, compare_extents);
    size_t end = 0;
    for (int i = 0; i < count; end = places[i++].end)
        if (places[i].begin != end)
            return ci_fail(CINFER_ERROR_FORMAT, "tensor \"%s\" begins at %zu, but the data before it ends at %zu",
                           places[i].weight->name, places[i].begin, end);
    if (end != size)
        return ci_fail(CINFER_ERROR_FORMAT, "it is %s: its tensors need %zu bytes, but it holds %zu",
                       end > size ? "cut short" : "too long", end, size);
    return CINFER_OK;
}

static cinfer_status read_tensors(ci_pool *pool, const ci_source *source, const cJSON *header, size_t data_at,
                                  ci_weight **weights, int *count) {
    const size_t most = (size_t)cJSON_GetArraySize(header), size = source->size - data_at;
    if (most > CI_MAX_TENSORS)
        return ci_fail(CINFER_ERROR_FORMAT, "its %zu tensors are past the limit of %d", most, CI_MAX_TENSORS);
    extent *places = ci_pool_alloc(pool, most, sizeof *places);
    *weights = ci_pool_alloc(pool, most, sizeof **weights);
    if (!places || !*weights)
        return ci_no_memory();
    *count = 0;
    for (const cJSON *entry = header->child; entry; entry = entry->next) {
        if (!strcmp(entry->string, "__metadata__"))
            continue;
        places[*count].weight = *weights + *count;
        const cinfer_status status = parse_tensor(pool, entry, &places[(*count)++]);
        if (status != CINFER_OK)
            return ci_error_prefix("tensor \"%s\"", entry->string), status;
    }
    CI_TRY(check_cover(places, *count, size));

    char *data = ci_pool_alloc(pool, size, 1);
    if (!data)
        return ci_no_memory();
    for (int i = 0; i < *count; i++)
        places[i].weight->data = data + places[i].begin;
    return ci_source_read(source, data_at, size, data);
}

static cinfer_status check_export(const cJSON *header, const char *wanted) {
    const char *found = cJSON_GetStringValue(ci_json_get(ci_json_get(header, "__metadata__"), "cinfer_export_id"));
    if (!wanted || !found || !strcmp(wanted, found))
        return CINFER_OK;
    return ci_fail(CINFER_ERROR_FORMAT, "they come from another export than the model file: copy both files of one "
                                        "export, or remove \"export_id\" if you mean to mix them");
}

cinfer_status ci_safetensors_read(ci_pool *pool, const ci_source *source, const char *export_id, ci_weight **weights,
                                  int *count) {
    size_t header_size;
    cJSON *header;
    CI_TRY(read_header_size(source, &header_size));
    CI_TRY(read_header(source, header_size, &header));
    cinfer_status status = check_export(header, export_id);
    if (status == CINFER_OK)
        status = read_tensors(pool, source, header, LENGTH_BYTES + header_size, weights, count);
    cJSON_Delete(header);
    return status;
}
