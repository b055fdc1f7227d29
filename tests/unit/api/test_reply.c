#include "base/macros.h"
#include "router/api/reply.h"
#include "tests/unit/api/fixture.h"
#include "tests/unit/unit.h"

enum { END_TOKEN = 1, MAX_TOKENS = 16 };

/* What a worker draws. Each token's one alternative is token 9. */
typedef struct {
    const tokenizer *tokenizer;
    token_vec tokens;
    Wire__Finish finish;
} script;

static script script_of(const served_model *m, const char *text, Wire__Finish finish)
{
    script s = {.tokenizer = m->tokenizer, .finish = finish};
    error err;
    assert_ok(tokenizer_encode(m->tokenizer, text, strlen(text), false, &s.tokens, &err), err);
    if (finish == WIRE__FINISH__FINISH_STOP)
        vec_push(&s.tokens, END_TOKEN);
    assert_in_range(s.tokens.count, 1, MAX_TOKENS);
    return s;
}

/* An output ends after token i wherever bit i of `cuts` is set. All its tokens but the last were drafts. */
static void play(const api_request *request, const script *s, uint32_t cuts, buf *out)
{
    float logprobs[MAX_TOKENS];
    int32_t alternatives[MAX_TOKENS];
    for (int i = 0; i < MAX_TOKENS; i++) {
        logprobs[i] = -0.5f * (float)i;
        alternatives[i] = 9;
    }
    reply *r = reply_create(&OPENAI_FORMAT, &(reply_origin){request, s->tokenizer, 1, 0, "fp"});
    for (size_t start = 0, end = 1; !reply_is_complete(r); end++) {
        if (end < s->tokens.count && !(cuts >> (end - 1) & 1))
            continue;
        Wire__Output output = WIRE__OUTPUT__INIT;
        output.n_tokens = end - start;
        output.tokens = s->tokens.items + start;
        output.logprobs = output.top_logprobs = logprobs + start;
        output.top_tokens = alternatives;
        output.accepted_drafts = output.n_tokens - 1;
        output.rejected_drafts = 1;
        output.finish = end == s->tokens.count ? s->finish : WIRE__FINISH__FINISH_NONE;
        reply_add(r, 0, &output, out);
        start = end;
    }
    reply_free(r);
}

/* Adds a body or a chunk to `sum`, as a client would: strings and lists are joined. */
static void accumulate(json_t *sum, const json_t *part)
{
    const char *key;
    json_t *value;
    json_object_foreach((json_t *)part, key, value)
    {
        json_t *before = json_object_get(sum, key);
        if (json_is_object(before))
            accumulate(before, value);
        else if (json_is_array(before))
            json_array_extend(before, value);
        else if (json_is_string(before))
            json_object_set_new(sum, key,
                                json_pack("s+", json_string_value(before), json_string_value(value)));
        else
            json_object_set(sum, key, value);
    }
}

static void add_object(json_t *sum, const char *text, size_t length)
{
    json_t *object = json_loadb(text, length, JSON_REJECT_DUPLICATES, NULL);
    assert_non_null(object);
    json_t *choice = json_array_get(json_object_get(object, "choices"), 0);
    if (json_object_get(choice, "delta")) {
        json_object_set(choice, "message", json_object_get(choice, "delta"));
        json_object_del(choice, "delta");
    }
    accumulate(sum, choice);
    json_object_update(sum, json_object_get(object, "usage"));
    json_decref(object);
}

/* The one choice and the usage, in one object. */
static json_t *result_of(api_request *request, const script *s, uint32_t cuts, bool stream)
{
    request->stream = request->include_usage = stream;
    buf out = {0};
    play(request, s, cuts, &out);
    json_t *sum = json_object();
    if (!stream)
        add_object(sum, buf_text(&out), out.length);
    for (const char *at = buf_text(&out); stream && strcmp(at, "data: [DONE]\n\n") != 0;) {
        assert_memory_equal(at, "data: ", 6);
        size_t length = strcspn(at, "\n");
        add_object(sum, at + 6, length - 6);
        at += length + 2;
    }
    buf_free(&out);
    return sum;
}

static void expect_members(const json_t *result, const char *members)
{
    json_t *wanted = fixture_parse(members), *value;
    const char *key;
    json_object_foreach(wanted, key, value) if (!json_equal(json_object_get(result, key), value))
        fail_msg("%s is not as in %s, in %s", key, members, json_dumps(result, 0));
    json_decref(wanted);
}

static void expect_for_every_grouping(api_request *request, const script *s, const char *members)
{
    json_t *wanted = result_of(request, s, UINT32_MAX, false);
    expect_members(wanted, members);
    json_object_del(wanted, "completion_tokens_details");
    for (uint32_t run = 0; run < 1u << s->tokens.count; run++) {
        json_t *got = result_of(request, s, run / 2, run % 2);
        json_object_del(got, "completion_tokens_details");
        assert_true(json_equal(got, wanted));
        json_decref(got);
    }
    json_decref(wanted);
    api_request_free(request);
}

static void a_reply_is_the_same_for_every_grouping_streamed_or_not(void **state)
{
    static const char *const CASES[][2] = {
        {"", "{'text':'é seed 🙂','finish_reason':'stop'}"},
        {",'stop':'d 🙂'", "{'text':'é see','finish_reason':'stop'}"},
        {",'stop':'d 🙂!'", "{'text':'é seed 🙂'}"},
        {",'stop':'see','include_stop_str_in_output':true", "{'text':'é see'}"},
        {",'stop':['é','🙂'],'min_tokens':2", "{'text':'é seed '}"},
        {",'skip_special_tokens':false", "{'text':'é seed 🙂'}"},
    };
    script s = script_of(*state, "é seed 🙂", WIRE__FINISH__FINISH_STOP);
    for (size_t i = 0; i < COUNT_OF(CASES); i++) {
        char *extra = xformat("'logprobs':1,'return_token_ids':true%s", CASES[i][0]);
        expect_for_every_grouping(fixture_request(*state, API_TEXT, extra), &s, CASES[i][1]);
        free(extra);
    }
    expect_for_every_grouping(fixture_request(*state, API_CHAT, "'logprobs':true,'top_logprobs':1"), &s,
                              "{'message':{'role':'assistant','content':'é seed 🙂'}}");
    vec_free(&s.tokens);
}

static void special_tokens_are_skipped_unless_asked_for(void **state)
{
    script s = script_of(*state, "a<｜end▁of▁sentence｜>b", WIRE__FINISH__FINISH_LENGTH);
    expect_for_every_grouping(fixture_request(*state, API_TEXT, ""), &s,
                              "{'text':'ab','finish_reason':'length','completion_tokens':3}");
    expect_for_every_grouping(fixture_request(*state, API_TEXT, "'skip_special_tokens':false"), &s,
                              "{'text':'a<｜end▁of▁sentence｜>b'}");
    vec_free(&s.tokens);
}

static void half_a_character_keeps_its_bytes_in_the_log_probabilities(void **state)
{
    script s = script_of(*state, "aж", WIRE__FINISH__FINISH_LENGTH);
    assert_int_equal(s.tokens.count--, 3);
    expect_for_every_grouping(fixture_request(*state, API_TEXT, "'logprobs':1"), &s,
                              "{'text':'a\\ufffd','logprobs':{'tokens':['a','bytes:\\\\xd0'],"
                              "'token_logprobs':[0.0,-0.5],'text_offset':[0,1],"
                              "'top_logprobs':[{'(':0.0,'a':0.0},{'(':-0.5,'bytes:\\\\xd0':-0.5}]}}");
    expect_for_every_grouping(
        fixture_request(*state, API_CHAT, "'logprobs':true"), &s,
        "{'logprobs':{'content':[{'token':'a','logprob':0.0,'bytes':[97],'top_logprobs':[]},"
        "{'token':'\\ufffd','logprob':-0.5,'bytes':[208],'top_logprobs':[]}]}}");
    vec_free(&s.tokens);
}

static void drafts_past_a_stop_string_are_not_counted(void **state)
{
    script s = {NULL, {(int32_t[]){10, 11, 12, 13, 14, 15}, 6, 6}, WIRE__FINISH__FINISH_LENGTH};
    api_request *request = fixture_request(*state, API_TEXT, "'stop':'3>','return_token_ids':true");
    json_t *result = result_of(request, &s, 1 << 1, true);
    expect_members(result,
                   "{'text':'<10><11><12><1','token_ids':[10,11,12,13],'completion_tokens_details':"
                   "{'reasoning_tokens':0,'accepted_prediction_tokens':3,'rejected_prediction_tokens':1}}");
    json_decref(result);
    api_request_free(request);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_reply_is_the_same_for_every_grouping_streamed_or_not),
        cmocka_unit_test(special_tokens_are_skipped_unless_asked_for),
        cmocka_unit_test(half_a_character_keeps_its_bytes_in_the_log_probabilities),
        cmocka_unit_test(drafts_past_a_stop_string_are_not_counted),
    };
    return cmocka_run_group_tests(tests, fixture_load_model, fixture_free_model);
}
