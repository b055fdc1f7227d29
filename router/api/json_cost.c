#include "router/api/json_cost.h"

#include <stdbool.h>
#include <string.h>

#include "base/allowance.h"

/* Jansson's structures, as malloc rounds them. An item's bytes cover a number too. */
enum { OBJECT_BYTES = 224, LIST_BYTES = 128, STRING_BYTES = 80, MEMBER_BYTES = 32, ITEM_BYTES = 48 };

enum {
    N_COPIES = 3,        /* of objects and lists, as a chat is translated, tidied and guarded */
    WORK_NS_PER_BYTE = 2 /* to make, copy and free them */
};

/* Returns the place of the closing quote, or `end`. */
static const char *skip_string(const char *at, const char *end)
{
    for (const char *quote; (quote = memchr(at, '"', (size_t)(end - at))); at = quote + 1) {
        const char *escapes = quote;
        while (escapes > at && escapes[-1] == '\\')
            escapes--;
        if ((quote - escapes) % 2 == 0)
            return quote;
    }
    return end;
}

static bool charge(const char *text, size_t length)
{
    size_t copied_bytes = 0, shared_bytes = 0, room = allowance_bytes_left();
    for (size_t i = 0; i < length && copied_bytes + shared_bytes <= room; i++) {
        if (text[i] == '"') {
            i = (size_t)(skip_string(text + i + 1, text + length) - text);
            shared_bytes += STRING_BYTES;
        } else if (text[i] == ',') {
            shared_bytes += ITEM_BYTES;
        } else if (text[i] == ':') {
            copied_bytes += MEMBER_BYTES + STRING_BYTES;
        } else if (text[i] == '{' || text[i] == '[') {
            copied_bytes += text[i] == '{' ? OBJECT_BYTES : LIST_BYTES;
        }
    }
    size_t n_bytes = copied_bytes + shared_bytes;
    return allowance_take(n_bytes) && allowance_fits(N_COPIES * copied_bytes) &&
           allowance_spend(n_bytes * WORK_NS_PER_BYTE);
}

json_t *json_load_charged(const char *text, size_t length, size_t flags, json_error_t *why)
{
    if (charge(text, length))
        return json_loadb(text, length, flags, why);
    if (why)
        *why = (json_error_t){.text = "it holds too many values"};
    return NULL;
}

size_t json_held_bytes(const json_t *value)
{
    if (json_is_string(value))
        return STRING_BYTES + json_string_length(value);
    size_t n_bytes = json_is_object(value) ? OBJECT_BYTES : json_is_array(value) ? LIST_BYTES : 0;
    for (size_t i = 0; i < json_array_size(value); i++)
        n_bytes += ITEM_BYTES + json_held_bytes(json_array_get(value, i));
    const char *key;
    json_t *member;
    json_object_foreach((json_t *)value, key, member) n_bytes +=
        MEMBER_BYTES + STRING_BYTES + strlen(key) + json_held_bytes(member);
    return n_bytes;
}
