/* What a model says in formulas: named sizes, conditions, and attributes that follow the inputs' shapes. */
#pragma once

#include "formats/formula.h"
#include "formats/json.h"

/* Loading. Reads the top level's "sizes" and "conditions". */
cinfer_status ci_sizes_parse(cinfer_model *model, const cJSON *root);
/* As ci_attrs_parse, for a layer of a known type. One with formulas keeps its text, to be read again for each plan. */
cinfer_status ci_layer_attrs_parse(ci_pool *pool, const cJSON *object, const char *const *other_keys, ci_layer *layer);
/* Checks the syntax and the names of every formula in a finished model. */
cinfer_status ci_sizes_check(const cinfer_model *model);

/* Planning. Fills an empty scope from tensors that fit the inputs' shapes, and refuses them if a condition fails. */
cinfer_status ci_sizes_bind(const cinfer_model *model, const cinfer_tensor *inputs, ci_scope *scope);
/* The attributes of a layer with formulas. */
cinfer_status ci_layer_attrs_at(ci_pool *pool, const ci_layer *layer, const ci_scope *scope, const void **attrs);
