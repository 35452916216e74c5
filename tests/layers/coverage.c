/* Finds implementations that the tables never reach. Every offer gets run, so planning each case is enough. */
#include "harness.h"

#include <stdio.h>

typedef struct {
    const ci_impl *impls[512];
    int count;
} impl_set;

static int find(const impl_set *set, const ci_impl *impl) {
    for (int i = 0; i < set->count; i++)
        if (set->impls[i] == impl)
            return i;
    return -1;
}

static void strike_offered(impl_set *missing, const layer_case *c, target *t) {
    /* Asking the vendor libraries is slow, and soon needless. */
    t->options.every_backend = false;
    for (int i = 0; i < missing->count; i++)
        t->options.every_backend |= missing->impls[i]->backend == CI_CUDNN || missing->impls[i]->backend == CI_CUBLAS;
    ci_plan *plan;
    if (!runs_on(c, t) || plan_case(c, t, &plan))
        return;
    for (int i = 0; i < plan->offer_count; i++) {
        const int at = find(missing, plan->offers[i]->impl);
        if (at >= 0)
            missing->impls[at] = missing->impls[--missing->count];
    }
    ci_plan_free(plan);
}

int count_unexercised(const char *const *tables, int table_count, target *targets, int target_count) {
    impl_set missing = {0};
    for (const ci_layer_type *const *type = ci_layer_types; *type; type++)
        for (const ci_impl *const *impl = (*type)->impls; impl && *impl; impl++)
            if (is_wanted(*impl, targets) && find(&missing, *impl) < 0 && missing.count < CI_COUNT(missing.impls))
                missing.impls[missing.count++] = *impl;

    for (int i = 0; i < table_count; i++) {
        cJSON *rows;
        (void)read_table(tables[i], &rows); /* a broken table fails its own test */
        for (cJSON *row = rows->child; row && missing.count; row = row->next) {
            layer_case c;
            const bool opened = !open_case(tables[i], row, &c);
            for (int j = 0; opened && j < target_count; j++)
                strike_offered(&missing, &c, &targets[j]);
            close_case(&c);
        }
        cJSON_Delete(rows);
    }
    /* Some kernels are offered only where the GPU has Hopper's instructions. */
    const bool complete = device_of(targets)->index < 0 || device_of(targets)->hopper;
    for (int i = 0; i < missing.count; i++)
        printf("%s no case reaches %s\n", complete ? "FAIL" : "On this GPU", missing.impls[i]->name);
    return complete ? missing.count : 0;
}
