/* Anthropic's replies: a message made of blocks, of which one at a time is open. */
#include <inttypes.h>

#include "router/dialects/dialects.h"
#include "router/dialects/translation.h"
#include "router/parse/json_text.h"
#include "router/text/json_out.h"

typedef enum { IN_NOTHING, IN_THINKING, IN_TEXT, IN_TOOL_USE } block_kind;

typedef struct {
    const api_request *request;
    uint64_t id;
    block_kind open;
    size_t n_blocks; /* closed ones */
    buf input;       /* of the open tool_use, unless that is eager */
    bool eager;
    buf content; /* of a whole reply: its blocks so far, the open one without its end */
    reply_ending ending;
} writer;

static void *create(const reply_origin *origin)
{
    writer *w = xcalloc(1, sizeof *w);
    w->request = origin->request;
    w->id = origin->id;
    return w;
}

static void destroy(void *context)
{
    writer *w = context;
    buf_free(&w->input);
    buf_free(&w->content);
    free(w);
}

static void start_event(const char *type, buf *out)
{
    buf_format(out, "event: %s\ndata: {\"type\":\"%s\"", type, type);
}

static void start_block_event(const writer *w, const char *type, buf *out)
{
    start_event(type, out);
    buf_append_text(out, ",\"index\":");
    json_out_integer(out, (int64_t)w->n_blocks);
}

static void end_event(buf *out)
{
    buf_append_text(out, "}\n\n");
}

/* Here the input is what was not read from the cache. */
static void write_usage(const reply_usage *u, buf *out)
{
    buf_format(
        out,
        ",\"usage\":{\"input_tokens\":%zu,\"cache_creation_input_tokens\":0,\"cache_read_input_tokens\":%zu,"
        "\"output_tokens\":%zu,\"output_tokens_details\":{\"thinking_tokens\":%zu}}",
        u->prompt - u->cached, u->cached, u->completion, u->reasoning);
}

static void write_stop(const writer *w, buf *out)
{
    static const char *const REASONS[] = {[ENDED_BY_MODEL] = "end_turn",
                                          [ENDED_BY_STOP_STRING] = "stop_sequence",
                                          [ENDED_WITH_CALLS] = "tool_use",
                                          [ENDED_BY_LENGTH] = "max_tokens"};
    bool out_of_context = w->ending.cause == ENDED_BY_LENGTH && !w->request->sampling.max_tokens;
    buf_format(out, "\"stop_reason\":\"%s\",\"stop_sequence\":",
               out_of_context ? "model_context_window_exceeded" : REASONS[w->ending.cause]);
    if (w->ending.cause == ENDED_BY_STOP_STRING)
        json_out_string(out, w->ending.stop_string, w->ending.stop_length);
    else
        buf_append_text(out, "null");
}

/* Up to the stop reason. */
static void start_message(const writer *w, buf *out)
{
    buf_format(
        out, "{\"id\":\"msg_%016" PRIx64 "\",\"type\":\"message\",\"role\":\"assistant\",\"model\":", w->id);
    json_out_text(out, w->request->model_name);
    buf_append_text(out, ",\"content\":[");
    buf_append(out, w->content.data, w->content.length);
    buf_append_text(out, "],");
}

static void begin(void *context, const reply_usage *usage, buf *out)
{
    const writer *w = context;
    if (!w->request->stream)
        return;
    start_event("message_start", out);
    buf_append_text(out, ",\"message\":");
    start_message(w, out);
    buf_append_text(out, "\"stop_reason\":null,\"stop_sequence\":null");
    write_usage(usage, out);
    buf_append_byte(out, '}');
    end_event(out);
}

static void write_delta(const writer *w, const char *type, const char *key, const char *text, size_t length,
                        buf *out)
{
    start_block_event(w, "content_block_delta", out);
    buf_format(out, ",\"delta\":{\"type\":\"%s_delta\",\"%s\":", type, key);
    json_out_string(out, text, length);
    buf_append_byte(out, '}');
    end_event(out);
}

static bool is_object(const buf *text)
{
    json_t *parsed = json_loadb(buf_text(text), text->length, JSON_ALLOW_NUL, NULL);
    bool valid = json_is_object(parsed);
    json_decref(parsed);
    return valid;
}

/* The input is part of the reply's own JSON, and comes back as part of a request's. */
static void make_input_valid(buf *input)
{
    if (is_object(input))
        return;
    buf mended = {0};
    json_quote_long_integers((cursor){buf_text(input), buf_text(input) + input->length}, &mended);
    if (!is_object(&mended)) {
        buf_truncate(&mended, 0);
        buf_append_text(&mended, "{\"INVALID_JSON\":");
        json_out_string(&mended, buf_text(input), input->length);
        buf_append_byte(&mended, '}');
    }
    buf_free(input);
    *input = mended;
}

/* Clients drop thinking that has no signature. Nothing checks it when it comes back. */
static const char SIGNATURE[] = "dW5zaWduZWQ=";

static void close_block(writer *w, buf *out)
{
    if (w->open == IN_NOTHING)
        return;
    if (w->request->stream) {
        if (w->open == IN_THINKING)
            write_delta(w, "signature", "signature", SIGNATURE, strlen(SIGNATURE), out);
        else if (w->open == IN_TOOL_USE)
            write_delta(w, "input_json", "partial_json", buf_text(&w->input), w->input.length, out);
        start_block_event(w, "content_block_stop", out);
        end_event(out);
    } else if (w->open == IN_THINKING) {
        buf_format(&w->content, "\",\"signature\":\"%s\"}", SIGNATURE);
    } else if (w->open == IN_TOOL_USE) {
        buf_format(&w->content, "%s}", w->input.length ? w->input.data : "{}");
    } else {
        buf_append_text(&w->content, "\"}");
    }
    buf_truncate(&w->input, 0);
    w->open = IN_NOTHING;
    w->n_blocks++;
}

/* `start` is the block up to the value that grows, and `empty_end` is the rest of an empty one. */
static void open_block(writer *w, block_kind kind, const char *start, const char *empty_end, buf *out)
{
    close_block(w, out);
    w->open = kind;
    if (w->request->stream) {
        start_block_event(w, "content_block_start", out);
        buf_format(out, ",\"content_block\":%s%s", start, empty_end);
        end_event(out);
    } else {
        json_out_separator(&w->content, w->n_blocks);
        buf_append_text(&w->content, start);
    }
}

static void add_to_block(writer *w, const char *type, const char *text, size_t length, buf *out)
{
    if (w->request->stream)
        write_delta(w, type, type, text, length, out);
    else
        json_out_characters(&w->content, text, length);
}

static void add_thinking(void *context, size_t choice, const char *text, size_t length, buf *out)
{
    (void)choice;
    writer *w = context;
    if (w->open != IN_THINKING)
        open_block(w, IN_THINKING, "{\"type\":\"thinking\",\"thinking\":\"", "\",\"signature\":\"\"}", out);
    add_to_block(w, "thinking", text, length, out);
}

static void add_text(void *context, size_t choice, const char *text, size_t length, buf *out)
{
    (void)choice;
    writer *w = context;
    if (w->open != IN_TEXT)
        open_block(w, IN_TEXT, "{\"type\":\"text\",\"text\":\"", "\"}", out);
    add_to_block(w, "text", text, length, out);
}

static void start_call(void *context, size_t choice, const reply_call *call, buf *out)
{
    (void)choice;
    writer *w = context;
    buf start = {0};
    buf_format(&start, "{\"type\":\"tool_use\",\"id\":\"toolu_%s\",\"name\":", call->id);
    json_out_text(&start, call->name);
    buf_append_text(&start, ",\"input\":");
    open_block(w, IN_TOOL_USE, start.data, "{}}", out);
    buf_free(&start);
    w->eager = w->request->stream && json_object_get(w->request->kept, call->name);
}

static void add_input(void *context, size_t choice, const char *text, size_t length, buf *out)
{
    (void)choice;
    writer *w = context;
    if (w->eager)
        write_delta(w, "input_json", "partial_json", text, length, out);
    else
        buf_append(&w->input, text, length);
}

static void end_call(void *context, size_t choice, buf *out)
{
    (void)choice;
    writer *w = context;
    if (w->input.length)
        make_input_valid(&w->input);
    close_block(w, out);
}

static void finish(void *context, size_t choice, const reply_ending *ending, buf *out)
{
    (void)choice;
    writer *w = context;
    w->ending = *ending;
    buf_truncate(&w->input, 0); /* of a call that was cut short */
    close_block(w, out);
}

static void end(void *context, const reply_usage *usage, buf *out)
{
    const writer *w = context;
    if (!w->request->stream) {
        start_message(w, out);
        write_stop(w, out);
        write_usage(usage, out);
        buf_append_byte(out, '}');
        return;
    }
    start_event("message_delta", out);
    buf_append_text(out, ",\"delta\":{");
    write_stop(w, out);
    buf_append_byte(out, '}');
    write_usage(usage, out);
    end_event(out);
    start_event("message_stop", out);
    end_event(out);
}

static const char *error_type(int status)
{
    switch (status) {
    case 401:
        return "authentication_error";
    case 403:
        return "permission_error";
    case 404:
        return "not_found_error";
    case 413:
        return "request_too_large";
    case 429:
        return "rate_limit_error";
    default:
        return status < 500 ? "invalid_request_error" : "overloaded_error";
    }
}

static void write_error(const api_error *err, buf *out)
{
    static const field_name NAMES[] = {{".function.parameters", ".input_schema"},
                                       {"response_format.json_schema", "output_config.format"},
                                       {"continue_final_message", "a last assistant message"},
                                       {"stop_token_ids", "stop_token_ids"},
                                       {"stop", "stop_sequences"},
                                       {0}};
    api_error own = translation_rename(err, NAMES);
    /* Claude Code looks for these words to know when to shorten a chat. */
    if (own.code && strcmp(own.code, "context_length_exceeded") == 0)
        error_prefix(&own.text, "prompt is too long");
    buf_format(out, "{\"type\":\"error\",\"error\":{\"type\":\"%s\",\"message\":", error_type(own.status));
    json_out_text(out, own.text.message);
    buf_append_text(out, "}}");
}

static void fail_stream(void *context, const api_error *err, buf *out)
{
    (void)context;
    buf_append_text(out, "event: error\ndata: ");
    write_error(err, out);
    buf_append_text(out, "\n\n");
}

const reply_format ANTHROPIC_FORMAT = {.create = create,
                                       .destroy = destroy,
                                       .begin = begin,
                                       .reasoning = add_thinking,
                                       .content = add_text,
                                       .call_start = start_call,
                                       .call_arguments = add_input,
                                       .call_end = end_call,
                                       .finish = finish,
                                       .end = end,
                                       .keep_alive = "event: ping\ndata: {\"type\":\"ping\"}\n\n",
                                       .write_error = write_error,
                                       .fail_stream = fail_stream};
