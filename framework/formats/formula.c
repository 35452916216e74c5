#include "formats/formula.h"

#include <locale.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_DEPTH = 100 };

/* ---------------------------------------------------------------- names */

static int compare(const char *known, const char *name, size_t length) {
    const int order = strncmp(known, name, length);
    return order ? order : known[length] != 0;
}

/* Gives the name's place, or where it would go. */
static bool find(const ci_scope *scope, const char *name, size_t length, int *place) {
    *place = 0;
    for (int end = scope->count; *place < end;) {
        const int middle = (*place + end) / 2;
        if (compare(scope->at[middle].name, name, length) < 0)
            *place = middle + 1;
        else
            end = middle;
    }
    return *place < scope->count && !compare(scope->at[*place].name, name, length);
}

bool ci_scope_add(ci_scope *scope, const char *name, double value) {
    int place;
    if (find(scope, name, strlen(name), &place) || scope->count == CI_MAX_SIZE_NAMES)
        return false;
    memmove(scope->at + place + 1, scope->at + place, (size_t)(scope->count++ - place) * sizeof scope->at[0]);
    scope->at[place].name = name;
    scope->at[place].value = value;
    return true;
}

/* ---------------------------------------------------------------- operators and functions */

/* An operator comes before any that it starts with. */
typedef enum { EQUAL, UNEQUAL, AT_MOST, AT_LEAST, LESS, MORE, PLUS, MINUS, POWER, TIMES, WHOLE, OVER, REST } operation;
static const char *const signs[] = {"==", "!=", "<=", ">=", "<", ">", "+", "-", "**", "*", "//", "/", "%"};
enum { COMPARISON, SUM, PRODUCT, EXPONENT };

static int level_of(operation op) {
    return op < PLUS ? COMPARISON : op < POWER ? SUM : op > POWER ? PRODUCT : EXPONENT;
}

static double apply(operation op, double a, double b) {
    if (!isfinite(a) || !isfinite(b))
        return NAN;
    const double results[] = {
        [EQUAL] = a == b,    [UNEQUAL] = a != b, [AT_MOST] = a <= b,     [LESS] = a<b, [MORE] = a> b,
        [AT_LEAST] = a >= b, [PLUS] = a + b,     [MINUS] = a - b,        [POWER] = op == POWER ? pow(a, b) : 0,
        [TIMES] = a * b,     [OVER] = a / b,     [WHOLE] = floor(a / b), [REST] = a - b * floor(a / b)};
    return results[op];
}

static double smaller(double a, double b) { return a < b || isnan(a) ? a : b; }
static double larger(double a, double b) { return a > b || isnan(a) ? a : b; }
static double single(double a) { return (float)a; }

static const struct {
    const char *name;
    double (*of_one)(double), (*of_two)(double, double);
} functions[] = {{"min", NULL, smaller}, {"max", NULL, larger}, {"floor", floor},   {"ceil", ceil},
                 {"round", nearbyint},   {"sqrt", sqrt},        {"float32", single}};

/* ---------------------------------------------------------------- reading */

typedef struct {
    const ci_scope *scope;
    const char *at;
    int depth;
} reader;

static cinfer_status read_formula(reader *r, int level, double *value);

static bool is_next(reader *r, const char *sign) {
    r->at += strspn(r->at, " ");
    return !strncmp(r->at, sign, strlen(sign));
}

static bool take(reader *r, const char *sign) {
    const bool found = is_next(r, sign);
    r->at += found ? strlen(sign) : 0;
    return found;
}

static cinfer_status lacks(const reader *r, const char *what) {
    if (!*r->at)
        return ci_fail(CINFER_ERROR_FORMAT, "it ends where %s should come", what);
    return ci_fail(CINFER_ERROR_FORMAT, "%s should come at \"%.20s\"", what, r->at);
}

static cinfer_status read_until(reader *r, const char *sign, double *value) {
    CI_TRY(read_formula(r, COMPARISON, value));
    return take(r, sign) ? CINFER_OK : lacks(r, *sign == ',' ? "a comma" : "a closing bracket");
}

static cinfer_status read_call(reader *r, const char *name, size_t length, double *value) {
    for (int i = 0; i < CI_COUNT(functions); i++) {
        if (compare(functions[i].name, name, length))
            continue;
        double first = 0;
        if (functions[i].of_two)
            CI_TRY(read_until(r, ",", &first));
        CI_TRY(read_until(r, ")", value));
        *value = functions[i].of_two ? functions[i].of_two(first, *value) : functions[i].of_one(*value);
        return CINFER_OK;
    }
    return ci_fail(CINFER_ERROR_FORMAT, "there is no function \"%.*s\"", (int)ci_min((int64_t)length, 80), name);
}

static cinfer_status read_operand(reader *r, double *value) {
    if (take(r, "("))
        return read_until(r, ")", value);
    if (take(r, "-")) {
        CI_TRY(read_formula(r, EXPONENT, value));
        *value = -*value;
        return CINFER_OK;
    }
    if (*r->at >= '0' && *r->at <= '9') {
        const locale_t plain = newlocale(LC_ALL_MASK, "C", (locale_t)0);
        *value = strtod_l(r->at, (char **)&r->at, plain);
        freelocale(plain);
        return CINFER_OK;
    }
    const char *name = r->at;
    const size_t length = strspn(name, "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ_0123456789");
    if (!length)
        return lacks(r, "a number or a name");
    r->at += length;
    if (take(r, "("))
        return read_call(r, name, length, value);
    int place;
    if (!find(r->scope, name, length, &place))
        return ci_fail(CINFER_ERROR_FORMAT, "no size is named \"%.*s\"", (int)ci_min((int64_t)length, 80), name);
    *value = r->scope->at[place].value;
    return CINFER_OK;
}

/* Reads as far as the operators are of this level or a tighter one. */
static cinfer_status read_formula(reader *r, int level, double *value) {
    if (++r->depth > MAX_DEPTH)
        return ci_fail(CINFER_ERROR_FORMAT, "it nests deeper than the limit of %d", MAX_DEPTH);
    CI_TRY(read_operand(r, value));
    for (bool compared = false;;) {
        int op = 0;
        while (op < CI_COUNT(signs) && !is_next(r, signs[op]))
            op++;
        if (op == CI_COUNT(signs) || level_of(op) < level)
            break;
        if (compared)
            return ci_fail(CINFER_ERROR_FORMAT, "comparisons can't be chained");
        compared = level_of(op) == COMPARISON;
        r->at += strlen(signs[op]);
        double right;
        CI_TRY(read_formula(r, level_of(op) + (op != POWER), &right));
        *value = apply(op, *value, right);
    }
    r->depth--;
    return CINFER_OK;
}

cinfer_status ci_formula_value(const ci_scope *scope, const char *text, double *value) {
    reader r = {scope, text, 0};
    cinfer_status status = read_formula(&r, COMPARISON, value);
    if (!status && *r.at)
        status = lacks(&r, "an operator");
    if (status)
        ci_error_prefix("the formula \"%.80s\"", text);
    return status;
}
