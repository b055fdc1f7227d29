#include "tests/unit/unit.h"

#include "deploy/baton/bench/report.h"

static void succeed(tally *t, int64_t due_ms, int64_t first_ms, int64_t last_ms, int n_output)
{
    reply r = {.first_output_us = first_ms * 1000,
               .last_chunk_us = last_ms * 1000,
               .usage = {100, n_output, -1, -1, -1}};
    tally_success(t, &r, due_ms * 1000, 11);
}

static double figure(const json_t *report, const char *group, const char *key)
{
    const json_t *value = json_object_get(json_object_get(report, group), key);
    assert_true(json_is_number(value));
    return json_number_value(value);
}

static void times_count_from_when_a_request_was_due_and_goodput_needs_both_limits(void **state)
{
    (void)state;
    tally t = {.slo_ttft_ms = 100, .slo_tpot_ms = 10, .n_planned = 5, .duration_s = 4};
    succeed(&t, 1000, 1100, 1200, 11); /* at both limits */
    succeed(&t, 1000, 1200, 1210, 11); /* starts late */
    succeed(&t, 1000, 1040, 1440, 11); /* goes slowly */
    succeed(&t, 1000, 1020, 1020, 1);  /* has no time per token */
    tally_failure(&t, FAILURE_STATUS, HTTP_TOO_MANY_REQUESTS, &(error){0});
    json_t *report = report_create(&t, "m", 0);
    assert_float_equal(figure(report, "ttft_ms", "mean"), 90, 1e-6);
    assert_float_equal(figure(report, "tpot_ms", "mean"), 17, 1e-6);
    assert_float_equal(figure(report, "end_to_end_ms", "max"), 440, 1e-6);
    assert_float_equal(figure(report, "goodput", "requests_per_s"), 0.5, 1e-6);
    assert_float_equal(figure(report, "goodput", "share"), 0.4, 1e-6);
    assert_float_equal(figure(report, "requests", "short"), 1, 0);
    assert_true(json_is_null(json_object_get(report, "hit_rate")));
    assert_true(json_is_null(json_object_get(report, "draft_acceptance")));

    buf table = {0};
    report_format_table(report, &table);
    assert_contains(buf_text(&table),
                    "0.50 requests/s; 40.0% met 100 ms to the first token and 10 ms per token");
    assert_contains(buf_text(&table), "1.00 requests/s, 100.0 prompt tokens/s, 8.5 output tokens/s");
    buf_free(&table);
    json_decref(report);
    tally_free(&t);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(times_count_from_when_a_request_was_due_and_goodput_needs_both_limits),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
