/* Every valid model gets a plan on every GPU. Planning only reads the device's description, so none is needed. */
#include "branchy.h"

#include "plan/passes.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { GRAPHS = 2000 };

static ci_context gpu_of(int capability, int most_cluster) {
    const int kilobytes = capability == 90 ? 227 : capability == 80 ? 99 : 64;
    ci_context context = {.device = {.capability = capability,
                                     .arch = capability,
                                     .hopper = capability == 90,
                                     .multiprocessors = capability == 90 ? 132 : 40,
                                     .shared_bytes = kilobytes << 10,
                                     .multiprocessor_shared_bytes = (kilobytes + 1) << 10,
                                     .most_cluster = most_cluster,
                                     .l2_bytes = 4 << 20}};
    ci_derive_rates(&context.device, 1600, 1e6);
    return context;
}

static ci_plan *plan_of(const cinfer_model *model, const cinfer_options *options, ci_context *context,
                        const cinfer_tensor *input) {
    ci_plan *plan;
    assert_ok(ci_plan_create(model, options, context, input, &(cinfer_tensor){0}, &plan));
    assert_ok(ci_plan_choose(plan));
    return plan;
}

/* Each node is computed once, and written before any other step reads it. */
static void check_steps(const ci_plan *plan) {
    bool *done = calloc((size_t)plan->node_count, sizeof *done);
    for (int i = 0; i < plan->setup_count + plan->step_count; i++) {
        const ci_step *step = plan->setup[i];
        for (int j = 0; j < step->node_count; j++)
            for (int k = 0; k < step->nodes[j]->input_count; k++) {
                const ci_node *input = step->nodes[j]->inputs[k];
                while (input->is_view)
                    input = input->inputs[0];
                assert_true(!ci_is_computed(input) || done[input->index] || ci_covers(step, input));
            }
        for (int j = 0; j < step->node_count; j++) {
            assert_true(step->nodes[j]->is_view || !done[step->nodes[j]->index]);
            done[step->nodes[j]->index] = true;
        }
    }
    for (int i = 0; i < plan->node_count; i++)
        assert_true(done[i] || !ci_is_computed(plan->nodes[i]));
    free(done);
}

static void branchy_graphs_are_covered(void **state) {
    (void)state;
    for (unsigned seed = 0; seed < GRAPHS; seed++) {
        cinfer_tensor input;
        cinfer_model *model = branchy_model(seed, seed % 3 ? 1 : 32, seed % 5 ? 14 : 56, &input);
        const cinfer_options options = {.backend = CI_NATIVE, .precision = seed % 8 < 4 ? CI_FP32 + seed % 4 : CI_FP16};
        for (int i = 0; i < 3; i++) {
            ci_context context = gpu_of((const int[]){75, 80, 90}[i], i < 2 ? 1 : 8);
            ci_plan *plan = plan_of(model, &options, &context, &input);
            check_steps(plan);
            ci_plan_free(plan);
        }
        cinfer_model_free(model);
    }
}

/* Both products would take the addition. One does, and the other still takes its own neighbours. */
static void a_scaled_branch_meets_a_shortcut(void **state) {
    (void)state;
    const cinfer_tensor input = {.rank = 2, .shape = {64, 32}};
    cinfer_model *model =
        model_of("{\"name\": \"short\", \"type\": \"dense\", \"out_features\": 32},"
                 "{\"name\": \"main\", \"type\": \"dense\", \"out_features\": 32, \"inputs\": [\"0\"]},"
                 "{\"name\": \"gamma\", \"type\": \"constant\", \"shape\": [32], \"inputs\": []},"
                 "{\"name\": \"scaled\", \"type\": \"mul\", \"inputs\": [\"gamma\", \"main\"]},"
                 "{\"name\": \"sum\", \"type\": \"add\", \"inputs\": [\"short\", \"scaled\"]}",
                 "sum", &input);
    const cinfer_options options = {.backend = CI_NATIVE, .precision = CI_FP16};
    ci_context context = gpu_of(80, 1);
    ci_plan *plan = plan_of(model, &options, &context, &input);
    assert_int_equal(plan->step_count, 4); /* with a copy at each port */
    ci_plan_free(plan);
    cinfer_model_free(model);
}

static void only_the_slice_is_computed(void **state) {
    (void)state;
    const cinfer_tensor input = {.rank = 3, .shape = {4, 50, 32}};
    cinfer_model *model = model_of("{\"name\": \"rows\", \"type\": \"dense\", \"out_features\": 32},"
                                   "{\"name\": \"sum\", \"type\": \"add\", \"inputs\": [\"0\", \"rows\"]},"
                                   "{\"name\": \"token\", \"type\": \"slice\", \"axis\": 1, \"stop\": 1}",
                                   "token", &input);
    const cinfer_options options = {.backend = CI_NATIVE, .precision = CI_FP16};
    ci_context context = gpu_of(80, 1);
    ci_plan *plan = plan_of(model, &options, &context, &input);
    check_steps(plan);
    double flops = 0;
    for (int i = 0; i < plan->step_count; i++)
        flops += ci_step_flops(plan->steps[i]);
    assert_int_equal((int)flops, 2 * 4 * 32 * 32);
    ci_plan_free(plan);
    cinfer_model_free(model);
}

/* The most blocks that any offer puts in a cluster. */
static long widest_cluster(int most_cluster) {
    const cinfer_tensor input = {.rank = 4, .shape = {1, 1024, 7, 7}};
    cinfer_model *model =
        model_of("{\"name\": \"y\", \"type\": \"conv2d\", \"out_channels\": 256, \"kernel\": 3}", "y", &input);
    const cinfer_options options = {.backend = CI_NATIVE, .precision = CI_FP16};
    ci_context context = gpu_of(90, most_cluster);
    ci_plan *plan = plan_of(model, &options, &context, &input);
    long widest = 0;
    for (int i = 0; i < plan->offer_count; i++)
        if (!strcmp(plan->offers[i]->impl->name, "product_latency"))
            widest = ci_max(widest, strtol(strstr(plan->offers[i]->variant.name, "split") + 5, NULL, 10));
    ci_plan_free(plan);
    cinfer_model_free(model);
    return widest;
}

static void clusters_fit_the_device(void **state) {
    (void)state;
    assert_true(widest_cluster(8) > 3);
    assert_int_equal(widest_cluster(3), 3);
    assert_int_equal(widest_cluster(1), 1);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(branchy_graphs_are_covered), cmocka_unit_test(a_scaled_branch_meets_a_shortcut),
        cmocka_unit_test(only_the_slice_is_computed), cmocka_unit_test(clusters_fit_the_device)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
