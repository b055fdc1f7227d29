#include "tests/unit/scratch.h"

#include "base/macros.h"
#include "base/random.h"
#include "deploy/baton/bench/reply.h"

#define EVENT(json) "data: " json "\n\n"
#define TEXT(words) EVENT("{'choices':[{'text':'" words "','finish_reason':null}],'usage':null}")
#define DELTA(fields) EVENT("{'choices':[{'delta':{" fields "}}]}")
#define COUNTS "'usage':{'prompt_tokens':7,'completion_tokens':5}"
#define ENDING EVENT("{'choices':[]," COUNTS "}") EVENT("[DONE]")

/* Piece i arrives at time i, cut at random places. */
static bool follow(reply *r, const char *const *pieces, uint64_t seed, error *err)
{
    bool ok = true;
    for (int i = 0; ok && pieces[i]; i++) {
        char *bytes = requoted(pieces[i]);
        for (size_t at = 0, length = strlen(bytes), step; ok && at < length; at += step) {
            step = 1 + random_below(&seed, length - at);
            ok = reply_feed(r, bytes + at, step, i, err);
        }
        free(bytes);
    }
    return ok && reply_finish(r, err);
}

static void servers_styles_give_the_same_times_and_counts(void **state)
{
    (void)state;
    static const char *const styles[][5] = {
        {TEXT(""), TEXT("a"), TEXT("error"), ENDING},
        {DELTA("'role':'assistant','content':''"), DELTA("'content':'a'"), DELTA("'content':'\\'usage\\':1'"),
         ENDING},
        {DELTA("'content':null,'tool_calls':[]"), DELTA("'reasoning_content':'a'"), DELTA("'content':'b'"),
         ENDING},
        {EVENT("{'choices':[],'error':null}"), DELTA("'reasoning':'a'"), DELTA(""), ENDING},
        {": ping\n\ndata:\n\n", DELTA("'tool_calls':[{}]"), "event: message\n" DELTA(""), ENDING},
        {"\r\n", "data:{'choices':[{'text':'a'}]}\r\n\r\n", TEXT("b"),
         "data:{'choices': [{'text': '', 'finish_reason' : 'stop'}],\r\ndata: " COUNTS "}\r\n"},
        {TEXT(""), EVENT("{'choices':[{'text':'a'}],'usage':{'prompt_tokens':7,'completion_tokens':1}}"),
         TEXT("b"), ENDING},
    };
    for (uint64_t seed = 0; seed < 40 * COUNT_OF(styles); seed++) {
        reply r;
        error err;
        reply_init(&r, seed % 2);
        assert_ok(follow(&r, styles[seed / 40], seed, &err), err);
        assert_int_equal(r.first_output_us, 1);
        assert_int_equal(r.last_chunk_us, 3);
        assert_true(r.usage.n_prompt == 7 && r.usage.n_output == 5 && r.usage.n_cached == -1);
        reply_clear(&r);
    }
}

static void a_reply_without_text_is_timed_at_its_end(void **state)
{
    (void)state;
    reply r;
    error err;
    reply_init(&r, false);
    assert_ok(follow(&r, (const char *[]){TEXT(""), TEXT(""), ENDING, NULL}, 0, &err), err);
    assert_int_equal(r.first_output_us, 2);
    reply_clear(&r);
}

static void a_bad_stream_fails_with_its_cause(void **state)
{
    (void)state;
    static const struct {
        const char *rest;
        failure kind;
        const char *words;
    } cases[] = {
        {EVENT("{'error':'plain'}") ENDING, FAILURE_ERROR_EVENT, "plain"},
        {EVENT("{'object':'error','message':'flat'}"), FAILURE_ERROR_EVENT, "flat"},
        {EVENT("{'error':{'code':1}}"), FAILURE_ERROR_EVENT, "without a message"},
        {EVENT("[1]"), FAILURE_MALFORMED, "not a JSON object"},
        {"data: {'choi", FAILURE_BROKEN, "inside an event"},
        {EVENT("{" COUNTS "}"), FAILURE_BROKEN, "without a finish_reason"},
        {EVENT("{'usage':{'prompt_tokens':7,'completion_tokens':-1}}") EVENT("[DONE]"), FAILURE_NO_USAGE,
         "no usage"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        reply r;
        error err;
        reply_init(&r, false);
        assert_false(follow(&r, (const char *[]){TEXT("a"), cases[i].rest, NULL}, i, &err));
        assert_int_equal(r.failure, cases[i].kind);
        assert_contains(err.message, cases[i].words);
        reply_clear(&r);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(servers_styles_give_the_same_times_and_counts),
        cmocka_unit_test(a_reply_without_text_is_timed_at_its_end),
        cmocka_unit_test(a_bad_stream_fails_with_its_cause),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
