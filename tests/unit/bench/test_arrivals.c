#include "tests/unit/unit.h"

#include "deploy/baton/bench/arrivals.h"
#include "deploy/baton/trace/summary.h"

/* An exponential distribution's median is ln 2 times its mean, and its 90th percentile ln 10 times. */
static void gaps_at_a_rate_are_exponential(void **state)
{
    (void)state;
    arrivals a = {.pace = PACE_RATE, .rate_per_s = 1000, .n_total = 50000, .max_open = 50000, .seed = 1};
    sample_vec gaps_us = {0};
    for (int64_t last_us = 0, due_us; (due_us = arrivals_next_us(&a)) != ARRIVAL_NEVER; last_us = due_us) {
        assert_int_equal(arrivals_begin(&a), gaps_us.count);
        vec_push(&gaps_us, (double)(due_us - last_us));
    }
    summary s = summary_of(&gaps_us);
    assert_int_equal(s.count, 50000);
    assert_float_equal(s.mean, 1000, 20);
    assert_float_equal(s.p50, 693, 20);
    assert_float_equal(s.p90, 2303, 60);
    vec_free(&gaps_us);
}

static void a_request_that_waits_for_a_place_keeps_its_scaled_time(void **state)
{
    (void)state;
    trace_request requests[] = {{.arrival_ms = 0}, {.arrival_ms = 8}};
    trace t = {.requests = {.items = requests, .count = 2}};
    arrivals a = {.pace = PACE_TRACE, .trace = &t, .time_scale = 0.25, .n_total = 2, .max_open = 1};
    arrivals_begin(&a);
    assert_int_equal(arrivals_next_us(&a), ARRIVAL_NEVER);
    arrivals_end(&a, 9000000);
    assert_int_equal(arrivals_next_us(&a), 2000);
}

static void at_a_concurrency_a_request_is_due_when_its_place_came_free(void **state)
{
    (void)state;
    arrivals a = {.pace = PACE_CONCURRENCY, .n_total = 8, .max_open = 2};
    for (int64_t round = 0; round < 4; round++) {
        for (int64_t place = 1; place <= 2; place++) {
            assert_int_equal(arrivals_next_us(&a), round * 100 + (round ? place : 0));
            arrivals_begin(&a);
        }
        assert_int_equal(arrivals_next_us(&a), ARRIVAL_NEVER);
        arrivals_end(&a, round * 100 + 101);
        arrivals_end(&a, round * 100 + 102);
    }
    assert_int_equal(arrivals_next_us(&a), ARRIVAL_NEVER);
    arrivals_free(&a);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(gaps_at_a_rate_are_exponential),
        cmocka_unit_test(a_request_that_waits_for_a_place_keeps_its_scaled_time),
        cmocka_unit_test(at_a_concurrency_a_request_is_due_when_its_place_came_free),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
