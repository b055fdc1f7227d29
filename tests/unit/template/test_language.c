#include <time.h>

#include "base/macros.h"
#include "tests/unit/template/support.h"

/* In the form of the fixtures: {"output": ...} or {"fails": "load" or "render"}. */
static json_t *outcome_of(const json_t *source, const json_t *variables, error *err)
{
    jinja *j = jinja_compile(json_string_value(source), json_string_length(source), err);
    buf out = {0};
    json_t *outcome = j && jinja_render(j, variables, NULL, &out, err)
                          ? json_pack("{s:s%}", "output", buf_text(&out), out.length)
                          : json_pack("{s:s}", "fails", j ? "render" : "load");
    buf_free(&out);
    jinja_free(j);
    return outcome;
}

static void check_fixture(const char *name)
{
    json_t *fixture = read_fixture(name);
    const json_t *cases = json_object_get(fixture, "cases"),
                 *variables = json_object_get(fixture, "variables");
    for (size_t i = 0; i < json_array_size(cases); i++) {
        const json_t *source = json_object_get(json_array_get(cases, i), "template");
        for (size_t k = 0; k < json_array_size(variables); k++) {
            error err = {""};
            const json_t *wanted = json_array_get(json_object_get(json_array_get(cases, i), "outcomes"), k);
            json_t *got = outcome_of(source, json_array_get(variables, k), &err);
            if (!json_equal(got, wanted))
                fail_msg("%.200s\nvariables %zu\nwanted %s\ngot    %s %s", json_string_value(source), k,
                         json_dumps(wanted, 0), json_dumps(got, 0), err.message);
            json_decref(got);
        }
    }
    json_decref(fixture);
}

static void each_feature_renders_as_in_jinja(void **state)
{
    (void)state;
    check_fixture("features");
}

static void what_jinja_refuses_fails_at_the_same_stage(void **state)
{
    (void)state;
    check_fixture("errors");
}

static void random_expressions_render_as_in_jinja(void **state)
{
    (void)state;
    check_fixture("expressions");
}

static void whole_chats_render_as_in_jinja(void **state)
{
    (void)state;
    check_fixture("chats");
}

static void errors_name_the_cause_and_the_line(void **state)
{
    (void)state;
    static const char *const cases[][2] = {
        {"a\r\n{% if false %}{{ 1 | odd_one is odder }}{% else %}\n{{ 1 | wordwrap }}{% endif %}",
         "line 3: the filter 'wordwrap' is not supported"},
        {"{# \n #}{{ 1 is prime }}", "line 2: the test 'prime' is not supported"},
        {"\n\n{%- include 'x' %}", "line 3: the tag 'include' is not supported"},
        {"{% for x in y %}\n{% endif %}", "line 2: expected 'endfor', but found 'endif'"},
        {"{% if x %}", "line 1: expected 'endif', but the template ends"},
        {"\n\xff", "line 2: the text is not UTF-8"},
        {"{{ 'a' +\nnone }}", "line 1: cannot apply '+' to str and None"},
        {"\n{{ {}.content.strip() }}", "line 2: 'content' is undefined"},
        {"{% macro m() %}\n{{ raise_exception('Roles must alternate') }}{% endmacro %}\n{{ m() }}",
         "line 2: Roles must alternate"},
        {"{{ 2 ** 64 }}", "does not fit in 64 bits"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        error err;
        buf out = {0};
        assert_false(render_source(cases[i][0], NULL, &out, &err));
        assert_contains(err.message, cases[i][1]);
        assert_null(out.data);
    }
}

static void a_long_message_is_cut_between_characters(void **state)
{
    (void)state;
    error err;
    buf out = {0};
    assert_false(render_source("{{ raise_exception('世' * 500) }}", NULL, &out, &err));
    json_t *message = json_string(err.message);
    assert_non_null(message);
    json_decref(message);
}

static void format_today(char *text, size_t size)
{
    time_t now = time(NULL);
    assert_true(strftime(text, size, "%d %b %Y", localtime(&now)) > 0);
}

static void strftime_now_gives_the_local_date(void **state)
{
    (void)state;
    error err;
    buf out = {0};
    char before[32], after[32];
    format_today(before, sizeof before);
    assert_ok(render_source("{{ strftime_now('%d %b %Y') }}", NULL, &out, &err), err);
    format_today(after, sizeof after);
    assert_true(strcmp(out.data, before) == 0 || strcmp(out.data, after) == 0);
    buf_free(&out);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_feature_renders_as_in_jinja),
        cmocka_unit_test(what_jinja_refuses_fails_at_the_same_stage),
        cmocka_unit_test(random_expressions_render_as_in_jinja),
        cmocka_unit_test(whole_chats_render_as_in_jinja),
        cmocka_unit_test(errors_name_the_cause_and_the_line),
        cmocka_unit_test(a_long_message_is_cut_between_characters),
        cmocka_unit_test(strftime_now_gives_the_local_date),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
