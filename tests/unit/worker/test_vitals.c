#include "tests/unit/unit.h"
#include "worker/vitals.h"

static const int64_t SECOND = 1000, DAY = 86400000;

static void only_one_turn_that_outlasts_the_limit_is_stuck(void **state)
{
    (void)state;
    vitals v = {0};
    assert_int_equal(vitals_get(&v, DAY), VITALS_LOADING);
    vitals_start(&v, 5, true);
    int64_t now_ms = DAY;
    for (; now_ms < 2 * DAY; now_ms += 4 * SECOND) {
        assert_int_equal(vitals_get(&v, now_ms), VITALS_READY);
        vitals_work(&v, now_ms);
    }
    v.draining = true;
    assert_int_equal(vitals_get(&v, now_ms), VITALS_DRAINING);
    assert_int_equal(vitals_get(&v, now_ms + 2 * SECOND), VITALS_STUCK);
    vitals_rest(&v, now_ms + 3 * SECOND);
    assert_int_equal(vitals_get(&v, 9 * DAY), VITALS_DRAINING);
}

static void the_automatic_limit_grows_with_slow_steps_but_not_with_stuck_ones(void **state)
{
    (void)state;
    vitals v = {0};
    vitals_start(&v, -1, true);
    vitals_work(&v, 0);
    assert_int_equal(vitals_get(&v, 60 * SECOND), VITALS_READY);
    assert_int_equal(vitals_get(&v, 61 * SECOND), VITALS_STUCK);
    vitals_work(&v, DAY);
    assert_int_equal(vitals_get(&v, DAY + 61 * SECOND), VITALS_STUCK);
    vitals_rest(&v, DAY + 20 * SECOND);
    vitals_work(&v, 2 * DAY);
    assert_int_equal(vitals_get(&v, 2 * DAY + 200 * SECOND), VITALS_READY);
    assert_int_equal(vitals_get(&v, 2 * DAY + 201 * SECOND), VITALS_STUCK);
}

static void a_turn_with_the_work_of_several_gets_their_time_once(void **state)
{
    (void)state;
    vitals v = {0};
    vitals_start(&v, -1, true);
    vitals_work(&v, 0);
    vitals_extend(&v, 19);
    assert_int_equal(vitals_get(&v, 1200 * SECOND), VITALS_READY);
    assert_int_equal(vitals_get(&v, 1201 * SECOND), VITALS_STUCK);
    vitals_work(&v, 100 * SECOND);
    assert_int_equal(vitals_get(&v, 161 * SECOND), VITALS_STUCK);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(only_one_turn_that_outlasts_the_limit_is_stuck),
        cmocka_unit_test(the_automatic_limit_grows_with_slow_steps_but_not_with_stuck_ones),
        cmocka_unit_test(a_turn_with_the_work_of_several_gets_their_time_once),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
