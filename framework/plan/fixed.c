#include "plan/passes.h"

/* A user's callback may give another result each time, and a fault must be reported by the run that it spoils. */
static bool is_fixed(const ci_node *node) {
    bool fixed = !node->is_port && node->type != ci_callback_layer && !node->type->explain_fault;
    for (int i = 0; i < node->input_count; i++)
        fixed &= node->inputs[i]->is_fixed;
    return fixed;
}

cinfer_status ci_pass_fixed(ci_plan *plan) {
    ci_node **others = ci_pool_alloc(&plan->pool, (size_t)plan->node_count, sizeof(ci_node *));
    if (!others)
        return ci_no_memory();
    int count = plan->input_count, other_count = 0;
    for (int i = plan->input_count; i < plan->node_count; i++) {
        ci_node *node = plan->nodes[i];
        node->is_fixed = !plan->options->reference && is_fixed(node);
        if (node->is_fixed)
            plan->nodes[count++] = node;
        else
            others[other_count++] = node;
    }
    for (int i = 0; i < other_count; i++)
        plan->nodes[count + i] = others[i];
    return CINFER_OK;
}
