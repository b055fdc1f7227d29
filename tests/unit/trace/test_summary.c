#include "tests/unit/unit.h"

#include "deploy/baton/trace/summary.h"

/* The values are numpy.percentile([8, 1, 100, 4, 2, 16], [50, 90, 99]). */
static void percentiles_match_numpy(void **state)
{
    (void)state;
    double values[] = {8, 1, 100, 4, 2, 16};
    summary s = summary_of(&(sample_vec){.items = values, .count = 6});
    assert_int_equal(s.count, 6);
    assert_float_equal(s.mean, 21.83333, 1e-4);
    assert_float_equal(s.p50, 6, 1e-4);
    assert_float_equal(s.p90, 58, 1e-4);
    assert_float_equal(s.p99, 95.8, 1e-4);
    assert_float_equal(s.max, 100, 0);
}

static void one_sample_is_every_percentile_and_none_gives_zeros(void **state)
{
    (void)state;
    double value = 3;
    summary one = summary_of(&(sample_vec){.items = &value, .count = 1}), none = summary_of(&(sample_vec){0});
    assert_true(one.mean == 3 && one.p50 == 3 && one.p99 == 3 && one.max == 3);
    assert_true(none.count == 0 && none.mean == 0 && none.p99 == 0);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(percentiles_match_numpy),
        cmocka_unit_test(one_sample_is_every_percentile_and_none_gives_zeros),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
