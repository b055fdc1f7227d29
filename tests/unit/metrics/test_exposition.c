#include "router/metrics/exposition.h"
#include "tests/unit/unit.h"

static void labels_are_escaped_repaired_and_bounded(void **state)
{
    (void)state;
    buf out = {0};
    exposition e = {.out = &out, .model_name = "a\"b\\c\nd\xff"};
    char device[1000] = {0};
    memset(device, 'x', sizeof device - 1);
    memcpy(device + MAX_LABEL_BYTES - 1, "é", 2); /* NOLINT(bugprone-not-null-terminated-result) */
    exposition_gauge(&e, "plain", 0.5, "Help.");
    assert_string_equal(out.data, "# HELP plain Help.\n# TYPE plain gauge\n"
                                  "plain{model_name=\"a\\\"b\\\\c\\nd\uFFFD\"} 0.5\n");
    buf_truncate(&out, 0);
    exposition_label(&e, "device", device);
    exposition_sample(&e, 1234567890123456);
    assert_contains(out.data, "x\uFFFD\"} 1234567890123456\n");
    assert_true(out.length < MAX_LABEL_BYTES + 100);
    exposition_finish(&e);
    buf_free(&out);
}

static void buckets_are_cumulative_and_include_their_bound(void **state)
{
    (void)state;
    buf out = {0};
    exposition e = {.out = &out, .model_name = "m", .family = "h"};
    histogram h = {.scale = histogram_token_scale(9)};
    for (int sample = 1; sample <= 7; sample++)
        histogram_add(&h, sample);
    exposition_histogram(&e, &h);
    assert_string_equal(out.data, "h_bucket{model_name=\"m\",le=\"1.0\"} 1\n"
                                  "h_bucket{model_name=\"m\",le=\"2.0\"} 2\n"
                                  "h_bucket{model_name=\"m\",le=\"5.0\"} 5\n"
                                  "h_bucket{model_name=\"m\",le=\"+Inf\"} 7\n"
                                  "h_sum{model_name=\"m\"} 28\n"
                                  "h_count{model_name=\"m\"} 7\n");
    exposition_finish(&e);
    buf_free(&out);
}

static void every_scale_ascends_and_fits(void **state)
{
    (void)state;
    const histogram_scale scales[] = {FIRST_TOKEN_SCALE, TOKEN_GAP_SCALE, REQUEST_TIME_SCALE, STAGE_SCALE,
                                      histogram_token_scale(INT64_MAX)};
    for (size_t i = 0; i < sizeof scales / sizeof *scales; i++) {
        assert_in_range(scales[i].n_bounds, 1, HISTOGRAM_MAX_BOUNDS);
        for (size_t j = 1; j < scales[i].n_bounds; j++)
            assert_true(scales[i].bounds[j - 1] < scales[i].bounds[j]);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(labels_are_escaped_repaired_and_bounded),
        cmocka_unit_test(buckets_are_cumulative_and_include_their_bound),
        cmocka_unit_test(every_scale_ascends_and_fits),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
