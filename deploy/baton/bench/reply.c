#include "deploy/baton/bench/reply.h"

#include <string.h>

#include "base/json_field.h"
#include "deploy/baton/client/api.h"

enum { MAX_TEXT_BYTES = 64 << 20 };

#define SPACE " \t\n"

static bool fail(reply *r, failure kind, const char *why, error *err)
{
    r->failure = kind;
    return FAIL(err, "%s", why);
}

/* False only if the JSON text has no such word, or has it only as a key of null. */
static bool may_set(const char *json, const char *quoted_key)
{
    for (const char *at = json; (at = strstr(at, quoted_key));) {
        at += strlen(quoted_key);
        at += strspn(at, SPACE ":");
        if (strncmp(at, "null", 4) != 0)
            return true;
    }
    return false;
}

/* Parsing is most of a chunk's cost, and those in the middle of a reply have nothing to tell. */
static bool can_skip(const reply *r, const char *data, size_t length)
{
    return r->has_output && !r->keeps_text && data[0] == '{' && data[length - 1] == '}' &&
           !may_set(data, "\"usage\"") && !may_set(data, "\"finish_reason\"") && !may_set(data, "\"error\"");
}

static int count_or_unknown(const json_t *object, const char *key)
{
    int count;
    return json_to_int(json_object_get(object, key), 0, INT32_MAX, &count) ? count : -1;
}

/* Some servers send running totals, so the last one wins. */
static void read_usage(reply *r, const json_t *json)
{
    const json_t *drafts = json_object_get(json, "completion_tokens_details");
    usage u = {
        .n_prompt = count_or_unknown(json, "prompt_tokens"),
        .n_output = count_or_unknown(json, "completion_tokens"),
        .n_cached = count_or_unknown(json_object_get(json, "prompt_tokens_details"), "cached_tokens"),
        .n_accepted = count_or_unknown(drafts, "accepted_prediction_tokens"),
        .n_rejected = count_or_unknown(drafts, "rejected_prediction_tokens"),
    };
    if (u.n_prompt >= 0 && u.n_output >= 0) {
        r->usage = u;
        r->has_usage = true;
    }
}

static bool has_other_output(const json_t *choice, const json_t *delta)
{
    return json_string_length(json_object_get(delta, "reasoning_content")) ||
           json_string_length(json_object_get(delta, "reasoning")) ||
           json_array_size(json_object_get(delta, "tool_calls")) ||
           json_array_size(json_object_get(choice, "token_ids"));
}

static bool read_choice(reply *r, const json_t *choice, error *err)
{
    const json_t *delta = json_field(choice, "delta");
    const json_t *text = delta ? json_object_get(delta, "content") : json_object_get(choice, "text");
    size_t length = json_string_length(text);
    if (!r->has_output && (length || has_other_output(choice, delta))) {
        r->has_output = true;
        r->first_output_us = r->now_us;
    }
    r->has_ended |= json_string_length(json_object_get(choice, "finish_reason")) > 0;
    if (!r->keeps_text || !length)
        return true;
    buf_append(&r->text, json_string_value(text), length);
    return r->text.length <= MAX_TEXT_BYTES ||
           fail(r, FAILURE_MALFORMED, "the reply's text is over 64 MiB", err);
}

static bool read_chunk(reply *r, const json_t *chunk, error *err)
{
    if (!json_is_object(chunk))
        return fail(r, FAILURE_MALFORMED, "an event is not a JSON object", err);
    const char *message = api_error_message(chunk);
    if (message)
        return fail(r, FAILURE_ERROR_EVENT, message, err);
    read_usage(r, json_object_get(chunk, "usage"));
    return read_choice(r, json_array_get(json_object_get(chunk, "choices"), 0), err);
}

static bool on_event(void *context, const char *data, size_t length, error *err)
{
    reply *r = context;
    if (strspn(data, SPACE) == length)
        return true;
    if (strncmp(data, "[DONE]", 6) == 0) {
        r->has_ended = true;
        return true;
    }
    r->n_chunks++;
    r->last_chunk_us = r->now_us;
    if (can_skip(r, data, length))
        return true;
    json_t *chunk = json_loadb(data, length, JSON_ALLOW_NUL, NULL);
    bool ok = read_chunk(r, chunk, err);
    json_decref(chunk);
    return ok;
}

void reply_init(reply *r, bool keep_text)
{
    *r = (reply){.keeps_text = keep_text, .events = {.on_event = on_event, .context = r}};
}

void reply_clear(reply *r)
{
    buf_free(&r->text);
    sse_free(&r->events);
}

bool reply_feed(reply *r, const char *bytes, size_t length, int64_t now_us, error *err)
{
    r->now_us = now_us;
    if (sse_feed(&r->events, bytes, length, err))
        return true;
    if (!r->failure)
        r->failure = FAILURE_MALFORMED;
    return false;
}

bool reply_finish(reply *r, error *err)
{
    /* Some servers leave out the blank line after their last event. */
    if (!reply_feed(r, "\n\n", 2, r->now_us, err))
        return r->failure == FAILURE_MALFORMED &&
               fail(r, FAILURE_BROKEN, "the stream ended inside an event", err);
    if (!r->n_chunks)
        return fail(r, FAILURE_MALFORMED, "the reply is not a stream of events", err);
    if (!r->has_ended)
        return fail(r, FAILURE_BROKEN, "the stream ended without a finish_reason or [DONE]", err);
    if (!r->has_usage)
        return fail(r, FAILURE_NO_USAGE, "the stream has no usage; the server must honour include_usage",
                    err);
    if (!r->has_output)
        r->first_output_us = r->last_chunk_us;
    return true;
}
