#include "npy.h"

#include <ctype.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_HEADER_BYTES = NPY_MOST_HEADER_BYTES - 12 };
#define MAX_ELEMENTS ((int64_t)1 << 40)

static const char damaged[] = "its .npy header is damaged", truncated[] = "the .npy file is truncated";

static const struct {
    const char *code; /* NumPy's */
    int64_t lowest, highest;
} types[] = {[CINFER_FLOAT32] = {"<f4"},
             [CINFER_FLOAT16] = {"<f2"},
             [CINFER_UINT8] = {"|u1", 0, UINT8_MAX},
             [CINFER_INT32] = {"<i4", INT32_MIN, INT32_MAX},
             [CINFER_INT64] = {"<i8", INT64_MIN, INT64_MAX},
             [CINFER_BOOL] = {"|b1", 0, 1}};

size_t element_bytes(cinfer_dtype dtype) { return (size_t)(types[dtype].code[2] - '0'); }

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

/* Those of a signed integer are extended. */
static uint64_t bits_of(const npy_array *array, int64_t index) {
    const int size = array->item_bytes, unused_bits = 64 - 8 * size;
    uint64_t bits = 0;
    for (int i = 0; i < size; i++)
        bits = bits << 8 | array->data[index * size + (array->big_endian ? i : size - 1 - i)];
    return array->kind == 'i' ? (uint64_t)((int64_t)(bits << unused_bits) >> unused_bits) : bits;
}

static double real_of(const npy_array *array, uint64_t bits) {
    const union {
        uint64_t bits;
        float single;
        double twice;
    } value = {bits};
    if (array->kind == 'f')
        return array->item_bytes == 2 ? from_half((unsigned)bits) : array->item_bytes == 4 ? value.single : value.twice;
    return array->kind == 'i' ? (double)(int64_t)bits : (double)bits;
}

/* A float may miss its integer by what a recipe's rounding leaves. */
static bool store_whole(const npy_array *array, uint64_t bits, void *to) {
    const double real = real_of(array, bits);
    if (array->kind == 'f' ? !(fabs(real) < 0x1p63 && fabs(real - rint(real)) < 1e-3)
                           : array->kind == 'u' && bits > INT64_MAX)
        return false;
    const int64_t whole = array->kind == 'f' ? llrint(real) : (int64_t)bits;
    memcpy(to, &whole, element_bytes(array->read_as));
    return whole >= types[array->read_as].lowest && whole <= types[array->read_as].highest;
}

static int64_t fortran_index(const npy_array *array, int64_t index) {
    int64_t stored = 0;
    for (int axis = array->rank - 1; axis >= 0; index /= array->shape[axis--])
        stored = stored * array->shape[axis] + index % array->shape[axis];
    return stored;
}

bool npy_is_as_wanted(const npy_array *array) {
    return array->kind == types[array->read_as].code[1] && (size_t)array->item_bytes == element_bytes(array->read_as) &&
           !array->big_endian && !array->fortran_order;
}

const char *npy_read(const npy_array *array, int64_t first, int64_t count, void *to) {
    const size_t size = element_bytes(array->read_as);
    if (npy_is_as_wanted(array))
        return memcpy(to, array->data + (size_t)first * size, (size_t)count * size), NULL;
    for (int64_t i = 0; i < count; i++) {
        const uint64_t bits = bits_of(array, array->fortran_order ? fortran_index(array, first + i) : first + i);
        if (array->read_as == CINFER_FLOAT32)
            ((float *)to)[i] = (float)real_of(array, bits);
        else if (!store_whole(array, bits, (char *)to + (size_t)i * size))
            return "it has a number that is not among the integers which the model's input takes";
    }
    return NULL;
}

void npy_header(cinfer_dtype dtype, const int64_t *shape, int rank, char header[NPY_HEADER_BYTES]) {
    char *at = header + sprintf(header, NPY_MAGIC "\1%c%c%c{'descr': '%s', 'fortran_order': False, 'shape': (", 0,
                                NPY_HEADER_BYTES - 10, 0, types[dtype].code);
    for (int axis = 0; axis < rank; axis++)
        at += sprintf(at, "%lld, ", (long long)shape[axis]);
    at += sprintf(at, ")}");
    memset(at, ' ', (size_t)(header + NPY_HEADER_BYTES - at));
    header[NPY_HEADER_BYTES - 1] = '\n';
}
