/* Arithmetic on named sizes, such as "(height + 31) // 32". It is Python's, in doubles. */
#pragma once

#include "core/base.h"

#define CI_MAX_SIZE_NAMES 1024

/* Sorted by name. */
typedef struct {
    int count;
    struct {
        const char *name;
        double value;
    } at[CI_MAX_SIZE_NAMES];
} ci_scope;

/* False if the name is taken or the scope is full. */
bool ci_scope_add(ci_scope *scope, const char *name, double value);

/* Fails only for bad syntax or an unknown name. A division by zero gives a value that isn't finite. */
cinfer_status ci_formula_value(const ci_scope *scope, const char *text, double *value);
