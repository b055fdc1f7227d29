#include "router/api/reply.h"

#include <inttypes.h>

#include "base/macros.h"
#include "router/api/choice.h"
#include "router/api/logprobs.h"
#include "router/text/json_out.h"

/* Tokens that give no text yet wait for one that does, but no more than this many. */
enum { MAX_SILENT_TOKENS = 8 };

static const char STREAM_END[] = "data: [DONE]\n\n";

struct reply {
    const api_request *request;
    buf head; /* what every body and chunk starts with, up to the list of choices */
    choice *choices;
    size_t n_choices, n_ended;
    bool begun;
};

reply *reply_create(const api_request *request, const tokenizer *t, uint64_t id, int64_t created_s)
{
    reply *r = xcalloc(1, sizeof *r);
    r->request = request;
    r->n_choices = api_request_n_choices(request);
    r->choices = xcalloc(r->n_choices, sizeof *r->choices);
    for (size_t i = 0; i < r->n_choices; i++)
        choice_init(&r->choices[i], request, t);
    bool chat = request->kind == API_CHAT;
    const char *chat_object = request->stream ? "chat.completion.chunk" : "chat.completion";
    buf_format(&r->head,
               "%s{\"id\":\"%s-%016" PRIx64 "\",\"object\":\"%s\",\"created\":%" PRId64 ",\"model\":",
               request->stream ? "data: " : "", chat ? "chatcmpl" : "cmpl", id,
               chat ? chat_object : "text_completion", created_s);
    json_out_text(&r->head, request->model_name);
    buf_append_text(&r->head, ",\"choices\":[");
    return r;
}

void reply_free(reply *r)
{
    if (!r)
        return;
    for (size_t i = 0; i < r->n_choices; i++)
        choice_free(&r->choices[i]);
    free(r->choices);
    buf_free(&r->head);
    free(r);
}

static void write_prompt_ids(const reply *r, size_t index, buf *out)
{
    const token_vec *prompt = &api_request_prompt(r->request, index)->tokens;
    buf_append_text(out, ",\"prompt_token_ids\":");
    json_out_integers(out, prompt->items, prompt->count);
}

static void write_text(const choice *c, bool first, buf *out)
{
    bool chat = c->request->kind == API_CHAT;
    if (chat) {
        buf_append_text(out, c->request->stream ? ",\"delta\":{" : ",\"message\":{");
        buf_append_text(out, first ? "\"role\":\"assistant\",\"content\":" : "\"content\":");
    } else {
        buf_append_text(out, ",\"text\":");
    }
    json_out_string(out, buf_text(&c->piece.text), c->piece.text.length);
    if (chat)
        buf_append_byte(out, '}');
}

static void write_choice(reply *r, size_t index, buf *out)
{
    choice *c = &r->choices[index];
    bool first = c->piece.tokens.count == c->n_tokens;
    buf_append_text(out, "{\"index\":");
    json_out_integer(out, (int64_t)index);
    write_text(c, first, out);
    buf_append_text(out, ",\"logprobs\":");
    logprobs_write(c, out);
    buf_append_text(out, ",\"finish_reason\":");
    json_out_text(out, c->finish_reason);
    if (r->request->return_token_ids) {
        buf_append_text(out, ",\"token_ids\":");
        json_out_integers(out, c->piece.tokens.items, c->piece.tokens.count);
        if (first && r->request->kind == API_TEXT)
            write_prompt_ids(r, index, out);
    }
    buf_append_byte(out, '}');
    choice_clear_piece(c);
}

/* A prompt counts once, and as cached only as far as it was for all of its choices. */
static void write_usage(const reply *r, buf *out)
{
    size_t n = r->request->n, prompt = 0, cached = 0, completion = 0, accepted = 0, rejected = 0;
    for (size_t first = 0; first < r->n_choices; first += n) {
        size_t length = api_request_prompt(r->request, first)->tokens.count, hit = length;
        for (const choice *c = &r->choices[first]; c < &r->choices[first + n]; c++) {
            hit = MIN(hit, c->cached_tokens);
            completion += c->n_tokens;
            accepted += c->accepted_drafts;
            rejected += c->rejected_drafts;
        }
        prompt += length;
        cached += hit;
    }
    buf_format(out, ",\"usage\":{\"prompt_tokens\":%zu,\"completion_tokens\":%zu,\"total_tokens\":%zu,",
               prompt, completion, prompt + completion);
    buf_format(out,
               "\"prompt_tokens_details\":{\"cached_tokens\":%zu},\"completion_tokens_details\":"
               "{\"accepted_prediction_tokens\":%zu,\"rejected_prediction_tokens\":%zu}}",
               cached, accepted, rejected);
}

/* A body or a chunk, with choices `first` up to `end`. */
static void write_object(reply *r, size_t first, size_t end, bool with_usage, buf *out)
{
    buf_append(out, r->head.data, r->head.length);
    for (size_t i = first; i < end; i++) {
        json_out_separator(out, i - first);
        write_choice(r, i, out);
    }
    buf_append_byte(out, ']');
    if (!r->begun && r->request->return_token_ids && r->request->prompts.count == 1)
        write_prompt_ids(r, 0, out);
    r->begun = true;
    if (with_usage)
        write_usage(r, out);
    else if (r->request->include_usage)
        buf_append_text(out, ",\"usage\":null");
    buf_append_text(out, r->request->stream ? "}\n\n" : "}");
}

static void write_events(reply *r, size_t index, buf *out)
{
    const choice *c = &r->choices[index];
    if (c->piece.text.length || c->finish_reason || c->piece.tokens.count >= MAX_SILENT_TOKENS)
        write_object(r, index, index + 1, r->request->continuous_usage, out);
    if (!reply_is_complete(r))
        return;
    if (r->request->include_usage)
        write_object(r, 0, 0, true, out);
    buf_append_text(out, STREAM_END);
}

bool reply_add(reply *r, size_t index, const Wire__Output *output, buf *out)
{
    choice *c = &r->choices[index];
    choice_add(c, output);
    r->n_ended += c->finish_reason != NULL;
    if (r->request->stream)
        write_events(r, index, out);
    else if (reply_is_complete(r))
        write_object(r, 0, r->n_choices, true, out);
    return c->finish_reason;
}

bool reply_is_complete(const reply *r)
{
    return r->n_ended == r->n_choices;
}

void reply_write_stream_error(const api_error *err, buf *out)
{
    buf_append_text(out, "data: ");
    api_error_write(err, out);
    buf_append_text(out, "\n\n");
    buf_append_text(out, STREAM_END);
}
