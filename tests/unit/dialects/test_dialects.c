/* What a test model never does: broken arguments, text between calls, and a stream that fails. */
#include "base/macros.h"
#include "base/random.h"
#include "router/dialects/dialects.h"
#include "tests/unit/scratch.h"

static json_t *parsed(const char *text)
{
    char *json = requoted(text);
    json_t *value = json_loads(json, JSON_DECODE_ANY, NULL);
    free(json);
    assert_non_null(value);
    return value;
}

/* Takes `value`. */
static void assert_member(json_t *value, const char *key, const char *expected)
{
    json_t *wanted = parsed(expected);
    if (!json_equal(json_object_get(value, key), wanted))
        fail_msg("%s is not %s", json_dumps(value, 0), expected);
    json_decref(wanted);
    json_decref(value);
}

/* NULL if it is refused. */
static json_t *translated(const api_endpoint *e, const json_t *body, json_t **kept)
{
    api_error err = {0};
    json_t *request = e->translate(NULL, &(fields){.object = body, .err = &err}, kept);
    assert_true(request || err.status == 400);
    return request;
}

static json_t *as_chat(const api_endpoint *e, const char *text, json_t **kept)
{
    json_t *body = parsed(text), *request = translated(e, body, kept);
    json_decref(body);
    assert_non_null(request);
    return request;
}

static const char MESSAGES_BODY[] =
    "{'system':[{'type':'text','text':'s'}],'thinking':{'type':'enabled','budget_tokens':9},"
    "'tools':[{'name':'f','input_schema':{}}],'tool_choice':{'type':'tool','name':'f'},"
    "'output_config':{'effort':'low','format':{'type':'json_schema','schema':{}}},"
    "'messages':[{'role':'user','content':'a'},{'role':'user','content':'b'},"
    "{'role':'assistant','content':[{'type':'thinking','thinking':'hm'},{'type':'redacted_thinking'},"
    "{'type':'text','text':'c'},{'type':'tool_use','id':'1','name':'f','input':{'z':1}},"
    "{'type':'tool_use','id':'2','name':'f','input':{}}]},"
    "{'role':'user','content':[{'type':'tool_result','tool_use_id':'2','is_error':true,'content':'no'},"
    "{'type':'tool_result','tool_use_id':'1'},{'type':'text','text':'d'}]},{'role':'system','content':'e'}]}";

static const char RESPONSES_BODY[] =
    "{'instructions':'s','reasoning':{'effort':'low'},'text':{'format':{'type':'json_object'}},"
    "'tools':[{'type':'namespace','name':'n','tools':[{'type':'function','name':'f'}]},"
    "{'type':'custom','name':'patch','format':{'definition':'start: x'}}],"
    "'tool_choice':{'type':'allowed_tools','mode':'auto','tools':[{'type':'custom','name':'patch'}]},"
    "'input':[{'role':'user','content':'a'},{'role':'user','content':[{'type':'input_text','text':'b'}]},"
    "{'type':'reasoning','summary':[{'type':'summary_text','text':'hm'}],'content':null},"
    "{'type':'function_call','call_id':'1','namespace':'n','name':'f','arguments':'{'},"
    "{'type':'custom_tool_call','call_id':'2','name':'patch','input':'x'},"
    "{'type':'function_call_output','call_id':'1','output':'c'}]}";

static void blocks_and_items_become_a_chats_messages(void **state)
{
    (void)state;
    json_t *kept;
    assert_member(as_chat(&MESSAGES_ENDPOINT, MESSAGES_BODY, &kept), "messages",
                  "[{'role':'system','content':'s'},{'role':'user','content':'a\\nb'},"
                  "{'role':'assistant','content':'c','reasoning_content':'hm','tool_calls':["
                  "{'id':'1','type':'function','function':{'name':'f','arguments':{'z':1}}},"
                  "{'id':'2','type':'function','function':{'name':'f','arguments':{}}}]},"
                  "{'role':'tool','tool_call_id':'1','content':''},"
                  "{'role':'tool','tool_call_id':'2','content':'Error: no'},"
                  "{'role':'user','content':'d'},{'role':'system','content':'e'}]");
    json_decref(kept);
    assert_member(
        as_chat(&RESPONSES_ENDPOINT, RESPONSES_BODY, &kept), "messages",
        "[{'role':'system','content':'s'},{'role':'user','content':'a'},{'role':'user','content':'b'},"
        "{'role':'assistant','content':'','reasoning_content':'hm','tool_calls':["
        "{'id':'1','type':'function','function':{'name':'n__f','arguments':'{'}},"
        "{'id':'2','type':'function','function':{'name':'patch','arguments':{'input':'x'}}}]},"
        "{'role':'tool','tool_call_id':'1','content':'c'}]");
    json_decref(kept);
}

/* Replaces a value somewhere below `at`. */
static void damage(json_t *at, uint64_t *seed)
{
    static const char *const ODD[] = {"null", "true", "-1", "''", "'text'", "[]", "{}", "[null]", "[{}]"};
    for (;;) {
        size_t index = random_below(seed, json_array_size(at) + json_object_size(at));
        void *member = json_object_iter(at);
        for (size_t i = 0; member && i < index; i++)
            member = json_object_iter_next(at, member);
        json_t *inner = member ? json_object_iter_value(member) : json_array_get(at, index);
        if (json_array_size(inner) + json_object_size(inner) && random_below(seed, 6)) {
            at = inner;
            continue;
        }
        json_t *odd = parsed(ODD[random_below(seed, COUNT_OF(ODD))]);
        assert_int_equal(
            member ? json_object_iter_set_new(at, member, odd) : json_array_set_new(at, index, odd), 0);
        return;
    }
}

static void a_damaged_body_is_translated_or_refused(void **state)
{
    (void)state;
    uint64_t seed = 1;
    int n_refused = 0;
    for (int i = 0; i < 4000; i++) {
        json_t *body = parsed(i % 2 ? MESSAGES_BODY : RESPONSES_BODY), *kept = NULL;
        damage(body, &seed);
        json_t *request = translated(i % 2 ? &MESSAGES_ENDPOINT : &RESPONSES_ENDPOINT, body, &kept);
        n_refused += !request;
        assert_true(!request || json_is_array(json_object_get(request, "messages")));
        json_decref(request);
        json_decref(kept);
        json_decref(body);
    }
    assert_in_range(n_refused, 1000, 3500);
}

/* Writes a call to "patch" between two texts, and then ends, or fails with `err`. The caller frees it. */
static buf reply_with_call(const api_endpoint *e, bool stream, const char *arguments, const api_error *err)
{
    api_request request = {.model_name = "m", .stream = stream};
    json_decref(as_chat(e, e == &MESSAGES_ENDPOINT ? MESSAGES_BODY : RESPONSES_BODY, &request.kept));
    const reply_format *f = e->format;
    void *w = f->create(&(reply_origin){.request = &request, .fingerprint = "fp"});
    char *text = requoted(arguments);
    buf out = {0};
    f->begin(w, &(reply_usage){0}, &out);
    f->content(w, 0, "a", 1, &out);
    f->call_start(w, 0, &(reply_call){.id = "1", .name = "patch"}, &out);
    for (const char *at = text; *at; at++)
        f->call_arguments(w, 0, at, 1, &out);
    f->call_end(w, 0, &out);
    f->content(w, 0, "b", 1, &out);
    if (err) {
        f->fail_stream(w, err, &out);
    } else {
        f->finish(w, 0, &(reply_ending){.cause = ENDED_WITH_CALLS}, &out);
        f->end(w, &(reply_usage){0}, &out);
    }
    f->destroy(w);
    free(text);
    json_decref(request.kept);
    return out;
}

static void assert_call_input(const api_endpoint *e, const char *list, const char *arguments,
                              const char *input)
{
    buf out = reply_with_call(e, false, arguments, NULL);
    json_t *reply = json_loads(buf_text(&out), 0, NULL), *items = json_object_get(reply, list);
    assert_int_equal(json_array_size(items), 3);
    assert_member(json_incref(json_array_get(items, 1)), "input", input);
    json_decref(reply);
    buf_free(&out);
}

static void a_tool_use_always_holds_an_object_that_can_come_back(void **state)
{
    (void)state;
    static const char *const CASES[][2] = {
        {"{'a': [1,\n2]}", "{'a':[1,2]}"},
        {"", "{}"},
        {"{'a': 123456789012345678901234567890}", "{'a':'123456789012345678901234567890'}"},
        {"{a: 1}", "{'INVALID_JSON':'{a: 1}'}"},
    };
    for (size_t i = 0; i < COUNT_OF(CASES); i++)
        assert_call_input(&MESSAGES_ENDPOINT, "content", CASES[i][0], CASES[i][1]);
}

static void a_custom_tool_gets_its_text_unwrapped(void **state)
{
    (void)state;
    assert_call_input(&RESPONSES_ENDPOINT, "output", "{'input': 'a\\nb'}", "'a\\nb'");
    assert_call_input(&RESPONSES_ENDPOINT, "output", "{input}", "'{input}'");
}

static json_t *last_event_of_failure(const api_endpoint *e)
{
    buf out = reply_with_call(e, true, "{}", &(api_error){503, "no_worker", "", {"gone"}});
    json_t *last = NULL;
    for (const char *at = buf_text(&out); (at = strstr(at, "\ndata: "));) {
        at += strlen("\ndata: ");
        json_decref(last);
        assert_non_null(last = json_loadb(at, strcspn(at, "\n"), JSON_REJECT_DUPLICATES, NULL));
    }
    buf_free(&out);
    return last;
}

static void a_stream_that_fails_ends_with_the_apis_own_event(void **state)
{
    (void)state;
    assert_member(last_event_of_failure(&MESSAGES_ENDPOINT), "error",
                  "{'type':'overloaded_error','message':'gone'}");
    json_t *event = last_event_of_failure(&RESPONSES_ENDPOINT);
    assert_member(json_incref(json_object_get(event, "response")), "error",
                  "{'code':'server_error','message':'gone'}");
    assert_member(event, "type", "'response.failed'");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(blocks_and_items_become_a_chats_messages),
        cmocka_unit_test(a_damaged_body_is_translated_or_refused),
        cmocka_unit_test(a_tool_use_always_holds_an_object_that_can_come_back),
        cmocka_unit_test(a_custom_tool_gets_its_text_unwrapped),
        cmocka_unit_test(a_stream_that_fails_ends_with_the_apis_own_event),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
