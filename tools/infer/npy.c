#include "npy.h"

#include <ctype.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_HEADER_BYTES = NPY_MOST_HEADER_BYTES - 12 };
#define MAX_ELEMENTS ((int64_t)1 << 40)

static const char damaged[] = "its .npy header is damaged", truncated[] = "the .npy file is truncated";

/* The header is a Python dictionary. This finds where a key's value starts, or gives "". */
static const char *value_of(const char *header, const char *key) {
    const char *at = strstr(header, key);
    return at ? at + strlen(key) + strspn(at + strlen(key), "'\": ") : "";
}

static const char *parse_type(const char *type, npy_array *array) {
    if (!type[0])
        return damaged;
    if (!strchr("<>|=", type[0]) || !type[1] || !strchr("fiub", type[1]) || !type[2] || !strchr("1248", type[2]) ||
        isdigit((unsigned char)type[3]) || (type[1] == 'f' && type[2] == '1'))
        return "its elements must be plain floats, integers or booleans";
    array->big_endian = type[0] == '>';
    array->kind = type[1];
    array->item_bytes = type[2] - '0';
    return NULL;
}

static const char *parse_shape(const char *at, npy_array *array) {
    if (*at++ != '(')
        return damaged;
    array->count = 1;
    for (at += strspn(at, " "); *at != ')'; at += strspn(at, "L, ")) {
        if (!isdigit((unsigned char)*at))
            return damaged;
        if (array->rank == CINFER_MAX_RANK)
            return "its rank is past the limit of 8";
        char *end;
        const int64_t size = strtoll(at, &end, 10);
        if (size == 0)
            return "it has no elements";
        if (size > MAX_ELEMENTS / array->count)
            return "its shape is past the limit of 2^40 elements";
        array->count *= size;
        array->shape[array->rank++] = size;
        at = end;
    }
    return NULL;
}

const char *npy_parse(const void *bytes, size_t size, npy_array *array) {
    const unsigned char *file = bytes;
    *array = (npy_array){0};
    if (size < sizeof NPY_MAGIC - 1 || memcmp(file, NPY_MAGIC, sizeof NPY_MAGIC - 1) != 0)
        return "not a .npy file";
    if (size < 12)
        return truncated;
    if (file[6] < 1 || file[6] > 3)
        return "its .npy version is not 1, 2 or 3";
    const size_t start = file[6] == 1 ? 10 : 12;
    size_t length = 0;
    for (size_t i = start; i > 8; i--)
        length = length << 8 | file[i - 1];
    if (length > size - start)
        return truncated;
    if (length > MAX_HEADER_BYTES)
        return "its .npy header is past the limit of 10,000 bytes";

    char header[MAX_HEADER_BYTES + 1];
    memcpy(header, file + start, length);
    header[length] = '\0';
    const char *problem = parse_type(value_of(header, "descr"), array);
    if (problem || (problem = parse_shape(value_of(header, "shape"), array)))
        return problem;
    const char order = *value_of(header, "fortran_order");
    if (order != 'T' && order != 'F')
        return damaged;
    array->fortran_order = order == 'T';
    array->data_at = start + length;
    return (uint64_t)(array->count * array->item_bytes) > size - start - length ? truncated : NULL;
}

int64_t elements_of(const int64_t *shape, int rank) {
    int64_t count = 1;
    for (int axis = 0; axis < rank; axis++)
        count *= shape[axis];
    return count;
}

static float from_half(unsigned bits) {
    const int exponent = (int)(bits >> 10 & 31), fraction = (int)(bits & 1023);
    float size = fraction ? NAN : INFINITY;
    if (exponent < 31)
        size = exponent ? ldexpf((float)(fraction + 1024), exponent - 25) : ldexpf((float)fraction, -24);
    return bits >> 15 ? -size : size;
}

static float element(const npy_array *array, int64_t index) {
    const int size = array->item_bytes, unused_bits = 64 - 8 * size;
    union {
        uint64_t bits;
        float single;
        double twice;
    } value = {0};
    for (int i = 0; i < size; i++)
        value.bits = value.bits << 8 | array->data[index * size + (array->big_endian ? i : size - 1 - i)];
    if (array->kind == 'f')
        return size == 2 ? from_half((unsigned)value.bits) : size == 4 ? value.single : (float)value.twice;
    return array->kind == 'i' ? (float)((int64_t)(value.bits << unused_bits) >> unused_bits) : (float)value.bits;
}

static int64_t fortran_index(const npy_array *array, int64_t index) {
    int64_t stored = 0;
    for (int axis = array->rank - 1; axis >= 0; index /= array->shape[axis--])
        stored = stored * array->shape[axis] + index % array->shape[axis];
    return stored;
}

void npy_read(const npy_array *array, int64_t first, int64_t count, float *to) {
    if (array->kind == 'f' && array->item_bytes == 4 && !array->big_endian && !array->fortran_order)
        memcpy(to, array->data + 4 * first, 4 * (size_t)count);
    else
        for (int64_t i = 0; i < count; i++)
            to[i] = element(array, array->fortran_order ? fortran_index(array, first + i) : first + i);
}

void npy_header(const int64_t *shape, int rank, char header[NPY_HEADER_BYTES]) {
    char *at = header + sprintf(header, NPY_MAGIC "\1%c%c%c{'descr': '<f4', 'fortran_order': False, 'shape': (", 0,
                                NPY_HEADER_BYTES - 10, 0);
    for (int axis = 0; axis < rank; axis++)
        at += sprintf(at, "%lld, ", (long long)shape[axis]);
    at += sprintf(at, ")}");
    memset(at, ' ', (size_t)(header + NPY_HEADER_BYTES - at));
    header[NPY_HEADER_BYTES - 1] = '\n';
}
