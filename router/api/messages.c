#include "router/api/messages.h"

#include "base/macros.h"

/* Without its null members, which templates would take for present. */
static json_t *copy_present(const json_t *object)
{
    json_t *copy = json_object(), *value;
    const char *key;
    json_object_foreach((json_t *)object, key, value) if (!json_is_null(value))
        json_object_set(copy, key, value);
    return copy;
}

static bool read_role(const fields *message, json_t *out)
{
    static const char *const ROLES[] = {"system", "user", "assistant", "tool"};
    const json_t *role = json_field(message->object, "role");
    for (size_t i = 0; i < COUNT_OF(ROLES); i++)
        if (json_is_text(role, ROLES[i]))
            return true;
    if (!json_is_text(role, "developer"))
        return FIELD_FAIL(message, "role", "must be system, developer, user, assistant or tool");
    json_object_set_new(out, "role", json_string("system"));
    return true;
}

static bool read_part(const fields *message, size_t index, const json_t **text)
{
    *text = json_array_get(json_field(message->object, "content"), index);
    if (json_is_string(*text))
        return true;
    fields part;
    const json_t *type;
    if (!field_item(message, "content", index, &part) || !field_required_string(&part, "type", &type))
        return false;
    if (!json_is_text(type, "text") && !json_is_text(type, "refusal"))
        return FIELD_FAIL(&part, "type", "\"%.40s\" is not supported: only text is", json_string_value(type));
    return field_required_string(&part, json_string_value(type), text);
}

static bool read_content(const fields *message, json_t *out)
{
    const json_t *content = json_field(message->object, "content");
    if (json_is_string(content))
        return true;
    if (content && !json_is_array(content))
        return FIELD_FAIL(message, "content", "must be a string, null or a list of text parts");
    buf joined = {0};
    bool ok = true;
    for (size_t i = 0; i < json_array_size(content); i++) {
        const json_t *text;
        if (!(ok = read_part(message, i, &text)))
            break;
        if (i)
            buf_append_byte(&joined, '\n');
        buf_append(&joined, json_string_value(text), json_string_length(text));
    }
    json_object_set_new(out, "content", json_stringn_nocheck(buf_text(&joined), joined.length));
    buf_free(&joined);
    return ok;
}

/* Arguments that a model once got wrong stay text, so that the chat can go on. */
static void parse_arguments_of(json_t *function)
{
    const json_t *text = json_object_get(function, "arguments");
    if (text && !json_is_string(text))
        return;
    size_t length = json_string_length(text);
    json_t *parsed =
        length ? json_loadb(json_string_value(text), length, JSON_ALLOW_NUL, NULL) : json_object();
    if (json_is_object(parsed))
        json_object_set(function, "arguments", parsed);
    json_decref(parsed);
}

static bool read_tool_calls(const fields *message, bool parse_arguments, json_t *out)
{
    const json_t *given;
    if (!field_list(message, "tool_calls", &given))
        return false;
    if (!json_array_size(given)) {
        json_object_del(out, "tool_calls");
        return true;
    }
    json_t *calls = json_array();
    json_object_set_new(out, "tool_calls", calls);
    for (size_t i = 0; i < json_array_size(given); i++) {
        fields call, function;
        const json_t *name;
        if (!field_item(message, "tool_calls", i, &call) || !field_object(&call, "function", &function) ||
            !field_required_string(&function, "name", &name))
            return false;
        json_t *new_call = copy_present(call.object), *new_function = copy_present(function.object);
        json_array_append_new(calls, new_call);
        json_object_set_new(new_call, "function", new_function);
        if (parse_arguments)
            parse_arguments_of(new_function);
    }
    return true;
}

/* Clients and templates each know past reasoning by one of two names. */
static bool read_reasoning(const fields *message, json_t *out)
{
    const json_t *text = NULL;
    if (!field_string(message, "reasoning", &text) || !field_string(message, "reasoning_content", &text))
        return false;
    if (text) {
        json_object_set(out, "reasoning_content", (json_t *)text);
        json_object_set(out, "reasoning", (json_t *)text);
    }
    return true;
}

static bool read_message(const fields *request, size_t index, bool parse_arguments, json_t *messages)
{
    fields message;
    if (!field_item(request, "messages", index, &message))
        return false;
    json_t *out = copy_present(message.object);
    json_array_append_new(messages, out);
    return read_role(&message, out) && read_content(&message, out) && read_reasoning(&message, out) &&
           read_tool_calls(&message, parse_arguments, out);
}

json_t *messages_read(const fields *request, bool parse_arguments)
{
    size_t count = json_array_size(json_field(request->object, "messages"));
    bool ok = count || FIELD_FAIL(request, "messages", "must be a list of at least one message");
    json_t *messages = json_array();
    for (size_t i = 0; ok && i < count; i++)
        ok = read_message(request, i, parse_arguments, messages);
    if (ok)
        return messages;
    json_decref(messages);
    return NULL;
}
