#include "router/dialects/transcript.h"

#include <string.h>

static json_t *string_of(const buf *text)
{
    return json_stringn_nocheck(buf_text(text), text->length);
}

void transcript_end_turn(transcript *t)
{
    if (!t->role)
        return;
    json_array_append_new(t->messages, json_pack("{ss,so,so*,so*}", "role", t->role, "content",
                                                 content_finish(&t->content), "reasoning_content",
                                                 t->reasoning.length ? string_of(&t->reasoning) : NULL,
                                                 "tool_calls", t->calls));
    buf_free(&t->reasoning);
    *t = (transcript){.messages = t->messages};
}

static void take_turn(transcript *t, const char *role)
{
    if (t->role && strcmp(t->role, role) != 0)
        transcript_end_turn(t);
    t->role = role;
}

static void join(buf *joined, const char *text, size_t length)
{
    if (joined->length && length)
        buf_append_byte(joined, '\n');
    buf_append(joined, text, length);
}

void transcript_say(transcript *t, const char *role, const char *text, size_t length)
{
    take_turn(t, role);
    join(&t->content.text, text, length);
}

void transcript_add(transcript *t, const char *role, chat_content *said)
{
    take_turn(t, role);
    const char *separator = content_is_empty(said) ? "" : "\n";
    json_t *finished = content_finish(said);
    content_add(&t->content, separator, finished);
    json_decref(finished);
}

void transcript_think(transcript *t, const char *text, size_t length)
{
    take_turn(t, "assistant");
    join(&t->reasoning, text, length);
}

void transcript_call(transcript *t, const json_t *id, const json_t *name, const json_t *arguments)
{
    take_turn(t, "assistant");
    if (!t->calls)
        t->calls = json_array();
    json_array_append_new(t->calls, json_pack("{sO,ss,s{sO,sO*}}", "id", id, "type", "function", "function",
                                              "name", name, "arguments", arguments));
}

void transcript_result(transcript *t, const json_t *id, chat_content *result)
{
    transcript_end_turn(t);
    json_array_append_new(t->messages, json_pack("{ss,sO,so}", "role", "tool", "tool_call_id", id, "content",
                                                 content_finish(result)));
}

bool transcript_ends_in_reply(const transcript *t)
{
    return t->role && strcmp(t->role, "assistant") == 0 && !t->calls;
}

static const char *text_at(const json_t *list, size_t index, const char *key)
{
    return json_string_value(json_object_get(json_array_get(list, index), key));
}

/* Clients match results to calls by id and may send them in any order, but most templates show no ids. */
static void order_results(json_t *messages, size_t first, const json_t *calls)
{
    size_t count = json_array_size(calls);
    json_t *by_id = json_object(), *ordered = json_array();
    for (size_t i = first; i < first + count && text_at(messages, i, "tool_call_id"); i++)
        json_object_set(by_id, text_at(messages, i, "tool_call_id"), json_array_get(messages, i));
    for (size_t i = 0; i < count; i++) {
        json_array_append(ordered, json_object_get(by_id, text_at(calls, i, "id")));
        json_object_del(by_id, text_at(calls, i, "id"));
    }
    for (size_t i = 0; i < count && json_array_size(ordered) == count; i++)
        json_array_set(messages, first + i, json_array_get(ordered, i));
    json_decref(by_id);
    json_decref(ordered);
}

json_t *transcript_finish(transcript *t)
{
    transcript_end_turn(t);
    for (size_t i = 0; i < json_array_size(t->messages); i++) {
        const json_t *calls = json_object_get(json_array_get(t->messages, i), "tool_calls");
        if (json_array_size(calls) > 1)
            order_results(t->messages, i + 1, calls);
    }
    return t->messages;
}
