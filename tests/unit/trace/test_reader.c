#include "tests/unit/scratch.h"

#include "base/macros.h"
#include "deploy/baton/trace/trace.h"

#define LINE(timestamp, input, output, ids)                                                                  \
    "{'timestamp': " #timestamp ", 'input_length': " #input ", 'output_length': " #output                    \
    ", 'hash_ids': [" ids "]}"
#define GOOD LINE(0, 513, 5, "1, 2")

static bool read_text(void **state, const char *text, trace *t, error *err)
{
    scratch_write_requoted(*state, "trace.jsonl", text);
    char *path = xformat("%s/trace.jsonl", (char *)*state);
    bool ok = trace_read(path, TRACE_BLOCK_TOKENS, t, err);
    free(path);
    return ok;
}

static void an_untidy_file_is_read_in_order_of_arrival(void **state)
{
    trace t;
    error err;
    const char *text = "\xef\xbb\xbf" LINE(1500.5, 1, 0, "7") "\r\n\r\n \t\n" LINE(
        1000, 1024, 9, "7, -8.0") "\r" LINE(1000, 2, 3, "9");
    assert_ok(read_text(state, text, &t, &err), err);
    assert_int_equal(t.requests.count, 3);
    const trace_request *r = t.requests.items;
    assert_true(r[0].line == 4 && r[0].arrival_ms == 0 && r[0].n_input == 1024 && r[0].n_output == 9);
    assert_true(r[0].n_ids == 2 && t.ids.items[r[0].first_id + 1] == (uint64_t)-8);
    assert_true(r[1].line == 5 && r[1].arrival_ms == 0);
    assert_true(r[2].line == 1 && r[2].arrival_ms == 500.5 && r[2].n_output == 1);
    trace_free(&t);
}

static void a_bad_line_is_reported_by_number_and_cause(void **state)
{
    static const char *const cases[][2] = {
        {GOOD "\n\n{'timestamp': 3", "line 3: expected one JSON object on each line"},
        {GOOD "\r\n[1]", "line 2: expected one JSON object on each line"},
        {GOOD GOOD, "line 1: expected one JSON object on each line"},
        {"{'input_length': 1}", "line 1: timestamp is missing"},
        {"{'timestamp': 0, 'timestamp': 1}", "duplicate"},
        {"{'timestamp': 0, 'input_length': 1, 'output_length': 1}", "hash_ids is missing"},
        {LINE(-1, 1, 1, "1"), "timestamp must be a number from 0"},
        {LINE(0, 0, 1, ""), "input_length must be a whole number from 1"},
        {LINE(0, 1e12, 1, "1"), "input_length must be a whole number from 1"},
        {LINE(0, 1, 1.5, "1"), "output_length must be a whole number"},
        {LINE(0, 513, 1, "1"), "input_length 513 needs 2 hash_ids with blocks of 512 tokens, not 1"},
        {LINE(0, 513, 1, "1, 'a'"), "hash_ids[1] must be a whole number"},
        {"\xff\xfe{", "UTF-16"},
        {"\n\n", "holds no requests"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        trace t;
        error err;
        assert_false(read_text(state, cases[i][0], &t, &err));
        assert_contains(err.message, cases[i][1]);
        assert_null(t.requests.items);
    }
}

static size_t shared_tokens(const trace *t, uint64_t second_seed)
{
    token_vec a = {0}, b = {0};
    trace_tokens(t, &t->requests.items[0], 1, 1000, &a);
    trace_tokens(t, &t->requests.items[1], second_seed, 1000, &b);
    assert_int_equal(a.count, t->requests.items[0].n_input);
    assert_int_equal(b.count, t->requests.items[1].n_input);
    size_t n = 0;
    for (; n < MIN(a.count, b.count) && a.items[n] == b.items[n]; n++)
        assert_in_range(a.items[n], 0, 999);
    vec_free(&a);
    vec_free(&b);
    return n;
}

static void equal_ids_give_equal_prefixes_at_any_scale(void **state)
{
    trace t;
    error err;
    assert_ok(read_text(state, LINE(0, 1025, 100, "0, 1, 2") "\n" LINE(0, 1536, 1, "0, 1, 3"), &t, &err),
              err);
    assert_int_equal(shared_tokens(&t, 1), 1024);
    assert_int_equal(shared_tokens(&t, 2), 0);
    trace_shrink(&t, 0.125, 0.1);
    const trace_request *r = t.requests.items;
    assert_true(r[0].n_input == 129 && r[0].n_output == 10 && r[1].n_input == 192 && r[1].n_output == 1);
    assert_int_equal(shared_tokens(&t, 1), 128);
    trace_shrink(&t, 1e-9, 1);
    assert_int_equal(shared_tokens(&t, 1), 2);
    trace_free(&t);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        scratch_test(an_untidy_file_is_read_in_order_of_arrival),
        scratch_test(a_bad_line_is_reported_by_number_and_cause),
        scratch_test(equal_ids_give_equal_prefixes_at_any_scale),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
