/* Sections: the route's number, a body, and what the model then says. Whatever goes back must be JSON. */
#include "router/api/reply.h"
#include "router/dialects/dialects.h"
#include "tests/fuzz/fuzz.h"

enum { MAX_CONTEXT = 4096, MAX_ANSWERED_CHOICES = 3 };

static const api_endpoint *const ENDPOINTS[] = {
    &CHAT_ENDPOINT,     &TEXT_ENDPOINT,           &TOKENIZE_ENDPOINT,  &DETOKENIZE_ENDPOINT,
    &MESSAGES_ENDPOINT, &MESSAGES_COUNT_ENDPOINT, &RESPONSES_ENDPOINT, &RESPONSES_COUNT_ENDPOINT};

static served_model *model;

static void check_events(const buf *stream)
{
    static const char DATA[] = "data: ";
    for (const char *line = buf_text(stream), *end; (end = strchr(line, '\n')); line = end + 1)
        if (!strncmp(line, DATA, strlen(DATA)) && strncmp(line, "data: [DONE]\n", end + 1 - line) != 0)
            CHECK(fuzz_is_json((text_span){line + strlen(DATA), (size_t)(end - line) - strlen(DATA)}));
}

/* A reply is written a slice at a time, as its client reads. */
static void read_slices(reply *r, buf *out)
{
    do {
        buf slice = {0};
        reply_write(r, &slice);
        buf_append(out, buf_text(&slice), slice.length);
        buf_free(&slice);
    } while (reply_has_more(r));
}

static void say(reply *r, const api_request *request, size_t choice, const token_vec *tokens, buf *out)
{
    static int32_t top_tokens[64];
    static float logprobs[64];
    int n_top = request->sampling.top_logprobs;
    CHECK(n_top <= (int)COUNT_OF(logprobs));
    Wire__Output output = {.n_tokens = 1, .n_logprobs = n_top >= 0, .logprobs = logprobs};
    output.n_top_tokens = output.n_top_logprobs = MAX(n_top, 0);
    output.top_tokens = top_tokens;
    output.top_logprobs = logprobs;
    for (bool ended = false; !ended; output.first_index++) {
        output.tokens = &tokens->items[output.first_index];
        if (output.first_index + 1 == tokens->count || output.first_index + 1 == request->sampling.max_tokens)
            output.finish = choice % 2 ? WIRE__FINISH__FINISH_LENGTH : WIRE__FINISH__FINISH_STOP;
        ended = reply_add(r, choice, &output, NULL);
        read_slices(r, out);
        CHECK(ended || !output.finish);
    }
}

static void answer(const api_endpoint *endpoint, const api_request *request, text_span said)
{
    token_vec tokens = {0};
    tokenizer_encode(model->tokenizer, said.data, utf8_valid_length(said), false, &tokens, &(error){0});
    vec_push(&tokens, model->end_tokens.items[0]);
    reply *r = reply_create(endpoint->format, &(reply_origin){request, model->tokenizer, 1, 1, "fp"});
    buf out = {0};
    for (size_t i = 0; i < MIN(api_request_n_choices(request), MAX_ANSWERED_CHOICES); i++)
        if (!api_request_scores_prompt(request, i))
            say(r, request, i, &tokens, &out);
    if (request->stream && !reply_is_complete(r))
        reply_fail_stream(r, &(api_error){.status = 503, .text = {"gone"}}, &out);
    if (request->stream)
        check_events(&out);
    else
        CHECK(reply_is_complete(r) ? fuzz_is_json(span_of(&out)) : !out.length);
    buf_free(&out);
    reply_free(r);
    vec_free(&tokens);
}

static void check_prompts(const api_request *request)
{
    for (size_t i = 0; i < request->prompts.count; i++) {
        const token_vec *tokens = &request->prompts.items[i].tokens;
        for (size_t at = 0; at < tokens->count; at++)
            CHECK(tokens->items[at] >= 0 && tokens->items[at] < model->config.vocab);
        Wire__Sampling sampling = api_request_sampling(request, i * request->n, MAX_CONTEXT);
        CHECK(tokens->count && tokens->count + sampling.max_tokens <= MAX_CONTEXT);
    }
}

static void run(text_span input)
{
    text_span route = fuzz_take_section(&input), text = fuzz_take_section(&input);
    const api_endpoint *endpoint = ENDPOINTS[fuzz_take_byte(&route) % COUNT_OF(ENDPOINTS)];
    buf body = {0};
    buf_append(&body, text.data, text.length);
    api_reading reading = {0};
    api_error err = {0};
    if (!api_endpoint_read(endpoint, model, &body, MAX_CONTEXT, &reading, &err) ||
        (reading.request && !api_request_fits(reading.request, MAX_CONTEXT, &err))) {
        CHECK(err.status / 100 == 4 && *err.text.message);
        buf_truncate(&reading.answer, 0);
        endpoint->format->write_error(&err, &reading.answer);
    } else if (reading.request) {
        check_prompts(reading.request);
        answer(endpoint, reading.request, input);
    }
    CHECK(!reading.answer.length || fuzz_is_json(span_of(&reading.answer)));
    api_reading_free(&reading);
    buf_free(&body);
}

static void setup(void)
{
    static const char SAID[] =
        "<think>Hm.</think>Né<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>f<｜tool▁sep｜>"
        "{\"a\":1}<｜tool▁call▁end｜><｜tool▁calls▁end｜>";
    CHECK((model = served_model_load(&(served_model_settings){.model = "tests/data/tiny-v3"}, &(error){0})));
    json_t *bodies = fuzz_read_json("tests/fuzz/requests/bodies.json"), *body;
    const char *name;
    size_t i, route = 0;
    json_t *list;
    json_object_foreach(bodies, name, list)
    {
        json_array_foreach(list, i, body)
        {
            char *text = json_dumps(body, JSON_COMPACT);
            fuzz_seed_text("%zu" CUT "%s" CUT "%s", route, text, SAID);
            free(text);
        }
        route++;
    }
    CHECK(route == COUNT_OF(ENDPOINTS));
    json_decref(bodies);
}

FUZZ_PART('b', setup, run, mutate_json)
