#include "base/clock.h"
#include "base/lull.h"
#include "tests/unit/unit.h"

static void a_call_starts_only_where_it_is_likely_to_end_before_the_next_burst(void **state)
{
    (void)state;
    lull_rhythm long_steps = {.start_us = 500, .last_length_us = 10000};
    assert_true(lull_has_room(&long_steps, 500));
    assert_true(lull_has_room(&long_steps, 6000));
    assert_false(lull_has_room(&long_steps, 9700));
    assert_false(lull_has_room(&long_steps, 12000));
    assert_true(lull_has_room(&long_steps, 500 + LULL_QUIET_US));

    lull_rhythm short_steps = {.start_us = 500, .last_length_us = 900};
    assert_false(lull_has_room(&short_steps, 600));

    long_steps.is_busy = true;
    assert_false(lull_has_room(&long_steps, 500));
    assert_false(lull_has_room(&long_steps, 500 + LULL_QUIET_US));
}

static void a_burst_that_never_ends_only_delays_the_call(void **state)
{
    (void)state;
    lulls l = {0};
    lulls_end(&l);
    int64_t start_us = clock_us();
    lulls_await(&l);
    assert_true(clock_us() - start_us >= LULL_PATIENCE_US);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_call_starts_only_where_it_is_likely_to_end_before_the_next_burst),
        cmocka_unit_test(a_burst_that_never_ends_only_delays_the_call),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
