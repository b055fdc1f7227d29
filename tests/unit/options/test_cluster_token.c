#include "options/cluster_token.h"
#include "tests/unit/unit.h"

static const char TOKEN[] = "sixteen or more characters";

static void assert_refused(options o, const char *reason)
{
    error err;
    assert_false(cluster_token_apply(&o, &err));
    assert_contains(err.message, reason);
    assert_true(!o.cluster_token || !strstr(err.message, o.cluster_token));
}

static cluster_key key_of(options o)
{
    error err;
    assert_ok(cluster_token_apply(&o, &err), err);
    return o.cluster_key;
}

static void only_loopback_needs_neither_a_token_nor_consent(void **state)
{
    (void)state;
    assert_false(key_of((options){.control_host = "localhost"}).present);
    assert_false(key_of((options){.control_host = "::1"}).present);
    assert_refused((options){.control_host = "192.0.2.1"}, "--insecure-cluster on");
    assert_false(key_of((options){.control_host = "::", .insecure_cluster = true}).present);
    assert_true(
        key_of((options){.control_host = "::", .cluster_token = TOKEN, .insecure_cluster = true}).present);
}

/* A secret that was mounted empty must not leave the cluster open. */
static void a_short_empty_missing_or_doubled_token_is_refused(void **state)
{
    (void)state;
    assert_refused((options){.cluster_token = "tiny                "}, "at least 16");
    assert_refused((options){.cluster_token_file = "/dev/null"}, "at least 16");
    assert_refused((options){.cluster_token_file = "/dev/zero"}, "larger than");
    assert_refused((options){.cluster_token_file = "/no/such/file"}, "--cluster-token-file: cannot open");
    assert_refused((options){.cluster_token = TOKEN, .cluster_token_file = "/dev/null"}, "both");
}

static void a_token_that_is_not_text_is_refused(void **state)
{
    (void)state;
    assert_refused((options){.cluster_token = "sixteen or more \x01 characters"}, "printable text");
    assert_refused((options){.cluster_token = "sixteen or more \xff characters"}, "printable text");
    assert_refused((options){.cluster_token_file = "/proc/self/cmdline"},
                   "printable text"); /* ends in a NUL */
    assert_true(key_of((options){.cluster_token = "two lines, one with \xc3\xa9\nof text\r\n"}).present);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(only_loopback_needs_neither_a_token_nor_consent),
        cmocka_unit_test(a_short_empty_missing_or_doubled_token_is_refused),
        cmocka_unit_test(a_token_that_is_not_text_is_refused),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
