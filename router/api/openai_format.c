/* OpenAI's chat and text completions. A streamed step is one chunk. */
#include <inttypes.h>

#include "base/utf8.h"
#include "router/api/logprobs.h"
#include "router/text/json_out.h"

enum { MAX_KEPT_BYTES = 4096 };

static const char STREAM_END[] = "data: [DONE]\n\n";

/* What a choice has said and is not yet written. */
typedef struct {
    buf reasoning, content;
    buf calls; /* items of a list; the last one lacks the end of its arguments' string */
    size_t n_calls;
    const char *finish_reason;
    bool begun;
} draft;

/* How far a step has come, which may take several slices. */
typedef struct {
    enum { AT_START, IN_TEXT, IN_LOGPROBS, IN_PROMPT_SCORES } part;
    size_t text_bytes, n_prompt_scores;
    logprobs_place logprobs;
} step_place;

typedef struct {
    const api_request *request;
    const tokenizer *tokenizer;
    const char *fingerprint;
    buf head; /* what every body and chunk starts with, up to the list of choices */
    draft *drafts;
    step_place place;
    bool begun;
} writer;

static void *create(const reply_origin *origin)
{
    const api_request *request = origin->request;
    writer *w = xcalloc(1, sizeof *w);
    w->request = request;
    w->tokenizer = origin->tokenizer;
    w->fingerprint = origin->fingerprint;
    w->drafts = xcalloc(api_request_n_choices(request), sizeof *w->drafts);
    bool chat = request->kind == API_CHAT;
    const char *chat_object = request->stream ? "chat.completion.chunk" : "chat.completion";
    buf_format(&w->head,
               "%s{\"id\":\"%s-%016" PRIx64 "\",\"object\":\"%s\",\"created\":%" PRId64 ",\"model\":",
               request->stream ? "data: " : "", chat ? "chatcmpl" : "cmpl", origin->id,
               chat ? chat_object : "text_completion", origin->created_s);
    json_out_text(&w->head, request->model_name);
    return w;
}

static void begin(void *context, const reply_usage *usage, buf *out)
{
    (void)usage, (void)out;
    writer *w = context;
    buf_append_text(&w->head, ",\"system_fingerprint\":");
    json_out_text(&w->head, w->fingerprint);
    buf_append_text(&w->head, ",\"choices\":[");
}

static void destroy(void *context)
{
    writer *w = context;
    for (draft *d = w->drafts; d < w->drafts + api_request_n_choices(w->request); d++) {
        buf_free(&d->reasoning);
        buf_free(&d->content);
        buf_free(&d->calls);
    }
    free(w->drafts);
    buf_free(&w->head);
    free(w);
}

static draft *draft_of(void *context, size_t choice)
{
    return &((writer *)context)->drafts[choice];
}

static void add_reasoning(void *context, size_t choice, const char *text, size_t length, buf *out)
{
    (void)out;
    buf_append(&draft_of(context, choice)->reasoning, text, length);
}

static void add_content(void *context, size_t choice, const char *text, size_t length, buf *out)
{
    (void)out;
    buf_append(&draft_of(context, choice)->content, text, length);
}

static void start_call(void *context, size_t choice, const reply_call *call, buf *out)
{
    (void)out;
    const writer *w = context;
    draft *d = draft_of(context, choice);
    d->n_calls++;
    buf_append_text(&d->calls, d->calls.length ? "\"}},{" : "{");
    if (w->request->stream)
        buf_format(&d->calls, "\"index\":%zu,", call->index);
    buf_format(&d->calls, "\"id\":\"call_%s\",\"type\":\"function\",\"function\":{\"name\":", call->id);
    json_out_text(&d->calls, call->name);
    buf_append_text(&d->calls, ",\"arguments\":\"");
}

static void add_arguments(void *context, size_t choice, const char *text, size_t length, buf *out)
{
    (void)out;
    draft *d = draft_of(context, choice);
    if (!d->calls.length) {
        buf_append_text(&d->calls, "{\"index\":");
        json_out_integer(&d->calls, (int64_t)d->n_calls - 1);
        buf_append_text(&d->calls, ",\"function\":{\"arguments\":\"");
    }
    json_out_characters(&d->calls, text, length);
}

static void finish(void *context, size_t choice, const reply_ending *ending, buf *out)
{
    static const char *const REASONS[] = {[ENDED_BY_MODEL] = "stop",
                                          [ENDED_BY_STOP_STRING] = "stop",
                                          [ENDED_WITH_CALLS] = "tool_calls",
                                          [ENDED_BY_LENGTH] = "length"};
    (void)out;
    draft_of(context, choice)->finish_reason = REASONS[ending->cause];
}

static void write_prompt_ids(const writer *w, size_t choice, buf *out)
{
    const token_vec *prompt = &api_request_prompt(w->request, choice)->tokens;
    buf_append_text(out, ",\"prompt_token_ids\":");
    json_out_integers(out, prompt->items, prompt->count);
}

static void write_message(const writer *w, const draft *d, buf *out)
{
    buf_append_text(out, w->request->stream ? ",\"delta\":{" : ",\"message\":{");
    buf_append_text(out, d->begun ? "\"content\":" : "\"role\":\"assistant\",\"content\":");
    if (d->content.length || (!d->calls.length && (!d->reasoning.length || !w->request->stream)))
        json_out_string(out, buf_text(&d->content), d->content.length);
    else
        buf_append_text(out, "null");
    if (d->reasoning.length) {
        buf_append_text(out, ",\"reasoning_content\":");
        json_out_string(out, d->reasoning.data, d->reasoning.length);
        buf_append_text(out, ",\"reasoning\":");
        json_out_string(out, d->reasoning.data, d->reasoning.length);
    }
    if (d->calls.length) {
        buf_append_text(out, ",\"tool_calls\":[");
        buf_append(out, d->calls.data, d->calls.length);
        buf_append_text(out, "\"}}]");
    }
    buf_append_byte(out, '}');
}

static void open_choice(const writer *w, size_t choice, buf *out)
{
    if (w->request->stream || !choice)
        buf_append(out, w->head.data, w->head.length);
    else
        buf_append_byte(out, ',');
    buf_append_text(out, "{\"index\":");
    json_out_integer(out, (int64_t)choice);
    if (w->request->kind == API_CHAT)
        write_message(w, &w->drafts[choice], out);
    else
        buf_append_text(out, ",\"text\":\"");
}

/* With an echo, it can be as long as a body. */
static bool write_text(const buf *text, size_t *n_written, buf *out)
{
    text_span slice = {buf_text(text) + *n_written, text->length - *n_written};
    if (slice.length > REPLY_SLICE_BYTES)
        slice.length = utf8_whole_length((text_span){slice.data, REPLY_SLICE_BYTES});
    json_out_characters(out, slice.data, slice.length);
    *n_written += slice.length;
    if (*n_written < text->length)
        return false;
    buf_append_byte(out, '"');
    return true;
}

static void empty(buf *told)
{
    if (told->length > MAX_KEPT_BYTES)
        buf_free(told);
    buf_truncate(told, 0);
}

/* Leaves its object open. */
static void finish_choice(writer *w, size_t choice, const reply_tokens *tokens, buf *out)
{
    draft *d = &w->drafts[choice];
    buf_append_text(out, ",\"finish_reason\":");
    json_out_text(out, d->finish_reason);
    if (w->request->return_token_ids) {
        buf_append_text(out, ",\"token_ids\":");
        json_out_integers(out, tokens->tokens.items + tokens->n_echoed,
                          tokens->tokens.count - tokens->n_echoed);
        if (!d->begun && w->request->kind == API_TEXT)
            write_prompt_ids(w, choice, out);
    }
    d->begun = true;
    empty(&d->reasoning);
    empty(&d->content);
    empty(&d->calls);
}

static void write_usage(const reply_usage *u, buf *out)
{
    buf_format(out, ",\"usage\":{\"prompt_tokens\":%zu,\"completion_tokens\":%zu,\"total_tokens\":%zu,",
               u->prompt, u->completion, u->prompt + u->completion);
    buf_format(out,
               "\"prompt_tokens_details\":{\"cached_tokens\":%zu},\"completion_tokens_details\":"
               "{\"reasoning_tokens\":%zu,\"accepted_prediction_tokens\":%zu,"
               "\"rejected_prediction_tokens\":%zu}}",
               u->cached, u->reasoning, u->accepted_drafts, u->rejected_drafts);
}

/* What follows the choices of a body or a chunk. `usage` may be NULL. */
static void write_tail(writer *w, const reply_usage *usage, buf *out)
{
    buf_append_byte(out, ']');
    if (!w->begun && w->request->return_token_ids && w->request->prompts.count == 1)
        write_prompt_ids(w, 0, out);
    w->begun = true;
    if (usage)
        write_usage(usage, out);
    else if (w->request->include_usage)
        buf_append_text(out, ",\"usage\":null");
    buf_append_text(out, w->request->stream ? "}\n\n" : "}");
}

static bool step(void *context, size_t choice, const reply_tokens *tokens, const reply_usage *usage, buf *out)
{
    writer *w = context;
    step_place *place = &w->place;
    if (place->part == AT_START) {
        open_choice(w, choice, out);
        place->part = IN_TEXT;
    }
    if (place->part == IN_TEXT) {
        if (w->request->kind == API_TEXT && !write_text(&w->drafts[choice].content, &place->text_bytes, out))
            return false;
        buf_append_text(out, ",\"logprobs\":");
        place->part = IN_LOGPROBS;
    }
    bool chat = w->request->kind == API_CHAT, lists = api_request_lists_prompt_scores(w->request, choice);
    if (place->part == IN_LOGPROBS) {
        if (!logprobs_write(w->request, w->tokenizer, tokens, &place->logprobs, out))
            return false;
        finish_choice(w, choice, tokens, out);
        if (lists) /* A chat's list follows that of the choices, and is closed in its place. */
            buf_format(out, "%s,\"prompt_logprobs\":[null", chat ? "}]" : "");
        place->part = IN_PROMPT_SCORES;
    }
    if (lists && !logprobs_write_prompt(w->request, w->tokenizer, tokens, &place->n_prompt_scores, out))
        return false;
    buf_append_text(out, !lists ? "}" : chat ? "" : "]}");
    if (w->request->stream)
        write_tail(w, w->request->continuous_usage ? usage : NULL, out);
    *place = (step_place){0};
    return true;
}

static void end(void *context, const reply_usage *usage, buf *out)
{
    writer *w = context;
    bool stream = w->request->stream;
    if (stream && w->request->include_usage)
        buf_append(out, w->head.data, w->head.length);
    if (!stream || w->request->include_usage)
        write_tail(w, usage, out);
    if (stream)
        buf_append_text(out, STREAM_END);
}

static void fail_stream(void *context, const api_error *err, buf *out)
{
    (void)context;
    buf_append_text(out, "data: ");
    api_error_write(err, out);
    buf_append_text(out, "\n\n");
    buf_append_text(out, STREAM_END);
}

const reply_format OPENAI_FORMAT = {.create = create,
                                    .destroy = destroy,
                                    .begin = begin,
                                    .reasoning = add_reasoning,
                                    .content = add_content,
                                    .call_start = start_call,
                                    .call_arguments = add_arguments,
                                    .finish = finish,
                                    .step = step,
                                    .end = end,
                                    .write_error = api_error_write,
                                    .fail_stream = fail_stream};
