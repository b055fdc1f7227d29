#include "base/macros.h"
#include "base/random.h"
#include "router/api/budget.h"
#include "tests/unit/api/fixture.h"
#include "tests/unit/unit.h"

static void expect_refusal(const served_model *m, api_kind kind, const char *extra, const char *param)
{
    api_error err = {0};
    if (fixture_try_request(m, kind, extra, &err))
        fail_msg("%s was accepted", extra);
    assert_string_equal(err.param, param);
    assert_contains(err.text.message, param);
    assert_int_equal(err.status, strcmp(extra, "'model':'other'") ? 400 : 404);
}

static void a_bad_or_unsupported_value_is_refused_by_its_name(void **state)
{
    static const char *const CASES[] = {
        "'model':'other'",
        "'model':7",
        "'temperature':-0.1",
        "'temperature':'hot'",
        "'temperature':1e300",
        "'top_p':1.1",
        "'min_p':2",
        "'top_k':-2",
        "'top_k':1.5",
        "'repetition_penalty':0",
        "'frequency_penalty':2.5",
        "'presence_penalty':-3",
        "'max_tokens':0",
        "'max_tokens':4294967297",
        "'max_completion_tokens':true",
        "'min_tokens':-1",
        "'min_tokens':9,'max_tokens':8",
        "'n':0",
        "'n':4097",
        "'seed':1.5",
        "'priority':'high'",
        "'stream':1",
        "'stream_options':[]",
        "'stop':5",
        "'stop':['a',null]",
        "'stop_token_ids':3",
        "'stop_token_ids':[768]",
        "'logit_bias':[]",
        "'logit_bias':{'768':1}",
        "'logit_bias':{'05':1}",
        "'logit_bias':{'-1':1}",
        "'logit_bias':{'5':101}",
        "'logit_bias':{'5':null}",
        "'logprobs':21",
        "'cache_salt':1",
        "'ignore_eos':'yes'",
        "'return_token_ids':0",
        "'echo':1",
        "'suffix':'end'",
        "'best_of':2",
        "'lora_path':'a'",
        "'response_format':[]",
        "'tool_choice':'required'",
        "'guided_json':'{'",
        "'guided_choice':[1]",
        "'stop_regex':'a+'",
        "'thinking_token_budget':-2",
        "'continue_final_message':true,'add_generation_prompt':true",
    };
    for (size_t i = 0; i < COUNT_OF(CASES); i++) {
        char *name = xformat("%.*s", (int)strcspn(CASES[i] + 1, "'"), CASES[i] + 1);
        expect_refusal(*state, API_CHAT, CASES[i], name);
        expect_refusal(*state, API_TEXT, CASES[i], name);
        free(name);
    }
}

static void a_bad_prompt_or_chat_is_refused_by_its_path(void **state)
{
    static const char *const PROMPTS[] = {
        "'prompt':null",    "'prompt':[]",      "'prompt':[768]",    "'prompt':[-1]",
        "'prompt':[1,'a']", "'prompt':['a',1]", "'prompt':[[1],[]]", "'prompt':[[1],[2]],'n':2049"};
    static const char *const CHATS[][2] = {
        {"'messages':[]", "messages"},
        {"'messages':'hi'", "messages"},
        {"'messages':[{'role':'user'},1]", "messages[1]"},
        {"'messages':[{'role':'king'}]", "messages[0].role"},
        {"'messages':[{'role':'user','content':5}]", "messages[0].content"},
        {"'messages':[{'role':'user','content':[{'type':'video_url'}]}]", "messages[0].content[0].type"},
        {"'messages':[{'role':'user','content':[{'type':'text'}]}]", "messages[0].content[0].text"},
        {"'messages':[{'role':'assistant','tool_calls':[{}]}]", "messages[0].tool_calls[0].function.name"},
        {"'tools':[{'type':'function','function':[]}]", "tools[0].function"},
        {"'chat_template_kwargs':'think'", "chat_template_kwargs"},
        {"'echo':true", "echo"},
        {"'response_format':{'type':'yaml'}", "response_format.type"},
        {"'response_format':{'type':'json_schema'}", "response_format.json_schema"},
        {"'response_format':{'type':'json_object'},'guided_choice':['a']", "guided_choice"},
        {"'response_format':{'type':'json_object'},'ignore_eos':true", "ignore_eos"},
        {"'structured_outputs':{'regex':'a('}", "structured_outputs.regex"},
        {"'ebnf':'root ::= a'", "ebnf"},
        {"'prompt_logprobs':1,'stream':true", "prompt_logprobs"},
        {"'tool_choice':'any'", "tool_choice"},
        {"'tools':[{'function':{'name':'f'}}],'tool_choice':{'function':{'name':'g'}}", "tool_choice"},
        {"'tools':[{'function':{'name':'f','strict':1}}]", "tools[0].function.strict"},
        {"'tools':[{'function':{'name':'a b'}}],'tool_choice':'required'", "tools"},
        {"'top_logprobs':2", "top_logprobs"},
        {"'stream_options':{'include_usage':1}", "stream_options.include_usage"},
    };
    for (size_t i = 0; i < COUNT_OF(PROMPTS); i++)
        expect_refusal(*state, API_TEXT, PROMPTS[i], "prompt");
    for (size_t i = 0; i < COUNT_OF(CHATS); i++)
        expect_refusal(*state, API_CHAT, CHATS[i][0], CHATS[i][1]);
}

static void absent_and_null_fields_take_the_checkpoints_defaults(void **state)
{
    served_model m = *(served_model *)*state;
    m.config.sampling =
        (sampling_defaults){.temperature = 0.5f, .top_p = 0.75f, .repetition_penalty = 2, .top_k = 20};
    api_request *r = fixture_request(&m, API_CHAT,
                                     "'temperature':null,'stop':null,'tools':[],'echo':false,'unknown':1,"
                                     "'response_format':{'type':'text'},'tool_choice':'auto'");
    Wire__Sampling s = api_request_sampling(r, 0, 4096);
    assert_true(s.temperature == 0.5f && s.top_p == 0.75f && s.repetition_penalty == 2 && s.top_k == 20);
    assert_true(s.max_tokens == 0 && s.top_logprobs == -1 && s.n_stop_tokens == 1 && s.stop_tokens[0] == 1);
    assert_string_equal(r->model_name, "tiny");
    api_request_free(r);
}

static void given_fields_reach_the_workers_sampling(void **state)
{
    api_request *r =
        fixture_request(*state, API_TEXT,
                        "'prompt':[[1],[2,3]],'n':2,'seed':9,'top_k':-1,'logprobs':0,'min_tokens':3.0,"
                        "'max_tokens':5,'max_completion_tokens':6,'ignore_eos':true,"
                        "'stop_token_ids':[4,4],'logit_bias':{'0':-2.5},'model':'alias'");
    assert_int_equal(api_request_n_choices(r), 4);
    assert_int_equal(api_request_prompt(r, 2)->tokens.count, 2);
    Wire__Sampling s = api_request_sampling(r, 3, 4096);
    assert_int_equal(s.seed, random_at(9, 1));
    assert_true(s.top_k == 0 && s.top_logprobs == 0 && s.min_tokens == 3 && s.max_tokens == 6);
    assert_true(s.n_stop_tokens == 1 && s.stop_tokens[0] == 4);
    assert_true(s.n_logit_bias == 1 && s.logit_bias[0]->token == 0 && s.logit_bias[0]->bias == -2.5f);
    api_request_free(r);
}

static void only_a_limit_that_was_asked_for_can_overflow_the_context(void **state)
{
    api_error err;
    api_request *r = fixture_request(*state, API_TEXT, "");
    assert_int_equal(api_request_sampling(r, 0, 100).max_tokens, 16);
    assert_true(api_request_fits(r, 4, &err));
    assert_int_equal(api_request_sampling(r, 0, 4).max_tokens, 1);
    assert_false(api_request_fits(r, 3, &err));
    assert_string_equal(err.param, "prompt");
    api_request_free(r);

    r = fixture_request(*state, API_TEXT, "'max_tokens':7");
    assert_true(api_request_fits(r, 10, &err));
    assert_false(api_request_fits(r, 9, &err));
    assert_string_equal(err.param, "max_tokens");
    api_request_free(r);
}

static void a_long_prompt_allows_fewer_choices(void **state)
{
    api_error err;
    api_request *r = fixture_request(*state, API_TEXT, "'n':5");
    token_vec *prompt = &r->prompts.items[0].tokens;
    while (prompt->count < BUDGET_REPEATED_TOKENS / 4)
        vec_push(prompt, 5);
    assert_true(api_request_fits(r, UINT32_MAX, &err));
    vec_push(prompt, 5);
    assert_false(api_request_fits(r, UINT32_MAX, &err));
    assert_contains(err.text.message, "n may be at most 4 ");
    api_request_free(r);
}

static void a_model_without_a_tokenizer_takes_only_token_ids(void **state)
{
    (void)state;
    error err;
    served_model *m = served_model_load(
        &(served_model_settings){.model = "tests/data/shapes/qwen3-8b", .names = "*"}, &err);
    assert_ok(m, err);
    api_request *r = fixture_request(m, API_TEXT, "'model':'anything'");
    assert_string_equal(r->model_name, "anything");
    api_request_free(r);
    expect_refusal(m, API_TEXT, "'prompt':'text'", "prompt");
    expect_refusal(m, API_CHAT, "", "messages");
    served_model_free(m);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_bad_or_unsupported_value_is_refused_by_its_name),
        cmocka_unit_test(a_bad_prompt_or_chat_is_refused_by_its_path),
        cmocka_unit_test(absent_and_null_fields_take_the_checkpoints_defaults),
        cmocka_unit_test(given_fields_reach_the_workers_sampling),
        cmocka_unit_test(only_a_limit_that_was_asked_for_can_overflow_the_context),
        cmocka_unit_test(a_long_prompt_allows_fewer_choices),
        cmocka_unit_test(a_model_without_a_tokenizer_takes_only_token_ids),
    };
    return cmocka_run_group_tests(tests, fixture_load_model, fixture_free_model);
}
