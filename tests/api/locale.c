/* A host program whose locale writes 0,485. */
#include "support.h"

#include <locale.h>
#include <stdio.h>
#include <string.h>

static void expect_decimal_comma(void) {
    char text[8];
    snprintf(text, sizeof text, "%.1f", 0.5);
    assert_string_equal(text, "0,5");
}

TEST(numbers_are_read_and_written_with_a_point_and_the_locale_stays) {
    assert_non_null(setlocale(LC_ALL, "de_DE"));
    expect_decimal_comma();
    cinfer_model *model;
    assert_ok(cinfer_model_load(TINY, &model));
    assert_non_null(strstr(cinfer_model_metadata(model), "\"number\":0.485}"));
    cinfer_net *net = net_of(model);
    assert_true(answers_rightly(net, 0, PATTERNS));

    const cinfer_tensor input = tiny_input(NULL, 1);
    const char *report;
    assert_ok(cinfer_net_profile(net, &input, 1, &report));
    assert_refused(cinfer_model_load_memory(report, strlen(report), NULL, 0, &model), CINFER_ERROR_FORMAT,
                   "not a cinfer model"); /* so it is valid JSON */
    expect_decimal_comma();
    cinfer_net_free(net);
}

int main(int argc, char **argv) {
    take_device(argc, argv);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(numbers_are_read_and_written_with_a_point_and_the_locale_stays)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
