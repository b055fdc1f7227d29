/* Requests whose sizes are drawn at random and multiply, on every route that generates. Each is refused or
 * served within its budget, which here is small, so that it runs out at every point of reading. */
#include <malloc.h>

#include "base/macros.h"
#include "base/random.h"
#include "router/api/budget.h"
#include "router/api/json_cost.h"
#include "router/api/reply.h"
#include "router/dialects/dialects.h"
#include "tests/unit/unit.h"

enum { N_SEEDS = 1000, MAX_CONTEXT = 1 << 20, MAX_SERVED_SCORES = 40000 };

static size_t json_bytes, peak_json_bytes;

static void *counted_malloc(size_t size)
{
    void *memory = xmalloc(size);
    json_bytes += malloc_usable_size(memory);
    peak_json_bytes = MAX(peak_json_bytes, json_bytes);
    return memory;
}

static void counted_free(void *memory)
{
    json_bytes -= malloc_usable_size(memory);
    free(memory);
}

static int set_up(void **state)
{
    error err;
    assert_ok(*state = served_model_load(&(served_model_settings){.model = "tests/data/tiny-v3"}, &err), err);
    return 0;
}

static int tear_down(void **state)
{
    served_model_free(*state);
    return 0;
}

/* From 1 to 2^bits, each order of magnitude being as likely. */
static size_t any_size(uint64_t *random, int bits)
{
    return 1 + random_below(random, 1u << random_below(random, bits + 1));
}

static void repeat(buf *out, const char *item, const char *separator, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        buf_append_text(out, i ? separator : "");
        buf_append_text(out, item);
    }
}

static void add_text(buf *out, uint64_t *random, int bits)
{
    static const char *const UNITS[] = {"fox ", "a", "\\u0001", "é\u2028", "\\\"[{\\\\", "<think>"};
    const char *unit = UNITS[random_below(random, COUNT_OF(UNITS))];
    buf_append_byte(out, '"');
    repeat(out, unit, "", any_size(random, bits));
    buf_append_byte(out, '"');
}

static void add_list(buf *out, const char *lead, buf *item, size_t count)
{
    buf_format(out, "%s[", lead);
    repeat(out, buf_text(item), ",", count);
    buf_append_byte(out, ']');
    buf_free(item);
}

static void add_prompts(buf *out, uint64_t *random)
{
    buf prompt = {0};
    if (random_below(random, 2))
        add_text(&prompt, random, 17);
    else
        add_list(&prompt, "", &(buf){.data = xstrdup("5")}, any_size(random, 14));
    add_list(out, "\"prompt\":", &prompt, any_size(random, 2));
    buf_format(out, ",\"echo\":%s,\"logprobs\":%s", random_below(random, 4) ? "true" : "false",
               (const char *[]){"null", "0", "20"}[random_below(random, 3)]);
}

static void add_messages(buf *out, const api_endpoint *e, uint64_t *random)
{
    buf message = {0};
    buf_append_text(&message, "{\"role\":\"user\",\"content\":");
    add_text(&message, random, 7);
    buf_append_byte(&message, '}');
    if (e == &CHAT_ENDPOINT && random_below(random, 2)) {
        buf_append_text(
            &message,
            ",{\"role\":\"assistant\",\"tool_calls\":[{\"function\":{\"name\":\"f\",\"arguments\":");
        add_list(&message, "\"{\\\"a\\\":", &(buf){.data = xstrdup("{}")}, any_size(random, 8));
        buf_append_text(&message, "}\"}}]}");
    }
    add_list(out, e == &RESPONSES_ENDPOINT ? "\"input\":" : "\"messages\":", &message, any_size(random, 10));
}

static void add_tools(buf *out, const api_endpoint *e, uint64_t *random)
{
    buf schema = {0};
    buf_append_text(&schema, "{\"type\":\"object\",\"properties\":{\"a\":{\"enum\":[0");
    for (size_t i = any_size(random, 9); i; i--)
        buf_format(&schema, ",\"value %zu\"", i);
    buf_append_text(&schema, "]}}}");
    bool nests = e == &CHAT_ENDPOINT;
    buf_append_text(out, ",\"tools\":[");
    for (size_t i = any_size(random, 6); i; i--)
        buf_format(out, "{%s%s\"name\":\"f%zu\",\"strict\":true,\"%s\":%s}%s%s",
                   e == &MESSAGES_ENDPOINT ? "" : "\"type\":\"function\",", nests ? "\"function\":{" : "", i,
                   e == &MESSAGES_ENDPOINT ? "input_schema" : "parameters", schema.data, nests ? "}" : "",
                   i > 1 ? "," : "]");
    buf_free(&schema);
}

static buf any_body(const api_endpoint *e, uint64_t *random)
{
    static const char *const VALUES[] = {"{}", "[]", "0", "\"\"", "{\"a\":[{}]}"};
    buf body = {0};
    buf_append_byte(&body, '{');
    if (e == &TEXT_ENDPOINT)
        add_prompts(&body, random);
    else
        add_messages(&body, e, random);
    if (e != &TEXT_ENDPOINT && random_below(random, 2))
        add_tools(&body, e, random);
    else if (!e->translate)
        buf_append_text(&body, ",\"ignore_eos\":true");
    if (e == &CHAT_ENDPOINT)
        buf_append_text(&body, ",\"logprobs\":true,\"top_logprobs\":20");
    if (!e->translate)
        buf_format(&body, ",\"n\":%zu,\"return_token_ids\":true",
                   random_below(random, 3) ? any_size(random, 6) : 64);
    buf_format(&body, ",\"%s\":%zu", e == &RESPONSES_ENDPOINT ? "max_output_tokens" : "max_tokens",
               any_size(random, 19));
    buf_format(&body, ",\"stream\":%s", random_below(random, 2) ? "true" : "false");
    buf value = {.data = xstrdup(VALUES[random_below(random, COUNT_OF(VALUES))])};
    add_list(&body, ",\"metadata\":{\"a\":", &value, any_size(random, 16));
    buf_append_text(&body, "}}");
    return body;
}

/* Of each choice's first tokens, for a reader that takes nothing until they have all ended. */
static void generate(reply *r, const api_request *request, size_t n_tokens)
{
    static int32_t tokens[MAX_SERVED_SCORES];
    static float scores[MAX_SERVED_SCORES];
    for (size_t i = 0; i < n_tokens; i++)
        tokens[i] = 40;
    for (size_t i = 0; i < api_request_n_choices(request); i++) {
        if (api_request_scores_prompt(request, i))
            reply_add_prompt_scores(
                r, i,
                &(Wire__PromptScores){.logprobs = scores, .top_tokens = tokens, .top_logprobs = scores});
        Wire__Output output = {.n_tokens = n_tokens,
                               .tokens = tokens,
                               .logprobs = scores,
                               .top_tokens = tokens,
                               .top_logprobs = scores,
                               .finish = WIRE__FINISH__FINISH_LENGTH};
        assert_true(reply_add(r, i, &output, NULL));
    }
}

static void check_choice(const api_request *request, const json_t *choice, size_t n_generated)
{
    const api_prompt *prompt =
        api_request_prompt(request, json_integer_value(json_object_get(choice, "index")));
    const json_t *logprobs = json_object_get(choice, "logprobs"), *text = json_object_get(choice, "text"),
                 *list;
    const char *name;
    json_object_foreach((json_t *)logprobs, name, list)
        assert_int_equal(json_array_size(list), n_generated + (request->echo ? prompt->tokens.count : 0));
    assert_int_equal(json_is_object(logprobs), request->sampling.top_logprobs >= 0);
    assert_true(json_string_length(text) >= prompt->text.length);
    assert_true(!text || !memcmp(json_string_value(text), buf_text(&prompt->text), prompt->text.length));
}

/* A body, or each event, is JSON, and between them they have all of each choice. */
static void check_reply(const api_endpoint *e, const api_request *request, const buf *sent,
                        size_t n_generated)
{
    size_t n_choices = 0;
    for (const char *line = sent->data, *end; line < sent->data + sent->length; line = end + 1) {
        end = strchrnul(line, '\n');
        if (request->stream && strncmp(line, "data: {", strlen("data: {")) != 0)
            continue;
        line = strchr(line, '{');
        json_t *part = json_loadb(line, end - line, JSON_ALLOW_NUL, NULL);
        assert_non_null(part);
        for (size_t i = 0; i < json_array_size(json_object_get(part, "choices")); i++, n_choices++)
            check_choice(request, json_array_get(json_object_get(part, "choices"), i), n_generated);
        json_decref(part);
    }
    assert_int_equal(n_choices, e->translate ? 0 : api_request_n_choices(request));
}

/* Returns the number of slices. */
static size_t serve(const served_model *m, const api_endpoint *e, const api_request *request)
{
    size_t n_scores = api_request_n_choices(request) * (size_t)MAX(request->sampling.top_logprobs + 1, 1);
    size_t longest = 0, n_slices = 0;
    for (size_t i = 0; i < request->prompts.count; i++)
        longest = MAX(longest, request->prompts.items[i].tokens.count);
    if (n_scores * longest > MAX_SERVED_SCORES && (request->sampling.top_logprobs >= 0 || request->n > 1))
        return 0; /* It would take the test too long. */
    size_t n_tokens = MAX(1, MIN(request->sampling.max_tokens, MAX_SERVED_SCORES / 8 / (n_scores + 1)));
    reply *r = reply_create(e->format, &(reply_origin){request, m->tokenizer, 1, 1, "fp"});
    generate(r, request, n_tokens);
    assert_true(reply_untold_bytes(r) > 0);
    buf sent = {0}, slice = {0};
    for (; !reply_is_complete(r); n_slices++) {
        buf_truncate(&slice, 0);
        reply_write(r, &slice);
        /* Escapes make a text up to six times as long, and ids and a Response's settings are not cut. */
        assert_in_range(slice.length, 1,
                        7 * REPLY_SLICE_BYTES + 4 * longest + 3 * json_held_bytes(request->kept));
        buf_append(&sent, slice.data, slice.length);
    }
    assert_int_equal(reply_untold_bytes(r), 0);
    check_reply(e, request, &sent, n_tokens);
    buf_free(&sent);
    buf_free(&slice);
    reply_free(r);
    return n_slices;
}

static bool read_within(const served_model *m, const api_endpoint *e, const buf *body, allowance *allowed,
                        api_reading *reading, api_error *err)
{
    /* Strings take a few times their text as they are lexed, joined and guarded. */
    size_t most_bytes = 2 * allowed->bytes + 8 * body->length + 16384;
    json_set_alloc_funcs(counted_malloc, counted_free);
    json_bytes = peak_json_bytes = 0;
    allowance_use(allowed);
    bool valid = api_endpoint_read(e, m, body, MAX_CONTEXT, reading, err);
    allowance_use(NULL);
    json_set_alloc_funcs(malloc, free);
    assert_in_range(peak_json_bytes, 0, most_bytes);
    if (!budget_check_reading(allowed, err))
        return false;
    assert_ok(valid, err->text);
    assert_in_range(json_bytes, 0, 2 * reading->request->held_bytes + 1024);
    return true;
}

static void any_product_of_sizes_is_refused_or_served_within_the_budget(void **state)
{
    static const api_endpoint *const ENDPOINTS[] = {&TEXT_ENDPOINT, &TEXT_ENDPOINT, &CHAT_ENDPOINT,
                                                    &MESSAGES_ENDPOINT, &RESPONSES_ENDPOINT};
    size_t n_ended_as[ALLOWANCE_WITHDRAWN] = {0}, n_too_large = 0, n_sliced = 0;
    for (uint64_t seed = 0; seed < N_SEEDS; seed++) {
        uint64_t random = seed;
        const api_endpoint *e = ENDPOINTS[seed % COUNT_OF(ENDPOINTS)];
        buf body = any_body(e, &random);
        allowance allowed = {.bytes = any_size(&random, 9) << 15};
        allowed.work_ns = any_size(&random, 9) << 18;
        api_reading reading = {0};
        api_error err = {0};
        bool is_read = read_within(*state, e, &body, &allowed, &reading, &err);
        if (is_read && api_request_fits(reading.request, MAX_CONTEXT, &err))
            n_sliced += serve(*state, e, reading.request) > 1;
        else
            assert_true(err.status == 400 && (is_read || !strcmp(err.code, "over_budget")));
        n_too_large += is_read && err.status;
        n_ended_as[allowed.state]++;
        api_reading_free(&reading);
        buf_free(&body);
    }
    assert_true(n_ended_as[ALLOWANCE_NO_MEMORY] > 10 && n_ended_as[ALLOWANCE_NO_WORK] > 10);
    assert_in_range(n_too_large, 3, N_SEEDS);
    assert_in_range(n_sliced, 10, N_SEEDS);
}

static allowance_state ending_of(const served_model *m, const buf *body, allowance allowed)
{
    api_reading reading = {0};
    read_within(m, &CHAT_ENDPOINT, body, &allowed, &reading, &(api_error){0});
    api_reading_free(&reading);
    return allowed.state;
}

static void reading_stops_cleanly_wherever_the_budget_ends_or_the_client_leaves(void **state)
{
    uint64_t random = 1;
    buf body = {0};
    buf_append_text(
        &body, "{\"messages\":[{\"role\":\"user\",\"content\":\"é <think>\"}],\"tool_choice\":\"required\"");
    add_tools(&body, &CHAT_ENDPOINT, &random);
    buf_append_byte(&body, '}');
    atomic_bool has_left = true;
    assert_int_equal(ending_of(*state, &body, budget_for_reading(&has_left)), ALLOWANCE_WITHDRAWN);
    allowance scant = {.bytes = BUDGET_BYTES, .work_ns = 100};
    while (ending_of(*state, &body, scant) == ALLOWANCE_NO_WORK)
        scant.work_ns += scant.work_ns / 50;
    assert_int_equal(ending_of(*state, &body, scant), ALLOWANCE_OPEN);
    assert_in_range(scant.work_ns, 10000, 100000000);
    buf_free(&body);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(any_product_of_sizes_is_refused_or_served_within_the_budget),
        cmocka_unit_test(reading_stops_cleanly_wherever_the_budget_ends_or_the_client_leaves),
    };
    return cmocka_run_group_tests(tests, set_up, tear_down);
}
