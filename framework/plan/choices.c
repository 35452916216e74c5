#include "plan/passes.h"

#include <fnmatch.h>
#include <string.h>

/* A name such as "blocks[0]" also stands for itself. */
static bool matches(const ci_choice *choice, const ci_layer *layer) {
    return !strcmp(choice->layers, layer->name) || !fnmatch(choice->layers, layer->name, 0);
}

static cinfer_status check_globs(const cinfer_model *model, const ci_choice *choice, const char *option) {
    for (; choice; choice = choice->next) {
        int i = model->input_count;
        while (i < model->layer_count && !matches(choice, &model->layers[i]))
            i++;
        if (i == model->layer_count)
            return ci_fail(CINFER_ERROR_ARGUMENT, "%s: a %s is set for \"%s\", but no layer's name matches that",
                           model->source, option, choice->layers);
    }
    return CINFER_OK;
}

bool ci_has_weights_for(const cinfer_model *model, ci_precision precision) {
    for (int i = 0; i < model->weight_count; i++)
        if (model->weights[i].scales && model->weights[i].dtype == ci_precision_dtypes[precision])
            return true;
    return false;
}

static cinfer_status check_quantized(const cinfer_model *model, ci_precision precision) {
    if (precision < CI_INT8 || precision == model->precision || ci_has_weights_for(model, precision))
        return CINFER_OK;
    return ci_fail(CINFER_ERROR_ARGUMENT, "%s has no %s weights: make them with cinfer-quantize --precision %s",
                   model->source, ci_precision_names[precision], ci_precision_names[precision]);
}

cinfer_status ci_check_choices(const cinfer_model *model, const cinfer_options *options) {
    CI_TRY(check_quantized(model, options->precision));
    for (const ci_choice *choice = options->precisions; choice; choice = choice->next)
        CI_TRY(check_quantized(model, (ci_precision)choice->value));
    for (const ci_choice *choice = options->outputs; choice; choice = choice->next)
        if (ci_model_find_layer(model, choice->layers) < 0)
            return ci_fail(CINFER_ERROR_ARGUMENT, "%s: there is no layer \"%s\" to take as an output", model->source,
                           choice->layers);
    CI_TRY(check_globs(model, options->backends, "backend"));
    return check_globs(model, options->precisions, "precision");
}

static int last_match(const ci_choice *choice, const ci_layer *layer, int otherwise) {
    for (; choice; choice = choice->next)
        if (matches(choice, layer))
            otherwise = choice->value;
    return otherwise;
}

ci_precision ci_net_precision(const ci_plan *plan) {
    const ci_precision chosen = plan->options->precision ? plan->options->precision : plan->model->precision;
    return chosen && plan->context->device.index >= 0 ? chosen : CI_FP32;
}

void ci_pass_choices(ci_plan *plan) {
    const cinfer_options *options = plan->options;
    const bool gpu = plan->context->device.index >= 0;
    for (int i = 0; i < plan->node_count; i++) {
        ci_node *node = plan->nodes[i];
        /* A file widens its layers to keep them out of fp16, not to let tf32 into a run that is asked to be strict. */
        const bool strict = options->precision == CI_FP32 && node->layer->precision == CI_TF32;
        const int own = strict ? CI_FP32 : (int)node->layer->precision;
        const int precision = gpu ? last_match(options->precisions, node->layer, own) : 0;
        node->precision = precision ? (ci_precision)precision : ci_net_precision(plan);
        if ((node->may_use_8_bits = node->precision >= CI_INT8))
            node->precision = CI_FP16;
        node->backend = (ci_backend)last_match(options->backends, node->layer, gpu ? (int)node->layer->backend : 0);
        node->backend_is_binding = node->backend != CI_AUTO;
        if (!node->backend_is_binding)
            node->backend = options->backend;
    }
}
