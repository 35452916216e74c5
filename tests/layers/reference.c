/* Prints docs/layers.md from the layer types' own tables. */
#include "core/layer.h"

#include <limits.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

static const char introduction[] =
    "# Layers\n\n"
    "<!-- Generated from the tables under layers/ by `build/layer_reference > docs/layers.md`. -->\n\n"
    "These are the types that a [model file](model-format.md) can use. Each runs on the CPU, and on the GPU in fp32 "
    "and\n"
    "fp16.\n\n"
    "- Shapes are in PyTorch's order, and a negative axis counts from the end.\n"
    "- A *pair* is one integer or `[height, width]`. *Sides* are a pair or `[top, left, bottom, right]`.\n"
    "- A list may be written as one number. Infinity is the string `\"inf\"` or `\"-inf\"`.\n"
    "- Where a key takes [formulas](model-format.md#formulas), any of its numbers may be one.\n"
    "- A weight such as `bias` is read from the tensor `NAME.bias`, where NAME is the layer's `weights` key or else "
    "its\n"
    "  name. An optional weight is used if the file has it.\n"
    "- A *view* only changes how its input's memory is read, and usually costs no time.\n\n";

static void print_value(const ci_attr *attr) {
    static const char *const kinds[] = {"integer", "number", "`true`, `false`", "",
                                        "pair",    "sides",  "integers",        "numbers"};
    printf("%s", kinds[attr->kind]);
    for (int i = 0; attr->kind == CI_ATTR_CHOICE && attr->choices[i]; i++)
        printf("%s`%s`", i ? ", " : "", attr->choices[i]);
    if (attr->kind != CI_ATTR_CHOICE && attr->kind != CI_ATTR_BOOL && attr->min >= 0 && attr->max > attr->min)
        printf(attr->min > 0 && attr->min < 1 ? " above 0" : " from %g", attr->min);
    printf("%s", attr->formulas ? ", or formulas" : "");
}

/* A default that the user could not write stands for one that the text explains. */
static void print_default(const ci_attr *attr) {
    if (!attr->fallback)
        printf("required");
    else if (*attr->fallback && (strcmp(attr->fallback, "\"inf\"") != 0 || isinf(attr->max)))
        printf("`%s`", attr->fallback);
}

static void print_type(const ci_layer_type *type) {
    printf("\n## %s\n\n%s\n\nInputs: %d", type->name, type->help, type->min_inputs);
    if (type->max_inputs > type->min_inputs)
        printf(type->max_inputs == INT_MAX ? " or more" : " or %d", type->max_inputs);
    printf(".%s", type->layout == CI_LAYOUT_VIEW ? " A view." : "");
    printf("\n%s", type->attrs ? "\n| Key | Value | Default | Meaning |\n|---|---|---|---|\n" : "");
    for (const ci_attr *attr = type->attrs; attr && attr->key; attr++) {
        printf("| `%s` | ", attr->key);
        print_value(attr);
        printf(" | ");
        print_default(attr);
        printf(" | %s |\n", attr->help);
    }
}

int main(void) {
    printf("%s", introduction);
    for (const ci_layer_type *const *type = ci_layer_types; *type; type++)
        printf("[%s](#%s)%s\n", (*type)->name, (*type)->name, type[1] ? "," : "");
    for (const ci_layer_type *const *type = ci_layer_types; *type; type++)
        print_type(*type);
    return 0;
}
