#include "base/macros.h"
#include "base/random.h"
#include "router/api/python_constant.h"
#include "tests/unit/unit.h"

static bool read_a(const char *text, size_t length, json_t **value, error *err)
{
    buf source = {0};
    buf_append(&source, text, length);
    bool ok = python_constant_read(&source, "A", value, err);
    buf_free(&source);
    return ok;
}

static void expect_constant(const char *source, const char *wanted)
{
    error err;
    json_t *value;
    assert_ok(read_a(source, strlen(source), &value, &err), err);
    char *dumped = json_dumps(value ? value : json_null(), JSON_ENCODE_ANY);
    assert_string_equal(dumped, wanted);
    free(dumped);
    json_decref(value);
}

static void literals_mean_what_they_do_in_python(void **state)
{
    (void)state;
    expect_constant("A='a' \"b\" \\\n 'c'  # d", "\"abc\"");
    expect_constant("A: str = (\n  'a' # it's\n  ''\n)\n", "\"a\"");
    expect_constant("A = '''a\r\n'b'\\\r\n\"'''\r\n", "\"a\\n'b'\\\"\"");
    expect_constant("A = '\\n\\t\\\\\\'\\xe9\\u4e2d\\U0001F600\\d#'", "\"\\n\\t\\\\'é中😀\\\\d#\"");
    expect_constant("A: Dict[str, str] = {\n 'k': '',\n 'l': ('a'\n'b'),\n}", "{\"k\": \"\", \"l\": \"ab\"}");
}

static void only_the_last_assignment_at_the_top_level_counts(void **state)
{
    (void)state;
    expect_constant("A = 'old'\nA = 'new'\n", "\"new\"");
    expect_constant("AB = 'x'\nBA = 'x'\n# A = 'x'\ndef f():\n    A = 'x'\n", "null");
    expect_constant("# it's\nA = 'a'\n\"\"\"\nA = 'in a docstring'\n\"\"\"\n", "\"a\"");
}

static void anything_that_would_have_to_be_run_is_refused_by_line(void **state)
{
    (void)state;
    static const char *const SOURCES[] = {
        "\nA = 'a' + B",  "\nA = f'{B}'",    "A = 'a'\nA += 'b'", "A = {}\nA['k'] = 'v'", "\nA = 'a'.strip()",
        "\nA = {'k': 1}", "\nA = '''open",   "\nA = ('a', 'b')",  "\nA = '\\N{DASH}'",    "\nA = '\\ud800'",
        "\nA = '\xff'",   "\nA = '\\u12g4'", "\nA = {'k': 'v'",   "\nA = '\\UFFFFFFFF'",
    };
    for (size_t i = 0; i < COUNT_OF(SOURCES); i++) {
        error err;
        json_t *value;
        assert_false(read_a(SOURCES[i], strlen(SOURCES[i]), &value, &err));
        assert_null(value);
        assert_contains(err.message, "line 2: A is not");
    }
}

static void any_source_gives_texts_or_an_error(void **state)
{
    (void)state;
    static const char *const PIECES[] = {"\nA = ", "'", "'''", "\"", "\\", "\n", "\r", "(",  ")",
                                         "{",      "}", ":",   ",",  "#",  "x",  "u1", "'a'"};
    for (uint64_t seed = 0; seed < 20000; seed++) {
        buf text = {0};
        buf_append_text(&text, "A = ");
        for (uint64_t i = 0; i < seed % 12; i++)
            buf_append_text(&text, PIECES[random_at(seed, i) % COUNT_OF(PIECES)]);
        error err;
        json_t *value;
        bool ok = read_a(text.data, text.length, &value, &err);
        assert_int_equal(ok, json_is_string(value) || json_is_object(value));
        json_decref(value);
        buf_free(&text);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(literals_mean_what_they_do_in_python),
        cmocka_unit_test(only_the_last_assignment_at_the_top_level_counts),
        cmocka_unit_test(anything_that_would_have_to_be_run_is_refused_by_line),
        cmocka_unit_test(any_source_gives_texts_or_an_error),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
