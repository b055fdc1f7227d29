#include "router/api/guarding.h"

#include "base/guard.h"
#include "router/api/fields.h"

static json_t *guard_value(const tokenizer *t, const json_t *value);

static json_t *guard_object(const tokenizer *t, const json_t *object)
{
    json_t *copy = json_object(), *member;
    const char *key;
    buf guarded = {0};
    json_object_foreach((json_t *)object, key, member)
    {
        buf_truncate(&guarded, 0);
        bool changed = tokenizer_guard(t, key, strlen(key), &guarded);
        json_object_set_new_nocheck(copy, changed ? guarded.data : key, guard_value(t, member));
    }
    buf_free(&guarded);
    return copy;
}

static json_t *guard_value(const tokenizer *t, const json_t *value)
{
    if (json_is_object(value))
        return guard_object(t, value);
    if (json_is_array(value)) {
        json_t *copy = json_array();
        for (size_t i = 0; i < json_array_size(value); i++)
            json_array_append_new(copy, guard_value(t, json_array_get(value, i)));
        return copy;
    }
    buf guarded = {0};
    if (!json_is_string(value) ||
        !tokenizer_guard(t, json_string_value(value), json_string_length(value), &guarded))
        return json_incref((json_t *)value);
    json_t *copy = json_stringn_nocheck(guarded.data, guarded.length);
    buf_free(&guarded);
    return copy;
}

static void unguard_thoughts(json_t *message)
{
    static const char OPEN[] = "<" GUARD "think>", CLOSE[] = "<" GUARD "/think>";
    const json_t *content = json_object_get(message, "content");
    const char *at = json_string_value(content), *end = at + json_string_length(content), *found;
    buf text = {0};
    while ((found = memmem(at, (size_t)(end - at), "<" GUARD, 1 + GUARD_BYTES))) {
        bool is_marker = !strncmp(found, OPEN, strlen(OPEN)) || !strncmp(found, CLOSE, strlen(CLOSE));
        buf_append(&text, at, (size_t)(found - at) + (is_marker ? 1 : 1 + GUARD_BYTES));
        at = found + 1 + GUARD_BYTES;
    }
    if (text.length) {
        buf_append(&text, at, (size_t)(end - at));
        json_object_set_new(message, "content", json_stringn_nocheck(text.data, text.length));
    }
    buf_free(&text);
}

json_t *guard_variables(const tokenizer *t, const json_t *variables)
{
    json_t *guarded = guard_object(t, variables), *messages = json_object_get(guarded, "messages");
    for (size_t i = 0; i < json_array_size(messages); i++) {
        json_t *message = json_array_get(messages, i);
        if (json_is_text(json_object_get(message, "role"), "assistant") &&
            json_is_string(json_field(message, "content")))
            unguard_thoughts(message);
    }
    return guarded;
}
