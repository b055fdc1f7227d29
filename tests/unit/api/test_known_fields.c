/* Other servers' fields are honoured, refused or named as ignored, and ordinary bodies are read. */
#include "base/macros.h"
#include "router/api/json_repair.h"
#include "tests/unit/api/fixture.h"
#include "tests/unit/unit.h"

static void what_would_change_the_answer_is_refused_unless_it_is_off(void **state)
{
    static const char *const CASES[][3] = {
        {"lora_path", "'x'", "''"},           {"system", "'Be brief'", "[]"},
        {"instructions", "'x'", "null"},      {"length_penalty", "2", "1.0"},
        {"no_repeat_ngram_size", "3", "0"},   {"separate_reasoning", "false", "true"},
        {"modalities", "'text'", "['text']"}, {"function_call", "'auto or none'", "'none'"},
        {"web_search_options", "{}", "null"}, {"custom_params", "{'a':1}", "{}"},
    };
    for (size_t i = 0; i < COUNT_OF(CASES); i++) {
        char *on = xformat("'%s':%s", CASES[i][0], CASES[i][1]),
             *off = xformat("'%s':%s", CASES[i][0], CASES[i][2]);
        api_error err;
        if (fixture_try_request(*state, API_CHAT, on, &err))
            fail_msg("%s was taken", on);
        assert_string_equal(err.param, CASES[i][0]);
        assert_string_equal(err.code, "unsupported_parameter");
        api_request_free(fixture_request(*state, API_CHAT, off));
        free(on);
        free(off);
    }
}

static void other_spellings_are_honoured(void **state)
{
    api_request *r =
        fixture_request(*state, API_CHAT,
                        "'stop_sequences':['a'],'max_new_tokens':7,'sampling_seed':1234.0,"
                        "'json_schema':'{}','reasoning':{'effort':'low','max_tokens':3,'exclude':true}");
    assert_true(r->stops.count == 1 && r->sampling.max_tokens == 7 && r->prompts.items[0].seed == 1234);
    assert_true(r->shape.grammar.length && r->shape.reasoning.budget == 3);
    assert_true(r->shape.rules.thought == THOUGHT_OPEN && r->shape.rules.hides_thought);
    assert_string_equal(r->ignored_fields, "");
    api_request_free(r);
    api_error err;
    assert_null(fixture_try_request(*state, API_CHAT, "'stop':'a','stop_sequences':['b']", &err));
    assert_string_equal(err.param, "stop_sequences");
}

static void ignored_fields_are_named_in_bounded_plain_text(void **state)
{
    api_request *r =
        fixture_request(*state, API_TEXT, "'user':'u','top':1,'a\\n\\\\':1,'b':null,'thinking':true");
    assert_string_equal(r->ignored_fields, "\"user\",\"top\",\"a??\",\"thinking\"");
    api_request_free(r);
    buf many = {0};
    for (int i = 0; i < 100; i++)
        buf_format(&many, "%s'%0*d':1", i ? "," : "", 1 + i * 7 % 90, i);
    r = fixture_request(*state, API_TEXT, many.data);
    assert_int_equal(r->ignored_fields[strlen(r->ignored_fields) - 1], '"');
    api_request_free(r);
    buf_free(&many);
}

static void a_prompt_can_be_cut_to_its_last_tokens(void **state)
{
    api_request *r = fixture_request(*state, API_TEXT, "'truncate_prompt_tokens':2");
    assert_int_equal(r->prompts.items[0].tokens.count, 2);
    assert_memory_equal(r->prompts.items[0].tokens.items, ((int32_t[]){6, 7}), 2 * sizeof(int32_t));
    api_request_free(r);
}

static void bodies_that_other_servers_read_are_repaired(void **state)
{
    static const char *const CASES[][2] = {
        {"\xef\xbb\xbf{}", "{}"},
        {"[\"\\ud83d\", \"\\uDD8A\\ud83e\\udd8a\\\\ud83d\"]",
         "[\"\\ufffd\", \"\\ufffd\\ud83e\\udd8a\\\\ud83d\"]"},
        {"[9223372036854775807,9223372036854775808,-9223372036854775809,\"99999999999999999999\"]",
         "[9223372036854775807,9223372036854775808.0,-9223372036854775809.0,\"99999999999999999999\"]"},
        {"[-9223372036854775808, 0.99999999999999999999999, \"\\ud83", NULL},
    };
    (void)state;
    for (size_t i = 0; i < COUNT_OF(CASES); i++) {
        buf repaired = {0};
        assert_int_equal(json_repair((text_span){CASES[i][0], strlen(CASES[i][0])}, &repaired),
                         !!CASES[i][1]);
        assert_string_equal(buf_text(&repaired), CASES[i][1] ? CASES[i][1] : "");
        buf_free(&repaired);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(what_would_change_the_answer_is_refused_unless_it_is_off),
        cmocka_unit_test(other_spellings_are_honoured),
        cmocka_unit_test(ignored_fields_are_named_in_bounded_plain_text),
        cmocka_unit_test(a_prompt_can_be_cut_to_its_last_tokens),
        cmocka_unit_test(bodies_that_other_servers_read_are_repaired),
    };
    return cmocka_run_group_tests(tests, fixture_load_model, fixture_free_model);
}
