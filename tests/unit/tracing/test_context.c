#include "tests/unit/unit.h"

#include "base/macros.h"
#include "router/tracing/context.h"

#define TRACE "4bf92f3577b34da6a3ce929d0e0e4736"
#define PARENT "00f067aa0ba902b7"

static void a_traceparent_gives_its_ids_and_whether_it_is_sampled(void **state)
{
    (void)state;
    trace_context c = trace_context_read("00-" TRACE "-" PARENT "-03");
    assert_string_equal(c.trace_id, TRACE);
    assert_string_equal(c.parent_id, PARENT);
    assert_true(c.sampled);
    c = trace_context_read("cc-" TRACE "-" PARENT "-02-later");
    assert_string_equal(c.trace_id, TRACE);
    assert_false(c.sampled);
}

static void a_malformed_one_gives_no_trace(void **state)
{
    (void)state;
    static const char *const BAD[] = {
        NULL,
        "ff-" TRACE "-" PARENT "-01",
        "00-" TRACE "-" PARENT "-01-more",
        "01-" TRACE "-" PARENT "-01.",
        "00-" TRACE "-0000000000000000-01",
        "00-00000000000000000000000000000000-" PARENT "-01",
        "00-4BF92F3577B34DA6A3CE929D0E0E4736-" PARENT "-01",
        "00-" TRACE "0-" PARENT "-01",
    };
    for (size_t i = 0; i < COUNT_OF(BAD); i++)
        assert_string_equal(trace_context_read(BAD[i]).trace_id, "");
    char cut[] = "00-" TRACE "-" PARENT "-01";
    for (size_t length = strlen(cut); length-- > 0;) {
        cut[length] = '\0';
        assert_string_equal(trace_context_read(cut).trace_id, "");
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_traceparent_gives_its_ids_and_whether_it_is_sampled),
        cmocka_unit_test(a_malformed_one_gives_no_trace),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
