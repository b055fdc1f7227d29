/* OpenAI's Responses: a list of items, of which one at a time is open. A stream ends with the whole list. */
#include <inttypes.h>
#include <stdio.h>
#include <time.h>

#include "base/random.h"
#include "router/dialects/dialects.h"
#include "router/dialects/translation.h"
#include "router/text/json_out.h"

typedef struct {
    const char *type, *id_prefix;
    const char *event; /* between "response." and ".delta" or ".done" */
    const char *key;   /* of its text in the ".done" event, and in a call */
    const char *part;  /* its one content part without the text; NULL for a call */
    const char *item_members, *event_members;
} item_kind;

static const item_kind REASONING = {
    "reasoning", "rs", "reasoning_text", "text", "\"type\":\"reasoning_text\"", ",\"summary\":[]", ""};
static const item_kind MESSAGE = {"message",
                                  "msg",
                                  "output_text",
                                  "text",
                                  "\"type\":\"output_text\",\"annotations\":[],\"logprobs\":[]",
                                  ",\"role\":\"assistant\"",
                                  ",\"logprobs\":[]"};
static const item_kind FUNCTION_CALL = {
    "function_call", "fc", "function_call_arguments", "arguments", NULL, "", ""};
static const item_kind CUSTOM_CALL = {
    "custom_tool_call", "ctc", "custom_tool_call_input", "input", NULL, "", ""};
/* Its arguments are an object, which has no events of its own. */
static const item_kind SEARCH_CALL = {"tool_search_call", "tsc", NULL, "arguments", NULL, "", ""};

static const field_name NAMES[] = {{".function.parameters", ".parameters"},
                                   {"response_format.json_schema", "text.format"},
                                   {"tool_choice.allowed_tools", "tool_choice"},
                                   {"reasoning_effort", "reasoning.effort"},
                                   {"max_tokens", "max_output_tokens"},
                                   {"messages", "input"},
                                   {0}};

typedef struct {
    reply_origin origin;
    size_t n_events;
    buf output; /* the closed items */
    size_t n_items;
    bool cut;

    const item_kind *open; /* may be NULL */
    char item_id[24];
    buf call_members, text;
} writer;

static void *create(const reply_origin *origin)
{
    writer *w = xcalloc(1, sizeof *w);
    w->origin = *origin;
    return w;
}

static void destroy(void *context)
{
    writer *w = context;
    buf_free(&w->output);
    buf_free(&w->call_members);
    buf_free(&w->text);
    free(w);
}

static bool streams(const writer *w)
{
    return w->origin.request->stream;
}

static void start_event(writer *w, const char *subject, const char *step, buf *out)
{
    buf_format(out, "event: response.%s%s\ndata: {\"type\":\"response.%s%s\",\"sequence_number\":%zu",
               subject, step, subject, step, w->n_events++);
}

static void end_event(buf *out)
{
    buf_append_text(out, "}\n\n");
}

static void write_usage(const reply_usage *u, buf *out)
{
    buf_format(
        out,
        "{\"input_tokens\":%zu,\"input_tokens_details\":{\"cached_tokens\":%zu,\"cache_write_tokens\":0},"
        "\"output_tokens\":%zu,\"output_tokens_details\":{\"reasoning_tokens\":%zu},\"total_tokens\":%zu}",
        u->prompt, u->cached, u->completion, u->reasoning, u->prompt + u->completion);
}

/* `usage` is NULL until the response has ended well, and `err` unless it has failed. */
static void write_response(const writer *w, const char *status, const reply_usage *usage,
                           const api_error *err, buf *out)
{
    const json_t *settings = json_object_get(w->origin.request->kept, "settings");
    buf_format(out,
               "{\"id\":\"resp_%016" PRIx64 "\",\"object\":\"response\",\"created_at\":%" PRId64
               ",\"status\":\"%s\",\"model\":",
               w->origin.id, w->origin.created_s, status);
    json_out_text(out, w->origin.request->model_name);
    if (usage && !w->cut)
        buf_format(out, ",\"completed_at\":%" PRId64, (int64_t)time(NULL));
    buf_format(
        out, ",\"incomplete_details\":%s,\"error\":", w->cut ? "{\"reason\":\"max_output_tokens\"}" : "null");
    if (err) {
        buf_append_text(out, "{\"code\":\"server_error\",\"message\":");
        json_out_text(out, err->text.message);
    }
    buf_format(out, "%s,\"output\":[%s],\"usage\":", err ? "}" : "null", buf_text(&w->output));
    if (usage)
        write_usage(usage, out);
    else
        buf_append_text(out, "null");
    buf_append_text(
        out,
        ",\"store\":false,\"background\":false,\"previous_response_id\":null,\"truncation\":\"disabled\",");
    buf_append(out, json_string_value(settings) + 1, json_string_length(settings) - 1);
}

static void tell_response(writer *w, const char *event, const char *status, const reply_usage *usage,
                          const api_error *err, buf *out)
{
    start_event(w, event, "", out);
    buf_append_text(out, ",\"response\":");
    write_response(w, status, usage, err, out);
    end_event(out);
}

static void begin(void *context, const reply_usage *usage, buf *out)
{
    (void)usage;
    if (!streams(context))
        return;
    tell_response(context, "created", "in_progress", NULL, NULL, out);
    tell_response(context, "in_progress", "in_progress", NULL, NULL, out);
}

static void write_text(const writer *w, buf *out)
{
    buf_format(out, ",\"%s\":", w->open->key);
    json_out_string(out, buf_text(&w->text), w->text.length);
}

static void write_part(const writer *w, buf *out)
{
    buf_format(out, "{%s", w->open->part);
    write_text(w, out);
    buf_append_byte(out, '}');
}

static void write_search_arguments(const writer *w, buf *out)
{
    json_t *arguments = json_loadb(buf_text(&w->text), w->text.length, 0, NULL);
    char *text = json_dumps(arguments, JSON_COMPACT | JSON_ENSURE_ASCII);
    buf_format(out, ",\"arguments\":%s", text ? text : "{}");
    free(text);
    json_decref(arguments);
}

static void write_item(const writer *w, const char *status, buf *out)
{
    const item_kind *kind = w->open;
    buf_format(out, "{\"id\":\"%s\",\"type\":\"%s\",\"status\":\"%s\"%s", w->item_id, kind->type, status,
               kind->part ? kind->item_members : buf_text(&w->call_members));
    if (kind == &SEARCH_CALL) {
        write_search_arguments(w, out);
    } else if (!kind->part) {
        write_text(w, out);
    } else {
        buf_append_text(out, ",\"content\":[");
        if (w->text.length)
            write_part(w, out);
        buf_append_byte(out, ']');
    }
    buf_append_byte(out, '}');
}

static void tell_item(writer *w, const char *step, const char *status, buf *out)
{
    start_event(w, "output_item", step, out);
    buf_format(out, ",\"output_index\":%zu,\"item\":", w->n_items);
    write_item(w, status, out);
    end_event(out);
}

static void start_event_in_item(writer *w, const char *subject, const char *step, buf *out)
{
    start_event(w, subject, step, out);
    buf_format(out, ",\"item_id\":\"%s\",\"output_index\":%zu%s", w->item_id, w->n_items,
               w->open->part ? ",\"content_index\":0" : "");
}

static void tell_part(writer *w, const char *step, buf *out)
{
    if (!w->open->part)
        return;
    start_event_in_item(w, "content_part", step, out);
    buf_append_text(out, ",\"part\":");
    write_part(w, out);
    end_event(out);
}

static void tell_delta(writer *w, const char *text, size_t length, buf *out)
{
    start_event_in_item(w, w->open->event, ".delta", out);
    buf_append_text(out, ",\"delta\":");
    json_out_string(out, text, length);
    buf_append_text(out, w->open->event_members);
    end_event(out);
}

/* Arguments that are not {"input": TEXT} go to the tool as they are, for it to object to. */
static void unwrap_input(buf *text)
{
    json_t *arguments = json_loadb(buf_text(text), text->length, JSON_ALLOW_NUL, NULL);
    const json_t *input = json_object_get(arguments, "input");
    if (json_is_string(input)) {
        buf_truncate(text, 0);
        buf_append(text, json_string_value(input), json_string_length(input));
    }
    json_decref(arguments);
}

static void close_item(writer *w, buf *out)
{
    if (!w->open)
        return;
    const char *status = w->cut ? "incomplete" : "completed";
    if (w->open == &CUSTOM_CALL)
        unwrap_input(&w->text);
    if (streams(w) && w->open->event) {
        if (w->open == &CUSTOM_CALL)
            tell_delta(w, buf_text(&w->text), w->text.length, out);
        start_event_in_item(w, w->open->event, ".done", out);
        write_text(w, out);
        buf_append_text(out, w->open->part ? w->open->event_members : buf_text(&w->call_members));
        end_event(out);
        tell_part(w, ".done", out);
    }
    if (streams(w))
        tell_item(w, ".done", status, out);
    json_out_separator(&w->output, w->n_items++);
    write_item(w, status, &w->output);
    buf_truncate(&w->text, 0);
    buf_truncate(&w->call_members, 0);
    w->open = NULL;
}

static void open_item(writer *w, const item_kind *kind, buf *out)
{
    w->open = kind;
    snprintf(w->item_id, sizeof w->item_id, "%s_%016" PRIx64, kind->id_prefix,
             random_at(~w->origin.id, w->n_items));
    if (streams(w)) {
        tell_item(w, ".added", "in_progress", out);
        tell_part(w, ".added", out);
    }
}

static void add(writer *w, const item_kind *kind, const char *text, size_t length, buf *out)
{
    if (w->open != kind) {
        close_item(w, out);
        open_item(w, kind, out);
    }
    buf_append(&w->text, text, length);
    if (streams(w) && kind != &CUSTOM_CALL && kind->event)
        tell_delta(w, text, length, out);
}

static void add_reasoning(void *context, size_t choice, const char *text, size_t length, buf *out)
{
    (void)choice;
    add(context, &REASONING, text, length, out);
}

static void add_text(void *context, size_t choice, const char *text, size_t length, buf *out)
{
    (void)choice;
    add(context, &MESSAGE, text, length, out);
}

static void start_call(void *context, size_t choice, const reply_call *call, buf *out)
{
    (void)choice;
    writer *w = context;
    close_item(w, out);
    const json_t *origin = json_object_get(json_object_get(w->origin.request->kept, "origins"), call->name);
    if (json_object_get(origin, "search")) {
        buf_format(&w->call_members, ",\"call_id\":\"call_%s\",\"execution\":\"client\"", call->id);
        open_item(w, &SEARCH_CALL, out);
        return;
    }
    const char *space = json_string_value(json_object_get(origin, "namespace"));
    buf_format(&w->call_members, ",\"call_id\":\"call_%s\",\"name\":", call->id);
    json_out_text(&w->call_members, origin ? json_string_value(json_object_get(origin, "name")) : call->name);
    if (space) {
        buf_append_text(&w->call_members, ",\"namespace\":");
        json_out_text(&w->call_members, space);
    }
    open_item(w, json_is_true(json_object_get(origin, "custom")) ? &CUSTOM_CALL : &FUNCTION_CALL, out);
}

static void add_arguments(void *context, size_t choice, const char *text, size_t length, buf *out)
{
    (void)choice;
    add(context, ((writer *)context)->open, text, length, out);
}

static void end_call(void *context, size_t choice, buf *out)
{
    (void)choice;
    close_item(context, out);
}

static void finish(void *context, size_t choice, const reply_ending *ending, buf *out)
{
    (void)choice;
    writer *w = context;
    w->cut = ending->cause == ENDED_BY_LENGTH;
    close_item(w, out);
}

static void end(void *context, const reply_usage *usage, buf *out)
{
    writer *w = context;
    const char *status = w->cut ? "incomplete" : "completed";
    if (streams(w))
        tell_response(w, status, status, usage, NULL, out);
    else
        write_response(w, status, usage, NULL, out);
}

static void write_error(const api_error *err, buf *out)
{
    api_error own = translation_rename(err, NAMES);
    api_error_write(&own, out);
}

static void fail_stream(void *context, const api_error *err, buf *out)
{
    writer *w = context;
    if (!w->n_events)
        begin(w, NULL, out);
    tell_response(w, "failed", "failed", NULL, err, out);
}

const reply_format RESPONSES_FORMAT = {.create = create,
                                       .destroy = destroy,
                                       .begin = begin,
                                       .reasoning = add_reasoning,
                                       .content = add_text,
                                       .call_start = start_call,
                                       .call_arguments = add_arguments,
                                       .call_end = end_call,
                                       .finish = finish,
                                       .end = end,
                                       .write_error = write_error,
                                       .fail_stream = fail_stream};
