#include <pthread.h>

#include "base/alloc.h"
#include "base/macros.h"
#include "base/random.h"
#include "tests/unit/template/support.h"

static void assert_stopped(const char *source, const json_t *variables, const char *cause)
{
    error err;
    buf out = {0};
    assert_false(render_source(source, variables, &out, &err));
    assert_contains(err.message, cause);
}

/* Each message is `size` copies of one letter. */
static json_t *history(size_t n_messages, size_t size)
{
    json_t *messages = json_array();
    char *content = xmalloc(size);
    for (size_t i = 0; i < n_messages; i++) {
        memset(content, 'a' + (int)(i % 26), size);
        json_array_append_new(messages, json_pack("{s:s, s:s%}", "role", "user", "content", content, size));
    }
    free(content);
    return json_pack("{s:o}", "messages", messages);
}

static void assert_renders(const char *source, json_t *variables, const char *wanted)
{
    error err;
    buf out = {0};
    assert_ok(render_source(source, variables, &out, &err), err);
    assert_string_equal(out.data, wanted);
    buf_free(&out);
    json_decref(variables);
}

/* Copying the text at each turn would take 8 GB. */
static void text_grows_at_either_end_in_linear_memory(void **state)
{
    (void)state;
    assert_renders(
        "{% set ns = namespace(after='', before='', seen=[]) %}{% for m in messages %}"
        "{% set ns.after = ns.after + '<' + m.content ~ '>' %}"
        "{% set ns.before = m.content + ns.before %}{% set ns.seen = ns.seen + [m] %}{% endfor %}"
        "{{ ns.after | length, ns.after[-2:], ns.before | length, ns.before[0], ns.seen == messages }}",
        history(2000, 4000), "(8004000, 'x>', 8000000, 'x', True)");
}

/* Together the temporaries take 1 GB. */
static void a_loop_frees_what_each_turn_made(void **state)
{
    (void)state;
    assert_renders("{% set ns = namespace(n=0) %}{% for i in range(1000) %}"
                   "{% set copy = messages[0].content ~ i %}{% set ns.n = ns.n + (copy[0] == 'a') %}{% "
                   "endfor %}{{ ns.n }}",
                   history(1, 1 << 20), "1000");
}

static void a_long_history_may_be_searched_at_every_turn(void **state)
{
    (void)state;
    assert_renders("{% for m in messages %}{% set later = messages[loop.index:] | selectattr('role', 'eq', "
                   "'user') | list %}"
                   "{{ loop.index if not later }}{% endfor %}",
                   history(2000, 1), "2000");
}

static void content_may_take_megabytes(void **state)
{
    (void)state;
    assert_renders(
        "{{ messages[0].content.split('</think>')[-1] | trim | replace('b', 'c') | tojson | length }}",
        history(1, 16 << 20), "16777218");
}

static void endless_work_is_stopped(void **state)
{
    (void)state;
    assert_stopped("{% set s = 'a' * 1000000 %}{% for i in range(99999) %}{{ 'b' in s }}{% endfor %}", NULL,
                   "steps");
}

static void oversized_values_are_refused(void **state)
{
    (void)state;
    assert_stopped("{{ 'ab' * 9223372036854775807 }}", NULL, "longer than 64 MiB");
    assert_stopped("{{ '%999999999999s' % 1 }}", NULL, "longer than 64 MiB");
    assert_stopped("{% for i in range(99) %}{{ 'abcdefghij' * 100 * 1000 }}{% endfor %}", NULL,
                   "longer than 64 MiB");
    assert_stopped(
        "{% set ns = namespace(l=[1]) %}{% for i in range(99) %}{% set ns.l = ns.l + ns.l %}{% endfor %}",
        NULL, "more than 4194304 items");
    assert_stopped("{% set ns = namespace(l=[]) %}{% set s = 'a' * 1000 * 1000 %}{% for i in range(999) %}"
                   "{% set ns.l = [ns.l, s ~ i ~ s] %}{% endfor %}",
                   NULL, "512 MiB of memory");
}

static void assert_nesting_stopped(const char *head, const char *repeated, const char *tail)
{
    buf source = {0};
    buf_append_text(&source, head);
    for (int i = 0; i < 20000; i++)
        buf_append_text(&source, repeated);
    buf_append_text(&source, tail);
    assert_stopped(source.data, NULL, "nested too deeply");
    buf_free(&source);
}

static void *nest_everything(void *unused)
{
    static const char *const openers[] = {"(",    "[",   "-", "not ", "f(", "1 + ", "1 if 1 else ",
                                          "{1: ", "x|d("};
    for (size_t i = 0; i < COUNT_OF(openers); i++)
        assert_nesting_stopped("{{ ", openers[i], "1 }}");
    assert_nesting_stopped("", "{% if x %}", "");
    assert_nesting_stopped("{% for ", "(", "");
    assert_stopped("{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}", NULL, "nested too deeply");
    assert_stopped("{% for x in [1] recursive %}{{ loop([1]) }}{% endfor %}", NULL, "nested too deeply");
    assert_stopped("{% set ns = namespace() %}{% set ns.me = ns %}{{ ns }}", NULL, "nested too deeply");

    static const char *const uses[] = {"ns.a", "ns.a | tojson", "ns.a == ns.b", "ns.a < ns.b", "{ns.a: 1}"};
    for (size_t i = 0; i < COUNT_OF(uses); i++) {
        char *source = xformat("{%% set ns = namespace(a=1, b=2) %%}{%% for i in range(20000) %%}"
                               "{%% set ns.a, ns.b = (ns.a,), (ns.b,) %%}{%% endfor %%}{{ %s }}",
                               uses[i]);
        assert_stopped(source, NULL, "nested too deeply");
        free(source);
    }

    json_t *tools = json_array();
    for (int i = 0; i < JSON_PARSER_MAX_DEPTH; i++)
        tools = json_pack("{s:o}", "tools", tools);
    assert_stopped("{{ tools | tojson }}", tools, "nested too deeply");
    json_decref(tools);
    return unused;
}

static void deep_nesting_is_refused_within_the_promised_stack(void **state)
{
    (void)state;
#if defined(BATON_SANITIZED) || !defined(__OPTIMIZE__)
    const size_t stack_bytes = 16 << 20;
#else
    const size_t stack_bytes = 1 << 20;
#endif
    pthread_attr_t attributes;
    pthread_t thread;
    pthread_attr_init(&attributes);
    assert_int_equal(pthread_attr_setstacksize(&attributes, stack_bytes), 0);
    assert_int_equal(pthread_create(&thread, &attributes, nest_everything, NULL), 0);
    assert_int_equal(pthread_join(thread, NULL), 0);
    pthread_attr_destroy(&attributes);
}

static const json_t *random_item(const json_t *array, uint64_t *seed)
{
    return json_array_get(array, random_below(seed, json_array_size(array)));
}

/* A template with a few of its bytes replaced by a few from another. */
static void splice(const json_t *cases, uint64_t *seed, buf *out)
{
    const json_t *base = json_object_get(random_item(cases, seed), "template");
    const json_t *donor = json_object_get(random_item(cases, seed), "template");
    size_t length = json_string_length(base), donor_length = json_string_length(donor);
    size_t cut = random_below(seed, length), resume = cut + random_below(seed, 6);
    size_t from = random_below(seed, donor_length), taken = random_below(seed, 6);
    buf_truncate(out, 0);
    buf_append(out, json_string_value(base), cut);
    buf_append(out, json_string_value(donor) + from, MIN(taken, donor_length - from));
    buf_append_text(out, json_string_value(base) + MIN(resume, length));
}

static void mutated_templates_give_valid_text_or_an_error(void **state)
{
    (void)state;
    static const char *const names[] = {"features", "errors", "expressions", "chats"};
    enum { N_MUTANTS = 2500 };
    uint64_t seed = 1;
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        json_t *fixture = read_fixture(names[i]);
        buf source = {0}, out = {0};
        int n_rendered = 0;
        for (int n = 0; n < N_MUTANTS; n++) {
            error err = {""};
            splice(json_object_get(fixture, "cases"), &seed, &source);
            bool ok = render_source(source.data, random_item(json_object_get(fixture, "variables"), &seed),
                                    &out, &err);
            json_t *text = ok ? json_stringn(buf_text(&out), out.length) : json_string(err.message);
            if (!text || (!ok && !err.message[0]))
                fail_msg("%s: %s", source.data, err.message);
            json_decref(text);
            n_rendered += ok;
        }
        assert_in_range(n_rendered, N_MUTANTS / 50, N_MUTANTS - 1);
        buf_free(&source);
        buf_free(&out);
        json_decref(fixture);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(text_grows_at_either_end_in_linear_memory),
        cmocka_unit_test(a_loop_frees_what_each_turn_made),
        cmocka_unit_test(a_long_history_may_be_searched_at_every_turn),
        cmocka_unit_test(content_may_take_megabytes),
        cmocka_unit_test(endless_work_is_stopped),
        cmocka_unit_test(oversized_values_are_refused),
        cmocka_unit_test(deep_nesting_is_refused_within_the_promised_stack),
        cmocka_unit_test(mutated_templates_give_valid_text_or_an_error),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
